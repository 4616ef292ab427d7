"""The report as a browser shows it."""

import math
import re
import subprocess
import sys

import pytest

from truetune.reporting.drawing import value_axis
from truetune.reporting.page import Sample, write_report

GUARANTEE = "The weights are (8.0, 1e-05)-differentially private for one record."
LOG = [
    {"step": 0, "loss": None, "eval_loss": 4.0, "epsilon": 0.0, "eval_bleu": 2.0},
    {"step": 10, "loss": 3.5, "learning_rate": 2e-4, "epsilon": 3.0, "clipped_share": 0.9},
    {"step": 20, "loss": 2.0, "learning_rate": 1e-4, "epsilon": 5.5, "clipped_share": 0.6},
    {"step": 50, "loss": 1.25, "eval_loss": 1.5, "epsilon": 7.00001, "eval_bleu": 31.0},
]
# In pixels: the ticks of the chart that holds the curve `e`, and the corners of its lines.
_GEOMETRY = """(() => {
    const chart = e.parentNode, box = chart.getBoundingClientRect();
    const ticks = (axis, origin) => [...chart.querySelectorAll('text.' + axis)].map(
        tick => [tick.textContent, origin + tick[axis].baseVal[0].value]);
    const corners = path => path.getAttribute('d').slice(1).split(' ').map(pair =>
        new DOMPoint(...pair.split(',').map(Number)).matrixTransform(path.getScreenCTM())
    ).map(point => [point.x, point.y]);
    const bounds = dot => dot.getBoundingClientRect(),
        middle = r => [r.x + r.width / 2, r.y + r.height / 2];
    return [ticks('x', box.x), ticks('y', box.y), [...e.querySelectorAll('.line')].map(corners),
        [...e.querySelectorAll('circle')].map(bounds).map(middle)];
})()"""


@pytest.fixture
def written(tmp_path):
    def write(log=LOG, **given):
        usual = {"title": "A run", "settings": [], "samples": [], "guarantee": None}
        write_report(tmp_path / "report.html", log=log, **usual | given)
        return tmp_path / "report.html"

    return write


def read_off(browser, key):
    """A curve's lines and dots, as [step, value, step, ...], by the labels on its axes."""
    ((steps, values, lines, dots),) = browser.each(f'[data-key="{key}"]', _GEOMETRY)

    def number(label):
        return float(label.replace(",", "").replace("%", "e-2").replace("k", "e3"))

    def along(ticks, pixel):
        (first, start), (last, end) = ticks[0], ticks[-1]
        return number(first) + (number(last) - number(first)) * (pixel - start) / (end - start)

    def data(points):
        return [each for x, y in points for each in (along(steps, x), along(values, y))]

    return [data(line) for line in lines], data(dots)


def near(*numbers):
    return pytest.approx(numbers, rel=5e-3, abs=1e-6)


@pytest.mark.parametrize("width", [320, 1200])
def test_curves_are_drawn_where_the_log_says(browser, written, width):
    browser.open(written(), width)
    for key in ("loss", "eval_loss", "learning_rate", "epsilon", "clipped_share", "eval_bleu"):
        logged = [n for line in LOG if line.get(key) is not None for n in (line["step"], line[key])]
        assert read_off(browser, key) == ([near(*logged)], near(*logged)), key


def test_a_gap_breaks_the_line_and_a_lone_value_shows(browser, written):
    losses = [3, 2, None, 2.5, math.nan, *[1] * 50]
    browser.open(written([{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]))
    lines, dots = read_off(browser, "loss")
    assert [[*line[:2], *line[-2:]] for line in lines] == [near(1, 3, 2, 2), near(6, 1, 55, 1)]
    assert dots == near(4, 2.5)
    assert "1 of 54 values are not finite" in browser.value("document.body.innerText")


@pytest.mark.parametrize("value", [0, 5e-5, 3])
def test_one_step_is_a_dot(browser, written, value):
    browser.open(written([{"step": 1, "loss": value}]))
    assert read_off(browser, "loss") == ([], near(1, value))


def test_a_long_log_makes_a_small_page_that_keeps_a_spike(browser, written):
    log = [{"step": step, "loss": 10 if step == 61_234 else 2} for step in range(1, 100_001)]
    path = written(log)
    browser.open(path)
    assert path.stat().st_size < 50_000
    (line,), _ = read_off(browser, "loss")
    assert line[-2:] == near(100_000, 2)
    assert browser.each(".band", "e.getBBox().y") == [0]  # the top of an axis that ends at 10
    assert "10 step 61,234" in browser.each("td", "e.textContent")


def test_hostile_text_stays_text_and_nothing_is_fetched(browser, written):
    text = (
        '</title></dd></svg>"><script>window.ran=1</script><img src=a.png onerror="window.ran=1">'
        "\n  <link rel=stylesheet href=a.css>&amp;<!--"
    )
    sample, log = Sample(text, text, "\x1b[2J\u202e\ud800"), [{"step": 1, f"eval_{text}": 1}]
    path = written(log, title=text, settings=[(text, text)], samples=[sample], guarantee=text)
    browser.open(path)
    assert browser.each(".samples dd", "e.innerText") == [text, text, r"\x1b[2J\u202e\ud800"]
    named = "h1, title:not(svg *), .settings dt, .settings dd, .caution p + p, .quantity"
    assert browser.each(named, "e.textContent") == [text] * 6
    assert browser.each("script, img, link, [onerror]", "e.outerHTML") == []
    assert browser.value("window.ran") is None
    requests = browser.events("Network.requestWillBeSent")
    assert [each["request"]["url"] for each in requests] == [path.as_uri()]
    assert browser.events("Log.entryAdded") == []  # where the policy reports what it blocked


@pytest.mark.parametrize("steps", [0, 9])
def test_a_private_head_and_each_class_get_a_table(browser, written, steps):
    name = "<img src=a.png>" + "w" * 200
    log = [{"step": 0, "eval_f1": 0.25}, {"step": 0, "eval_f1": 0.5}]
    log += [{"step": steps, "eval_f1": 0.75}] * bool(steps)
    classes = {name: {"precision": None, "recall": 0.0, "f1": 0.5, "support": 1200}}
    browser.open(written(log, guarantee=GUARANTEE, classes=(steps, classes)), width=320)
    assert browser.each(".scores tbody tr", "[...e.cells].map(cell => cell.textContent)") == [
        ["F1", "0.25", "0.5", "0.75"][: len(log) + 1],
        [name, "undefined", "0.000", "0.500", "1,200"],
    ]
    assert all(browser.each("html, figure", "e.scrollWidth <= e.clientWidth"))
    if steps:
        assert read_off(browser, "eval_f1")[0] == [near(0, 0.5, 9, 0.75)]
    else:
        assert browser.each("svg, img", "1") == []


def test_the_policy_would_stop_a_script_that_got_in(browser, written):
    path = written()
    path.write_text(path.read_text().replace("<main>", "<main><script>window.ran=1</script>"))
    browser.open(path)
    assert browser.value("window.ran") is None
    assert "Content Security Policy" in browser.events("Log.entryAdded")[0]["entry"]["text"]


def test_a_narrow_window_needs_no_scrolling_sideways(browser, written):
    word = "w" * 300
    log = [{"step": 10**6 + k, "loss": 1.234e8 * k, "learning_rate": 1.234e-5} for k in (1, 2)]
    path = written(log, title=word, settings=[(word, word)], samples=[Sample(word, word, word)])
    browser.open(path, width=320)
    assert browser.each("html, .card", "e.scrollWidth <= e.clientWidth") == [True] * 3


def test_both_colour_schemes_can_be_read(browser, written):
    def luminance(colour):
        linear = [((int(c) / 255 + 0.055) / 1.055) ** 2.4 for c in re.findall(r"\d+", colour)]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    for scheme in ("light", "dark"):
        browser.open(written(), scheme=scheme)
        ground = luminance(browser.each("figure", "getComputedStyle(e).backgroundColor")[0])
        inks = browser.each("text, circle", "getComputedStyle(e).fill")
        inks += browser.each("td", "getComputedStyle(e).color")
        assert (ground > 0.5) == (scheme == "light")
        assert min(max(ground / ink, ink / ground) for ink in map(luminance, inks)) >= 4.5


def test_a_screen_reader_gets_each_chart_in_words(browser, written):
    browser.open(written())
    nodes = browser.call("Accessibility.getFullAXTree")["nodes"]
    names = [node["name"]["value"] for node in nodes if node["role"]["value"] == "image"]
    assert "Epsilon spent by step. Epsilon: 0 at step 0, to 7.001 at step 50." in names
    assert sum("by step" in name for name in names) == len(browser.each("figure", "1")) == 5


def test_only_a_private_run_speaks_of_epsilon(written):
    private = written(guarantee=GUARANTEE).read_text()
    assert all(said in private for said in ("Not for release", "not covered by epsilon", GUARANTEE))
    ordinary = written([{"step": 1, "loss": 2.0, "epsilon": None}]).read_text()
    assert "without differential privacy" in ordinary
    assert "epsilon" not in ordinary.lower()


@pytest.mark.parametrize(
    ("log", "said"),
    [
        ([], "Nothing was measured"),
        ([{"step": None, "epoch": None, "loss": 1.0}], "Nothing was measured"),
        ([{"step": 1, "epsilon": math.inf}], "∞"),
        ([{"step": 1, "loss": 2}, {"step": 2, "loss": 1e30}], "log scale"),
    ],
)
def test_a_log_at_the_edges_still_makes_a_page(written, log, said):
    assert said in written(log).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "values", [[0], [-2], [5e-324], [1, 1 + 1e-12], [1, 1.0002], [-1e299, 1e299], [1e-290, 1e299]]
)
def test_an_axis_covers_its_values_with_distinct_labels(values):
    axis = value_axis(values, from_zero=False)
    assert all(0 <= axis.share(value) <= 1 for value in values)
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 7


def test_the_report_imports_no_torch():
    code = "import sys, truetune.reporting.page; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
