#include "base/layout.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>

#include "base/error.h"

namespace dlop::impl {
namespace {

// The bytes that a tensor's dimensions with strides under `period` cover, as an interval modulo `period`.
// Nothing if a larger stride is no multiple of `period`.
std::optional<ByteSpan> span_within_period(const DLTensor& tensor, int64_t period) {
  const int64_t size = element_bytes(tensor.dtype);
  auto begin = static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data) % static_cast<uint64_t>(period));
  int64_t length = size;
  for (int i = 0; i < tensor.ndim; ++i) {
    if (tensor.shape[i] == 1) continue;
    const int64_t stride = tensor.strides[i] * size;
    if (stride % period == 0) continue;
    if (std::abs(stride) > period) return std::nullopt;
    begin += std::min<int64_t>(0, stride * (tensor.shape[i] - 1));
    length += std::abs(stride) * (tensor.shape[i] - 1);
  }
  begin = (begin % period + period) % period;
  return ByteSpan{begin, begin + length};
}

// Whether the two take turns in memory, as two columns of one matrix do.
bool interleave(const DLTensor& a, const DLTensor& b) {
  for (int i = 0; i < a.ndim; ++i) {
    if (a.shape[i] == 1 || a.strides[i] == 0) continue;
    const int64_t period = std::abs(a.strides[i]) * element_bytes(a.dtype);
    auto first = span_within_period(a, period);
    auto second = span_within_period(b, period);
    if (!first || !second) continue;
    if (first->begin > second->begin) std::swap(first, second);
    if (first->end <= second->begin && second->end - period <= first->begin) return true;
  }
  return false;
}

}  // namespace

View::View(const DLTensor& tensor) : DLTensor{} {
  point_at_own();
  assign(tensor);
}

View::View(void* memory, DLDevice place, DLDataType type, std::span<const int64_t> sizes) : DLTensor{} {
  point_at_own();
  assign_dense(place, type, sizes);
  data = memory;
}

void View::assign(const DLTensor& tensor) {
  data = first_element(tensor);
  device = tensor.device;
  dtype = tensor.dtype;
  ndim = tensor.ndim;
  for (int i = 0; i < ndim; ++i) shape[i] = tensor.shape[i];
  if (tensor.strides == nullptr) {
    set_dense_strides();
  } else {
    for (int i = 0; i < ndim; ++i) strides[i] = tensor.strides[i];
  }
}

void View::assign_dense(DLDevice place, DLDataType type, std::span<const int64_t> sizes) {
  data = nullptr;
  device = place;
  dtype = type;
  ndim = static_cast<int32_t>(sizes.size());
  for (int i = 0; i < ndim; ++i) shape[i] = sizes[i];
  set_dense_strides();
}

void View::set_dense_strides() {
  uint64_t stride = 1;  // unsigned, since sizes may not have been checked yet
  for (int i = ndim - 1; i >= 0; --i) {
    strides[i] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(std::max<int64_t>(shape[i], 1));
  }
}

void View::broadcast_to(std::span<const int64_t> sizes) {
  const int added = static_cast<int>(sizes.size()) - ndim;
  ndim += added;
  for (int i = ndim - 1; i >= 0; --i) {
    strides[i] = i >= added && shape[i - added] == sizes[i] ? strides[i - added] : 0;
    shape[i] = sizes[i];
  }
}

void check_layout(const DLTensor& tensor, std::string_view name) {
  if (tensor.ndim < 0 || tensor.ndim > DLOP_MAX_RANK) {
    refuse("'{}' must have 0 to {} dimensions; got {}", name, DLOP_MAX_RANK, tensor.ndim);
  }
  if (tensor.ndim > 0 && tensor.shape == nullptr) {
    refuse("'{}' has {} dimensions, but its shape is null", name, tensor.ndim);
  }
  if (dtype_name(tensor.dtype) == nullptr) {
    refuse("'{}' must have a dtype that dlop knows; got {}", name, describe(tensor.dtype));
  }
  __int128 bytes = element_bytes(tensor.dtype);
  bool empty = false;
  for (const int64_t size : shape_of(tensor)) {
    if (size < 0) refuse("'{}' must have no negative size; got {}", name, describe(tensor));
    empty |= size == 0;
    bytes *= std::max<int64_t>(size, 1);
    if (bytes > kMaxExtent) refuse("'{}' must be at most 2^62 bytes; got {}", name, describe(tensor));
  }
  if (empty || tensor.strides == nullptr) return;
  __int128 reach = 1;
  for (int i = 0; i < tensor.ndim; ++i) {
    const __int128 stride = tensor.strides[i];
    reach += (stride < 0 ? -stride : stride) * (tensor.shape[i] - 1);
    if (reach > kMaxExtent / element_bytes(tensor.dtype)) {
      refuse("'{}' must span at most 2^62 bytes; got {} with strides [{}]", name, describe(tensor),
             fmt::join(tensor.strides, tensor.strides + tensor.ndim, ", "));
    }
  }
}

int64_t element_count(const DLTensor& tensor) {
  int64_t count = 1;
  for (const int64_t size : shape_of(tensor)) count *= size;
  return count;
}

bool is_dense(const DLTensor& tensor) {
  bool dense = true;
  int64_t expected = 1;
  for (int i = tensor.ndim - 1; i >= 0; --i) {
    dense &= tensor.shape[i] == 1 || tensor.strides[i] == expected;
    expected *= tensor.shape[i];
  }
  return dense || expected == 0;
}

bool is_aligned(const DLTensor& tensor) {
  return (reinterpret_cast<uintptr_t>(tensor.data) & (element_alignment(tensor.dtype) - 1)) == 0;
}

bool broadcasts_to(std::span<const int64_t> from, std::span<const int64_t> to) {
  return from.size() <= to.size() && std::equal(from.rbegin(), from.rend(), to.rbegin(),
                                                [](int64_t a, int64_t b) { return a == b || a == 1; });
}

ByteSpan byte_span(const DLTensor& tensor) {
  if (element_count(tensor) == 0) return {};
  ByteSpan span{0, 1};
  for (int i = 0; i < tensor.ndim; ++i) {
    const int64_t reach = tensor.strides[i] * (tensor.shape[i] - 1);
    (reach < 0 ? span.begin : span.end) += reach;
  }
  const int64_t size = element_bytes(tensor.dtype);
  return {span.begin * size, span.end * size};
}

bool may_overlap(const DLTensor& a, const DLTensor& b) {
  const ByteSpan first = byte_span(a);
  const ByteSpan second = byte_span(b);
  if (first.end == 0 || second.end == 0) return false;
  const auto at_a = reinterpret_cast<uintptr_t>(a.data);
  const auto at_b = reinterpret_cast<uintptr_t>(b.data);
  if (at_a + first.end <= at_b + second.begin || at_b + second.end <= at_a + first.begin) return false;
  return !interleave(a, b) && !interleave(b, a);
}

bool may_overlap_itself(const DLTensor& tensor) {
  if (is_dense(tensor)) return false;
  std::array<std::pair<int64_t, int64_t>, DLOP_MAX_RANK> steps;
  auto* end = steps.begin();
  for (int i = 0; i < tensor.ndim; ++i) {
    if (tensor.shape[i] > 1) *end++ = {std::abs(tensor.strides[i]), tensor.shape[i]};
  }
  std::sort(steps.begin(), end);
  int64_t covered = 1;
  for (const auto& [stride, size] : std::span(steps.begin(), end)) {
    if (stride < covered) return true;
    covered += stride * (size - 1);
  }
  return false;
}

bool same_elements(const DLTensor& a, const DLTensor& b) {
  if (a.data != b.data || a.dtype.bits != b.dtype.bits) return false;
  if (is_dense(a) && is_dense(b)) return element_count(a) == element_count(b);
  if (!std::ranges::equal(shape_of(a), shape_of(b))) return false;
  for (int i = 0; i < a.ndim; ++i) {
    if (a.shape[i] != 1 && a.strides[i] != b.strides[i]) return false;
  }
  return true;
}

std::string describe(const DLTensor& tensor) {
  return fmt::format("{}[{}]", describe(tensor.dtype), fmt::join(shape_of(tensor), ", "));
}

}  // namespace dlop::impl
