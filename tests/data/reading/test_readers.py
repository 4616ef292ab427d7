import csv
import gzip
import io
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from truetune.data.reading import json_records
from truetune.data.reading.columns import Columns
from truetune.data.reading.readers import ReadOptions, read_records
from truetune.data.reading.records import MAX_NESTING, MAX_RECORD_CHARACTERS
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
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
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
    "gzip": ("d.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
    "repeated header in capitals": ("d.csv", CSV.replace("Last", "The Prompt,REPLY\nLast")),
    "header of two lines": ("d.csv", CSV.replace("the_prompt", '"the\nprompt"')),
    "title of two lines": ("d.csv", '"Replies\nfor May",\n' + CSV),
    "wrapped array": ("d.json", json.dumps({"data": RECORDS})),
}


PAIRS = Columns("The Prompt", "reply")
COLUMN_A = Columns(text_column="a")
USUAL = Columns()


@pytest.fixture
def notes():
    return []


@pytest.fixture
def read(tmp_path, notes):
    def write_and_read(name, content, flags=PAIRS, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_records(tmp_path / name, flags, ReadOptions(**options), notes))

    return write_and_read


def fields(records):
    return [record.fields for record in records]


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize(
    ("name", "text"), [("d.csv", CSV), ("d.json", ARRAY), ("d.jsonl", LINES)], ids=range(3)
)
def test_a_file_reads_the_same_however_it_was_saved(read, name, text, way):
    assert fields(read(name, SAVED_AS[way](text))) == RECORDS


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "cp1252", "mac_roman"])
@pytest.mark.parametrize(("name", "text"), [("d.csv", CSV), ("d.jsonl", LINES)], ids=range(2))
def test_another_encoding_is_read_only_if_it_is_named(read, name, text, encoding):
    assert fields(read(name, text.encode(encoding), encoding=encoding)) == RECORDS
    line = 2 if name == "d.csv" and not encoding.startswith("utf") else 1
    with pytest.raises(InputError, match=f"{name}, line {line}: this is not UTF-8.*--encoding"):
        read(name, text.encode(encoding))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Dziękuję", "cp1250"), ("It\u2019s a café", "mac_roman"), ("„groß“", "cp1252")],
)
def test_no_code_page_is_guessed(read, text, encoding):
    content = ("plain\n" * 5000 + text).encode(encoding)
    assert read("d.txt", content, USUAL, encoding=encoding)[-1].fields == {"text": text}
    with pytest.raises(InputError, match=r"line 5001: .*--encoding"):
        read("d.txt", content, USUAL)


def test_half_a_character_in_utf_16_is_named_with_its_line(read):
    content = ("plain\n" * 5000 + "a\ud83d b\n").encode("utf-16", "surrogatepass")
    with pytest.raises(InputError, match="line 5001: this is not UTF-16 text"):
        read("d.txt", content, USUAL, encoding="utf-16")


def test_the_wrong_encoding_is_named(read):
    with pytest.raises(InputError, match="line 1: this is not UTF-16 text"):
        read("d.csv", CSV, encoding="utf-16")


@pytest.mark.parametrize("is_private", [False, True])
@pytest.mark.parametrize("has_flags", [False, True])
@pytest.mark.parametrize("way", LAID_OUT_AS)
def test_a_file_reads_the_same_however_it_was_laid_out(read, way, has_flags, is_private):
    name, content = LAID_OUT_AS[way]
    if has_flags:
        assert fields(read(name, content, is_private=is_private)) == RECORDS
        return
    text = gzip.decompress(content).decode() if way == "gzip" else content
    text = re.sub(r"(?i)the\W?_?prompt", "question", re.sub(r"(?i)reply", "answer", text))
    records = read(name.removesuffix(".gz"), text, USUAL, is_private=is_private)
    assert fields(records) == [{"question": r["the_prompt"], "answer": r["reply"]} for r in RECORDS]


@pytest.mark.parametrize(
    "above", ["Exported by,Ana\n\n", "Question,Answer\n", "Reply\n", "# a, b\n"]
)
def test_expected_names_find_the_header_under_rows_as_wide_as_it(read, notes, above):
    assert fields(read("d.csv", above + CSV)) == RECORDS
    assert notes[0].endswith("is the header; 1 row above it was not read.")


def test_a_row_that_reads_like_a_header_does_not_hide_the_rows_above_it(read):
    records = read("d.csv", "text,kind\nhello,greeting\nreview,good\nbye,end\n", USUAL)
    assert [record.fields["text"] for record in records] == ["hello", "review", "bye"]


def test_a_usual_name_among_a_records_cells_is_no_header(read):
    records = read("d.csv", "id,kind,text\n1,review,good\n2,review,bad\n", USUAL)
    assert [record.fields["text"] for record in records] == ["good", "bad"]


def test_a_table_of_one_column_has_no_separator(read):
    records = read("d.csv", 'text\na, b\nc;d\n"e, ""f"""\n', USUAL)
    assert [record.fields["text"] for record in records] == ["a, b", "c;d", 'e, "f"']


def test_repeated_headers_are_counted(read, notes):
    records = read("d.csv", "text,label\na,0\nText,Label\nb,1\ntext,label\nc,0\n", USUAL)
    assert [record.fields["label"] for record in records] == ["0", "1", "0"]
    assert notes[0].endswith("line 3 repeats the header. Such rows were not read: 2.")


def test_prose_that_holds_a_table_is_prose(read):
    lines = ["Some questions.", "| Question | Answer |", "| --- | --- |", "| Why? | Because. |"]
    records = read("d.md", "\n".join(lines), USUAL)
    assert fields(records) == [{"text": line} for line in lines]


def test_a_list_named_items_is_a_field_of_json_lines(read):
    records = [{"items": [{"n": number}], "text": "a"} for number in range(3)]
    assert fields(read("d.jsonl", "\n".join(map(json.dumps, records)), USUAL)) == records


def test_a_json_number_keeps_its_digits(read):
    [record] = read("d.jsonl", '{"a": 1.10, "b": [1.10]}', COLUMN_A)
    assert record.fields == {"a": "1.10", "b": [1.1]}


DOUBTFUL = [
    ("d.csv", "text,label\na,pos\nLabel,Comment\npos,b\n", "line 3: .*second header"),
    ("d.csv", "text,label\na,pos\nb,neg\nText,Rating\nc,pos\n", "line 4: .*second header"),
    ("d.csv", "text,patient\na,p1\npatient,note\np2,b\n", "line 3: .*second header"),
    ("d.csv", "id,body,stars\n1,a,2\n2,b,3\n\n3,text,4\n4,c,5\n", 'line 1: .*are "id", "body"'),
    ("d.csv", "body,mood\na,b\nc,d\n\ntext,good\ne,f\n", "line 5: .*above it look like records"),
    ("d.csv", "review,good\ntext,label\na,b\n", "line 2: .*could each be the header"),
    ("d.csv", "question,answer\na,b\nc,d\nanswer,question\ne,f\n", "line 4: .*second header"),
    ("d.csv", "question,answer\na,b\nc,d\nOutput,Input\ne,f\n", "line 4: .*second header"),
    ("d.csv", "Great film,1\nAwful,0\n", "line 1: .*no header row"),
    ("d.csv", "review,1\nAwful,0\n", "line 1: .*no header row"),
    ("d.txt", "text\tstars\na\t1\n", "line 1: .*Rename the file"),
    ("d.txt", ARRAY, "line 1: .*Rename the file"),
    ("d.dat", "text\na\n", "no suffix that names its format"),
    ("d.csv", gzip.compress(b"text\na\n", mtime=0), "line 1: .*suffix of its format"),
    ("d.parquet", "text\na\n", "cannot be read as Parquet"),
    ("d.txt", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ("d.jsonl", '{"text": "a"}\n{"data": [{"text": "b"}]}', "line 2: this list .* is not alone"),
]


@pytest.mark.parametrize(("name", "content", "message"), DOUBTFUL, ids=range(len(DOUBTFUL)))
def test_a_file_that_could_be_misread_is_refused(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content, USUAL)


def test_a_record_that_holds_a_columns_name_is_read_once_the_column_is_renamed(read):
    rows = "a,pos\nb,neg\nlabel,pos\n"
    with pytest.raises(InputError, match=r'line 4: .*record, rename the column "label"'):
        read("d.csv", "text,label\n" + rows, USUAL)
    assert len(read("d.csv", "text,mood\n" + rows, Columns(label_column="mood"))) == 3


FILMS = '"Great film,1\nAwful,0\nDull,0\nA must see",1\nFine,1\n'
JOINED = "line 2: quotes join 4 lines"
NOTED = [
    ("d.csv", "text,label\n" + FILMS, 2, JOINED),
    ("d.tsv", "text\tlabel\n" + FILMS.replace(",", "\t"), 2, JOINED),
    ("d.tsv", "text\n" + re.sub(",.", "", FILMS), 2, JOINED),
    ("d.csv", "text\n" + re.sub(",.", "", FILMS), 2, JOINED),
    ("d.csv", 'label,text\n1,"Great\n0,Awful, really\n0,Dull\n1,See"\n1,Fine\n', 2, JOINED),
    ("d.csv", 'text,label\n"Dear Sir,\nthanks,\nBob",pos\n', 1, "line 2: quotes join 3 lines"),
    ("d.csv", "text,label\na,x\nSentiment,Comment\nx,b\n", 3, "line 3 holds a column's name"),
    ("d.csv", "Review\n\nid,body,stars\n1,a,3\n2,b,4\n", 3, "line 1 was read as a header of one"),
]


@pytest.mark.parametrize("is_private", [False, True])
@pytest.mark.parametrize(("name", "content", "count", "note"), NOTED, ids=range(len(NOTED)))
def test_a_valid_table_that_may_mean_something_else_is_read_and_named(
    read, notes, name, content, count, note, is_private
):
    assert len(read(name, content, USUAL, is_private=is_private)) == count
    assert [note in each for each in notes] == [True]


@pytest.mark.parametrize("content", [CSV, "The Prompt,reply\nreply,1\n"], ids=range(2))
def test_a_plain_table_gets_no_message(read, notes, content):
    assert read("d.csv", content)
    assert not notes


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman", "gbk"])
def test_utf_8_with_its_mark_is_not_read_in_a_code_page(read, encoding):
    with pytest.raises(InputError, match=r"line 1: .*byte-order mark. Remove --encoding"):
        read("d.csv", "id,text\n1,café\n".encode("utf-8-sig"), USUAL, encoding=encoding)


def test_a_private_run_refuses_a_quote_that_could_close_another_rows(read):
    content = 'text,label\nA 12" pizza,1\nA must see",1\n'
    assert len(read("d.csv", content, USUAL)) == 2
    with pytest.raises(InputError, match="line 3: a cell ends with a quote"):
        read("d.csv", content, USUAL, is_private=True)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.lists(st.text('ab ,;|\t"\né[{'), min_size=2, max_size=2), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([Columns(text_column="x"), Columns("x", "y")]),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter, flags):
    records = [{"x": f"a{first}", "y": second} for first, second in rows]
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    path.write_bytes(table(records, delimiter=delimiter).encode())
    assert fields(read_records(path, flags, ReadOptions(is_private=True), [])) == records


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
    "d.jsonl has no records": " \n",
    "d.csv has no records": "a,b\n",
    "d.csv has only empty rows": "sep=,\n,,\n",
    "d.csv, line 3: the header has 2 columns and this row has 3": "a,b\n1,2\n1,2,3\n4,5\n",
    "d.csv, line 2: the header has 2 columns and this row has 1": "a,b\n1\n2,3\n",
    "d.csv, line 3: a quoted cell is not closed": 'a,b\n1,2\n3,"four\n5,6\n',
    'd.csv, line 1: two columns are named "a"': "a,A\n1,2\n",
    "d.csv, line 3: the last row looks like": "a,b\nx,1\nTotal,1\n",
    "d.csv, line 2: this is not UTF-8 text, as it holds a zero byte": "a,b\n1,\0\n",
    "d.csv, line 3: this is not UTF-8": "a,b\né,1\n".encode() + b"\xe9,2\n",
    "d.csv, line 2: this is not UTF-8": b"a,b\n" + "жизнь".encode("cp1251"),
    "d.xlsx cannot be read as a workbook": b"PK\x03\x04...",
    "d.csv.gz is a damaged gzip file": gzip.compress(b"a\nb\n" * 9, mtime=0)[:-12],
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
        read(message.split()[0].rstrip(","), BROKEN[message], COLUMN_A)
    assert message in str(refusal.value)


@pytest.mark.parametrize(("name", "form"), [("d.csv", "a\n%s\n"), ("d.jsonl", '\n{"a": "%s"}')])
def test_records_may_be_long_up_to_the_limit(read, name, form):
    limit_before = csv.field_size_limit()
    assert len(read(name, form % ("x" * 200_000), COLUMN_A)[0].fields["a"]) == 200_000
    with pytest.raises(InputError, match="line 2: this record is longer"):
        read(name, form % ("x" * (MAX_RECORD_CHARACTERS + 1)), COLUMN_A)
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
        read(f"{name}.gz", gzip.compress(text.encode(), 1)[:-12], COLUMN_A)


@pytest.mark.parametrize("text", [ARRAY, LINES], ids=range(2))
def test_json_may_be_longer_than_what_is_held_of_it(read, monkeypatch, text):
    monkeypatch.setattr(json_records, "MAX_RECORD_CHARACTERS", 100)
    for size in range(1, 200, 13):
        monkeypatch.setattr(json_records, "_CHARACTERS_AT_A_TIME", size)
        assert fields(read("d.json", text * 5)) == RECORDS * 5


@pytest.mark.parametrize(
    ("encodings", "line"), [(("utf-8", "cp1252"), 53), (("cp1252", "utf-8"), 2)]
)
def test_encodings_that_are_mixed_far_apart_are_refused(read, encodings, line):
    first, second = ("é,1\n".encode(encoding) for encoding in encodings)
    with pytest.raises(InputError, match=f"line {line}: this is not UTF-8"):
        read("d.csv", b"a,b\n" + first + b"x,1\n" * 50 + second, COLUMN_A)
