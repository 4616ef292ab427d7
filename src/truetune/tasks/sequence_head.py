"""What the tasks share whose model puts a head on one summary of the whole text."""

import inspect
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.backend.architectures import unwrapped
from truetune.backend.batch import Batch
from truetune.tasks.base import Task, model_inputs


class SequenceHeadTask(Task):
    auto_class = "AutoModelForSequenceClassification"
    model_mapping = "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING"
    peft_type = "SEQ_CLS"

    def fit_to_tokenizer(self, model: PreTrainedModel, tokenizer: Any) -> None:
        if _pools_last_token(model):
            # If every text ends in the pad token, transformers would pool one place early. With no
            # pad id it pools the true last token, as we do, and refuses padded batches.
            pad = tokenizer.pad_token_id
            ends_in_pad = tokenizer("a")["input_ids"][-1] == pad
            model.config.get_text_config().pad_token_id = None if ends_in_pad else pad

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """[examples, outputs]."""
        inner, inputs = unwrapped(model), model_inputs(batch)
        if not _pools_last_token(model):
            takes_cache = "use_cache" in inspect.signature(inner.forward).parameters
            return model(**inputs, **({"use_cache": False} if takes_cache else {})).logits
        # The model's own pooling looks for the pad token's id, which may be a real stop token.
        hidden = inner.base_model(**inputs, use_cache=False)[0]  # [examples, positions, width]
        last = batch["attention_mask"].sum(1) - 1
        pooled = hidden.gather(1, last[:, None, None].expand(-1, 1, hidden.size(2)))[:, 0]
        return inner.score(pooled)


def _pools_last_token(model: nn.Module) -> bool:
    """Whether this is a decoder with a classification head, which transformers calls `score`."""
    return isinstance(getattr(unwrapped(model), "score", None), nn.Module)
