"""The cost of a call through torch.ops, beside PyTorch's own ways to add an operator."""

import torch
from harness import ROOT, best_times, report
from torch.utils.cpp_extension import load_inline

import dlop

# What PyTorch's guide to custom operators advises: a kernel in C++, with its autograd registered in Python.
PEER = """
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

at::Tensor square(const at::Tensor& given) {
  TORCH_CHECK(given.scalar_type() == at::kFloat);
  const at::Tensor x = given.contiguous(), y = at::empty(x.sizes(), x.options());
  const float* from = x.const_data_ptr<float>();
  float* to = y.mutable_data_ptr<float>();
  for (int64_t i = 0, count = x.numel(); i < count; ++i) to[i] = from[i] * from[i];
  return y;
}

TORCH_LIBRARY(peer, library) { library.def("square(Tensor x) -> Tensor"); }
TORCH_LIBRARY_IMPL(peer, CPU, library) { library.impl("square", square); }
"""


def build_peer():
    folder = ROOT / "build/torch_peer"
    folder.mkdir(exist_ok=True)
    load_inline(
        "peer",
        PEER,
        extra_cflags=["-O2"],
        build_directory=str(folder),
        is_python_module=False,
        no_implicit_headers=True,
    )
    torch.library.register_autograd(
        "peer::square",
        lambda ctx, grad: 2 * grad * ctx.saved_tensors[0],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
    )
    return torch.ops.peer.square


def main():
    basics = dlop.library.compile(ROOT / "examples/basics")
    ours, peer = dlop.torch.register(basics).square, build_peer()
    x, w, grad = torch.tensor([3.0]), torch.tensor([3.0], requires_grad=True), torch.ones(1)
    assert ours(w) == peer(w) == 9

    plain, relu, plain_peer = best_times(lambda: ours(x), lambda: torch.relu(x), lambda: peer(x))
    report("square through torch.ops, no grad needed", plain, "torch.relu", relu, at_most=3)
    report("", plain, "C++ op, Python autograd", plain_peer)

    in_place = dlop.torch.register(dlop.library.compile(ROOT / "benchmarks/native/loops.cpp")).square_
    written, pure = best_times(lambda: in_place(grad), lambda: ours(x))
    report("square in place through torch.ops", written, "the pure op", pure, at_most=1.5)

    recording, direct, recording_peer = best_times(lambda: ours(w), lambda: basics.square(w), lambda: peer(w))
    report(
        "square through torch.ops, recording",
        recording,
        "C++ op, Python autograd",
        recording_peer,
        at_most=0.5,
    )
    report("lib.square, recording", direct, "C++ op, Python autograd", recording_peer)

    both, both_peer = best_times(
        lambda: torch.autograd.grad(ours(w), w, grad), lambda: torch.autograd.grad(peer(w), w, grad)
    )
    report("square through torch.ops, forward and backward", both, "C++ op, Python autograd", both_peer)


if __name__ == "__main__":
    main()
