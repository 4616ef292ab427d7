import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from truetune.data import decoding
from truetune.data.files import read_records
from truetune.data.records import MAX_NESTING, MAX_RECORD_CHARACTERS
from truetune.errors import InputError

RECORDS = [
    {"the_prompt": "Café, by the river", "reply": 'It is "good"; £20'},
    {"the_prompt": "Two\nlines", "reply": "Fine"},
    {"the_prompt": "Last", "reply": "Done"},
]


def table(records=RECORDS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


CSV = table()
ARRAY = json.dumps(RECORDS, indent=1, ensure_ascii=False)
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)

SAVED_AS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "empty lines": lambda text: f"\n\n{text}\n \n".encode(),
    "code fence": lambda text: f"```text\n{text}\n```\n".encode(),
    "header case": lambda text: text.replace("the_prompt", " The Prompt ").encode(),
}
LAID_OUT_AS = {
    "semicolons": ("d.csv", table(delimiter=";")),
    "tabs": ("d.csv", table(delimiter="\t")),
    "declared delimiter": ("d.csv", "sep=:\n" + table(delimiter=":")),
    "title": ("d.csv", "Replies for May\n" + CSV),
    "padded title": ("d.csv", "Replies;\n;\n" + table(delimiter=";")),
    "empty row": ("d.csv", CSV.replace("Last", ",\nLast")),
    "repeated header": ("d.csv", CSV.replace("Last", "\ufeffthe_prompt,reply\nLast")),
    "index column": ("d.csv", table([{"": n, **record} for n, record in enumerate(RECORDS)])),
    "spaces after commas": ("d.csv", table(quoting=csv.QUOTE_ALL).replace('","', '", "')),
    "lines named json": ("d.json", LINES),
    "array named jsonl": ("d.jsonl", ARRAY),
    "json named txt": ("d.txt", ARRAY),
    "wrapped array": ("d.json", json.dumps({"data": RECORDS})),
}


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, expected=()):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_records(tmp_path / name, expected))

    return write_and_read


def fields(records):
    return [record.fields for record in records]


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize(
    ("name", "text"), [("d.csv", CSV), ("d.json", ARRAY), ("d.jsonl", LINES)], ids=range(3)
)
def test_a_file_reads_the_same_however_it_was_saved(read, name, text, way):
    assert fields(read(name, SAVED_AS[way](text))) == RECORDS


@pytest.mark.parametrize("expected", [(), ("The Prompt", "reply")])
@pytest.mark.parametrize("way", LAID_OUT_AS)
def test_a_file_reads_the_same_however_it_was_laid_out(read, way, expected):
    assert fields(read(*LAID_OUT_AS[way], expected)) == RECORDS


@pytest.mark.parametrize(
    "above", ["Exported by,Ana\n\n", "Question,Answer\n", "Reply\n", "# a, b\n"]
)
def test_expected_names_find_the_header_under_rows_as_wide_as_it(read, above):
    assert fields(read("d.csv", above + CSV, ["the_prompt", "reply"])) == RECORDS


def test_a_row_that_reads_like_a_header_does_not_hide_the_rows_above_it(read):
    records = read("d.csv", "text,kind\nhello,greeting\ntext,label\nbye,end\n", ["text", "label"])
    assert [record.fields["text"] for record in records] == ["hello", "text", "bye"]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.lists(st.text('ab ,;|\t"\né[{'), min_size=2, max_size=2), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([["x"], ["x", "y"]]),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter, names):
    records = [{"x": f"a{first}", "y": second} for first, second in rows]
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    path.write_bytes(table(records, delimiter=delimiter).encode())
    assert fields(read_records(path, names)) == records


@pytest.mark.parametrize(
    ("name", "text", "places"),
    [
        ("d.csv", "Title\n\n" + CSV, ["line 4", "line 5", "line 7"]),
        ("d.jsonl", "\n" + LINES, ["line 2", "line 3", "line 4"]),
        ("d.json", ARRAY, ["line 2, record 1", "line 6, record 2", "line 10, record 3"]),
    ],
)
def test_a_place_is_the_line_on_which_the_record_starts(read, tmp_path, name, text, places):
    assert [r.place for r in read(name, text)] == [f"{tmp_path / name}, {p}" for p in places]


BROKEN = {
    "d.csv is empty": " \n",
    "d.csv has no records": "a,b\n",
    "d.csv has only empty rows": "sep=,\n,,\n",
    "d.csv, line 3: the header has 2 columns and this row has 3": "a,b\n1,2\n1,2,3\n4,5\n",
    "d.csv, line 2: the header has 2 columns and this row has 1": "a,b\n1\n2,3\n",
    "d.csv, line 3: a quoted cell is not closed": 'a,b\n1,2\n3,"four\n5,6\n',
    'd.csv, line 1: two columns are named "a"': "a,A\n1,2\n",
    "d.csv, line 3: the last row looks like": "a,b\nx,1\nTotal,1\n",
    "d.csv, line 2: there is a zero byte": "a,b\n1,\0\n",
    "d.csv, line 3: the text is not valid UTF-8": "a,b\né,1\n".encode() + b"\xe9,2\n",
    "d.csv, line 2: the text is not valid UTF-8": b"a,b\n" + "жизнь".encode("cp1251"),
    "d.csv is a zip archive or a damaged workbook": b"PK\x03\x04...",
    "d.csv.gz is a damaged gzip file": gzip.compress(CSV.encode(), mtime=0)[:-12],
    "d.jsonl, line 2: this is not valid JSON": '{"a": 1}\n{"a": 2\n{"a": 3}\n',
    "d.jsonl, line 2: a record must be an object": '{"a": 1}\n"text"\n',
    'd.jsonl, line 1: two columns are named "a"': '{"a": 1, "a": 2}',
    "d.jsonl, line 1: a number is too long": '{"a": ' + "1" * 5000 + "}",
    'd.json, line 2: "," or "]" is missing after record 2': '[{"a": 1},\n{"a": 2}',
    "d.json, line 1: more follows the list": '{"data": [{"a": 1}], "test": [{"a": 2}]}',
    "d.json has no records": "[]",
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_file_is_refused_with_its_place_and_cause(read, message):
    with pytest.raises(InputError) as refusal:
        read(message.split()[0].rstrip(","), BROKEN[message])
    assert message in str(refusal.value)


@pytest.mark.parametrize(("name", "form"), [("d.csv", "a\n%s\n"), ("d.jsonl", '\n{"a": "%s"}')])
def test_records_may_be_long_up_to_the_limit(read, name, form):
    limit_before = csv.field_size_limit()
    assert len(read(name, form % ("x" * 200_000))[0].fields["a"]) == 200_000
    with pytest.raises(InputError, match="line 2: this record is longer"):
        read(name, form % ("x" * (MAX_RECORD_CHARACTERS + 1)))
    assert csv.field_size_limit() == limit_before


@pytest.mark.parametrize("too_deep", [MAX_NESTING + 1, 100_000])
def test_records_may_be_nested_up_to_the_limit(read, too_deep):
    def nested(depth):
        return '{"a": ' * depth + "1" + "}" * depth

    assert fields(read("d.json", nested(MAX_NESTING))) == [json.loads(nested(MAX_NESTING))]
    with pytest.raises(InputError, match="nested more than"):
        read("d.json", nested(too_deep))


@pytest.mark.parametrize(
    ("name", "start", "unit"),
    [("d.csv", "a\n", "x"), ("d.csv", 'a,b\n"', "x" * 999 + '\n","'), ("d.json", '\n{"a":"', "x")],
    ids=["line", "cells", "string"],
)
def test_an_endless_record_is_refused_before_its_end_is_read(read, name, start, unit):
    text = start + unit * (3 * MAX_RECORD_CHARACTERS // len(unit))
    with pytest.raises(InputError, match="line 2: this record is longer"):
        read(name, gzip.compress(text.encode(), 1)[:-12])


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("text", [CSV, LINES], ids=range(2))
def test_a_piece_may_end_anywhere(read, monkeypatch, text, way):
    for size in range(8, 24):
        monkeypatch.setattr(decoding, "_READ_BYTES", size)
        assert fields(read("d.csv", SAVED_AS[way](text))) == RECORDS


@pytest.mark.parametrize("encodings", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_encodings_that_are_mixed_far_apart_are_refused(read, monkeypatch, encodings):
    monkeypatch.setattr(decoding, "_READ_BYTES", 16)
    first, second = ("é,1\n".encode(encoding) for encoding in encodings)
    with pytest.raises(InputError, match="line 53: the text is not valid UTF-8"):
        read("d.csv", b"a,b\n" + first + b"x,1\n" * 50 + second)
