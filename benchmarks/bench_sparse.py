"""examples/sparse beside SciPy and PyTorch. Every side allocates its result, and ours validates each time
unless the matrix is a Constant."""

import ctypes
import re
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.sparse
import torch
from harness import ROOT, best_times, report

import dlop

ROWS = 10**5


def peak_bytes(work: Callable[[], object]) -> int:
    """How far `work` raises the resident memory."""

    def status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    result = work()
    peak = max(status("VmHWM"), status("VmRSS"))
    del result
    return peak - before


def compare(
    name: str, entries: int, ours: Callable[[], object], at_most: float = 1, /, **peers: Callable[[], object]
) -> None:
    memory = peak_bytes(ours)
    our_time, *times = best_times(ours, *peers.values(), rounds=5 if entries > 10**6 else 15)
    peer_time, peer = min(zip(times, peers, strict=True))
    report(f"{name}, {entries:.0e} entries", our_time, peer, peer_time, at_most)
    print(f"  for each entry: {our_time / entries * 1e9:.2f} ns, {memory / entries:.1f} bytes at the peak")


def run(lib: dlop.library.Library, entries: int) -> None:
    random = np.random.default_rng(0)
    a = scipy.sparse.random_array(
        (ROWS, ROWS), density=entries / ROWS**2, format="csr", dtype=np.float32, rng=random
    )
    assert a.indices.dtype == np.int32
    t = torch.sparse_csr_tensor(*map(torch.from_numpy, (a.indptr, a.indices, a.data)), a.shape)

    assert (lib.transpose(a) != a.T).nnz == 0
    compare(
        "transpose",
        entries,
        lambda: lib.transpose(a),
        SciPy=lambda: a.T.tocsr(),
        PyTorch=lambda: t.t().to_sparse_csr(),
    )

    def multiply(columns: int, matrix: object = a, at_most: float = 1) -> None:
        b = random.random((ROWS, columns), np.float32)
        np.testing.assert_allclose(lib.spmm(matrix, b), a @ b, rtol=1e-4)
        # Both peers have a faster path for a vector.
        dense = b.ravel() if columns == 1 else b
        tensor = torch.from_numpy(dense)
        compare(
            f"spmm, {columns} columns{', Constant' * (matrix is not a)}",
            entries,
            lambda: lib.spmm(matrix, b),
            at_most,
            SciPy=lambda: a @ dense,
            PyTorch=lambda: t @ tensor,
        )

    multiply(1, at_most=1.2)
    multiply(1, dlop.Constant(a))
    for columns in (16, 64):
        multiply(columns)


warnings.filterwarnings("ignore", "Sparse")
for entries in (10**6, 10**7):
    run(dlop.library.compile(ROOT / "examples/sparse"), entries)
