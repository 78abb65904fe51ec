#pragma once

#include <dlop/host.hpp>
#include <string>
#include <vector>

#include "xla/services.h"

namespace dlop::bridge::xla {

// Makes `op` what custom calls mean by `name`.
void add_op(std::string name, const DlopOp& op);

// A custom call, bound. It serves one thread at a time.
//
// dlop/jax/_ffi.py writes the call. Its operands are the inputs that are present, and then a random op's seed
// and offset. Its results are the outputs that are present, and then the `mut` inputs, which are aliased. Its
// attributes are text:
//
//   op                  the name given to add_op
//   inputs, outputs     for each tensor of the op, 1 if it is present and 0 if not
//   unwanted, first     as in DlopArguments and DlopRandomKey
//   attr_NAME           as AttributeList::add_text reads it
class Site {
 public:
  Site(const XLA_FFI_CallFrame& frame, DLDeviceType platform);
  Site(const Site&) = delete;
  Site& operator=(const Site&) = delete;

  void run(const XLA_FFI_CallFrame& frame);

 private:
  const DlopOp& op_;
  const DLDeviceType platform_;
  Services services_;
  host::BoundCall call_;
  std::vector<DlopTensor> operands_;
  std::vector<DlopTensor> results_;
  std::vector<const DlopTensor*> inputs_;
  std::vector<const DlopTensor*> outputs_;
  DlopRandomKey key_{};
  DlopArguments arguments_{};
};

}  // namespace dlop::bridge::xla
