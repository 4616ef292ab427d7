"""`Trainer` translates a script's calls for the training loop, and holds no training logic."""

import json
import operator
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
from torch import nn
from transformers import EvalPrediction, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback
from transformers.trainer_utils import PredictionOutput, TrainOutput, speed_metrics
from transformers.utils import find_labels

from truetune.backend.architectures import unwrapped
from truetune.backend.rng import seeded
from truetune.checking.preflight import preflight_check
from truetune.compat.trainer.accelerator import Accelerator
from truetune.compat.trainer.arguments import (
    TrainingArguments,
    changed_fields,
    is_for_dpo,
    matmul_precision,
    unset_fields,
)
from truetune.compat.trainer.build_run import may_overwrite, run_for
from truetune.compat.trainer.callbacks import (
    CallbackHooks,
    fire,
    place_tensorboard_logs,
    reporters_for,
)
from truetune.compat.trainer.data import DataBuilder
from truetune.compat.trainer.dataset_view import DatasetView
from truetune.compat.trainer.hub import create_repository, holds_statement, upload, write_card
from truetune.compat.trainer.model import bundle_of, implied_options, model_spec_for
from truetune.compat.trainer.predictor import Predictor
from truetune.compat.trainer.problem_type import keeping_problem_type
from truetune.compat.trainer.unsupported import (
    absence_of,
    refuse_near_misses,
    refuse_overrides,
    require_own_optimizer_fits,
    require_same_model,
    require_same_weights,
)
from truetune.distributed.launch import launched_ranks
from truetune.distributed.mesh import Mesh
from truetune.distributed.process_group import join
from truetune.errors import InputError, PrivacyError
from truetune.models.history import stamped_history, state_digest
from truetune.models.objectives.user_loss import usual_loss
from truetune.models.stored_model import StoredModel
from truetune.settings.arguments import settings_of
from truetune.settings.groups import OutputSettings
from truetune.settings.train import RunSettings
from truetune.storage import write_atomically
from truetune.training.checkpoint.output_dir import check_usable, make_run_folder, reserved
from truetune.training.checkpoint.resume import ResumePoint, with_resume
from truetune.training.save import save_bundle, save_run
from truetune.training.setup.summary import summary
from truetune.training.terminal import Terminal
from truetune.training.train import Outcome, train


class Trainer:
    """Takes the arguments of `Trainer`, `Seq2SeqTrainer` and `SFTTrainer`.

    `model` is a module or a name. `ours` are truetune's fields of `TrainingArguments`, such as
    `target_epsilon`, for scripts whose `args` come from another library. With several ranks, all
    must make the same calls.
    """

    _tunes_preferences = False

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Callable[[list[Any]], Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        model_init: Callable[[], nn.Module] | None = None,
        compute_loss_func: Callable[..., Any] | None = None,
        compute_metrics: Callable[[EvalPrediction], Mapping[str, Any]] | None = None,
        callbacks: Sequence[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None = None,
        peft_config: peft.PeftConfig | None = None,
        formatting_func: Callable[[Any], str] | None = None,
        quantization_config: Any = None,
        tokenizer: Any = None,
        **ours: Any,
    ) -> None:
        refuse_overrides(type(self), Trainer)
        self.args = args = TrainingArguments() if args is None else args
        if is_for_dpo(args) and not self._tunes_preferences:
            raise InputError("args is a DPOConfig. Give it to DPOTrainer.")
        self._ours, self._changed = ours, changed_fields(args, ours)
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.data_collator, self.formatting_func = data_collator, formatting_func
        self.compute_loss_func, self.compute_metrics = compute_loss_func, compute_metrics
        self.preprocess_logits_for_metrics = preprocess_logits_for_metrics
        self.optimizer, self.lr_scheduler = self.given_optimizers = optimizers
        self.optimizer_cls_and_kwargs = optimizer_cls_and_kwargs
        if (model is None) == (model_init is None):
            raise InputError("Give Trainer either model or model_init.")
        processor = tokenizer if processing_class is None else processing_class
        refuse_near_misses(processor, data_collator, peft_config)
        reporters = reporters_for(args)  # A refusal must not wait for the model to load.
        self.model_init = model_init
        with seeded(args.seed):
            model = model_init() if model_init else model
        remarks: list[str] = []
        self._implied = implied_options(
            model, args, peft_config, quantization_config, remarks.append
        )
        self._stored: StoredModel | None = None  # It is set if the model is given by name.
        self._settings, more = self._settings_of(self._changed)
        require_own_optimizer_fits(self, self._settings, peft_config is not None, model)
        self._ranks = join(args.use_cpu, self._settings.distributed.sharding is not None)
        self.accelerator, is_first = Accelerator(self._ranks), self._ranks.is_first
        if args.tf32 and self._ranks.device.type != "cuda":
            remarks.append("tf32 has no effect on a CPU.")
        self._terminal = Terminal(bar=not args.disable_tqdm) if is_first else Terminal.silent()
        for line in (*remarks, *more):
            self._terminal.log(line)
        mesh = Mesh.of(self._ranks, self._settings.distributed.sharding)
        if not isinstance(model, nn.Module):
            model = model_spec_for(self, self._settings, self._ranks)
            self._stored = model.stored
            self._settings = model.stored.applied_to(self._settings, self._terminal.log)
        self._bundle, self._balancing, self._labels = bundle_of(
            self, model, processor, peft_config, self._settings, mesh, self._terminal.log
        )
        self.model, self.processing_class = self._bundle.model, self._bundle.tokenizer
        self.label_names = args.label_names or find_labels(type(unwrapped(self.model)))
        self._latest_hooks: CallbackHooks | None = None
        self._is_training = False
        self._trained_digest: str | None = None  # It is of the weights that a private run left.
        self._cached_loader: tuple[Any, Any] | None = None
        self._card: dict[str, Any] | None = None  # It holds create_model_card's arguments.
        self.hub_model_id: str | None = None
        if args.push_to_hub:  # A missing token must not wait for the end of training.
            self.init_hf_repo()
        callbacks = [DefaultFlowCallback, *reporters, *(callbacks or ())]
        self.callback_handler = CallbackHandler(
            callbacks, self.model, self.processing_class, *self.given_optimizers
        )
        place_tensorboard_logs(self, self._settings, self._ranks, self._terminal.log)
        self.control = TrainerControl()
        self.state = TrainerState(
            is_world_process_zero=is_first, is_local_process_zero=self.is_local_process_zero()
        )
        fire(self, "on_init_end")

    def _settings_of(
        self, changed: dict[str, Any], may_choose: bool = True
    ) -> tuple[RunSettings, list[str]]:
        unset, ranks = unset_fields(self.args), launched_ranks() or 1
        settings, remarks = settings_of(changed, unset, self._implied, ranks, may_choose)
        if self._stored is not None:
            settings = self._stored.applied_to(settings, lambda _: None)
        return settings, remarks

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """Gives the batch's mean loss. A subclass may compute its own."""
        function, smoothing = self.compute_loss_func, self.args.label_smoothing_factor
        labels = inputs.get("labels")
        if smoothing and not function and labels is not None and labels.is_floating_point():
            raise InputError("label_smoothing_factor needs classes, not floats. Set it to 0.")
        loss, outputs = usual_loss(model, inputs, function, smoothing, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def train(self, resume_from_checkpoint: str | Path | bool | None = None) -> TrainOutput:
        """Trains, and saves the model to `output_dir`, with `privacy.json` if it is private."""
        began, log = time.time(), self._terminal.log
        self._take_late_changes()
        resume = resume_from_checkpoint
        resume = self.args.resume_from_checkpoint if resume is None else resume
        if resume and ResumePoint.find(with_resume(self._settings, resume)).began_in_format_1:
            # That run was planned with the script's defaults, and its steps rest on them.
            self._settings, _ = self._settings_of(self._changed, may_choose=False)
        with (
            reserved(self._settings.output, self._ranks, bool(resume) or may_overwrite(self.args)),
            matmul_precision(self.args.tf32),
        ):
            run = run_for(self, self._data_builder(), self._labels, resume)
            for line in summary(run):
                log(line)
            unset = ", ".join(unset_fields(self.args))
            if run.is_private and unset and not isinstance(self.args, TrainingArguments):
                log(
                    "These are at their library's defaults, and so are taken as not given: "
                    f"{unset}. To keep such a value, import the arguments from truetune."
                )
            hooks = CallbackHooks(run, self)
            hooks.set_training_mode()
            if hooks.frozen_norms:
                why = "epsilon would not cover" if run.is_private else "adapters are saved without"
                log(f"Batch norms stay in eval mode, as {why} their statistics.")
            with keeping_problem_type(self.model, refuses_a_change=True):
                hooks.run = preflight_check(run, log)
            outcome = self._train(hooks)
        if outcome.statement:
            log(outcome.statement["guarantee"])
            log("Epsilon does not cover losses and metrics, wherever they were shown or sent.")
        assert hooks.train_state
        loss, steps = hooks.train_state.logger.mean_loss or 0.0, self.state.global_step
        taken = steps - run.start.step
        metrics = speed_metrics("train", began, taken * run.sampler.batch_size, taken)
        metrics["train_loss"] = loss
        self.log(metrics)
        fire(self, "on_train_end")
        self._after_saving()
        return TrainOutput(steps, loss, metrics)

    def _train(self, hooks: CallbackHooks) -> Outcome:
        earlier = self._latest_hooks, self._trained_digest
        self._latest_hooks, self._trained_digest, self._is_training = hooks, None, True
        try:
            return train(hooks.run, self._terminal, hooks)
        finally:
            self._is_training = False
            if stamped_history(self.model) != hooks.run.history:  # It changed no weight.
                self._latest_hooks, self._trained_digest = earlier
            elif hooks.run.is_private:
                self._trained_digest = state_digest(self.model)

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: Sequence[str] | None = None,
        metric_key_prefix: str = "eval",
        **generation: Any,
    ) -> dict[str, Any]:
        """Each record counts once. A dict of data sets gives metrics for each."""
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str) and isinstance(self.eval_dataset, Mapping):
            dataset = self.eval_dataset.get(dataset, dataset)
        if isinstance(dataset, Mapping):
            each = (
                self.evaluate(part, ignore_keys, f"{metric_key_prefix}_{name}", **generation)
                for name, part in dataset.items()
            )
            return {name: value for metrics in each for name, value in metrics.items()}
        rows, keeps = DatasetView.of(dataset, "eval_dataset"), self.compute_metrics is not None
        metrics = self._predicted(rows, ignore_keys, metric_key_prefix, generation, keeps).metrics
        self.log(metrics)
        fire(self, "on_evaluate", metrics)
        return metrics

    def predict(
        self,
        test_dataset: Any,
        ignore_keys: Sequence[str] | None = None,
        metric_key_prefix: str = "test",
        **generation: Any,
    ) -> PredictionOutput:
        rows = DatasetView.of(test_dataset, "test_dataset")
        output = self._predicted(rows, ignore_keys, metric_key_prefix, generation, True)
        if holds_statement(folder := self._settings.output.output_dir):
            self._terminal.log(f"Epsilon does not cover predictions. Keep them out of {folder}.")
        fire(self, "on_predict", output.metrics)
        return output

    def _predicted(
        self, rows: DatasetView, ignore_keys: Any, prefix: str, generation: Any, keeps_outputs: bool
    ) -> Any:
        self._take_late_changes()
        key = rows.dataset, rows.name, self.data_collator  # The same rows are tokenised only once.
        if self._cached_loader is None or not all(map(operator.is_, self._cached_loader[0], key)):
            if self._labels is not None:
                relabelled = self._labels.applied(rows.dataset, is_for_training=False)
                rows = replace(rows, dataset=relabelled)
            self._cached_loader = key, self._data_builder().for_evaluation(rows)
        keeps_outputs = keeps_outputs and not self.args.prediction_loss_only
        predictor = Predictor(self, self._bundle, ignore_keys, generation, keeps_outputs)
        self.model.eval()  # It stays so, for scripts that go on to call the model.
        with (
            torch.no_grad(),
            self._released_weights(),
            matmul_precision(self.args.tf32),
            keeping_problem_type(self.model),
        ):
            return predictor.predict(self._cached_loader[1], prefix)

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """After private training, `privacy.json` goes with the weights."""
        self._take_late_changes()
        folder = Path(output_dir or self._settings.output.output_dir).expanduser()
        self._save(folder)
        if folder.resolve() == self._settings.output.output_dir.resolve():
            self._after_saving()

    def _save(self, folder: Path) -> None:
        is_adapter = isinstance(self.model, peft.PeftModel)  # It needs its base model to stay.
        check_usable(folder, True, self._settings.model.model_name_or_path if is_adapter else "")
        latest, output = self._latest_hooks, self._settings.output
        with ExitStack() as exits:
            if folder.resolve() != output.output_dir.resolve():
                exits.enter_context(reserved(OutputSettings(folder), self._ranks, True))
            elif not self._is_training:
                exits.enter_context(reserved(output, self._ranks, True))
            if latest is None or latest.train_state is None or not latest.run.is_private:
                with self._released_weights():
                    save_bundle(latest.run if latest else self._bundle, folder)
                return
            require_same_weights(self.model, latest.run, self._trained_digest)
            taken, accountant = latest.train_state.logger.taken, latest.train_state.accountant
            with self._released_weights():
                save_run(latest.run, folder, taken, accountant, self._terminal.log)

    def _after_saving(self) -> None:
        """Writes the card again, since a new model in `output_dir` replaces it too."""
        if self._card is not None:
            self.create_model_card(**self._card)
        if self.args.push_to_hub and not self._is_training:
            self._upload(None, commit_message="Model save", revision=self.args.hub_revision)

    def create_model_card(
        self,
        language: str | None = None,
        license: str | None = None,
        tags: str | list[str] | None = None,
        model_name: str | None = None,
        finetuned_from: str | None = None,
        tasks: str | list[str] | None = None,
        dataset_tags: str | list[str] | None = None,
        dataset: str | list[str] | None = None,
        dataset_args: str | list[str] | None = None,
        dataset_name: str | None = None,
    ) -> None:
        """Writes transformers' card, or adds these as metadata to a private run's statement."""
        self._card = fields = {
            "language": language,
            "license": license,
            "tags": tags,
            "model_name": model_name,
            "finetuned_from": finetuned_from,
            "tasks": tasks,
            "dataset_tags": dataset_tags or dataset_name,  # The latter is TRL's name.
            "dataset": dataset or dataset_name,
            "dataset_args": dataset_args,
        }
        if self._ranks.is_first:
            folder, is_private = self._settings.output.output_dir, self._settings.privacy.enabled
            write_card(self, folder, fields, is_private, self._terminal.log)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        self.hub_model_id = self._ranks.on_first(
            lambda: create_repository(self.args, token, private)
        )

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Saves the model and uploads it. Of a private run, only the release is uploaded."""
        self._take_late_changes()
        if self._settings.privacy.enabled and self._latest_hooks is None:
            raise PrivacyError("This Trainer has no private model to upload. Call train first.")
        if self.hub_model_id is None:
            self.init_hf_repo(token, private)
        self._save(self._settings.output.output_dir)
        self.create_model_card(**(self._card or {}) | card)
        revision = revision or self.args.hub_revision
        options = {"commit_message": commit_message, "run_as_future": not blocking}
        return self._upload(token, revision=revision, **options)

    def _upload(self, token: str | None, **options: Any) -> Any:
        if self.hub_model_id is None:
            self.init_hf_repo()
        if not self._ranks.is_first:
            return None
        assert self.hub_model_id
        folder, is_private = self._settings.output.output_dir, self._settings.privacy.enabled
        token = token or self.args.hub_token
        return upload(folder, self.hub_model_id, is_private, token, **options)

    def end(self) -> None:
        self.accelerator.end_training()

    def _released_weights(self) -> AbstractContextManager[None]:
        """A callback may evaluate or save while the averaged weights are not yet in the model."""
        train_state = self._latest_hooks and self._latest_hooks.train_state
        return train_state.average.in_the_model() if train_state else nullcontext()

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        logs["epoch"] = self.state.epoch
        self.state.log_history.append({**logs, "step": self.state.global_step})
        fire(self, "on_log", logs)

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        for name, value in sorted(metrics.items()):
            self._terminal.log(f"{split}  {name} = {value}")

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        """Writes to the run folder, since epsilon does not cover metrics."""
        if not self._ranks.is_first:
            return
        folder = make_run_folder(self._settings.output)
        for name in (split, "all") if combined else (split,):
            path = folder / f"{name}_results.json"
            old = json.loads(path.read_bytes()) if name == "all" and path.exists() else {}
            write_atomically(path, json.dumps(old | dict(metrics), indent=2, sort_keys=True))

    def save_state(self) -> None:
        if self._ranks.is_first:
            folder = make_run_folder(self._settings.output)
            self.state.save_to_json(str(folder / "trainer_state.json"))

    def add_callback(self, callback: type[TrainerCallback] | TrainerCallback) -> None:
        self.callback_handler.add_callback(callback)
        place_tensorboard_logs(self, self._settings, self._ranks, self._terminal.log)

    def pop_callback(self, callback: type[TrainerCallback] | TrainerCallback) -> Any:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: type[TrainerCallback] | TrainerCallback) -> None:
        self.callback_handler.remove_callback(callback)

    def is_world_process_zero(self) -> bool:
        return self._ranks.is_first

    def is_local_process_zero(self) -> bool:
        return self.accelerator.is_local_main_process

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(absence_of(name))

    def _take_late_changes(self) -> None:
        """Scripts set `trainer.args.target_epsilon` or `trainer.optimizer` after it is made."""
        changed = changed_fields(self.args, self._ours)
        settings, remarks = self._settings, list[str]()
        if changed != self._changed:
            settings, remarks = self._settings_of(changed)
            self._cached_loader = None
        require_same_model(self, self._bundle, self._settings, settings)
        self._changed, self._settings = changed, settings
        for line in remarks:
            self._terminal.log(line)
        handler, pair = self.callback_handler, (self.optimizer, self.lr_scheduler)
        if pair != (handler.optimizer, handler.lr_scheduler):
            is_old = self.lr_scheduler is handler.lr_scheduler  # It belongs to the old optimizer.
            self.given_optimizers = self.optimizer, None if is_old else self.lr_scheduler
            require_own_optimizer_fits(self, settings, False, self.model)
            handler.optimizer, handler.lr_scheduler = pair

    def _data_builder(self) -> DataBuilder:
        """Each call makes a new one, as scripts set attributes such as `data_collator` late."""
        is_ours = type(self).compute_loss is Trainer.compute_loss
        is_replaced = "compute_loss" in vars(self) or self.compute_loss_func
        has_stock_loss = is_ours and not (is_replaced or self.args.label_smoothing_factor)
        return DataBuilder(
            self._bundle,
            self._settings,
            self.args,
            self.data_collator,
            self.formatting_func,
            self.label_names,
            self._balancing,
            has_stock_loss,
            self._terminal.log,
        )


Seq2SeqTrainer = SFTTrainer = Trainer
