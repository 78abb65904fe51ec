"""The conformance suite covers the signature language, and tells right from wrong."""

import collections
import dataclasses
import re

import pytest
from conformance import cells, programs, record
from conformance.features import FEATURES
from toolchain import ROOT

import dlop

# What a description may say that is no feature of an op's meaning, or cannot hold on that side.
NEVER_VARIES = {
    "op": {"doc", "devices", "synchronizes"},
    "inputs": {"saved", "summed", "data_dependent", "reuses", "views", "counted", "wanted_for"},
    "outputs": {"mut", "may_be_empty"},
    "attributes": set(),
}


@pytest.fixture(scope="module")
def forms():
    """Those of the table's ops, and of their derivatives."""
    lib = programs.library()
    forwards = [form for feature in FEATURES for form in lib[feature.op]._forms]
    names = [form[kind] for form in forwards for kind in ("backward", "tangent") if form[kind]]
    return forwards + [each for name in names for each in lib[name]._forms]


def test_every_entry_of_a_description_differs_between_ops(forms):
    seen = collections.defaultdict(set)
    for form in forms:
        for part in NEVER_VARIES:
            for entry in [form] if part == "op" else form[part]:
                for key in entry.keys() - NEVER_VARIES[part]:
                    seen[part, key].add(repr(entry[key]))
    assert [place for place, values in seen.items() if len(values) < 2] == []


@pytest.mark.parametrize(
    ("constant", "part", "key"),
    [("FORMAT", "inputs", "format"), ("FORMAT", "outputs", "format"), ("ATTR", "attributes", "type")],
)
def test_every_format_and_attribute_type_is_used(forms, constant, part, key):
    declared = re.findall(
        rf"^ +DLOP_{constant}_\w+ = ", (ROOT / "include/lib_api.h").read_text(), re.MULTILINE
    )
    assert len({entry[key] for form in forms for entry in form[part]}) == len(declared)


def vocabulary(text):
    """Punctuation, functions, and the words that stand before a name."""
    return set(re.findall(r"\.\.\.|[<>=!]=|[^\w\s]|\b_\b|\b[a-z_]+(?=\(| [A-Za-z])", text))


def test_every_word_of_the_language_is_used(forms):
    rows = re.findall(r"^\| (`.*?) \| ", (ROOT / "docs/signatures.md").read_text(), re.MULTILINE)
    written = " ; ".join(code.replace("\\", "") for row in rows for code in re.findall(r"`(.*?)`", row))
    assert {"mut", "each", "@", "..."} < vocabulary(written)
    assert vocabulary(written) - vocabulary(" ; ".join(form["signature"] for form in forms)) == set()


def test_no_transform_is_excused_altogether():
    """A broken transform fails on the reference too, which would look like a limit of the framework."""
    _, verdicts = record.read()
    singles = [cell for cell in cells.CELLS if len(cell.chain) < 2 and cell.feature is FEATURES[0]]
    assert [cell.name for cell in singles if verdicts[cell.name] == cells.BEYOND_THE_FRAMEWORK] == []


def cell_with(name, change):
    """That cell, with `change(op)` in place of its op."""
    (cell,) = (cell for cell in cells.CELLS if cell.name == name)
    target = dataclasses.replace(cell.target, op=lambda lib, name: change(cell.target.op(lib, name)))
    return cell._replace(target=target)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("numpy-call-saved", lambda op: lambda x: op(x) * 1.0001),
        ("numpy-call-saved", lambda op: lambda x: op(x).astype(float)),
        ("numpy-call-reuses", lambda op: lambda x: op(x, out=x).copy()),
        ("numpy-call-mut", lambda op: lambda total, x: total + x),
        ("numpy-call-no_output", lambda op: lambda x: op(x[1:])),
        ("torch-backward-saved", lambda op: lambda x: op(x).detach() + 0 * x),
        ("torch-autocast-saved", lambda op: lambda x: op(x.bfloat16()).float()),
        ("torch-jvp-saved", lambda op: lambda x: op(x.detach()) + 0 * x),
        ("torch-call-like", lambda op: lambda x: op(x).contiguous()),
        ("numpy-call-constant", lambda op: lambda x, w: op(x, w.copy())),
    ],
    ids=[
        "value",
        "dtype",
        "stray write",
        "lost write",
        "lost effect",
        "lost gradient",
        "rounding",
        "lost tangent",
        "lost order",
        "lost constant",
    ],
)
def test_a_wrong_result_fails(name, change):
    with pytest.raises(AssertionError):
        cells.verdict(cell_with(name, change))


@pytest.mark.parametrize("message", ["it has no backward", "other: it has no backward", "sine: it failed"])
def test_a_refusal_without_the_op_or_the_cause_fails(message):
    def refuse(x):
        raise dlop.Error(message)

    with pytest.raises(dlop.Error, match=message):
        cells.verdict(cell_with("numpy-call-saved", lambda op: refuse))
