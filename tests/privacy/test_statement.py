import json
import os
from dataclasses import replace

import pytest

from truetune.errors import InputError
from truetune.privacy.census import Census
from truetune.privacy.history import History, HistoryEntry
from truetune.privacy.ledger import Ledger
from truetune.privacy.mechanism import Mechanism
from truetune.privacy.release import write_release
from truetune.privacy.statement import read_statement, statement_of
from truetune.privacy.unit import Unit

MECHANISM = Mechanism(sample_rate=0.2, expected_batch_size=100, noise_multiplier=2, max_grad_norm=3)


def write_statement(folder, mechanism, steps, **options):
    history = History((HistoryEntry("a", ledger=Ledger((mechanism.phase(steps),))),))
    census = Census(500, count_is_public=True)
    statement = statement_of(history, mechanism, 1e-6, Unit("one row"), census, **options)
    write_release(folder, lambda _: None, history, statement)


def test_the_statement_accounts_for_the_steps_taken(tmp_path):
    write_statement(tmp_path, MECHANISM, 100, insecure_seed=False, notes=["Labels are public."])
    statement = read_statement(tmp_path)
    assert statement["epsilon"] == pytest.approx(5.672056, abs=0.02)  # microsoft/prv_accountant
    expected = {
        "private": True,
        "delta": 1e-6,
        "noise_multiplier": 2,
        "sample_rate": 0.2,
        "steps": 100,
        "max_grad_norm": 3,
        "unit": "record",
        "notes": ["Labels are public."],
    }
    assert {field: statement[field] for field in expected} == expected


@pytest.mark.parametrize(
    ("noise", "insecure_seed", "cause"),
    [(0, False, "no noise"), (1e-5, False, "below"), (2, True, "--insecure_privacy_seed")],
)
def test_a_run_without_a_guarantee_states_no_epsilon(tmp_path, noise, insecure_seed, cause):
    mechanism = replace(MECHANISM, noise_multiplier=noise)
    write_statement(tmp_path, mechanism, 10, insecure_seed=insecure_seed)
    strict = json.loads((tmp_path / "privacy.json").read_text(), parse_constant=pytest.fail)
    assert strict == read_statement(tmp_path)
    assert (strict["private"], strict["epsilon"]) == (False, None)
    assert strict["guarantee"].startswith("NO PRIVACY GUARANTEE")
    assert cause in strict["guarantee"]


def test_a_failed_write_leaves_the_last_statement_whole(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    write_statement(tmp_path, MECHANISM, 1, insecure_seed=False)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_statement(tmp_path, MECHANISM, 2, insecure_seed=False)
    assert read_statement(tmp_path)["steps"] == 1
    assert sorted(os.listdir(tmp_path)) == ["privacy.json", "truetune_history.json"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        ('{"format_version": 1', "not valid JSON"),
        ("[]", "not written by truetune"),
        ('{"format_version": 3}', "Upgrade truetune"),
        ('{"format_version": "1"}', "Restore the original"),
        ('{"format_version": 1}', '"private" must be'),
        ('{"format_version": 1, "private": true, "delta": "small"}', '"delta" must be a number'),
    ],
)
def test_a_bad_statement_is_refused_with_its_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "privacy.json").write_text(content)
    with pytest.raises(InputError, match=cause):
        read_statement(tmp_path)
