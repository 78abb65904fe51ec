"""A call inside jax.jit, beside the same op written directly for XLA's FFI."""

import ctypes
import subprocess
from collections.abc import Callable

import jax
import numpy as np
from harness import ROOT, best_times, report

import dlop

BUILD = ROOT / "build/dev"
SHORT, LONG = 100, 1100


def chain(square: Callable[[jax.Array], jax.Array], calls: int) -> Callable[[], object]:
    @jax.jit
    def repeated(x: jax.Array) -> jax.Array:
        for _ in range(calls):
            x = square(x)
        return x

    x = jax.device_put(np.array([-1], np.float32), jax.devices("cpu")[0])
    assert repeated(x).tolist() == [1]
    return lambda: repeated(x).block_until_ready()


def main() -> None:
    subprocess.run(
        ["cmake", "--build", BUILD, "--target", "xla_square", "basics"], check=True, capture_output=True
    )
    ours = dlop.jax.register(dlop.library.load(BUILD / "examples/basics.so")).square
    native = ctypes.CDLL(str(BUILD / "benchmarks/xla_square.so"))
    jax.ffi.register_ffi_target("direct_square", jax.ffi.pycapsule(native.direct_square))
    direct = jax.ffi.ffi_call(
        "direct_square", jax.ShapeDtypeStruct((1,), np.float32), input_output_aliases={0: 0}
    )

    # The difference between two lengths leaves out what it costs to start a compiled function.
    times = best_times(*(chain(f, calls) for f in (ours, direct) for calls in (SHORT, LONG)), rounds=60)
    each, peer = ((long - short) / (LONG - SHORT) for short, long in (times[:2], times[2:]))
    report("square on 1 element, per call in jax.jit", each, "XLA FFI handler", peer, 1.2)


main()
