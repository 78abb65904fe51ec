// Memory that is vouched not to change: a dlop.Constant's, or a frozen tensor's until its version moves. It
// is known by address, since a compiled graph or autograd hands an operator other tensors over the same
// memory.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "shim.h"

namespace dlop::torch {

struct Constant {
  uintptr_t begin;
  uintptr_t end;
  uint64_t identity;
  Tensor frozen;  // shares the memory and the version counter; null for a dlop.Constant
};

// If `tensor` lies in such memory, marks it as vouched for and returns that. Any thread may call this.
std::shared_ptr<const Constant> vouch(DlopTensor& tensor);

// `on_forget` is called after each is removed.
void define_constants(nanobind::module_& module, void (*on_forget)());

}  // namespace dlop::torch
