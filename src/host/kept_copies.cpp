#include "host/kept_copies.h"

#include <algorithm>

#include "host/helpers/operands.h"

namespace dlop::impl {
namespace {

// A kernel may use an input whole, transposed, or a part at a time, but its copies must not grow for ever.
constexpr size_t kMostParts = 1024;
constexpr int64_t kMostCopies = 2;

bool same_layout(const DLTensor& a, const DLTensor& b) {
  return a.dtype == b.dtype && std::ranges::equal(shape_of(a), shape_of(b)) &&
         std::equal(a.strides, a.strides + a.ndim, b.strides);
}

// An input's gaps are not vouched for, so one that has any holds nothing.
bool holds(const Slot& slot, const DLTensor& operand) {
  const DLTensor& input = slot.tensor.dl;
  if ((slot.tensor.flags & DLOP_TENSOR_VOUCHED) == 0 || slot.source != Slot::Source::Given ||
      slot.is_output || slot.is_sparse()) {
    return false;
  }
  const ByteSpan outer = byte_span(input);
  const ByteSpan inner = byte_span(operand);
  const int64_t offset = offset_from(input, operand);
  return offset >= outer.begin - inner.begin && offset <= outer.end - inner.end &&
         outer.end - outer.begin == byte_count(input) && !may_overlap_itself(input);
}

}  // namespace

KeptCopies::Input& KeptCopies::entry_for(const Slot& slot) {
  const DlopTensor& tensor = slot.tensor;
  const auto found = std::ranges::find(inputs_, slot.position, &Input::position);
  if (found != inputs_.end()) {
    if (found->identity == tensor.identity && found->version == tensor.version &&
        same_layout(found->layout, tensor.dl)) {
      return *found;
    }
    inputs_.erase(found);
  }
  inputs_.push_back({slot.position, tensor.identity, tensor.version, View(tensor.dl)});
  return inputs_.back();
}

KeptCopy* KeptCopies::find(std::span<const Slot> slots, const DLTensor& operand) {
  const auto holder = std::ranges::find_if(slots, [&](const Slot& slot) { return holds(slot, operand); });
  const auto writes_it = [&](const Slot& slot) {
    return slot.written && slot.source == Slot::Source::Given && may_overlap(slot.tensor.dl, operand);
  };
  if (holder == slots.end() || std::ranges::any_of(slots, writes_it)) return nullptr;

  Input& input = entry_for(*holder);
  const int64_t offset = offset_from(holder->tensor.dl, operand);
  for (Part& part : input.parts) {
    if (part.offset == offset && same_layout(part.layout, operand)) return &part.copy;
  }
  const ByteSpan span = byte_span(operand);
  const int64_t bytes = input.bytes + std::min(byte_count(operand), span.end - span.begin);
  if (input.parts.size() == kMostParts || bytes / kMostCopies > byte_count(input.layout)) return nullptr;
  input.parts.push_back({offset, View(operand)});
  input.bytes = bytes;
  return &input.parts.back().copy;
}

}  // namespace dlop::impl
