"""`--load_best_model_at_end` releases the weights of a run that had stopped at the best step."""

import json
import shutil

import pytest

from tests.distributed import crew
from tests.models.tiny import records
from truetune.cli import main

STEADY = "--learning_rate 0.02 --lr_scheduler_type constant"
BEST = "--load_best_model_at_end --eval_steps 1"
PRIVATE = "--noise_multiplier 1 --num_records 10 --global_batch_size 5 --max_steps 2"
# The model first learns the words' frequencies, which helps here, and then its own records.
HELD_OUT = [{"text": " ".join(reversed(each["text"].split())) + " w3"} for each in records("text")]


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def scores(folder, name="eval_loss"):
    lines = map(json.loads, (folder.parent / f"{folder.name}.run/log.jsonl").open())
    return {line["step"]: line[name] for line in lines if line["step"] and name in line}


@pytest.fixture
def line(flags_for, tmp_path):
    held_out = written(tmp_path / "dev.jsonl", HELD_OUT)

    def words(flags, out):
        flags = f"--eval_data_path {held_out} {STEADY} {flags} --output_dir {tmp_path / out}"
        return ["train", *flags_for("llama", flags)]

    return words


@pytest.mark.parametrize("flags", ["", "--use_peft --average_weights --greater_is_better"])
def test_the_best_step_is_released_also_after_resuming(line, tmp_path, capsys, flags):
    assert main(line(f"{BEST} {flags} --max_steps 8", "out")) == 0
    found = scores(tmp_path / "out")
    step = (max if flags else min)(found, key=found.get)
    assert step < 7, found
    assert main(line(f"{flags} --max_steps {step}", "stopped")) == 0
    crew.assert_same_weights(tmp_path / "out", tmp_path / "stopped", 0)
    kept = {path.name for path in (tmp_path / "out.run").glob("checkpoint-*")}
    assert kept == {f"checkpoint-{step}", "checkpoint-8"}

    resume = f"{BEST} {flags} --resume_from_checkpoint {tmp_path}/out.run/checkpoint-8"
    assert main(line(f"{resume} --max_steps 9", "longer")) == 0
    shutil.rmtree(tmp_path / "out.run" / f"checkpoint-{step}")
    assert main(line(f"{BEST} {flags} --resume_from_checkpoint --max_steps 9", "longer")) == 0
    crew.assert_same_weights(tmp_path / "longer", tmp_path / "stopped", 0)
    assert main(line(f"{resume} --max_steps 9", "lost")) == 0
    assert "which was the best, is gone" in capsys.readouterr().out


def test_sharded_ranks_release_the_same_step(line, tmp_path):
    assert main(line(f"{BEST} --max_steps 8", "one")) == 0
    assert main(line(f"{BEST} --max_steps 7", "two")) == 0
    crew.run(line(f"{BEST} --max_steps 8 --fsdp full_shard --resume_from_checkpoint", "two"), 2)
    crew.assert_same_weights(tmp_path / "two", tmp_path / "one", 0)


def test_accuracy_is_maximised(flags_for, workshop, tmp_path, capsys):
    flags = f"--eval_data_path {workshop.data('labelled')} {STEADY} {BEST} --max_steps 6"
    assert main(["train", *flags_for("bert", f"{flags} --metric_for_best_model accuracy")]) == 0
    found = scores(tmp_path / "out", "eval_accuracy")
    assert min(found.values()) < max(found.values())
    assert f"step {max(found, key=found.get)}'s weights are kept" in capsys.readouterr().out


def test_a_private_run_is_charged_every_step_and_says_how_it_chose(line, tmp_path):
    assert main(line(f"{BEST} {PRIVATE}", "out")) == 0
    statement = json.loads((tmp_path / "out/privacy.json").read_text())
    assert statement["steps"] == 2
    assert any("decided on the evaluation data" in note for note in statement["notes"])


@pytest.mark.parametrize(
    ("held_out", "flags", "expected"),
    [
        ([{"text": " W1  w2", "label": "b"}], "", "line 1 has the same content as"),
        ([{"text": "w9", "label": "b", "id": "ANN"}], "--user_column id", "the same user as"),
        ([{"text": "w9", "label": "b"}], "--user_column id", "need the --user_column too"),
        (
            [{"text": "w9", "label": "b", "id": "cy"}, {"text": "w8", "label": "b", "id": ""}],
            "--user_column id --skip_bad_records",
            "some records name no user",
        ),
        (None, "--eval_fraction 0.5", "--eval_fraction holds out private records"),
        (None, "", "Add --eval_data_path."),
        ([{"text": "w9", "label": "b"}], "--metric_for_best_model perplexity", "loss, accuracy"),
        ([{"text": "w9", "label": "b"}], "--eval_strategy no", "needs scores"),
    ],
)
def test_no_private_record_chooses_the_weights(
    flags_for, tmp_path, capsys, held_out, flags, expected
):
    rows = [{"text": "w3", "label": "b", "id": "bo"}, {"text": "w1 w2", "label": "a", "id": "ann"}]
    flags += f" --data_path {written(tmp_path / 'train.jsonl', rows)} --labels a b"
    if held_out:
        flags += f" --eval_data_path {written(tmp_path / 'dev.jsonl', held_out)}"
    assert main(["train", *flags_for("bert", f"{BEST} {PRIVATE} {flags}")]) == 2
    assert expected in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
