"""The site's build checks the manual's links, and docs/test_pages.py runs the README's code."""

import re

from toolchain import ROOT


def test_every_link_leads_somewhere():
    links = re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert links
    for target, anchor in links:
        assert (ROOT / target).exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / target).read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_each_figure_is_one_of_the_performance_page():
    speed = (ROOT / "README.md").read_text(encoding="utf-8").split("\n## Speed\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| .*? (\| .* \|)$", speed, re.MULTILINE)[1:]
    assert rows
    page = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    assert [peer_and_result for peer_and_result in rows if peer_and_result not in page] == []
