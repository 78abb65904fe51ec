"""A Python function's syntax tree, the names that it sees, and errors that point into it."""

import ast
import builtins
import contextlib
import functools
import linecache
from collections.abc import Iterator
from types import FunctionType

from dlop._elementwise._terms import Unsupported
from dlop._errors import Error


@functools.lru_cache(maxsize=4)
def _definitions_in(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """By name and first line, which is that of the first decorator."""
    found = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef))
    return {
        (node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])): node
        for node in found
    }


class Definition:
    def __init__(self, function: FunctionType) -> None:
        self.function = function
        code = function.__code__
        linecache.checkcache(code.co_filename)
        self._lines = linecache.getlines(code.co_filename, function.__globals__)
        try:
            self.tree = _definitions_in("".join(self._lines))[code.co_name, code.co_firstlineno]
        except (KeyError, SyntaxError):
            raise Error(
                f"{code.co_filename}:{code.co_firstlineno}: cannot read the source of {code.co_name}; an "
                "elementwise function is a plain 'def', in a file or a notebook"
            ) from None

    def is_local(self, name: str) -> bool:
        code = self.function.__code__
        return name in code.co_varnames or name in code.co_cellvars

    def outer(self, name: str) -> object:
        """What a name that is not local stands for now."""
        function = self.function
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        with contextlib.suppress(KeyError, ValueError):
            if name in cells:
                return cells[name].cell_contents
            return (function.__globals__ if name in function.__globals__ else vars(builtins))[name]
        raise Unsupported(f"'{name}' is not defined yet")

    @contextlib.contextmanager
    def blaming(self, node: ast.stmt | ast.expr | ast.arg) -> Iterator[None]:
        try:
            yield
        except Unsupported as reason:
            line = self._lines[node.lineno - 1].rstrip().encode()
            end = node.end_col_offset if node.end_lineno == node.lineno else None
            before, marked = line[: node.col_offset].decode().lstrip(), line[node.col_offset : end].decode()
            raise Error(
                f"{self.function.__code__.co_filename}:{node.lineno}: in {self.tree.name}: {reason}\n"
                f"    {line.decode().lstrip()}\n    {' ' * len(before)}{'^' * len(marked)}"
            ) from None
