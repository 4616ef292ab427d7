"""Builds the loaders for a script's data sets, and chooses the loss that trains on them."""

import secrets
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from truetune.backend.architectures import unwrapped
from truetune.compat.trainer.arguments import field_of, is_for_sft
from truetune.compat.trainer.dataset_view import DatasetView
from truetune.compat.trainer.model import is_causal_lm, task_info_of
from truetune.compat.trainer.problem_type import (
    first_of_each_unit,
    settle_problem_type,
    with_fitting_labels,
)
from truetune.compat.trainer.sft_tokenize import SftTokenizer, is_conversation
from truetune.data.batching.collate import MicroBatchLimit
from truetune.data.tokenization.token_store import TokenStore
from truetune.errors import InputError
from truetune.models.dummy_inputs import DummyInputs
from truetune.models.from_pretrained import position_limit
from truetune.models.objectives.task_loss import TaskLosses, evaluating, with_head
from truetune.models.objectives.user_loss import UserLoss, skips_first_label
from truetune.models.padding import rescales_with_length
from truetune.settings.train import RunSettings
from truetune.tasks.base import INPUTS
from truetune.tasks.causal_lm import CausalLM
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.batching.per_record_collator import CollatorSource, PerRecordCollatorSource
from truetune.training.run import ModelBundle
from truetune.training.setup import defaults
from truetune.training.setup.loaders import by_unit, loader_of, tokens_for
from truetune.training.terminal import Log

_ONLY_PAD = (
    transformers.DataCollatorWithPadding,
    transformers.DataCollatorForSeq2Seq,
    transformers.DataCollatorForTokenClassification,
    transformers.DataCollatorForLanguageModeling,
)


@dataclass(frozen=True)
class DataBuilder:
    bundle: ModelBundle  # It holds the script's own loss.
    settings: RunSettings
    arguments: Any
    collator: Callable[[list[Any]], Any] | None
    formatting_func: Callable[[Any], Any] | None
    label_names: list[str]
    balancing_weight: float
    has_stock_loss: bool  # The script leaves the loss to the model.
    log: Log
    tokenizer_class = SftTokenizer

    def for_training(self, rows: DatasetView) -> tuple[ModelBundle, MicroBatchLoader]:
        """A collective."""
        bundle, private = self.bundle, self.settings.privacy.enabled
        rows, users = replace(rows, is_private=private), None
        items = self._tokenized(rows)
        # Our own loader pads if the model allows, which says nothing of a script's loss.
        may_be_ours = bundle.task_info and (self.has_stock_loss or not private)
        if items is not None and self.collator is None and may_be_ours:
            loader = loader_of(items, bundle, self.settings, self.log)
        else:
            source = self._collated(rows, items)
            if column := self._user_column:
                users = rows.users(column) if items is None else items.users
            if items is None:
                bundle = self._with_its_task(source, users)
            loader = self._collated_loader(source)
        if bundle.task_info and items is not None and is_conversation(rows.first):
            bundle = replace(bundle, task_info=replace(bundle.task_info, kind="chat"))
        losses_of = self._losses_for(loader)
        if private and isinstance(losses_of, TaskLosses):  # It would overlook any other input.
            loader = replace(loader, has_same_inputs=True)
        if self._user_column and isinstance(losses_of, UserLoss) and bundle.mesh.shards:
            raise InputError(
                "With a sharded model, user_column needs a model that writes text, with its own "
                "loss. Train this one without fsdp or deepspeed."
            )
        loader = by_unit(loader, self.settings, self.log, users)
        return replace(bundle, losses_of=losses_of), loader

    def _with_its_task(self, source: CollatorSource, users: Any) -> ModelBundle:
        """A classifier's task is known only once its problem type is."""
        model, tokenizer, count = self.bundle.model, self.bundle.tokenizer, len(source.lengths)
        if self.settings.privacy.enabled:
            samples = first_of_each_unit(count, users)
        else:  # Its collator may need a whole batch.
            limit = defaults.micro_batch_limit(self.settings.steps, self.bundle.mesh)
            samples = [list(range(min(count, limit.examples)))]
        settle_problem_type(model, source, samples, self.has_stock_loss, self.log)
        task_info = task_info_of(model, tokenizer, self.settings.model.load_in_4bit)
        return replace(self.bundle, task_info=task_info)

    def _collated_loader(self, source: CollatorSource) -> MicroBatchLoader:
        mesh, private = self.bundle.mesh, self.settings.privacy.enabled
        if private:
            source = PerRecordCollatorSource(
                **vars(source), pad_token_id=self.pad_token_id or 0, has_decoder=self.has_decoder
            )
            source.require_stateless()
        limit = defaults.micro_batch_limit(self.settings.steps, mesh)
        is_usual = self.collator is None or type(self.collator) in _ONLY_PAD
        keeps_examples_apart = is_usual and self.has_stock_loss and self.bundle.task_info
        if not (private or keeps_examples_apart):  # Its batches must stay whole.
            limit = replace(limit, cost=None)
        reads_images = self.bundle.task_info and self.bundle.task_info.task.reads_images
        if self._user_column and limit.tokens and reads_images:  # They have no tokens to count.
            most = self.settings.units.max_records_per_user
            limit = replace(limit, examples=max(limit.examples // most, 1))
        same_length = private and rescales_with_length(self._config)
        return MicroBatchLoader(source, limit, same_length, mesh, self.has_decoder)

    @property
    def _user_column(self) -> str | None:
        return self.settings.units.user_column if self.settings.protects_users else None

    def for_evaluation(self, rows: DatasetView) -> MicroBatchLoader:
        limit, mesh = MicroBatchLimit(self.arguments.per_device_eval_batch_size), self.bundle.mesh
        items = self._tokenized(rows)
        if items is not None and self.collator is None and self.bundle.task_info:
            same_length = rescales_with_length(self._config)
            return MicroBatchLoader(tokens_for(items, self.bundle), limit, same_length, mesh)
        return MicroBatchLoader(self._collated(rows, items), limit, False, mesh)

    @property
    def is_causal(self) -> bool:
        if self.bundle.task_info:
            return self.bundle.task_info.task.is_causal
        return is_causal_lm(self.bundle.model)

    @property
    def has_decoder(self) -> bool:
        return getattr(self._config, "is_encoder_decoder", False)

    @property
    def pad_token_id(self) -> int | None:
        pad = getattr(self._tokenizer, "pad_token_id", None)
        return getattr(self._config, "pad_token_id", None) if pad is None else pad

    @property
    def _config(self) -> Any:
        return getattr(unwrapped(self.bundle.model), "config", None)

    @property
    def _tokenizer(self) -> Any:
        return getattr(self.bundle.tokenizer, "tokenizer", self.bundle.tokenizer)

    def _is_for_texts(self, rows: DatasetView) -> bool:
        """Tells whether SFTTrainer would tokenise these rows, or at least give them labels."""
        first, options = rows.first, field_of(self.arguments, "dataset_kwargs") or {}
        if not self.is_causal or not isinstance(first, Mapping):
            return False
        if options.get("skip_prepare_dataset"):
            return False
        if is_for_sft(self.arguments) or self.formatting_func:
            return True
        if "input_ids" in first:
            lacks_labels = "labels" not in first and "label" not in first
            return self.collator is None and lacks_labels and not rows.is_for_predict
        return self.collator is None or self.arguments.remove_unused_columns

    def _tokenized(self, rows: DatasetView) -> TokenStore | None:
        """Gives None unless the rows are texts. For a private run's records it is a collective."""
        if not self._is_for_texts(rows):
            return None
        if self._tokenizer is None or self._tokenizer.pad_token_id is None:
            raise InputError("Records of text need a tokenizer. Pass it as processing_class.")
        if self.formatting_func and "input_ids" in rows.first:
            self.log("formatting_func has no effect, since the records are tokenised already.")
        length = field_of(self.arguments, "max_length") or sys.maxsize
        length = min(length, position_limit(self.bundle.model, self._config) or length)
        texts = self.tokenizer_class(self._tokenizer, self.arguments, self.formatting_func, length)
        if not rows.is_private:
            return texts.tokenize(rows, self.log)
        secret = self.settings.privacy.insecure_privacy_seed
        if secret is None:
            secret = self.bundle.mesh.ranks.broadcast(secrets.randbits(128))
        return replace(texts, secret=secret).tokenize(rows, self.log, self._user_column)

    def _collated(self, rows: DatasetView, items: TokenStore | None) -> CollatorSource:
        """`items` are the rows' tokens, if they are texts."""
        collator = self.collator or _usual_collator(self.bundle.tokenizer)
        shifts = skips_first_label(self.bundle.model)
        if items is not None:
            if self.collator is None:
                pad = partial(CausalLM().collate, pad_token_id=self._tokenizer.pad_token_id)
                return CollatorSource(
                    lambda some: [items[k] for k in some], pad, items.lengths, shifts
                )

            def tokenised(records: Any) -> list[Any]:
                chosen = (items[record] for record in records)
                return [{"input_ids": item.input_ids, "labels": item.labels} for item in chosen]

            return CollatorSource(tokenised, collator, items.lengths, shifts)
        if self.formatting_func:
            raise InputError("formatting_func is for causal language models. Tokenise the records.")
        if self.collator is None and isinstance(rows.first, str):
            raise InputError(
                f'{rows.name}[0] is a str. Give each record as a dict, such as {{"text": ...}}.'
            )
        if self.collator is None and isinstance(rows.first, tuple | list | Tensor):
            raise InputError(
                f"{rows.name}[0] is a {type(rows.first).__name__}, so its values have no names. "
                "Pass a data_collator that returns a dict of the model's inputs."
            )
        if self.arguments.remove_unused_columns:
            rows = rows.for_model(self.bundle.model, self.label_names)
        if self.has_stock_loss:
            collator = with_fitting_labels(collator, self.bundle.model)
        return CollatorSource(rows, collator, rows.lengths(), shifts)

    def _losses_for(self, loader: MicroBatchLoader) -> TaskLosses | UserLoss:
        """Prefers our loss where it equals the model's: it is quicker, and can add a router's."""
        own, task_info = self.bundle.losses_of, self.bundle.task_info
        assert isinstance(own, UserLoss)
        if task_info and task_info.task.generates and self.has_stock_loss:
            computing = own.computing
            ours = TaskLosses(task_info.task, computing.precision, 0.0, computing.quantised)
            if self._gives_the_same(ours, own, loader):
                ours = replace(ours, balancing_weight=self.balancing_weight)
                return with_head(ours, self.bundle.model)
        if self.balancing_weight:
            raise InputError(
                "The router's balancing loss can be added only to the model's usual loss, on "
                "tokens and labels. Pass router_aux_loss_coef=0."
            )
        return own

    def _gives_the_same(self, ours: TaskLosses, own: UserLoss, loader: MicroBatchLoader) -> bool:
        model, ranks = self.bundle.model, self.bundle.mesh.ranks
        batch = loader.dummy_batch().tensors
        is_plain = batch.keys() - set(INPUTS) == {"labels"} and "attention_mask" in batch
        is_plain &= all(isinstance(each, Tensor) and each.ndim == 2 for each in batch.values())
        if ranks.all_reduce_max(not is_plain):
            return False
        if self.settings.privacy.enabled:  # No record may choose the loss of the others.
            batch = DummyInputs.for_model(model).short_example(batch, batch.keys())
        with evaluating(model):
            found, expected = ours(model, batch).mean(), own(model, batch).nan_to_num(0)
        tolerance = 1e-4 if own.computing.precision == "fp32" else 2e-2
        return not ranks.all_reduce_max(not torch.allclose(found, expected, rtol=tolerance))


def _usual_collator(processor: Any) -> Callable[[list[Any]], Any]:
    pads = transformers.PreTrainedTokenizerBase | transformers.SequenceFeatureExtractor
    padding = transformers.DataCollatorWithPadding(processor)
    return padding if isinstance(processor, pads) else transformers.default_data_collator
