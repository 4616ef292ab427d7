"""Draws a chart as inline SVG, with the same facts in words and figures beside it.

Places are percentages of the plot, so the curves stretch with the window and the text does not.
"""

import html
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from truetune.console import printable
from truetune.reporting.curves import Chart, Curve, Point, is_drawable

_COLUMNS = 400  # a longer curve is averaged, which bounds the size of the page
_MAX_DOTS = 40

_INTERVALS = 4  # between ticks; few enough for a narrow window
_WIDE_RATIO = 100  # beyond it, a linear axis would flatten all but the largest values
_FLAT = 1e-4  # a smaller relative spread is drawn as constant
_TINY = 1e-300


@dataclass(frozen=True)
class Axis:
    """An axis covers its values, and has its ticks at round numbers."""

    low: float
    high: float
    ticks: Mapping[float, str]
    is_logarithmic: bool = False

    def share(self, value: float) -> float:
        """How far along the axis the value lies, from 0 to 1."""
        scaled = math.log10 if self.is_logarithmic else float
        return (scaled(value) - scaled(self.low)) / (scaled(self.high) - scaled(self.low))


_SHARES = Axis(0, 1, {quarter / 4: f"{quarter / 4:.0%}" for quarter in range(5)})


def step_axis(last: float) -> Axis:
    last = max(last, 1)
    gap = max(1, round(_round_gap(last / (_INTERVALS + 1))))
    return Axis(0, last, {step: _count(step, gap) for step in range(0, int(last) + 1, gap)})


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


class _Column(NamedTuple):
    step: float
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class _Plot:
    steps: Axis
    values: Axis

    def x(self, step: float) -> str:
        return f"{100 * self.steps.share(step):.2f}"

    def y(self, value: float) -> str:
        return f"{100 - 100 * self.values.share(value):.2f}"

    def path(self, points: Sequence[tuple[float, float]]) -> str:
        return "M" + " ".join(f"{self.x(step)},{self.y(value)}" for step, value in points)


def escaped(text: str) -> str:
    """Makes text safe as content or in a quoted attribute. All text reaches the page this way."""
    return html.escape(printable(text.replace("\r\n", "\n")))


def figure(chart: Chart, last_step: float) -> str:
    notes = "".join(f'<p class="note">{escaped(note)}</p>' for note in _notes(chart))
    caption = f"<figcaption><h3>{escaped(chart.title)}</h3></figcaption>"
    return f"<figure>{caption}{_picture(chart, last_step)}{_table(chart)}{notes}</figure>"


def _picture(chart: Chart, last_step: float) -> str:
    values = [point.value for curve in chart.curves for point in curve.points]
    if not values:
        return ""
    vertical = _SHARES if chart.is_share else value_axis(values, chart.from_zero)
    plot = _Plot(step_axis(last_step), vertical)
    quantity = chart.quantity + (" (log scale)" if vertical.is_logarithmic else "")
    curves = "".join(_curve(curve, plot) for curve in chart.curves)
    return (
        f'<div class="plot"><p class="quantity">{escaped(quantity)}</p>'
        f'<svg role="img" aria-label="{escaped(_in_words(chart))}">{"".join(_axes(plot))}{curves}'
        "</svg></div>"
    )


def _axes(plot: _Plot) -> Iterator[str]:
    for value, label in plot.values.ticks.items():
        y = f"{plot.y(value)}%"
        yield f'<line class="grid" x1="0" x2="100%" y1="{y}" y2="{y}"/>'
        yield f'<text class="y" x="-8" y="{y}">{label}</text>'
    for step, label in plot.steps.ticks.items():
        x = f"{plot.x(step)}%"
        yield f'<line class="grid" x1="{x}" x2="{x}" y1="0" y2="100%"/>'
        yield f'<text class="x" x="{x}" y="100%" dy="18">{label}</text>'
    yield '<text class="label" x="50%" y="100%" dy="36">step</text>'


def _curve(curve: Curve, plot: _Plot) -> str:
    stretches = _stretches(curve)
    lines = [stretch for stretch in stretches if len(stretch) > 1]
    shapes = [_band(stretch, plot) for stretch in stretches] if _is_averaged(curve) else []
    for line in lines:
        shapes.append(f'<path class="line" d="{plot.path([(c.step, c.mean) for c in line])}"/>')
    has_dots = len(curve.points) <= _MAX_DOTS
    dots = "".join(
        f'<circle cx="{plot.x(column.step)}%" cy="{plot.y(column.mean)}%" r="3">'
        f"<title>{curve.shown(column.mean)} at step {column.step:,.0f}</title></circle>"
        for stretch in stretches
        if has_dots or len(stretch) == 1  # a line of one point would not show
        for column in stretch
    )
    return (
        f'<g class="{_style(curve)}" data-key="{escaped(curve.key)}">'
        f'<svg viewBox="0 0 100 100" preserveAspectRatio="none">{"".join(shapes)}</svg>{dots}</g>'
    )


def _band(stretch: Sequence[_Column], plot: _Plot) -> str:
    """Spans the lowest value to the highest, so that averaging hides no spike."""
    outline = [(c.step, c.high) for c in stretch] + [(c.step, c.low) for c in reversed(stretch)]
    return f'<path class="band" d="{plot.path(outline)}Z"/>'


def _is_averaged(curve: Curve) -> bool:
    return len(curve.readings) > _COLUMNS


def _stretches(curve: Curve) -> list[list[_Column]]:
    """Returns the parts of the curve between its gaps."""
    count = len(curve.readings)
    parts = min(count, _COLUMNS)
    columns = [
        _column(curve.readings[part * count // parts : (part + 1) * count // parts])
        for part in range(parts)
    ]
    runs = groupby(columns, lambda column: column is None)
    return [[column for column in run if column] for is_gap, run in runs if not is_gap]


def _column(readings: Sequence[tuple[float, float | None]]) -> _Column | None:
    points = [(step, v) for step, v in readings if v is not None and is_drawable(v)]
    if not points:
        return None
    steps, values = zip(*points, strict=True)
    return _Column(fmean(steps), fmean(values), min(values), max(values))


def _style(curve: Curve) -> str:
    return "held-out" if curve.is_held_out else "training"


def _landmarks(curve: Curve) -> list[Point | None]:
    """Returns the first, lowest, highest and last points."""
    lowest, highest = (
        pick(curve.points, key=lambda point: point.value, default=None) for pick in (min, max)
    )
    return [curve.measured[0], lowest, highest, curve.measured[-1]]


def _table(chart: Chart) -> str:
    """The table is also the chart's legend."""
    heads = "".join(f'<th scope="col">{h}</th>' for h in ("First", "Lowest", "Highest", "Last"))
    rows = "".join(
        f'<tr><th scope="row"><span class="key {_style(curve)}"></span>{curve.name}</th>'
        f"{''.join(_cell(curve, point) for point in _landmarks(curve))}</tr>"
        for curve in chart.curves
    )
    return f"<table><thead><tr><td></td>{heads}</tr></thead><tbody>{rows}</tbody></table>"


def _cell(curve: Curve, point: Point | None) -> str:
    if point is None:
        return "<td>none</td>"
    return f"<td>{curve.shown(point.value)} <small>step {point.step:,.0f}</small></td>"


def _in_words(chart: Chart) -> str:
    def at(curve: Curve, point: Point) -> str:
        return f"{curve.shown(point.value)} at step {point.step:,.0f}"

    courses = [
        f"{curve.name}: {at(curve, curve.measured[0])}"
        + (f", to {at(curve, curve.measured[-1])}." if len(curve.measured) > 1 else ".")
        for curve in chart.curves
    ]
    return " ".join([f"{chart.title} by step.", *courses])


def _notes(chart: Chart) -> Iterator[str]:
    if any(_is_averaged(curve) and curve.points for curve in chart.curves):
        yield "The line averages neighbouring values, and the band spans them."
    for curve in chart.curves:
        if count := len(curve.measured) - len(curve.points):
            yield f"{curve.name}: {count:,} of {len(curve.measured):,} values are not finite."
