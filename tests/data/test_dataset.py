"""Holding records out, and the cache: neither changes a record's tokens."""

import errno
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from truetune.data.cache import Cache
from truetune.data.reading.sources import DataFiles
from truetune.errors import InputError
from truetune.settings.data import DataSettings
from truetune.tasks.registry import task_named
from truetune.training.setup import dataset

ROWS = [f"p{number // 2},r{number},{number % 2}" for number in range(80)]
PAIRS = {"prompt_column": "a", "target_column": "b"}


@pytest.fixture
def file_of(tmp_path):
    def write(rows=ROWS):
        (path := tmp_path / "d.csv").write_text("\n".join(["a,b,c", *rows]))
        return path

    return write


def test_no_record_moves_another_between_the_sides(ready, file_of):
    whole = ready(file_of(), eval_fraction=0.3, **PAIRS)
    assert 10 < len(whole.held_out) < 40
    assert sorted(whole.texts + whole.held_out) == sorted(ready(file_of(), **PAIRS).texts)
    prompts = [{text.split()[0] for text in side} for side in (whole.texts, whole.held_out)]
    assert not set.intersection(*prompts)
    fewer = ready(file_of(ROWS[:2:-1]), eval_fraction=0.3, **PAIRS)
    assert set(fewer.texts) <= set(whole.texts)
    assert set(fewer.held_out) <= set(whole.held_out)
    sampled = ready(file_of(), eval_fraction=0.3, max_eval_samples=2, **PAIRS)
    assert sampled.held_out == whole.held_out[:: len(whole.held_out) // 2]


def test_a_fraction_that_cannot_be_honoured_is_refused(ready, file_of):
    assert DataSettings(file_of(), eval_fraction=0.1).holds_out
    with pytest.raises(InputError, match="both hold records out"):
        DataSettings(file_of(), eval_data_path=file_of(), eval_fraction=0.1)
    with pytest.raises(InputError, match="holds out 0 of 80"):
        ready(file_of(), eval_fraction=1e-9, **PAIRS)


def test_only_large_data_is_cached_unasked(ready, file_of, tmp_path, monkeypatch):
    path, folder = file_of(), tmp_path / "home/truetune/tokenised"
    assert "are cached" not in ready(path, **PAIRS).said
    monkeypatch.setattr(dataset, "LEAST_CACHED_BYTES", 10)
    ready(path, data_cache=False, **PAIRS)
    assert not (tmp_path / "home").exists()
    assert str(folder) in ready(path, **PAIRS).said
    assert {each.stat().st_mode & 0o77 for each in (folder, *folder.iterdir())} == {0}


def test_a_private_run_keeps_tokens_only_where_it_is_told_to(ready, file_of, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "LEAST_CACHED_BYTES", 10)
    path = file_of()
    ready(path, private=True, eval_data_path=path, **PAIRS)
    assert list(tmp_path.iterdir()) == [path]
    ready(path, private=True, data_cache_dir=tmp_path, **PAIRS)
    assert list(tmp_path.glob("tokenised/*"))


def test_a_cached_reading_does_not_spare_a_private_run_its_checks(ready, file_of, tmp_path):
    path = file_of(['p,5",0'])
    ready(path, data_cache_dir=tmp_path, **PAIRS)
    with pytest.raises(InputError, match="ends with a quote"):
        ready(path, data_cache_dir=tmp_path, private=True, **PAIRS)


def test_the_training_examples_are_those_that_are_not_held_out(ready, file_of):
    read = dataset.Records.read(DataSettings(file_of(), eval_fraction=0.3, **PAIRS))
    texts = [f"{example.prompt}\n{example.target}" for example in read.train_examples()]
    assert texts == ready(file_of(), eval_fraction=0.3, **PAIRS).texts


def test_other_labels_are_left_out_and_counted_on_request(tokenizer, file_of):
    path, said = file_of(["p,q,flu", "p,q,rare", "p,q,cold"]), []
    read = dataset.Records.read(DataSettings(path, path, text_column="a", label_column="c"))
    how = (
        SimpleNamespace(tokenizer=tokenizer, task=task_named("classification")),
        9,
        ["flu", "cold"],
    )
    for items in read.tokens(*how, said.append, leaves_out_other_labels=True):
        assert [item.labels for item in items] == [0, 1]
    assert all("2 records, 1 left out for a label" in line for line in said)
    with pytest.raises(InputError, match='line 3: the label "rare"'):
        read.tokens(*how, said.append)


def test_a_hit_parses_nothing_and_still_gives_a_template(ready, tokenizer, tmp_path, monkeypatch):
    (path := tmp_path / "d.json").write_text('{"messages": [{"from": "gpt", "value": "a"}]}')
    first = ready(path, data_cache_dir=tmp_path)
    tokenizer.chat_template = None
    monkeypatch.delattr(DataFiles, "records")
    assert ready(path, data_cache_dir=tmp_path) == first
    assert tokenizer.chat_template


def test_whatever_decides_the_tokens_is_in_the_key(ready, tokenizer, file_of, tmp_path):
    seen = []

    def check(path, **how):
        items = ready(path, data_cache_dir=tmp_path, **how).items
        assert items == ready(path, **how).items
        assert items not in seen
        seen.append(items)

    path, labelled = file_of(), {"text_column": "a", "label_column": "c", "task": "classification"}
    for how in ({}, {"length": 5}, {"task": "seq2seq"}, {"eval_fraction": 0.5}):
        check(path, **PAIRS, **how)
    check(path, prompt_column="b", target_column="a")
    check(path, classes=("0", "1"), **labelled)
    check(path, classes=("1", "0"), **labelled)
    tokenizer.add_tokens(["p1"])
    check(path, **PAIRS)
    check(file_of(ROWS[::-1]), **PAIRS)
    path = tmp_path / "d.json"
    path.write_text('{"messages": [{"from": "human", "value": "q"}, {"from": "gpt", "value": 1}]}')
    check(path)
    tokenizer.chat_template = "x" + tokenizer.chat_template
    check(path)


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b"\x07" + b[1:]])
def test_a_damaged_entry_is_rebuilt(ready, file_of, tmp_path, damage):
    first = ready(file_of(), data_cache_dir=tmp_path, **PAIRS)
    sound = {each: each.read_bytes() for each in tmp_path.glob("tokenised/" + "?" * 40)}
    for entry, content in sound.items():
        entry.write_bytes(damage(content))
        entry.with_suffix(".killed.partial").write_text("half")
    assert ready(file_of(), data_cache_dir=tmp_path, **PAIRS) == first
    assert [each.read_bytes() == content for each, content in sound.items()] == [True, True]
    assert not list(tmp_path.glob("tokenised/*.partial"))


def test_an_unusable_or_full_folder_does_not_stop_a_run(ready, file_of, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = file_of()
    monkeypatch.setattr("os.replace", full)
    for folder in (path / "under_a_file", tmp_path):
        run = ready(path, data_cache_dir=folder, **PAIRS)
        assert run.items == ready(path, **PAIRS).items
        assert "cannot be written" in run.said
    assert not list(tmp_path.glob("tokenised/*.partial"))


def test_runs_that_start_together_build_once(tmp_path):
    builds = []

    def build(write):
        builds.append(write(b"ab"))
        time.sleep(0.1)
        write(b"cd")
        return {}

    with ThreadPoolExecutor(4) as pool:
        entries = list(pool.map(lambda _: Cache(tmp_path).entry("key", build), range(4)))
    assert ([bytes(entry.content) for entry in entries], len(builds)) == ([b"abcd"] * 4, 1)


def test_a_file_that_changes_meanwhile_is_not_cached_as_the_old(tokenizer, file_of, tmp_path):
    read = dataset.Records.read(DataSettings(file_of(), data_cache_dir=tmp_path, **PAIRS))
    file_of([f"x{row}" for row in ROWS])
    with pytest.raises(InputError, match="changed while"):
        read.tokens(
            SimpleNamespace(tokenizer=tokenizer, task=task_named("causal_lm")), 99, None, print
        )
