import pytest
import torch
from torch.testing import assert_close

import dlop

DENSE = torch.tensor([[0.0, 2, 0], [1, 0, 3]], dtype=torch.float64)


@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_csr_in_and_out(ops, index):
    a = DENSE.to_sparse_csr()
    a = torch.sparse_csr_tensor(a.crow_indices().to(index), a.col_indices().to(index), a.values(), a.shape)
    y = ops("sparse").transpose(a)
    assert (y.layout, y.col_indices().dtype) == (torch.sparse_csr, index)
    assert_close(y.to_dense(), DENSE.T)
    assert ops("bindings").address(a).item() == a.values().data_ptr()


def test_the_layout_picks_the_form(ops):
    for a in DENSE, DENSE.to_sparse(1):
        y = ops("sparse").transpose(a)
        assert y.layout == a.layout
        assert_close(y.to_dense(), DENSE.T)
    with pytest.raises(
        dlop.ArgumentError, match="transpose: 'a' is a COO tensor, so it must have one sparse"
    ):
        ops("sparse").transpose(DENSE.to_sparse())


def test_spmm_has_a_sparse_gradient(ops):
    a, b = DENSE.to_sparse_csr().requires_grad_(), torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    upstream = torch.randn(2, 4, dtype=torch.float64)
    grad_a, grad_b = torch.autograd.grad(ops("sparse").spmm(a, b), (a, b), upstream)
    assert grad_a.layout == torch.sparse_csr
    assert_close((grad_a.to_dense(), grad_b), (upstream @ b.T * (DENSE != 0), DENSE.T @ upstream))
    assert torch.autograd.gradcheck(ops("sparse").spmm, (a, b), masked=True)
    checks = "test_schema", "test_autograd_registration"  # the others cannot make a CSR tensor fake
    assert set(torch.library.opcheck(ops("sparse").spmm, (a, b), test_utils=checks).values()) == {"SUCCESS"}


def test_fake_sparse_tensors(ops):
    mode = torch._subclasses.FakeTensorMode()
    a, b = mode.from_tensor(DENSE.to_sparse_csr()), mode.from_tensor(DENSE.T)
    with mode:
        product, transposed = ops("sparse").spmm(a, b), ops("sparse").transpose(a)
    assert (product.shape, transposed.shape, transposed.layout) == ((2, 2), (3, 2), torch.sparse_csr)


def test_bad_indices_are_refused(ops):
    a = torch.sparse_csr_tensor([0, 1, 1], [2], [1.0], (2, 2), check_invariants=False)
    with pytest.raises(dlop.ArgumentError, match=r"spmm: .*indices"):
        ops("sparse").spmm(a, torch.ones(2, 1))


@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_row_sparse_gradients_train_an_embedding(ops, index):
    table = torch.nn.Embedding(5, 2, sparse=True)
    rows, upstream = torch.tensor([3, 0, 3], dtype=index), torch.randn(3, 2)
    table(rows).backward(upstream)
    grad = ops("sparse").embedding_grad(upstream, rows, 5)
    assert_close(grad.to_dense(), table.weight.grad.to_dense())
    expected = table.weight - grad.to_dense()
    with torch.no_grad():
        ops("sparse").sgd_update(table.weight, grad, 0.5)
        ops("sparse").sgd_update(table.weight, table.weight.grad, lr=0.5)
    assert_close(table.weight, expected)
