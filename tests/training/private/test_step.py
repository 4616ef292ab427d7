"""What the guarantee rests on: the draws, the noise and the count of steps."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from tests.models.tiny import records_for
from tests.training.by_hand import assert_same_update, log_of, update_of
from truetune.data.batching.collate import MicroBatchLimit
from truetune.gradients.api import backward_clipped
from truetune.privacy.accounting import epsilon_of
from truetune.training.terminal import Terminal
from truetune.training.train import train

SGD = "--optim sgd --learning_rate 1 --overwrite_output_dir"


def statement_of(run):
    return json.loads((run.folder / "privacy.json").read_text())


def noise_by_weight(prepared, name, flags, multiplier):
    """The difference that noise makes to one step of SGD."""
    flags += f" {SGD} --max_steps 1 --insecure_privacy_seed 1 --per_example_max_grad_norm 0.5"
    runs = [prepared(name, f"{flags} --noise_multiplier {each}") for each in (multiplier, 0)]
    for run in runs:
        train(run, Terminal())
    noisy, clean = (dict(run.model.named_parameters()) for run in runs)
    return {key: (noisy[key] - clean[key]).detach() for key in noisy}, noisy


@pytest.mark.parametrize(
    ("name", "flags"),
    [("gpt2_unused", ""), ("t5", ""), ("bert", "--use_peft --labels blue green red")],
)
def test_each_trainable_weight_gets_the_stated_noise_once(prepared, name, flags):
    flags += " --global_batch_size 6 --per_device_train_batch_size 2 --num_records 10"
    noise, weights = noise_by_weight(prepared, name, flags, multiplier=3)
    standard = {key: (value / (3 * 0.5 / 6)).flatten() for key, value in noise.items()}
    for key, values in standard.items():
        if not weights[key].requires_grad:
            assert not values.any(), key
            continue
        low, high = stats.chi2.ppf([1e-6, 1 - 1e-6], len(values))
        assert low < values.square().sum() < high, key
    together = torch.cat([values for key, values in standard.items() if weights[key].requires_grad])
    assert together.std() == pytest.approx(1, abs=4 / math.sqrt(2 * len(together)))


def test_each_step_gets_new_noise(prepared):
    flags = f"{SGD} --noise_multiplier 1000 --insecure_privacy_seed 1 --learning_rate 0.01"
    one, four = (update_of(prepared("gpt2", f"{flags} --max_steps {n}")) for n in (1, 4))
    assert four.std() / one.std() == pytest.approx(2, rel=0.05)


def test_two_private_runs_with_one_seed_differ(prepared):
    flags = f"{SGD} --noise_multiplier 5 --global_batch_size 5 --seed 7 --num_records 10"
    first, second = (prepared("gpt2", f"{flags} --max_steps 20") for _ in range(2))
    for part in ("records", "seed"):
        drawn = [
            [getattr(step, part) for step in run.sampler.steps_from()] for run in (first, second)
        ]
        assert drawn[0] != drawn[1]
    updates = [update_of(prepared("gpt2", f"{flags} --max_steps 1")) for _ in range(2)]
    assert abs(torch.cosine_similarity(*updates, dim=0)) < 0.2


def test_batch_sizes_are_binomial_at_the_accounted_rate(prepared):
    flags = "--noise_multiplier 1 --global_batch_size 3 --max_steps 3000 --insecure_privacy_seed 0"
    run = prepared("gpt2", f"{flags} --num_records 10")
    assert run.privacy.mechanism.sample_rate == 0.3
    sizes = [min(7, len(step.records)) for step in run.sampler.steps_from()]
    chances = [*stats.binom.pmf(range(7), 10, 0.3), stats.binom.sf(6, 10, 0.3)]
    assert stats.chisquare(np.bincount(sizes), 3000 * np.array(chances)).pvalue > 1e-3


def seed_with_empty_first_draw(prepared, flags):
    for seed in range(50):
        run = prepared("gpt2", f"{flags} --num_records 10 --insecure_privacy_seed {seed}")
        if not next(run.sampler.steps_from()).records:
            return run
    raise AssertionError("a third of all draws should be empty")


def test_an_empty_draw_is_noised_and_stepped(prepared):
    flags = f"{SGD} --noise_multiplier 2 --global_batch_size 1 --max_steps 1"
    run = seed_with_empty_first_draw(prepared, flags)
    assert update_of(run).std() == pytest.approx(2 * 0.1, rel=0.05)
    assert statement_of(run)["steps"] == 1
    assert log_of(run)[0]["loss"] is None


def test_steps_run_scheduled_and_accounted_agree_when_draws_are_empty(prepared):
    flags = "--noise_multiplier 1 --global_batch_size 1 --num_train_epochs 0.6 --logging_steps 1"
    run = seed_with_empty_first_draw(
        prepared, f"{flags} --lr_scheduler_type linear --learning_rate 0.006"
    )
    train(run, Terminal())
    log = log_of(run)
    assert [entry["step"] for entry in log] == [1, 2, 3, 4, 5, 6]
    assert [e["learning_rate"] for e in log] == pytest.approx([n / 1000 for n in range(6, 0, -1)])
    assert [e["epsilon"] for e in log] == [epsilon_of(1, 0.1, n, 1e-5) for n in range(1, 7)]
    assert statement_of(run)["steps"] == 6


def test_the_statement_holds_the_run_and_meets_the_target(prepared):
    run = prepared(
        "gpt2", "--target_epsilon 3 --global_batch_size 4 --max_steps 3 --num_records 10"
    )
    train(run, Terminal())
    stated = statement_of(run)
    assert (stated["sample_rate"], stated["steps"], stated["max_grad_norm"]) == (0.4, 3, 0.1)
    assert stated["epsilon"] == epsilon_of(stated["noise_multiplier"], 0.4, 3, stated["delta"])
    assert 2.98 < stated["epsilon"] <= 3


def test_a_batch_larger_than_the_data_is_divided_by_the_data(prepared, capsys):
    flags = f"{SGD} --noise_multiplier 0 --max_steps 1 --global_batch_size"
    whole, larger = (update_of(prepared("gpt2", f"{flags} {size}")) for size in (10, 64))
    assert_same_update(larger, whole)
    assert capsys.readouterr().out.count("(64) is larger than the data (10 records)") == 1


def test_max_grad_norm_acts_after_the_noise(prepared):
    run = prepared("gpt2", f"{SGD} --noise_multiplier 50 --max_steps 1 --max_grad_norm 0.25")
    assert update_of(run).norm() == pytest.approx(0.25, rel=1e-3)


class Poisoned:
    """The run's own losses, but NaN for any example that begins with `token`."""

    def __init__(self, losses_of, token):
        self.losses_of, self.token = losses_of, token

    def __call__(self, model, batch):
        poison = torch.where(batch["input_ids"][:, 0] == self.token, math.nan, 1.0)
        return self.losses_of(model, batch) * poison


def test_a_non_finite_example_counts_as_zero(prepared):
    flags = f"{SGD} --noise_multiplier 0 --max_steps 1 --global_batch_size 10"
    run, rest = prepared("gpt2", flags), prepared("gpt2", flags)
    token = run.train.source.items[0].input_ids[0]
    found = update_of(replace(run, losses_of=Poisoned(run.losses_of, token)))
    assert math.isfinite(log_of(run)[0]["loss"])
    weights = list(rest.model.parameters())
    total = [torch.zeros_like(weight) for weight in weights]
    for batch in replace(rest.train, limit=MicroBatchLimit(1)).micro_batches(range(10)):
        if batch.tensors["input_ids"][0, 0] != token:
            rest.losses_of(rest.model, batch.tensors).sum().backward()
            torch.nn.utils.clip_grad_norm_(weights, 0.1)
            total = [part + weight.grad for part, weight in zip(total, weights, strict=True)]
            rest.model.zero_grad()
    assert_same_update(found, -torch.cat([part.flatten() for part in total]) / 10)


def test_the_reason_for_the_slow_path_is_told_once(prepared, capsys):
    run = prepared("gpt2", "--noise_multiplier 0 --max_steps 3 --global_batch_size 10")

    def reads_a_value(model, batch):
        batch["input_ids"].tolist()
        return run.losses_of(model, batch)

    train(replace(run, losses_of=reads_a_value), Terminal())
    assert capsys.readouterr().out.count("one example at a time") == 1


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "bert", "llama_classifier"])
@pytest.mark.parametrize(
    "way", ["", "--use_peft --load_in_4bit --gradient_checkpointing", "--bf16"]
)
def test_our_losses_are_carried_by_the_trace(prepared, name, way):
    run = prepared(name, way)
    (batch,) = run.train.micro_batches(range(10))
    clipped = backward_clipped(run.model, run.losses_of, batch.tensors, 0.1)
    assert clipped.method == "trace", clipped.reason


@pytest.mark.parametrize("holds_out", [False, True])
def test_the_report_shows_how_many_were_clipped_and_quotes_no_private_record(
    prepared, workshop, holds_out
):
    held_out = f"--eval_data_path {workshop.data('pairs')}" * holds_out
    run = prepared("t5", f"--noise_multiplier 0 --max_steps 1 --global_batch_size 10 {held_out}")
    train(run, Terminal())
    page = (run.run_folder / "report.html").read_text()
    assert log_of(run)[-1]["clipped_share"] == 1
    assert "clipped" in page
    assert (records_for("t5")[0]["completion"] in page) == holds_out
