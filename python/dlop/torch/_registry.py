"""Defines a library's operators in PyTorch.

Nothing is ever taken out of the dispatcher, since operators and graphs that users hold point into it.
So a recompiled library gets a namespace of its own, and `torch.ops.<library>` is pointed at that.
"""

import itertools
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from dlop import _native, _torch_bridge
from dlop._bridges import checked_library
from dlop._core.op import Op
from dlop._library import find_op
from dlop.library import Library
from dlop.torch import (
    _autocast,
    _backward,
    _differentiate,
    _functionalize,
    _numbers,
    _onnx,
    _private,
    _public,
    _runtime,
    _schema,
    _vmap,
)
from dlop.torch._primitive import Primitive


@dataclass(eq=False)
class Registration:
    library: Library
    namespace: str
    operators: Any  # what torch.ops had under that name
    owner: Any  # the torch.library.Library that keeps the operators alive
    names: dict[str, str] = field(default_factory=dict)  # of the public operators, by the op's
    primitives: dict[str, Primitive] = field(default_factory=dict)
    dtensor_kernels: dict[Any, Callable[..., Any]] = field(default_factory=dict)  # those yet to be registered
    twins: "_Twins | None" = None  # if it has generated ops, or is itself the registration of their twins

    def find(self, op: Op) -> Primitive:
        if op in self.library or self.twins is None:
            return self.primitives[op.__name__]
        return self.twins.primitive_of(op)


class _Twins(type(torch.ops.aten)):  # type: ignore[misc]
    """The namespace of the ops that are derived from a library's generated ones. They have no end, so each is
    defined when a derivative needs it, or when a graph that another process compiled names it.
    """

    def __init__(self, own: Registration) -> None:
        super().__init__(f"_{own.namespace}_twins")
        owner = torch.library.Library(self.name, "FRAGMENT")  # type: ignore[no-untyped-call]
        self._is_defining = False
        self._registration = Registration(own.library, self.name, self, owner, twins=self)
        _by_namespace[self.name] = self._registration
        setattr(torch.ops, self.name, self)

    def primitive_of(self, op: Op) -> Primitive:
        with _lock:
            if op.__name__ not in self._registration.primitives:
                self._is_defining = True
                try:
                    _add(self._registration, op)
                finally:
                    self._is_defining = False
                _serve_dtensor(self._registration)
            return self._registration.primitives[op.__name__]

    def __getattr__(self, name: str) -> Any:
        with _lock:
            found = re.fullmatch(r"_(\w+)_(?:primitive|changing|kernel)|(\w+)", name)
            if (
                found
                and not self._is_defining
                and (op := find_op(self._registration.library, found[1] or found[2]))
            ):
                self.primitive_of(op)
            return super().__getattr__(name)


_lock = threading.RLock()
_by_namespace: dict[str, Registration] = {}
_by_library: dict[Library, Registration] = {}


def _is_free(namespace: str, lib: Library) -> bool:
    operators = getattr(torch.ops, namespace, None)
    return (
        namespace not in _by_namespace
        and isinstance(operators, type(torch.ops.aten))
        and operators.name == namespace
        and not any(isinstance(getattr(operators, op.__name__, None), type(torch.ops.aten.add)) for op in lib)
    )


def _define(registration: Registration, wanted: str, schema: str, tags: list[torch.Tag]) -> tuple[str, Any]:
    """An operator's name and its overload. The name differs from `wanted` if Python could not reach that."""
    name = wanted
    while hasattr(registration.operators, name) or (name != wanted and name in registration.library):
        name += "_op"
    registration.owner.define(name + schema, tags=tags)
    return name, getattr(registration.operators, name).default


def _hidden(name: str, role: str) -> str:
    """One underscore in front: Inductor calls operators inside a class, where Python mangles two."""
    return f"_{name.lstrip('_')}_{role}"


def _implement_by_number(registration: Registration, name: str, primitive: Primitive, number: int) -> None:
    """For an op with no entry point of its own, a second operator takes the kernel's number too."""
    schema = _schema.primitive(primitive.forms[0], numbered=True)
    inner_name, inner = _define(registration, _hidden(name, "kernel"), schema, [])
    _torch_bridge.implement_by_number(registration.namespace, inner_name)

    def kernel(*arguments: Any) -> Any:
        with torch.DisableTorchFunction():
            return inner(number, *primitive.completed(arguments))

    registration.owner.impl(name, kernel, "CompositeExplicitAutograd")


def _implement_twin(
    registration: Registration, name: str, primitive: Primitive, tags: list[torch.Tag]
) -> str:
    schema = _schema.primitive(primitive.forms[0], changing=primitive.changing)
    twin_name, primitive.twin = _define(registration, _hidden(name, "changing"), schema, tags)
    first = len(primitive.forms[0]["inputs"])
    floats = [first + at for at, kind in primitive.changing.items() if kind == "float"]

    def kernel(*arguments: Any) -> Any:
        plain = list(arguments)
        with torch.DisableTorchFunction():
            for at in floats:
                plain[at] = None if plain[at] is None else plain[at].item()
            return primitive.operator(*plain)

    registration.owner.impl(twin_name, kernel, "CompositeExplicitAutograd")
    return twin_name


def _implement_primitive(
    registration: Registration, name: str, primitive: Primitive, tags: list[torch.Tag]
) -> None:
    owner = registration.owner
    record = _backward.make_recorder(primitive)
    differentiate = partial(_differentiate.differentiate, primitive, record)
    bump_versions = partial(_differentiate.bump_versions, primitive)
    number = _torch_bridge.add_kernel(primitive.handle, differentiate, record, bump_versions)
    has_entry = _private.ALLOWED and number < _torch_bridge.NUM_ENTRIES
    has_autograd = has_entry and _runtime.HAS_NATIVE_AUTOGRAD
    if has_entry:
        _torch_bridge.implement(registration.namespace, name, number, has_autograd)
    else:
        _implement_by_number(registration, name, primitive, number)
    if primitive.mutates:
        _functionalize.explain(primitive, owner)

    operators = {name: primitive.operator}
    if primitive.changing:
        twin_name = _implement_twin(registration, name, primitive, tags)
        operators[twin_name] = primitive.twin
        _onnx.add(primitive, primitive.twin, owner)
    for own, operator in operators.items():
        if own != name or not has_autograd:
            owner.impl(own, differentiate, "Autograd")
            if primitive.mutates:
                owner.impl(own, bump_versions, "ADInplaceOrView")
        for device_type in "cpu", "cuda":
            key, kernel = (
                f"Autocast{device_type.upper()}",
                partial(_autocast.autocast, primitive, device_type),
            )
            owner.impl(own, kernel, key)
            # torch.library.register_autocast expects to replace one of these too.
            operator.py_impl(getattr(torch.DispatchKey, key))(kernel)
        torch.library.register_fake(operator, partial(_onnx.fake, primitive), lib=owner)
        torch.library.register_vmap(operator, partial(_vmap.vmap, primitive), lib=owner)
        if _functionalize.needs_copies(primitive):
            _functionalize.through_copies(
                primitive, operator, owner, partial(_define, registration, _hidden(own, "pure"), tags=tags)
            )
        registration.dtensor_kernels[operator] = partial(_call_sharded, primitive)
        if not primitive.forms[0]["outputs"] and not primitive.mutates:
            torch.fx.node.has_side_effect(operator)  # or the compiler would drop it


def _add(registration: Registration, op: Op) -> None:
    form, tags = op._forms[0], _schema.tags(op._forms)
    is_primitive = _schema.is_its_own_primitive(form)
    seeded = [torch.Tag.nondeterministic_seeded] if form["draws"] else []
    name, public = _define(registration, op.__name__, _schema.public(form), tags + seeded)
    inner_name, inner = name, public
    if not is_primitive:
        inner_name, inner = _define(registration, _hidden(name, "primitive"), _schema.primitive(form), tags)
    primitive = Primitive(op, inner, registration.find)
    _implement_primitive(registration, inner_name, primitive, tags)
    if not is_primitive:
        call = partial(_onnx.unless_exporting, _public.call, primitive)
        # Only with the others does a later torch.library.register_autograd outrank the first key.
        for key in ["CompositeImplicitAutograd"] + ["CompositeExplicitAutograd", "Autograd"] * (
            not primitive.mutates
        ):
            registration.owner.impl(name, call, key)
        # It is taken apart before any transform of torch.func sees it.
        registration.owner.impl(name, call, "FuncTorchDynamicLayerFrontMode")
        registration.dtensor_kernels[public] = call
    _numbers.guard(primitive, public)
    _private.note_own_kernels(public)
    _onnx.add(primitive, public, registration.owner)
    registration.names[op.__name__] = name
    registration.primitives[op.__name__] = primitive
    _pickle_as(public.overloadpacket, _public_operator, op)
    _pickle_as(public, getattr, public.overloadpacket, "default")


def _pickle_as(subject: Any, function: Callable[..., Any], *arguments: Any) -> None:
    subject.__reduce_ex__ = lambda _protocol: (function, arguments)


def _public_operator(op: Op) -> Any:
    """Pickles name this function."""
    registration = registration_of(op._library)
    return getattr(registration.operators, registration.names[op.__name__])


def _call_sharded(primitive: Primitive, *arguments: Any) -> Any:
    from dlop.torch._sharding import call_sharded

    return call_sharded(primitive, *arguments)


def _serve_dtensor(registration: Registration) -> None:
    """The autograd kernel serves DTensors, but inference mode skips it. Importing DTensor takes seconds."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    while dtensor is not None and registration.dtensor_kernels:
        operator, kernel = registration.dtensor_kernels.popitem()

        def rule(_cls: Any, _op: Any, _types: Any, args: Any, kwargs: Any, kernel: Any = kernel) -> Any:
            return kernel(*args, **kwargs)

        torch.library.register_torch_dispatch(operator, dtensor, rule, lib=registration.owner)


def _register(lib: Library) -> Registration:
    candidates = (lib.__name__ if count == 1 else f"{lib.__name__}_{count}" for count in itertools.count(1))
    namespace = next(name for name in candidates if _is_free(name, lib))
    owner = torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]
    registration = _by_namespace[namespace] = Registration(
        lib, namespace, getattr(torch.ops, namespace), owner
    )
    for op in lib:
        _add(registration, op)
    if any(_native.has_formula(op._handle) for op in lib):
        registration.twins = _Twins(registration)
    _pickle_as(registration.operators, register, lib)
    return registration


def registration_of(lib: Library) -> Registration:
    """One whose namespace is in `torch.ops` under its own name, by which traced graphs find operators."""
    with _lock:
        registration = _by_library.get(lib)
        if registration is None or getattr(torch.ops, registration.namespace) is not registration.operators:
            registration = _by_library[lib] = _register(lib)
        _serve_dtensor(registration)
        return registration


def register(lib: Library) -> Any:
    """Make each op of `lib` a PyTorch operator, and return `torch.ops.<library>`.

    Registering again is harmless. After a recompile, `torch.ops.<library>` names the new code, and operators
    that you already hold keep the old.
    """
    checked_library(lib)
    with _lock:
        if lib.__name__ not in _by_namespace and not _is_free(lib.__name__, lib):
            raise _runtime.Error(
                f"cannot register the library '{lib.__name__}', since PyTorch already has torch.ops."
                f"{lib.__name__}, with the name of one of its ops or for another use; rename the library"
            )
        operators = registration_of(lib).operators
        setattr(torch.ops, lib.__name__, operators)
        return operators
