"""The cost of calling a one-element op from Python, beside TVM-FFI and PyTorch's own ops."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tvm_ffi.cpp
from harness import ROOT, best_times, report

import dlop

# TVM-FFI leaves checks to the author, and this makes none.
PEER = """
void add(tvm::ffi::TensorView a, tvm::ffi::TensorView b, tvm::ffi::TensorView y) {
  const auto* left = static_cast<const float*>(a.data_ptr());
  const auto* right = static_cast<const float*>(b.data_ptr());
  auto* sum = static_cast<float*>(y.data_ptr());
  for (int64_t i = 0; i < y.size(0); ++i) sum[i] = left[i] + right[i];
}
"""


def call_times(*sides: Callable[[], object]) -> list[float]:
    """Each side's time, less that of the empty lambda which wraps them all."""
    wrapper, *times = best_times(lambda: None, *sides, rounds=60, round_seconds=0.01)
    return [time - wrapper for time in times]


def time_add(library: Any, ours: Any, peer: Any) -> list[float]:
    a, b, y = (library.ones(1, dtype=library.float32) for _ in range(3))
    built_in = library.add
    sides = (lambda: ours(a, b, out=y), lambda: peer(a, b, y), lambda: built_in(a, b, out=y))
    for side in sides:
        y[0] = 0
        side()
        assert y[0] == 2
    return call_times(*sides)


def main() -> None:
    os.environ.setdefault("DLOP_CACHE_DIR", str(ROOT / "build" / "cache"))
    lib = dlop.library.compile(ROOT / "examples" / "basics")
    peer = tvm_ffi.cpp.load_inline(
        "peer", cpp_sources=PEER, functions="add", build_directory=str(ROOT / "build" / "tvm_ffi_python_call")
    )

    ours, tvm, built_in = time_add(np, lib.add, peer.add)
    report("add(a, b, out=y), NumPy", ours, "TVM-FFI", tvm, at_most=0.3)
    report("add(a, b, out=y), NumPy", ours, "np.add(out=)", built_in)

    ours, tvm, built_in = time_add(torch, lib.add, peer.add)
    report("add(a, b, out=y), PyTorch", ours, "torch.add(out=)", built_in, at_most=0.7)
    report("add(a, b, out=y), PyTorch", ours, "TVM-FFI", tvm)

    x, square, relu = torch.ones(1), lib.square, torch.relu
    ours, built_in = call_times(lambda: square(x), lambda: relu(x))
    report("square(x), allocating, PyTorch", ours, "torch.relu", built_in, at_most=1.2)


if __name__ == "__main__":
    main()
