#include "onnxruntime/reuse.h"

#include <array>
#include <mutex>

namespace dlop::bridge::ort {
namespace {

constexpr int kMostHinted = 4096;  // tensors of a node's lists

struct Hints {
  void add(size_t input, size_t output) {
    inputs.push_back(static_cast<int>(input));
    outputs.push_back(static_cast<int>(output));
  }
  bool operator==(const Hints&) const = default;

  std::vector<int> inputs;
  std::vector<int> outputs;
};

// Hints serve every node of a type, so they are given only where the lists' length cannot make them wrong.
Hints hints_of(const Schema& schema) {
  const auto& inputs = schema.inputs.params;
  const auto& results = schema.results.params;
  const auto is_mut = [](const DlopParam* param) { return rules::has(*param, DLOP_PARAM_MUT); };
  Hints hints;
  for (size_t result = 0; result < std::min(schema.results.singles + 1, results.size()); ++result) {
    const DlopParam& param = *results[result];
    const size_t input = is_mut(&param) ? std::ranges::find(inputs, &param) - inputs.begin() : param.alias;
    if (input > schema.inputs.singles || rules::has(param, DLOP_PARAM_OPTIONAL)) continue;
    if (result < schema.results.singles) {
      // The new value of a `mut` input has the first claim to its buffer.
      if (is_mut(&param) == is_mut(inputs[input])) hints.add(schema.numbers.size() + input, result);
      continue;
    }
    // The tail of the outputs must repeat that of the inputs, tensor for tensor.
    const auto tail = std::span(results).subspan(result);
    const bool repeats = std::ranges::mismatch(tail, std::span(inputs).subspan(input)).in1 == tail.end();
    for (int k = 0; repeats && !rules::any_has(tail, DLOP_PARAM_OPTIONAL) && k < kMostHinted; ++k) {
      hints.add(schema.numbers.size() + input + k, result + k);
    }
  }
  return hints;
}

// GetMayInplace is not told which op it is about, so each distinct set of hints has a function of its own.
constexpr size_t kNumSlots = 64;
std::array<Hints*, kNumSlots> slots;

template <size_t Slot>
size_t may_inplace(int** inputs, int** outputs) {
  *inputs = slots[Slot]->inputs.data();
  *outputs = slots[Slot]->outputs.data();
  return slots[Slot]->inputs.size();
}

template <size_t... Slots>
constexpr std::array<MayInplace, kNumSlots> callbacks(std::index_sequence<Slots...>) {
  return {may_inplace<Slots>...};
}

}  // namespace

MayInplace reuse_hints(const Schema& schema) {
  static constexpr auto kCallbacks = callbacks(std::make_index_sequence<kNumSlots>());
  static std::mutex mutex;
  const Hints hints = hints_of(schema);
  const std::scoped_lock lock(mutex);
  for (size_t slot = 0; slot < kNumSlots && !hints.inputs.empty(); ++slot) {
    if (slots[slot] == nullptr) slots[slot] = new Hints(hints);
    if (*slots[slot] == hints) return kCallbacks[slot];
  }
  return nullptr;
}

}  // namespace dlop::bridge::ort
