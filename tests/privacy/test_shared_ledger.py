"""One ledger for several runs on the same data."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from opacus.accountants import PRVAccountant

from tests.distributed.crew import Crew
from truetune.cli import main
from truetune.errors import InputError, PrivacyError
from truetune.privacy.accounting import Phase
from truetune.privacy.ledger import Ledger
from truetune.privacy.shared_ledger import BudgetRequest, LedgerEntry, SharedLedger
from truetune.training.checkpoint.checkpointer import Checkpointer


def test_runs_at_once_are_all_counted_and_the_one_too_many_is_refused(flags_for, tmp_path, capsys):
    ledger = tmp_path / "ledger.json"

    def command(name, noise):
        flags = f"--privacy_ledger {ledger} --privacy_budget 5 --noise_multiplier {noise} "
        flags += f"--global_batch_size 5 --max_steps 3 --output_dir {tmp_path / name} "
        flags += "--num_records 10"
        return ["train", *flags_for("gpt2", flags)]

    at_once = [Crew(command(name, noise), 1) for name, noise in (("a", 2), ("b", 3))]
    assert [crew.statuses() for crew in at_once] == [[0], [0]]
    assert main(command("c", 2.5)) == 0
    second_opinion = PRVAccountant()
    second_opinion.history = [(noise, 0.5, 3) for noise in (2, 3, 2.5)]
    capsys.readouterr()
    assert main(["epsilon", str(ledger)]) == 0
    spent = float(capsys.readouterr().out.split()[1])
    assert spent == pytest.approx(second_opinion.get_epsilon(1e-5), abs=0.02)

    before = ledger.read_bytes()
    assert main(command("d", 1.2)) == 2
    assert "past the budget of 5" in capsys.readouterr().err
    assert ledger.read_bytes() == before
    shared = json.loads((tmp_path / "c/privacy.json").read_text())["shared_ledger"]
    assert shared == {
        "epsilon": pytest.approx(spent, abs=1e-4),
        "delta": 1e-5,
        "budget": 5,
        "runs": 3,
    }
    assert "of a budget of 5" in (tmp_path / "c/README.md").read_text()
    assert not list(tmp_path.glob("d*"))


def claim(path, steps=10, budget=9.0, unit="record", resumes=False):
    ledger = Ledger((Phase(2, 0.5, steps),))
    return BudgetRequest(
        path, budget, 1e-5, unit, ledger, path.parent / "out", path.parent / "out.run", resumes
    )


def test_of_claims_that_race_for_the_last_of_a_budget_one_wins(tmp_path):
    def wins(_):
        try:
            return bool(claim(tmp_path / "ledger.json", budget=4.5).enter())
        except PrivacyError:
            return False

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(wins, range(6))) == 1


def test_resuming_pays_only_for_more_steps_and_starting_again_pays_again(tmp_path):
    path = tmp_path / "ledger.json"
    for steps, resumes, total in ((10, False, 10), (8, True, 10), (12, True, 12), (5, False, 17)):
        claim(path, steps, resumes=resumes).enter()
        assert sum(charge.ledger.steps for charge in SharedLedger.read(path).charges) == total


def test_a_backup_pays_again_for_steps_that_its_original_went_on_to_store(
    flags_for, tmp_path, monkeypatch
):
    ledger, out, backup = tmp_path / "ledger.json", tmp_path / "out.run", tmp_path / "backup"
    flags = f"--privacy_ledger {ledger} --privacy_budget 9 --noise_multiplier 3 --save_steps 1 "
    flags += "--global_batch_size 5 --resume_from_checkpoint --max_steps"
    save = Checkpointer.save

    def save_and_back_up_once(checkpointer, taken):
        save(checkpointer, taken)
        if not backup.exists():
            shutil.copytree(out, backup)

    def charged_after(steps):
        assert main(["train", *flags_for("gpt2", f"{flags} {steps}")]) == 0
        return sum(charge.ledger.steps for charge in SharedLedger.read(ledger).charges)

    monkeypatch.setattr(Checkpointer, "save", save_and_back_up_once)
    assert charged_after(2) == 2
    shutil.rmtree(out)
    backup.replace(out)
    assert charged_after(2) == 4
    assert charged_after(3) == 5


def test_users_of_another_column_are_another_unit(flags_for, tmp_path, capsys):
    flags = f"--privacy_ledger {tmp_path / 'ledger.json'} --privacy_budget 9 --noise_multiplier 3 "
    flags += "--max_steps 1 --overwrite_output_dir --user_column"
    rows = ({"text": "w1 w2", "a": k % 2, "b": k} for k in range(4))
    (data := tmp_path / "people.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert main(["train", *flags_for("gpt2", f"{flags} a --data_path {data}")]) == 0
    assert json.loads((tmp_path / "out/privacy.json").read_text())["user_column"] == "a"
    assert main(["train", *flags_for("gpt2", f"{flags} b --data_path {data}")]) == 2
    assert "cannot be added" in capsys.readouterr().err


def test_a_run_that_resumes_with_other_noise_pays_for_each_step_once():
    budget = SharedLedger(
        9, 1e-5, "record", (LedgerEntry("out", Ledger((Phase(2, 0.5, 10),)), "a"),)
    )
    resumed = LedgerEntry("out", Ledger((Phase(2, 0.5, 6), Phase(3, 0.5, 4))), "a")
    for _ in range(2):
        budget = budget.plus(resumed, shown="a")
        assert [each.ledger.phases for each in budget.charges] == [
            (Phase(2, 0.5, 10), Phase(3, 0.5, 4))
        ]


def test_a_ledger_is_never_started_changed_or_mixed_by_accident(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        claim(path := tmp_path / "ledger.json", budget=None).enter()
    claim(path).enter()
    with pytest.raises(PrivacyError, match="has a budget of 9, not 20"):
        claim(path, budget=20).enter()
    with pytest.raises(PrivacyError, match="cannot be added"):
        claim(path, unit="user").enter()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"budget": "NaN"}))
    with pytest.raises(InputError, match="damaged"):
        claim(path, budget=None).enter()
