"""The output folder holds one whole release and nothing else, whatever happens on the way."""

import errno
import hashlib
import itertools
import json
import os
import shutil
import signal
import stat

import pytest
import transformers

import truetune
from tests.distributed.crew import Crew
from tests.models.tiny import records_for
from truetune.cli import main
from truetune.errors import PrivacyError
from truetune.privacy.history import History
from truetune.privacy.model_folder import locked, recover
from truetune.privacy.release import write_release
from truetune.training.checkpoint.checkpointer import Checkpointer

PRIVATE = "--noise_multiplier 1"
RELEASE = {
    *("README.md", "privacy.json", "truetune.json", "truetune_history.json", "config.json"),
    *("generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"),
}


@pytest.fixture
def train(flags_for, capsys):
    def run(flags="", status=0):
        assert main(["train", *flags_for("gpt2", f"--max_steps 2 {flags}")]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def command(capsys):
    def run(*arguments, status=2):
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr().err

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_only_the_release_is_in_the_folder_with_the_usual_modes(train, tmp_path):
    train(f"{PRIVATE} --eval_fraction 0.3 --save_steps 1 --predict_with_generate")
    out, usual = tmp_path / "out", tmp_path / "usual"
    usual.touch()
    assert {path.name: path.stat().st_mode for path in out.iterdir()} == dict.fromkeys(
        RELEASE, usual.stat().st_mode
    )
    assert stat.S_IMODE((tmp_path / "out.run").stat().st_mode) == 0o700
    assert {"report.html", "predictions.jsonl"} <= contents(tmp_path / "out.run").keys()
    files = contents(out)
    digests = json.loads(files.pop("privacy.json"))["sha256"]
    assert digests == {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def test_earlier_runs_leave_nothing_beside_a_private_model(workshop, tmp_path):
    out = tmp_path / "out"
    (out / "checkpoint-100").mkdir(parents=True)
    for name in ("checkpoint-100/model.safetensors", "all_results.json"):
        (out / name).write_text("from transformers' Trainer")
    for fields in ({"save_steps": 1}, {"noise_multiplier": 1, "logging_dir": str(out / "logs")}):
        args = truetune.SFTConfig(
            str(out), max_steps=1, bf16=False, use_cpu=True, report_to="tensorboard", **fields
        )
        truetune.Trainer(str(workshop.model("gpt2")), args, None, records_for("gpt2")).train()
    assert {path.name for path in out.iterdir()} == RELEASE
    assert (tmp_path / "out.run/set-aside-checkpoint-100/model.safetensors").is_file()


@pytest.mark.parametrize(
    "flag", ["--run_dir", "--data_cache_dir", "--privacy_budget 9 --privacy_ledger"]
)
def test_what_is_confidential_may_not_be_put_in_the_release(train, tmp_path, flag):
    assert "is not for release" in train(f"{PRIVATE} {flag} {tmp_path / 'out/inside'}", status=2)
    assert not list(tmp_path.iterdir())


def test_another_runs_folder_or_the_base_model_may_not_lie_in_the_release(train, tmp_path):
    out, flags = tmp_path / "out", f"{PRIVATE} --overwrite_output_dir"
    train(f"--output_dir {out}/checkpoint-5")
    assert "checkpoint-5.run is not for release" in train(flags, status=2)
    shutil.rmtree(out / "checkpoint-5.run")
    said = train(f"{flags} --use_peft --model_name_or_path {out}/checkpoint-5", status=2)
    assert "checkpoint-5 is not for release" in said


def test_a_pattern_may_not_name_data_in_the_release(train, workshop, tmp_path):
    (out := tmp_path / "out").mkdir()
    shutil.copy(workshop.data_for("gpt2"), out)
    said = train(f"{PRIVATE} --overwrite_output_dir --data_path {out}/*.jsonl", status=2)
    assert "is not for release" in said


def test_an_earlier_named_adapter_is_set_aside_and_export_refuses_leftovers(
    train, command, tmp_path
):
    for folder in ("out/clinic", "whole/checkpoint-500"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "adapter_config.json").write_text("{}")
    train(f"{PRIVATE} --overwrite_output_dir")
    assert {path.name for path in (tmp_path / "out").iterdir()} == RELEASE
    assert (tmp_path / "out.run/set-aside-clinic").is_dir()
    flags = "--output_dir", tmp_path / "whole", "--overwrite_output_dir"
    assert "checkpoint-500 from another run" in command("export", tmp_path / "out", *flags)


def test_the_run_folder_may_lie_elsewhere_but_not_among_other_files(train, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "--run_dir" in train(f"--run_dir {tmp_path}", status=2)
    flags = f"--run_dir {tmp_path / 'scratch/a'} --save_steps 1 --resume_from_checkpoint"
    train(flags)
    assert "Resuming after step 2" in train(flags)
    assert not (tmp_path / "out.run").exists()


@pytest.mark.parametrize(
    "name", ["model.safetensors", "tokenizer.json", "adapter_model.safetensors"]
)
def test_no_command_vouches_for_files_that_were_changed(train, command, tmp_path, name):
    train(PRIVATE)
    out = tmp_path / "out"
    (out / "README.md").write_text("The card may be edited.")
    command("epsilon", out, status=0)
    (out / name).write_text("other content")
    for arguments in (["epsilon"], ["export", "--output_dir", tmp_path / "whole"]):
        assert f"{name} was" in command(*arguments, out)


def test_a_private_run_does_not_start_from_weights_that_were_swapped(train, workshop, tmp_path):
    train(PRIVATE)
    shutil.copy(workshop.model("gpt2") / "model.safetensors", tmp_path / "out")
    again = f"{PRIVATE} --model_name {tmp_path / 'out'} --output_dir {tmp_path / 'next'}"
    assert "model.safetensors was changed" in train(again, status=2)


def test_export_needs_the_base_model_as_it_was_and_never_replaces_it(
    train, command, workshop, tmp_path
):
    base, whole = shutil.copytree(workshop.model("gpt2"), tmp_path / "base"), tmp_path / "whole"
    train(f"{PRIVATE} --use_peft --model_name {base}")
    export, before = ("export", tmp_path / "out", "--overwrite_output_dir"), contents(base)
    assert "is made from" in command(*export, "--output_dir", base)
    assert contents(base) == before
    command(*export, "--output_dir", whole, status=0)
    command("epsilon", whole, status=0)
    shutil.copy(whole / "model.safetensors", base)
    assert "Restore the base model" in command(*export, "--output_dir", whole)


def test_a_file_that_is_not_on_the_list_is_never_released(tmp_path):
    def write_model(folder):
        (folder / "examples.txt").touch()

    with pytest.raises(PrivacyError, match=r"examples\.txt"):
        write_release(tmp_path, write_model, History(), {"format_version": 2})
    assert not list(tmp_path.iterdir())


def test_a_second_run_on_the_same_folder_is_refused(train, tmp_path, monkeypatch):
    said = []

    def start_others(checkpointer, step):
        monkeypatch.undo()
        elsewhere = f"--output_dir {tmp_path / 'b'} --run_dir {tmp_path / 'out.run'}"
        for flags in (f"--run_dir {tmp_path / 'other'}", elsewhere):
            said.append(train(f"--overwrite_output_dir {flags}", status=2))

    monkeypatch.setattr(Checkpointer, "stop_if_told", start_others)
    train(PRIVATE)
    assert ["Another run is writing" in each for each in said] == [True, True]
    assert contents(tmp_path / "out").keys() == RELEASE


class Killed(BaseException):
    pass


@pytest.mark.parametrize("is_killed", [False, True])
def test_an_accident_at_any_moment_of_a_replacement_leaves_one_whole_model(
    tmp_path, monkeypatch, is_killed
):
    def release(folder, names, statement):
        def write_model(staging):
            for name in names:
                (staging / name).write_text(json.dumps({"one of": names}))

        with locked(folder):
            write_release(folder, write_model, History(), statement)

    old = ["config.json", "model.safetensors"], {"format_version": 2, "of": "old"}
    new = ["adapter_config.json", "adapter_model.safetensors"], {"format_version": 2, "of": "new"}
    for name, model in (("old", old), ("new", new)):
        release(tmp_path / name, *model)
    wholes, outcomes = [contents(tmp_path / name) for name in ("old", "new")], set()
    for moment in itertools.count():
        folder, calls = shutil.copytree(tmp_path / "old", tmp_path / str(moment)), itertools.count()

        def failing(real, moment=moment, calls=calls):
            def call(*arguments, **options):
                number = next(calls)
                if number == moment or (is_killed and number > moment):
                    raise Killed
                return real(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("replace", "unlink", "rmdir"):
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                release(folder, *new)
                break
            except Killed:
                pass
        if is_killed:
            statement = contents(folder).get("privacy.json")
            for whole in (each for each in wholes if each["privacy.json"] == statement):
                assert whole.items() <= contents(folder).items()
            recover(folder)
        found = {name: each for name, each in contents(folder).items() if name[0] != "."}
        outcomes.add(wholes.index(found))
    assert outcomes == {0, 1}


def test_a_huge_epsilon_is_saved(train, tmp_path):
    train("--target_epsilon 1000")
    assert 990 < json.loads((tmp_path / "out/privacy.json").read_text())["epsilon"] <= 1000


@pytest.fixture
def disk_fills_at(monkeypatch):
    def fill(first_to_fail):
        real, saves = transformers.PreTrainedTokenizerFast.save_pretrained, itertools.count()

        def save(tokenizer, *arguments):
            if next(saves) == first_to_fail:
                raise Exception(os.strerror(errno.ENOSPC))  # as tokenizers does
            return real(tokenizer, *arguments)

        monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "save_pretrained", save)

    return fill


def test_a_save_that_cannot_work_fails_before_the_first_step(train, disk_fills_at, tmp_path):
    disk_fills_at(0)
    said = train(PRIVATE, status=1)
    assert "No space left" in said
    assert "step 1" not in said
    assert not list(tmp_path.iterdir())


def test_when_the_last_save_fails_a_checkpoint_keeps_the_work(train, disk_fills_at, tmp_path):
    disk_fills_at(1)
    assert "The work is kept in" in train(PRIVATE, status=1)
    assert "Resuming after step 2" in train(f"{PRIVATE} --resume_from_checkpoint")
    assert json.loads((tmp_path / "out/privacy.json").read_text())["steps"] == 2


def test_a_hang_up_saves_a_checkpoint(flags_for, tmp_path):
    crew = Crew(["train", *flags_for("gpt2", "--max_steps 100000 --logging_steps 1")], 1)
    log = tmp_path / "out.run/log.jsonl"
    crew.wait_until(lambda: log.exists() and log.stat().st_size)
    os.kill(crew.processes[0].pid, signal.SIGHUP)
    assert crew.statuses() == [143], crew.said
    assert list(tmp_path.glob("out.run/checkpoint-*"))
