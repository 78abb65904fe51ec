import re
import runpy
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).resolve().parents[3]
script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/plot_targets.py")))
PAGE = script.PAGE.read_text(encoding="utf-8")


def page_with(measured, target):
    row = f"| [`a < b`](#c) | `scripts/bench call` | Zen 5 | {measured} | {target} | met |"
    return f"{script.HEADER}{row}\n\nMore.\n"


def test_the_results_and_the_plot_follow_from_the_figures():
    advice = "run `python3 scripts/plot_targets.py`"
    assert script.with_results(PAGE) == PAGE, advice
    assert script.PLOT.read_text(encoding="utf-8") == script.plot(PAGE), advice


def test_every_target_names_a_benchmark():
    for row in script.rows_of(PAGE):
        name = re.fullmatch(r"`scripts/bench (\w+)`", row.command)[1]
        assert (ROOT / f"benchmarks/bench_{name}.py").exists()


@pytest.mark.parametrize(
    ("measured", "target", "result"),
    [
        ("0.5", "≤ 0.5", "met"),
        ("0.2, 0.51", "≤ 0.5", "**missed**"),
        ("99%", "≥ 85%", "met"),
        ("1.4", "≥ 1.5", "**missed**"),
        ("", "≤ 1", "not run"),
    ],
)
def test_a_row_is_met_only_if_all_its_figures_are(measured, target, result):
    assert script.with_results(page_with(measured, target)).endswith(f"| {target} | {result} |\n\nMore.\n")


@pytest.mark.parametrize(("measured", "target"), [("2 GB", "≤ 900 MB"), ("1 to 2", "≤ 3"), ("1", "under 3")])
def test_a_figure_that_cannot_be_compared_is_refused(measured, target):
    with pytest.raises(ValueError, match="must read like"):
        script.with_results(page_with(measured, target))


def test_dots_lie_at_their_share_of_the_target():
    svg = ElementTree.fromstring(script.plot(page_with("1.5, 3, 6", "≤ 3")))
    labels = {text.text: text.get("x") for text in svg.findall("{*}text")}
    assert [dot.get("cx") for dot in svg.findall("{*}circle")] == [
        labels["1/2"],
        labels["target"],
        labels["2"],
    ]
    assert "a < b (Zen 5)" in labels
