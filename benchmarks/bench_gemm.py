"""examples/gemm_relu against oneDNN called directly, and against PyTorch's linear and relu."""

import ctypes
import subprocess
from functools import partial

import torch
from harness import ROOT, best_times, report

import dlop

SHAPES = [(1, 768, 768), (64, 768, 768), (512, 3072, 768), (1024, 1024, 1024)]
BUILD = ROOT / "build/dev"


def load_peer() -> ctypes.CDLL:
    subprocess.run(["ninja", "--quiet", "-C", BUILD, "onednn_gemm"], check=True)
    peer = ctypes.CDLL(str(BUILD / "benchmarks/onednn_gemm.so"))
    peer.make_gemm.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 4 + [ctypes.c_bool] * 2
    peer.make_gemm.restype = ctypes.c_void_p
    peer.run_gemm.argtypes = peer.free_gemm.argtypes = [ctypes.c_void_p]
    return peer


def linear_relu(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.linear(a, b, bias).relu_()


def main() -> None:
    gemm_relu = dlop.library.compile(ROOT / "examples/gemm_relu").gemm_relu
    gemm_relu(torch.ones(1, 1), torch.ones(1, 1))  # loads the oneDNN that the peer shares
    peer = load_peer()
    torch.manual_seed(0)
    for m, n, k in SHAPES:
        a, weight, bias, y = torch.randn(m, k), torch.randn(n, k), torch.randn(n), torch.empty(m, n)
        expected = linear_relu(a, weight, bias)
        for layout, b in (("b[K, N]", weight.T.contiguous()), ("b = weight.T", weight.T)):
            pointers = [tensor.data_ptr() for tensor in (a, b, bias, y)]
            plain, packed = (peer.make_gemm(m, n, k, *pointers, b.stride(0) == 1, p) for p in (False, True))
            sides = [
                partial(gemm_relu, a, b, bias, out=y),
                *(partial(peer.run_gemm, g) for g in (plain, packed)),
            ]
            for side in sides:
                y.zero_()
                side()
                torch.testing.assert_close(y, expected, rtol=1e-4, atol=1e-3)
            sides += [partial(gemm_relu, a, b, bias), partial(linear_relu, a, b.T, bias)]
            into, direct, prepacked, allocating, pytorch = best_times(*sides, rounds=30)
            work = f"gemm_relu f32 {m}x{n}x{k}, {layout}"
            report(work, into, "oneDNN, direct", direct, at_most=1 / 0.98)
            report(work, into, "oneDNN, b packed beforehand", prepacked)
            report(work, allocating, "PyTorch linear + relu_", pytorch, at_most=1)
            peer.free_gemm(plain)
            peer.free_gemm(packed)

    m, n, k = 256, 768, 768
    for dtype in (torch.float64, torch.bfloat16, torch.float16):
        a, weight, bias = (torch.randn(shape).to(dtype) for shape in ((m, k), (n, k), (n,)))
        sides = [partial(gemm_relu, a, weight.T, bias), partial(linear_relu, a, weight, bias)]
        ours, pytorch = best_times(*sides, rounds=10)
        report(f"gemm_relu {dtype} {m}x{n}x{k}", ours, "PyTorch linear + relu_", pytorch)


if __name__ == "__main__":
    main()
