"""Signatures as PyTorch's schemas. bridges/torch/call.h reads a primitive's arguments in this order."""

import math
from collections.abc import Container
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from dlop._native import Attribute, Form, Param


def _input(param: "Param", position: int) -> str:
    alias = f"(a{position}!)" if param["mut"] else ""
    return f"Tensor{alias}{'[]' if param['variadic'] else '?' if param['optional'] else ''} {param['name']}"


def _type(attribute: "Attribute") -> str:
    return ("ScalarType" if attribute["type"] == "dtype" else attribute["type"]) + "?" * attribute["optional"]


def default_text(attribute: "Attribute") -> str | None:
    """None if there is no default, or none that every version of PyTorch reads back as it was."""
    value: Any = attribute["default"]
    if value is None or attribute["type"] in ("dtype", "str[]", "bool[]"):
        return None
    if attribute["type"] == "str":
        return f'"{value}"' if value.isascii() and value.isidentifier() else None
    is_list = attribute["type"].endswith("[]")
    return (
        repr(list(value) if is_list else value)
        if all(map(math.isfinite, value if is_list else [value]))
        else None
    )


def _parameters(form: "Form") -> list[str]:
    """PyTorch lets no required parameter follow a default, so such a one defaults to None instead.

    So does one whose default has no spelling. The public operator fills in or refuses those.
    """
    parameters: list[str] = []
    optional = False
    for position, param in enumerate(form["inputs"]):
        required = not param["optional"] and not optional
        if not param["optional"] and optional and param["variadic"]:
            parameters.append(_input(param, position))  # a list may follow a default
            continue
        optional |= param["optional"]
        parameters.append(_input({**param, "optional": optional}, position) + ("" if required else "=None"))
    for attribute in form["attributes"]:
        optional |= not attribute["required"]
        if (default := default_text(attribute)) is not None:
            parameters.append(f"{_type(attribute)} {attribute['name']}={default}")
        else:
            kind = _type(attribute).removesuffix("?") + "?" * optional
            parameters.append(f"{kind} {attribute['name']}{'=None' * optional}")
    return parameters


def _returns(types: list[str]) -> str:
    return types[0] if len(types) == 1 else f"({', '.join(types)})"


def is_its_own_primitive(form: "Form") -> bool:
    """Whether users can call the primitive itself, since it has nothing to hide or fill in."""
    kept = [parameter.partition("=")[0] for parameter in _parameters(form)] == _primitive_parameters(form)
    return kept and not any(param["saved"] for param in form["outputs"])


def _primitive_parameters(form: "Form", changing: Container[int] = ()) -> list[str]:
    parameters = [_input(param, position) for position, param in enumerate(form["inputs"])]
    for at, attribute in enumerate(form["attributes"]):
        kind = _type(attribute)
        kind = kind.replace("int", "SymInt").replace("float", "Tensor") if at in changing else kind
        parameters.append(f"{kind} {attribute['name']}")
    if form["draws"]:
        parameters += ["Tensor key", "int key_first"]
    if any(param["optional"] for param in form["outputs"]):
        parameters.append("int out")  # no signature may use this name
    return parameters


def primitive(form: "Form", numbered: bool = False, changing: Container[int] = ()) -> str:
    parameters = ["int _dlop_kernel"] * numbered + _primitive_parameters(form, changing)
    returns = ["Tensor[]" if param["variadic"] else "Tensor" for param in form["outputs"]]
    return f"({', '.join(parameters)}) -> {_returns(returns)}"


def public(form: "Form") -> str:
    parameters = _parameters(form) + (["*", "int[]? key=None"] if form["draws"] else [])
    returns = [
        "Tensor[]" if param["variadic"] else "Tensor?" if param["optional"] else "Tensor"
        for param in form["outputs"]
        if not param["saved"]
    ]
    return f"({', '.join(parameters)}) -> {_returns(returns)}"


def tags(forms: list["Form"]) -> list[torch.Tag]:
    outputs = [param for form in forms for param in form["outputs"]]
    dynamic = any(param["data_dependent"] for param in outputs)
    wanted = {
        torch.Tag.pt2_compliant_tag: True,
        torch.Tag.needs_exact_strides: True,  # since the outputs' follow from them
        torch.Tag.dynamic_output_shape: dynamic,
        torch.Tag.cudagraph_unsafe: dynamic or any(form["synchronizes"] for form in forms),
    }
    return [tag for tag, applies in wanted.items() if applies]
