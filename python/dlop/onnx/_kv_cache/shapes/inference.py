"""The pass that fills in `Trials`, node by node."""

import math

import onnx_ir as ir

from dlop.onnx._kv_cache.refusal import refusal
from dlop.onnx._kv_cache.shapes.interface import declared, reader
from dlop.onnx._kv_cache.shapes.lowering import lower
from dlop.onnx._kv_cache.shapes.sizes import LENGTHS, TRIALS, fixed, is_fixed
from dlop.onnx._kv_cache.shapes.trials import Facts, Kind, Trials, operand, operands
from dlop.onnx._kv_cache.shapes.unloaded import stated_dims
from dlop.onnx._operators import Operand, OperatorError, is_plugin, stored_tensor
from dlop.onnx._refusal import UnsupportedModelError, describe

# The operators whose output shapes depend on the values of their inputs, from this input on.
_FIRST_PARAMETER = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Slice", "Split", "Squeeze"), 1),
    **dict.fromkeys(("Tile", "TopK", "Unsqueeze"), 1),
}


def infer_shapes(graph: ir.Graph, trials: Trials) -> None:
    for node in graph:
        if not lower(node, trials):
            trials.facts.update(zip(node.outputs, _infer(node, trials), strict=True))
            for output in node.outputs:
                trials[output].reads = _reads(node, trials)
            _settle(node, trials)
    interface = trials.interface
    if isinstance(interface.length, int):
        raise refusal(
            f"the sequence length was baked in: {reader(interface.tokens)} takes exactly "
            f"{interface.length} tokens; export the model with a dynamic sequence axis"
        )


def reads_size(node: ir.Node, trials: Trials) -> bool:
    """Whether the node yields sizes of a tensor, as they are."""
    if node.op_type in ("Gather", "Slice") and (source := operand(node, 0).producer()):
        chosen_once = all(trials[value].kind == Kind.CONSTANT for index, value in operands(node) if index)
        return source.op_type == "Shape" and chosen_once
    return node.op_type in ("Shape", "Size")


def parameters(node: ir.Node) -> list[ir.Value]:
    """The inputs on whose values the shapes of the outputs depend."""
    return [value for index, value in operands(node) if index >= _first_parameter(node)]


def _reads(node: ir.Node, trials: Trials) -> frozenset[ir.Value]:
    inputs = [] if node.op_type in ("Shape", "Size") else [trials[value] for _, value in operands(node)]
    return frozenset(value for facts in inputs for value in facts.reads)


def _settle(node: ir.Node, trials: Trials) -> None:
    """A size that no trial changes, such as a head's, is a constant."""
    if reads_size(node, trials):
        entries = trials.entries(node.outputs[0])
        if entries is not None and all(map(is_fixed, entries)):
            trials[node.outputs[0]].kind = Kind.CONSTANT


def _infer(node: ir.Node, trials: Trials) -> list[Facts]:
    if node.op_type == "Constant":
        tensor = stored_tensor(node.outputs[0])
        assert tensor is not None
        return [Facts(Kind.CONSTANT, tensor.dtype, tuple(map(fixed, tensor.shape.numpy())))]
    inputs = [trials[value] for _, value in operands(node)]
    kind = max((facts.kind for facts in inputs), default=Kind.CONSTANT)
    if is_plugin(node):
        return [_plugin_output(node, output, kind, trials) for output in node.outputs]
    if node.op_type in ("Shape", "Size"):
        kind = min(kind, Kind.AUXILIARY)

    guessed = any(facts.guessed for facts in inputs)
    results = [_infer_trial(node, trial, trials) for trial in TRIALS]
    if not all(_is_complete(outputs[0]) for outputs in results):
        if stated := _stated_outputs(node, kind, guessed, trials):
            return stated
        guessed = True
        results = [_run_trial(node, trial, trials) for trial in TRIALS]
    found = []
    for versions in zip(*results, strict=True):
        # Only optional outputs, such as a norm's statistics, are ever left incomplete here.
        complete = [each for each in versions if each and _is_complete(each)] or [
            Operand(inputs[0].dtype, ())
        ]
        if len({len(each.shape) for each in complete}) > 1:
            raise refusal(f"the rank of the output of {describe(node)} changes with the input's size")
        dims = tuple(zip(*(each.shape for each in complete), strict=True))
        found.append(Facts(kind, complete[0].dtype, dims, guessed))
    return found


def _stated_outputs(node: ir.Node, kind: Kind, guessed: bool, trials: Trials) -> list[Facts] | None:
    """What value_info declares, for a node whose parameters are external data that was not loaded."""
    if any(trials[value].kind == Kind.ACTIVATION for value in parameters(node)):
        return None
    if all(trials.value(value, 0) is not None for value in parameters(node)):
        return None
    found = []
    for output in node.outputs:
        if output.dtype is None or (dims := stated_dims(node, output, trials)) is None:
            return None
        found.append(Facts(kind, output.dtype, dims, guessed))
    return found


def _first_parameter(node: ir.Node) -> int:
    return 1 if node.op_type.startswith("Reduce") else _FIRST_PARAMETER.get(node.op_type, len(node.inputs))


def _is_complete(output: Operand | None) -> bool:
    return output is not None and None not in output.shape


def _infer_trial(node: ir.Node, trial: int, trials: Trials) -> list[Operand | None]:
    first = _first_parameter(node)

    def described(index: int, value: ir.Value, doubt: bool) -> Operand:
        facts = trials[value]
        shape: tuple[int | None, ...] = facts.shape(trial)
        if index >= first and (array := trials.value(value, trial)) is not None:
            return Operand(facts.dtype, shape, array.tobytes())
        if doubt and facts.guessed and facts.kind == Kind.ACTIVATION:
            shape = (*shape[:-1], None)
        return Operand(facts.dtype, shape)

    def attempt(doubt: bool) -> list[Operand | None]:
        inputs = tuple(value and described(index, value, doubt) for index, value in enumerate(node.inputs))
        return trials.operators.of(node).infer(inputs)  # type: ignore[arg-type]

    try:
        outputs = attempt(doubt=False)
    except OperatorError as error:
        # The guess at a plugin op's width may be wrong, and a weight may then tell the real one.
        try:
            outputs = attempt(doubt=True)
        except OperatorError:
            raise _misfit(node, trial, str(error), trials) from error
        if not _is_complete(outputs[0]):
            raise _misfit(node, trial, str(error), trials) from error
    if node.op_type == "Reshape" and outputs[0] and _is_complete(outputs[0]):
        before, after = trials[operand(node, 0)].shape(trial), outputs[0].shape
        if math.prod(before) != math.prod(after):  # type: ignore[arg-type]
            raise _misfit(node, trial, f"{list(before)} cannot be reshaped to {list(after)}", trials)
    return outputs


def _run_trial(node: ir.Node, trial: int, trials: Trials) -> list[Operand | None]:
    known = {value: trials.value(value, trial) for _, value in operands(node)}
    if (arrays := trials.run(node, known)) is not None:
        return [Operand(ir.DataType.from_numpy(array.dtype), array.shape) for array in arrays]
    cause = "depends on the tokens, or is not known to onnx"
    for value in parameters(node):
        if known[value] is None and trials[value].kind != Kind.ACTIVATION:
            cause = f"depends on {value.name!r}, whose values are unknown, and value_info does not declare it"
    raise refusal(f"the shape of the output of {describe(node)} {cause}")


def _misfit(node: ir.Node, trial: int, reason: str, trials: Trials) -> UnsupportedModelError:
    failure = f"{describe(node)} fails on {trials.batches[trial]} x {LENGTHS[trial]} tokens ({reason})"
    if any(trials[value].guessed for _, value in operands(node)):
        return refusal(f"{failure}; declare the type and shape of plugin ops' outputs in value_info")
    if "type" in reason.replace("op_type", ""):
        return refusal(f"the model is not valid ONNX: {failure}")
    reads = _reads(node, trials)
    for value, axis in trials.interface.encoder_axes.items():
        if value in reads and "encoder" not in str(value.name):
            return refusal(
                f"{failure}; {value.name!r} was taken for an encoder's input, since its length is "
                f"{declared(value)[axis]} and that of the tokens is {trials.interface.length}"
            )
    return refusal(
        f"the sequence length or the batch size was baked in by tracing: {failure}; "
        "export the model with dynamic axes, and see that it runs at that size"
    )


def _plugin_output(node: ir.Node, output: ir.Value, kind: Kind, trials: Trials) -> Facts:
    """What value_info declares; for the rest, the main input's shape, times a weight matrix if one fits."""
    inputs = [trials[value] for _, value in operands(node)]
    main = max(inputs, key=lambda facts: (facts.kind, len(facts.dims)), default=None)
    likely = list(main.dims) if main else []
    for weight in inputs:
        if weight is not main and likely and len(weight.dims) == 2 and weight.kind == Kind.CONSTANT:
            if main and main.dtype.is_integer() and weight.dtype.is_floating_point():
                return Facts(kind, weight.dtype, (*likely, weight.dims[1]), guessed=True)
            if likely[-1] in weight.dims:
                likely[-1] = weight.dims[1 - weight.dims.index(likely[-1])]
                break

    stated = trials.declarations.dims(output)
    if output.shape is None:
        stated = [None] * len(likely)
    dtype = output.dtype or (main and main.dtype)
    if not dtype or (None in stated and len(stated) != len(likely)):
        raise refusal(f"declare the type and shape of {output.name!r}, from {describe(node)}, in value_info")
    dims = tuple(dim or likely[axis] for axis, dim in enumerate(stated))
    return Facts(kind, dtype, dims, None in stated or any(facts.guessed for facts in inputs))
