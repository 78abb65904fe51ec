#pragma once

#include <bit>
#include <memory>

#include "host/sparse.h"
#include "registry/signature.h"

namespace dlop::impl {

// One tensor of a bound call: how the caller last laid it out, and how the kernel gets to see it.
struct Slot {
  enum class Source : uint8_t {
    Absent,
    Given,
    Allocated,  // by the host, before the kernel runs
    Deferred,   // allocated when the kernel asks
    Viewed,     // its input's buffer
  };

  // Takes the address of a tensor that is in all else as `given` is. False if it is not.
  bool accept(const DlopTensor& other) {
    if (other.struct_size < sizeof other) return false;
    const DLTensor& dl = other.dl;
    const auto address = reinterpret_cast<uintptr_t>(dl.data) + dl.byte_offset;
    uint64_t differs = std::bit_cast<uint64_t>(dl.device) ^ std::bit_cast<uint64_t>(memory_device);
    differs |= std::bit_cast<uint32_t>(dl.dtype) ^ std::bit_cast<uint32_t>(given.dtype);
    differs |= static_cast<uint32_t>((dl.ndim ^ given.ndim) | (other.format ^ tensor.format));
    differs |= (other.flags & refused_flags) | ((address & alignment_mask) ^ misalignment);
    if (differs != 0 || (dl.data == nullptr && span.end != 0)) return false;
    if (dl.ndim > 0) {
      if (dl.shape == nullptr || (dl.strides == nullptr && !given_dense)) return false;
      const int64_t* strides = dl.strides != nullptr ? dl.strides : given.strides;
      int i = 0;
      do {
        if (dl.shape[i] != given.shape[i] || strides[i] != given.strides[i]) return false;
      } while (++i < dl.ndim);
    }
    set_data(reinterpret_cast<void*>(address));  // NOLINT(performance-no-int-to-ptr): `data` may be null
    tensor.flags = other.flags & ~dropped_flags;
    tensor.identity = other.identity;
    tensor.version = other.version;
    return true;
  }

  void set_data(void* data) { given.data = tensor.dl.data = data; }

  bool is_sparse() const { return tensor.format != DLOP_FORMAT_DENSE; }
  bool is_view() const { return spec->has(DLOP_PARAM_VIEWS); }

  // Sets whether the kernel gets a dense copy, and points `tensor` at the layout that it then sees.
  void set_staged(bool copy) {
    staged = copy;
    tensor.dl = copy ? static_cast<const DLTensor&>(dense) : broadcast;
    tensor.dl.data = given.data;
  }

  Source source = Source::Absent;
  bool written = false;
  bool given_dense = false;
  bool staged_for_layout = false;
  bool staged = false;  // for its layout, or in this run because of an overlap
  uint32_t refused_flags = 0;
  uint32_t dropped_flags = 0;  // those that do not hold of what the kernel sees
  uintptr_t alignment_mask = 0;
  uintptr_t misalignment = 0;
  DLDevice memory_device{};
  ByteSpan span;
  DlopTensor tensor{};  // what the kernel sees

  View given;
  View broadcast;  // `given` at the kernel's shape; its `data` is not kept up
  View dense;      // that shape without gaps; likewise

  const TensorSpec* spec = nullptr;
  int position = 0;  // among the inputs, or among the outputs
  bool is_output = false;
  std::unique_ptr<SparseParts> parts;

  // For a deferred output.
  bool allocated = false;
  int open_dimension = -1;
  DlopDim open_symbol = 0;
  int64_t open_bound = 0;
};

}  // namespace dlop::impl
