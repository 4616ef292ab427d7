"""`truetune check`, and its quick form before a private run."""

import pytest

from tests.models.tiny import LABELS
from truetune.cli import main
from truetune.tasks.causal_lm import CausalLM

PRIVATE = "--noise_multiplier 1 --max_steps 1"


@pytest.fixture
def batch_mean(monkeypatch):
    """Planted in the model's logits."""
    right = CausalLM.logits

    def centred(task, model, batch):
        logits = right(task, model, batch)
        return logits - logits.mean(0)

    monkeypatch.setattr(CausalLM, "logits", centred)


@pytest.mark.parametrize("name", ["gpt2_dropout", "t5", "bert", "llama_dynamic"])
def test_a_sound_run_passes_and_nothing_is_written(name, flags_for, tmp_path, capsys):
    labels = ["--labels", *LABELS] if name == "bert" else []
    assert main(["check", *flags_for(name, PRIVATE), *labels]) == 0
    said = "".join(capsys.readouterr())
    assert "method: trace" in said
    assert "one example influences another: no" in said
    assert not (tmp_path / "out").exists()


def test_no_output_folder_is_needed(workshop):
    model, data = workshop.model("gpt2"), workshop.data_for("gpt2")
    assert main(["check", "--model_name_or_path", str(model), "--data_path", str(data)]) == 0


@pytest.mark.usefixtures("batch_mean")
def test_a_fault_ends_the_check_with_status_1_and_its_line(flags_for, capsys):
    assert main(["check", *flags_for("gpt2", PRIVATE)]) == 1
    said = "".join(capsys.readouterr())
    assert "test_command.py" in said
    assert "one example influences another: yes" in said


@pytest.mark.usefixtures("batch_mean")
def test_a_private_run_is_refused_before_it_writes_and_an_ordinary_one_is_not(
    flags_for, tmp_path, capsys
):
    assert main(["train", *flags_for("gpt2", PRIVATE)]) == 2
    assert "influence one another" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert main(["train", *flags_for("gpt2", "--max_steps 1")]) == 0
