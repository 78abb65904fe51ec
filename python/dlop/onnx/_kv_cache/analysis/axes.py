"""For each operator, the axes along which it treats every index alike and apart from the others."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from dlop.onnx._kv_cache.shapes.sizes import TRIALS, product
from dlop.onnx._kv_cache.shapes.trials import Kind, Trials, operand
from dlop.onnx._operators import is_plugin

AxisMap: TypeAlias = dict[int, int]
"""From such axes of one input to the axes of the output that they become."""

_ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BiasGelu BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    Cast CastLike Ceil Celu Clip Cos Cosh DequantizeLinear Div Dropout DynamicQuantizeLinear Elu Equal Erf Exp
    Expm1 FastGelu Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less
    LessOrEqual Log Log1p Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu QLinearAdd QLinearLeakyRelu
    QLinearMul QLinearSigmoid QLinearWhere QuantizeLinear QuickGelu Reciprocal Relu Round Selu Shrink Sigmoid
    Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())
RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
SOFTMAXES = frozenset({"QLinearSoftmax", "Softmax"})
FACTORS = {"Einsum": (0, 1), "MatMul": (0, 1), "MatMulInteger": (0, 1), "QLinearMatMul": (0, 3)}
"""The matrix products, and the places of the two inputs that each multiplies."""

_ALONG_LAST_AXIS = ("DynamicQuantizeMatMul", "GeGLU", "MatMulBnb4", "MatMulIntegerToFloat", "MatMulNBits")
_ALONG_LAST_AXIS += ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")  # type: ignore[assignment]
_DEFAULT_AXIS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Concat", "QLinearConcat", "ScatterElements", "Split"), 0),
    **dict.fromkeys(("LpNormalization", "SwiGLU", "TopK"), -1),
}


class Site(NamedTuple):
    """One input of a node."""

    node: ir.Node
    place: int
    trials: Trials

    @property
    def rank(self) -> int:
        return len(self.trials[operand(self.node, self.place)].dims)

    @property
    def output_rank(self) -> int:
        return len(self.trials[self.node.outputs[0]].dims)

    def attribute(self, name: str, default: int) -> int:
        return self.node.attributes.get_int(name, default)

    def all_but(self, touched: Iterable[int]) -> AxisMap:
        """For an output that has the other axes in their order, with or without those touched."""
        gone = {axis % self.rank for axis in touched} if self.rank else set()
        kept = [axis for axis in range(self.rank) if axis not in gone]
        return dict(zip(kept, kept if self.rank == self.output_rank else range(len(kept)), strict=True))


def axis_map(node: ir.Node, place: int, trials: Trials) -> AxisMap | None:
    """None for an operator that has no rule."""
    if is_plugin(node):
        return _by_size(Site(node, place, trials))
    rule = _RULES.get("Reduce" if node.op_type.startswith("Reduce") else node.op_type)
    if node.domain and node.op_type == "RotaryEmbedding":
        return None
    return rule(Site(node, place, trials)) if rule else None


def labels(node: ir.Node, trials: Trials) -> list[str]:
    """A product in Einstein's notation: the labels of each factor's axes, then the output's."""
    places = range(len(node.inputs)) if node.op_type == "Einsum" else FACTORS[node.op_type]
    ranks = [len(trials[value].dims) for value in (*(operand(node, p) for p in places), node.outputs[0])]
    if node.op_type == "Einsum":
        factors, arrow, output = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
        once = sorted(label for label in factors if label.isalpha() and factors.count(label) == 1)
        terms = [*factors.split(","), output if arrow else "..." + "".join(once)]
    else:
        rows, columns = "m" * (ranks[0] > 1), "n" * (ranks[1] > 1)
        terms = [f"...{rows}k", f"...k{columns}", f"...{rows}{columns}"]
    return [
        term.replace("...", "".join(map(chr, reversed(range(rank - len(term) + 3)))))
        for term, rank in zip(terms, ranks, strict=True)
    ]


def _broadcast(site: Site) -> AxisMap:
    return {axis: axis + site.output_rank - site.rank for axis in range(site.rank)}


def _product(site: Site) -> AxisMap:
    *factors, output = labels(site.node, site.trials)
    places = range(len(factors)) if site.node.op_type == "Einsum" else FACTORS[site.node.op_type]
    term = factors[places.index(site.place)] if site.place in places else ""
    return {axis: output.index(label) for axis, label in enumerate(term) if label in output}


def _gemm(site: Site) -> AxisMap:
    if site.place == 0:
        return {site.attribute("transA", 0): 0}
    if site.place == (3 if site.node.op_type == "QGemm" else 1):
        return {1 - site.attribute("transB", 0): 1}
    return _broadcast(site)


def _reshape(site: Site) -> AxisMap:
    before, after = (site.trials[v].dims for v in (operand(site.node, 0), site.node.outputs[0]))
    places = {(dim, product(*after[axis:])): axis for axis, dim in enumerate(after)}
    found = {axis: places.get((dim, product(*before[axis:]))) for axis, dim in enumerate(before)}
    return {axis: place for axis, place in found.items() if place is not None}


def _transpose(site: Site) -> AxisMap:
    order = site.node.attributes.get_ints("perm") or range(site.rank)[::-1]
    return {source: axis for axis, source in enumerate(order)}


def _resized(site: Site) -> list[int]:
    before, after = (site.trials[v].dims for v in (operand(site.node, 0), site.node.outputs[0]))
    return [axis for axis in range(site.rank) if before[axis] != after[axis]]


def sliced_axes(node: ir.Node, trials: Trials) -> list[int]:
    axes = trials.parameter(node, "axes", 3) or range(trials[operand(node, 1)].dims[0][0])
    return [axis % len(trials[operand(node, 0)].dims) for axis in axes]


def _slice(site: Site) -> AxisMap:
    if not site.trials.knows(site.node, 3, 4):
        return _by_resizing(site, site.trials[operand(site.node, 1)].dims[0][0])
    steps = site.trials.parameter(site.node, "steps", 4) or []
    flipped = [
        axis for axis, step in zip(sliced_axes(site.node, site.trials), steps, strict=False) if step < 0
    ]
    return site.all_but([*_resized(site), *flipped])


def _by_resizing(site: Site, listed: int) -> AxisMap:
    """For a node whose `listed` axes were not loaded. One that keeps its size may be flipped or shifted.

    A decoder may do that to its positions, but is trusted not to do it to its tokens.
    """
    resized = _resized(site)
    is_trusted = site.trials[site.node.outputs[0]].kind == Kind.ACTIVATION
    return site.all_but(resized) if is_trusted or len(resized) == listed else {}


def _pad(site: Site) -> AxisMap:
    if not site.trials.knows(site.node, 1, 3):
        return _by_resizing(site, site.rank)
    pads = site.trials.parameter(site.node, "pads", 1) or []
    axes = site.trials.parameter(site.node, "axes", 3) or range(site.rank)
    return site.all_but([*_resized(site), *(axis for axis, pad in zip(axes, pads, strict=False) if pad)])


def _softmax(site: Site) -> AxisMap:
    if site.attribute("opset", site.trials.opset) >= 13:
        return site.all_but([site.attribute("axis", -1)])
    return site.all_but(range(site.attribute("axis", 1) % site.rank, site.rank))


def _gather(site: Site) -> AxisMap:
    data_rank = len(site.trials[operand(site.node, 0)].dims)
    picked = site.attribute("gather_axis", site.attribute("axis", 0)) % data_rank
    if site.place == 1:
        return {axis: axis + picked for axis in range(site.rank)}
    shift = site.output_rank - data_rank
    return {axis: axis + shift * (axis > picked) for axis in range(site.rank) if axis != picked}


def _gather_elements(site: Site) -> AxisMap:
    return _broadcast(site) if site.place else site.all_but([site.attribute("axis", 0), *_resized(site)])


def _gather_nd(site: Site) -> AxisMap:
    return {axis: axis for axis in range(site.rank - 1 if site.place else site.attribute("batch_dims", 0))}


def _scatter_nd(site: Site) -> AxisMap:
    """Only as assignment to a slice is exported: where an index counts along an axis, and no other moves."""
    trials, indices = site.trials, operand(site.node, 1)
    arrays = [array for trial in TRIALS if (array := trials.value(indices, trial)) is not None]
    if not arrays:
        return {}
    *leading, (depth, *_) = trials[indices].dims
    written = trials[site.node.outputs[0]].dims

    def counts(axis: int, component: int) -> bool:
        step = np.arange(depth) == component
        return leading[axis] == written[component] and all(
            (np.diff(array, axis=axis) == step).all() and not array.take(0, axis)[..., component].any()
            for array in arrays
        )

    found = {axis: c for axis in trials.sequence_axes(indices) for c in range(depth) if counts(axis, c)}
    trailing = {len(leading) + extra: depth + extra for extra in range(len(written) - depth)}
    if site.place == 0:
        return {axis: axis for axis in (*found.values(), *trailing.values())}
    return found if site.place == 1 else found | trailing


def _one_hot(site: Site) -> AxisMap:
    added = site.attribute("axis", -1) % site.output_rank
    return {axis: axis + (axis >= added) for axis in range(site.rank)}


def _rotary(site: Site) -> AxisMap:
    has_positions = len(site.node.inputs) > 3 and site.node.inputs[3] is not None
    if site.place == 0:
        return site.all_but([-1])
    return {} if has_positions and site.place < 3 else {0: 0, 1: site.output_rank - 2}


def _by_size(site: Site) -> AxisMap:
    before, after = (site.trials[v].dims for v in (operand(site.node, site.place), site.node.outputs[0]))
    if before == after:
        return _broadcast(site)
    return {axis: after.index(dim) for axis, dim in enumerate(before) if after.count(dim) == 1}


def _cumulative_sum(site: Site) -> AxisMap:
    if not site.trials.knows(site.node, 1):
        return {}
    return site.all_but(site.trials.parameter(site.node, "axis", 1) or [])


def _reduce(site: Site) -> AxisMap:
    if not site.trials.knows(site.node, 1):
        return site.all_but(_resized(site)) if site.rank == site.output_rank else _by_size(site)
    everything = range(0 if site.attribute("noop_with_empty_axes", 0) else site.rank)
    return site.all_but(site.trials.parameter(site.node, "axes", 1) or everything)


def _normalize(site: Site) -> AxisMap:
    return site.all_but(range(site.attribute("axis", -1) % site.rank, site.rank))


def _first_input(rule: Callable[[Site], AxisMap]) -> Callable[[Site], AxisMap]:
    """For an operator whose other inputs are parameters."""
    return lambda site: {} if site.place else rule(site)


_RULES: dict[str, Callable[[Site], AxisMap]] = {
    **dict.fromkeys(ELEMENTWISE, _broadcast),
    **dict.fromkeys(FACTORS, _product),
    **dict.fromkeys(RESHAPES, _first_input(_reshape)),
    **dict.fromkeys(("Gemm", "QGemm"), _gemm),
    **dict.fromkeys(("Gather", "GatherBlockQuantized"), _gather),
    **dict.fromkeys(("Expand", "Trilu"), _first_input(_broadcast)),
    **dict.fromkeys((*SOFTMAXES, "Hardmax", "LogSoftmax"), _first_input(_softmax)),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _first_input(_normalize)),
    **dict.fromkeys(_ALONG_LAST_AXIS, lambda site: site.all_but([-1])),
    **dict.fromkeys(
        _DEFAULT_AXIS, lambda site: site.all_but([site.attribute("axis", _DEFAULT_AXIS[site.node.op_type])])
    ),
    "ConstantOfShape": lambda site: {},
    "Conv": _first_input(lambda site: {0: 0}),
    "CumSum": _first_input(_cumulative_sum),
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _first_input(_one_hot),
    "Pad": _first_input(_pad),
    "Reduce": _first_input(_reduce),
    "RotaryEmbedding": _rotary,
    "ScatterND": _scatter_nd,
    "Slice": _first_input(_slice),
    "Tile": _first_input(lambda site: site.all_but(_resized(site))),
    "Transpose": _transpose,
}
