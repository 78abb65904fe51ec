"""The source of a plugin, from a scalar function and perhaps its vjp."""

import ast
import inspect
import math
from dataclasses import dataclass

from dlop._generated import _cpp, _operations, _reader
from dlop._generated._definition import Definition
from dlop._generated._terms import Term, Unsupported

_MAX_TENSORS = 64  # inputs and outputs together, since the backward takes both
_MAX_ATTRIBUTES = 64


@dataclass(frozen=True)
class _Lambda:
    text: str
    inputs: list[str]
    attributes: dict[str, str]  # each one's declaration in a signature
    num_outputs: int
    num_operations: int


def _declare_attribute(parameter: inspect.Parameter, annotation: str | None) -> str:
    if parameter.default is parameter.empty:
        return f"{parameter.name}: {annotation or 'float'}"
    default = _operations.constant(parameter.default)
    kind = annotation or ("bool" if isinstance(default, bool) else "float")
    if math.isnan(default) or (kind != "float" and not isinstance(default, int)):
        raise Unsupported(f"the default of '{parameter.name}' must be a number of type {kind}; got {default}")
    return (
        f"{parameter.name}: {kind} = {str({'bool': bool, 'int': int, 'float': float}[kind](default)).lower()}"
    )


def _read_parameters(definition: Definition) -> tuple[list[str], dict[str, str]]:
    inputs: list[str] = []
    attributes: dict[str, str] = {}
    nodes = {node.arg: node for node in ast.walk(definition.tree.args) if isinstance(node, ast.arg)}
    for name, parameter in inspect.signature(definition.function, follow_wrapped=False).parameters.items():
        node = nodes.get(name, definition.tree)
        with definition.blaming(node):
            written = node.annotation if isinstance(node, ast.arg) else None
            annotation = ast.unparse(written).strip("'") if written else None
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise Unsupported("an elementwise function cannot take *args or **kwargs")
            if name == "self":
                raise Unsupported("a method needs its object, as in dlop.elementwise(self.method)")
            if annotation not in (None, "float", "int", "bool"):
                raise Unsupported(f"'{name}' must be a float, an int or a bool; got {annotation}")
            if not name.isascii() or name in ("out", "key"):
                raise Unsupported(f"a parameter's name must be ASCII, and not 'out' or 'key'; got '{name}'")
            is_setting = parameter.kind is parameter.KEYWORD_ONLY or parameter.default is not parameter.empty
            if is_setting or annotation in ("int", "bool"):
                attributes[name] = _declare_attribute(parameter, annotation)
            elif attributes:
                raise Unsupported(f"the input '{name}' must come before the attributes")
            else:
                inputs.append(name)
    return inputs, attributes


def _translate(definition: Definition, cpp_name: str) -> _Lambda:
    inputs, attributes = _read_parameters(definition)
    terms = {name: Term(name, name=name, varies=name in inputs) for name in [*inputs, *attributes]}
    job = _reader.Job(cpp_name)
    with definition.blaming(definition.tree):
        if not inputs:
            raise Unsupported("it needs an input: a float parameter with no default")
        results = _reader.results_of(definition, terms, job)
        num_operations = _cpp.count_operations(results)
        text = _cpp.write_lambda(
            cpp_name, [terms[name] for name in inputs], [terms[name] for name in attributes], results
        )
    callees = [f"namespace {space} {{\n{callee.lambdas}}}\n\n" for callee, space in job.namespaces.items()]
    return _Lambda("".join(callees) + text, inputs, attributes, len(results), num_operations)


def _translate_vjp(definition: Definition, forward: _Lambda) -> _Lambda:
    vjp = _translate(definition, "vjp")
    wanted = len(forward.inputs) + forward.num_outputs, list(forward.attributes), len(forward.inputs)
    with definition.blaming(definition.tree):
        if (len(vjp.inputs), list(vjp.attributes), vjp.num_outputs) != wanted:
            takes = [*forward.inputs, *["grad"] * forward.num_outputs, *forward.attributes.values()]
            raise Unsupported(f"a vjp must take ({', '.join(takes)}) and return {wanted[2]} gradient(s)")
    return vjp


def _signature(name: str, forward: _Lambda) -> str:
    parameters = [*forward.inputs, *forward.attributes]
    for parameter in forward.inputs:
        if f"grad_{parameter}" in parameters:
            raise Unsupported(f"the name 'grad_{parameter}' is kept for the gradient of '{parameter}'")
    stem = "result"
    while any(stem in parameter for parameter in parameters):
        stem += "_"
    outputs = [stem] if forward.num_outputs == 1 else [f"{stem}{i}" for i in range(forward.num_outputs)]
    return f"{name}({', '.join([*forward.inputs, *forward.attributes.values()])}) -> ({', '.join(outputs)})"


class ElementwiseSource:
    def __init__(self, definition: Definition, vjp: Definition | None) -> None:
        forward = _translate(definition, "function")
        self.name = definition.tree.name
        with definition.blaming(definition.tree):
            if not self.name.isascii():
                raise Unsupported("an op's name must be ASCII")
            if len(forward.inputs) + forward.num_outputs > _MAX_TENSORS:
                raise Unsupported(f"it may have at most {_MAX_TENSORS} inputs and outputs together")
            if len(forward.attributes) > _MAX_ATTRIBUTES:
                raise Unsupported(f"it may have at most {_MAX_ATTRIBUTES} attributes")
            signature = _cpp.string_literal(_signature(self.name, forward))
        self._lambdas = forward.text
        self.own_vjp = None
        if vjp is not None:
            backward = _translate_vjp(vjp, forward)
            self._lambdas += "\n" + backward.text
            num_operations = forward.num_operations + backward.num_operations
            self.own_vjp = _reader.OwnVjp(
                self._lambdas, len(forward.inputs), forward.num_outputs, num_operations, vjp
            )
        self._statement = f"dlop::elementwise<{'function, vjp' if vjp else 'function'}>(lib, {signature})"
        self._doc = definition.function.__doc__
        self.identity = self.text(self.name)

    def text(self, library: str, onnx_domain: str | None = None) -> str:
        registered = _cpp.write_library(library, self._statement, self._doc, onnx_domain)
        return f"#include <dlop/elementwise.hpp>\n\n{self._lambdas}\n{registered}"
