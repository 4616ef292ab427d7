"""The defaults that a new task inherits."""

from types import SimpleNamespace

import torch

from tests.tasks.toy_regression import Regression
from truetune.data.example import IGNORE_INDEX, TokenizedExample
from truetune.data.reading.examples import Example


class NumberForEachToken(Regression):
    def padding(self, pad_token_id):
        return {**super().padding(pad_token_id), "labels": IGNORE_INDEX}


def test_predictions_along_the_tokens_end_where_the_labels_do():
    records = [Example("a", "", "line 1"), Example("a b", "", "line 2")]
    examples = [TokenizedExample.of([5], [0], 1), TokenizedExample.of([5, 6], [0, 0], 2)]
    outputs = {"loss": torch.ones(2), "logits": torch.tensor([[[1.0, 9.0]], [[2.0, 3.0]]])}
    evaluator = SimpleNamespace(
        request=SimpleNamespace(records=lambda: records, wanted=dict),
        run=lambda records, keeps_logits: (examples, outputs),
    )
    _, rows = NumberForEachToken().evaluate(evaluator)
    assert [row["prediction"] for row in rows] == [[1.0], [2.0, 3.0]]
