"""Compares synthetic rows with real ones, for the data's holder. None of this is released."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
from scipy.stats import binom
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from truetune.data.dataset import Split, TokenizedDataset
from truetune.data.reading.records import column_key
from truetune.data.reading.table import Table
from truetune.reporting.synthetic_page import Bars, Findings, Share, write_synthetic_report
from truetune.settings.train import TrainSettings
from truetune.synthesis.copying import copies, nearness, terms_of, words_of
from truetune.synthesis.sampling import Row
from truetune.training.setup.dataset import Records

T = TypeVar("T")
REPORT_FILE = "synthetic.html"
_MOST_ROWS, _MOST_FOR_NEARNESS = 20_000, 5_000
_MOST_CLASSES, _MOST_SHOWN, _BINS = 100, 12, 8
_DEVIATIONS, _UNLIKELY = 4, 1e-3
_SYNTHETIC_AND_REAL = ("Synthetic", "Real")


def report_on(
    rows: list[Row], settings: TrainSettings, guarantee: str | None, log: Callable[[str], None]
) -> None:
    privacy, user_column = settings.privacy, settings.units.user_column
    records = Records.read(settings.data, user_column, privacy.enabled, kind="table")
    assert records.table
    assert records.held_out
    table = records.table
    train = list(_rows_of(records.train, Split(most=_MOST_ROWS), table))
    held_out = list(_rows_of(records.held_out, Split(held_out=True, most=_MOST_ROWS), table))
    every_record = partial(_rows_of, records.train, Split(), table)
    findings = Comparison(table, rows, train, held_out).findings(every_record)
    for line in findings.in_words():
        log(line)
    path = settings.output.run_folder / REPORT_FILE
    try:
        write_synthetic_report(path, str(settings.output.output_dir), findings, guarantee)
    except OSError as error:
        log(f"The rows were saved, but their report was not: {error.strerror}.")
    else:
        log(f"See {path}. Epsilon covers neither that report nor the figures above.")


def _rows_of(dataset: TokenizedDataset, part: Split, table: Table) -> Iterator[Row]:
    for record in dataset.chosen(part):
        label = {column_key(table.label): record.target} if table.label else {}
        yield {**(record.cells or {}), column_key(table.text): record.prompt.strip(), **label}


@dataclass(frozen=True)
class Comparison:
    table: Table
    synthetic: Sequence[Row]
    train: Sequence[Row]  # a sample of them, like `held_out`
    held_out: Sequence[Row]

    def findings(self, every_record: Callable[[], Iterable[Row]]) -> Findings:
        """Copies are looked for in all the rows and all the training records."""
        short = [name for name in self.table.names if name != self.table.text]
        short.sort(key=lambda name: name != self.table.label)
        classes = [name for name in short if self._holds_classes(name)]
        distances, nearer = self._nearness()
        whole = (map(_whole, rows) for rows in (every_record(), self.held_out))
        return Findings(
            {"Synthetic rows": len(self.synthetic), "Held-out records": len(self.held_out)},
            {name: self._accuracies(column_key(name)) for name in classes},
            [self._lengths(), *map(self._shares, classes)],
            distances,
            nearer,
            self._verbatim(every_record()),
            copies(list(map(_whole, self.synthetic)), *whole),
        )

    def _holds_classes(self, name: str) -> bool:
        values = len({row[column_key(name)] for row in self.train})
        return name == self.table.label or 2 <= values <= min(_MOST_CLASSES, len(self.train) / 5)

    def _texts(self, rows: Sequence[Row]) -> list[str]:
        return [row[column_key(self.table.text)] for row in rows]

    def _accuracies(self, key: str) -> tuple[float, float, float]:
        """After synthetic rows, after as many real ones, and of always guessing the commonest."""
        synthetic = self.synthetic[:_MOST_ROWS]
        real, truth = _sample(self.train, len(synthetic)), [row[key] for row in self.held_out]
        scores = []
        for rows in (synthetic, real):
            # A model may invent any number of values, and each would be a class.
            common = dict(Counter(row[key] for row in rows).most_common(_MOST_CLASSES))
            rows = [row for row in rows if row[key] in common]
            if len(common) == 1:
                scores.append(truth.count(*common) / len(truth))
                continue
            steps = TfidfVectorizer(analyzer=terms_of), LogisticRegression(C=10, max_iter=1000)
            model = make_pipeline(*steps).fit(self._texts(rows), [row[key] for row in rows])
            scores.append(model.score(self._texts(self.held_out), truth))
        ((commonest, _),) = Counter(row[key] for row in self.train).most_common(1)
        return scores[0], scores[1], truth.count(commonest) / len(truth)

    def _lengths(self) -> Bars:
        both = (self._texts(rows) for rows in (self.synthetic, self.train))
        synthetic, real = ([len(words_of(text)) for text in texts] for texts in both)
        width = max(math.ceil(np.quantile(real, 0.98) / _BINS), 1)
        names = [f"{k * width:,} to {(k + 1) * width - 1:,}" for k in range(_BINS)]
        names = list(map(str, range(_BINS))) if width == 1 else names
        bins = (np.minimum(np.array(each) // width, _BINS) for each in (synthetic, real))
        rows = _histogram([*names, f"{_BINS * width:,} or more"], *bins)
        return Bars(f"Words in {self.table.text}", _SYNTHETIC_AND_REAL, rows)

    def _shares(self, name: str) -> Bars:
        synthetic, real = ([r[column_key(name)] for r in s] for s in (self.synthetic, self.train))
        counts = Counter(real)
        place = {value: k for k, (value, _) in enumerate(counts.most_common(_MOST_SHOWN))}
        names = [*(value or "(empty)" for value in place), "(other values)", "(invented values)"]
        bins = (
            [place.get(value, len(place) + (value not in counts)) for value in values]
            for values in (synthetic, real)
        )
        rows = [row for row in _histogram(names, *bins) if any(row[1])]
        return Bars(f"Shares of {name}", _SYNTHETIC_AND_REAL, rows)

    def _nearness(self) -> tuple[Bars, Share]:
        """A larger set has a nearer record by chance, so the plot compares sets of one size."""
        rows = self._texts(self.synthetic[:_MOST_FOR_NEARNESS])
        train, held_out = self._texts(self.train), self._texts(self.held_out)
        size = min(len(train), len(held_out))
        sets = train, held_out, _sample(train, size), _sample(held_out, size)
        to_train, to_held_out, *to_samples = nearness(rows, *sets)
        chance = len(train) / (len(train) + len(held_out))
        share = float(np.where(to_train == to_held_out, chance, to_train > to_held_out).mean())
        deviation = math.sqrt(chance * (1 - chance) * (1 / len(rows) + 1 / size))
        names = [*(f"{k / 10:.1f} to {(k + 1) / 10:.1f}" for k in range(10)), "the same words"]
        bins = ((10 * each).astype(int) for each in to_samples)
        series = "To a training record", "To a held-out record"
        bars = Bars("Nearness of each row's text", series, _histogram(names, *bins))
        return bars, Share(share, chance, share > chance + _DEVIATIONS * deviation)

    def _verbatim(self, every_record: Iterable[Row]) -> Share:
        """Short texts recur by chance, in the held-out records as often as in any others."""

        def keys(rows: Iterable[Row]) -> Iterator[str]:
            return (" ".join(words_of(row[column_key(self.table.text)])) for row in rows)

        rows, in_train, records = Counter(keys(self.synthetic)), set(), 0
        for key in keys(every_record):
            records += 1
            if key in rows:
                in_train.add(key)
        in_held_out, ratio = rows.keys() & keys(self.held_out), records / len(self.held_out)
        found, chance = (sum(rows[k] for k in s) / rows.total() for s in (in_train, in_held_out))
        odds = binom.cdf(len(in_held_out), len(in_train) + len(in_held_out), 1 / (1 + ratio))
        return Share(found, min(chance * ratio, 1), bool(odds < _UNLIKELY))


def _histogram(names: Sequence[str], *series: Iterable[int]) -> list[tuple[str, Sequence[float]]]:
    counts = [np.bincount(list(bins), minlength=len(names)) for bins in series]
    return [(name, [each[k] / each.sum() for each in counts]) for k, name in enumerate(names)]


def _sample(rows: Sequence[T], count: int) -> Sequence[T]:
    return random.Random(0).sample(rows, min(count, len(rows)))


def _whole(row: Row) -> str:
    return "\n".join(row[key] for key in sorted(row))
