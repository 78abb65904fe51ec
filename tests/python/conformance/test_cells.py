"""Every feature, in every framework, under each transform and each pair of them."""

import pytest
from conformance import cells, page, record

RECORDED_VERSIONS, VERDICTS = record.read()
ADVICE = "if that is as it should be, run `scripts/env python scripts/write_support_page.py {}`"


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param(cell, id=cell.name, marks=() if cell.is_quick else pytest.mark.full)
        for cell in cells.CELLS
    ],
)
def test_a_cell_is_right_or_refused_as_the_manual_says(cell):
    found, recorded = cells.verdict(cell), VERDICTS.get(cell.name)
    # What a framework can do with its own ops differs from version to version.
    if record.versions() == RECORDED_VERSIONS or cells.BEYOND_THE_FRAMEWORK not in (found, recorded):
        assert found == recorded, ADVICE.format(cell.name)


def test_the_page_shows_a_verdict_for_every_cell():
    assert [
        cell.name for cell in cells.CELLS if VERDICTS.get(cell.name, record.MISSING) == record.MISSING
    ] == []
    assert page.FILE.read_text(encoding="utf-8") == page.text(VERDICTS), ADVICE.format("")
