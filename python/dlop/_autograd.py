"""Which calls go by way of a PyTorch operator. Nothing here imports PyTorch before its user has."""

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dlop._core.op import Op


def through_torch(op: "Op") -> Callable[..., Any]:
    """What to call in place of `op`, with the same arguments. The extension has not run anything yet."""
    import dlop.torch._direct

    return partial(dlop.torch._direct.call, op._address, op.__name__)


def is_being_compiled() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def is_dual(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    return (
        tensor.layout == torch.strided and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    )


def _may_be_replayed(torch: Any) -> bool:
    """Whether this may be the first or the second run of code under activation checkpointing."""
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    in_backward = torch._C._current_graph_task_id() != -1
    return in_function or in_backward or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def torch_must_see(tensor: Any, draws: bool) -> bool:
    """The extension takes a no to hold for all plain tensors, until the thread's dispatch keys change."""
    torch = sys.modules["torch"]
    keys = torch._C.DispatchKey
    watching = keys.Python, keys.PreDispatch, keys.Functionalize, keys.FuncTorchDynamicLayerFrontMode
    return bool(
        any(map(torch._C._dispatch_tls_is_dispatch_key_included, watching))
        or torch._C._is_any_autocast_enabled()
        or torch._C._is_tracing()
        or torch._C._dispatch_keys(tensor).has(keys.Python)
        or (draws and _may_be_replayed(torch))
    )
