"""A call inside jax.jit, beside the same op written directly for XLA's FFI, and among XLA's own ops."""

import ctypes
import subprocess
from collections.abc import Callable

import jax
import numpy as np
from harness import ROOT, best_times, report

import dlop

BUILD = ROOT / "build/dev"
SHORT, LONG = 100, 1100


def chain(axpy: Callable[..., jax.Array], calls: int) -> Callable[[], object]:
    """Each call has an attribute of its own, so no two are the same."""

    @jax.jit
    def repeated(x: jax.Array) -> jax.Array:
        y = x
        for alpha in range(calls):
            y = axpy(x, y, alpha=np.float32(alpha))
        return y

    x = jax.device_put(np.ones(1, np.float32), jax.devices("cpu")[0])
    assert repeated(x).tolist() == [1 + sum(range(calls))]
    return lambda: repeated(x).block_until_ready()


def alternate(size: int) -> None:
    """What dlop's threads and XLA's lose to each other."""
    ours = dlop.jax.register(dlop.library.load(BUILD / "examples/gemm_relu.so")).gemm_relu
    arrays = jax.device_put([np.eye(size, dtype=np.float32)] * 2, jax.devices("cpu")[0])

    def layers(kinds: list[bool]) -> Callable[[], object]:
        @jax.jit
        def repeated(x: jax.Array, w: jax.Array) -> jax.Array:
            for is_ours in kinds:
                x = ours(x, w) if is_ours else jax.nn.relu(x @ w)
            return x

        return lambda: repeated(*arrays).block_until_ready()

    mixed, *apart = best_times(
        layers([True, False] * 10), layers([True] * 10), layers([False] * 10), rounds=9, round_seconds=0.1
    )
    report(f"gemm_relu and XLA's own in turn, {size} x {size}", mixed, "the two kinds apart", sum(apart))


def main() -> None:
    subprocess.run(
        ["cmake", "--build", BUILD, "--target", "xla_axpy", "axpy", "gemm_relu"],
        check=True,
        capture_output=True,
    )
    ours = dlop.jax.register(dlop.library.load(BUILD / "examples/axpy.so")).axpy
    native = ctypes.CDLL(str(BUILD / "benchmarks/xla_axpy.so"))
    jax.ffi.register_ffi_target("direct_axpy", jax.ffi.pycapsule(native.direct_axpy))
    direct = jax.ffi.ffi_call(
        "direct_axpy", jax.ShapeDtypeStruct((1,), np.float32), input_output_aliases={1: 0}
    )

    # The difference between two lengths leaves out what it costs to start a compiled function.
    times = best_times(*(chain(f, calls) for f in (ours, direct) for calls in (SHORT, LONG)), rounds=60)
    each, peer = ((long - short) / (LONG - SHORT) for short, long in (times[:2], times[2:]))
    report("axpy on 1 element, per call in jax.jit", each, "XLA FFI handler", peer, 1.2)
    for size in 128, 384:
        alternate(size)


main()
