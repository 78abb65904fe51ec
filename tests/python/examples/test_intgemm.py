import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from toolchain import ROOT, build

import dlop


@pytest.fixture(scope="module", params=["dispatched", "portable"])
def intgemm(request, plugin, tmp_path_factory):
    if request.param == "dispatched":
        return plugin("intgemm").intgemm
    source = tmp_path_factory.mktemp("intgemm") / "portable.cpp"
    example = ROOT / "examples/intgemm"
    source.write_text((example / "intgemm.cpp").read_text().replace("LIBRARY(intgemm", "LIBRARY(portable"))
    return dlop.library.load(
        build(source, source.with_suffix(".so"), "-DDLOP_PORTABLE", f"-I{example}")
    ).intgemm


def matrix(*shape, seed=0):
    return np.random.default_rng(seed).integers(-128, 128, shape, np.int8)


def product(a, w):
    return a.astype(np.int32) @ w.astype(np.int32)


@given(m=st.integers(0, 5), k=st.integers(0, 70), n=st.integers(0, 100), layout=st.sampled_from("CF"))
def test_any_shape_and_layout(intgemm, m, k, n, layout):
    a, w = np.asarray(matrix(m, k), order=layout)[::-1], np.asarray(matrix(k, n, seed=1), order=layout)
    y = np.empty((m, n), np.int32, order=layout)
    intgemm(a, w, out=y)
    assert_array_equal(y, product(a, w))


def test_a_product_large_enough_for_threads(intgemm):
    a, w = matrix(33, 513), matrix(513, 300, seed=1)
    assert_array_equal(intgemm(a, w), product(a, w), strict=True)


def test_the_extremes_are_exact_at_the_greatest_depth(intgemm):
    a = np.repeat(np.array([[-128], [127], [-128]], np.int8), 131071, axis=1)
    assert_array_equal(intgemm(a, a.T), a.astype(np.int64) @ a.T.astype(np.int64))
    with pytest.raises(dlop.Error, match=r"intgemm: .*131071"):
        intgemm(matrix(1, 131072), matrix(131072, 1))


def test_a_write_to_a_plain_array_is_seen(intgemm):
    a, w = matrix(1, 64), matrix(64, 64)
    for seed in range(3):
        w[:] = matrix(64, 64, seed=seed)
        assert_array_equal(intgemm(a, w), product(a, w))


def test_constants_that_come_and_go_are_never_confused(intgemm):
    a, lasting = matrix(1, 64), matrix(64, 64, seed=99)
    kept = dlop.Constant(lasting)
    for seed in range(20):
        w = matrix(64, 64, seed=seed)
        assert_array_equal(intgemm(a, dlop.Constant(w)), product(a, w))
        assert_array_equal(intgemm(a, kept), product(a, lasting))


def test_a_vouched_weight_is_packed_once_for_each_identity_and_version(plugin):
    plugin("intgemm")
    vouch = plugin("authoring_caller").vouch
    a, old, new = matrix(1, 8), matrix(8, 8, seed=1), matrix(8, 8, seed=2)
    # Vouching falsely shows which values were packed.
    for w, identity, version, used in [
        (old, 1, 1, old),
        (new, 1, 1, old),
        (new, 1, 2, new),
        (old, 2, 2, old),
        (new, 0, 2, new),
        (new, 2, 2, old),
        (new[:, :3], 2, 2, new[:, :3]),
    ]:
        assert_array_equal(vouch(a, w, identity=identity, version=version), product(a, used))
