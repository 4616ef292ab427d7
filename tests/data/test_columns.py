import json
import math
from dataclasses import replace

import pytest

from truetune.data.columns import Columns
from truetune.data.reading import read_examples
from truetune.errors import InputError


@pytest.fixture
def read(tmp_path):
    def write_and_read(records, columns=None, **options):
        path = tmp_path / "d.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        examples = read_examples(path, columns or Columns(), **options)
        return replace(examples, items=list(examples.items))

    return write_and_read


def named(names):
    """One record in which each cell is its column's name in capitals."""
    return [{name: name.upper() for name in names.split()}]


@pytest.mark.parametrize(
    ("names", "flags", "expected"),
    [
        ("id text", {}, ("text", "", "TEXT")),
        ("Prompt Completion", {}, ("pairs", "PROMPT", "COMPLETION")),
        ("instruction input output text", {}, ("pairs", "INSTRUCTION\n\nINPUT", "OUTPUT")),
        ("input output source", {}, ("pairs", "INPUT", "OUTPUT")),
        ("text summary", {}, ("pairs", "TEXT", "SUMMARY")),
        ("sentence label", {}, ("labelled", "SENTENCE", "LABEL")),
        ("mr ref", {"prompt_column": "MR", "target_column": "ref"}, ("pairs", "MR", "REF")),
        ("mr answer", {"prompt_column": "mr"}, ("pairs", "MR", "ANSWER")),
        ("question ref", {"target_column": "ref"}, ("pairs", "QUESTION", "REF")),
        ("text target", {"label_column": "target"}, ("labelled", "TEXT", "TARGET")),
        ("text label", {"text_column": "text"}, ("text", "", "TEXT")),
    ],
)
def test_the_kind_of_data_is_told_from_the_columns(read, names, flags, expected):
    examples = read(named(names), Columns(**flags))
    assert (examples.kind, examples.items[0].prompt, examples.items[0].target) == expected
    assert read(named(names), examples.columns) == examples


def test_an_instructions_input_may_be_empty_or_absent(read):
    records = [{"instruction": "Do", "input": " ", "output": "x"}, *named("instruction output")]
    examples = read(records)
    assert [item.prompt for item in examples.items] == ["Do", "INSTRUCTION"]
    assert read(records[1:], examples.columns).items[0].prompt == "INSTRUCTION"


@pytest.mark.parametrize(
    ("names", "flags", "message"),
    [
        ("mr ref", {}, 'not clear which columns to train on. Its columns are "mr", "ref"'),
        ("mr ref", {"text_column": "refs"}, 'no column "refs".*"mr", "ref".*nearest is "ref"'),
        ("mr ref", {"prompt_column": "mr"}, "Pass one as --target_column"),
        ("prompt question answer", {}, 'either "prompt" or "question"'),
        ("text target", {}, "could be pairs or labelled text"),
        ("text summary label", {}, "could be pairs or labelled text"),
        ("a b", {"prompt_column": "a", "label_column": "b"}, "two kinds of data"),
        ("a b", {"prompt_column": "a", "target_column": "A"}, "named as both"),
    ],
)
def test_unclear_columns_are_refused(read, names, flags, message):
    with pytest.raises(InputError, match=message):
        read(named(names), Columns(**flags))


def test_control_codes_in_a_header_do_not_reach_the_terminal(read):
    with pytest.raises(InputError) as refusal:
        read([{"\x1b[2Ja": "x"}])
    assert str(refusal.value).isprintable()


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"text": " "}, "is empty"),
        ({"text": None}, "is empty"),
        ({"text": math.nan}, "is empty"),
        ({"other": "x"}, "is missing"),
        ({"text": ["x"]}, "holds a list"),
        ({"text": "\ud83d"}, "holds half of a Unicode character"),
    ],
)
def test_a_bad_record_is_refused_or_on_request_skipped_and_counted(read, bad, cause):
    records = [{"text": "one"}, bad, {"text": "two"}]
    with pytest.raises(InputError, match=f'line 2: column "text" {cause}.*--skip_bad_records'):
        read(records)
    examples = read(records, skip_bad_records=True)
    assert ([item.target for item in examples.items], examples.skipped) == (["one", "two"], 1)


def test_skipping_every_record_is_an_error(read):
    with pytest.raises(InputError, match=r"No record is usable.*line 1"):
        read([{"text": ""}], skip_bad_records=True)


def test_a_whole_number_is_one_label_however_it_is_spelled(read):
    ones = [1, 1.0, "1", " 1.00 ", "1.00E+00", "\uff11"]
    others = {0: "0", True: "true", "007": "007", "1E5": "1E5", 0.5: "0.5"}
    examples = read([{"text": "x", "label": label} for label in [*ones, *others]])
    assert [item.target for item in examples.items] == ["1"] * len(ones) + list(others.values())
