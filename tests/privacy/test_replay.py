"""Only public and noised values reach a release, and the test of that can fail."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import count, islice

import pytest

from tests.distributed.crew import run
from tests.privacy.replay import MODEL_FOR, ON_TWO_RANKS, Case, on_two_ranks, require
from truetune.checking import preflight
from truetune.compat.trainer import labels
from truetune.data.reading import scan as reading
from truetune.privacy.census import Census
from truetune.settings.groups import OutputSettings
from truetune.synthesis.sampling import RowSampler
from truetune.training import save
from truetune.training.batching import per_record_collator
from truetune.training.checkpoint import output_dir
from truetune.training.setup import build, from_flags

CASES = [
    Case("cli", "text", "plain"),
    Case("cli", "text", "new key"),
    Case("cli", "text", "nan", bf16=True),
    Case("cli", "copies", "long", bf16=True),
    Case("cli", "copies", "plain", bf16=True),
    Case("cli", "labelled", "plain"),
    Case("cli", "labelled", "new label", bf16=True),
    Case("cli", "labelled", "like a header"),
    Case("cli", "text", "other case", by_person=True),
    Case("cli", "labelled", "long", by_person=True),
    Case("cli", "copies", "long", by_person=True, bf16=True),
    Case("trainer", "text", "new key"),
    Case("trainer", "text", "nan"),
    Case("trainer", "copies", "long", bf16=True),
    Case("trainer", "labelled", "new label"),
    Case("trainer", "masked", "plain"),
    Case("trainer", "text", "other case", by_person=True),
    Case("trainer", "text", "plain", by_person=True),
    Case("trainer", "labelled", "long", by_person=True, bf16=True),
    Case("cli", "tagged", "new tags"),
    Case("cli", "text", "long", is_slow=True),
    Case("cli", "text", "long", by_person=True, is_slow=True),
    Case("cli", "table", "new label"),
    Case("cli", "table", "other order"),
    Case("cli", "table", "new key"),
    Case("cli", "table", "long", by_person=True),
    Case("cli", "preferences", "long", bf16=True),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_one_more_unit_changes_only_what_is_noised(case, workshop, tmp_path):
    require(replace(case, seed=CASES.index(case)), workshop.model(MODEL_FOR[case.data]), tmp_path)


def test_the_same_holds_on_two_ranks(workshop, tmp_path):
    for case in ON_TWO_RANKS:
        workshop.model(MODEL_FOR[case.data])
    run([workshop.folder, tmp_path], 2, before=on_two_ranks)


def run_folder_in_the_output(patch):
    patch.setattr(OutputSettings, "run_folder", property(lambda it: it.output_dir / "logs"))
    patch.setattr(output_dir, "_check_run_folder", lambda _: None)
    patch.setattr(save, "check_releasable", lambda *_: None)


def labels_from_the_file(patch):
    patch.setattr(from_flags, "_labels", lambda records, known, *_: (records.labels(known), None))


def labels_from_the_class_label(patch):
    patch.setattr(labels, "kept_labels", lambda census, found, *_: found)


def the_exact_count(patch):
    patch.setattr(build, "census_of_count", lambda units, *_: Census(units, True))


def columns_from_any_record(patch):
    """As if a key of the first record chose the columns, with the others as bad records."""
    choose, scan, keys = reading.choose_columns, reading.scan_dataset, {}

    def scan_dataset(found, flags, *others):
        (first,) = islice(found.records(flags, []), 1)
        keys["has_summary"] = "summary" in first.fields
        return scan(found, flags, *others)

    def choose_columns(flags, fields):
        if keys["has_summary"]:
            fields.setdefault("summary", "w1")
        return choose(flags, fields)

    patch.setattr("truetune.data.dataset.scan_dataset", scan_dataset)
    patch.setattr(reading, "choose_columns", choose_columns)


def shapes_from_the_batch(patch):
    patch.setattr(preflight, "with_fixed_shapes", lambda run: run.train)


def the_exact_label_mix(patch):
    counts = from_flags._label_counts
    patch.setattr(from_flags, "_label_counts", lambda *given: counts(*given[:2], None, print))


def rows_from_a_fresh_seed(patch):
    rows, seeds = RowSampler.rows, count()
    patch.setattr(RowSampler, "rows", lambda it, many, _, tell: rows(it, many, next(seeds), tell))


def one_stream_of_draws(patch):
    patch.setattr(per_record_collator, "seeded_for_record", lambda *_: nullcontext())


@pytest.mark.parametrize(
    ("fault", "case", "sign"),
    [
        (run_folder_in_the_output, Case("cli", "text", "plain"), "another release.*logs"),
        (labels_from_the_file, Case("cli", "labelled", "new label"), "another shape"),
        (labels_from_the_class_label, Case("trainer", "labelled", "new label"), "another shape"),
        (the_exact_count, Case("cli", "text", "plain"), "other questions"),
        (columns_from_any_record, Case("cli", "text", "new key"), "past the sensitivity"),
        (shapes_from_the_batch, Case("cli", "copies", "plain", bf16=True), "past the sensitivity"),
        (the_exact_label_mix, Case("cli", "table", "plain"), "another release"),
        (rows_from_a_fresh_seed, Case("cli", "table", "plain"), "another release.*synthetic.csv"),
        (one_stream_of_draws, Case("trainer", "masked", "plain"), "past the sensitivity"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_leak_that_is_put_back_is_found(fault, case, sign, workshop, tmp_path, monkeypatch):
    fault(monkeypatch)
    with pytest.raises(AssertionError, match=sign):
        require(case, workshop.model(MODEL_FOR[case.data]), tmp_path)
