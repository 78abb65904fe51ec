"""Runs a function's syntax tree on terms. It follows both sides of a branch, and unrolls loops and calls."""

import ast
import contextlib
import inspect
import types
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from dlop._core.errors import Error
from dlop._generated import _cpp, _numpy, _operations, _terms
from dlop._generated._definition import Definition, is_function
from dlop._generated._terms import Scalar, Term, Unsupported, Value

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
    definition: Definition = field(compare=False)  # the vjp's


class Inlinable:
    """An object that stands for a function, which others may call."""

    def __init__(self, definition: Definition, by_element: bool, own_vjp: OwnVjp | None) -> None:
        self.__wrapped__ = definition.function
        self._definition = definition
        self._by_element = by_element
        self._own_vjp = own_vjp


@dataclass
class Job:
    """What all the calls within one function share."""

    label: str
    has_rows: bool = False
    sizes: Collection[str] = ()  # the names that a row function's signature has in its shapes
    by_element: bool = False  # whether an elementwise function is being read for a row function
    namespaces: dict[OwnVjp, str] = field(default_factory=dict)
    steps: int = 0
    nesting: int = 0
    # The serials of the terms that each piece of code made. An inner piece comes before those around it.
    origins: list[tuple[range, Definition, ast.stmt | ast.expr]] = field(default_factory=list)

    @property
    def has_arrays(self) -> bool:
        """Whether the code being read would get NumPy's values, and not Python's floats."""
        return self.has_rows and not self.by_element

    @contextlib.contextmanager
    def reading(self, definition: Definition, node: ast.stmt | ast.expr) -> Iterator[None]:
        with definition.blaming(node):
            self.steps += 1
            self.nesting += 1
            if self.steps > MAX_STEPS:
                raise Unsupported(f"unrolling its loops and calls takes more than {MAX_STEPS:,} steps")
            if self.nesting > MAX_NESTING:
                raise Unsupported(f"its calls, branches and expressions nest more than {MAX_NESTING} deep")
            first = _terms.next_serial()
            yield
            self.origins.append((range(first, _terms.next_serial()), definition, node))
            self.nesting -= 1

    @contextlib.contextmanager
    def blaming(self, term: Term | None, otherwise: Definition) -> Iterator[None]:
        """Points a refusal at the code that made the term."""
        try:
            yield
        except Unsupported:
            found = (each[1:] for each in self.origins if term is not None and term.serial in each[0])
            definition, node = next(found, (otherwise, otherwise.tree.body[-1]))
            with definition.blaming(node):
                raise

    def inline(self, callee: OwnVjp, value: Value, arguments: Mapping[str, Value]) -> Value:
        """`value`, with the author's derivative. Each output has its own share of that."""
        given = [*arguments.values()]
        inputs, attributes = given[: callee.num_inputs], given[callee.num_inputs :]
        names = inspect.signature(callee.definition.function, follow_wrapped=False).parameters
        results = []
        for at, result in enumerate(value if isinstance(value, tuple) else (value,)):
            seed = _terms.call("seed", result)
            grads = [seed if other == at else 0.0 for other in range(callee.num_outputs)]
            shares = evaluate(
                callee.definition, dict(zip(names, inputs + grads + attributes, strict=True)), self
            )
            pull = seed
            for argument, share in zip(
                inputs, shares if isinstance(shares, tuple) else (shares,), strict=True
            ):
                pull = _terms.call("pull", argument, share, pull)
            results.append(_terms.call("own_vjp", result, seed, pull))
        return tuple(results) if isinstance(value, tuple) else results[0]

    def call(self, callee: OwnVjp, arguments: Sequence[Value]) -> Value:
        space = self.namespaces.setdefault(callee, f"{self.label}_callee{len(self.namespaces)}")
        results = _terms.call(f"with_vjp<{space}::function, {space}::vjp>", *arguments)
        results.num_operations += callee.num_operations
        if callee.num_outputs == 1:
            return results
        return tuple(Term(f"[{i}]", (results,), _terms.Binding.SUFFIX) for i in range(callee.num_outputs))


def _share(value: Value) -> None:
    if isinstance(value, Term):
        value.is_shared = True
    for each in value if isinstance(value, tuple) else ():
        _share(each)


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
    with definition.blaming(definition.tree):
        if not definition.is_current:
            raise Unsupported("its file has changed since it was defined; import the module again")
    return result


def results_of(definition: Definition, arguments: Mapping[str, Value], job: Job) -> list[Scalar]:
    with definition.blaming(definition.tree):
        try:
            value = evaluate(definition, arguments, job)
        except RecursionError:
            raise Unsupported("its calls, branches and expressions nest too deep") from None
        results = [_terms.real(item) for item in (value if isinstance(value, tuple) else [value])]
        if not results:
            raise Unsupported("it must return at least one value")
        _cpp.count_operations(results)
        return results


@dataclass
class _Reader:
    definition: Definition
    variables: ChainMap[str, Value]  # the first map holds what the innermost branch has assigned
    job: Job

    def _unsupported(self, node: ast.AST) -> Unsupported:
        kind = "a row" if self.job.has_rows else "an elementwise"
        return Unsupported(f"{_NAMES.get(type(node), 'this')} is not supported in {kind} function")

    def _uncallable(self, node: ast.Call) -> Unsupported:
        name = ast.unparse(node.func)
        advice = _numpy.advice(name.rpartition(".")[2], self.job.has_arrays)
        return Unsupported(f"cannot call {name}; {advice}")

    def _outer_constant(self, node: ast.expr) -> Value:
        try:
            found = self.definition.outer(node)
        except Unsupported as reason:
            if isinstance(node, ast.Name) and node.id in self.job.sizes:
                raise Unsupported(f"{reason}; for a size of the signature, take a row's len()") from None
            raise
        return _operations.constant(found)

    def _condition(self, value: Value) -> Term | bool:
        if _terms.is_row(value) and not self.job.by_element:
            raise Unsupported("a row is neither true nor false; use np.where, '&', '|', np.any or np.all")
        return _terms.truth(value)

    def _operate(self, sign: ast.operator, a: Value, b: Value) -> Value:
        if self.job.has_arrays and isinstance(sign, ast.Add):
            return _numpy.add(a, b)
        return _numpy.broadcast(_operations.operate(sign, a, b), (a, b))

    def block(self, statements: Sequence[ast.stmt]) -> Exits:
        exits: Exits = []
        for statement in statements:
            with self.job.reading(self.definition, statement):
                exits += self._statement(statement)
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
                if _terms.is_shared(operands[0]) and not self.job.by_element:
                    raise Unsupported(
                        "in NumPy this would change an argument, or another name's row; assign a new row"
                    )
                self._assign(node.target, self._operate(node.op, *operands))
            case ast.Pass() | ast.AnnAssign() | ast.Expr(value=ast.Constant()):
                pass
            case _:
                raise self._unsupported(node)
        return []

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name) and self.definition.is_local(target.id):
            self.variables[target.id] = value
            if isinstance(value, Term) and value.name is None:
                value.name = target.id
            elif isinstance(value, Term):
                value.is_shared |= value.name != target.id
            else:
                _share(value)
        elif not isinstance(target, ast.Tuple):
            raise Unsupported("only a local variable can be assigned")
        elif not isinstance(value, tuple) or len(value) != len(target.elts):
            raise Unsupported(f"expected {len(target.elts)} values to unpack")
        else:
            for part, item in zip(target.elts, value, strict=True):
                self._assign(part, item)

    def _branch(self, node: ast.If) -> Exits:
        condition = self._condition(self.value(node.test))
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
        with self.job.reading(self.definition, node):
            return self._expression(node)

    def _expression(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant():
                return _operations.constant(node.value)
            case ast.Name() if self.definition.is_local(node.id):
                if node.id not in self.variables:
                    raise Unsupported(f"'{node.id}' is not assigned on every path to here")
                return self.variables[node.id]
            case ast.Attribute(attr="size" | "shape") if self.job.has_rows and not self.definition.is_outer(
                node
            ):
                length = _numpy.length(self.value(node.value))
                return length if node.attr == "size" else (length,)
            case ast.Subscript() if self.job.has_rows:
                return self._subscript(node)
            case ast.Tuple() | ast.List() if self.job.has_rows:
                return tuple([self.value(item) for item in node.elts])
            case ast.BinOp(op=ast.MatMult()) if self.job.has_rows:
                return _numpy.dot(self.value(node.left), self.value(node.right))
            case ast.Attribute() if self.job.has_rows and not self.definition.is_outer(node):
                self.value(node.value)  # which may have a reason of its own
                raise Unsupported(f"a row has 'size' and 'shape' here; got '{node.attr}'")
            case ast.Name() | ast.Attribute():
                return self._outer_constant(node)
            case ast.Tuple():
                return tuple([_terms.scalar(self.value(item)) for item in node.elts])
            case ast.UnaryOp():
                return _operations.operate(node.op, self.value(node.operand))
            case ast.BinOp():
                return self._operate(node.op, self.value(node.left), self.value(node.right))
            case ast.BoolOp():
                return self._logic(node)
            case ast.Compare():
                return self._comparison(node)
            case ast.IfExp():
                condition = self._condition(self.value(node.test))
                if isinstance(condition, Term):
                    return _terms.choose(condition, self.value(node.body), self.value(node.orelse))
                return self.value(node.body if condition else node.orelse)
            case ast.Call():
                return self._call(node)
        raise self._unsupported(node)

    def _optional(self, node: ast.expr | None) -> Value | None:
        return (
            None
            if node is None or (isinstance(node, ast.Constant) and node.value is None)
            else self.value(node)
        )

    def _subscript(self, node: ast.Subscript) -> Value:
        whole = self.value(node.value)
        match node.slice:
            case ast.Tuple(elts=[ast.Slice(), _] | [_, ast.Constant(value=None)]) | ast.Constant(value=None):
                raise Unsupported("a row has one dimension, since the function sees one entry of '...'")
            case ast.Tuple(elts=[ast.Constant(value=types.EllipsisType()), index]) | index:
                if isinstance(index, ast.Slice):
                    return _numpy.part(whole, *map(self._optional, (index.lower, index.upper, index.step)))
                return _numpy.element(whole, self.value(index))

    def _logic(self, node: ast.BoolOp) -> Value:
        result = self.value(node.values[0])
        for operand in node.values[1:]:
            condition = self._condition(result)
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

    def _check_float(self, dtype: ast.expr) -> None:
        """Rows are computed in one type, which the tensors decide."""
        if self.definition.is_outer(dtype):
            if any(self.definition.outer(dtype) is each for each in _numpy.FLOAT_TYPES):
                return
        elif (
            isinstance(dtype, ast.Attribute)
            and dtype.attr == "dtype"
            and not _terms.is_integer(self.value(dtype.value))
        ):
            return
        raise Unsupported(
            f"a dtype must be float, np.float32, np.float64 or a float row's; got {ast.unparse(dtype)}. "
            "Each result is converted to its dtype in the signature"
        )

    def _call_numpy(self, function: Callable[..., Value], node: ast.Call, *first: Value) -> Value:
        positional, named = [*first, *map(self._optional, node.args)], {}
        for keyword in node.keywords:
            if keyword.arg == "dtype":
                self._check_float(keyword.value)
                positional = [_numpy.as_float(x) if isinstance(x, Term) else x for x in positional]
            else:
                named[str(keyword.arg)] = self._optional(keyword.value)
        result = _numpy.run(function, ast.unparse(node.func), positional, named)
        return result if len(named) == len(node.keywords) else _numpy.as_float(result)

    def _method(self, node: ast.Call, method: ast.Attribute) -> Value:
        owner = self.value(method.value)
        if method.attr == "astype":
            if len(node.args) != 1 or node.keywords:
                raise Unsupported("astype takes only a dtype here")
            self._check_float(node.args[0])
            return _numpy.as_float(owner)
        if method.attr not in _numpy.METHODS:
            raise Unsupported(
                f"a row has the methods astype, {', '.join(_numpy.METHODS)} here; got '{method.attr}'"
            )
        return self._call_numpy(_numpy.METHODS[method.attr], node, owner)

    def _call(self, node: ast.Call) -> Value:
        if isinstance(node.func, ast.Attribute) and not self.definition.is_outer(node.func):
            if not self.job.has_rows:
                raise self._uncallable(node)
            return self._method(node, node.func)
        function, name = self.definition.outer(node.func), ast.unparse(node.func)
        if known := _numpy.find(_numpy.OF_ROWS if self.job.has_arrays else _numpy.OF_ELEMENTS, function):
            return self._call_numpy(known, node)
        own_vjp, scope, by_element = None, self.definition, False
        if isinstance(function, Inlinable):
            own_vjp, scope, by_element = function._own_vjp, function._definition, function._by_element
            function = function.__wrapped__
        is_numpy = str(getattr(function, "__module__", "")).startswith("numpy")
        if (
            not callable(function)
            or is_numpy
            or not (is_function(function) or _operations.is_known(function))
        ):
            raise self._uncallable(node)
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
        given = {parameter: given[parameter] for parameter in signature.parameters}
        varying = [isinstance(each, Term) and each.varies for each in given.values()]
        own_vjp = own_vjp if any(varying) else None
        if own_vjp is not None and any(varying[own_vjp.num_inputs :]):
            raise Unsupported("an attribute of a function with its own vjp must not depend on an input")
        if own_vjp is not None and not self.job.has_rows:
            return self.job.call(own_vjp, [*given.values()])
        if not by_element:
            _share(tuple(given.values()))
        outside, self.job.by_element = self.job.by_element, self.job.by_element or by_element
        try:
            value = evaluate(scope.callee(function), given, self.job)
            value = value if own_vjp is None else self.job.inline(own_vjp, value, given)
            self.job.by_element = outside
            return _numpy.broadcast(value, [*given.values()]) if by_element else value
        except Error as error:
            if function.__code__.co_filename == self.definition.file:
                raise
            raise Error(f"{error}\n{self.definition.file}:{node.lineno}: {name} is called here") from None
