// A native kernel for the autograd keys, which spares ordinary calls a visit to Python.
//
// The stable interface cannot tell whether a tensor requires grad, or whether a mode or a transform is
// active. So this kernel is registered only if PyTorch also exports the few functions that can; a mangled
// name is not found once its arguments change. Otherwise the Python kernel serves every call.
#pragma once

#include <nanobind/nanobind.h>

#include "call.h"

namespace dlop::torch {

namespace nb = nanobind;

struct AutogradHooks {
  nb::object differentiate;  // (*arguments): the Python kernel
  nb::object record;         // (outputs, *arguments): adds a call that has run to the graph
};

// `sample` is a CPU tensor. `plain_keys` has the dispatch keys of it, and of such a tensor on CUDA.
// `dtype` gives a torch.dtype by dlop's name for it.
bool open_autograd(nb::handle sample, std::array<uint64_t, 2> plain_keys, nb::handle dtype);

// Leaves the results in `call`'s outputs.
void run_with_autograd(Call& call, const AutogradHooks& hooks);

}  // namespace dlop::torch
