"""A mistake in the loop, the loader or the set-up ends the run before any epsilon is stated."""

from dataclasses import replace

import pytest

from tests.training.by_hand import flat
from truetune.errors import PrivacyError
from truetune.training import train as training
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.batching.source import TokenDataset
from truetune.training.samplers import ShuffleSampler
from truetune.training.terminal import Terminal

FLAGS = "--noise_multiplier 1 --num_records 10 --global_batch_size 10 --max_steps 2 "
FLAGS += "--gradient_method reference"


def assert_refused(run, message):
    before = flat(run.model)
    with pytest.raises(PrivacyError, match=message):
        training.train(run, Terminal.silent())
    assert flat(run.model).equal(before)
    assert not (run.folder / "privacy.json").exists()


@pytest.mark.parametrize(
    "shares",
    [lambda drawn: [drawn, drawn[:1]], lambda drawn: [drawn[1:]]],
    ids=["one twice", "one missing"],
)
def test_the_micro_batches_must_hold_each_drawn_unit_once(prepared, monkeypatch, shares):
    monkeypatch.setattr(MicroBatchLoader, "shares_of", lambda _, drawn: shares(list(drawn)))
    assert_refused(prepared("gpt2", FLAGS), "each drawn unit exactly once")


def test_a_unit_must_be_one_row(prepared, monkeypatch):
    def batches(source, records, *_):
        yield replace(source.batch_of([*records, *records]), records=records)

    run = prepared("gpt2", FLAGS)
    monkeypatch.setattr(TokenDataset, "batches", batches)
    assert_refused(run, "one row for each unit")


def test_a_private_run_takes_no_other_samplers_steps(prepared):
    run = replace(prepared("gpt2", FLAGS), sampler=ShuffleSampler(10, 10, 2, 0, None))
    assert_refused(run, "not the next Poisson draw")


def test_steps_without_noise_get_no_statement(prepared, monkeypatch):
    run, usual = prepared("gpt2", FLAGS), training.gradients_for
    monkeypatch.setattr(
        training, "gradients_for", lambda run, *rest: usual(replace(run, privacy=None), *rest)
    )
    with pytest.raises(PrivacyError, match="without noise"):
        training.train(run, Terminal.silent())
    assert not (run.folder / "privacy.json").exists()


def test_the_rate_must_follow_from_the_census(prepared):
    plan = prepared("gpt2", FLAGS).privacy
    with pytest.raises(PrivacyError, match="follow from the census"):
        replace(plan, mechanism=replace(plan.mechanism, sample_rate=0.5))
