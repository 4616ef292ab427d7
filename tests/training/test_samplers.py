"""The plan of an ordinary run, what is logged along it, and the defaults."""

import io
import math

import pytest
import torch
from rich.console import Console

from tests.training.by_hand import batch_of, log_of, twin_of
from truetune.distributed.mesh import Mesh
from truetune.errors import TrainingError
from truetune.settings.groups import StepSettings
from truetune.training.samplers import ShuffleSampler, count_of
from truetune.training.setup import defaults
from truetune.training.terminal import Terminal
from truetune.training.train import train


def test_each_epoch_visits_each_record_once_in_a_new_order():
    steps = list(
        ShuffleSampler(records=10, batch_size=4, steps=6, seed=0, order_seed=0).steps_from()
    )
    first, second = ([r for step in half for r in step.records] for half in (steps[:3], steps[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert [step.number for step in steps if step.ends_epoch] == [3, 6]


def test_a_plan_can_be_entered_at_any_step():
    sampler = ShuffleSampler(records=10, batch_size=4, steps=8, seed=0, order_seed=0)
    assert list(sampler.steps_from(4)) == list(sampler.steps_from())[4:]


def test_a_share_of_the_run_is_not_rounded_up_by_floating_point():
    assert [count_of(value, 100) for value in (0, 0.07, 0.001, 5)] == [0, 7, 1, 5]


def test_an_epoch_shorter_than_the_window_is_one_whole_step(prepared, capsys):
    window = "--per_device_train_batch_size 2 --gradient_accumulation_steps 32"
    schedule = "--lr_scheduler_type cosine --warmup_ratio 0.03 --learning_rate 1e-3"
    run = prepared("llama", f"{window} {schedule} --num_train_epochs 5 --logging_steps 1")
    assert "(64) is larger than the data" in capsys.readouterr().out
    assert [sorted(step.records) for step in run.sampler.steps_from()] == [list(range(10))] * 5
    train(run, Terminal())
    cosine = [0, *(1e-3 * (1 + math.cos(math.pi * n / 4)) / 2 for n in range(4))]
    assert [entry["learning_rate"] for entry in log_of(run)] == pytest.approx(cosine)


def test_a_constant_schedule_honours_its_warm_up(prepared):
    flags = "--lr_scheduler_type constant --warmup_steps 2 --learning_rate 0.01 --max_steps 4"
    run = prepared("gpt2", flags)
    train(run, Terminal())
    assert [entry["learning_rate"] for entry in log_of(run)] == [0, 0.005, 0.01, 0.01]


@pytest.mark.parametrize(
    ("flags", "evaluated"),
    [
        ("", [0, 7]),
        ("--evaluation_strategy epoch", [0, 3, 6, 7]),
        ("--eval_steps 2", [0, 2, 4, 6, 7]),
        ("--eval_strategy steps", [0, 5, 7]),
    ],
)
def test_evaluation_comes_first_last_and_when_asked(prepared, workshop, flags, evaluated):
    flags += f" --eval_data_path {workshop.data('pairs')} --logging_steps 5"
    run = prepared("gpt2", f"--global_batch_size 4 --max_steps 7 {flags}")
    train(run, Terminal())
    log = log_of(run)
    assert [entry["step"] for entry in log if entry["eval_loss"]] == evaluated
    assert [entry["step"] for entry in log] == sorted({5, *evaluated})
    assert run.model.training


@pytest.mark.parametrize("name", ["gpt2_dropout", "t5", "bert"])
def test_evaluation_is_the_mean_over_all_targets(prepared, workshop, name):
    flags = f"--eval_data_path {workshop.data_for(name)} --per_device_eval_batch_size 3"
    run, batch = prepared(name, f"{flags} --max_steps 1"), batch_of(name, range(10))
    expected = twin_of(run).eval()(**batch)
    before = train(run, Terminal()).log[0]
    assert before["eval_loss"] == pytest.approx(expected.loss.item(), rel=1e-5)
    if name == "bert":
        assert before["eval_accuracy"] == (expected.logits.argmax(1) == batch["labels"]).sum() / 10
    else:
        assert before["eval_perplexity"] == pytest.approx(expected.loss.exp().item(), rel=1e-4)


def test_a_non_finite_loss_stops_an_ordinary_run_before_it_writes_a_model(prepared):
    run = prepared("llama", "--max_steps 2")
    with torch.no_grad():
        run.model.lm_head.weight[0, 0] = math.nan
    with pytest.raises(TrainingError, match="loss is nan at step 1"):
        train(run, Terminal())
    assert not any(run.folder.iterdir())


def test_an_infinite_epsilon_is_logged_as_strict_json(prepared):
    run = prepared("gpt2", "--noise_multiplier 0 --max_steps 1")
    train(run, Terminal())
    assert log_of(run)[0]["epsilon"] is None


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_loss_speed_time_and_epsilon(prepared, monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    screen = io.StringIO()
    run = prepared("gpt2", "--noise_multiplier 1 --max_steps 2")
    train(run, Terminal(Console(file=screen, force_terminal=is_terminal, width=100)))
    for part in (
        "2/2",
        "loss ",
        "tokens/s",
        " left",
        f"epsilon {run.privacy.epsilon_after(2):.2f}",
    ):
        assert part in screen.getvalue()
    assert ("\x1b" in screen.getvalue()) == is_terminal


def test_users_text_is_shown_and_not_interpreted():
    screen = io.StringIO()
    Terminal(Console(file=screen, force_terminal=True)).log("[bold]a[/b] :smile: \x1b[2J\r")
    assert screen.getvalue() == "[bold]a[/b] :smile: \\x1b[2J\\r\n"


@pytest.mark.parametrize(
    ("given", "records", "private", "sizes"),
    [
        ({}, 1000, False, (16, 32)),
        ({}, 1000, True, (128, 32)),
        ({}, 42_061, True, (1024, 32)),
        ({}, 5, True, (5, 32)),
        ({"global_batch_size": 128}, 1000, True, (128, 32)),
        ({"global_batch_size": 10, "gradient_accumulation_steps": 4}, 1000, False, (10, 3)),
        ({"per_device_train_batch_size": 4}, 1000, False, (4, 4)),
        ({"gradient_accumulation_steps": 4}, 1000, False, (32, 8)),
    ],
)
def test_batch_sizes(given, records, private, sizes):
    steps = StepSettings(**given)
    assert defaults.batch_size(steps, records, private) == sizes[0]
    assert defaults.micro_batch_limit(steps, Mesh()).examples == sizes[1]
