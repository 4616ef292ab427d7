"""Every source gives the tokens of a clean file with the same records."""

import datetime
import os
import sys
import zipfile
from pathlib import Path

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.reading.test_readers import CSV, LAID_OUT_AS, LINES, RECORDS, SAVED_AS, table
from truetune.data.labels import label_names
from truetune.data.reading.columns import Columns
from truetune.data.reading.scan import read_examples
from truetune.data.reading.sources import Source, from_hub
from truetune.errors import InputError
from truetune.evaluation.request import Request
from truetune.settings.data import DataSettings
from truetune.settings.evaluate import EvaluateSettings
from truetune.training.setup.dataset import Records

FLAGS = {"prompt_column": "the_prompt", "target_column": "reply"}
TEXTS = [f"{record['the_prompt']}\n{record['reply']}" for record in RECORDS]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


def saved(name, content):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def workbook(**sheets):
    book = openpyxl.Workbook()  # its first sheet stays empty
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("d.xlsx")
    return Path("d.xlsx")


def test_every_variant_gives_the_tokens_of_the_clean_file(ready):
    clean = ready(saved("clean.csv", CSV), **FLAGS)
    assert clean.texts == TEXTS
    variants = [*LAID_OUT_AS.values(), ("d.tsv", table(delimiter="\t"))]
    for name, text in (("d.csv", CSV), ("d.jsonl", LINES)):
        variants += [(name, save(text)) for save in SAVED_AS.values()]
    for name, content in variants:
        for private in (False, True):
            run = ready(saved(name, content), private=private, **FLAGS)
            assert run.items == clean.items, content


def test_an_encoding_is_for_both_sides_and_for_text_alone(ready, workshop):
    train, held_out = (saved(name, CSV.encode("cp1252")) for name in ("a.csv", "b.csv"))
    run = ready(train, eval_data_path=held_out, encoding="cp1252", **FLAGS)
    assert run.texts == run.held_out == TEXTS
    model = str(workshop.model("gpt2"))
    request = Request.read(EvaluateSettings(model, train, encoding="cp1252", **FLAGS))
    assert request.records()[0].prompt == RECORDS[0]["the_prompt"]
    pq.write_table(pa.Table.from_pylist(RECORDS), "d.parquet")
    with pytest.raises(InputError, match="Remove --encoding"):
        ready(Path("d.parquet"), encoding="cp1252", **FLAGS)
    with pytest.raises(InputError, match='--encoding cannot be "ansi2"'):
        ready(train, encoding="ansi2")


def test_rows_above_a_header_are_counted_in_a_message(ready):
    run = ready(saved("d.csv", "Replies\nfor May\n\n" + CSV), **FLAGS)
    assert "d.csv, line 4 is the header; 2 rows above it were not read." in run.said


def test_a_file_whose_name_starts_with_an_underscore_is_read(ready):
    for name in ("a.csv", "_b.csv", "._a.csv", "_SUCCESS"):
        saved(f"d/{name}", f"text\n{name}\n")
    for path in ("d", "d/*"):
        assert ready(Path(path)).texts == ["_b.csv", "a.csv"]


def test_a_private_run_must_be_told_what_a_record_of_text_is(ready):
    path = saved("note.txt", "BP high; review\nBP low; rest\n")
    with pytest.raises(InputError, match="Pass --sample_by"):
        ready(path, private=True)
    lines = ["BP high; review", "BP low; rest"]
    assert ready(path, private=True, sample_by="line").texts == ready(path).texts == lines


@pytest.mark.parametrize(
    ("name", "unit", "words"),
    [
        ("d.csv", None, "one row of a table"),
        ("d.jsonl", None, "one JSON object"),
        ("d.txt", None, "one line of a text file"),
        ("d.txt", "paragraph", "one paragraph of a text file"),
        ("d.log", "document", "one text file"),
    ],
)
def test_a_record_is_described_in_words(name, unit, words):
    path = saved(name, '{"text": "a"}' if name == "d.jsonl" else "text\na\n")
    assert Records.read(DataSettings(path, sample_by=unit)).one_record == words


def test_parquet_workbooks_folders_and_patterns_give_the_same_records(ready):
    pq.write_table(pa.Table.from_pylist(RECORDS), "d.parquet")
    rows = [["Replies"], [], ["The Prompt", "Reply"], *(list(r.values()) for r in RECORDS)]
    datasets.Dataset.from_list(RECORDS).save_to_disk("kept", num_shards=2)
    saved("parts/a.csv", table(RECORDS[:1]))
    saved("parts/deeper/b.csv", table(RECORDS[1:], delimiter=";"))
    saved("parts/README.md", "Not data")
    for path in ("d.parquet", workbook(May=rows), "kept", "parts", "parts/**/*.csv"):
        assert ready(Path(path), **FLAGS).texts == TEXTS, path


@pytest.mark.parametrize(
    ("unit", "texts"),
    [
        (None, ['a, "b', "c", "d"]),
        ("paragraph", ['a, "b\nc', "d"]),
        ("document", ['a, "b\nc\n\nd']),
    ],
)
def test_plain_text_is_cut_into_records(ready, unit, texts):
    assert ready(saved("d.txt", 'a, "b\r\nc\r\n\r\nd\r\n'), sample_by=unit).texts == texts


def test_a_column_that_first_appears_late_is_used(ready):
    plain, late = (
        '{"instruction": "a", "output": "c"}\n',
        '{"instruction": "a", "input": "b", "output": "c"}',
    )
    assert ready(saved("d.jsonl", plain * 1001 + late)).texts[-2:] == ["a\nc", "a\n\nb\nc"]


def test_a_sheets_values_become_text(ready):
    cells = [3.0, 0.1 + 0.2, "007", True, datetime.date(2024, 1, 31), "a_x000D_\nb"]
    texts = ready(workbook(S=[["text", "note"], *([cell, "#N/A"] for cell in cells)])).texts
    assert texts == ["3", "0.3", "007", "true", "2024-01-31", "a\nb"]


@pytest.mark.parametrize(("cell", "cause"), [("=1+1", "no saved result"), ("#N/A", "the error")])
def test_a_cell_with_no_value_is_refused_even_where_it_may_be_empty(ready, cell, cause):
    with pytest.raises(InputError, match=f'sheet "S", row 2: column "input" holds.*{cause}'):
        ready(workbook(S=[["instruction", "input", "output"], ["a", cell, "b"]]))


def test_one_of_several_sheets_must_be_named(ready):
    path = workbook(A=[["text"], ["a"]], B=[["text"], ["b"]])
    with pytest.raises(InputError, match='"A", "B" as --sheet_name'):
        ready(path)
    run = ready(path, sheet_name="b", eval_sheet_name="A")
    assert (run.texts, run.held_out) == (["b"], ["a"])


def test_a_workbook_names_the_missing_libraries(ready, monkeypatch):
    path = workbook(A=[["text"], ["a"]])
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match="pip install openpyxl defusedxml"):
        ready(path)


def test_a_held_out_workbook_names_it_before_the_training_records_are_read(ready, monkeypatch):
    held_out = workbook(A=[["text"], ["a"]])
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match="pip install openpyxl"):
        ready(saved("broken.jsonl", '{"text": '), eval_data_path=held_out)


def test_a_zip_bomb_is_named(ready):
    path = workbook(A=[["text"], ["a"]])
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", bytes(17 << 20))
    with pytest.raises(InputError, match="unzips to"):
        ready(path)


def test_class_labels_keep_their_names_and_order():
    data = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]})
    data = data.cast_column("label", datasets.ClassLabel(names=["yes", "no", "maybe"]))
    data.to_parquet("d.parquet")
    data.save_to_disk("kept")
    for path in ("d.parquet", "kept"):
        examples = read_examples(Source(Path(path)), Columns())
        assert [each.target for each in examples.items] == ["no", "yes"]
        assert label_names(examples) == ["yes", "no", "maybe"]


def test_conversations_in_arrow_do_not_gain_each_others_fields(ready):
    calls = [{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {"b": "x"}}]
    asked = {"role": "user", "content": "q"}
    chats = [{"messages": [asked, {"role": "assistant", "tool_calls": [each]}]} for each in calls]
    pq.write_table(pa.Table.from_pylist(chats), "d.parquet")
    datasets.Dataset.from_list(chats, on_mixed_types="use_json").save_to_disk("kept")
    for path in ("d.parquet", "kept"):
        first, second = ready(Path(path)).texts
        assert '"arguments": {"a": 1}}' in first
        assert '"arguments": {"b": "x"}}' in second


def test_splits_are_kept_apart(ready):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk("kept")
    for name in splits:
        saved(f"files/{name}-0.csv", f"text\n{name}\n")
    for path in (Path("kept"), Path("files")):
        for flags in ({"dataset_test_split": "test"}, {"eval_data_path": path}):
            run = ready(path, **flags)
            assert (run.texts, run.held_out) == (["train"], ["test"])


@pytest.mark.parametrize("name", ["dataset_dict.json", "train/state.json", "train/*.arrow"])
def test_a_damaged_saved_data_set_is_refused(ready, name):
    datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]})).save_to_disk("kept")
    next(Path("kept").glob(name)).write_text("{")
    with pytest.raises(InputError, match=r"kept is damaged.*Run save_to_disk again"):
        ready(Path("kept"))


def test_a_cards_configuration_is_chosen_as_a_folder_and_through_datasets(ready):
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.csv\n" for name in "ab")
    saved("set/README.md", f"---\nconfigs:\n{configs}---\n")
    saved("set/a.csv", "text\n007\n")
    saved("set/b.csv", "text\nbee\n")
    assert ready(Path("set"), dataset_config_name="a").texts == ["007"]
    with pytest.raises(InputError, match="--dataset_config_name"):
        ready(Path("set"))
    records = from_hub(Source(Path("set").resolve(), config="b")).records(Columns(), [])
    assert [record.fields for record in records] == [{"text": "bee"}]


def test_a_private_run_takes_no_table_that_datasets_infers():
    saved("inferred/train.csv", "text\n007\n")
    with pytest.raises(InputError, match="hf download"):
        from_hub(Source(Path("inferred").resolve(), is_private=True))
    datasets.Dataset.from_dict({"text": ["007"]}).to_parquet("declared/train.parquet")
    records = from_hub(Source(Path("declared").resolve(), is_private=True)).records(Columns(), [])
    assert [record.fields for record in records] == [{"text": "007"}]


def test_a_private_run_leaves_no_copy_of_a_folder_with_a_card(ready, tmp_path):
    saved("set/README.md", "---\nconfigs:\n- config_name: a\n  data_files: a.csv\n---\n")
    saved("set/a.csv", "text\nsecret\n")
    assert ready(Path("set"), private=True).texts == ["secret"]
    written = {path.name for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size}
    assert written == {"README.md", "a.csv"}


@pytest.mark.parametrize(
    ("files", "path", "flags", "message"),
    [
        ("train.csv", "trian.csv", {}, "does not exist. Did you mean train.csv"),
        ("", "no/d.csv", {}, "does not exist. Check the path"),
        ("", "imdb", {}, "owner/name"),
        ("d/a.csv", "d/*.json", {}, "does not exist"),
        ("d/a.pdf", "d", {}, "holds no CSV"),
        ("d/a.csv d/a.jsonl", "d", {}, "different formats"),
        ("d/train.csv d/more.csv", "d", {}, "no one split"),
        ("d/test.csv", "d", {}, 'no split "train"'),
        ("d/a.csv d/b.csv", "d", {"eval_data_path": Path("d/b.csv")}, "among both"),
        ("a.csv", "a.csv", {"dataset_test_split": "test"}, "has no splits"),
        ("a.csv", "a.csv", {"dataset_config_name": "x"}, "has no configurations"),
        ("a.csv", "a.csv", {"sheet_name": "x"}, "not an Excel workbook"),
        ("a.csv", "a.csv", {"sample_by": "line"}, "not a plain text file"),
    ],
)
def test_an_unclear_source_is_refused(ready, files, path, flags, message):
    for name in files.split():
        saved(name, "text\na\n")
    with pytest.raises(InputError, match=message):
        ready(Path(path), **flags)


def test_a_pipe_and_an_old_workbook_are_refused(ready):
    os.mkfifo("pipe")
    with pytest.raises(InputError, match="is a pipe"):
        ready(Path("pipe"))
    with pytest.raises(InputError, match=r"old \(\.xls\)"):
        ready(saved("d.xls", b"\xd0\xcf\x11\xe0" + bytes(99)))
