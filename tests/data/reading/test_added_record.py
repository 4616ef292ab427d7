"""One added record, wherever it stands, has the file refused or leaves the others as they were."""

import csv
import io
import json
import math
import random
from dataclasses import replace

import openpyxl
import pytest

from truetune.data.reading.columns import Columns
from truetune.data.reading.scan import read_examples
from truetune.data.reading.sources import Source
from truetune.errors import InputError

HEADERS = [
    (["text"], Columns()),
    (["id", "text"], Columns()),
    (["Text", "Label"], Columns()),
    (["input", "output"], Columns()),
    (["instruction", "input", "output"], Columns()),
    (["mr", "ref"], Columns("mr", "ref")),
    (["body", "stars"], Columns(text_column="body")),
]
NAMES = ["text", "label", "summary", "instruction", "input", "context", "output", "review"]
NAMES += ["question", "answer", "messages", "conversation", "data", "items", "mr", "ref", "body"]
TURNS = [{"role": "assistant", "content": "a"}]
CELLS = ["a", "b c", "d, e", "f;g", "h\ti", "7", '5"', 'a "b"', ",j", "\nk", "l\nm", '"']
AWKWARD = [*CELLS, "", "NaN", '"open', 'shut"', "sep=;", "```", "#", json.dumps(TURNS)]


def examples_of(path, flags, skips, sample_by=None):
    """Returns None for a refusal."""
    try:
        examples = read_examples(Source(path, sample_by=sample_by, is_private=True), flags, skips)
    except InputError:
        return None
    return [(examples.kind, replace(example, place="")) for example in examples.items]


def csv_line(cells, separator):
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n").writerow(cells)
    return text.getvalue()


def awkward_cells(draw, names):
    if draw.random() < 0.2:
        return draw.sample(names, len(names))
    width = len(names) if draw.random() < 0.7 else draw.randint(1, 4)
    return [draw.choice(draw.choice([NAMES, AWKWARD])) for _ in range(width)]


def sheet_rows(draw, names):
    title = draw.choice([[], [], [["Notes"]], [["Notes", ""], [""]], [["By", "Ana"], [""]]])
    rows = [draw.choices(CELLS, k=len(names)) for _ in range(draw.randint(2, 5))]
    return [*title, names, *rows], awkward_cells(draw, names)


def table_lines(draw, names):
    rows, added = sheet_rows(draw, names)
    separator = draw.choice(",;\t|")
    lines = [csv_line(row, separator) for row in rows]
    if draw.random() < 0.3:  # some programs quote nothing
        lines.append(separator.join(draw.choices(["a", '5"', 'b" c'], k=len(names))) + "\n")
    if draw.random() < 0.3:
        separator = draw.choice(",;\t|")
    if draw.random() < 0.5:
        return lines, csv_line(added, separator)
    return lines, separator.join(cell.replace("\n", " ") for cell in added) + "\n"


def json_lines(draw, names):
    records = [dict(zip(names, draw.choices(CELLS, k=9), strict=False)) for _ in range(4)]
    added = {name: "x" for name in names if draw.random() < 0.8}
    for name in draw.sample(NAMES, draw.randint(0, 2)):
        added = {name: draw.choice(["y", None, math.nan, 1.5, TURNS, [{"text": "z"}]]), **added}
    return [json.dumps(record) + "\n" for record in records], json.dumps(added) + "\n"


def text_lines(draw, names):
    lines = [f"BP {number}; rest\n" for number in range(4)]
    return lines, draw.choice(["; ", "\t", ","]).join(draw.choices(NAMES, k=2)) + "\n"


def write(path, parts):
    if path.suffix != ".xlsx":
        path.write_text("".join(parts))
        return
    book = openpyxl.Workbook()
    for row in parts:
        book.active.append(row)
    book.save(path)


@pytest.mark.parametrize(
    ("name", "generate", "cases"),
    [
        ("d.csv", table_lines, 700),
        ("d.jsonl", json_lines, 300),
        ("d.txt", text_lines, 40),
        ("d.xlsx", sheet_rows, 20),
    ],
)
def test_no_record_changes_how_another_is_read(tmp_path, name, generate, cases):
    path, draw, compared = tmp_path / name, random.Random(0), 0
    for _ in range(cases):
        names, flags = draw.choice(HEADERS)
        how = (flags, draw.random() < 0.5)
        if name == "d.txt":
            how = (Columns(), False, "line")
        parts, added = generate(draw, names)
        write(path, parts)
        before = examples_of(path, *how)
        parts.insert(draw.choice([0, draw.randint(0, len(parts))]), added)
        write(path, parts)
        after = examples_of(path, *how)
        if before is not None and after is not None:
            compared += 1
            without_one = [after[:at] + after[at + 1 :] for at in range(len(after))]
            assert before in [after, *without_one], parts
    assert compared > cases / 3  # a reader that refuses everything must not pass
