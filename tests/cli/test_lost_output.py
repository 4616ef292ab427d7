"""Work goes on when its output has no reader, or its log no room."""

import io
import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import pytest
from rich.console import Console

from truetune.cli import main
from truetune.distributed.launch import STOPPED, launch
from truetune.training.metrics import MetricsLogger
from truetune.training.samplers import ShuffleSampler, Step
from truetune.training.stats import StepStats
from truetune.training.terminal import Terminal
from truetune.training.train import train

EPSILON = "epsilon --noise_multiplier 1 --sample_rate 0.1 --steps 2 --target_delta 1e-5"


def abandoned(make_pair=os.pipe):
    """A pipe or a terminal whose other end is closed. Closing it flushes, as Python's exit does."""
    theirs, ours = make_pair()
    os.close(theirs)
    return open(ours, "w")


def piped(content):
    return io.TextIOWrapper(io.BytesIO(content))


@pytest.mark.parametrize("make_pair", [os.pipe, os.openpty])
def test_training_saves_without_a_reader(flags_for, tmp_path, monkeypatch, make_pair):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")  # The bar is drawn too.
    flags = flags_for("gpt2", "--max_steps 2")
    with (
        abandoned(make_pair) as out,
        abandoned(make_pair) as err,
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        assert main(["train", *flags]) == 0
    assert (tmp_path / "out/model.safetensors").exists()


def test_a_scripts_training_saves_without_a_reader(prepared, tmp_path):
    run = prepared("gpt2", "--max_steps 2")
    with abandoned() as out, redirect_stdout(out):
        train(run, Terminal())
    assert (tmp_path / "out/model.safetensors").exists()


@pytest.mark.parametrize(
    ("command", "status"), [("--version", 0), ("train --help", 0), ("trian", 2)]
)
def test_a_command_keeps_its_exit_status_without_a_reader(command, status):
    with abandoned() as out:
        arguments = [sys.executable, "-m", "truetune", *command.split()]
        assert subprocess.run(arguments, stdout=out, stderr=out, check=False).returncode == status


def test_streams_may_be_closed_from_the_start():
    with redirect_stdout(None), redirect_stderr(None):
        assert main(EPSILON.split()) == 0


def test_a_result_that_a_full_disk_loses_is_a_failure(capsys):
    with open("/dev/full", "w") as out, redirect_stdout(out):
        assert main(EPSILON.split()) == 1
    assert "Standard output cannot be written: No space left" in capsys.readouterr().err


@pytest.fixture
def generate(workshop):
    model = str(workshop.model("gpt2"))
    return lambda *flags: main(["generate", model, "--use_cpu", "--max_new_tokens", "1", *flags])


def test_generate_stops_quietly_with_its_reader(generate, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", prompts := piped(b"w1\nw2\nw3\n"))
    capsys.readouterr()
    with abandoned() as out, redirect_stdout(out):
        assert generate() == 0
    assert not capsys.readouterr().err
    assert prompts.read() == "w2\nw3\n"


def test_prompts_that_are_not_utf_8_are_named(generate, monkeypatch, capsys):
    latin = "café".encode("latin-1")
    monkeypatch.setattr("sys.stdin", piped(b"w1\n\n" + latin))
    assert generate() == 2
    assert "Standard input, line 3: the text is not UTF-8" in capsys.readouterr().err
    assert generate("--prompt", latin.decode("utf-8", "surrogateescape")) == 2
    assert "--prompt is not UTF-8" in capsys.readouterr().err


@contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@pytest.mark.parametrize(("handler", "status"), [(lambda *_: None, STOPPED), (signal.SIG_IGN, 0)])
def test_the_launcher_passes_a_hang_up_on_unless_it_is_ignored(handler, status):
    rank = ["sh", "-c", "for _ in 1 2 3 4 5 6 7 8; do kill -HUP $PPID; sleep 0.1; done"]
    with handling(signal.SIGHUP, handler):
        assert launch(rank, 2) == status
        assert signal.getsignal(signal.SIGHUP) is handler


@contextmanager
def room_for(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def take_step(logger, number):
    with logger.timing():
        step = Step(number, [0], False, 0)
    logger.after_step(step, StepStats(), 1, {})


def logged(path, name):
    return [json.loads(line)[name] for line in path.read_text().splitlines()]


def test_a_log_without_room_is_named_once_and_catches_up(tmp_path):
    log, screen = tmp_path / "log.jsonl", io.StringIO()
    logger = MetricsLogger(ShuffleSampler(4, 1, 4, 0, 0), log, Terminal(Console(file=screen)), 0)

    def log_step(number):
        take_step(logger, number)
        logger.write({})

    log_step(1)
    with room_for(log.stat().st_size + 9):
        log_step(2)
        log_step(3)
    assert logged(log, "step") == [1]
    assert screen.getvalue().count("log.jsonl cannot be written") == 1
    log_step(4)
    assert logged(log, "step") == [1, 2, 3, 4]


@pytest.mark.parametrize("keeps_log", [True, False])
def test_only_a_line_of_the_log_runs_the_accountant(tmp_path, monkeypatch, keeps_log):
    asked = []

    class Counting:
        def epsilon_after(self, taken):
            asked.append(taken)
            return taken / 10

    monkeypatch.setenv("TERM", "xterm")
    log, screen = tmp_path / "log.jsonl", io.StringIO()
    terminal = Terminal(Console(file=screen, force_terminal=True, width=100))
    logger = MetricsLogger(
        ShuffleSampler(9, 1, 9, 0, 0), log if keeps_log else None, terminal, 0, Counting()
    )
    with logger.watching():
        for number in range(1, 10):
            take_step(logger, number)
            if number % 4 == 0:
                logger.write_with_training_figures({})
    assert asked == ([4, 8] if keeps_log else [])
    if keeps_log:
        assert logged(log, "epsilon") == [0.4, 0.8]
        assert "epsilon 0.80 at step 8" in screen.getvalue()
