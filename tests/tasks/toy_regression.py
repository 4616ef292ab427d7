"""A task from outside the package, which reads columns of its own."""

import math

from truetune.data.example import TokenizedExample
from truetune.data.reading.records import BadRecordError
from truetune.data.tokenization.formats import EncoderFormat, plain_ids
from truetune.data.tokenization.tokenize import encode_each
from truetune.tasks.sequence_head import SequenceHeadTask


class Regression(SequenceHeadTask):
    name, title = "toy_regression", "regression"
    columns = ("text", "score")
    validation_metrics = ("loss", "mae")

    def encode(self, records, encoding):
        encoder = EncoderFormat(encoding.tokenizer, encoding.max_length)

        def example(record):
            (ids,) = plain_ids(encoding.tokenizer, [record.prompt])
            return encoder.example(ids, _number(record.cells["score"]))

        return encode_each(records, example, encoding.counts)

    def dummy_example(self, ids, classes=0):
        return TokenizedExample.of(ids, 0.0, target_count=1)

    def configure(self, config, labels):
        config.num_labels, config.problem_type = 1, "regression"

    def losses(self, logits, targets):
        return (self.predictions(logits) - targets).square()

    def predictions(self, logits):
        return logits[:, 0]

    def example_scores(self, logits, targets):
        return {"mae": (self.predictions(logits) - targets).abs()}


def _number(cell):
    try:
        number = float(cell)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise BadRecordError('column "score" holds no number. Correct it')
    return number


TASK = Regression()
