// All that a call needs from an array library. Every function here needs the GIL.
#pragma once

#include <cstdint>

#include "errors.h"

namespace dlop::python {

struct Operand;

enum class Access : std::uint8_t { kRead, kWrite };

class ArrayKind {
 public:
  // Makes `operand` describe `operand.array`. One that is only read may be swapped for a copy.
  virtual void view(Operand& operand, Access access) = 0;

  // A dense array for the device, dtype and shape in `tensor`, whose `data` it sets.
  virtual nb::object allocate(DLTensor& tensor) = 0;

  // An array with the dtype and shape of `tensor` over the memory of `base`, which is dense.
  virtual nb::object alias(const Operand& base, const DLTensor& tensor) = 0;

  // What the user gets for a result of `allocate` or `alias`, once the op has run.
  virtual nb::object publish(nb::object array, nb::handle /*like*/) { return array; }

  // The stream on which the library is queueing its work for a device other than the CPU.
  virtual void* stream(DLDevice /*device*/) { return nullptr; }

  // Tells the library that an op has written to `array`.
  virtual void mark_written(nb::handle /*array*/) {}

 protected:
  ~ArrayKind() = default;
};

void import_numpy();
ArrayKind& numpy_kind();
bool is_plain_numpy_array(nb::handle object);
bool is_numpy_array_or_scalar(nb::handle object);

// Null unless `object` is a PyTorch tensor. It never imports PyTorch.
ArrayKind* torch_kind_of(nb::handle object);

// Serves any object with `__dlpack__`.
ArrayKind& dlpack_kind();

}  // namespace dlop::python
