import itertools
import random

import numpy as np
import pytest
import torch

from truetune.data.batching.collate import (
    Buckets,
    MicroBatchLimit,
    longest_first,
    split_micro_batches,
)
from truetune.data.example import TokenizedExample
from truetune.data.tokenization.token_store import TokenStore
from truetune.tasks.registry import task_named


def test_collate_pads_on_the_right_and_masks_by_position():
    # 9 is both the stop token and the pad token.
    batch = task_named("seq2seq").collate(
        [TokenizedExample.of([5, 9], [7, 8, 9], 3), TokenizedExample.of([9, 6, 9], [9], 1)],
        pad_token_id=9,
    )
    assert {name: tensor.tolist() for name, tensor in batch.items()} == {
        "input_ids": [[5, 9, 9], [9, 6, 9]],
        "attention_mask": [[1, 1, 0], [1, 1, 1]],
        "labels": [[7, 8, 9], [9, -100, -100]],
    }
    assert {tensor.dtype for tensor in batch.values()} == {torch.long}


def test_class_ids_are_one_number_an_item():
    assert task_named("classification").collate(
        [TokenizedExample.of([5], 0, 1), TokenizedExample.of([5, 6], 2, 1)], 0
    )["labels"].tolist() == [0, 2]


def random_items(count=60):
    lengths = random.Random(0)
    return [
        TokenizedExample.of([n] * lengths.randint(1, 4), [n] * lengths.randint(1, 2), 1)
        for n in range(count)
    ]


def micro_batches(items, size, same_length=False):
    lengths = TokenStore.of(items).lengths
    order = longest_first(range(len(items)), lengths)
    return [
        [items[k] for k in order[span]]
        for span in split_micro_batches(lengths[order], MicroBatchLimit(size), same_length)
    ]


@pytest.mark.parametrize("same_length", [False, True])
@pytest.mark.parametrize("size", [1, 7, 100])
def test_micro_batches_hold_each_item_once_longest_first(size, same_length):
    batches = list(micro_batches(random_items(), size, same_length))
    items = [item for batch in batches for item in batch]
    assert sorted(item.input_ids[0] for item in items) == list(range(60))
    assert all(1 <= len(batch) <= size for batch in batches)
    lengths = [len(item.input_ids) + len(item.labels) for item in items]
    assert lengths == sorted(lengths, reverse=True)


def test_micro_batches_are_full_but_for_the_last():
    assert [len(batch) for batch in micro_batches(random_items(), 25)] == [25, 25, 10]


def test_same_length_micro_batches_need_no_padding():
    batches = [
        task_named("seq2seq").collate(batch, -1)
        for batch in micro_batches(random_items(), 100, same_length=True)
    ]
    assert len(batches) == 4 * 2
    assert all((tensor >= 0).all() for batch in batches for tensor in batch.values())


@pytest.mark.parametrize("same_length", [False, True])
def test_an_empty_step_has_no_micro_batches(same_length):
    assert list(micro_batches([], 4, same_length)) == []


@pytest.mark.parametrize("seed", range(10))
def test_no_other_cuts_within_the_limit_cost_less(seed):
    lengths, limit = (
        np.random.default_rng(seed).integers(1, 20, (8, 2)),
        MicroBatchLimit(4, 70, cost=9),
    )

    def cost_of(cuts):
        parts = [lengths[first:last] for first, last in itertools.pairwise(cuts)]
        padded = [len(part) * part.max(0).sum() for part in parts]
        fits = max(map(len, parts)) <= limit.examples and max(padded) <= limit.tokens
        return sum(padded) + limit.cost * len(parts) if fits else np.inf

    every = (inner for count in range(8) for inner in itertools.combinations(range(1, 8), count))
    found = cost_of([0, *(span.stop for span in split_micro_batches(lengths, limit))])
    assert found == min(cost_of([0, *inner, 8]) for inner in every) < np.inf


def test_a_record_beyond_the_limit_gets_a_pass_to_itself():
    assert split_micro_batches(np.array([[90], [5], [5]]), MicroBatchLimit(8, 20, cost=99)) == [
        slice(0, 1),
        slice(1, 3),
    ]


def test_buckets_are_few_waste_little_and_end_at_the_limits():
    buckets = Buckets((100, 1000), expected_records=64)
    widths = {length: buckets.width(length) for length in range(1, 1001)}
    expected = [8, 16, 24, 32, 48, 64, 96, 100, 128, 192, 256, 384, 512, 768, 1000]
    assert sorted(set(widths.values())) == expected
    assert all(length <= width <= max(length + 7, 1.5 * length) for length, width in widths.items())
    assert buckets.width(1001) == 1001


def test_a_buckets_rows_stay_within_the_limit():
    buckets, limit = Buckets((1024,), expected_records=500), MicroBatchLimit(32, 2048, cost=128)
    assert [buckets.rows(tokens, 4, limit) for tokens in (8, 256, 1024, 4096)] == [32, 8, 2, 1]


def test_a_large_batch_of_log_normal_lengths_has_few_shapes_and_little_filler():
    buckets, limit = Buckets((1024,), expected_records=1024), MicroBatchLimit(64, 8192, cost=2048)
    lengths = np.random.default_rng(0).lognormal(np.log(100), 0.6, 1024).astype(int).clip(1, 1024)
    widths, counts = np.unique([buckets.width(int(each)) for each in lengths], return_counts=True)
    rows = np.array([buckets.rows(int(width), 4, limit) for width in widths])
    assert len(widths) <= 32
    assert (-(-counts // rows) * rows * widths).sum() < 1.25 * lengths.sum()
