import numpy as np
import pytest
import torch

from truetune.data.batching.collate import collate
from truetune.data.example import TokenizedExample
from truetune.data.tokenization.token_store import TokenStore


def test_arrays_of_any_shape_and_dtype_come_back_and_are_stacked():
    pixels = np.arange(2 * 3 * 5, dtype=np.uint8).reshape(2, 3, 5)
    examples = [
        TokenizedExample({"pixel_values": each, "labels": [0.5, k]}, 1, user=k)
        for k, each in enumerate(pixels)
    ]
    store = TokenStore.of(examples)
    assert list(store) == examples
    batch = collate(list(store), padding={})
    assert torch.equal(batch.pop("pixel_values"), torch.from_numpy(pixels))
    assert {name: each.tolist() for name, each in batch.items()} == {"labels": [[0.5, 0], [0.5, 1]]}


def test_examples_must_have_the_same_arrays():
    with pytest.raises(ValueError, match="an earlier one"):
        TokenStore.of([TokenizedExample.of([5], 1, 1), TokenizedExample.of([5], 1.5, 1)])


def test_the_fingerprint_is_the_one_that_checkpoints_store():
    texts = [TokenizedExample.of([5, 6, 7], [-100, 6, 7], 2), TokenizedExample.of([8], [9, 1], 2)]
    classes = [TokenizedExample({"input_ids": [5, 6], "labels": 2}, 1, user=70)]
    assert [TokenStore.of(each).fingerprint for each in (texts, classes)] == [
        "758ab84bf1a7aea2",
        "2cacdb592f514ff0",
    ]
