import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import dlop

sizes = st.integers(0, 9)
types = {"dtype": st.sampled_from([np.float32, np.float64]), "index": st.sampled_from([np.int32, np.int64])}


@pytest.fixture(scope="module")
def lib(device):
    return device.plugin("sparse")


def integers(shape, dtype, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def positions(count, bound, index, seed=1):
    return np.random.default_rng(seed).integers(0, max(bound, 1), count if bound else 0).astype(index)


def csr(shape, values, indices, indptr, index=np.int32):
    """Made without SciPy's constructor, which would check the indices and choose their width."""
    a = scipy.sparse.csr_array(shape)
    a.data, a.indices, a.indptr = np.asarray(values), np.array(indices, index), np.array(indptr, index)
    return a


def untidy_csr(m, k, count, dtype, index):
    count = count if m and k else 0
    indptr = np.searchsorted(np.sort(positions(count, m, index, seed=2)), np.arange(m + 1))
    return csr((m, k), integers(count, dtype), positions(count, k, index), indptr, index)


def untidy_rows(m, k, count, dtype, index):
    rows = positions(count, m, index)
    return dlop.RowSparse(rows, integers((len(rows), k), dtype), (m, k))


def dense(rows):
    whole = np.zeros(rows.shape, rows.dtype)
    np.add.at(whole, rows.indices, rows.values)
    return whole


def check_transpose(lib, a):
    y, expected = lib.transpose(a), a.T.tocsr()
    assert (y.shape, y.indices.dtype, y.indptr.dtype) == (expected.shape, a.indices.dtype, a.indices.dtype)
    assert_array_equal(y.indptr, expected.indptr)
    assert_array_equal(y.indices, expected.indices)
    assert_array_equal(y.data, expected.data, strict=True)


def check_spmm(lib, a, n):
    b, grad = integers((a.shape[1], n), a.dtype, 3), integers((a.shape[0], n), a.dtype, 4)
    assert_array_equal(lib.spmm(a, b), a @ b, strict=True)
    grad_a, grad_b = lib.spmm.vjp(a, b, grad)
    assert_array_equal(grad_b, a.T @ grad, strict=True)
    rows = np.repeat(np.arange(a.shape[0]), np.diff(a.indptr))
    assert_array_equal(grad_a.indptr, a.indptr, strict=True)
    assert_array_equal(grad_a.indices, a.indices, strict=True)
    assert_array_equal(grad_a.data, (grad @ b.T)[rows, a.indices], strict=True)


@given(m=sizes, k=sizes, count=st.integers(0, 40), n=st.integers(0, 150), **types)
def test_csr_ops_on_unsorted_and_repeated_columns(lib, m, k, count, n, dtype, index):
    a = untidy_csr(m, k, count, dtype, index)
    check_transpose(lib, a)
    check_spmm(lib, a, n)


@pytest.mark.parametrize("shape", [(3000, 700), (2, 5000), (5000, 1)], ids=str)
@pytest.mark.parametrize("index", [np.int32, np.int64])
@pytest.mark.slow_to_simulate
def test_csr_ops_large_enough_for_threads(lib, shape, index):
    a = untidy_csr(*shape, 300_000, np.float32, index)
    check_transpose(lib, a)
    for n in (1, 5):
        check_spmm(lib, a, n)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_vector_product_keeps_each_rows_nan_to_itself(lib, dtype):
    lengths = np.arange(20) * 7 % 20
    indptr = np.append(0, np.cumsum(lengths))
    values, columns = np.ones(indptr[-1], dtype), np.zeros(indptr[-1])
    values[indptr[1:-1:4]], columns[indptr[3:-1:4]] = np.nan, 1
    a, b = csr((20, 2), values, columns, indptr), np.array([[2], [np.inf]], dtype)
    assert_array_equal(lib.spmm(a, b), a @ b, strict=True)


def test_repeated_columns_add_up(lib):
    a = csr((1, 3), [1.0, 2, 3], [2, 0, 2], [0, 3])
    assert lib.spmm(a, np.array([[1.0], [10], [100]])).tolist() == [[402]]


def test_a_column_at_two_to_the_31(plugin, tmp_path):
    lib = plugin("sparse")
    a = csr((1, 2**31 + 1), np.float32([3]), [2**31], [0, 1], np.int64)
    b = np.memmap(tmp_path / "mostly_a_hole", np.float32, "w+", shape=(2**31 + 1, 1))
    b[-1] = 5
    assert lib.spmm(a, b).tolist() == [[15]]


@pytest.mark.parametrize(
    ("indices", "indptr", "field"),
    [([2], [0, 1, 1], "indices"), ([-1], [0, 1, 1], "indices"), ([], [0, 1, 0], "indptr")],
)
def test_bad_indices_are_refused(lib, indices, indptr, field):
    with pytest.raises(dlop.Error, match=f"transpose: .*{field}"):
        lib.transpose(csr((2, 2), np.ones(len(indices)), indices, indptr))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_pytorch_csr_and_its_gradients(plugin):
    lib = plugin("sparse")
    whole = torch.from_numpy(integers((5, 4), np.float32))
    a, b = whole.to_sparse_csr(), torch.from_numpy(integers((4, 3), np.float32))
    assert torch.equal(lib.transpose(a).to_dense(), whole.T)
    assert torch.equal(lib.spmm(a, b), whole @ b)
    assert torch.equal(lib.spmm.vjp(a, b, torch.ones(5, 3))[1], whole.T @ torch.ones(5, 3))


@given(m=sizes, k=sizes, count=st.integers(0, 12), **types)
def test_transpose_of_row_sparse(lib, m, k, count, dtype, index):
    a = untidy_rows(m, k, count, dtype, index)
    y = lib.transpose(a)
    assert_array_equal(dense(y), dense(a).T, strict=True)
    assert_array_equal(y.indices, np.flatnonzero(a.values.any(axis=0)).astype(index), strict=True)


def test_transpose_of_dense(lib):
    a = integers((4, 6), np.int16)[::-1, ::2]
    assert_array_equal(lib.transpose(a), a.T, strict=True)


@given(shape=st.sampled_from([(0, 3, 0), (4, 0, 2), (4, 3, 0), (5, 3, 12), (100, 64, 5000)]), **types)
def test_sgd_update_with_repeated_rows(lib, shape, dtype, index):
    grad = untidy_rows(*shape, dtype, index)
    w = integers(grad.shape, dtype, 5)
    expected = w - dense(grad) / 2
    lib.sgd_update(w, grad, lr=0.5)
    assert_array_equal(w, expected)


@given(rows=st.integers(1, 9), width=st.integers(1, 5), count=st.integers(0, 30), **types)
def test_an_embeddings_gradient_is_pytorchs(lib, rows, width, count, dtype, index):
    ids, grad = positions(count, rows, index), integers((count, width), dtype)
    w = torch.from_numpy(np.zeros((rows, width), dtype)).requires_grad_()
    torch.nn.functional.embedding(torch.from_numpy(ids), w).backward(torch.from_numpy(grad))
    got = lib.embedding_grad(grad, ids, rows=rows)
    assert_array_equal(got.indices, np.unique(ids), strict=True)
    assert_array_equal(dense(got), w.grad.numpy(), strict=True)


def test_an_embeddings_index_must_be_in_range(lib):
    with pytest.raises(
        dlop.Error, match=r"embedding_grad: 'index' must lie in \[0, rows=3\); got 3 at position 1"
    ):
        lib.embedding_grad(np.ones((2, 1)), np.array([0, 3]), rows=3)
