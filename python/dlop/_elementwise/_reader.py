"""Runs a function's syntax tree on terms. It follows both sides of a branch, and unrolls loops and calls."""

import ast
import inspect
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from dlop._core.errors import Error
from dlop._elementwise import _operations, _terms
from dlop._elementwise._definition import Definition, is_function
from dlop._elementwise._terms import Term, Unsupported, Value

MAX_STEPS = 100_000
MAX_NESTING = 200

# The returns that code may reach, each with its condition. The first whose condition holds is the one taken.
Exits: TypeAlias = list[tuple[Term | bool, Value]]

_NAMES = {
    ast.Assert: "'assert'", ast.Break: "'break'", ast.Continue: "'continue'", ast.Raise: "'raise'",
    ast.Try: "'try'", ast.While: "'while'", ast.With: "'with'", ast.Subscript: "indexing", ast.List: "a list",
    ast.Expr: "a statement with no result", ast.FunctionDef: "a nested function", ast.Lambda: "a lambda",
}  # fmt: skip


@dataclass(frozen=True)
class OwnVjp:
    """A function whose author has supplied its derivative."""

    lambdas: str  # the C++ that defines `function` and `vjp`
    num_inputs: int
    num_outputs: int
    num_operations: int  # of both


class Inlinable:
    """An object that stands for a scalar function, which others may call."""

    def __init__(self, definition: Definition, own_vjp: OwnVjp | None) -> None:
        self.__wrapped__ = definition.function
        self._definition = definition
        self._own_vjp = own_vjp


@dataclass
class Job:
    """What all the calls within one function share."""

    label: str
    namespaces: dict[OwnVjp, str] = field(default_factory=dict)
    steps: int = 0
    nesting: int = 0

    def call(self, callee: OwnVjp, arguments: Sequence[Value]) -> Value:
        if any(isinstance(each, Term) and each.varies for each in arguments[callee.num_inputs :]):
            raise Unsupported("an attribute of a function with its own vjp must not depend on an input")
        space = self.namespaces.setdefault(callee, f"{self.label}_callee{len(self.namespaces)}")
        results = _terms.call(f"with_vjp<{space}::function, {space}::vjp>", *arguments)
        results.num_operations += callee.num_operations
        if callee.num_outputs == 1:
            return results
        return tuple(Term(f"[{i}]", (results,), _terms.Binding.SUFFIX) for i in range(callee.num_outputs))


def _unsupported(node: ast.AST) -> Unsupported:
    return Unsupported(f"{_NAMES.get(type(node), 'this')} is not supported in an elementwise function")


def _always(exits: Exits) -> bool:
    return bool(exits) and exits[-1][0] is True


def evaluate(definition: Definition, arguments: Mapping[str, Value], job: Job) -> Value:
    exits = _Reader(definition, ChainMap(dict(arguments)), job).block(definition.tree.body)
    with definition.blaming(definition.tree.body[-1]):
        if not _always(exits):
            raise Unsupported("the function can end without returning a value")
        result = exits[-1][1]
        for condition, value in reversed(exits[:-1]):
            result = _terms.choose(condition, value, result)
        return result


@dataclass
class _Reader:
    definition: Definition
    variables: ChainMap[str, Value]  # the first map holds what the innermost branch has assigned
    job: Job

    def _enter(self) -> None:
        self.job.steps += 1
        self.job.nesting += 1
        if self.job.steps > MAX_STEPS:
            raise Unsupported(f"unrolling its loops and calls takes more than {MAX_STEPS:,} steps")
        if self.job.nesting > MAX_NESTING:
            raise Unsupported(f"its calls, branches and expressions nest more than {MAX_NESTING} deep")

    def block(self, statements: Sequence[ast.stmt]) -> Exits:
        exits: Exits = []
        for statement in statements:
            with self.definition.blaming(statement):
                self._enter()
                exits += self._statement(statement)
                self.job.nesting -= 1
            if _always(exits):
                break
        return exits

    def _statement(self, node: ast.stmt) -> Exits:
        match node:
            case ast.Return(value=None):
                raise Unsupported("'return' needs a value")
            case ast.Return(value=ast.expr() as returned):
                return [(True, self.value(returned))]
            case ast.If():
                return self._branch(node)
            case ast.For():
                return self._loop(node)
            case ast.Assign():
                value = self.value(node.value)
                for target in node.targets:
                    self._assign(target, value)
            case ast.AnnAssign(value=ast.expr() as assigned):
                self._assign(node.target, self.value(assigned))
            case ast.AugAssign():
                operands = self.value(node.target), self.value(node.value)
                self._assign(node.target, _operations.operate(node.op, *operands))
            case ast.Pass() | ast.AnnAssign() | ast.Expr(value=ast.Constant()):
                pass
            case _:
                raise _unsupported(node)
        return []

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name) and self.definition.is_local(target.id):
            self.variables[target.id] = value
            if isinstance(value, Term) and value.name is None:
                value.name = target.id
        elif not isinstance(target, ast.Tuple):
            raise Unsupported("only a local variable can be assigned")
        elif not isinstance(value, tuple) or len(value) != len(target.elts):
            raise Unsupported(f"expected {len(target.elts)} values to unpack")
        else:
            for part, item in zip(target.elts, value, strict=True):
                self._assign(part, item)

    def _branch(self, node: ast.If) -> Exits:
        condition = _terms.truth(self.value(node.test))
        if not isinstance(condition, Term):
            return self.block(node.body if condition else node.orelse)
        taken, other = (_Reader(self.definition, self.variables.new_child(), self.job) for _ in range(2))
        then, otherwise = taken.block(node.body), other.block(node.orelse)
        if _always(then):
            self.variables.update(other.variables.maps[0])
            return [(_terms.both(condition, when), value) for when, value in then] + otherwise
        if _always(otherwise):
            self.variables.update(taken.variables.maps[0])
            return [
                (_terms.both(_terms.negation(condition), when), value) for when, value in otherwise
            ] + then
        for name in {**taken.variables.maps[0], **other.variables.maps[0]}:
            if name in taken.variables and name in other.variables:
                merged = _terms.choose(condition, taken.variables[name], other.variables[name])
                self._assign(ast.Name(name), merged)
        return [(_terms.both(condition, when), value) for when, value in then] + [
            (_terms.both(_terms.negation(condition), when), value) for when, value in otherwise
        ]

    def _loop(self, node: ast.For) -> Exits:
        over = node.iter
        with self.definition.blaming(over):
            if (
                not isinstance(over, ast.Call)
                or self.definition.outer(over.func) is not range
                or over.keywords
            ):
                raise Unsupported("a loop must be over a range")
            bounds = [self.value(bound) for bound in over.args]
            integers = [bound for bound in bounds if isinstance(bound, int)]
            if len(integers) != len(bounds) or not 1 <= len(bounds) <= 3 or integers[2:] == [0]:
                raise Unsupported("a range needs one to three constant ints, and a step other than 0")
        exits: Exits = []
        for index in range(*integers):
            self._assign(node.target, index)
            exits += self.block(node.body)
            if _always(exits):
                return exits
        return exits + self.block(node.orelse)

    def value(self, node: ast.expr) -> Value:
        with self.definition.blaming(node):
            self._enter()
            value = self._expression(node)
            self.job.nesting -= 1
            return value

    def _expression(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant():
                return _operations.constant(node.value)
            case ast.Name() if self.definition.is_local(node.id):
                if node.id not in self.variables:
                    raise Unsupported(f"'{node.id}' is not assigned on every path to here")
                return self.variables[node.id]
            case ast.Name() | ast.Attribute():
                return _operations.constant(self.definition.outer(node))
            case ast.Tuple():
                return tuple([_terms.scalar(self.value(item)) for item in node.elts])
            case ast.UnaryOp():
                return _operations.operate(node.op, self.value(node.operand))
            case ast.BinOp():
                return _operations.operate(node.op, self.value(node.left), self.value(node.right))
            case ast.BoolOp():
                return self._logic(node)
            case ast.Compare():
                return self._comparison(node)
            case ast.IfExp():
                condition = _terms.truth(self.value(node.test))
                if isinstance(condition, Term):
                    return _terms.choose(condition, self.value(node.body), self.value(node.orelse))
                return self.value(node.body if condition else node.orelse)
            case ast.Call():
                return self._call(node)
        raise _unsupported(node)

    def _logic(self, node: ast.BoolOp) -> Value:
        result = self.value(node.values[0])
        for operand in node.values[1:]:
            condition = _terms.truth(result)
            if condition is isinstance(node.op, ast.Or):
                break
            other = self.value(operand)
            sides = (result, other) if isinstance(node.op, ast.Or) else (other, result)
            result = _terms.choose(condition, *sides)
        return result

    def _comparison(self, node: ast.Compare) -> Value:
        result: Term | bool = True
        left = self.value(node.left)
        for sign, operand in zip(node.ops, node.comparators, strict=True):
            right = self.value(operand)
            result, left = _terms.both(result, _terms.truth(_operations.operate(sign, left, right))), right
        return result

    def _call(self, node: ast.Call) -> Value:
        function, name = self.definition.outer(node.func), ast.unparse(node.func)
        own_vjp, scope = None, self.definition
        if isinstance(function, Inlinable):
            own_vjp, scope, function = function._own_vjp, function._definition, function.__wrapped__
        if not callable(function) or not (is_function(function) or _operations.is_known(function)):
            raise Unsupported(f"cannot call {name}; use the math module, abs, min, max or a scalar function")
        positional = [self.value(argument) for argument in node.args]
        if not is_function(function):
            if node.keywords:
                raise Unsupported(f"{name} takes no keywords here")
            return _operations.apply(function, positional)

        named = {str(keyword.arg): self.value(keyword.value) for keyword in node.keywords}
        signature = inspect.signature(function, follow_wrapped=False)
        if any(
            each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in signature.parameters.values()
        ):
            raise Unsupported(f"cannot call {name}, which takes *args or **kwargs")
        try:
            given = signature.bind(*positional, **named).arguments
        except TypeError as error:
            raise Unsupported(f"{name}: {error}") from None
        for each in signature.parameters.values():
            if each.name not in given:
                given[each.name] = _operations.constant(each.default)
        if own_vjp is not None and any(isinstance(each, Term) and each.varies for each in given.values()):
            return self.job.call(own_vjp, [given[parameter] for parameter in signature.parameters])
        try:
            return evaluate(scope.callee(function), given, self.job)
        except Error as error:
            if function.__code__.co_filename == self.definition.file:
                raise
            raise Error(f"{error}\n{self.definition.file}:{node.lineno}: {name} is called here") from None
