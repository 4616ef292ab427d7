"""One more file in `truetune.tasks` is all that a new task needs."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf

from tests.models.tiny import WORDS
from truetune import tasks
from truetune.cli import main
from truetune.tasks.registry import all_tasks

ROWS = [(" ".join(WORDS[k : 2 * k + 1]), k / 4, f"user{k % 5}") for k in range(12)]
PRIVATE = "--target_epsilon 8 --max_steps 2"


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Puts the toy's file among the tasks, and returns records for it."""
    (folder := tmp_path / "tasks").mkdir()
    shutil.copy(Path(__file__).with_name("toy_regression.py"), folder)
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(folder)])
    all_tasks.cache_clear()
    lines = ["Text,Score,user", *(",".join(map(str, row)) for row in ROWS)]
    (path := tmp_path / "scores.csv").write_text("\n".join(lines))
    yield path
    all_tasks.cache_clear()
    sys.modules.pop("truetune.tasks.toy_regression", None)


def test_a_new_task_is_trained_privately_and_evaluated(data, flags_for, tmp_path, capsys):
    out, file = tmp_path / "out", tmp_path / "predictions.jsonl"
    flags = f"--data_path {data} --eval_data_path {data} --data_cache_dir {tmp_path}"
    assert main(["train", *flags_for("bert", f"{PRIVATE} {flags}")]) == 0
    said = "".join(capsys.readouterr())
    assert ", regression" in said
    assert "mae" in said
    assert json.loads((out / "truetune.json").read_text())["task"] == "toy_regression"
    assert 0 < json.loads((out / "privacy.json").read_text())["epsilon"] <= 8

    flags = f"{out} --data_path {data} --use_cpu --json --predictions_file {file}"
    assert main(["evaluate", *flags.split()]) == 0
    model = tf.AutoModelForSequenceClassification.from_pretrained(out)
    tokenizer = tf.AutoTokenizer.from_pretrained(out)
    with torch.no_grad():
        inputs = [torch.tensor([tokenizer(row[0])["input_ids"]]) for row in ROWS]
        predicted = torch.cat([model(ids).logits[0] for ids in inputs])
    errors = predicted - torch.tensor([row[1] for row in ROWS])
    expected = {"loss": errors.square().mean().item(), "mae": errors.abs().mean().item()}
    assert json.loads(capsys.readouterr().out) == pytest.approx({"records": 12, **expected}, 1e-4)
    rows = map(json.loads, file.read_text().splitlines())
    assert [row["prediction"] for row in rows] == pytest.approx(predicted.tolist(), abs=1e-5)

    assert main(["generate", str(out), "--use_cpu", "--prompt", ROWS[3][0]]) == 0
    assert float(capsys.readouterr().out) == pytest.approx(predicted[3].item(), abs=1e-5)


def test_a_new_task_is_planned_and_its_bad_records_are_named(data, flags_for, capsys):
    flags = flags_for("bert", f"{PRIVATE} --data_path {data}")
    data.write_text(f"{data.read_text()}\nw1,high,user1")
    assert main(["plan", *flags]) == 2
    assert 'line 14: column "score" holds no number' in capsys.readouterr().err
    assert main(["plan", *flags, "--skip_bad_records"]) == 0
    said = "".join(capsys.readouterr())
    assert "12 records, 1 skipped as broken" in said
    assert "label: [[0.0]]" in said


def test_only_its_own_file_spells_a_tasks_name():
    package = Path(tasks.__file__).parents[1]
    names = re.compile("|".join(f'"{name}"' for name in all_tasks()))
    # transformers has a problem type that is spelled like a task.
    texts = {
        file: re.sub(".*problem_type.*", "", file.read_text()) for file in package.rglob("*.py")
    }
    files = [file for file, text in texts.items() if names.search(text)]
    assert sorted(files) == sorted(package / "tasks" / f"{name}.py" for name in all_tasks())
