#pragma once

#include <array>
#include <memory>
#include <unordered_map>

#include "array_kind.h"
#include "bound_call.h"

namespace dlop::python {

struct Constant;

// A Python argument as the host sees it. It points into itself, so it stays where it is made.
struct Operand {
  Operand() = default;
  Operand(const Operand&) = delete;
  Operand& operator=(const Operand&) = delete;
  ~Operand() = default;

  // Describes any array, sparse tensor or Constant. The operand must be new or cleared.
  void view(nb::handle object, Access access);
  void clear();

  // For array kinds. It copies the shape and strides, which another thread may change during the call.
  void describe(const DLTensor& from);
  void set_rank(int rank);
  // Describes `array` as a sparse tensor, or refuses it.
  void view_sparse(Access access);

  bool is_sparse() const { return tensor.format != DLOP_FORMAT_DENSE; }
  // The operand that holds the elements: this one, unless it is sparse or stands for a Constant.
  const Operand& values() const;

  DlopTensor tensor{.struct_size = sizeof(DlopTensor)};
  ArrayKind* kind = nullptr;
  nb::object array;
  nb::object owner;  // whatever else keeps the memory alive
  Constant* constant = nullptr;
  bool tracked = false;  // a framework is recording derivatives through it; nothing else is filled in
  bool scalar = false;   // a NumPy scalar, which leaves the type of the result to other arguments
  std::unique_ptr<std::array<Operand, 3>> parts;  // values, indices and indptr
  std::array<int64_t, DLOP_MAX_RANK> shape;
  std::array<int64_t, DLOP_MAX_RANK> strides;
};

// The native half of dlop.Constant: a tensor that never changes, and the bound calls whose state
// depends on it.
struct Constant {
  // Nothing else may refer to the memory of `array`.
  explicit Constant(nb::handle array);

  Operand operand;
  std::unordered_map<const DlopOp*, BoundCallPool> pools;
};

int64_t size_in_bytes(const DLTensor& tensor);
nb::object shape_tuple(const DLTensor& tensor);

}  // namespace dlop::python
