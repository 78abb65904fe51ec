"""`Op.jvp`: a direct call of an op's tangent op, with its tensors wired by src/rules."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dlop._core import arrays, infer, rules
from dlop._core.constant import Constant
from dlop._core.errors import ArgumentError, blamed

if TYPE_CHECKING:
    from dlop._native import Form


def _spell(given: infer.TensorType | None) -> str:
    if given is None:
        return "None"
    return f"{given.format} {given.dtype}{list(given.shape)}".removeprefix("dense ")


def _spread_tangents(form: "Form", places: rules.Places, given: Sequence[Any]) -> list[Any]:
    tangents: list[Any] = []
    for index, (param, own) in enumerate(zip(form["inputs"], places.ranges, strict=True)):
        value = given[index] if index < len(given) else None
        if value is None or not param["variadic"]:
            tangents += [value] * len(own)
        elif isinstance(value, list | tuple) and len(value) == len(own):
            tangents += value
        else:
            got = len(value) if isinstance(value, list | tuple) else type(value).__name__
            raise ArgumentError(
                f"{form['name']}: 'tangent_{param['name']}' must be a list of {len(own)} arrays; got {got}"
            )
    return tangents


def _check_tangent(op: str, name: str, tangent: Any, wanted: infer.TensorType | None, obstacle: str) -> None:
    if obstacle:
        raise ArgumentError(f"{op}: 'tangent_{name}' must be None, since {obstacle}")
    try:
        given = infer.type_of(tangent)
    except Exception as error:
        raise blamed(error, op, f"tangent_{name}") from error
    if given != wanted:
        raise ArgumentError(
            f"{op}: 'tangent_{name}' must be {_spell(wanted)}, as '{name}' is; got {_spell(given)}"
        )


def _zeros(op: str, name: str, like: Any) -> Any:
    if infer.type_of(like).format != "dense":
        raise ArgumentError(f"{op}: 'tangent_{name}' is required, since '{name}' is sparse")
    return arrays.zeros_like(like._array if isinstance(like, Constant) else like)


def _call(op: Any, tensors: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """Takes and gives tensors by position."""
    places, _ = rules.places(op._handle, 0, len(tensors), 0)
    returned = op(*places.gather(tensors), **named)
    outputs = op._forms[0]["outputs"]
    return rules.spread(outputs, returned if len(outputs) > 1 else [returned])


def jvp(op: Any, source: Any, arguments: Mapping[str, Any], given: Sequence[Any]) -> Any:
    """`arguments` has the inputs and attributes by name, and `given` the tangents of the first inputs.

    `source` is `op` or its twin, whichever has the tangent op.
    """
    name = op.__name__
    call = infer.checked_call(op._handle, op._forms, arguments)
    form: Form = op._forms[call.form]
    if (tangent_name := source._forms[call.form]["tangent"]) is None:
        raise ArgumentError(f"{name}: the op has no tangent op")
    if "out" in arguments:
        raise ArgumentError(f"{name}: jvp takes no 'out'")
    if form["draws"] and arguments.get("key") is None:
        raise ArgumentError(f"{name}: 'key' is required, and must be the one that the forward was given")
    places, output_places = rules.places(op._handle, call.form, len(call.inputs), len(call.outputs))
    wiring = rules.Wiring(source._handle, call.form, len(call.inputs), len(call.outputs), tangent=True)
    inputs = rules.spread(
        form["inputs"], [arguments.get(p["name"], () if p["variadic"] else None) for p in form["inputs"]]
    )
    tangents = _spread_tangents(form, places, given)
    for at, tangent in enumerate(tangents):
        if tangent is not None:
            _check_tangent(name, places.params[at]["name"], tangent, call.inputs[at], wiring.obstacle(at))

    sources = wiring.sources
    results = op._results(**arguments) if any(role == "output" for role, _, _ in sources) else []
    for role, at, optional in sources:
        if role == "tangent" and not optional and tangents[at] is None and inputs[at] is not None:
            tangents[at] = _zeros(name, places.params[at]["name"], inputs[at])
    by_role = {"input": inputs, "output": results, "tangent": tangents}
    tangent_op = source._library[tangent_name]
    attributes = [form["attributes"][index] for index in wiring.attributes]
    named = {each["name"]: arguments.get(each["name"], each["default"]) for each in attributes}
    if tangent_op._forms[0]["draws"]:
        named["key"] = arguments.get("key")
    made = _call(tangent_op, [by_role[role][at] for role, at, _ in sources], named)

    # A tangent op that is not given the input with the whole `...` leaves its results to be broadcast.
    written = wiring.written
    types = call.outputs + [call.inputs[at] for at in written]
    params = output_places.params + [places.params[at] for at in written]
    moved: list[Any] = [None] * len(types)
    for at, tangent in zip(wiring.targets, made, strict=True):
        if tangent is not None and (whole := types[at]) is not None:
            is_short = params[at]["batched"] and tuple(tangent.shape) != whole.shape
            moved[at] = arrays.stretched(tangent, whole.shape) if is_short else tangent

    after: list[Any] = [None] * len(inputs)
    for at, tangent in zip(written, moved[len(call.outputs) :], strict=True):
        after[at] = tangent
    names = {output["name"] for output in tangent_op._forms[0]["outputs"]}
    writes = [
        value
        for param, value in zip(form["inputs"], places.gather(after), strict=True)
        if param["mut"] and f"tangent_new_{param['name']}" in names
    ]
    return rules.returned(output_places.shown(moved) + writes)
