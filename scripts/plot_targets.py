"""Refresh the Result column of the targets in docs/performance.md, and draw docs/performance.svg."""

import math
import re
from dataclasses import dataclass
from html import escape
from pathlib import Path

PAGE = Path(__file__).resolve().parent.parent / "docs/performance.md"
PLOT = PAGE.with_suffix(".svg")
HEADER = "| Work | Command | CPU | Measured | Target | Result |\n|---|---|---|---|---|---|\n"
FIGURE = r"(\d+(?:\.\d+)?)(\D*)"

ROW_HEIGHT, TOP, AXIS_WIDTH, PIXELS_PER_LETTER = 20, 56, 420, 6.5
COLOURS = {True: "#0072b2", False: "#d55e00"}


@dataclass(frozen=True)
class Row:
    work: str
    command: str
    cpu: str
    measured: str
    target: str

    def shares(self) -> list[float]:
        """Each figure over what the target allows, so that 1 or less meets it."""
        target = re.fullmatch(f"([≤≥]) {FIGURE}", self.target)
        if not target:
            raise ValueError(
                f"{self.work}: the target must read like '≤ 0.5' or '≥ 85%'; got {self.target!r}"
            )
        sense, bound, unit = target.groups()
        shares = []
        for text in filter(None, self.measured.split(", ")):
            figure = re.fullmatch(FIGURE, text)
            if not figure or figure[2] != unit or float(figure[1]) == 0:
                raise ValueError(f"{self.work}: a figure must read like '{bound}{unit}'; got {text!r}")
            share = float(figure[1]) / float(bound)
            shares.append(share if sense == "≤" else 1 / share)
        return shares

    def result(self) -> str:
        shares = self.shares()
        return "not run" if not shares else "met" if max(shares) <= 1 else "**missed**"

    def label(self) -> str:
        return re.sub(r"\]\(.*?\)|[\[`]", "", f"{self.work} ({self.cpu})")


def _table(page: str) -> str:
    return page.split(HEADER)[1].split("\n\n")[0]


def rows_of(page: str) -> list[Row]:
    return [Row(*(cell.strip() for cell in line.split("|")[1:6])) for line in _table(page).splitlines()]


def with_results(page: str) -> str:
    lines = (
        f"| {r.work} | {r.command} | {r.cpu} | {r.measured} | {r.target} | {r.result()} |"
        for r in rows_of(page)
    )
    return page.replace(_table(page), re.sub(" +", " ", "\n".join(lines)))


def plot(page: str) -> str:
    """A dot for each figure on a logarithmic axis, with a line at the targets."""
    rows = [row for row in rows_of(page) if row.shares()]
    powers = [math.log2(share) for row in rows for share in row.shares()]
    first, last = min(math.floor(min(powers)), -1), max(math.ceil(max(powers)), 1)
    left = round(PIXELS_PER_LETTER * max(len(row.label()) for row in rows)) + 16
    width, height = left + AXIS_WIDTH + 24, TOP + ROW_HEIGHT * len(rows) + 8

    def x(power: float) -> float:
        return round(left + AXIS_WIDTH * (power - first) / (last - first), 1)

    def text(at: float, y: float, anchor: str, words: str) -> str:
        return f'<text x="{at}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(width - 24, 20, "end", "Share of what the target allows: left of the line is met"),
    ]
    parts += [
        f'<rect y="{TOP + ROW_HEIGHT * index}" width="100%" height="{ROW_HEIGHT}" fill="#f3f3f3"/>'
        for index in range(0, len(rows), 2)
    ]
    for power in range(first, last + 1):
        tick = f"1/{2**-power}" if power < 0 else str(2**power) if power else "target"
        parts.append(text(x(power), TOP - 10, "middle", tick))
        parts.append(f'<path d="M{x(power)} {TOP - 4}V{height - 4}" stroke="{"#ccc" if power else "#000"}"/>')
    for index, row in enumerate(rows):
        y = TOP + ROW_HEIGHT * index + ROW_HEIGHT // 2
        parts.append(text(left - 12, y + 4, "end", row.label()))
        parts += [
            f'<circle cx="{x(math.log2(share))}" cy="{y}" r="4" fill="{COLOURS[share <= 1]}" opacity="0.8"/>'
            for share in row.shares()
        ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    refreshed = with_results(PAGE.read_text(encoding="utf-8"))
    PLOT.write_text(plot(refreshed), encoding="utf-8")
    PAGE.write_text(refreshed, encoding="utf-8")
