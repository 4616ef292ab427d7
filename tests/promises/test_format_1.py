"""Format 1 kept its run folder inside the output folder, took no census and had no digests."""

from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.promises.programs import private_trainer
from tests.promises.stored import (
    NEW_RUN,
    assert_ends_as_unbroken,
    copy_of,
    epsilon_by_opacus,
    read,
    resume,
)
from truetune.cli import main


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of(1, tmp_path))


def names_in(folder):
    return {path.name for path in Path(folder).iterdir()}


def test_resuming_moves_the_run_folder_out_of_the_release(capsys):
    released, kept = names_in("secret") - {"run"}, names_in("secret/run")
    log = Path("secret/run/log.jsonl").read_text()
    resume("secret", capsys)
    assert names_in("secret") == released | {"truetune_history.json"}
    assert names_in("secret.run") >= kept | {"checkpoint-4"}
    assert Path("secret.run/log.jsonl").read_text().startswith(log)
    assert Path("secret.run").stat().st_mode & 0o777 == 0o700


def test_a_checkpoint_is_found_by_its_old_path_before_and_after_the_move(capsys):
    for _ in range(2):
        resume("seeded", capsys, "seeded/run/checkpoint-2")
        assert not Path("seeded/run").exists()
        assert_ends_as_unbroken("seeded")


def test_a_classifier_keeps_its_classes_when_it_is_resumed_a_second_time(capsys):
    assert main(["train", "classifier.yaml", "--max_steps=3", "--resume_from_checkpoint"]) == 0
    assert main(["train", "classifier.yaml", "--max_steps=4", "--resume_from_checkpoint"]) == 0
    assert "Resuming after step 3" in capsys.readouterr().out
    assert_ends_as_unbroken("classifier")


def test_a_resumed_trainer_keeps_the_defaults_of_transformers():
    trainer = private_trainer("trainer", 4, gives_a_rate=False)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.optimizer.param_groups[0]["lr"] == 5e-5


def test_a_run_with_removed_options_goes_on_with_its_moments_and_its_steps(capsys):
    assert main(["epsilon", "removed_options"]) == 0
    flags = ["--max_steps=4", "--resume_from_checkpoint"]
    assert main(["train", "removed_options.yaml", *flags]) == 0
    said = capsys.readouterr().out
    assert "from here on it is plain AdamW" in said
    assert "had clipping automatic; from here on it is flat" in said
    assert read("removed_options/privacy.json")["epsilon"] == epsilon_by_opacus((2.0, 0.5, 4))
    dcp_to_torch_save("removed_options.run/checkpoint-4", "state.pt")
    state = torch.load("state.pt")
    assert {float(value) for name, value in state.items() if name.endswith("/step")} == {4}


def test_a_resumed_run_still_says_that_its_count_is_public(capsys):
    resume("secret", capsys)
    census = read("secret/privacy.json")["census"]
    assert (census["count"], census["count_is_public"], census["charge"]) == (10, True, None)


def test_a_resumed_classifier_says_that_its_classes_were_taken_as_public(capsys):
    resume("classifier", capsys)
    assert "the names of the classes" in read("classifier/privacy.json")["treated_as_public"]


def test_a_private_base_model_is_composed_with_a_note_on_what_it_took_as_public():
    assert main([*NEW_RUN, "--model_name", "merged"]) == 0
    statement = read("new/privacy.json")
    assert statement["epsilon"] == epsilon_by_opacus((2.0, 0.5, 3))
    assert "took its count and labels as public" in statement["notes"][0]


def test_epsilon_says_that_the_weights_cannot_be_checked(capsys):
    assert main(["epsilon", "secret"]) == 0
    assert "no digests" in capsys.readouterr().err
