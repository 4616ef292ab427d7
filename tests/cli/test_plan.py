import json
import shutil

import pytest

from truetune.cli import main
from truetune.planning.preview import advice
from truetune.privacy.accounting import epsilon_of


@pytest.fixture
def planned(workshop, tmp_path, capsys):
    def said(name, record, flags=""):
        weightless = shutil.ignore_patterns("*.safetensors")
        model = shutil.copytree(workshop.model(name), tmp_path / name, ignore=weightless)
        (data := tmp_path / "data.jsonl").write_text(10 * (json.dumps(record) + "\n"))
        files = f"--model_name {model} --data_path {data} --output_dir {tmp_path / 'out'} --use_cpu"
        assert main(["plan", *f"{files} {flags}".split()]) == 0
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().out

    return said


@pytest.mark.parametrize(
    ("name", "record", "flags", "shown"),
    [
        (
            "mixtral",
            {"prompt": "w1", "completion": "w2"},
            "--use_peft --load_in_4bit",
            "<s> w1 \\n[[w2 </s>]]",
        ),
        (
            "t5",
            {"prompt": "w1", "completion": "w2"},
            "",
            "encoder: w1 </s>\n  decoder: [[w2 </s>]]",
        ),
        ("bert", {"text": "w1", "label": "b"}, "--labels a b", "<s> w1 </s>\n  class: [[b]]"),
    ],
)
def test_the_supervised_part_is_marked_without_reading_weights(planned, name, record, flags, shown):
    assert shown in planned(name, record, flags)


def test_steps_schedule_and_epsilon_count_all_ranks(planned):
    flags = "--num_processes 2 --fsdp --batch_size 1 --num_train_epochs 2 --target_epsilon 3 "
    flags += "--learning_rate 0.5 --lr_scheduler_type linear"
    said = planned("gpt2", {"text": "w1 w2"}, flags)
    rows = [line.split() for line in said.splitlines()]
    assert ["10", "2.00", "0.05", "3.000"] in rows
    assert "other choices would need" in said
    assert "2, with the model sharded over 2" in said


def test_the_advice_keeps_epsilon_and_names_the_same_work_with_less_noise(prepared):
    ours = prepared(
        "gpt2", "--num_records 400 --global_batch_size 4 --max_steps 400 --target_epsilon 3"
    ).privacy
    *table, verdict = advice(ours, 3)
    rows = [line.split() for line in table[2:]]
    assert len(rows) == 7
    for size, steps, _, noise, *_ in rows:
        spent = epsilon_of(float(noise), int(size) / 400, int(steps.replace(",", "")), 1e-5)
        assert spent == pytest.approx(3, rel=0.02)
    assert "--global_batch_size 16 --max_steps 100" in verdict
