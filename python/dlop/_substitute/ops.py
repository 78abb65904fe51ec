"""The ops that a user gives, and what rules one out before any trial."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from dlop._core.errors import ArgumentError
from dlop._core.op import Op
from dlop._generated._function import Generated
from dlop._library import Library
from dlop._substitute.adapter import Call
from dlop._substitute.graph import Region

if TYPE_CHECKING:
    from dlop._native import Param


def ops_of(given: object, function: str) -> list[Op]:
    """Of an op, a generated function, a library or a list. A library's derivatives do not count."""
    if isinstance(given, Op):
        return [given]
    if isinstance(given, Generated):
        return [given._op]
    if isinstance(given, Library):
        forms = [form for op in given for form in op._forms]
        derivatives = {name for form in forms for name in (form["backward"], form["tangent"])}
        return [op for op in given if op.__name__ not in derivatives]
    if isinstance(given, Iterable) and not isinstance(given, str | bytes) and not hasattr(given, "shape"):
        return list(dict.fromkeys(op for each in given for op in ops_of(each, function)))
    raise ArgumentError(
        f"{function}: 'ops' must be an op such as lib.rms_norm, a generated function, a library or a list of "
        f"those; got {type(given).__name__}"
    )


def shown_outputs(op: Op) -> list["Param"]:
    return [param for param in op._forms[0]["outputs"] if not param["saved"]]


def runs_on(op: Op, device: str) -> bool:
    return not {"any", device.partition(":")[0]}.isdisjoint(op._forms[0]["devices"])


def unusable(op: Op) -> str | None:
    """Why the op can replace no region at all."""
    form = op._forms[0]
    params = form["inputs"] + form["outputs"]
    reasons = {
        "draws random numbers": form["draws"] > 0,
        "writes an input": any(param["mut"] for param in params),
        "takes or gives a list": any(param["variadic"] for param in params),
        "takes or gives a sparse tensor": any(param["format"] != "dense" for param in params),
        "has a size that only its kernel knows": any(param["data_dependent"] for param in params),
        "has no input or no output": not form["inputs"] or not shown_outputs(op),
    }
    return next((f"the op {reason}" for reason, holds in reasons.items() if holds), None)


def obstacle(region: Region, call: Call) -> str | None:
    """Why the call cannot stand where the region does, whatever it computes."""
    form, place = call.op._forms[0], region.place
    first, device = region.nodes[0].position, region.outputs[0].device
    if not runs_on(call.op, device):
        return f"the op has no kernel for the device {device}"
    if any(value.device != device for value in region.inputs + region.outputs):
        return "its tensors lie on several devices"
    if any(value.producer and value.producer.position > place.position for value in region.inputs):
        return "one of its results is read before all of its inputs are made"

    trains = any(value.needs_grad for value in region.outputs)
    for at, (param, operand) in enumerate(zip(form["inputs"], call.inputs, strict=True)):
        if operand is None:
            continue
        value = region.inputs[operand.at]
        if trains and value.needs_grad and at not in form["backward_outputs"]:
            return f"the op has no backward for '{param['name']}', which needs a gradient"
        # The op reads an input at another time than the region did, and its backward may read it again.
        last = float("inf") if trains else region.nodes[-1].position
        if any(first < writer.position < last for writer in value.writers):
            return f"something writes the tensor that would be '{param['name']}'"

    made = [value for node in region.nodes for value in node.outputs]
    if any(first < each.position < region.nodes[-1].position for value in made for each in value.writers):
        return "something writes one of its intermediate values"
    shown = shown_outputs(call.op)
    kept = [form["outputs"][at] for role, at in form["backward_inputs"] if role == "output"]
    for value, operand in zip(region.outputs, call.outputs, strict=True):
        if trains and value.writers and shown[operand.at] in kept:
            return (
                f"something writes its result, which the op's backward reads as '{shown[operand.at]['name']}'"
            )
    return None
