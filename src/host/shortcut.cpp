#include "host/shortcut.h"

#include <cstring>
#include <utility>

namespace dlop::impl {
namespace {

static_assert(offsetof(DLTensor, dtype) == offsetof(DLTensor, ndim) + 4);
static_assert(offsetof(DlopTensor, flags) == offsetof(DlopTensor, format) + 4);

uint64_t word_at(const void* fields) {
  uint64_t word = 0;
  std::memcpy(&word, fields, sizeof word);
  return word;
}

}  // namespace

#define DLOP_MISS_IF(condition) \
  if (__builtin_expect(condition, 0)) return false

template <int Inputs, int Outputs>
bool Shortcut::accept_counted(const Shortcut& self, const DlopArguments& arguments) {
  DLOP_MISS_IF(arguments.struct_size < sizeof arguments);
  DLOP_MISS_IF(arguments.num_inputs != Inputs || arguments.num_outputs != Outputs);
  DLOP_MISS_IF(arguments.unwanted != self.unwanted_);
  DLOP_MISS_IF(Inputs > 0 && arguments.inputs == nullptr);
  DLOP_MISS_IF(Outputs > 0 && arguments.outputs == nullptr);
  std::array<char*, Inputs + Outputs> addresses;
#pragma GCC unroll 6
  for (int i = 0; i < Inputs + Outputs; ++i) {
    const DlopTensor* tensor = i < Inputs ? arguments.inputs[i] : arguments.outputs[i - Inputs];
    const Expected& expected = self.expected_[i];
    DLOP_MISS_IF(tensor == nullptr || tensor->struct_size < sizeof *tensor);
    const DLTensor& dl = tensor->dl;
    DLOP_MISS_IF(word_at(&dl.device) != expected.device);
    DLOP_MISS_IF(word_at(&dl.ndim) != expected.rank_and_dtype);
    DLOP_MISS_IF(word_at(&tensor->format) != expected.format_and_flags);
    DLOP_MISS_IF(dl.data == nullptr);
    addresses[i] = first_element(dl);
    DLOP_MISS_IF((reinterpret_cast<uintptr_t>(addresses[i]) & expected.alignment_mask) != 0);
    const int64_t* shape = dl.shape;
    const int64_t* strides = dl.strides;
    const int32_t rank = dl.ndim;
    if (rank == 0) [[unlikely]]
      continue;
    DLOP_MISS_IF(shape == nullptr);
    DLOP_MISS_IF(strides == nullptr && !expected.dense);
#pragma GCC unroll 6
    for (int d = 0; d < kMostRank; ++d) {
      DLOP_MISS_IF(shape[d] != expected.size_and_stride[d][0]);
      if (strides != nullptr) [[likely]]
        DLOP_MISS_IF(strides[d] != expected.size_and_stride[d][1]);
      if (__builtin_expect(rank == d + 1, 1)) break;
    }
  }
  const Collision* collision = self.collisions_.data();
#pragma GCC unroll 6
  for (int j = 0; j < Inputs + Outputs; ++j) {
#pragma GCC unroll 6
    for (int i = 0; i < j; ++i, ++collision) {
      const uintptr_t distance =
          reinterpret_cast<uintptr_t>(addresses[i]) - reinterpret_cast<uintptr_t>(addresses[j]);
      DLOP_MISS_IF(distance + collision->shift < collision->width && (distance != 0 || !collision->in_place));
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < Inputs + Outputs; ++i) self.open_.tensors[i]->dl.data = addresses[i];
  if (self.vouched_) [[unlikely]]
    self.take_identities(arguments);
  return true;
}

void Shortcut::take_identities(const DlopArguments& arguments) const {
  for (int i = 0; i < arguments.num_inputs; ++i) {
    open_.tensors[i]->identity = arguments.inputs[i]->identity;
    open_.tensors[i]->version = arguments.inputs[i]->version;
  }
}

void Shortcut::learn(CallLayout& layout, const DlopArguments& arguments) {
  forget();
  const std::span<Slot> slots = layout.slots();
  const auto usual = [](const Slot& slot) {
    return slot.source == Slot::Source::Given && slot.span.end != 0 && slot.given.ndim <= kMostRank &&
           !slot.staged;
  };
  if (std::ssize(layout.inputs()) > kMostInputs || std::ssize(layout.outputs()) > kMostOutputs ||
      slots.empty() || !std::ranges::all_of(slots, usual)) {
    return;
  }
  vouched_ = false;
  Collision* collision = collisions_.data();
  for (size_t j = 0; j < slots.size(); ++j) {
    Slot& slot = slots[j];
    open_.tensors[j] = &slot.tensor;
    vouched_ |= (slot.tensor.flags & DLOP_TENSOR_VOUCHED) != 0;
    expected_[j] = {word_at(&slot.memory_device),
                    word_at(&slot.given.ndim),
                    word_at(&slot.tensor.format),
                    slot.alignment_mask,
                    {},
                    slot.given_dense};
    for (int d = 0; d < slot.given.ndim; ++d)
      expected_[j].size_and_stride[d] = {slot.given.shape[d], slot.given.strides[d]};
    for (const Slot& earlier : slots.first(j)) {
      const ByteSpan a = earlier.span;
      const ByteSpan b = slot.span;
      const uint64_t width = static_cast<uint64_t>(a.end - a.begin) + (b.end - b.begin) - 1;
      *collision++ = {static_cast<uint64_t>(a.end) - b.begin - 1, earlier.written || slot.written ? width : 0,
                      earlier.given.data == slot.given.data};
    }
  }
  static constexpr auto kAccepts = []<int... I>(std::integer_sequence<int, I...>) {
    return std::array{accept_counted<I / (kMostOutputs + 1), I % (kMostOutputs + 1)>...};
  }(std::make_integer_sequence<int, (kMostInputs + 1) * (kMostOutputs + 1)>());
  accept_ = kAccepts[layout.inputs().size() * (kMostOutputs + 1) + layout.outputs().size()];
  count_ = static_cast<int>(slots.size());
  open_.num_tensors = vouched_ ? -1 : count_;
  unwanted_ = arguments.unwanted;
}

}  // namespace dlop::impl
