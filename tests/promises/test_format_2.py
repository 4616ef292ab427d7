"""Format 2 has digests, a history and a census."""

import json
from pathlib import Path

import pytest

from tests.promises.stored import assert_ends_as_unbroken, copy_of, read, resume
from truetune.cli import main


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of(2, tmp_path))


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "truetune_history.json"])
def test_the_digests_show_a_changed_file(name, capsys):
    assert main(["epsilon", "secret"]) == 0
    with Path("secret", name).open("ab") as file:
        file.write(b" ")
    assert main(["epsilon", "secret"]) != 0
    assert f"{name} was changed" in capsys.readouterr().err


def test_a_resumed_run_keeps_its_census_and_its_place_in_the_history(capsys):
    before = read("secret/privacy.json")
    resume("secret", capsys)
    after = read("secret/privacy.json")
    assert after["census"] == before["census"] | {"length": None, "length_charge": None}
    assert after["sample_rate"] == before["sample_rate"] < 5 / 10
    (run,) = read("secret/truetune_history.json")["runs"]
    assert run["id"] == before["history"]["runs"][0]["id"]
    assert len(run["ledger"]["censuses"]) == 1


def test_preference_tuning_resumes_to_the_weights_of_the_unbroken_run(capsys):
    resume("preference", capsys)
    assert_ends_as_unbroken("preference")


def test_a_tuned_model_is_scored_against_the_reference_and_beta_of_its_run(capsys):
    assert main(["evaluate", "tuned", "--data_path", "preferences.jsonl", "--json"]) == 0
    when_stored = {"records": 10, "loss": 0.52997, "accuracy": 0.9, "margin": 0.37763}
    assert json.loads(capsys.readouterr().out) == pytest.approx(when_stored, abs=1e-4)


def test_synthetic_rows_can_be_added_to_and_stay_under_their_statement(capsys):
    rows = Path("synthetic/synthetic.csv")
    before = rows.read_bytes()
    assert main(["synthesize", "synthetic", "--count", "3", "--use_cpu", "--seed", "0"]) == 0
    assert rows.read_bytes().startswith(before + b'"')
    assert main(["epsilon", "synthetic"]) == 0
    rows.write_bytes(before)
    assert main(["epsilon", "synthetic"]) != 0
    assert "synthetic.csv was changed" in capsys.readouterr().err
