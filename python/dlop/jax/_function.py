"""An op as a function of JAX arrays."""

import inspect
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching

from dlop import _bridges
from dlop._core import rules, sparse
from dlop._core.errors import ArgumentError, blamed
from dlop._core.random import Key, checked_key
from dlop.jax import _ffi
from dlop.jax._batching import batch_rule
from dlop.jax._call import Call, Tensors, dense_form
from dlop.jax._gradients import jvp_rule
from dlop.jax._primitive import bind, call_p
from dlop.library import Library, Op

if TYPE_CHECKING:
    from dlop._native import Param

ad.primitive_jvps[call_p] = jvp_rule
batching.primitive_batchers[call_p] = batch_rule
_run = jax.jit(bind, static_argnums=0, inline=True)
_registered: dict[Library, ModuleType] = {}


def _array(value: Any) -> jax.Array:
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


def _key_words(key: Any) -> jax.Array:
    """A seed and an offset, each as two uint32s."""
    if isinstance(key, Key):
        seed, offset, first = checked_key(key)
        if first:
            raise ArgumentError(f"must have first=0, since the sharding decides that; got {first}")
        return jnp.asarray(np.array([seed, offset], np.uint64).view(np.uint32))
    if not isinstance(key, jax.Array | np.ndarray):
        raise ArgumentError(f"must be a JAX key, such as jax.random.key(0); got {key!r}")
    return jnp.pad(jax.random.bits(key, (2,), jnp.uint32), (0, 2))


class Function:
    """`op(*inputs, *attributes)`, with `key=` if it is random. Attributes are static."""

    def __init__(self, library: Library, op: Op) -> None:
        self._library, self._op = library, op
        self.__name__, self.__qualname__, self.__doc__ = op.__name__, op.__qualname__, op.__doc__
        parameters = [
            parameter.replace(default=parameter.empty) if parameter.name == "key" else parameter
            for parameter in op.__signature__.parameters.values()
            if parameter.name != "out"
        ]
        self.__signature__ = inspect.Signature(parameters, __validate_parameters__=False)
        _ffi.add_op(op)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        form = self._op._forms[dense_form(self._op)]
        try:
            bound = self.__signature__.bind(*positional, **named)
        except TypeError as error:
            raise ArgumentError(f"{self.__name__}: {error}") from None
        bound.apply_defaults()
        given = bound.arguments
        values = (self._read(p["name"], _argument, p, given[p["name"]]) for p in form["inputs"])
        inputs = tuple(rules.spread(form["inputs"], values))
        key = self._read("key", _key_words, given["key"]) if form["draws"] else None

        attributes = {attribute["name"]: given[attribute["name"]] for attribute in form["attributes"]}
        for name, value in attributes.items():
            if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
                raise ArgumentError(
                    f"{self.__name__}: '{name}' is an attribute, which XLA fixes when it compiles, so it "
                    "must be a Python value and not a JAX array; under jit, list it in static_argnames"
                )
        call = Call(self._library, self._op, rules.plain_attributes(self._op._handle, attributes))
        call.result_types(inputs)  # so that a refusal does not come from deep inside JAX
        return _grouped(call, inputs, _run(call, inputs, key))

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
    """An object whose attributes are the library's ops, for JAX arrays. A repeat gives the same object."""
    if _bridges.checked_library(lib) not in _registered:
        ops = ModuleType(lib.__name__, f"The ops of the dlop library {lib.__name__}, for JAX.")
        functions = {op.__name__: Function(lib, op) for op in lib}
        vars(ops).update({name: functions[name] for name in lib.__all__}, __all__=lib.__all__)
        _registered.setdefault(lib, ops)
    return _registered[lib]


def _unpickled(library: Library, name: str) -> Any:
    return getattr(register(library), name)


def _grouped(call: Call, inputs: Tensors, results: Tensors) -> Any:
    """The outputs that users see, and then the new value of each `mut` input."""
    ins, outs = call.places(inputs)
    updated = dict(zip(call.written(inputs), results[len(outs.params) :], strict=True))
    written = zip(ins.declared, ins.gather([updated.get(at) for at in range(len(inputs))]), strict=True)
    return rules.returned(outs.shown(results) + [value for param, value in written if param["mut"]])
