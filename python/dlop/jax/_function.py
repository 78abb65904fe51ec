"""An op as a function of JAX arrays."""

import inspect
import os
import weakref
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching

from dlop import _bridges
from dlop._core import rules, sparse
from dlop._core.constant import Constant
from dlop._core.errors import ArgumentError, blamed
from dlop.jax import _ffi, _words
from dlop.jax._batching import batch_rule
from dlop.jax._call import Call, Tensors, Traced, dense_form
from dlop.jax._gradients import jvp_rule
from dlop.jax._primitive import bind, call_p
from dlop.library import Library, Op

if TYPE_CHECKING:
    from dlop._native import Form, Param

ad.primitive_jvps[call_p] = jvp_rule
batching.primitive_batchers[call_p] = batch_rule
_run = jax.jit(bind, static_argnums=0, inline=True)
_registered: dict[Library, ModuleType] = {}
# An identity is drawn at random, since an export takes it to other processes.
_identities: weakref.WeakKeyDictionary[Constant, int] = weakref.WeakKeyDictionary()
jax.tree_util.register_static(Constant)


def _array(value: Any) -> jax.Array:
    if isinstance(value, Constant):
        private = value._array
        return _array(
            private
            if isinstance(private, jax.Array | np.ndarray) or sparse.format_of(private) != "dense"
            else jnp.from_dlpack(private)
        )
    if not isinstance(value, jax.Array) and sparse.format_of(value) != "dense":
        raise ArgumentError("must be dense, as XLA's buffers are")
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise ArgumentError(f"must be a JAX or NumPy array; got {type(value).__name__}")
    return jnp.asarray(value)


def _argument(param: "Param", value: Any) -> jax.Array | list[jax.Array] | None:
    if not param["variadic"]:
        return None if value is None else _array(value)
    if not isinstance(value, list | tuple | None):
        raise ArgumentError(f"must be a list of arrays; got {type(value).__name__}")
    return [_array(each) for each in value or ()]


class Function:
    """`op(*inputs, *attributes)`, with `key=` if it is random."""

    def __init__(self, library: Library, op: Op) -> None:
        self._library, self._op = library, op
        self.__name__, self.__qualname__, self.__doc__ = op.__name__, op.__qualname__, op.__doc__
        parameters = [
            parameter.replace(default=parameter.empty) if parameter.name == "key" else parameter
            for parameter in op.__signature__.parameters.values()
            if parameter.name != "out"
        ]
        self.__signature__ = inspect.Signature(parameters, __validate_parameters__=False)
        _ffi.name_of(op)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        form = self._op._forms[dense_form(self._op)]
        try:
            bound = self.__signature__.bind(*positional, **named)
        except TypeError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None
        bound.apply_defaults()
        given = bound.arguments
        values = [self._read(p["name"], _argument, p, given[p["name"]]) for p in form["inputs"]]
        rules.check_lengths(self.__name__, form["inputs"], values)
        inputs = tuple(rules.spread(form["inputs"], values))
        words = [self._read("key", _words.of_key, given["key"])] if form["draws"] else []
        attributes = self._attributes(form, given, words)
        needless = rules.needless_outputs(self._op._handle, dense_form(self._op), 0)
        constants = _constants(form, [given[p["name"]] for p in form["inputs"]])
        # Settled here too, so that a refusal does not come from deep inside JAX.
        call = Call(self._library, self._op, attributes, needless, constants).settled(inputs)
        types = call.result_types(inputs)
        is_pure = form["outputs"] or any(param["mut"] for param in form["inputs"])
        if is_pure and all(each is None for each in types):  # as when its lists are empty
            return _grouped(call, inputs, types)
        return _grouped(call, inputs, _run(call, inputs, _words.joined(words)))

    def _attributes(self, form: "Form", given: dict[str, Any], words: list[jax.Array]) -> dict[str, Any]:
        """Plain values, but for traced numbers, whose words it appends."""
        values, traced = {}, {}
        for attribute in form["attributes"]:
            name, kind = attribute["name"], attribute["type"]
            value = values[name] = given[name]
            leaves = jax.tree.leaves(value)
            is_size = any(map(jax.export.is_symbolic_dim, leaves))
            if not is_size and not any(isinstance(leaf, jax.Array) for leaf in leaves):
                continue
            if is_size and (kind not in ("int", "float") or attribute["role"] == "fixed"):
                raise ArgumentError(
                    f"{self.__name__}: '{name}' is fixed when XLA compiles, so it cannot come from a "
                    f"symbolic size; got {value}"
                )
            if not is_size and (kind not in ("int", "float") or attribute["role"] != "free"):
                why = (
                    "XLA fixes when it compiles"
                    if attribute["role"] == "free"
                    else "the outputs' types may depend on"
                )
                raise ArgumentError(
                    f"{self.__name__}: '{name}' is an attribute that {why}, so it must be a Python value and "
                    "not a JAX array; under jit, list it in static_argnames"
                )
            code, own = self._read(
                name, _words.of_number, f"{self.__name__}: '{name}'", kind, jnp.asarray(value)
            )
            words.append(own)
            values[name], traced[name] = 0, Traced(code, value if is_size and kind == "int" else None)
        return rules.plain_attributes(self._op._handle, values) | traced

    def _read(self, name: str, read: Any, *values: Any) -> Any:
        try:
            return read(*values)
        except Exception as error:
            raise blamed(error, self.__name__, name) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._library, self.__name__)

    def __repr__(self) -> str:
        return f"<dlop op {self.__qualname__}{self.__signature__} for JAX>"


def register(lib: Library) -> ModuleType:
    """Return an object whose attributes are the library's ops, as functions that JAX can trace.

    Registering the same library again returns the same object.
    """
    if _bridges.checked_library(lib) not in _registered:
        ops = ModuleType(lib.__name__, f"The ops of the dlop library {lib.__name__}, for JAX.")
        functions = {op.__name__: Function(lib, op) for op in lib}
        vars(ops).update({name: functions[name] for name in lib.__all__}, __all__=lib.__all__)
        _registered.setdefault(lib, ops)
    return _registered[lib]


def _unpickled(library: Library, name: str) -> Any:
    return getattr(register(library), name)


def _constants(form: "Form", values: list[Any]) -> tuple[tuple[int, int], ...]:
    pairs = zip(form["inputs"], values, strict=True)
    given = [
        None if param["mut"] else each
        for param, value in pairs
        for each in (value or () if param["variadic"] else [value])
    ]
    return tuple(
        (at, _identities.setdefault(value, int.from_bytes(os.urandom(8))))
        for at, value in enumerate(given)
        if isinstance(value, Constant)
    )


def _grouped(call: Call, inputs: Tensors, results: Tensors) -> Any:
    """The outputs that users see, the new value of each `mut` input, and each data-dependent size."""
    ins, outs = call.places(inputs)
    updated = dict(zip(call.written(inputs), results[len(outs.params) :], strict=False))
    written = zip(ins.declared, ins.gather([updated.get(at) for at in range(len(inputs))]), strict=True)
    open_sizes = call.open_sizes(inputs)
    found = zip(open_sizes.items(), results[len(results) - len(open_sizes) :], strict=True)
    sizes = {number: size for (at, (_, number)), size in found if not outs.params[at]["saved"]}
    return rules.returned(
        [*outs.shown(results), *(value for param, value in written if param["mut"]), *sizes.values()]
    )
