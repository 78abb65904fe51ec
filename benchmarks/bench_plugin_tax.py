"""What it costs a decoder to have its int8 kernel in a plugin, and not linked in."""

import ctypes
import statistics
import subprocess

import numpy as np
from harness import ROOT, best_times, duration, report

import dlop

BUILD = ROOT / "build/dev"
PLUGIN = BUILD / "examples/intgemm.so"
# Self-attention's four projections, cross-attention's two, and the feed-forward pair.
LAYER = [(512, 512)] * 6 + [(512, 2048), (2048, 512)]


def token_times(native: ctypes.CDLL, shapes: list[tuple[int, int]]) -> list[float]:
    """Seconds for one token: linked in, through the plugin from C++, and through it from Python."""
    random = np.random.default_rng(0)
    products = [
        (
            random.integers(-128, 128, (1, k), np.int8),
            random.integers(-128, 128, (k, n), np.int8),
            np.empty((1, n), np.int32),
        )
        for k, n in shapes
    ]
    decoder = ctypes.c_void_p(native.decoder_create(bytes(PLUGIN)))
    assert decoder
    for a, w, y in products:
        pointers = (ctypes.c_void_p(array.ctypes.data) for array in (a, w, y))
        assert native.decoder_add(decoder, *pointers, *map(ctypes.c_int64, w.shape))
    intgemm = dlop.library.load(PLUGIN).intgemm
    vouched = [(a, dlop.Constant(w), y) for a, w, y in products]

    def from_python() -> None:
        for a, w, y in vouched:
            intgemm(a, w, out=y)

    sides = (
        lambda: native.decoder_run_linked(decoder),
        lambda: native.decoder_run_plugin(decoder),
        from_python,
    )
    expected = [a.astype(np.float64) @ w.astype(np.float64) for a, w, _ in products]
    for side in sides:
        for _, _, y in products:
            y.fill(0)
        side()
        assert all(np.array_equal(y, right) for (_, _, y), right in zip(products, expected, strict=True))
    times = best_times(*sides, rounds=60, round_seconds=0.005)
    native.decoder_free(decoder)
    return times


def main() -> None:
    subprocess.run(
        ["cmake", "--build", BUILD, "--target", "plugin_tax", "intgemm"], check=True, capture_output=True
    )
    native = ctypes.CDLL(str(BUILD / "benchmarks/plugin_tax.so"))
    native.decoder_create.restype = ctypes.c_void_p
    native.decoder_add.restype = native.decoder_run_plugin.restype = ctypes.c_bool
    dlop.set_num_threads(1)

    # Each side has its own packed weights, and where those land in the cache matters as much as the tax. So
    # set up several times, and take the set-up with the median ratio.
    trials = [token_times(native, LAYER * 6) for _ in range(9)]
    for side, caller, target in ((1, "C++", 1.01), (2, "Python", None)):
        ratios = [times[side] / times[0] for times in trials]
        times = trials[ratios.index(statistics.median(ratios))]
        report(f"a token of 48 products, from {caller}", times[side], "kernel linked in", times[0], target)
        print(f"  over the set-ups: {min(ratios):.3f}x to {max(ratios):.3f}x")

    linked, *others = token_times(native, [(2, 32)] * 48)
    cpp, python = (duration((time - linked) / 48) for time in others)
    print(f"added to a call, on 2x32 weights: {cpp} from C++, {python} from Python")


main()
