"""Computes what `evaluate` and `predict` return, as transformers' trainers do."""

import copy
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from transformers import Cache, EvalPrediction, GenerationConfig
from transformers.trainer_utils import PredictionOutput, denumpify_detensorize, speed_metrics

from truetune.backend.architectures import unwrapped
from truetune.compat.trainer.arguments import field_of
from truetune.data.example import IGNORE_INDEX
from truetune.errors import InputError
from truetune.models.generate import call_generate
from truetune.models.objectives.user_loss import UserLoss, without_cache
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.predicting import predictions_for
from truetune.training.run import ModelBundle

_NOT_FOR_GENERATION = ("decoder_input_ids", "decoder_attention_mask")


@dataclass(frozen=True)
class Predictor:
    trainer: Any
    bundle: ModelBundle
    ignore_keys: Sequence[str] | None
    generation: Mapping[str, Any]
    keeps_outputs: bool

    def predict(self, loader: MicroBatchLoader, prefix: str) -> PredictionOutput:
        """A collective."""
        began = time.time()
        found = predictions_for(loader, self._predict_batch)
        predictions, labels, inputs, losses = found.outputs or (None,) * 4
        predictions = self._decodable(predictions)
        scores = {} if found.loss is None else {"loss": found.loss}
        if (compute_metrics := self.trainer.compute_metrics) and labels is not None:
            computed = compute_metrics(EvalPrediction(predictions, labels, inputs, losses))
            scores |= self.bundle.mesh.ranks.broadcast(denumpify_detensorize(computed))
        metrics = {f"{prefix}_{k.removeprefix(f'{prefix}_')}": v for k, v in scores.items()}
        steps = math.ceil(len(loader) / loader.limit.examples)
        metrics |= speed_metrics(prefix, began, len(loader), steps)
        return PredictionOutput(predictions, labels, metrics)

    def _predict_batch(self, batch: dict[str, Any]) -> tuple[Tensor | None, Any]:
        """Gives the loss, and (predictions, labels, inputs, losses) for the metrics."""
        model, own = self.bundle.model, self.bundle.losses_of
        assert isinstance(own, UserLoss)
        labels = [batch.get(name) for name in self.trainer.label_names]
        has_labels = bool(labels) and all(each is not None for each in labels)
        generates = field_of(self.trainer.args, "predict_with_generate")
        loss, outputs = own.batch_loss(model, batch, True) if has_labels else (None, None)
        if not self.keeps_outputs:
            return loss, ()
        if generates:
            predicted = self._generated(batch, own)
        else:
            if not has_labels:
                outputs = own.computing.of(model, lambda: model(**without_cache(model, batch)))
            predicted = self._logits(outputs, has_labels)
        targets = (labels[0] if len(labels) == 1 else tuple(labels)) if has_labels else None
        if preprocess := self.trainer.preprocess_logits_for_metrics:
            predicted = preprocess(predicted, targets)
        included = self.trainer.args.include_for_metrics
        inputs = batch.get(getattr(model, "main_input_name", "input_ids"))
        rows = len(inputs) if isinstance(inputs, Tensor) else len(next(iter(batch.values())))
        losses = loss.expand(rows) if loss is not None and "loss" in included else None
        return loss, (predicted, targets, inputs if "inputs" in included else None, losses)

    def _logits(self, outputs: Any, starts_with_loss: bool) -> Any:
        if isinstance(outputs, Mapping):
            config = getattr(self.bundle.model, "config", None)
            usual = getattr(config, "keys_to_ignore_at_inference", ())
            ignored = {"loss", "past_key_values", *(self.ignore_keys or usual)}
            kept = (value for name, value in outputs.items() if name not in ignored)
            outputs = tuple(value for value in kept if not isinstance(value, Cache))
        elif isinstance(outputs, tuple) and starts_with_loss and outputs[0].ndim == 0:
            outputs = outputs[1:]
        return outputs[0] if isinstance(outputs, tuple) and len(outputs) == 1 else outputs

    def _generated(self, batch: dict[str, Any], own: UserLoss) -> Tensor:
        model, inner = self.bundle.model, unwrapped(self.bundle.model)
        if not hasattr(inner, "generation_config"):
            raise InputError("predict_with_generate needs a model that writes text.")
        left_out = (*self.trainer.label_names, *_NOT_FOR_GENERATION)
        inputs = {name: value for name, value in batch.items() if name not in left_out}
        inputs |= self._generation_options()
        return call_generate(model, inputs, own.computing, self.bundle.mesh.ranks)

    def _decodable(self, predictions: Any) -> Any:
        """Puts the pad token where -100 filled the shorter batches of generated tokens."""
        is_tokens = isinstance(predictions, np.ndarray) and predictions.dtype.kind == "i"
        if not (is_tokens and field_of(self.trainer.args, "predict_with_generate")):
            return predictions
        pad = getattr(self.bundle.tokenizer, "pad_token_id", None)
        pad = unwrapped(self.bundle.model).generation_config.pad_token_id if pad is None else pad
        return np.where(predictions == IGNORE_INDEX, pad or 0, predictions)

    def _generation_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if config := field_of(self.trainer.args, "generation_config"):
            is_object = isinstance(config, GenerationConfig)
            config = config if is_object else GenerationConfig.from_pretrained(config)
            options["generation_config"] = copy.deepcopy(config)
        if "max_new_tokens" not in self.generation:
            options["max_length"] = field_of(self.trainer.args, "generation_max_length")
        options["num_beams"] = field_of(self.trainer.args, "generation_num_beams")
        return {k: v for k, v in (options | dict(self.generation)).items() if v is not None}
