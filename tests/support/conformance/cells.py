"""A cell is one feature, in one target, under one chain of transforms. This runs it and gives its verdict."""

import warnings
import zlib
from typing import NamedTuple

import numpy as np

from conformance import jax_targets, numpy_targets, onnx_targets, programs, torch_targets, vjp_targets
from conformance.causes import cause_of
from conformance.features import FEATURES, Feature, array
from conformance.programs import Program, Target

TARGETS = [
    target
    for module in (numpy_targets, vjp_targets, torch_targets, jax_targets, onnx_targets)
    for target in module.TARGETS
]
# Any other verdict is the letter of a refusal's cause.
RIGHT, BEYOND_THE_FRAMEWORK = ".", "-"
SIMPLEST = Feature("simplest", "", "", [array("N")], lambda xp, x: xp.sin(x))


class Cell(NamedTuple):
    target: Target
    chain: tuple
    feature: Feature

    @property
    def name(self):
        return f"{self.target.name}-{'.'.join(self.chain) or 'call'}-{self.feature.name}"

    @property
    def is_quick(self):
        """Whether it runs without --full. The sample is the same on every run."""
        return zlib.crc32(self.name.encode()) < 2**32 * self.target.quick_shares[len(self.chain) > 1]


CELLS = [
    Cell(target, chain, feature) for target in TARGETS for chain in target.chains for feature in FEATURES
]


class Run(NamedTuple):
    """Arrays are pairs of a dtype's name and NumPy values."""

    outputs: list
    inputs: list  # as the run left them
    effect: int | None
    strides: tuple | None  # of the first output, if they are to be checked


def run(cell, op, constant, wrap=lambda run: run):
    """Runs the feature's model on `op`, once for each of the target's sizes."""
    target, feature, xp = cell.target, cell.feature, cell.target.xp
    constants = {
        kind: constant(xp.from_numpy(values)) if kind == "constant" else xp.sparse(values, kind)
        for kind, values in feature.constants.items()
    }
    has_order = (
        feature.order and target.strides and all(target.transforms[name].keeps_order for name in cell.chain)
    )
    use = feature.use
    program = Program(lambda *inputs: programs.leaves(use(op, xp, *inputs, **constants)), feature.inputs)
    for name in reversed(cell.chain):
        program = target.transforms[name].apply(program)

    def read(arrays):
        return [(str(x.dtype), np.array(xp.to_numpy(x))) for x in arrays]

    def effect():
        target.wait()
        return feature.effect and int(feature.effect(programs.library()))

    runs = []
    for sizes in target.sizes:
        inputs = [xp.from_numpy(x) for x in program.values(sizes)]
        effect()
        outputs = wrap(program.run)(*inputs)
        runs.append(
            Run(read(outputs), read(inputs), effect(), target.strides(outputs[0]) if has_order else None)
        )
    return runs


_references = {}


def reference(cell, for_values=False):
    """The reference's runs, or None if the framework cannot do this with its own ops."""
    target = cell.target
    key = (target.reference, *(target.transforms[name] for name in cell.chain), cell.feature.name)
    key = (*key, id(target.xp), len(target.sizes), for_values)
    if key not in _references:
        try:
            with target.context():
                function = target.reference(target.xp, programs.library(), cell.feature)
                _references[key] = run(cell, function, target.xp.detach, *[target.speed_up] * for_values)
        except Exception:
            _references[key] = None
    return _references[key]


def assert_alike(ours, theirs, what):
    assert [(dtype, x.shape) for dtype, x in ours] == [(dtype, x.shape) for dtype, x in theirs], what
    dtypes = " ".join(dtype for dtype, _ in theirs)
    tolerance = 3e-2 if "bfloat16" in dtypes else 4e-3 if "float16" in dtypes else 1e-5
    for at, ((_, x), (_, wanted)) in enumerate(zip(ours, theirs, strict=True)):
        scale = np.abs(wanted.astype(complex)).max(initial=0)
        np.testing.assert_allclose(x, wanted, rtol=0, atol=tolerance * scale, err_msg=f"{what}: number {at}")


def verdict(cell):
    """Raises if the cell is wrong, or fails in a way that does not name the op and a known cause."""
    with warnings.catch_warnings(action="ignore"):
        return _verdict(cell)


def _verdict(cell):
    target = cell.target
    if len(cell.chain) > 1 and reference(cell._replace(feature=SIMPLEST)) is None:
        return BEYOND_THE_FRAMEWORK
    try:
        with target.context():
            runs = run(cell, target.op(programs.library(), cell.feature.op), target.constant)
    except Exception as error:
        if cause := cause_of(error, cell.feature.op):
            return cause
        peer = target.peers.get(cell.feature.name, cell.feature)
        if reference(cell) is None or reference(cell._replace(feature=peer)) is None:
            return BEYOND_THE_FRAMEWORK
        raise
    chain = tuple(name for name in cell.chain if target.transforms[name].changes_values)
    if (expected := reference(cell._replace(chain=chain), for_values=True)) is None:
        return BEYOND_THE_FRAMEWORK
    for ours, theirs in zip(runs, expected, strict=True):
        assert_alike(ours.outputs, theirs.outputs, "outputs")
        assert_alike(ours.inputs, theirs.inputs, "inputs after the run")
        if ours.strides:
            assert tuple(np.argsort(ours.strides)[::-1]) == cell.feature.order, "the order in memory"
        if cell.feature.effect:
            assert ours.effect == ours.inputs[0][1].size, "the op did not run on every element"
    return RIGHT
