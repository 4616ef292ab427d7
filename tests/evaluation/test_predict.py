"""`truetune predict` keeps every row and cell, and adds what plain transformers gives each."""

import csv
import datetime
import json
import shutil
import tracemalloc
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers as tf

from tests.evaluation.test_scores import PROMPTS, ids_of
from tests.models.tiny import START, STOP
from truetune.cli import main

CLASSES = ["no", "=yes", "a,b"]


def rows_in(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(encoding="utf-8-sig", newline="") as file:
        if path.suffix in (".csv", ".tsv"):
            return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))
        return json.load(file) if path.suffix == ".json" else list(map(json.loads, file))


@pytest.fixture
def predict(tmp_path, capsys):
    """Returns the rows, or with a status of 2 the message."""

    def run(model, path, to="out.jsonl", flags="", status=0):
        capsys.readouterr()
        usual = f"predict {model} --data_path {path} --output_file {tmp_path / to} --use_cpu"
        found, run.said = main(f"{usual} {flags}".split()), capsys.readouterr().err
        assert found == status, run.said
        return run.said if status else rows_in(tmp_path / to)

    return run


@pytest.mark.parametrize("to", ["out.csv", "out.tsv", "out.json", "out.parquet"])
def test_a_table_keeps_its_rows_and_cells_beside_the_probabilities(
    classifier, predict, tmp_path, to
):
    folder, path = classifier(*CLASSES), tmp_path / "in.csv"
    texts = PROMPTS * 5
    cells = [[f"00{k}", text, "", 'é"\n', "-1.5e3", "@x"] for k, text in enumerate(texts)]
    names = ["", "Review", "label", "Note 2", "Unnamed: 4", "=odd"]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=";").writerows([[*names[:4], "", names[5]], *cells])
    rows = predict(folder, path, to, "--batch_size 1" if to == "out.csv" else "")
    model = tf.AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = (torch.tensor([[START, *ids_of(text), STOP]]) for text in PROMPTS)
    chances = torch.cat([model(ids).logits for ids in inputs]).softmax(1).detach().repeat(5, 1)
    mark = "'" if to.endswith("sv") else ""
    assert [list(row.values())[:6] for row in rows] == [[*each[:5], f"{mark}@x"] for each in cells]
    assert list(rows[0])[:7] == [*names[:5], f"{mark}=odd", "prediction"]
    assert [row["prediction"].lstrip("'") for row in rows] == [
        CLASSES[k] for k in chances.argmax(1)
    ]
    if to == "out.json":
        found = [[row["probabilities"][name] for name in CLASSES] for row in rows]
    else:
        found = [[float(row[f"probability_{name}"]) for name in CLASSES] for row in rows]
    torch.testing.assert_close(torch.tensor(found), chances)
    assert not (tmp_path / to).read_bytes().startswith(b"\xef")


def test_json_parquet_and_excel_keep_their_values(classifier, predict, tmp_path):
    folder, path = classifier(*CLASSES), tmp_path / "in.jsonl"
    first = '{"Text": "w1", "n": 1.10, "deep": {"A": [1e400, null]}, "half": "\\ud800", "id": 1'
    path.write_text(first + '}\n{"text": "w2", "n": 2, "late": true, "id": 2}\n')
    predict(folder, path)
    assert (tmp_path / "out.jsonl").read_text().startswith(f'{first}, "prediction": ')
    rows = predict(folder, path, "out.parquet")
    assert [(row["n"], row["late"], row["id"]) for row in rows] == [(1.1, None, 1), (2, True, 2)]
    assert [row["late"] for row in predict(folder, path, "out.csv")] == ["", "true"]

    own = {"when": [datetime.datetime(2020, 1, 2), None], "cost": [Decimal("1.50"), None]}
    own |= {"Text": pa.array(["w1", "w2"]).dictionary_encode(), "raw": [b"\xff", b"a"]}
    pq.write_table(table := pa.table(own), path := tmp_path / "in.parquet")
    predict(folder, path, "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").select(list(own)).equals(table)
    assert list(predict(folder, path)[0].values())[:4] == [
        "2020-01-02 00:00:00",
        "1.50",
        "w1",
        "/w==",
    ]

    book = openpyxl.Workbook()
    for row in (["text", "n"], ["w1", "#N/A", "beyond"]):
        book.active.append(row)
    book.save(path := tmp_path / "in.xlsx")
    assert list(predict(folder, path, "out.csv")[0].values())[:3] == ["w1", "#N/A", "beyond"]
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef")


def test_a_fault_costs_no_file_and_a_skipped_row_keeps_its_place(
    classifier, predict, data, tmp_path
):
    folder = classifier(*CLASSES)
    path = data([{"text": "w1"}, {"text": " ", "id": 2}, {"sentence": "w1"}, {"text": "w2"}])
    rows = predict(folder, path, flags="--skip_bad_records")
    assert [row["prediction"] is None for row in rows] == [False, True, True, False]
    assert rows[1] == {"text": " ", "id": 2, "prediction": None, "probabilities": None}
    assert "2 of 4 rows have no prediction" in predict.said
    files, earlier = set(tmp_path.iterdir()), tmp_path / "out.jsonl"
    assert 'line 2: column "text" is empty' in predict(folder, path, status=2)
    assert "write over the data" in predict(folder, path, path.name, status=2)
    assert "not an earlier file of predictions" in predict(folder, earlier, path.name, status=2)
    assert "--prediction_column prediction_2" in predict(folder, earlier, "b.csv", status=2)
    assert "names its format" in predict(folder, path, "b.xlsx", status=2)
    assert "No record is" in predict(folder, data([{"text": ""}]), "b.csv", "--skip_bad_records", 2)
    assert (set(tmp_path.iterdir()), rows_in(earlier)) == (files, rows)
    again = predict(folder, earlier, "b.jsonl", "--skip_bad_records --prediction_column new")[0]
    assert (again["new"], again["new_probabilities"]) == tuple(rows[0].values())[1:]


def test_memory_does_not_grow_with_the_file(classifier, tmp_path):
    folder, path = classifier(*CLASSES), tmp_path / "in.csv"
    path.write_text("text,filler\n" + "w1,x\n" * 2 + ",x\n" * 70 + f",{'x' * 100_000}\n" * 200)
    flags = f"--data_path {path} --output_file {tmp_path / 'out.csv'} --use_cpu --batch_size 1"
    flags += " --skip_bad_records"  # The model's passes would be slow under tracemalloc.
    tracemalloc.start()
    try:
        assert main(["predict", str(folder), *flags.split()]) == 0
        assert tracemalloc.get_traced_memory()[1] < 0.6 * path.stat().st_size
    finally:
        tracemalloc.stop()


def test_answers_are_those_of_evaluate_and_read_the_columns_of_training(
    flags_for, predict, evaluated, data, tmp_path
):
    rows = [{"mr": prompt, "ref": "w1", "prompt": "w2", "input": "w3"} for prompt in PROMPTS]
    path, columns, out = data(rows), "--prompt_column mr --target_column ref", tmp_path / "out"
    assert main(["train", *flags_for("gpt2", f"--data_path {path} {columns} --max_steps 1")]) == 0
    flags = "--max_new_tokens 6 --num_beams 2"
    expected = evaluated(out, path, f"{flags} {columns} --metrics loss").rows
    found = predict(out, path, "out.csv", flags)
    assert [row["prediction"] for row in found] == [row["answer"] for row in expected]
    assert 'no column "mr", which the model' in predict(out, data([{"a": "w1"}]), status=2)


def test_a_conversation_is_answered_without_the_answer_that_it_holds(
    workshop, predict, data, tmp_path
):
    folder = shutil.copytree(workshop.model("gpt2"), tmp_path / "chat")
    template = "{% for turn in messages %}<s>{{ turn.content }}</s>{% endfor %}"
    (folder / "chat_template.jinja").write_text(template + "{{ '<s>' * add_generation_prompt }}")
    turns = [{"role": ["user", "assistant"][k % 2], "content": f"w{k}"} for k in range(4)]
    path = data([{"messages": turns}, {"messages": turns[:3]}])
    ids = torch.tensor([ids_of("<s> w0 </s> <s> w1 </s> <s> w2 </s> <s>")])
    written = tf.AutoModelForCausalLM.from_pretrained(folder).generate(ids, max_new_tokens=4)
    expected = tf.AutoTokenizer.from_pretrained(folder).decode(written[0, 10:], True)
    rows = predict(folder, path, flags="--max_new_tokens 4")
    assert [row["prediction"] for row in rows] == [expected, expected] != ["", ""]
