"""docs/support.md, from the recorded verdicts."""

import collections
import textwrap

from toolchain import ROOT

from conformance.causes import CAUSES
from conformance.cells import BEYOND_THE_FRAMEWORK, RIGHT, TARGETS, Cell
from conformance.features import FEATURES

FILE = ROOT / "docs/support.md"
OPENING = """\
# What works where

This page shows which features of [the signature language](signatures.md) work in each framework and under
each transform. For example, to see whether you can use `jax.vmap` on an op with a `mut` input, find that
feature's row and the column `vmap` under [JAX](#jax). If no row names your feature, read the last row.

The tables are generated from [the conformance suite](contributing.md#the-conformance-suite). It has an op for
[each feature](#the-features), and compares that op with a plain reference on the CPU.

| Entry | Meaning |
|---|---|
| yes | The results match the reference |
| no, with a letter | dlop raises an error that names the op and [the cause](#causes) |
| n/a | The framework cannot do this with its own ops either |

`backward`, `grad` and `vjp` need [a backward](signatures.md#backwards), and `jvp` needs
[a tangent op](signatures.md#tangents). For a second derivative, the backward or the tangent op needs a
derivative of its own. A pair of transforms such as "grad of vmap" means `grad(vmap(f))`."""
DERIVATIVES = {"backward", "grad", "jvp"}
BY_NAME = {target.name: target for target in TARGETS}


def paragraph(text):
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def table(header, rows):
    return "\n".join(
        [f"| {' | '.join(header)} |", "|---" * len(header) + "|", *(f"| {' | '.join(r)} |" for r in rows)]
    )


def entry(verdict):
    return {RIGHT: "yes", BEYOND_THE_FRAMEWORK: "n/a"}.get(verdict, f"no ({verdict})")


def spelled(chain):
    return " of ".join(chain) or "call"


def listed(features):
    first, *others = (each.title for each in features)
    return "; ".join([first, *(title[0].lower() + title[1:] for title in others)])


class Page:
    def __init__(self, verdicts):
        self.verdicts = verdicts

    def of(self, target, chain, feature):
        return self.verdicts[Cell(BY_NAME[target], chain, feature).name]

    def by_feature(self, columns):
        """`columns` has a target and a chain for each heading. Features that agree share a row."""
        rows = collections.defaultdict(list)
        for feature in FEATURES:
            rows[tuple(entry(self.of(*column, feature)) for column in columns.values())].append(feature)
        usual = max(rows, key=lambda row: len(rows[row]))
        others = [(listed(features), *row) for row, features in rows.items() if row != usual]
        return table(["Feature", *columns], [*others, ("Every other feature", *usual)])

    def singles(self, target):
        return {spelled(chain): (target, chain) for chain in BY_NAME[target].chains if len(chain) < 2}

    def exceptions(self, opening, cells, explained=lambda chain: ""):
        """`cells` has a target, a chain, and a list of the (target, chain) that must work first.

        `explained` gives the letters of the causes that the page tells of in words.
        """
        found = collections.defaultdict(list)
        for target, chain, parts in cells:
            by_verdict = collections.defaultdict(list)
            for feature in FEATURES:
                if all(self.of(*part, feature) == RIGHT for part in parts):
                    by_verdict[self.of(target, chain, feature)].append(feature)
            for cause in sorted(by_verdict.keys() & CAUSES.keys() - set(explained(chain))):
                found[listed(by_verdict[cause]), entry(cause)].append(spelled(chain))
        if not found:
            return paragraph(f"{opening}.")
        rows = [(", ".join(labels), *rest) for rest, labels in found.items()]
        return (
            paragraph(f"{opening}, except for these.") + "\n\n" + table(["Under", "Feature", "Result"], rows)
        )

    def pairs(self, target, framework):
        chains = [chain for chain in BY_NAME[target].chains if len(chain) == 2]
        yield self.exceptions(
            "Two transforms work together wherever each works alone and the framework allows it",
            [(target, chain, [(target, (name,)) for name in chain]) for chain in chains],
            lambda chain: "ac" * DERIVATIVES.issuperset(chain),
        )
        beyond = collections.defaultdict(list)
        for chain in chains:
            if all(self.of(target, chain, feature) == BEYOND_THE_FRAMEWORK for feature in FEATURES):
                beyond[chain[0]].append(chain[1])
        names = (f"{outer} of {' or '.join(inner)}" for outer, inner in beyond.items())
        yield paragraph(f"These pairs fail on {framework}'s own ops too: {'; '.join(names)}.")

    def like(self, opening, target, model, explained=""):
        cells = [(target, chain, [(model, chain)]) for chain in BY_NAME[target].chains]
        return self.exceptions(opening, cells, lambda chain: explained)

    def parts(self):
        yield OPENING

        yield "## NumPy"
        yield paragraph(
            "The column `strided` calls the op on views that have gaps and reversed dimensions. `vjp` and "
            "`jvp` are the op's methods. `vjp` returns `None` for a gradient that the backward omits."
        )
        yield self.by_feature(self.singles("numpy") | self.singles("numpy_vjp") | self.singles("numpy_jvp"))

        yield "## PyTorch"
        yield paragraph(
            "The column `backward` uses `torch.autograd`. `grad`, `jvp`, `vmap` and `functionalize` are the "
            "transforms of `torch.func`. `compile` and `export` each make one graph for all sizes."
        )
        yield self.by_feature(self.singles("torch"))
        yield from self.pairs("torch", "PyTorch")
        yield self.like("A direct call works wherever the registered operator does", "torch_direct", "torch")
        yield self.like(
            "`compile` is tested with the backend `aot_eager`. Inductor works wherever that does",
            "inductor",
            "torch",
        )

        yield "## JAX"
        yield paragraph(
            "The column `sharding` splits each dimension in turn over two devices. `export` keeps sizes "
            "symbolic. JAX differentiates an exported function with respect to all of its inputs, so the "
            "backward must return a gradient for each."
        )
        yield self.by_feature(self.singles("jax"))
        yield from self.pairs("jax", "JAX")
        yield self.like(
            "A direct call cannot be traced (i). On concrete arrays it works wherever the registered "
            "function does",
            "jax_direct",
            "jax",
            explained="i",
        )

        yield "## ONNX Runtime"
        yield "The column `node` runs a hand-built node. `onnx` uses `torch.onnx.export`, with dynamic sizes."
        yield self.by_feature({"node": ("onnx_node", ())} | self.singles("onnx_export"))
        yield self.like(
            "A direct call exports wherever the registered operator does", "onnx_direct", "onnx_export"
        )

        yield "## Causes"
        used = set(self.verdicts.values())
        yield table(
            ["Letter", "Cause"], [(letter, each.text) for letter, each in CAUSES.items() if letter in used]
        )

        yield "## The features"
        yield "The suite tests these features."
        yield "\n".join(f"- {feature.title}" for feature in FEATURES)


def text(verdicts):
    return "\n\n".join(Page(verdicts).parts()) + "\n"
