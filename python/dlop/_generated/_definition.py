"""A Python function's syntax tree, the names that it sees, and errors that point into it."""

import ast
import bisect
import builtins
import contextlib
import dis
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import TypeAlias, TypeGuard, cast

from dlop._core.errors import Error
from dlop._generated._terms import Unsupported

Function: TypeAlias = FunctionType | MethodType


def is_function(given: object) -> TypeGuard[Function]:
    return isinstance(given.__func__ if isinstance(given, MethodType) else given, FunctionType)


@functools.lru_cache(maxsize=4)
def _definitions_in(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """By name and first line, which is that of the first decorator."""
    found = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef))
    return {
        (node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])): node
        for node in found
    }


@functools.lru_cache(maxsize=4)
def _code_in(text: str) -> dict[tuple[str, int], CodeType]:
    with warnings.catch_warnings(action="ignore"):
        found = [compile(text, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)]
    for code in found:
        found += [each for each in code.co_consts if isinstance(each, CodeType)]
    return {(code.co_name, code.co_firstlineno): code for code in found}


def _meaning(code: CodeType) -> list[object]:
    """Its instructions, but for how it calls a module's function, which depends on the code around it."""
    steps = [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    offsets = [each.offset for each in steps]
    return [code.co_varnames] + [
        (
            each.opname.replace("LOAD_METHOD", "LOAD_ATTR"),
            bisect.bisect_left(offsets, each.argval)
            if each.opcode in dis.hasjrel
            else isinstance(each.argval, CodeType) or repr(each.argval),
        )
        for each in steps
    ]


class Definition:
    """It keeps what it has looked up, so the function means the same whenever another inlines it."""

    def __init__(self, function: Function, known: "dict[Function, Definition] | None" = None) -> None:
        self.function = function
        self._known = {} if known is None else known
        self._known[function] = self
        self._looked_up: dict[ast.expr, object] = {}
        self._plain = cast(FunctionType, getattr(function, "__func__", function))
        code = function.__code__
        self.file = code.co_filename
        self._bound = (
            dict.fromkeys(code.co_varnames[:1], function.__self__) if isinstance(function, MethodType) else {}
        )
        linecache.checkcache(code.co_filename)
        self._lines = linecache.getlines(code.co_filename, self._plain.__globals__)
        try:
            self.tree = _definitions_in("".join(self._lines))[code.co_name, code.co_firstlineno]
        except (KeyError, SyntaxError):
            raise Error(
                f"{code.co_filename}:{code.co_firstlineno}: cannot read the source of {code.co_name}; a "
                "generated op's function is a plain 'def', in a file or a notebook"
            ) from None
        self._locals = {*code.co_varnames, *code.co_cellvars} - self._bound.keys()

    @functools.cached_property
    def is_current(self) -> bool:
        """Whether the text that was read is what the function was made from."""
        code = self.function.__code__
        return _meaning(_code_in("".join(self._lines))[code.co_name, code.co_firstlineno]) == _meaning(code)

    def callee(self, function: Function) -> "Definition":
        return self._known.get(function) or Definition(function, self._known)

    def is_local(self, name: str) -> bool:
        return name in self._locals

    def is_outer(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Attribute):
            return self.is_outer(node.value)
        return isinstance(node, ast.Name) and not self.is_local(node.id)

    def outer(self, node: ast.expr) -> object:
        """What a name that is not local, or an attribute of one, stands for."""
        if node not in self._looked_up:
            self._looked_up[node] = self._look_up(node)
        return self._looked_up[node]

    def _look_up(self, node: ast.expr) -> object:
        if isinstance(node, ast.Name) and not self.is_local(node.id):
            return self._bound[node.id] if node.id in self._bound else self._outer_name(node.id)
        if not isinstance(node, ast.Attribute):
            raise Unsupported(f"'{ast.unparse(node)}' is a number, with no attributes, and cannot be called")
        try:
            return getattr(self._look_up(node.value), node.attr)
        except AttributeError as error:
            raise Unsupported(str(error)) from None

    def _outer_name(self, name: str) -> object:
        function = self._plain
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
                f"{self.file}:{node.lineno}: in {self.tree.name}: {reason}\n"
                f"    {line.decode().lstrip()}\n    {' ' * len(before)}{'^' * len(marked)}"
            ) from None
