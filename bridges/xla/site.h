#pragma once

#include <dlop/host.hpp>
#include <optional>
#include <string>
#include <vector>

#include "shared/attribute_list.h"
#include "xla/services.h"

namespace dlop::bridge::xla {

// Makes `op` what custom calls mean by `name`.
void add_op(std::string name, const DlopOp& op);
// `hook(name)` may add an op that a custom call names, before that call is refused. It runs on XLA's threads.
void on_unknown_op(void (*hook)(const char* name));

// A custom call, bound. It serves one thread at a time.
//
// dlop/jax/_ffi.py writes the call. Its operands are the inputs that are present, and then any words of
// dlop/jax/_words.py. Its results are the outputs that are present, then the `mut` inputs, which are aliased,
// and last an i32 for each data-dependent output's size. Its attributes are text:
//
//   op                  the name given to add_op
//   inputs, outputs     for each tensor of the op, 1 if it is present and 0 if not. A data-dependent
//                       output has 'A' plus the dimension; its buffer has the bound there, and gets the
//                       elements with no gaps
//   unwanted, first     as in DlopArguments and DlopRandomKey
//   attr_NAME           as AttributeList::add_text reads it
//   kinds               if it is there, a letter for each attribute: '-' for text, 'n' for None, or a traced
//                       number's type, as _words.py has it
//   padded              if it is there, four items for each tensor of which only a part counts: 'i' or 'o',
//   its
//                       position, the dimension, and the index of the true size among the last words. Its
//                       elements lie with no gaps
//   constant_POSITION   the identity of an input that never changes
class Site {
 public:
  Site(const XLA_FFI_CallFrame& frame, DLDeviceType platform);
  Site(const Site&) = delete;
  Site& operator=(const Site&) = delete;

  void run(const XLA_FFI_CallFrame& frame);

 private:
  // A data-dependent output.
  struct Open {
    int32_t position;
    int dimension;
    const DlopTensor* buffer;
    int64_t size = 0;
  };

  // A tensor with a size that a forward call found.
  struct Padded {
    DlopTensor* tensor;
    int dimension;
    size_t word;
    std::vector<int64_t> shape;
  };

  void bind(const uint32_t* words);
  static DlopStatus allocate(void* self, int32_t output, DlopPart part, DLTensor* tensor);

  const DlopOp& op_;
  const DLDeviceType platform_;
  Services services_;
  host::Context context_;
  AttributeList given_;
  std::string kinds_;
  std::vector<uint32_t> words_;  // of the traced attributes, and then of the true sizes
  std::vector<DlopAttr> attrs_;
  std::optional<host::BoundCall> call_;
  std::vector<Open> open_;
  std::vector<Padded> padded_;
  std::vector<DlopTensor> operands_;
  std::vector<DlopTensor> results_;
  std::vector<const DlopTensor*> inputs_;
  std::vector<const DlopTensor*> outputs_;
  DlopRandomKey key_{};
  DlopArguments arguments_{};
};

}  // namespace dlop::bridge::xla
