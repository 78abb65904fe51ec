"""Rows, typed views and the parallel helpers, on each instruction set and from each compiler."""

import shlex
import subprocess

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal
from toolchain import INCLUDE, PLUGINS, WARNINGS, clang

import dlop

F32 = np.float32
FLOATS = {"f16": np.float16, "bf16": bfloat16, "f32": F32, "f64": np.float64}
LENGTHS = [0, 1, 3, 4, 7, 8, 15, 16, 17, 63, 64, 65, 2049, 5000]
BUILDS = {
    "widest": [],
    "avx2": ["-DDLOP_NO_AVX512"],
    "portable": ["-DDLOP_PORTABLE"],
    "unoptimised": ["-O0"],
    "clang": [],
}


@pytest.fixture(
    scope="module",
    params=[*list(BUILDS)[:3], *(pytest.param(each, marks=pytest.mark.full) for each in list(BUILDS)[3:])],
)
def rows(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "clang":
            patch.setenv("CXX", shlex.join(map(str, clang("clang++"))))
        return dlop.library.compile(PLUGINS / "rows.cpp", flags=[*WARNINGS, *BUILDS[request.param]])


def assert_same(ours, expected):
    assert ours.dtype == expected.dtype
    assert_array_equal(ours.astype(float), expected.astype(float))


@pytest.mark.parametrize("to", FLOATS)
@np.errstate(all="ignore")
def test_conversions_round_to_nearest(rows, to):
    every = np.arange(2**16, dtype=np.uint16)
    rng = np.random.default_rng(0)
    halves = [every.view(np.float16), every.view(bfloat16)]
    ties = [
        (each.astype(F32).view(np.uint32) + half).view(F32)
        for each, half in zip(halves, (0x1000, 0x8000), strict=True)
    ]
    anywhere = np.frombuffer(rng.bytes(40_000), F32)
    for x in (
        *halves,
        *ties,
        anywhere,
        anywhere.astype(float),
        np.int32([-3, 0, 1000]),
        np.array([True, False]),
    ):
        assert_same(rows.convert(x, to), x.astype(F32).astype(FLOATS[to]))


@pytest.mark.parametrize("to", FLOATS)
def test_a_tail_touches_nothing_else(rows, to):
    for length in LENGTHS:
        memory = np.full(length + 40, -1, FLOATS[to])
        rows.convert(np.ones(length, bfloat16), to, out=memory[1 : 1 + length])
        assert memory.astype(float).tolist() == [-1] + [1] * length + [-1] * 39


@pytest.mark.parametrize("dtype", [F32, np.float64, bfloat16])
def test_reductions(rows, dtype):
    for length, sign in zip(LENGTHS * 2, [1] * len(LENGTHS) + [-1] * len(LENGTHS), strict=True):
        x = (sign * np.random.default_rng(length).integers(2, 200, length)).astype(dtype)
        exact = x.astype(float)
        assert rows.reduce(x).tolist() == [
            (exact + 1).sum(),
            exact.max(initial=-np.inf),
            exact.min(initial=np.inf),
        ]


def test_a_reduction_keeps_a_nan_from_any_place(rows):
    for at in range(83):
        assert np.isnan(rows.reduce(np.where(np.arange(83) == at, np.nan, 1).astype(F32))).all()


def test_a_long_sum_stays_accurate(rows):
    assert_allclose(rows.reduce(np.full(10**7, 0.1, F32))[0], 1.1e7, rtol=5e-7)


def test_update_writes_the_rows_that_are_not_const(rows):
    by = np.resize(F32([2, 0, 4, np.nan, 0.25]), 37)
    a, b = np.arange(37, dtype=np.float16), np.resize(F32([0, 1, 9, np.nan]), 37)
    expected = a + np.where((by > 0) & (by < 4), by, -1), np.minimum(np.maximum(b, 0.5), by)
    by.flags.writeable = False
    rows.step(a, b, by)
    assert_array_equal((a, b), expected)


def test_a_view_follows_strides(rows):
    x = np.arange(60).reshape(6, 10).astype(bfloat16)[::-2, 1::3]
    assert_same(rows.transpose(x), x.T + bfloat16(1))


@pytest.mark.parametrize("shape", [(5,), (0, 3), (4, 0), (2, 3, 17), (1001, 33)], ids=str)
def test_parallel_results_do_not_depend_on_the_threads(rows, shape):
    x, results = np.random.default_rng(0).normal(size=shape).astype(F32), []
    for threads in 1, 2, 3, 7, 0:
        dlop.set_num_threads(threads)
        results.append([each.tobytes() for each in rows.sums(x)])
    assert results == results[:1] * 5
    total, columns, backwards = rows.sums(x)
    assert_allclose(total, x.sum(dtype=float), atol=1e-3)
    assert_allclose(columns, x.sum(tuple(range(x.ndim - 1)), float), atol=1e-4)
    assert_array_equal(backwards, x[..., ::-1])


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("lengths", "combined rows of 3 and 6 elements"),
        ("gaps", "used vectors on a row that has gaps"),
        ("merge", "merged dimensions of a tensor that has gaps between them"),
    ],
)
def test_a_misuse_fails_the_call(rows, how, message):
    with pytest.raises(dlop.Error, match=f"^misuse: the kernel {message}$"):
        rows.misuse(np.ones((2, 3), F32), [np.ones(1, F32)], how)


def test_it_compiles_for_another_cpu():
    """Without that CPU's C library, so the headers are this one's."""
    headers = subprocess.run(
        ["c++", "-xc++", "-E", "-v", "-"], input="", capture_output=True, text=True
    ).stderr
    folders = headers.partition("<...> search starts here:")[2].partition("End of")[0].split()
    options = [f"-isystem{folder}" for folder in folders if "/lib/gcc/" not in folder or "c++" in folder]
    target = ["--target=aarch64-linux-gnu", "-D__x86_64__=1", "-include", "stdint.h"]
    source = "#include <cstdio>\n#include <cstring>\n#include <new>\n#include <utility>\n#undef __x86_64__\n"
    source += f'#include "{PLUGINS / "rows.cpp"}"\n'
    command = [
        clang("clang++")[0],
        *target,
        *options,
        INCLUDE,
        "-std=c++17",
        "-O1",
        "-S",
        "-xc++",
        "-",
        "-o",
        "-",
    ]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert "fadd\tv" in done.stdout, done.stderr
