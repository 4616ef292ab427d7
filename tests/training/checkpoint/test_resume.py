"""A resumed run is the same run, and its epsilon covers every step that was ever stored."""

import json
import shutil
from pathlib import Path

import pytest

from tests.distributed.crew import assert_same_weights
from truetune.cli import main
from truetune.privacy.accounting import Phase, epsilon_of_phases

STEPS = "--max_steps 4 --global_batch_size 4 --save_steps 1"
COUNT = "--num_records 10"


@pytest.fixture
def train(flags_for, capsys):
    def run(flags, status=0, model="gpt2_dropout"):
        assert main(["train", *flags_for(model, f"{STEPS} {COUNT} {flags}")]) == status
        return "".join(capsys.readouterr())

    return run


def statement_in(folder):
    return json.loads((folder / "privacy.json").read_text())


def without_steps_after_the_second(folder):
    for step in (3, 4):
        shutil.rmtree(Path(f"{folder}.run") / f"checkpoint-{step}")


@pytest.mark.parametrize("flags", ["", "--use_peft --load_in_4bit", "--fp16"])
def test_a_run_goes_on_from_any_checkpoint_into_another_folder(flags, train, tmp_path):
    train(flags)
    checkpoint = tmp_path / "out.run/checkpoint-2"
    train(f"{flags} --resume_from_checkpoint {checkpoint} --output_dir {tmp_path}/b")
    assert_same_weights(tmp_path / "b", tmp_path / "out", 0)


def test_only_the_newest_checkpoints_are_kept(train, tmp_path):
    train("--save_total_limit 2")
    assert sorted(path.name for path in (tmp_path / "out.run").glob("*checkpoint*")) == [
        "checkpoint-3",
        "checkpoint-4",
    ]


def test_steps_that_were_stored_and_are_taken_again_count_twice(train, tmp_path):
    train("--noise_multiplier 1")
    first = statement_in(tmp_path / "out")
    without_steps_after_the_second(tmp_path / "out")
    train("--noise_multiplier 2 --resume_from_checkpoint")
    again = statement_in(tmp_path / "out")
    assert (first["steps"], again["steps"]) == (4, 6)
    assert again["epsilon"] == epsilon_of_phases([Phase(1, 0.4, 4), Phase(2, 0.4, 2)], 1e-5)


def test_a_checkpoint_from_a_backup_drops_no_ledger(train, tmp_path):
    train("--noise_multiplier 1")
    backup = shutil.copytree(tmp_path / "out.run/checkpoint-2", tmp_path / "backup/checkpoint-2")
    back = f"--resume_from_checkpoint {backup} --overwrite_output_dir"
    train(f"--noise_multiplier 1 {back}")
    assert statement_in(tmp_path / "out")["steps"] == 4 + 2
    train("--noise_multiplier 9 --overwrite_output_dir")
    train(f"--noise_multiplier 9 {back}")
    phases = statement_in(tmp_path / "out")["phases"]
    assert [(phase["noise_multiplier"], phase["steps"]) for phase in phases] == [(1, 2), (9, 6)]


def test_going_back_sets_the_later_checkpoints_aside(train, tmp_path):
    train("")
    train(f"--resume_from_checkpoint {tmp_path}/out.run/checkpoint-1 --max_steps 2")
    assert "Resuming after step 2" in train("--resume_from_checkpoint")
    assert (tmp_path / "out.run/abandoned-checkpoint-4").is_dir()


def test_a_folder_that_we_never_wrote_to_is_not_resumed_in(train, tmp_path):
    (tmp_path / "out/run").mkdir(parents=True)
    assert "is not empty" in train("--resume_from_checkpoint", status=2)


def test_a_target_is_kept_by_more_noise_or_by_a_refusal(train, tmp_path):
    train("--target_epsilon 3")
    without_steps_after_the_second(tmp_path / "out")
    assert "leaves nothing of 3" in train("--target_epsilon 3 --resume_from_checkpoint", status=2)
    assert "the rest get a noise" in train("--target_epsilon 3.2 --resume_from_checkpoint")
    assert 3.19 < statement_in(tmp_path / "out")["epsilon"] <= 3.2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "other privacy"),
        ("--noise_multiplier 1 --insecure_privacy_seed 1", "other privacy"),
        ("--noise_multiplier 1 --max_length 4", "other records"),
        ("--noise_multiplier 1 --global_batch_size 5", "--global_batch_size"),
        ("--noise_multiplier 1 --max_steps 3", "past this run's last step"),
    ],
)
def test_another_run_may_not_take_over_a_checkpoint(flags, message, train):
    train("--noise_multiplier 1")
    assert message in train(f"{flags} --resume_from_checkpoint", status=2)


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("**/ledger.json", None, "lost its ledger"),
        ("ledger.json", '{"format_version": 3}', "Upgrade truetune"),
        ("checkpoint-4/progress.json", "{", "not valid JSON"),
        ("checkpoint-4/*.distcp", "", "cannot be read"),
        ("checkpoint-4/.metadata", "x", "cannot be read"),
    ],
)
def test_damaged_state_is_named(pattern, content, message, train, tmp_path):
    train("--noise_multiplier 1")
    for path in (tmp_path / "out.run").glob(pattern):
        path.unlink() if content is None else path.write_text(content)
    assert message in train("--noise_multiplier 1 --resume_from_checkpoint", status=2)


def test_a_finished_model_with_no_checkpoint_is_not_trained_over(train):
    train("--save_strategy no --resume_from_checkpoint")
    assert "is not empty" in train("--resume_from_checkpoint", status=2)


def test_resuming_at_the_last_step_writes_the_checkpoints_model(train, tmp_path):
    train("--noise_multiplier 1")
    early = f"--resume_from_checkpoint {tmp_path}/out.run/checkpoint-2 --max_steps 2"
    train(f"--noise_multiplier 1 {early} --output_dir {tmp_path}/early")
    assert json.loads((tmp_path / "early/privacy.json").read_text())["steps"] >= 2
    assert (tmp_path / "early/model.safetensors").is_file()


def test_a_new_run_in_the_folder_inherits_nothing(train, tmp_path):
    train("--noise_multiplier 1")
    train("--overwrite_output_dir --save_strategy no")
    assert not [*tmp_path.glob("out.run/checkpoint-*"), *tmp_path.glob("out.run/ledger.json")]
    assert (tmp_path / "out.run/abandoned-checkpoint-1").is_dir()
