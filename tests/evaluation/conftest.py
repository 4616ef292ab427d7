import json
import shutil
from types import SimpleNamespace

import pytest

from truetune.cli import main


@pytest.fixture
def data(tmp_path):
    def write(records):
        path = tmp_path / "data.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path

    return write


@pytest.fixture
def evaluated(capsys, tmp_path):
    """The command's scores, predictions and remarks."""

    def run(model, path, flags=""):
        capsys.readouterr()
        file = tmp_path / "predictions.jsonl"
        usual = f"{model} --data_path {path} --use_cpu --json --predictions_file {file}"
        status = main(["evaluate", *usual.split(), *flags.split()])
        out, err = capsys.readouterr()
        assert status == 0, err
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        return SimpleNamespace(scores=json.loads(out), rows=rows, remarks=err)

    return run


@pytest.fixture
def refusal(capsys):
    def run(model, path, flags=""):
        capsys.readouterr()
        assert main(["evaluate", str(model), "--data_path", str(path), *flags.split()]) == 2
        out, err = capsys.readouterr()
        assert not out
        return err

    return run


@pytest.fixture
def classifier(workshop, tmp_path):
    """A random BERT with these classes, saved by plain transformers."""
    import torch
    import transformers as tf

    def save(*classes, **config):
        folder = shutil.copytree(workshop.model("bert"), tmp_path / "classifier")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            tf.AutoModelForSequenceClassification.from_pretrained(
                folder, id2label=dict(enumerate(classes)), **config
            ).save_pretrained(tmp_path / "weights")
        return shutil.copytree(tmp_path / "weights", folder, dirs_exist_ok=True)

    return save
