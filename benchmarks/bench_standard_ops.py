"""The standard ops that are not GEMMs beside PyTorch's, on a GPU if there is one. Both sides allocate."""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import best_times, report

import dlop

ops = dlop.library.load(Path(dlop.__file__).parent / "lib/dlop/ops.so")
aten = torch.ops.aten
Work = Callable[[], torch.Tensor | tuple[torch.Tensor, ...]]


def gelu_and_bias_backward(grad: torch.Tensor, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    grad_x = aten.gelu_backward.default(grad, x)
    return grad_x, grad_x.sum(0)


def add_and_norm(
    x: torch.Tensor, other: torch.Tensor, row: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    total = x + other
    return F.layer_norm(total, row.shape, row, row), total


def swiglu(x: torch.Tensor) -> torch.Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def cases(tokens: int, hidden: int, dtype: torch.dtype, device: str) -> Iterator[tuple[str, Work, Work]]:
    random = partial(torch.randn, dtype=dtype, device=device)
    x, grad, row, shape = random(tokens, hidden), random(tokens, hidden), random(hidden), [hidden]
    wide, wide_grad = random(tokens, 4 * hidden), random(tokens, 4 * hidden)
    _, mean, scale = torch.native_layer_norm(x, shape, row, row, 1e-5)
    statistics = torch.cat([mean, scale], -1).float()

    yield "layer_norm", partial(ops.layer_norm, x, row, row, shape), partial(F.layer_norm, x, shape, row, row)
    yield "rms_norm", partial(ops.rms_norm, x, row, shape), partial(F.rms_norm, x, shape, row, 1e-5)
    yield (
        "add_layer_norm",
        partial(ops.add_layer_norm, x, grad, row, row, shape),
        partial(add_and_norm, x, grad, row),
    )
    yield (
        "layer_norm_backward",
        partial(ops.layer_norm_backward, grad, x, row, statistics, shape),
        partial(aten.native_layer_norm_backward.default, grad, x, shape, mean, scale, row, row, [True] * 3),
    )
    yield "relu", partial(ops.relu, wide), partial(F.relu, wide)
    yield "silu", partial(ops.silu, wide), partial(F.silu, wide)
    yield "add", partial(ops.add, x, grad), partial(torch.add, x, grad)
    yield "bias", partial(ops.bias, x, row), partial(torch.add, x, row)
    yield "scale", partial(ops.scale, x, 0.5), partial(torch.mul, x, 0.5)
    other = torch.bfloat16 if dtype == torch.float32 else torch.float32
    yield "cast", partial(ops.cast, x, dtype, other), partial(x.to, other)
    for name in "gelu", "silu":
        peer = getattr(aten, f"{name}_backward").default
        yield (
            f"{name}_backward",
            partial(ops[f"{name}_backward"], wide, wide_grad),
            partial(peer, wide_grad, wide),
        )
    yield "gelu", partial(ops.gelu, wide), partial(F.gelu, wide)
    yield "gelu_tanh", partial(ops.gelu_tanh, wide), partial(F.gelu, wide, approximate="tanh")
    yield "swiglu", partial(ops.swiglu, wide), partial(swiglu, wide)
    yield "bias_backward", lambda: ops.bias_backward(wide)[1], partial(torch.sum, wide, 0)
    yield (
        "gelu_bias_backward",
        partial(ops.gelu_bias_backward, wide_grad, wide),
        partial(gelu_and_bias_backward, wide_grad, wide),
    )


def waited_for(work: Work, calls: int) -> None:
    for _ in range(calls):
        work()
    torch.cuda.synchronize()


def compare(tokens: int, hidden: int, dtype: torch.dtype, device: str) -> None:
    for name, *sides in cases(tokens, hidden, dtype, device):
        results = [
            result if isinstance(result, tuple) else (result,) for result in (side() for side in sides)
        ]
        for ours, peer in zip(*results, strict=True):
            assert (ours - peer).abs().max() <= 0.05 * peer.abs().max(), name
        calls = 20 if device == "cuda" else 1
        timed = [partial(waited_for, side, calls) if device == "cuda" else side for side in sides]
        our_time, peer_time = best_times(*timed, rounds=10, round_seconds=0.01)
        report(f"{name}, {tokens}x{hidden} {dtype}", our_time / calls, "PyTorch", peer_time / calls, 1)


if torch.cuda.is_available():
    print(torch.cuda.get_device_name())
    compare(8192, 768, torch.bfloat16, "cuda")
    compare(8192, 4096, torch.bfloat16, "cuda")
elif os.environ.get("DLOP_REQUIRE_GPU"):
    sys.exit("no GPU: nothing was measured")
else:
    for dtype in torch.float32, torch.bfloat16:
        for shape in (32, 128), (128, 768), (200, 1000):
            compare(*shape, dtype, "cpu")
