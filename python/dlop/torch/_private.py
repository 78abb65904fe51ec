"""Every private name of PyTorch that dlop's Python uses. python/native/torch_private.h has those of C++.

Each is looked up at import, and has a public path behind it, which is slower or serves less. With
DLOP_TORCH_PRIVATE=0 in the environment, only the public paths run.
"""

import contextlib
import functools
import os
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils.module_tracker import ModuleTracker

Function = TypeVar("Function", bound=Callable[..., Any])

ALLOWED = os.environ.get("DLOP_TORCH_PRIVATE") != "0"


def _find(*names: str) -> list[Any] | None:
    """The objects with these dotted names, or None unless PyTorch has them all."""
    try:
        return [pkgutil.resolve_name(name) for name in names] if ALLOWED else None
    except (AttributeError, ImportError):
        return None


# A loaded file through which dlsym finds PyTorch's C interface.
(LIBRARY,) = _find("torch._C:__file__") or ["libtorch_python.so"]

# An autograd node that works within one level of torch.func, as a built-in's node does, and the context that
# it needs there. The public one cannot be made inside a kernel, so torch.func.grad refuses it.
Node: Any = torch.autograd.Function
in_one_level: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
if _found := _find(
    "torch.autograd.function:_SingleLevelFunction",
    "torch.autograd.function:Function._compiled_autograd_key",
    "torch._functorch.utils:enable_single_level_autograd_function",
):
    Node = type("Node", (_found[0],), {"_compiled_autograd_key": staticmethod(_found[1])})
    in_one_level = _found[2]


def run_while_tracing(function: Function) -> Function:
    """torch.compiler.assume_constant_result, which takes seconds to import.

    Nothing shows whether a later release still reads the mark, so it serves only where that was tested.
    """
    if ALLOWED and torch.__version__ < "2.17":
        function._dynamo_marked_constant = True  # type: ignore[attr-defined]
        return function
    marked: Function = torch.compiler.assume_constant_result(function)  # type: ignore[no-untyped-call]
    return marked


def key_set(*names: str) -> Any:
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, names[0]))
    for name in names[1:]:
        keys = keys.add(getattr(torch.DispatchKey, name))
    return keys


_probing = _find(
    "torch._C:_dispatch_keys",
    "torch._C:_DisableTorchDispatch",
    "torch._C:_DisableFuncTorch",
    "torch._C:TensorBase._cdata",
)


def native_probe() -> tuple[Any, ...] | None:
    """What torch_private.h needs to find its way about a tensor, or None if it must not be used."""
    if _probing is None:
        return None
    keys_of, without_modes, without_transforms, _ = _probing
    # The first use may be inside any mode or transform.
    with torch.inference_mode(False), without_modes(), torch.DisableTorchFunction(), without_transforms():
        sample = torch.empty(0, device="cpu")
        address = sample._cdata
    cpu, cuda = (
        key_set(device, "ADInplaceOrView", f"Autograd{device}", f"Autocast{device}").raw_repr()
        for device in ("CPU", "CUDA")
    )
    as_expected = keys_of(sample).raw_repr() == cpu
    return (
        (os.fsencode(LIBRARY), sample, address, cpu, cuda, key_set("ADInplaceOrView").raw_repr())
        if as_expected
        else None
    )


_watching = _find(
    "torch._C:_dispatch_tls_is_dispatch_key_included",
    "torch._C:_dispatch_keys",
    "torch._C:_is_any_autocast_enabled",
    "torch._C:_is_tracing",
)


def may_be_watched(tensor: torch.Tensor) -> bool:
    """Whether autocast, a mode, a transform, a tracer or the tensor's class may want to see an operator.

    No public function can rule that out.
    """
    if _watching is None:
        return True
    is_included, keys_of, is_autocasting, is_tracing = _watching
    keys = torch.DispatchKey
    modes = keys.Python, keys.PreDispatch, keys.Functionalize, keys.FuncTorchDynamicLayerFrontMode
    return bool(
        any(map(is_included, modes)) or is_autocasting() or is_tracing() or keys_of(tensor).has(keys.Python)
    )


_has_base = _find("torch:Tensor._base")


def may_be_view(tensor: torch.Tensor) -> bool:
    return not _has_base or tensor._base is not None


def is_leaf_or_its_view(tensor: torch.Tensor) -> bool:
    """Of a leaf that requires grad. Publicly a view is not seen, and PyTorch refuses it after the write."""
    base = tensor._base if _has_base and tensor._base is not None else tensor
    return base.requires_grad and base.is_leaf


_fake_mode = _find("torch._guards:detect_fake_mode")


def pinned_numbers() -> list[int | float]:
    """The numbers to which the guards of the current trace tie formulas of dynamic sizes. Publicly none.

    Guards that fix a size itself, or make it a multiple of something, are usual and do not count.
    """
    sizes = getattr(_fake_mode and _fake_mode[0](), "shape_env", None)
    if sizes is None:
        return []
    guards = [*sizes.guards, *(each for some in sizes.deferred_runtime_asserts.values() for each in some)]
    formulas = [sizes.replace(guard.expr) for guard in guards]
    return [
        int(b) if b.is_Integer else float(b)
        for equation in formulas
        if getattr(equation, "is_Equality", False)
        for a, b in (equation.args, equation.args[::-1])
        if b.is_number and not a.is_Symbol and not (b == 0 and type(a).__name__.endswith("Mod"))
    ]


# The dispatch mode that wraps an operator which writes. Without it, ONNX export refuses such operators.
(FunctionalMode,) = _find("torch._subclasses.functional_tensor:FunctionalTensorMode") or [None]

_python_kernels = _find("torch.library:_impls")


def _overrides(operator: Any) -> set[str]:
    return {
        f"{operator.name().replace('::', '/')}/{key}" for key in ("Autograd", "AutocastCPU", "AutocastCUDA")
    }


def note_own_kernels(operator: Any) -> None:
    """Forgets that Python has registered the operator's kernels so far, so that a user's stand out."""
    if _python_kernels:
        _python_kernels[0].difference_update(_overrides(operator))


def may_be_overridden(operator: Any) -> bool:
    """By torch.library.register_autograd or register_autocast. No public function can rule that out."""
    return not _python_kernels or not _python_kernels[0].isdisjoint(_overrides(operator))


_phases = _find("torch._C:_is_fwd_grad_enabled", "torch._C:_current_graph_task_id")


def is_in_function() -> bool:
    """Whether this runs in an autograd.Function's `forward`, as a reentrant checkpoint's first run does."""
    if torch.is_inference_mode_enabled():
        return False
    if _phases is not None:
        return not _phases[0]()
    # Such a `forward` sees no tangents.
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):  # the caller has entered the only level
            stack.enter_context(forward_ad.dual_level())
        zero = torch.zeros((), device="cpu")
        return forward_ad.unpack_dual(forward_ad.make_dual(zero, zero)).tangent is None  # type: ignore[no-untyped-call]


def is_in_backward() -> bool:
    return bool(ModuleTracker().is_bw if _phases is None else _phases[1]() != -1)


# What dlop.nn needs to fuse modules. Without it each module runs PyTorch's own functions, and none of the
# functions below is called.
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_global_hooks = _find(*(f"torch.nn.modules.module:_global{name}" for name in _HOOKS))
_fusing = _find(
    "torch.overrides:_get_current_function_mode_stack",
    "torch.utils._device:DeviceContext",
    "torch._C:_are_functorch_transforms_active",
    "torch._C:_FunctionBase.maybe_clear_saved_tensors",
)
CAN_FUSE = bool(_global_hooks and _fusing and _has_base) and set(_HOOKS) <= set(vars(torch.nn.Module()))
_function_modes, _DeviceMode, are_transforms_active, release_saved_tensors = _fusing or [Any] * 4


def hooks_of(module: torch.nn.Module | None) -> list[dict[int, Any]]:
    """The tables of a module's hooks; or with None, of those on all modules."""
    return (_global_hooks or []) if module is None else [getattr(module, name) for name in _HOOKS]


def has_function_mode() -> bool:
    """The mode behind `torch.set_default_device` does not count, since it changes no result of a step."""
    return not all(isinstance(mode, _DeviceMode) for mode in _function_modes())


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


# What dlop.torch.substitute asks of Dynamo. These are looked up at first use, since Dynamo takes seconds to
# import. Without them Dynamo's limit on recompiles holds, and torch.compile skips a substituted model.
class Dynamo(NamedTuple):
    config: Any
    translator: Any
    callback: Callable[[], Any]  # of the torch.compile that is running, if one is

    def settings(self, **wanted: Any) -> contextlib.AbstractContextManager[None]:
        patch: contextlib.AbstractContextManager[None] = self.config.patch(
            {name: value for name, value in wanted.items() if hasattr(self.config, name)}
        )
        return patch

    def tracing(self) -> Any:
        """What is being traced: it has the `graph` that grows, and the `compiler_fn` that will get it."""
        return self.translator.current_tx().output

    @staticmethod
    def backend_of(callback: Any) -> Any:
        """None unless the callback is one that compiles."""
        backend = None
        while callback := getattr(callback, "_torchdynamo_orig_backend", None):
            backend = callback
        return backend


@functools.cache
def dynamo() -> Dynamo | None:
    found = _find(
        "torch._dynamo.config",
        "torch._dynamo.symbolic_convert:InstructionTranslator",
        "torch._C:_dynamo.eval_frame.get_eval_frame_callback",
    )
    return None if found is None else Dynamo(*found)
