// All that a call needs from an array library. Every function here needs the GIL.
#pragma once

#include <cstdint>

#include "errors.h"

namespace dlop::python {

struct Operand;

enum class Access : std::uint8_t { kRead, kWrite };

// Where a library has a call on a device queued.
struct Queue {
  void* stream = nullptr;
  // Whether the library's own work is in that stream's order. If not, the call must wait for its end.
  bool ordered = true;

  bool operator==(const Queue&) const = default;
};

class ArrayKind {
 public:
  // Makes `operand` describe `operand.array`. One that is only read may be swapped for a copy.
  virtual void view(Operand& operand, Access access) = 0;

  // A dense array for the device, dtype and shape in `tensor`, whose `data` it sets. `like` is an array of
  // this kind on that device, or null on the CPU.
  virtual nb::object allocate(DLTensor& tensor, nb::handle like) = 0;

  // Whether `allocate` follows the tensor's strides. If not, they are row-major.
  virtual bool takes_strides() const { return false; }

  // Whether memory from `allocate` that is dropped at once lasts until the work queued on it is done.
  virtual bool lends_workspace(nb::handle /*like*/) { return true; }

  // An array with the dtype and shape of `tensor` over the memory of `base`, which is dense.
  virtual nb::object alias(const Operand& base, const DLTensor& tensor) = 0;

  // What the user gets for a result of `allocate` or `alias`, once the op has run.
  virtual nb::object publish(nb::object array, nb::handle /*like*/) { return array; }

  // For an array on a device other than the CPU.
  virtual Queue queue(DLDevice /*device*/, nb::handle /*array*/) { return {}; }

  // Tells the library that an op has written to `array`.
  virtual void mark_written(nb::handle /*array*/) {}

 protected:
  ~ArrayKind() = default;
};

void import_numpy();
ArrayKind& numpy_kind();
bool is_plain_numpy_array(nb::handle object);
bool is_numpy_array_or_scalar(nb::handle object);

ArrayKind& torch_kind();
// Null unless `object` is a PyTorch tensor. It never imports PyTorch.
ArrayKind* torch_kind_of(nb::handle object);

// Serves any object with `__dlpack__`.
ArrayKind& dlpack_kind();

}  // namespace dlop::python
