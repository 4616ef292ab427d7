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

from tests.data.test_files import CSV, LAID_OUT_AS, LINES, RECORDS, SAVED_AS, table
from truetune.data.columns import Columns
from truetune.data.reading import read_examples
from truetune.data.sources import Source, from_hub
from truetune.data.tokens import label_names
from truetune.errors import InputError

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
    variants += [("d.txt", table(delimiter="\t").encode("utf-16"))]
    variants += [("d", save(text)) for save in SAVED_AS.values() for text in (CSV, LINES)]
    for name, content in variants:
        assert ready(saved(name, content), **FLAGS).items == clean.items, content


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


@pytest.mark.parametrize("name", ["d.xlsx", "misnamed.csv"])
def test_a_workbook_names_the_missing_extra(ready, monkeypatch, name):
    path = workbook(A=[["text"], ["a"]]).rename(name)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match=r'pip install "truetune\[excel\]"'):
        ready(path)


def test_a_held_out_workbook_names_it_before_the_training_records_are_read(ready, monkeypatch):
    held_out = workbook(A=[["text"], ["a"]])
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match=r"truetune\[excel\]"):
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
        examples = read_examples(path, Columns())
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


def test_a_cards_configuration_is_chosen_as_a_folder_and_through_datasets(ready):
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.csv\n" for name in "ab")
    saved("set/README.md", f"---\nconfigs:\n{configs}---\n")
    saved("set/a.csv", "text\n007\n")
    saved("set/b.csv", "text\nbee\n")
    assert ready(Path("set"), dataset_config_name="a").texts == ["007"]
    with pytest.raises(InputError, match="--dataset_config_name"):
        ready(Path("set"))
    records = from_hub(Source(Path("set").resolve(), config="b")).records(())
    assert [record.fields for record in records] == [{"text": "bee"}]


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
