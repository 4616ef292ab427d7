"""A job that is stopped, killed or starved ends at once, says why, and can be resumed."""

import json
import subprocess
import sys

import pytest

from tests.distributed import faults
from tests.distributed.crew import PATIENCE, Crew, assert_same_weights, run
from tests.distributed.killing import kill_and_resume
from truetune.cli import main
from truetune.distributed.launch import launch
from truetune.errors import TrainingError

STEPS = "--max_steps 4 --global_batch_size 4 --learning_rate 0.01 --adam_epsilon 1e-3"


@pytest.mark.parametrize("seed", range(2))
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(workshop, seed):
    kill_and_resume(workshop, seed)


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_sigterm_to_one_rank_saves_for_any_number_of_ranks(optimizer, flags_for, tmp_path):
    flags = ["train", *flags_for("llama", f"{STEPS} --optim {optimizer}")]
    crew = Crew([*flags, "--fsdp"], 2, before=faults.is_told_to_stop)
    assert crew.statuses() == [143, 143], crew.said
    assert [path.name for path in (tmp_path / "out.run").glob("check*")] == ["checkpoint-2"]
    assert main([*flags, "--resume_from_checkpoint"]) == 0
    assert main([*flags, "--output_dir", str(tmp_path / "unbroken")]) == 0
    assert_same_weights(tmp_path / "out", tmp_path / "unbroken")


def test_a_full_disk_leaves_the_last_checkpoint_whole(flags_for, tmp_path):
    flags = ["train", *flags_for("gpt2", f"{STEPS} --save_steps 1 --save_total_limit 1")]
    crew = Crew([*flags, "--fsdp"], 2, before=faults.fills_the_disk)
    assert crew.statuses() == [1, 1]
    assert crew.said.count("checkpoint-2 could not be written: No space left on device") == 1
    assert [path.name for path in (tmp_path / "out.run").glob("*checkpoint*")] == ["checkpoint-1"]
    assert main([*flags, "--resume_from_checkpoint"]) == 0


@pytest.mark.parametrize("privacy", ["", "--noise_multiplier 1"])
def test_a_change_in_place_that_fsdp_cannot_follow_is_refused(flags_for, privacy):
    command = ["train", *flags_for("gpt2", f"{STEPS} {privacy} --fsdp")]
    crew = Crew(command, 2, before=faults.changes_a_view_in_place)
    assert crew.statuses() == [2, 2], crew.said
    assert "error: The model changes the output of GPT2Block in place" in crew.said
    assert "returned a view" not in crew.said


def test_a_rank_that_runs_out_of_memory_is_heard_first(flags_for):
    crew = Crew(
        ["train", *flags_for("gpt2", f"{STEPS} --fsdp")], 2, before=faults.runs_out_of_memory
    )
    assert crew.statuses() == [1, 1]
    first = next(line for line in crew.said.splitlines() if line.startswith("error"))
    assert first.startswith("error: Out of memory")
    assert first.endswith("(On rank 1.)")


def test_the_others_do_not_wait_for_a_rank_that_died(flags_for):
    crew = Crew(["train", *flags_for("gpt2", STEPS)], 2, before=faults.dies)
    assert crew.statuses() == [1, -9]
    assert "lost contact" in crew.said
    assert "Traceback" not in crew.said


def test_bad_input_is_named_once(flags_for):
    crew = Crew(
        ["train", *flags_for("gpt2", "--fsdp --fsdp_transformer_layer_cls_to_wrap Blok")], 2
    )
    assert crew.statuses() == [2, 2]
    assert crew.said.count("the model has no Blok. Its blocks are: GPT2Block") == 1


def test_a_rank_that_takes_the_loop_does_not_strand_the_others(flags_for, tmp_path):
    private = "--noise_multiplier 0.005 --insecure_privacy_seed 1 --max_steps 2"
    flags = ["train", *flags_for("gpt2", f"{STEPS} {private} --global_batch_size 8")]
    assert "one example at a time" in run([*flags, "--fsdp"], 2, before=faults.cannot_be_traced)
    assert main([*flags, "--output_dir", str(tmp_path / "plain")]) == 0
    assert_same_weights(tmp_path / "out", tmp_path / "plain")


def a_rank_that(does):
    return [
        sys.executable,
        "-c",
        f"import os, time; os.environ['RANK'] == '1' and {does}; time.sleep(600)",
    ]


def test_the_launcher_ends_the_job_with_the_first_failure():
    assert launch(a_rank_that("os._exit(2)"), 3) == 2
    with pytest.raises(TrainingError, match=r"Rank 1 was killed by SIGKILL.*out of memory"):
        launch(a_rank_that("os.kill(os.getpid(), 9)"), 2)


def test_num_processes_starts_the_ranks_and_passes_sigterm_on(flags_for, tmp_path):
    flags = flags_for("gpt2", "--num_processes 2 --max_steps 100000 --logging_steps 1")
    command = [sys.executable, "-m", "truetune", "train", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        said = [
            line
            for line in iter(job.stdout.readline, "")
            if not line.startswith("step 2/") or job.terminate()
        ]
        assert job.wait(PATIENCE) == 143
    assert any("2, each with a copy" in line for line in said)
    (checkpoint,) = (tmp_path / "out.run").glob("checkpoint-*")
    step = json.loads((checkpoint / "progress.json").read_text())["step"]
    assert said[-1].startswith(f"Stopped after step {step}.")
