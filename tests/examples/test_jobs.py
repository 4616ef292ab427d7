"""The examples at tiny size: their updates equal the plain loop's, and they run as scripts."""

import json
import random
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.compat.opacus.loops import (
    BATCH,
    RECORDS,
    Job,
    assert_follows_the_definition,
    assert_moved_alike,
    by_definition,
    weights_of,
)
from tests.models.tiny import records

pytestmark = [
    pytest.mark.filterwarnings("error:optimizer.step.. now takes"),
    pytest.mark.filterwarnings("ignore:enable_nested_tensor"),
]


def example(name):
    """By path, since Opacus installs a package named `examples`."""
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    return SimpleNamespace(**runpy.run_path(str(path)))


private_t5, private_saint = example("private_t5"), example("private_saint")


@pytest.fixture
def pairs_file(tmp_path):
    rows = [f"{pair['prompt']},{pair['completion']}" for pair in records("pairs")]
    (path := tmp_path / "pairs.csv").write_text("\n".join(["mr,ref", *rows, *rows[:2]]))
    return str(path)


def test_t5_is_trained_as_by_the_plain_loop_with_its_table_of_biases(workshop, pairs_file):
    tokenizer = transformers.AutoTokenizer.from_pretrained(workshop.model("t5"))
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(workshop.model("t5"))
    options = SimpleNamespace(prompt_column="mr", target_column="ref", physical_batch_size=2)
    job = Job(
        model,
        private_t5.read_pairs(pairs_file, tokenizer, options),
        lambda model, batch: model(**batch).loss,
        transformers.DataCollatorForSeq2Seq(tokenizer, model),
    )
    table = model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight
    start, first_table, expected = weights_of(model), table.detach().clone(), by_definition(job)
    private_t5.train_an_epoch(*job.made_private(), options)
    assert_moved_alike(weights_of(model), expected, start)
    assert not torch.equal(table, first_table)


def test_the_t5_script_ends_with_epsilon_and_a_model(workshop, pairs_file, tmp_path, capsys):
    flags = f"--model {workshop.model('t5')} --batch_size 4 --output_dir {tmp_path / 'out'}"
    private_t5.main([pairs_file, pairs_file, *flags.split()])
    assert "epsilon 8.00" in capsys.readouterr().out
    transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")


def students(count, answers):
    draw = random.Random(0)
    return [
        {
            field: draw.choices(range(n), k=answers)
            for field, n in zip(private_saint.FIELDS, (7, 3, 2), strict=True)
        }
        for _ in range(count)
    ]


def test_saint_is_trained_as_by_the_plain_loop_when_batch_and_length_are_equal():
    torch.manual_seed(0)
    model = private_saint.Saint(7, 3, window=BATCH, width=8, dropout=0.0)
    windows = private_saint.windows_of(students(RECORDS // 2, BATCH + 2), BATCH)
    job = Job(model, windows, private_saint.loss_of, private_saint.collate)
    assert_follows_the_definition(job)


def test_saint_never_sees_the_answer_that_it_predicts():
    model = private_saint.Saint(7, 3, window=6).eval()
    inputs, _ = private_saint.collate(private_saint.windows_of(students(1, 6), 6))
    before = model(**inputs)
    inputs["correct"][0, 3] ^= 1
    assert ((model(**inputs) - before)[0].abs() > 1e-6).tolist() == [False] * 4 + [True] * 2


def test_the_area_under_the_curve_counts_pairs():
    scores, labels = torch.tensor([0.1, 0.4, 0.4, 0.8, 0.2]), torch.tensor([0, 0, 1, 1, 1])
    assert private_saint.area_under_curve(scores, labels) == (1.5 + 2 + 1) / 6


def test_the_saint_script_gives_both_runs_and_names_its_unit(tmp_path, capsys):
    (path := tmp_path / "s.jsonl").write_text("\n".join(map(json.dumps, students(10, 20))))
    private_saint.main([str(path), "--window", "8", "--batch_size", "8", "--epochs", "2"])
    said = capsys.readouterr().out
    assert re.search(r"ordinary: AUC 0\.\d+\nprivate:  AUC 0\.\d+, epsilon 8.00.*one window", said)
