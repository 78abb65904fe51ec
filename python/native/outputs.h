#pragma once

#include <optional>
#include <vector>

#include "operand.h"
#include "rules/places.h"

namespace dlop::python {

// Makes the results of one run, as the kind of array that the inputs are.
class Outputs {
 public:
  // Sets the allocator of `arguments`. Messages name the `count` outputs after `params`.
  void prepare(DlopArguments& arguments, BoundCall& call, const DlopOp& op, rules::Params params, int count,
               std::span<Operand* const> operands);
  void clear();

  // Raises the run's error, or else the one that made an allocation fail.
  [[noreturn]] void raise(DlopError* error) const;

  // The Python object for an output that the caller did not give. If it is a view, `base` is the
  // operand that it views, or null to have it found.
  nb::object take(size_t index, const DlopTensor& tensor, const Operand* base);

 private:
  struct Allocation {
    size_t index;
    DlopPart part;
    nb::object array;
  };

  static DlopStatus allocate(void* context, int32_t output, DlopPart part, DLTensor* tensor) noexcept;
  const Operand* model(bool sparse) const;
  nb::object take_part(size_t index, DlopPart part);
  nb::object view(const DLTensor& tensor, const Operand* base) const;

  BoundCall* call_ = nullptr;
  const DlopOp* op_ = nullptr;
  std::span<const DlopParam* const> params_;
  int count_ = 0;
  std::span<Operand* const> operands_;
  std::vector<Allocation> allocations_;
  size_t cursor_ = 0;  // where the next search of `allocations_` starts, since results are taken in order
  std::optional<nb::python_error> failure_;
  size_t failed_index_ = 0;
};

}  // namespace dlop::python
