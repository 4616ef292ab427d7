"""Picks the curves out of a log, and groups them into charts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from functools import cached_property
from typing import NamedTuple

Log = Sequence[Mapping[str, float | None]]

_LARGEST = 1e300  # beyond it, the arithmetic of an axis would overflow
_NAMES = {"bleu": "BLEU", "auc": "AUC", "f1": "F1", "f1_macro": "macro F1"}
_NAMES |= {"mse": "MSE", "mae": "MAE", "r2": "R²"} | {f"rouge{n}": f"ROUGE-{n}" for n in "12L"}


class Point(NamedTuple):
    step: float
    value: float


@dataclass(frozen=True)
class Curve:
    key: str
    name: str
    readings: Sequence[tuple[float, float | None]]  # by step; None is a gap

    @property
    def is_held_out(self) -> bool:
        return self.key.startswith("eval_")

    @cached_property
    def points(self) -> list[Point]:
        return [Point(s, v) for s, v in self.readings if v is not None and is_drawable(v)]

    @cached_property
    def measured(self) -> list[Point]:
        """Unlike `points`, these include the values that are not finite."""
        return [Point(step, value) for step, value in self.readings if value is not None]

    def shown(self, value: float) -> str:
        if not is_drawable(value):
            return f"{value:.4g}".replace("inf", "∞").replace("nan", "NaN")
        if self.key == "clipped_share":
            return f"{round(100 * value, 1):g}%"
        if self.key == "epsilon":  # never stated as less than it is
            value = float(Context(prec=4, rounding=ROUND_CEILING).create_decimal(str(value)))
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.4g}"


@dataclass(frozen=True)
class Chart:
    title: str
    quantity: str  # the label of the vertical axis
    curves: Sequence[Curve]
    from_zero: bool = False
    is_share: bool = False


def is_drawable(value: float) -> bool:
    return abs(value) < _LARGEST  # false for NaN too


def score_name(key: str) -> str:
    return _NAMES.get(name := key.removeprefix("eval_"), name.replace("_", " "))


def charts_of(log: Log) -> list[Chart]:
    """Returns a chart for each quantity that was measured at least once."""
    lines = [(step, entry) for entry in log if (step := entry.get("step")) is not None]
    lines.sort(key=lambda line: line[0])

    def curves(names: Mapping[str, str]) -> list[Curve]:
        found = (_curve(key, name, lines) for key, name in names.items())
        return [curve for curve in found if curve.measured]

    def alone(key: str, name: str) -> list[Curve]:
        return curves({key: name})

    keys = dict.fromkeys(key for entry in log for key in entry)
    scores = {
        key: score_name(key) for key in keys if key.startswith("eval_") and key != "eval_loss"
    }
    clipped = alone("clipped_share", "Clipped")
    charts = [
        Chart("Loss", "loss", curves({"loss": "Training", "eval_loss": "Held out"})),
        *(Chart(f"Held-out {name}", name, alone(key, "Held out")) for key, name in scores.items()),
        Chart("Learning rate", "learning rate", alone("learning_rate", "Rate"), from_zero=True),
        Chart("Epsilon spent", "epsilon", alone("epsilon", "Epsilon"), from_zero=True),
        Chart("Examples clipped", "share of examples", clipped, is_share=True),
        Chart("Gradient norm", "norm", alone("grad_norm", "Norm")),
    ]
    return [chart for chart in charts if chart.curves]


def _curve(key: str, name: str, lines: Sequence[tuple[float, Mapping[str, float | None]]]) -> Curve:
    readings = [(step, entry.get(key)) for step, entry in lines]
    if key.startswith("eval_"):  # a line between two evaluations is no gap
        readings = [reading for reading in readings if reading[1] is not None]
    return Curve(key, name, readings)
