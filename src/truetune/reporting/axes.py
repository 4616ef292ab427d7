"""Axes that cover their values, with ticks at round numbers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_INTERVALS = 4  # between ticks; few enough for a narrow window
_WIDE_RATIO = 100  # beyond it, a linear axis would flatten all but the largest values
_FLAT = 1e-4  # a smaller relative spread is drawn as constant
_TINY = 1e-300


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Mapping[float, str]
    is_logarithmic: bool = False

    def share(self, value: float) -> float:
        """How far along the axis the value lies, from 0 to 1."""
        scaled = math.log10 if self.is_logarithmic else float
        return (scaled(value) - scaled(self.low)) / (scaled(self.high) - scaled(self.low))


def step_axis(last: float) -> Axis:
    last = max(last, 1)
    gap = max(1, round(_round_gap(last / (_INTERVALS + 1))))
    return Axis(0, last, {step: _count(step, gap) for step in range(0, int(last) + 1, gap)})


def share_axis() -> Axis:
    return Axis(0, 1, {quarter / 4: f"{quarter / 4:.0%}" for quarter in range(5)})


def value_axis(values: Sequence[float], from_zero: bool) -> Axis:
    low, high = min(values), max(values)
    if from_zero:
        low = min(low, 0)
    if low > _TINY and high > _WIDE_RATIO * low:
        return _logarithmic(low, high)
    size = max(abs(low), abs(high))
    if size < _TINY:
        low, high = 0, 1
    elif high - low <= _FLAT * size:
        low, high = low - size / 10, high + size / 10
    gap = _round_gap((high - low) / (_INTERVALS + 1))
    # The margins keep a rounding error from adding a whole interval.
    first, last = math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9)
    ticks = {count * gap: _label(count * gap, size) for count in range(first, last + 1)}
    return Axis(first * gap, last * gap, ticks)


def _logarithmic(low: float, high: float) -> Axis:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    powers = range(first, last + 1, math.ceil((last - first) / (_INTERVALS + 1)))
    ticks = {10.0**power: _label(10.0**power, 10.0**power) for power in powers}
    return Axis(10.0**first, 10.0**last, ticks, is_logarithmic=True)


def _round_gap(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= least)


def _label(value: float, size: float) -> str:
    """`size` chooses the notation, so that an axis has only one."""
    if not value or 1e-2 <= size < 1e5:
        return f"{value:,.7g}"
    digits, power = f"{value:.6e}".split("e")
    return f"{digits.rstrip('0').rstrip('.')}e{int(power)}"


def _count(step: int, gap: int) -> str:
    for unit, suffix in ((10**6, "M"), (10**3, "k")):
        if step and gap >= unit:
            return f"{step // unit}{suffix}"
    return f"{step:,}"
