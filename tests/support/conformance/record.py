"""verdicts.txt has the verdict of every cell, so that one which changes fails a test.

Its first line has the frameworks' versions, and its second the features. Each other line has a target, a
chain of transforms, and a character for each feature.
"""

from importlib.metadata import version
from pathlib import Path

from conformance.cells import CELLS
from conformance.features import FEATURES

FILE = Path(__file__).with_name("verdicts.txt")
MISSING = "?"


def versions():
    names = ("torch", "jax", "onnxruntime")
    return " ".join(f"{name}={'.'.join(version(name).split('.')[:2])}" for name in names)


def read():
    """The versions, and the verdicts by the name of the cell."""
    recorded_versions, features, *lines = FILE.read_text().splitlines()
    verdicts = {}
    for line in lines:
        target, chain, marks = line.split()
        verdicts |= {
            f"{target}-{chain}-{name}": mark for name, mark in zip(features.split(), marks, strict=True)
        }
    return recorded_versions, verdicts


def write(verdicts):
    lines = {}
    for cell in CELLS:
        target, chain, _ = cell.name.split("-")
        lines.setdefault(f"{target:13}{chain:28}", []).append(verdicts.get(cell.name, MISSING))
    rows = (start + "".join(marks) for start, marks in lines.items())
    FILE.write_text("\n".join([versions(), " ".join(each.name for each in FEATURES), *rows, ""]))
