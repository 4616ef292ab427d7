import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, processors
from transformers import PreTrainedTokenizerFast

from tests.tasks.encoding import encode_prompt, tokenize
from truetune.data.labels import label_names
from truetune.data.reading.columns import Columns
from truetune.data.reading.examples import Example, Examples
from truetune.errors import InputError

# One token a character, with "^" to start and "#" to stop and pad. Other characters vanish.
VOCABULARY = "^#\n" + string.ascii_lowercase


def letter_tokenizer(template, stop="#"):
    backend = Tokenizer(models.BPE({char: id_ for id_, char in enumerate(VOCABULARY)}, []))
    backend.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[("^", 0), ("#", 1)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="^", eos_token=stop, pad_token=stop
    )


# Named for what the tokenizer adds by itself: like GPT-2, Llama, T5 and BERT.
ADDS = {
    "nothing": letter_tokenizer("$A"),
    "start": letter_tokenizer("^ $A"),
    "stop": letter_tokenizer("$A #"),
    "both": letter_tokenizer("^ $A #"),
}


def examples(*pairs, kind="pairs"):
    items = [Example(*pair, f"d.csv, line {line}") for line, pair in enumerate(pairs, 2)]
    places = {}
    for item in items:
        places.setdefault(item.target, item.place)
    return Examples(kind, Columns(), items, label_places=places)


def spelled(ids):
    return "".join("_" if id_ == -100 else VOCABULARY[id_] for id_ in ids)


@pytest.mark.parametrize(
    ("adds", "prompt", "target", "max_length", "inputs", "labels"),
    [
        ("nothing", "ab", "cd", 99, "ab\ncd#", "___cd#"),
        ("start", "ab", "cd", 99, "^ab\ncd#", "____cd#"),
        ("both", "ab", "cd", 99, "^ab\ncd#", "____cd#"),
        ("both", "^ab\n", "cd#", 99, "^ab\ncd#", "____cd#"),
        ("nothing", "a#b", "c#d", 99, "a#b\nc#d#", "____c#d#"),
        ("nothing", "", "abc", 99, "abc#", "_bc#"),
        ("start", "", "^abc", 99, "^abc#", "_abc#"),
        ("start", "abcdef", "xyz", 7, "^f\nxyz#", "___xyz#"),
        ("nothing", "abcdef", "stuvwxyz", 7, "ef\nstu#", "___stu#"),
        ("nothing", "", "abcdef", 4, "abc#", "_bc#"),
    ],
)
def test_causal_layout(adds, prompt, target, max_length, inputs, labels):
    tokenized = tokenize(examples((prompt, target)), ADDS[adds], "causal_lm", max_length)
    (item,) = tokenized
    assert (spelled(item.input_ids), spelled(item.labels)) == (inputs, labels)
    assert item.target_count == len(labels.lstrip("_"))
    assert tokenized.counts.truncated == (max_length < 99)


@pytest.mark.parametrize(
    ("adds", "prompt", "target", "max_length", "inputs", "labels"),
    [
        ("stop", "ab", "cd", 99, "ab#", "cd#"),
        ("stop", "ab#", "cd#", 99, "ab#", "cd#"),
        ("both", "ab", "cd", 99, "^ab#", "^cd#"),
        ("nothing", "ab", "cd", 99, "ab", "cd#"),
        ("stop", "abcdef", "z", 4, "abc#", "z#"),
        ("stop", "a", "uvwxyz", 4, "a#", "uvw#"),
    ],
)
def test_seq2seq_layout(adds, prompt, target, max_length, inputs, labels):
    tokenized = tokenize(examples((prompt, target)), ADDS[adds], "seq2seq", max_length)
    (item,) = tokenized
    assert (spelled(item.input_ids), spelled(item.labels)) == (inputs, labels)
    assert item.target_count == len(labels)
    assert tokenized.counts.truncated == (max_length < 99)
    assert encode_prompt(prompt, ADDS[adds], "seq2seq", max_length) == item.input_ids


def test_classification_gives_class_ids_in_the_order_of_the_labels():
    data = examples(("ab", "no"), ("abcdef", "yes"), kind="labelled")
    tokenized = tokenize(data, ADDS["both"], "classification", 5, labels=["yes", "no"])
    assert [(spelled(item.input_ids), item.labels, item.target_count) for item in tokenized] == [
        ("^ab#", 1, 1),
        ("^abc#", 0, 1),
    ]
    assert tokenized.counts.truncated == 1
    with pytest.raises(InputError, match='line 3: the label "yes" is not one of "no", "maybe"'):
        tokenize(data, ADDS["both"], "classification", 5, labels=["no", "maybe"])


WORDS = st.text("abc", min_size=1, max_size=12)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(WORDS, WORDS), min_size=1), st.sampled_from([*ADDS]), st.integers(4, 24))
def test_any_causal_record_fits_keeps_its_target_and_ignores_its_neighbours(pairs, adds, limit):
    together = tokenize(examples(*pairs), ADDS[adds], "causal_lm", limit)
    for (prompt, target), item in zip(pairs, together, strict=True):
        assert [item] == list(tokenize(examples((prompt, target)), ADDS[adds], "causal_lm", limit))
        assert len(item.labels) == len(item.input_ids) <= limit
        *kept, stop = spelled(item.labels).lstrip("_")
        assert stop == "#"
        assert kept == list(target if len(target) + 3 <= limit else target[: max(1, len(kept))])
        before_target = item.input_ids[: -item.target_count]
        assert spelled(before_target).endswith("\n")
        assert (
            item.truncated or encode_prompt(prompt, ADDS[adds], "causal_lm", limit) == before_target
        )


def test_a_text_to_continue_gets_no_separator():
    assert spelled(encode_prompt("ab", ADDS["both"], "causal_lm", 9, kind="text")) == "^ab"


@pytest.mark.parametrize("task", ["causal_lm", "seq2seq"])
def test_a_record_without_target_tokens_is_dropped_and_all_such_is_an_error(task):
    tokenized = tokenize(examples(("a", "???"), ("a", "b")), ADDS["stop"], task, 9)
    assert (len(tokenized), tokenized.counts.dropped) == (1, 1)
    with pytest.raises(InputError, match="no record keeps a target"):
        tokenize(examples(("a", "???")), ADDS["stop"], task, 9)
    with pytest.raises(InputError, match=r"no record keeps a target.*Raise it"):
        tokenize(examples(("a", "b")), ADDS["stop"], task, 1)


@pytest.mark.parametrize(
    ("kind", "task", "remedy"),
    [("text", "seq2seq", "--prompt_column"), ("pairs", "classification", "--label_column")],
)
def test_data_that_does_not_suit_the_task_is_refused(kind, task, remedy):
    with pytest.raises(InputError, match=remedy):
        tokenize(examples(("a", "b"), kind=kind), ADDS["stop"], task, 9)


def test_a_causal_tokenizer_needs_a_stop_token():
    with pytest.raises(InputError, match="no stop token"):
        tokenize(examples(("a", "b")), letter_tokenizer("$A", stop=None), "causal_lm", 9)


def labelled(labels):
    return examples(*(("a", label) for label in labels.split()), kind="labelled")


def test_label_names_are_in_numeric_or_alphabetical_order():
    assert label_names(labelled("10 2 -1 2 0.5")) == ["-1", "0.5", "2", "10"]
    assert label_names(labelled("Yes no maybe no")) == ["maybe", "no", "Yes"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [("yes no Yes", 'line 4: the label "Yes" is spelled "yes"'), ("a a", "at least two")],
)
def test_doubtful_label_sets_are_refused(labels, message):
    with pytest.raises(InputError, match=message):
        label_names(labelled(labels))
