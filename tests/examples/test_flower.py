"""The Flower example averages the plain loop's weights, and no client loses count of epsilon."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from opacus.accountants import PRVAccountant

from tests.compat.opacus.loops import ALL_TRACED, Job, assert_moved_alike, by_definition, weights_of
from tests.examples.test_jobs import example

pytestmark = ALL_TRACED
script = example("private_flower")
NOISE, BATCH = 2.0, 4


def enrolled(path, count, epsilon=8):
    draw, words = random.Random(count), ["good", "bad", "fine", "dull", "film", "plot"]
    rows = [f"{' '.join(draw.sample(words, 3))},{number % 2}" for number in range(count)]
    path.write_text("\n".join(["sentence,label", *rows]))
    script.main(f"enrol {path} --epsilon {epsilon} --noise {NOISE} --batch_size {BATCH}".split())
    return str(path)


def spent(data):
    return script.Ledger(data).read()[0].get_epsilon(1e-5)


def by_opacus(rounds, steps):
    accountant = PRVAccountant()
    accountant.history = [(NOISE, 1 / steps, rounds * steps)]
    return pytest.approx(accountant.get_epsilon(1e-5), abs=0.02)


def ask(data, **config):
    grid, weights = script.LocalGrid([data]), ArrayRecord(script.new_model().state_dict())
    content = RecordDict({"arrays": weights, "config": ConfigRecord(config)})
    return grid.send_and_receive([Message(content, grid.get_node_ids()[0], "train")])[0]


def test_a_round_is_the_weighted_mean_of_the_plain_loops_weights(tmp_path, draws, monkeypatch):
    files = [enrolled(tmp_path / f"{count}.csv", count) for count in (8, 12)]
    monkeypatch.setattr("tests.compat.opacus.loops.MAX_NORM", script.MAX_GRAD_NORM)
    monkeypatch.setattr(random, "sample", lambda nodes, _: nodes)  # FedAvg asks them in order.
    model, path = script.new_model(), tmp_path / "model.pt"
    torch.save(model.state_dict(), path)
    script.main(["run", *files, "--rounds", "1", "--model_file", str(path)])
    assert len(draws) == 2 + 3
    first, second = (
        by_definition(Job(model, script.read_records(data)), own, lambda _: script.LEARNING_RATE)
        for data, own in zip(files, (draws[:2], draws[2:]), strict=True)
    )
    start = weights_of(model)
    model.load_state_dict(torch.load(path))
    assert_moved_alike(weights_of(model), (8 * first + 12 * second) / 20, start)


def test_epsilon_adds_up_across_rounds_and_processes_until_a_budget_is_spent(tmp_path):
    rich, poor = enrolled(tmp_path / "a.csv", 12), enrolled(tmp_path / "b.csv", 8, epsilon=2.7)
    flags = ["run", rich, poor, "--rounds", "2", "--model_file", str(tmp_path / "model.pt")]
    script.main(flags)
    command = [sys.executable, script.__file__, *flags]
    restarted = subprocess.run(command, capture_output=True, text=True, check=True)
    assert restarted.stderr.count("past the budget of 2.7") == 2
    assert spent(rich) == by_opacus(rounds=4, steps=3)
    assert spent(poor) == by_opacus(rounds=2, steps=2)
    assert spent(poor) <= 2.7 < by_opacus(rounds=3, steps=2).expected


def test_a_crash_in_the_first_step_has_been_charged_the_whole_round(tmp_path, monkeypatch):
    data, stored = enrolled(tmp_path / "a.csv", 12), []

    def crash(*_, **__):
        stored.append(spent(data))  # No handler has run yet, as after a power cut.
        raise KeyboardInterrupt

    monkeypatch.setattr("truetune.privacy.private_step.add_noise", crash)
    with pytest.raises(KeyboardInterrupt):
        ask(data)
    monkeypatch.undo()
    assert stored == [by_opacus(rounds=1, steps=3)]
    assert ask(data).content["metrics"]["epsilon"] == by_opacus(rounds=2, steps=3)


def test_a_reply_holds_only_noised_weights_and_public_figures(tmp_path):
    reply = ask(enrolled(tmp_path / "a.csv", 12), noise=0.0).content
    assert set(reply) == {"arrays", "metrics"}
    assert dict(reply["metrics"]) == {"num-examples": 12, "epsilon": by_opacus(1, steps=3)}
    # Nearly every weight is for a word that no record has, so only the noise moves it.
    deviation = 3**0.5 * NOISE * script.MAX_GRAD_NORM * script.LEARNING_RATE / BATCH
    assert reply["arrays"]["weight"].numpy().std() == pytest.approx(deviation, rel=0.05)


@pytest.mark.parametrize("damaged", ["a.csv", "a.csv.ledger", None])
def test_a_client_with_bad_files_takes_no_round_and_tells_the_server_nothing(tmp_path, damaged):
    data = enrolled(tmp_path / "a.csv", 12)
    if damaged:
        (tmp_path / damaged).write_text("sentence,label\nAda is ill,Ada")
    else:
        Path(f"{data}.ledger").unlink()
    assert ask(data).error.reason == "It failed. See the client's log."


def test_a_client_cannot_be_enrolled_twice(tmp_path):
    enrolled(tmp_path / "a.csv", 12)
    with pytest.raises(SystemExit, match="would forget what it spent"):
        enrolled(tmp_path / "a.csv", 12)
