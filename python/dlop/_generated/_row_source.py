"""The source of a plugin, from a row function and its signature. src/expr does all but read the Python."""

import inspect

from dlop import _native
from dlop._core.errors import ArgumentError
from dlop._generated import _cpp, _reader, _terms
from dlop._generated._definition import Definition
from dlop._generated._terms import Scalar, Term, Unsupported


def _check_parameters(definition: Definition, declared: dict[str, float | None]) -> None:
    """`declared` has the default of each of the signature's parameters."""
    own = inspect.signature(definition.function, follow_wrapped=False).parameters.values()
    names = ["*" * (each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)) + each.name for each in own]
    if names != [*declared]:
        raise Unsupported(
            f"it must take ({', '.join(declared)}), as its signature says; got ({', '.join(names)})"
        )
    for each in own:
        if each.default is not each.empty and each.default != declared[each.name]:
            wanted = "no default" if declared[each.name] is None else f"the default {declared[each.name]}"
            raise Unsupported(
                f"'{each.name}' must have {wanted}, as its signature says; got {each.default!r}"
            )


class RowSource:
    def __init__(self, definition: Definition, signature: str) -> None:
        with definition.blaming(definition.tree):
            try:
                self._recording = _native.Recording(signature)
            except ArgumentError as error:
                raise Unsupported(str(error)) from None
            parameters = self._recording.parameters
            _check_parameters(definition, {name: default for name, _, _, default in parameters})
        self.name = self._recording.name
        self._nodes: dict[Term, int] = {}
        arguments = {}
        for at, (name, kind, is_row, _) in enumerate(parameters):
            term = Term(name, name=name, is_row=is_row, is_shared=True, is_integer=kind != "float")
            term.varies = at < self._recording.num_inputs and kind == "float"
            self._nodes[term] = len(self._nodes)
            arguments[name] = _terms.compare("!=", term, 0) if kind == "bool" else term
        self._job = _reader.Job("function", has_rows=True, sizes=self._recording.sizes)
        results = _reader.results_of(definition, arguments, self._job)
        self.identity = f"{signature}\n{self._record(definition, results)}"
        self._statement = (
            f"lib.def({_cpp.string_literal(signature)}).extension(DLOP_BODY, DLOP_BODY_VERSION, &body())"
        )
        if domain := self._recording.domain():
            self._statement += f".domain({_cpp.string_literal(domain)})"
        self._doc = definition.function.__doc__

    def _operands(self, values: tuple[Scalar, ...] | list[Scalar]) -> list[int | float]:
        return [self._nodes[each] if isinstance(each, Term) else float(each) for each in values]

    def _record(self, definition: Definition, results: list[Scalar]) -> str:
        """Returns the steps as text, which does not depend on the nodes that they become."""
        places, steps = {term: f"#{at}" for term, at in self._nodes.items()}, []
        for term in _cpp.steps_of(results):
            with self._job.blaming(term, definition):
                try:
                    self._nodes[term] = self._recording.apply(
                        term.spelling.removeprefix("dlop::"), self._operands(term.operands)
                    )
                except ArgumentError as error:
                    raise Unsupported(str(error)) from None
            places[term] = f"#{len(places)}"
            steps.append([term.spelling, *(places[x] if isinstance(x, Term) else x for x in term.operands)])
        with definition.blaming(definition.tree.body[-1]):
            try:
                misfit = self._recording.finish(self._operands(results))
            except ArgumentError as error:
                raise Unsupported(str(error)) from None
        if misfit is not None:
            why, node = misfit
            cause = next((term for term, own in self._nodes.items() if own >= node), None)
            with self._job.blaming(cause, definition):
                raise Unsupported(why)
        return repr([*steps, [places[x] if isinstance(x, Term) else x for x in results]])

    def text(self, library: str, onnx_domain: str | None = None) -> str:
        registered = _cpp.write_library(library, self._statement, self._doc, onnx_domain)
        return f"{self._recording.source()}\n{registered}"
