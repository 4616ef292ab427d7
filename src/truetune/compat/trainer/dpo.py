"""`DPOTrainer` takes the arguments of TRL's, and trains with the `preference` task."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import peft
from torch import nn
from transformers.trainer_utils import PredictionOutput, TrainOutput, speed_metrics

from truetune.backend.parameters import trainable
from truetune.compat.trainer.arguments import (
    DEFAULTS,
    DPOConfig,
    field_of,
    is_for_dpo,
    matmul_precision,
)
from truetune.compat.trainer.data import DataBuilder
from truetune.compat.trainer.dataset_view import DatasetView
from truetune.compat.trainer.sft_tokenize import SftTokenizer
from truetune.compat.trainer.trainer import Trainer
from truetune.data.example import TokenizedExample
from truetune.data.reading.lists import common_prefix_length
from truetune.data.tokenization.chat_template import give_template
from truetune.distributed.mesh import full_tensor
from truetune.errors import InputError, PrivacyError
from truetune.models.adapters import turn_dropout_off
from truetune.models.history import history_of, stamped_history
from truetune.models.objectives.preference_loss import PreferenceLosses
from truetune.models.objectives.task_loss import TaskLosses, evaluating, with_head
from truetune.models.objectives.user_loss import UserLoss
from truetune.models.padding import depends_on_padding, without_needless_mask
from truetune.models.save_pretrained import Reference
from truetune.models.source import lasting_name
from truetune.tasks.preference import TASK, pair_of
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.predicting import scores_for
from truetune.training.ref_log_probs import fill_ref_log_probs
from truetune.training.run import ModelBundle
from truetune.training.setup.loaders import by_unit, loader_of

_METRICS = {"loss": "loss", "accuracy": "rewards/accuracies", "margin": "rewards/margins"}
_OF_SFT = (
    *("dataset_text_field", "dataset_kwargs", "completion_only_loss", "assistant_only_loss"),
    "predict_with_generate",
)
_NEVER_CALLED = (
    *("data_collator", "formatting_func", "compute_loss_func", "compute_metrics"),
    "preprocess_logits_for_metrics",
)


class DPOTrainer(Trainer):
    """The reference model is `ref_model`, or else the model as it was given."""

    _tunes_preferences = True

    def __init__(
        self, model: Any = None, ref_model: Any = None, args: Any = None, *more: Any, **named: Any
    ) -> None:
        if not is_for_dpo(args := DPOConfig() if args is None else args):
            raise InputError(f"args must be a DPOConfig, not a {type(args).__name__}.")
        if ref_model is not None and (ref_model is model or not isinstance(ref_model, nn.Module)):
            raise InputError("ref_model must be a second, loaded model. By default none is needed.")
        for name in _OF_SFT:
            if field_of(args, name) != DEFAULTS[name]:
                raise InputError(f"{name} is for SFTTrainer, and not for DPOTrainer. Remove it.")
        self.ref_model = ref_model
        self._held_out: list[tuple[Any, MicroBatchLoader]] = []
        super().__init__(model, args, *more, **named)
        if not (self._bundle.task_info and self._bundle.task_info.task.is_causal):
            raise InputError("DPOTrainer needs one of transformers' causal language models.")
        if getattr(self.processing_class, "pad_token_id", None) is None:
            raise InputError("Preferences need a tokenizer. Pass it as processing_class.")
        self._data_builder()
        if args.disable_dropout:
            turn_dropout_off(self.model)
        self._first_history = stamped_history(self.model)
        self._adapters_are_new = _has_new_lora(self.model)
        is_known = ref_model is None and (self._stored is not None or self._adapters_are_new)
        source = lasting_name(self._settings.model.model_name_or_path) if is_known else None
        reference = Reference(source, self._settings.model.load_in_4bit, None)
        task_info = replace(self._bundle.task_info, reference=reference)
        self._bundle = replace(self._bundle, task_info=task_info)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None) -> TrainOutput:
        self._take_late_changes()
        runs = history_of(self.ref_model).runs if self.ref_model is not None else ()
        if runs and self._settings.privacy.enabled:  # Every example's gradient would depend on it.
            raise PrivacyError(
                f"ref_model was {runs[-1].in_words}, and epsilon would not cover that run. Leave "
                "out ref_model, so that the reference is the model as it starts."
            )
        sets = (
            self.eval_dataset if isinstance(self.eval_dataset, Mapping) else {0: self.eval_dataset}
        )
        for dataset in sets.values():  # The reference may be out of reach later.
            if dataset is not None:
                self._loader_for(DatasetView.of(dataset, "eval_dataset"))
        return super().train(resume_from_checkpoint)

    @contextmanager
    def reference(self) -> Iterator[tuple[nn.Module, PreferenceLosses]]:
        """A collective. Gives the reference model, and the loss that suits it."""
        with self._reference_model() as model:
            yield model, self._data_builder().losses(model)

    @contextmanager
    def _reference_model(self) -> Iterator[nn.Module]:
        if self.ref_model is not None:
            place = next(self.ref_model.parameters()).device
            try:
                yield self.ref_model.to(self._ranks.device)
            finally:
                self.ref_model.to(place)
        elif stamped_history(self.model) == self._first_history:
            yield self.model
        elif self._adapters_are_new:
            assert isinstance(self.model, peft.PeftModel)
            with self.model.disable_adapter():
                yield self.model
        else:
            raise InputError(
                "The model has been trained, so it is no longer its own reference. Pass ref_model, "
                "or load the model again and make a new DPOTrainer."
            )

    def _loader_for(self, rows: DatasetView) -> MicroBatchLoader:
        for dataset, loader in self._held_out:
            if dataset is rows.dataset:
                return loader
        loader = self._data_builder().for_evaluation(rows)
        with matmul_precision(self.args.tf32), self.reference() as (model, losses_of):
            fill_ref_log_probs(model, losses_of, loader, range(len(loader)))
        self._held_out.append((rows.dataset, loader))
        return loader

    def _predicted(
        self, rows: DatasetView, ignore_keys: Any, prefix: str, generation: Any, keeps_outputs: bool
    ) -> PredictionOutput:
        """The predictions are the pairs' margins."""
        self._take_late_changes()
        if generation:
            raise InputError(f"DPOTrainer writes no text. Remove {min(generation)}.")
        began, loader = time.time(), self._loader_for(rows)
        losses_of = self._data_builder().losses(self.model)
        with evaluating(self.model), self._released_weights(), matmul_precision(self.args.tf32):
            scores = scores_for(loader, lambda b: losses_of.scores(self.model, b), lambda _: None)
        metrics = {f"{prefix}_{_METRICS[k]}": each.mean().item() for k, each in scores.items()}
        metrics |= speed_metrics(prefix, began, len(loader))
        return PredictionOutput(scores["margin"].numpy(), None, metrics)

    def _data_builder(self) -> "PairBuilder":
        data = super()._data_builder()
        given = [name for name in _NEVER_CALLED if getattr(self, name) is not None]
        if given or not data.has_stock_loss:
            what = given[0] if given else "compute_loss and label_smoothing_factor"
            raise InputError(f"DPOTrainer tokenises and scores the pairs itself. Remove {what}.")
        return PairBuilder(**vars(data))


@dataclass(frozen=True)
class PairTokenizer(SftTokenizer):
    """Tokenises as TRL's DPOTrainer does."""

    def _read(self, rows: DatasetView, record: int) -> tuple[str, Any]:
        row, place = rows.own(record), f"{rows.name}[{record}]"
        if not isinstance(row, Mapping) or not row.keys() >= {"chosen", "rejected"}:
            raise InputError(f'{place} is not a dict with "chosen" and "rejected". Add them.')
        if any(row.get(name) is not None for name in ("image", "images")):
            raise InputError(f"{place} holds images, and DPOTrainer reads only text. Remove them.")
        answers = row["chosen"], row["rejected"]
        prompt: Any = row.get("prompt")
        if (kind := type(answers[0])) is not type(answers[1]) or kind not in (str, list):
            raise InputError(f"{place}: the answers must be two texts, or two lists of messages.")
        if type(prompt) is not kind:
            if prompt and not (kind is list and answers[0][:1] == answers[1][:1]):
                raise InputError(f"{place}: give the prompt in the same form as the answers.")
            prompt = answers[0][: common_prefix_length(*answers)]
            answers = tuple(each[len(prompt) :] for each in answers)
        if kind is str:
            return "text", [self._plain(prompt, answer) for answer in answers]
        give_template(self.tokenizer)
        return "a conversation", [self._chat(prompt, answer, row, place) for answer in answers]

    def _truncated(self, encoded: Any) -> TokenizedExample | None:
        chosen, rejected = (SftTokenizer._truncated(self, each) for each in encoded)
        return chosen and rejected and pair_of([chosen, rejected], self.tokenizer.pad_token_id)


@dataclass(frozen=True)
class PairBuilder(DataBuilder):
    tokenizer_class = PairTokenizer

    def for_training(self, rows: DatasetView) -> tuple[ModelBundle, MicroBatchLoader]:
        items = self._tokenized(replace(rows, is_private=self.settings.privacy.enabled))
        assert items is not None
        bundle = self._for_pairs(isinstance(rows.first["chosen"], list))
        loader = loader_of(items, bundle, self.settings, self.log)
        bundle = replace(bundle, losses_of=self.losses(bundle.model))
        return bundle, by_unit(loader, self.settings, self.log)

    def for_evaluation(self, rows: DatasetView) -> MicroBatchLoader:
        bundle = self._for_pairs(False)
        loader = DataBuilder.for_evaluation(replace(self, bundle=bundle), rows)
        probed = bundle.model, bundle.tokenizer, TASK, loader.device
        return replace(loader, same_length=depends_on_padding(*probed))

    def losses(self, model: nn.Module) -> PreferenceLosses:
        """A collective."""
        own = self.bundle.losses_of
        assert isinstance(own, UserLoss)
        precision, quantised = own.computing.precision, own.computing.quantised
        plain = TaskLosses(TASK, precision, self.balancing_weight, quantised)
        plain = with_head(without_needless_mask(plain, model, self.bundle.mesh.ranks), model)
        return PreferenceLosses.of(plain, self.settings.recipe.beta)

    def _for_pairs(self, are_turns: bool) -> ModelBundle:
        assert self.bundle.task_info
        assert self.bundle.task_info.reference
        reference = replace(self.bundle.task_info.reference, beta=self.settings.recipe.beta)
        # TRL puts no line break after a prompt, as with plain text.
        kind = "chat" if are_turns else "text"
        task_info = replace(self.bundle.task_info, task=TASK, kind=kind, reference=reference)
        return replace(self.bundle, task_info=task_info)

    def _is_for_texts(self, rows: DatasetView) -> bool:
        return True


def _has_new_lora(model: nn.Module) -> bool:
    """Such a model, with its adapters off, is the one that it started as."""
    config = getattr(model, "active_peft_config", None)
    if not isinstance(config, peft.LoraConfig) or config.bias != "none":
        return False
    if not all("lora_" in name or "modules_to_save" in name for name in trainable(model)):
        return False
    ups = (w for name, w in model.named_parameters() if ".lora_B." in name or "embedding_A" in name)
    return not any(full_tensor(weight).any() for weight in ups)
