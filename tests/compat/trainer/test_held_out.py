"""A private run never chooses its weights on records that it trains on."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from transformers import EarlyStoppingCallback

import truetune
from truetune.compat.trainer.dataset_view import DatasetView
from truetune.compat.trainer.held_out import Comparison

PRIVATE = {"noise_multiplier": 0, "max_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
BEST = {"load_best_model_at_end": True, "save_strategy": "steps", "save_steps": 1}
PAD = 1


def tokens(numbers):
    return [{"id": i, "input_ids": [3, 5 + n, 6], "label": n % 2} for i, n in enumerate(numbers)]


def token_lists(numbers):
    return [row["input_ids"] for row in tokens(numbers)]


def padded(numbers):
    ids = [[PAD, PAD, 3, 5 + n, 6, PAD] for n in numbers]
    return [{"input_ids": torch.tensor(each), "labels": 0} for each in ids]


def masked(numbers):
    mask = np.array([1, 1, 1, 0])
    return [{"input_ids": np.array([3, 5 + n, 6, 9]), "attention_mask": mask} for n in numbers]


def chats(numbers):
    return [{"messages": [{"role": "user", "content": f"w{n}"}]} for n in numbers]


def chats_in_arrow(numbers):
    odd = {"messages": [{"role": "tool", "content": "", "name": "clock"}]}
    return Dataset.from_list([odd, *chats(numbers)]).select(range(1, len(numbers) + 1))


def notes(numbers):
    return [{"note_id": f"n{i}", "body": f"w{n}", "label": 0} for i, n in enumerate(numbers)]


def points(numbers):
    return [([n + 0.1, 0.2], 0) for n in numbers]


def point_tensors(numbers):
    inputs = torch.tensor([[n + 0.1, 0.2, 0] for n in numbers])
    return TensorDataset(torch.arange(len(numbers)), inputs)


def images(numbers):
    return [(Image.new("L", (2, 2), 9 + n), 0) for n in numbers]


def noisy(numbers):
    data = Dataset.from_dict({"x": [[n + 2.0] for n in numbers]})
    return data.with_transform(lambda rows: {"x": torch.rand(len(rows["x"]), 1)})


def overlap(held_out, train, has_decoder=False, user_column=None):
    inputs, texts = frozenset({"input_ids", "labels"}), frozenset({"messages"})
    comparison = Comparison(inputs, texts, has_decoder, PAD, user_column)
    return comparison.overlap(DatasetView.of(held_out, "eval"), DatasetView.of(train, "train"))


@pytest.mark.parametrize(
    ("held_out", "train"),
    [
        (tokens, tokens),
        (tokens, lambda numbers: Dataset.from_list(tokens(numbers)).with_format("torch")),
        (padded, tokens),
        (masked, padded),
        (chats, chats_in_arrow),
        (notes, notes),
        (points, point_tensors),
        (images, images),
        (lambda numbers: [(row["input_ids"], 0) for row in padded(numbers)], token_lists),
        (noisy, noisy),
        (lambda numbers: Subset(tokens(range(200)), numbers), tokens),
    ],
)
def test_a_copy_is_found_in_any_form_and_other_records_are_not(held_out, train):
    found = overlap(held_out([150, 70, 151]), train(range(100)))
    assert found == "eval[1] has the same content as train[70]"
    assert overlap(held_out([150, 151]), train(range(100))) is None


def test_subsets_of_one_set_overlap_even_if_it_reads_at_random():
    class Augmented(torch.utils.data.Dataset):
        def __len__(self):
            return 9

        def __getitem__(self, _):
            return torch.rand(3), 0

    base = Augmented()
    train = Subset(Subset(base, [8, 7, 6, 5]), [1, 2])
    assert overlap(Subset(base, [0, 6]), train) == "eval[1] is train[1]"
    assert overlap(Subset(base, [0, 5]), train) is None


def test_another_answer_to_one_prompt_is_another_record():
    train = [{"input_ids": [5, 6], "labels": [7, 8]}]
    assert overlap([{"input_ids": [5, 6], "labels": [7, 8, -100]}], train, has_decoder=True)
    assert not overlap([{"input_ids": [5, 6], "labels": [7, 9]}], train, has_decoder=True)


def test_a_shared_user_is_found_in_any_spelling():
    train = [row | {"who": who} for row, who in zip(tokens([0, 1]), ["Ann", 7], strict=True)]
    found = [
        overlap([tokens([5])[0] | {"who": who}], train, user_column="who")
        for who in ("ann ", torch.tensor(7.0), "Bob")
    ]
    assert found == [*(f"eval[0] has the same user as train[{i}]" for i in (0, 1)), None]


def test_sets_that_cannot_be_compared_are_refused():
    with pytest.raises(truetune.PrivacyError, match="no column of content in common"):
        overlap(notes([1]), tokens([2]))
    with pytest.raises(truetune.PrivacyError, match='both need the column "who"'):
        overlap(tokens([1]), tokens([2]), user_column="who")


@pytest.fixture
def trainer(parts, arguments):
    def of(held_out, callbacks=(), train=None, **fields):
        given = parts("bert") | {"train_dataset": train or tokens(range(8))}
        given |= {"eval_dataset": held_out, "callbacks": callbacks}
        return truetune.Trainer(args=arguments(**PRIVATE | fields), **given)

    return of


@pytest.mark.parametrize(
    "choice",
    [
        BEST,
        {"metric_for_best_model": "loss"},
        {"save_strategy": "best", "metric_for_best_model": "loss"},
        {"callbacks": [EarlyStoppingCallback()]},
    ],
)
def test_every_choice_by_score_refuses_an_overlap(trainer, choice):
    held_out = {"other": tokens([9]), "mixed": masked([10, 7])}
    message = r'eval_dataset\["mixed"\]\[1\] has the same content as train_dataset\[7\]'
    with pytest.raises(truetune.PrivacyError, match=message):
        trainer(held_out, **choice).train()


def test_trainer_refuses_a_shared_user(trainer):
    train, held_out = ([row | {"who": row["id"]} for row in tokens(n)] for n in ([0, 1], [9]))
    with pytest.raises(truetune.PrivacyError, match=r"same user as train_dataset\[0\]"):
        trainer(held_out, train=train, user_column="who", **BEST).train()


def test_other_records_may_choose_and_the_same_may_be_watched(trainer):
    assert trainer(tokens([9, 10]), **BEST).train().global_step == 1
    assert trainer(tokens([6, 7]), folder="watched").train().global_step == 1
