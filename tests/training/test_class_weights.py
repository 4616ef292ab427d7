"""--class_weights against one pass of plain autograd for each unit, and against scikit-learn."""

import copy
import json

import numpy as np
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight

from tests.models.tiny import LABELS
from tests.tasks.jobs import TAGS, rows_for, write
from tests.training.by_hand import assert_same_update, log_of, trained_weights, update_of
from truetune.cli import main
from truetune.errors import InputError
from truetune.models.for_inference import LoadedModel
from truetune.models.generate import GenerationOptions, answer

TAGGING = "token_classification"
ONE_STEP = "--optim sgd --learning_rate 1 --max_steps 1 --max_grad_norm 0"
WEIGHTS, BOUND = torch.tensor([0.5, 6.0, 2.0]), 0.3


def rows_of(task, folder):
    if task != "classification":
        return rows_for(task, folder)
    rows = rows_for("regression", folder)
    return [row | {"label": LABELS[k % 4 % 3]} for k, row in enumerate(rows)]


@pytest.fixture
def run_of(prepared, tmp_path):
    def run(task, flags, rows=None):
        path = write(tmp_path / "data.jsonl", rows or rows_of(task, tmp_path))
        return prepared("bert", f"--task {task} --data_path {path} --overwrite_output_dir {flags}")

    return run


def weighted_alone(model, example, task):
    """Each target's weighted loss and its weight, with no loss function of torch's."""
    logits, labels = (
        model(torch.tensor([example.input_ids])).logits[0],
        torch.tensor(example.labels),
    )
    if task == "multi_label":
        weights = torch.where(labels == 1, WEIGHTS, 1)
        return -weights * torch.where(labels == 1, logits, -logits).sigmoid().log(), weights
    kept = labels.reshape(-1) >= 0
    logits, labels = logits.reshape(-1, 3)[kept], labels.reshape(-1)[kept]
    return -WEIGHTS[labels] * logits.log_softmax(1)[range(len(labels)), labels], WEIGHTS[labels]


def gradient_of(loss, model):
    parts = torch.autograd.grad(loss, trained_weights(model), materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("classification", ""),
        ("classification", "--user_column who --gradient_method reference"),
        (TAGGING, "--gradient_method reference"),
        (TAGGING, "--user_column who"),
        ("multi_label", "--user_column who"),
    ],
)
def test_a_private_unit_is_clipped_and_then_given_its_share(run_of, capsys, task, flags):
    by_user, labels = "who" in flags, " ".join(TAGS if task == TAGGING else LABELS)
    flags += f" {ONE_STEP} --noise_multiplier 0 --per_example_max_grad_norm {BOUND}"
    flags += " --max_records_per_user 3" * by_user
    run = run_of(task, f"{flags} --global_batch_size 12 --labels {labels} --class_weights .5 6 2")
    model, items = copy.deepcopy(run.model), getattr(run.train.source, "tokens", run.train.source)
    units, expected = [range(k, 12, 5 if by_user else 12) for k in range(len(run.train))], 0
    for unit in units:
        losses, weights = zip(
            *(weighted_alone(model, items.items[k], task) for k in unit), strict=True
        )
        # A word of a long record counts for less in its user's mean than one of a short record.
        heaviest = max(each.max() / len(each) for each in weights) * min(map(len, weights))
        gradient = gradient_of(sum(each.mean() for each in losses) / len(unit), model) / heaviest
        expected -= gradient * min(BOUND / gradient.norm(), 1) * heaviest / 6 / len(units)
    assert_same_update(update_of(run), expected)
    assert "one example at a time" not in "".join(capsys.readouterr())
    assert "class weights were given" in (run.folder / "privacy.json").read_text()


@pytest.mark.parametrize(("task", "size"), [("classification", 5), (TAGGING, 1)])
def test_an_ordinary_step_is_the_weighted_mean_and_held_out_loss_is_not(
    run_of, tmp_path, task, size
):
    flags = f"{ONE_STEP} --global_batch_size 12 --batch_size {size} --class_weights .5,6,2"
    run = run_of(task, f"{flags} --eval_data_path {tmp_path / 'data.jsonl'}")
    model = copy.deepcopy(run.model)
    each = [weighted_alone(model, example, task) for example in run.train.source.items]
    losses, weights = map(torch.cat, zip(*each, strict=True))
    assert_same_update(update_of(run), -gradient_of(losses.mean(), model))
    assert log_of(run)[0]["eval_loss"] == pytest.approx((losses / weights).mean().item(), 1e-5)


def test_balanced_weights_of_an_ordinary_run_are_scikit_learns(run_of, tmp_path):
    tags = [tag for row in rows_of(TAGGING, tmp_path) for tag in row["ner_tags"]]
    expected = compute_class_weight("balanced", classes=np.array(TAGS), y=tags)
    run = run_of(TAGGING, f"--class_weights balanced --labels {' '.join(TAGS)} B-absent")
    assert run.losses_of.class_weights == pytest.approx([*expected, 1])
    assert dict(run.described)["class weights"].endswith(", B-absent 1 (balanced)")
    has = np.array([[k in r["labels"] for k in LABELS] for r in rows_of("multi_label", tmp_path)])
    found = run_of("multi_label", "--class_weights balanced").losses_of.class_weights
    assert found == pytest.approx((~has).sum(0) / has.sum(0))


def test_a_private_run_balances_by_its_census_and_keeps_that_when_resumed(run_of, capsys):
    rows = [{"text": "w1", "label": label} for label in ["no"] * 400 + ["yes"] * 150 + ["rare"]]
    flags = "--noise_multiplier 1 --labels no yes rare --global_batch_size 2 --save_steps 1"
    run = run_of("classification", f"{flags} --max_steps 1 --class_weights balanced", rows)
    assert "too few of rare" in capsys.readouterr().out
    update_of(run)
    census = json.loads((run.folder / "privacy.json").read_text())["census"]
    counts = np.array([census["histogram"]["no"], census["histogram"]["yes"], census["threshold"]])
    assert run.losses_of.class_weights == pytest.approx(counts.sum() / 3 / counts)
    flags += " --max_steps 2 --resume_from_checkpoint"
    resumed = run_of("classification", flags, rows)
    assert resumed.losses_of.class_weights == run.losses_of.class_weights
    with pytest.raises(InputError, match="it had balanced, and this run has 1 2 3"):
        run_of("classification", f"{flags} --class_weights 1 2 3.0", rows)


def test_weights_pass_the_checks_before_a_private_run_and_reach_its_head(
    flags_for, tmp_path, capsys
):
    def prediction(weights):
        flags = f"--data_path {path} --target_epsilon 50 --insecure_privacy_seed 1 --max_steps 1"
        flags += f" --labels no yes --class_weights {weights} --overwrite_output_dir"
        assert main(["train", *flags_for("bert", flags)]) == 0
        return answer(LoadedModel.read(str(tmp_path / "out")), "w1", GenerationOptions(1)).split()[
            0
        ]

    rows = [{"text": "w1", "label": label} for label in ["no", "yes"] * 20]
    path = write(tmp_path / "data.jsonl", rows)
    assert [prediction("1 9"), prediction("9 1")] == ["yes", "no"]
    assert "one example at a time" not in "".join(capsys.readouterr()).lower()


@pytest.mark.parametrize(
    ("task", "flags", "said"),
    [
        ("classification", "1 2", "needs 3 weights, not 2.* order: blue, green, red"),
        ("classification", "1 2 3 --target_epsilon 1", "Declare them in that order"),
        ("classification", "1 0 nan", 'not "0"'),
        ("classification", "balanced 2", 'not "balanced"'),
        ("classification", "balanced --noise_multiplier 1 --labels red blue", '"green" is not'),
        ("regression", "balanced", "regression has none"),
    ],
)
def test_weights_that_do_not_fit_are_refused(run_of, task, flags, said):
    with pytest.raises(InputError, match=said):
        run_of(task, f"--class_weights {flags}")
