import json
import math
from dataclasses import replace

import pandas as pd
import pytest

from truetune.data.reading import columns as choosing
from truetune.data.reading.columns import Columns
from truetune.data.reading.examples import UserIds
from truetune.data.reading.scan import read_examples
from truetune.data.reading.sources import Source
from truetune.errors import InputError


@pytest.fixture
def read(tmp_path):
    def write_and_read(records, columns=None, **options):
        path = tmp_path / "d.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        examples = read_examples(Source(path), columns or Columns(), **options)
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


@pytest.mark.parametrize("label", ["NA", "NULL", "#N/A", "NaN"])
def test_a_mark_of_no_value_is_no_class_unless_it_is_declared(read, tmp_path, label):
    records = [{"text": "x", "label": each} for each in (0, label, 1)]
    with pytest.raises(InputError, match=r"line 2: .*marks a missing value.*--labels"):
        read(records)
    assert [item.target for item in read(records, skip_bad_records=True).items] == ["0", "1"]
    declared = read_examples(Source(tmp_path / "d.jsonl", labels=("0", "1", label)), Columns())
    assert [item.target for item in declared.items] == ["0", label, "1"]


TURNS = [{"role": "assistant", "content": "a"}]


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("line", [1, 3, 6])
@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ({"text": "a"}, {"text": "a", "summary": "b"}),
        ({"text": "a"}, {"text": "a", "label": "b"}),
        ({"text": "a", "conversation": 7}, {"text": "a", "conversation": TURNS}),
        ({"input": "a", "output": "b"}, {"instruction": "c", "input": "a", "output": "b"}),
        ({"prompt": "a", "completion": "b"}, {"prompt": TURNS, "completion": TURNS}),
    ],
)
def test_a_record_that_would_choose_other_columns_is_named(read, usual, odd, line, skips):
    records = [usual] * 5
    records.insert(line - 1, odd)
    with pytest.raises(InputError, match=f"^[^ ]*d.jsonl, line {line}: this record would be read"):
        read(records, skip_bad_records=skips)


def test_named_columns_are_read_whatever_else_a_record_has(read):
    examples = read([{"text": "a", "summary": "b"}, {"text": "c"}], Columns(text_column="text"))
    assert [item.target for item in examples.items] == ["a", "c"]


def test_a_private_run_does_not_skip_most_records_for_a_column_that_few_have(ready, tmp_path):
    (path := tmp_path / "d.csv").write_text("text,summary\n" + "a,\n" * 50 + "b,c\n")
    with pytest.raises(InputError, match="only 1 of 51 records"):
        ready(path, private=True, skip_bad_records=True)


def test_a_held_out_context_does_not_depend_on_a_training_records(ready, tmp_path):
    (train := tmp_path / "a.jsonl").write_text('{"instruction": "a", "output": "c"}')
    (held_out := tmp_path / "b.csv").write_text("instruction,context,output\na,b,c\n")
    assert ready(train, eval_data_path=held_out).held_out == ["a\n\nb\nc"]


def test_the_work_is_linear_when_each_record_adds_a_key(read, monkeypatch):
    sizes, header = [], choosing._Header
    monkeypatch.setattr(choosing, "_Header", lambda keys: sizes.append(len(keys)) or header(keys))
    assert len(read([{"text": "a", f"key{number}": 1} for number in range(2000)]).items) == 2000
    assert 2000 <= sum(sizes) <= 2 * 2 * 2000  # two keys a record, in two passes


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "list"])
def test_a_table_saved_as_one_object_is_named(tmp_path, orient):
    frame = pd.DataFrame({"text": ["a", "b"], "label": [0, 1]})
    text = json.dumps(frame.to_dict("list")) if orient == "list" else frame.to_json(orient=orient)
    (path := tmp_path / "d.json").write_text(text)
    with pytest.raises(InputError, match='orient="records"'):
        read_examples(Source(path), Columns())


def test_records_of_lists_are_not_taken_for_a_whole_table(read):
    with pytest.raises(InputError, match="not clear which columns"):
        read([{"items": ["a", "b"], "marks": ["O", "O"]}] * 2)


def test_two_spellings_of_a_user_are_named(read):
    records = [{"text": "a", "id": name} for name in ("001aB", "x", "001aB", "001Ab")]
    users = [item.user for item in read(records[:3], Columns(user_column="id")).items]
    assert users[0] == users[2] == UserIds()("001aB", "row 1") != users[1]
    with pytest.raises(InputError, match=r'line 4: the user "001Ab" is spelled "001aB" at.*line 1'):
        read(records, Columns(user_column="id"), skip_bad_records=True)
    with pytest.raises(InputError, match="row 7: the user's name is empty"):
        UserIds()(" ", "row 7")
