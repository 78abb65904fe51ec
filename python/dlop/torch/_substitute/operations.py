"""What is known of PyTorch's operations, by name. Any that is not here stays out of every region."""

import functools
import inspect
import operator
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They give their first argument's elements, in another dtype at most.
COPIES = _names("to type type_as float double half bfloat16 _to_copy contiguous clone alias detach pos")
DROPOUTS = _names("dropout dropout1d dropout2d dropout3d")
# Their result's shape says all.
RESHAPES = _names("view reshape view_as reshape_as _unsafe_view flatten unflatten squeeze unsqueeze ravel")
EXPANDS = _names("expand expand_as broadcast_to")
FILLS = _names("zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full")
MOVES = _names("transpose permute t T mT swapaxes movedim moveaxis flip cat concat concatenate stack unbind")
# Their ints are sizes or positions, so they may act otherwise on a longer axis.
CUTS = _names(
    "getitem slice select narrow chunk split split_with_sizes tensor_split roll repeat repeat_interleave "
    "tile pad constant_pad_nd tril triu arange tensor scalar_tensor"
)
LOSSES = _names("cross_entropy cross_entropy_loss nll_loss mse_loss kl_div binary_cross_entropy_with_logits")
NORMS = _names("layer_norm rms_norm")
MAXIMA = _names("max min amax amin")
SMOOTH = (
    LOSSES
    | NORMS
    | MAXIMA
    | _names(
        "add sub subtract rsub mul multiply div divide truediv true_divide neg negative reciprocal pow "
        "square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh "
        "asinh acosh atanh erf erfc ndtr sigmoid expit logsigmoid log_sigmoid silu gelu mish glu tanhshrink "
        "addcmul addcdiv lerp hypot logaddexp sum mean var std var_mean std_mean norm vector_norm "
        "linalg_vector_norm normalize logsumexp cumsum softmax log_softmax _softmax _log_softmax group_norm "
        "linear matmul mm bmm addmm baddbmm einsum outer dot conv1d conv2d conv3d "
        "scaled_dot_product_attention gather take_along_dim index_select embedding where masked_fill "
        "logical_not logical_and logical_or invert and_ or_ isnan isinf isfinite"
    )
)
EQUALITIES = _names("eq ne not_equal")
# The first argument meets the second.
COMPARISONS = EQUALITIES | _names("lt le gt ge less less_equal greater greater_equal maximum minimum max min")
# For each, where it changes branch: at a number, or at an argument, given by its position and its name.
THRESHOLDS: dict[str, tuple[float | tuple[int, str], ...]] = {
    **dict.fromkeys(_names("relu leaky_relu prelu elu celu selu abs absolute sign sgn softsign"), (0,)),
    **dict.fromkeys(("clamp", "clip"), ((1, "min"), (2, "max"))),
    **dict.fromkeys(("hardswish", "hardsigmoid"), (-3, 3)),
    "clamp_min": ((1, "min"),),
    "clamp_max": ((1, "max"),),
    "hardtanh": ((1, "min_val"), (2, "max_val")),
    "relu6": (0, 6),
    "threshold": ((1, "threshold"),),
    "softplus": (),  # its threshold depends on two arguments
}
# The defaults of those that have no Python signature.
IMPLIED: dict[str, tuple[Any, ...]] = {
    "layer_norm": (1e-5,),
    "group_norm": (1e-5,),
    "rms_norm": tuple(
        torch.finfo(each).eps for each in (torch.float32, torch.bfloat16, torch.half, torch.double)
    ),
    "softplus": (1, 20),
    "leaky_relu": (0.01,),
    "cross_entropy_loss": (-100,),
    "nll_loss": (-100,),
}
KNOWN = (
    COPIES | DROPOUTS | RESHAPES | EXPANDS | FILLS | MOVES | CUTS | SMOOTH | COMPARISONS | THRESHOLDS.keys()
)

_WRITING_OPERATORS = _names("setitem iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor")
# After these, what the tracer recorded of a tensor is not what earlier nodes saw.
REDESCRIBING = _names(
    "detach_ requires_grad_ squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ resize_ resize_as_ set_ "
    "as_strided_"
)


@functools.cache
def _functions() -> dict[Any, str]:
    spaces = operator, torch, torch.Tensor, torch.nn.functional, torch.special, torch.linalg
    found = ((getattr(space, name, None), name) for space in spaces for name in sorted(KNOWN))
    return {function: name for function, name in found if callable(function)}


def name_of(node: fx.Node) -> str:
    if node.target is getattr:
        return str(node.args[1])
    if isinstance(node.target, str):
        return node.target
    return _functions().get(node.target) or getattr(node.target, "__name__", "").partition(".")[0]


def is_known(node: fx.Node) -> bool:
    """Whether it is PyTorch's own operation of that name, and not a namesake."""
    is_own = node.op == "call_method" or node.target is getattr or node.target in _functions()
    return name_of(node) in KNOWN and (is_own or str(node.target).startswith("aten."))


def arguments_of(node: fx.Node) -> dict[int | str, Any]:
    """By position and by name, with the defaults of a function that is written in Python."""
    found: dict[int | str, Any] = dict([*enumerate(node.args), *node.kwargs.items()])
    if inspect.isfunction(node.target):
        try:
            bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        except (TypeError, ValueError):
            return found
        bound.apply_defaults()
        found.update([*enumerate(bound.arguments.values()), *bound.arguments.items()])
    return found


def _is_in_place(node: fx.Node) -> bool:
    name = name_of(node)
    is_named_so = name in _WRITING_OPERATORS or (name.endswith("_") and name not in KNOWN)
    return is_named_so or arguments_of(node).get("inplace") is True


def written_by(node: fx.Node) -> list[fx.Node]:
    """The arguments that a node may write."""
    if node.op not in ("call_function", "call_method", "call_module"):
        return []
    name, arguments = name_of(node), arguments_of(node)
    written: list[fx.Node] = []
    fx.map_arg(node.kwargs.get("out"), written.append)
    if _is_in_place(node):
        fx.map_arg(arguments.get(0), written.append)
        return written
    if is_known(node) or node.op == "call_method":
        return written + node.all_input_nodes * (arguments.get("max_norm") is not None)
    if schema := getattr(node.target, "_schema", None):
        return node.all_input_nodes if schema.is_mutable else []
    if inner := subgraphs_of(node):
        return node.all_input_nodes * any(_writes_outside(each.graph) for each in inner)
    module = getattr(node.target, "__module__", None) or "torch"
    is_pure = module in ("torch", "_operator", "builtins", "math") or module.startswith(
        ("torch.nn.", "torch._C.")
    )
    return (
        written if is_pure and node.op != "call_module" and "batch_norm" not in name else node.all_input_nodes
    )


def fault_of(node: fx.Node) -> str:
    """Why the node stays out of every region, if it is not just unknown."""
    name = name_of(node)
    tags = getattr(getattr(getattr(torch.ops.aten, name, None), "default", None), "tags", ())
    if name in DROPOUTS or torch.Tag.nondeterministic_seeded in tags:
        return "draws random numbers"
    if name == "autograd_function_apply":
        return "has a backward of its own"
    return "writes in place" if _is_in_place(node) else ""


def subgraphs_of(node: fx.Node) -> list[fx.GraphModule]:
    names = [str(each.target) for each in node.all_input_nodes if each.op == "get_attr"]
    found = [operator.attrgetter(name)(node.graph.owning_module) for name in names]
    return [each for each in found if isinstance(each, fx.GraphModule)]


def memory_of(node: fx.Node) -> Any:
    """Equal for a tensor and its views. None for anything else."""
    tensor = node.meta.get("example_value")
    is_plain = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.is_nested
    try:
        return StorageWeakRef(tensor.untyped_storage()) if is_plain else None  # type: ignore[union-attr, no-untyped-call]
    except RuntimeError:  # a transform's wrapper has none
        return None


def _writes_outside(graph: fx.Graph) -> bool:
    given = {memory_of(node) for node in graph.find_nodes(op="placeholder")} - {None}
    return any(memory_of(each) in given for node in graph.nodes for each in written_by(node))
