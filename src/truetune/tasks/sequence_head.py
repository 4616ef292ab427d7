"""What the tasks share whose model puts a head on one summary of the whole text."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import PreTrainedModel

from truetune.backend.architectures import unwrapped
from truetune.backend.batch import Batch
from truetune.data.example import TokenizedExample
from truetune.data.reading.examples import Example
from truetune.data.tokenization.formats import EncoderFormat, plain_ids
from truetune.data.tokenization.tokenize import Encoding, chunks
from truetune.tasks.base import Task, model_inputs


class SequenceHeadTask(Task):
    auto_class = "AutoModelForSequenceClassification"
    model_mapping = "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING"
    pools = True
    peft_type: ClassVar[str | None] = "SEQ_CLS"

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


def labelled_texts(
    records: Iterable[Example], encoding: Encoding, label_of: Callable[[Example], Any]
) -> Iterator[TokenizedExample | None]:
    """An example of each record's text, with what `label_of` makes of the record as its label."""
    encoder = EncoderFormat(encoding.tokenizer, encoding.max_length)
    for chunk in chunks(records):
        texts = plain_ids(encoding.tokenizer, [record.prompt for record in chunk])
        yield from map(encoder.example, texts, map(label_of, chunk))


def _pools_last_token(model: nn.Module) -> bool:
    """Whether this is a decoder with a classification head, which transformers calls `score`."""
    return isinstance(getattr(unwrapped(model), "score", None), nn.Module)
