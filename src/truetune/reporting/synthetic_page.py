"""`synthetic.html`: how useful synthetic rows are, and what they copy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from truetune.reporting.drawing import escaped
from truetune.reporting.page import caution, section, terms, write_page
from truetune.reporting.scores import table

if TYPE_CHECKING:
    from truetune.synthesis.copying import Copy

_MOST_COPIES, _MOST_ROW_NUMBERS, _MOST_CHARACTERS = 30, 3, 200
_STYLES = ("training", "held-out", "baseline")
_TRAINED_ON = ("Synthetic rows", "As many real rows", "Nothing: the commonest value")
_ON_USE = (
    "A logistic regression on words and pairs of words predicts each column from the text, and is "
    "scored on the held-out records. A pretrained model would score higher on both."
)
_NO_CLASSES = "No column holds classes, so there is no classifier to train."
_ON_NEARNESS = (
    "Nearness is the cosine between a row's words and those of the most similar record. Its plot "
    "takes equally many training and held-out records, so if the model copies nothing, the two "
    "look alike. Held-out records of another kind than the training records also look like copying."
)
_ON_COPIES = (
    "Every row was compared with every training record, for long numbers, codes and e-mail "
    "addresses, and for passages of six words whose wording the held-out records lack. A shorter "
    "secret, such as a name, is not found. Epsilon does not protect what many records share."
)
_DO_NOT_FILTER = (
    "Do not delete rows because of this page. That choice would depend on the records, and the "
    "guarantee would not cover the file."
)


@dataclass(frozen=True)
class Bars:
    title: str
    series: Sequence[str]
    rows: Sequence[tuple[str, Sequence[float]]]  # with a share for each series


@dataclass(frozen=True)
class Share:
    """A share of the synthetic rows, beside what it would be if the model copied nothing."""

    found: float
    by_chance: float
    is_high: bool  # Chance explains it poorly.


@dataclass(frozen=True)
class Findings:
    sizes: Mapping[str, int]
    accuracies: Mapping[str, tuple[float, float, float]]  # by column, in the order of _TRAINED_ON
    distributions: Sequence[Bars]
    nearness: Bars
    nearer: Share  # to a training record than to a held-out one
    verbatim: Share  # with the words of a training record's text
    copies: Sequence["Copy"]

    @property
    def flagged_rows(self) -> int:
        return len({row for copy in self.copies for row in copy.rows})

    @property
    def shares(self) -> dict[str, Share]:
        return {
            "are nearest to a training record": self.nearer,
            "repeat a training record's text": self.verbatim,
        }

    def in_words(self) -> Iterator[str]:
        """They quote no record."""
        for name, (synthetic, real, _) in list(self.accuracies.items())[:1]:
            yield (
                f'A simple classifier of "{name}" scores {synthetic:.1%} on held-out records after '
                f"the synthetic rows, and {real:.1%} after real ones."
            )
        yield from self.warnings() or ["No sign of copying was found."]

    def warnings(self) -> list[str]:
        found = []
        if self.copies:
            found.append(
                "Possible copies: rows that share an identifier or an unusual passage with "
                f"training records: {self.flagged_rows:,}."
            )
        return found + [
            f"Possible copies: {share.found:.1%} of the rows {what}, where chance gives about "
            f"{share.by_chance:.1%}."
            for what, share in self.shares.items()
            if share.is_high
        ]


def write_synthetic_report(
    path: Path, title: str, findings: Findings, guarantee: str | None
) -> None:
    headlines = [(name, f"{size:,}") for name, size in findings.sizes.items()]
    headlines.append(("Rows with a copied identifier or passage", f"{findings.flagged_rows:,}"))
    notes = [
        "<strong>Not for release.</strong> This page compares the rows with the records, with no "
        "noise added.",
        escaped(guarantee or "The rows were made without differential privacy."),
        *(f"<strong>{escaped(line)}</strong>" for line in findings.warnings()),
    ]
    use = f"<p>{_NO_CLASSES}</p>"
    if findings.accuracies:
        bars = Bars("Accuracy, after training on", _TRAINED_ON, list(findings.accuracies.items()))
        use = f"<p>{_ON_USE}</p>{_figures([_figure(bars, 1)])}"
    remarks = [_ON_NEARNESS, _ON_COPIES, *([_DO_NOT_FILTER] if guarantee else [])]
    copying = "".join(f"<p>{each}</p>" for each in remarks)
    shares = [(what, (each.found, each.by_chance)) for what, each in findings.shares.items()]
    beside_chance = _figure(Bars("Rows that", ("Found", "By chance"), shares), 1)
    copying += _figures([_copies(findings.copies), beside_chance, _figure(findings.nearness)])
    parts = [
        caution(notes),
        f'<dl class="headline">{terms(headlines)}</dl>',
        section("Use", use),
        section("Lengths and shares", _figures(list(map(_figure, findings.distributions)))),
        section("Copying", copying),
    ]
    write_page(path, f"Synthetic rows of {title}", parts)


def _figures(figures: Sequence[str]) -> str:
    return f'<div class="scores">{"".join(figures)}</div>'


def _figure(bars: Bars, most: float | None = None) -> str:
    most = most or max(share for _, shares in bars.rows for share in shares)
    legend = "".join(
        f'<li><span class="swatch {style}"></span>{escaped(name)}</li>'
        for name, style in zip(bars.series, _STYLES, strict=False)
    )
    rows = "".join(
        f'<div><dt dir="auto">{escaped(name[:_MOST_CHARACTERS])}</dt>'
        f"<dd>{''.join(_bars(bars.series, shares, most))}</dd></div>"
        for name, shares in bars.rows
    )
    return (
        f'<figure><figcaption><h3 dir="auto">{escaped(bars.title)}</h3></figcaption>'
        f'<ul class="legend">{legend}</ul><dl class="bars">{rows}</dl></figure>'
    )


def _bars(series: Sequence[str], shares: Sequence[float], most: float) -> Iterator[str]:
    for name, share, style in zip(series, shares, _STYLES, strict=False):
        yield (
            f'<svg class="{style}" role="img" aria-label="{escaped(name)}">'
            f'<rect width="{100 * share / most:.2f}%" height="100%"/></svg><span>{share:.1%}</span>'
        )


def _copies(copies: Sequence["Copy"]) -> str:
    if not copies:
        return "<figure><h3>Possible copies</h3><p>None was found.</p></figure>"

    def cells(copy: "Copy") -> list[str]:
        numbers = ", ".join(map(str, copy.rows[:_MOST_ROW_NUMBERS]))
        return [f"{copy.records:,}", f"{len(copy.rows):,} <small>such as {numbers}</small>"]

    shown = copies[:_MOST_COPIES]
    more = f": {len(shown)} of {len(copies):,}" if len(shown) < len(copies) else ""
    rows = ((copy.text[:_MOST_CHARACTERS], cells(copy)) for copy in shown)
    return table(f"Possible copies{more}", "Text", ("Records", "Synthetic rows"), rows)
