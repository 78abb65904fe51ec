"""Random GEMMs and convolutions against f64: `python sweep.py HELPERS GEMM_RELU CONV_RELU SEED COUNT`.

Operands are small integers, so every sum is exact and a result must equal the reference, rounded once. Each
lies among NaNs, between pages that cannot be read. It prints a case before it runs it, so that the last line
names one that crashes.
"""

import ctypes
import mmap
import sys

import numpy as np
import torch
from helper_requests import BF16, FLOATS, GEMM_DTYPES, Helpers, exact

import dlop

ROOM = 48 << 20


class Arena:
    """Memory for one operand."""

    def __init__(self):
        self.bytes = np.frombuffer(mmap.mmap(-1, ROOM + 2 * mmap.PAGESIZE), np.uint8)
        for guard in (0, ROOM + mmap.PAGESIZE):
            address = ctypes.c_void_p(self.bytes.ctypes.data + guard)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        self.bytes = self.bytes[mmap.PAGESIZE : -mmap.PAGESIZE]

    def place(self, rng, values, dtype, order, gap=0):
        """`values` with their dimensions in this order in memory, and `gap` elements after each line."""
        shape = [values.shape[i] for i in order]
        count = int(np.prod(shape[:-1])) * (shape[-1] + gap)
        before, after = rng.choice([0, 1, 64, 300], 2)
        everything = self.bytes.view(dtype)
        size = before + count + after
        self.used = everything[:size] if rng.random() < 0.25 else everything[-size:]
        self.used.view(np.uint8)[...] = self.fill = 0x55 if np.dtype(dtype).kind in "iu" else 0xFF
        lines = self.used[before : before + count].reshape(*shape[:-1], -1)
        self.array = lines[..., : shape[-1]].transpose(np.argsort(order))
        self.array[...] = values
        return self.array

    def take_result(self):
        """What was written, once it is sure that nothing around it was."""
        result = self.array.astype(np.float64)
        self.array[...] = np.full(self.array.itemsize, self.fill, np.uint8).view(self.array.dtype)[0]
        assert (self.used.view(np.uint8) == self.fill).all(), "it wrote outside its result"
        return result


def integers(rng, shape, dtype=np.float32):
    return rng.integers(0 if dtype == np.uint8 else -2, 3, shape).astype(np.float64)


def spoil_one(rng, values):
    values[tuple(rng.integers(values.shape))] = np.nan


def assert_exact(actual, expected, dtype):
    np.testing.assert_array_equal(actual, np.asarray(expected).astype(dtype).astype(np.float64))


def draw_geometry(rng):
    rank = int(rng.choice([1, 2, 2, 3]))
    groups = int(rng.choice([1, 1, 1, 2, 3, 16]))
    channels = [1, 1, 2] if groups == 16 else [1, 2, 3, 4, 8, 16, 17, 24, 48] + [64, 128] * (groups == 1)
    inputs, outputs = rng.choice(channels, 2)
    # One axis may be far longer than the others, and so may the kernel along one.
    kernel, spare = rng.choice([1, 1, 2, 3, 3], rank), rng.integers(0, [120, 16, 4][rank - 1], rank)
    kernel[rng.integers(rank)] = rng.choice([1, 3, 3, 3, 4, 5, 7, 7, 11, 31])
    if rng.random() < 0.25:
        spare = rng.integers(0, 4, rank)
        spare[rng.choice([-1, rng.integers(rank)])] = rng.integers(60, 260)
        inputs, outputs = np.minimum([inputs, outputs], 24)
    stride, dilation = rng.choice([1, 1, 1, 2, 2, 4], rank), rng.choice([1] * 8 + [2, 2, 3, 12], rank)
    dilation[kernel > 7] = 1
    reach = dilation * (kernel - 1) + 1
    if rng.random() < 0.5:  # as in a network
        padding = rng.integers(0, reach // 2 + 1)
        size = np.maximum(reach, stride) + spare
    else:
        padding = rng.integers(0, reach + 2)
        size = np.maximum(reach - 2 * padding, 1) + rng.integers(0, rng.choice([2, 6]), rank)
    if groups * inputs * np.prod(size + 2 * padding) * max(np.prod(kernel), outputs) > 2e6:
        return draw_geometry(rng)
    return groups, inputs, outputs, size, kernel, stride, padding, dilation


class Sweep:
    def __init__(self, helpers, gemm_relu, conv_relu):
        self.helpers = Helpers(dlop.library.load(helpers))
        self.gemm_relu = dlop.library.load(gemm_relu).gemm_relu
        self.conv_relu = dlop.library.load(conv_relu).conv_relu
        self.arenas = [Arena() for _ in range(4)]

    def gemm(self, rng):
        types = GEMM_DTYPES[rng.integers(len(GEMM_DTYPES))]
        m, n, k = (int(rng.integers(1, rng.choice([3, 10, 20, 70, 70, 300]))) for _ in range(3))
        if rng.random() < 0.2:
            m, n, k = rng.permutation(
                [min(m, 70), min(n, 140), rng.choice([64, 128, 785, 1100, 2048, 9001, 20_003])]
            )
        batch = int(rng.choice([1, 1, 1, 2, 3, 17, 2500 if m * n * k < 100 else 1])) if m * n * k < 1e5 else 1
        alpha, beta = rng.choice([1, 1, 1, -2]), rng.choice([0, 0, 1, 2])
        relu, biased, spoilt = rng.random(3) < 0.4
        orders = [[(0, 1, 2), (0, 2, 1)][int(rng.random() < share)] for share in (0.3, 0.5, 0.1)]
        gaps = rng.choice([0, 0, 1, 5], 3)
        print(
            "gemm", *(t.__name__ for t in types), batch, m, n, k, orders, gaps, alpha, beta, relu, flush=True
        )

        a, b = (
            integers(rng, (rng.choice([1, batch]), *s), t)
            for s, t in zip([(m, k), (k, n)], types[:2], strict=True)
        )
        c, bias = integers(rng, (batch, m, n)), integers(rng, n) * biased
        if spoilt and np.dtype(types[0]).kind not in "iu":
            spoil_one(rng, a)
            spoil_one(rng, b)
        placed = [
            arena.place(rng, *operand)
            for arena, *operand in zip(
                self.arenas[:3], (a, b, c if beta else c + 99), types, orders, gaps, strict=True
            )
        ]
        placed_bias = self.arenas[3].place(rng, bias, types[2], [0]) if biased else None
        self.helpers.gemm(*placed, placed_bias, alpha, beta, "relu" if relu else "none")
        expected = alpha * (a @ b) + beta * c + bias
        assert_exact(self.arenas[2].take_result(), np.maximum(expected, 0) if relu else expected, types[2])

        if types[0] == types[2] and rng.random() < 0.5:
            weight = dlop.Constant(placed[1][0])
            for _ in range(2):
                y = self.gemm_relu(placed[0], weight, placed_bias)
                assert_exact(y.astype(np.float64), np.maximum(a @ b[0] + bias, 0), types[2])

    def conv(self, rng):
        dtype = [*FLOATS, BF16][rng.integers(5)]
        groups, inputs, outputs, size, kernel, stride, padding, dilation = draw_geometry(rng)
        rank, reach = len(size), dilation * (kernel - 1) + 1
        window = {"stride": stride.tolist(), "padding": padding.tolist(), "dilation": dilation.tolist()}
        x = integers(rng, (rng.choice([1, 1, 2, 3, 5]), groups * inputs, *size))
        w, bias = integers(rng, (groups * outputs, inputs, *kernel)), integers(rng, groups * outputs)
        relu, biased, spoilt = rng.random(3) < 0.4
        last = rng.random(3) < rng.choice([0, 0.5, 1])
        print(
            "conv", dtype.__name__, x.shape, w.shape, groups, window, last, relu, biased, spoilt, flush=True
        )

        convolve = getattr(torch.nn.functional, f"conv{rank}d")
        grad_y = integers(rng, (len(x), len(w), *(size + 2 * padding - reach) // stride + 1))
        if spoilt:
            spoil_one(rng, x)
        leaves = [exact(each).requires_grad_() for each in (x, w, bias * biased)]
        y = convolve(*leaves, groups=groups, **window)
        orders = [[0, *range(2, rank + 2), 1] if each else range(rank + 2) for each in last] + [[0]]

        def run(which, operands, written, *options):
            placed = [
                None if values is None else arena.place(rng, values, dtype, order)
                for arena, values, order in zip(self.arenas, operands, orders, strict=True)
            ]
            self.helpers.conv(which, *placed, *options, groups=groups, **window)
            for index, expected in written.items():
                if placed[index] is not None:
                    assert_exact(self.arenas[index].take_result(), expected, dtype)

        bias = bias if biased else None
        grad_w, grad_bias = torch.autograd.grad(y, leaves[1:], exact(grad_y), retain_graph=True)
        run("grad_weight", (x, w + 99, grad_y, bias), {1: grad_w, 3: grad_bias})
        if spoilt:
            spoil_one(rng, grad_y)
        (grad_x,) = torch.autograd.grad(y, leaves[0], exact(grad_y))
        run("grad_input", (x + 99, w, grad_y, None), {0: grad_x})
        y = y.detach()
        run("forward", (x, w, grad_y + 99, bias), {2: y.relu() if relu else y}, "relu" if relu else "none")

        if rank == 2 and (dilation == 1).all() and (size + 2 * padding[0] >= kernel).all():
            plain = {"stride": int(stride[0]), "padding": int(padding[0]), "groups": groups}
            expected, weight = convolve(exact(x), exact(w), **plain).relu(), dlop.Constant(w.astype(dtype))
            for _ in range(2):
                assert_exact(
                    self.conv_relu(x.astype(dtype), weight, **plain).astype(np.float64), expected, dtype
                )


def main(helpers, gemm_relu, conv_relu, seed, count):
    sweep = Sweep(helpers, gemm_relu, conv_relu)
    torch.set_num_threads(1)
    for case in range(int(seed), int(seed) + int(count)):
        rng = np.random.default_rng(case)
        threads = int(rng.choice([1, 2, 2, 3, 7]))
        dlop.set_num_threads(threads)
        print(f"seed {case}, {threads} threads:", end=" ")
        (sweep.conv if case % 3 == 0 else sweep.gemm)(rng)


if __name__ == "__main__":
    main(*sys.argv[1:])
