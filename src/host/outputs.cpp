#include "host/outputs.h"

#include <limits>

#include "base/huge_pages.h"

namespace dlop::impl {
namespace {

void allocate_sparse(Slot& slot, const DlopArguments& arguments, int64_t count, int32_t index_bits) {
  const std::string& name = slot.spec->name;
  const DLTensor& whole = slot.given;
  const bool csr = slot.tensor.format == DLOP_FORMAT_CSR;
  if (index_bits != 32 && index_bits != 64) {
    refuse("its kernel must give '{}' indices of 32 or 64 bits; got {}", name, index_bits);
  }
  constexpr int64_t kMost32 = std::numeric_limits<int32_t>::max();
  if (index_bits == 32 && count > 0 && (whole.shape[csr ? 1 : 0] - 1 > kMost32 || (csr && count > kMost32))) {
    refuse("'{}' is {} with {} entries, which needs 64-bit indices; got 32", name, describe(whole), count);
  }
  const DLDataType index_type = index_bits == 32 ? kI32 : kI64;
  SparseParts& parts = *slot.parts;
  parts.values.assign_dense(whole.device, whole.dtype, shape_of(whole).first(csr ? 1 : whole.ndim));
  parts.values.shape[0] = count;
  parts.indices.assign_dense(whole.device, index_type, {&count, 1});
  const int64_t pointers = whole.shape[0] + 1;
  parts.indptr.assign_dense(whole.device, index_type, {&pointers, 1});
  const auto allocate = [&](DlopPart part, View& tensor) {
    check_layout(tensor, name);
    allocate_part(arguments, slot.position, part, tensor, name);
  };
  allocate(DLOP_PART_VALUES, parts.values);
  allocate(DLOP_PART_INDICES, parts.indices);
  if (csr) allocate(DLOP_PART_INDPTR, parts.indptr);
  parts.attach_to(slot.tensor);
}

void allocate_data_dependent(CallLayout& layout, Slot& slot, const DlopArguments& arguments, int64_t count) {
  const std::string& name = slot.spec->name;
  if (count > slot.open_bound) {
    fail(DLOP_FAILED, "its kernel must give '{}' a size of at most {}; got {}", name, slot.open_bound, count);
  }
  for (const Slot& other : layout.outputs()) {
    if (other.allocated && other.open_dimension >= 0 && other.open_symbol == slot.open_symbol &&
        other.given.shape[other.open_dimension] != count) {
      fail(DLOP_FAILED, "its kernel must give '{}' the size {}, as it gave '{}'; got {}", name,
           other.given.shape[other.open_dimension], other.spec->name, count);
    }
  }
  slot.given.shape[slot.open_dimension] = count;
  slot.given.set_dense_strides();
  allocate_part(arguments, slot.position, DLOP_PART_DENSE, slot.given, name);
  slot.tensor.dl = slot.given;
}

}  // namespace

void allocate_part(const DlopArguments& arguments, int32_t output, DlopPart part, View& tensor,
                   std::string_view name) {
  DLTensor request = tensor;
  request.data = nullptr;
  const DlopStatus status = arguments.allocate(arguments.allocate_context, output, part, &request);
  tensor.data = first_element(request);
  if (status != DLOP_OK || (tensor.data == nullptr && element_count(tensor) > 0)) {
    fail(status == DLOP_OK ? DLOP_OUT_OF_MEMORY : status, "could not allocate {} on {} for '{}'",
         describe(tensor), describe(tensor.device), name);
  }
  if (!is_aligned(tensor))
    refuse("the memory allocated for '{}' is not aligned for {}", name, describe(tensor.dtype));
  if (tensor.device.device_type == kDLCPU) advise_huge_pages(tensor.data, byte_count(tensor));
}

void allocate_deferred(CallLayout& layout, const DlopArguments& arguments, int32_t output, int64_t count,
                       int32_t index_bits) {
  const std::span<Slot> outputs = layout.outputs();
  if (output < 0 || output >= std::ssize(outputs) || outputs[output].source != Slot::Source::Deferred) {
    fail(DLOP_FAILED,
         "its kernel allocated output {}, which is not a sparse or data-dependent one of this call", output);
  }
  Slot& slot = outputs[output];
  if (slot.allocated) fail(DLOP_FAILED, "its kernel allocated '{}' twice", slot.spec->name);
  if (count < 0) fail(DLOP_FAILED, "its kernel gave '{}' the negative size {}", slot.spec->name, count);
  if (slot.is_sparse()) {
    allocate_sparse(slot, arguments, count, index_bits);
  } else {
    allocate_data_dependent(layout, slot, arguments, count);
  }
  slot.allocated = true;
}

}  // namespace dlop::impl
