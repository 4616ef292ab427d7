"""Format 2 has digests, a history and a census."""

from pathlib import Path

import pytest

from tests.promises.stored import copy_of, read, resume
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
