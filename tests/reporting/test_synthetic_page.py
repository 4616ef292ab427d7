"""The report on synthetic rows finds what was copied, and shows the figures that it measured."""

import random

import pytest

from truetune.data.reading.table import Table
from truetune.reporting.synthetic_page import write_synthetic_report
from truetune.synthesis.copying import copies, nearness
from truetune.synthesis.report import Comparison

MARKUP = "<img src=x onerror=alert(1)>"
TABLE = Table(("text", MARKUP), "text", MARKUP)
KEY = MARKUP.replace(" ", "_")
WORDS = {"a": "red blue green dark the", MARKUP: "one two three four the"}


def rows(seed, count=300, share=0.25):
    draw = random.Random(seed)
    labels = [MARKUP if number < share * count else "a" for number in range(count)]
    texts = (" ".join(draw.choices(WORDS[each].split(), k=draw.randint(8, 14))) for each in labels)
    return [{"text": text, KEY: label} for text, label in zip(texts, labels, strict=True)]


def findings_on(synthetic, train):
    return Comparison(TABLE, synthetic, train, rows(2)).findings(lambda: train)


def test_fresh_rows_are_as_useful_as_real_ones_and_raise_no_alarm():
    findings = findings_on(rows(0), rows(1))
    assert findings.accuracies == {MARKUP: (1, 1, 0.75)}
    assert findings.nearer.found == pytest.approx(0.5, abs=0.1)
    assert not findings.warnings()


def test_rows_with_swapped_labels_are_useless():
    swapped = [row | {KEY: "a" if row[KEY] == MARKUP else MARKUP} for row in rows(0)]
    assert findings_on(swapped, rows(1)).accuracies[MARKUP][:2] == (0, 1)


def test_copied_records_are_nearer_to_the_training_records():
    findings = findings_on(rows(1), rows(1))
    assert findings.nearer.is_high
    assert findings.nearness.rows[-1] == ("the same words", [1, 0])


def test_copies_are_found_although_few_records_are_held_out():
    train = rows(1, 4500)
    for synthetic, is_copied in ((train[::3], True), (rows(0, 1500), False)):
        findings = Comparison(TABLE, synthetic, train, rows(2, 500)).findings(lambda: train)
        assert (findings.nearer.is_high, findings.verbatim.is_high) == (is_copied, is_copied)
        assert findings.verbatim.found == pytest.approx(float(is_copied), abs=0.01)


def test_nearness_is_a_cosine():
    (found,) = nearness(["A b!", "c", "?"], ["a b", "d"])
    assert found.tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("secret", "is_held_out_too"),
    [
        ("my password is purple monkey dishwasher", False),
        ("4071 5523 0918", True),
        ("j.doe@example.org", True),
        ("zx-4471-qp", True),
    ],
)
def test_a_secret_is_found_among_ordinary_words(secret, is_held_out_too):
    usual = [row["text"] for row in rows(1)]
    synthetic, train = [*usual[:9], f"red {secret}"], [*usual, f"{secret} one", f"two {secret}"]
    (copy,) = copies(synthetic, train, usual + [secret] * is_held_out_too)
    assert (copy.text, copy.rows, copy.records) == (secret, (10,), 2)
    assert not copies(synthetic, usual, usual)


@pytest.mark.parametrize("text", ["2024-01-05", "5/11/2024", "0.123456", "45-year-old", "£20-25"])
def test_dates_and_measurements_are_not_identifiers(text):
    assert not copies([text], [text], [])


@pytest.mark.parametrize("width", [360, 1200])
def test_the_page_draws_the_shares_and_shows_markup_as_text(browser, tmp_path, width):
    leak = [{"text": f"{MARKUP} 123456789", KEY: "a"}]
    findings = findings_on(rows(0, 299, 0.5) + leak, rows(1, 299) + leak)
    write_synthetic_report(path := tmp_path / "page.html", MARKUP, findings, "A guarantee.")
    browser.open(path, width)
    assert not browser.each("img, script", "1")
    assert browser.value("document.documentElement.scrollWidth") <= width
    assert "Possible copies" in browser.each(".caution", "e.innerText")[0]
    assert "123456789" in browser.each("table", "e.innerText")[0]
    lengths = "[...e.querySelectorAll('rect')].map(bar => bar.getBoundingClientRect().width)"
    shares = browser.each("figure", lengths)[2]
    assert [each / max(shares) * 0.75 for each in shares] == pytest.approx(
        [0.5, 0.75, 0.5, 0.25], abs=0.01
    )
