import ctypes
import shutil
from pathlib import Path

import numpy as np
import philox_reference as reference
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from toolchain import PLUGINS, build, needs_toolkit

import dlop


@pytest.fixture(scope="module", params=["dispatched", "portable"])
def philox(request, plugin, tmp_path_factory):
    if request.param == "dispatched":
        return plugin("authoring_philox")
    output = tmp_path_factory.mktemp("philox") / "portable.so"
    flags = ["-O2", "-DDLOP_PORTABLE", '-DNAME="philox_portable"']
    return dlop.library.load(build(PLUGINS / "authoring_philox.c", output, *flags))


def draw(philox, words, count, begin=0, number=0):
    return philox.draw(np.array(words, np.uint64), begin=begin, count=count, number=number)


near_a_carry = st.integers(2**34 - 300, 2**34 + 8)


@given(
    seed=st.integers(0, 2**64 - 1),
    offset=(st.integers(0, 2**64 - 1) | near_a_carry).map(lambda n: n - n % 4),
    first=st.integers(0, 2**63) | near_a_carry,
    begin=st.integers(0, 9),
    count=st.integers(0, 600),
    number=st.integers(0, 65534),
)
def test_every_form_agrees_with_numpy(philox, seed, offset, first, begin, count, number):
    bits, uniform, normal = draw(philox, [seed, offset, first], count, begin, number)
    these, following = (reference.bits(seed, offset, first + begin, count, d) for d in (number, number + 1))
    for form in range(2):
        assert_array_equal(bits[form], these)
        assert_array_equal(uniform[form], reference.uniform(these))
        assert_allclose(normal[form], reference.normal(these, following), rtol=0, atol=5e-6)


def test_a_bulk_normal_is_the_same_at_any_position(philox):
    whole = draw(philox, [1, 0, 0], 1000)[2][1]
    for begin in (1, 7, 130, 999):
        assert_array_equal(draw(philox, [1, 0, 0], 1000 - begin, begin)[2][1], whole[begin:])


def test_words_on_the_device_replace_the_seed_and_move_the_offset(philox):
    bits = draw(philox, [1, 8, 5, 99, 12], 200)[0]
    assert_array_equal(bits, [reference.bits(99, 20, 5, 200)] * 2)


def test_the_extremes_stay_in_range(philox):
    edges = [0, 1, 2, 255, 256, 2**30, 2**31 - 1, 2**31, 3 * 2**30, 2**32 - 257, 2**32 - 129, 2**32 - 1]
    first, second = (grid.ravel() for grid in np.meshgrid(*[np.array(edges, np.uint32)] * 2))
    uniform, normal = philox.shape(first, second)
    assert (uniform.min(), uniform.max()) == (0, 1 - 2**-24)
    assert_allclose(normal, reference.normal(first, second), rtol=0, atol=5e-6)
    assert 6.5 < abs(normal).max() < 6.6


def test_the_bits_are_those_that_curand_gave_on_a_gpu(philox):
    bits = draw(philox, [42, 0, 0], 16)[0]
    assert bits[:, ::4].tolist() == [[0x9CEAF053, 0x02933769, 0x65FE70A6, 0x0A51A6B2]] * 2


@needs_toolkit
@pytest.mark.parametrize("seed", [0, 42, 0xFEDCBA9876543210])
def test_the_bits_are_those_of_curands_host_generator(philox, seed):
    toolkit = Path(shutil.which("nvcc")).resolve().parents[1]
    curand = ctypes.CDLL(str(next(toolkit.glob("lib*/libcurand.so"), "libcurand.so")))
    # It takes one block from each of 65,536 subsequences, and then the next block from each.
    words = np.empty((3, 4 * 65536), np.uint32)
    generator, philox4_32_10 = ctypes.c_void_p(), 161
    assert curand.curandCreateGeneratorHost(ctypes.byref(generator), philox4_32_10) == 0
    assert curand.curandSetPseudoRandomGeneratorSeed(generator, ctypes.c_uint64(seed)) == 0
    assert (
        curand.curandGenerate(generator, ctypes.c_void_p(words.ctypes.data), ctypes.c_size_t(words.size)) == 0
    )
    assert curand.curandDestroyGenerator(generator) == 0
    for row, (offset, number) in enumerate([(0, 0), (0, 1), (4, 1)]):
        assert_array_equal(draw(philox, [seed, offset, 0], 4 * 65536, number=number)[0], [words[row]] * 2)
