import numpy as np
import pytest
import scipy.sparse
import torch

import dlop

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|invariant)")
DENSE = np.array([[0.0, 1, 2], [3, 0, 0]])


@pytest.fixture
def sparse(plugin):
    return plugin("sparse")


@pytest.mark.parametrize("width", [np.int32, np.int64])
@pytest.mark.parametrize("cls", [scipy.sparse.csr_array, scipy.sparse.csr_matrix])
def test_scipy_keeps_its_class_and_index_width(sparse, bindings, cls, width):
    a = cls(DENSE)
    a.indices, a.indptr = a.indices.astype(width), a.indptr.astype(width)
    for given in a, dlop.Constant(a):
        y = sparse.transpose(given)
        assert (type(y), y.indices.dtype, y.indptr.dtype) == (cls, width, width)
        assert np.array_equal(y.toarray(), DENSE.T)
    assert bindings.address(a) == a.data.ctypes.data


def test_scipy_arrays_may_run_past_the_last_entry(sparse):
    a = scipy.sparse.csr_array(DENSE)
    a.data, a.indices = np.append(a.data, 9), np.append(a.indices, np.int32(99))
    assert np.array_equal(sparse.spmm(a, np.eye(3)), DENSE)


def test_torch_csr(sparse, bindings):
    a = torch.tensor(DENSE).to_sparse_csr()
    y = sparse.transpose(a)
    assert (y.layout, y.to_dense().tolist()) == (torch.sparse_csr, DENSE.T.tolist())
    assert bindings.address(a).item() == a.values().data_ptr()
    assert isinstance(sparse.spmm(scipy.sparse.csr_array(DENSE), torch.eye(3).double()), torch.Tensor)
    assert sparse.transpose(a.requires_grad_()).requires_grad


def test_other_formats_are_refused(sparse):
    for a in scipy.sparse.csc_array(DENSE), scipy.sparse.coo_array(DENSE), torch.tensor(DENSE).to_sparse():
        with pytest.raises(dlop.ArgumentError, match="'a' must be dense, CSR or row-sparse; got c"):
            sparse.transpose(a)


def test_validation_cannot_go_stale(sparse):
    a = scipy.sparse.csr_array(DENSE)
    validated = dlop.Constant(a)
    sparse.spmm(a, np.eye(3))
    a.indices[0] = 3
    for call in lambda: sparse.spmm(a, np.eye(3)), lambda: dlop.Constant(a):
        with pytest.raises(dlop.ArgumentError, match="indices"):
            call()
    assert np.array_equal(sparse.spmm(validated, np.eye(3)), DENSE)


def test_row_sparse_converts_sparse_gradients(sparse):
    table = torch.nn.Embedding(5, 2, sparse=True)
    table(torch.tensor([3, 1, 3])).sum().backward()
    grad = dlop.RowSparse.from_torch(table.weight.grad)
    dense = table.weight.grad.to_dense()
    assert torch.equal(grad.to_torch().to_dense(), dense)
    assert torch.equal(sparse.transpose(dlop.Constant(grad)).to_torch().to_dense(), dense.T)
    with torch.no_grad():
        expected = table.weight - 0.5 * dense
        sparse.sgd_update(table.weight, grad, 0.5)
    torch.testing.assert_close(table.weight, expected)
    with pytest.raises(dlop.ArgumentError, match="one sparse dimension"):
        dlop.RowSparse.from_torch(dense.to_sparse())


@pytest.mark.parametrize(
    ("indices", "shape", "message"),
    [
        ([0], (4, 2), "'indices' must be an array; got list"),
        (np.array([0]), (2**70, 2), r"'shape' must have sizes from 0 to 2\*\*62"),
        (np.array([0]), (4.0, 2), "'shape' must be a tuple of ints"),
    ],
)
def test_a_bad_row_sparse_is_refused_where_it_is_made(indices, shape, message):
    with pytest.raises(dlop.ArgumentError, match=f"RowSparse: {message}"):
        dlop.RowSparse(indices, np.ones((1, 2)), shape)
