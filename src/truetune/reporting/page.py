"""`report.html`: one file that runs no script and fetches nothing."""

import base64
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from truetune.reporting.curves import Chart, Log, charts_of
from truetune.reporting.drawing import escaped, figure
from truetune.reporting.scores import ByClass, classes_table, stages_table, without_untrained
from truetune.storage import write_atomically

# Not epsilon: only the guarantee knows whether it holds.
_HEADLINES = {
    "loss": "Last training loss",
    "eval_loss": "Last held-out loss",
    "eval_accuracy": "Last held-out accuracy",
    "eval_f1": "Last held-out F1",
}
_HEAD_ALONE = "This run fitted a private head and took no steps, so it has no curves."
_NOT_SCORED = " To score it, run <code>truetune evaluate</code> on held-out records."


@dataclass(frozen=True)
class Sample:
    prompt: str
    target: str
    answer: str


def write_report(
    path: Path,
    *,
    title: str,
    log: Log,
    settings: Sequence[tuple[str, str]],
    samples: Sequence[Sample],
    guarantee: str | None,
    classes: tuple[float, ByClass] | None = None,
) -> None:
    """Every string is shown as text, whatever it holds. An ordinary run has no `guarantee`.

    `classes` holds a step, and the held-out scores of each class after it.
    """
    charts, last_step = charts_of(without_untrained(log)), _last(log, "step")
    is_head_alone = last_step == 0 and guarantee is not None
    tables = stages_table(log)
    tables += (
        classes_table(classes[1], classes[0], bool(tables) or is_head_alone) if classes else ""
    )
    curves = section("Curves", _figures(charts, last_step or 0))
    if is_head_alone:
        curves = f"<p>{_HEAD_ALONE}{'' if tables else _NOT_SCORED}</p>"
    listed = f'<dl class="settings card">{terms(settings)}</dl>'
    parts = [
        _caution(guarantee, bool(samples)),
        f'<dl class="headline">{terms(_headlines(log, charts))}</dl>',
        curves,
        section("Held-out scores", f'<div class="scores">{tables}</div>') if tables else "",
        section("Sample outputs", _samples(samples)) if samples else "",
        section("Settings", listed) if settings else "",
    ]
    write_page(path, title, parts)


def write_page(path: Path, title: str, parts: Sequence[str]) -> None:
    body = "\n".join(filter(None, [f'<h1 dir="auto">{escaped(title)}</h1>', *parts]))
    page = f'<html lang="en">\n{_head(title)}\n<body><main>\n{body}\n</main></body></html>'
    write_atomically(path, f"<!DOCTYPE html>\n{page}")


def _head(title: str) -> str:
    """The policy allows the one style sheet, by its hash, and nothing else."""
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    return (
        '<head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escaped(title)}</title>\n<style>{style}</style></head>"
    )


def _caution(guarantee: str | None, has_samples: bool) -> str:
    quotes = " The samples quote records word for word." if has_samples else ""
    if guarantee is None:
        paragraphs = [f"This run was trained without differential privacy.{quotes}"]
    else:
        paragraphs = [
            "<strong>Not for release.</strong> The figures on this page are not covered by "
            f"epsilon: they were measured on the data with no noise added.{quotes}",
            escaped(guarantee),
        ]
    return caution(paragraphs)


def caution(paragraphs: Sequence[str]) -> str:
    return f'<div class="caution" role="note">{"".join(f"<p>{p}</p>" for p in paragraphs)}</div>'


def _last(log: Log, key: str) -> float | None:
    return max((value for entry in log if (value := entry.get(key)) is not None), default=None)


def _headlines(log: Log, charts: Sequence[Chart]) -> Iterator[tuple[str, str]]:
    yield "Steps", f"{_last(log, 'step') or 0:,.0f}"
    if epochs := _last(log, "epoch"):
        yield "Epochs", f"{epochs:,.4g}"
    for curve in (curve for chart in charts for curve in chart.curves):
        if curve.key in _HEADLINES:
            name = _HEADLINES[curve.key]
            name = name if _last(log, "step") else name.replace("Last held", "Held")
            yield name, curve.shown(curve.measured[-1].value)


def section(heading: str, content: str) -> str:
    return f"<section><h2>{heading}</h2>\n{content}</section>"


def _figures(charts: Sequence[Chart], last_step: float) -> str:
    if not charts:
        return "<p>Nothing was measured.</p>"
    figures = "\n".join(figure(chart, last_step) for chart in charts)
    return f'<div class="charts">{figures}</div>'


def _samples(samples: Sequence[Sample]) -> str:
    cards = (
        terms([("Prompt", each.prompt), ("Target", each.target), ("Model's answer", each.answer)])
        for each in samples
    )
    items = "\n".join(f'<li class="card"><dl>{card}</dl></li>' for card in cards)
    return f'<ol class="samples">{items}</ol>'


def terms(pairs: Iterable[tuple[str, str]]) -> str:
    return "".join(f"<div><dt>{escaped(name)}</dt>{_value(text)}</div>" for name, text in pairs)


def _value(text: str) -> str:
    return (
        f'<dd dir="auto">{escaped(text)}</dd>' if text.strip() else '<dd class="empty">empty</dd>'
    )
