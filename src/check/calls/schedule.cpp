#include "check/calls/schedule.h"

#include "check/base/text.h"

namespace dlop::impl::check {
namespace {

using Sizes = CallStyle::Sizes;

constexpr int64_t kMostCombinations = 300;  // of dtypes: all of a cast's
constexpr int64_t kMostTypes = 17;          // that each get more than one call
constexpr int64_t kMostSwept = 4;           // that each get every length of tail
// A kernel may take a list in batches, as on a GPU, whose launches have room for a hundred tensors or so.
constexpr int kLongList = 131;

// One number for each combination of dtypes; -1, for a random one, where there are too many to list.
Dims type_numbers(const Signature& signature, int64_t most) {
  const int64_t count = count_types(signature, most + 1);
  Dims numbers;
  for (int64_t i = 0; i < std::min(count, most); ++i) numbers.push_back(count <= most || i == 0 ? i : -1);
  return numbers;
}

// How many sizes a call has to choose, with one for `...` and for each group, and two entries in each list.
int count_sizes(const Signature& signature) {
  constexpr int kMost = 8;
  int count =
      std::ranges::any_of(signature.inputs, [](auto& input) { return input.has(DLOP_PARAM_BATCHED); });
  for (const Variable& variable : signature.variables)
    count += variable.kind == Variable::Kind::DataDependent ? 0 : is_per_entry(variable) ? 2 : 1;
  for (const TensorSpec& input : signature.inputs)
    count += static_cast<int>(std::ranges::count(input.dims, DimSpec::Kind::Any, &DimSpec::kind));
  return std::min(count, kMost);
}

// One less than 1.5 times a power of two leaves every smaller block its longest tail, which is a third of the
// dimension for the largest. A power of two leaves none.
Dims long_sizes(Effort effort) {
  if (effort == Effort::Quick) return {383};
  if (effort == Effort::Usual) return {383, 1535, 2048, 6143};
  return {383, 1535, 2048, 6143, 24575, 32768, 98303};
}

// Small calls of each dtype, with other attributes than the defaults too.
void add_extremes(std::vector<ScheduledCall>& schedule, const Signature& signature) {
  for (const int64_t types : type_numbers(signature, kMostSwept)) {
    schedule.push_back({.style = {.rank = 1, .types = types}, .extreme = true});
    schedule.push_back({.style = {Sizes::Last, 37, 0, 1, types, true}, .extreme = true});
  }
}

}  // namespace

std::vector<ScheduledCall> schedule_calls(const Signature& signature, Effort effort) {
  std::vector<ScheduledCall> schedule;
  const auto add = [&](const CallStyle& style) { schedule.push_back({style}); };
  for (const int64_t types : type_numbers(signature, kMostCombinations))
    add({.rank = 1, .types = types, .plain = true});
  for (ScheduledCall& call : schedule | std::views::take(kMostTypes)) call.extreme = true;
  for (const int rank : {2, 0, 3}) add({.rank = rank, .types = 0, .plain = true});
  for (const int64_t size : {1, 0}) add({Sizes::All, size, 0, 1, 0, true});
  for (int which = 0; which < 8; ++which)
    add({Sizes::One, 0, which, 1 + which % 2, which % 2 == 0 ? 0 : -1, true});
  for (int i = 0; i < 16; ++i) add({});
  for (int i = 0; i < 16; ++i) add({Sizes::Mixed, 64 << i % 4 * 2, 0, -1, i % 2 == 0 ? 0 : -1});
  for (const int64_t types : type_numbers(signature, kMostTypes)) add({Sizes::Spread, 300, 0, 1, types});
  for (const int64_t size : {8, 16, 64}) add({Sizes::One, size, static_cast<int>(size) / 8, 1, 0, true});
  if (signature.variadic()) {
    for (const int items : {0, 1, kLongList}) add({.rank = 1, .types = 0, .plain = true, .items = items});
  }
  if (effort != Effort::Quick) add_extremes(schedule, signature);

  const int sizes = count_sizes(signature);
  for (int which = 0; which < sizes; ++which) {
    for (const int64_t size : long_sizes(effort)) {
      schedule.push_back({{Sizes::One, size, which, 1, 0, true}, -1, which});
      // A sum in bf16 has stalled by the first of these, and one in f16 by the second.
      for (const int64_t types : type_numbers(signature, kMostSwept) | std::views::drop(1)) {
        if (size == 383 || size == 6143)
          schedule.push_back({{Sizes::One, size, which, 1, types, true}, -1, which, true});
      }
      if (size == 383) schedule.push_back({{Sizes::One, 1031, which, 1, -1}, -1, which});
    }
  }
  for (int64_t volume = 1 << 12; volume <= 1 << (effort == Effort::Thorough ? 20 : 18); volume *= 4) {
    schedule.push_back({{Sizes::Spread, volume, 0, 1, 0, true}, -1, sizes});
    if (volume < 1 << 18) schedule.push_back({{Sizes::Spread, volume * 2, 0, 2}, -1, sizes});
  }

  // A vector loop may be wrong for one length of tail, or for none, and each dtype may have its own.
  const auto add_length = [&](int64_t size, int64_t types) {
    schedule.push_back({.style = {Sizes::Last, size, 0, 1, types, true}, .brief = true});
  };
  for (const int64_t types : type_numbers(signature, kMostTypes)) {
    for (const int64_t size : {0, 64}) add_length(size, types);
  }
  for (const int64_t types : type_numbers(signature, kMostSwept)) {
    for (int64_t size = 33; size <= 48; ++size) add_length(size, types);
  }
  for (int64_t block = 128; block <= 1024 && effort != Effort::Quick; block *= 2) {
    for (int which = 0; which < sizes; ++which) {
      for (const int64_t size : {block - 1, block, block + 1})
        schedule.push_back({.style = {Sizes::One, size, which, 1, 0, true}, .brief = true});
    }
  }
  return schedule;
}

std::vector<ScheduledCall> schedule_gradient_calls(const Signature& signature, Effort effort) {
  std::vector<ScheduledCall> schedule;
  const auto add = [&](const CallStyle& style) { schedule.push_back({style}); };
  for (const int64_t types : type_numbers(signature, kMostCombinations))
    add({.rank = 1, .types = types, .plain = true});
  for (const int rank : {2, 0}) add({.rank = rank, .types = 0, .plain = true});
  add({Sizes::All, 1, 0, 1, 0, true});
  for (int i = 0; i < 8; ++i) add({.types = i % 2 == 0 ? 0 : -1, .broadcast = i < 3});
  for (const int64_t types : type_numbers(signature, kMostTypes)) add({Sizes::Spread, 100, 0, 1, types});
  for (int which = 0; which < 3; ++which) add({Sizes::One, 67, which, 1, 0, true});
  schedule[0].extreme = true;
  if (effort == Effort::Quick) return schedule;
  schedule.push_back({.style = {.rank = 1, .types = 0}, .extreme = true});
  for (const int64_t types : type_numbers(signature, kMostSwept))
    schedule.push_back({.style = {Sizes::Last, 12, 0, 1, types, true}, .extreme = true});
  for (int which = 0; which < count_sizes(signature); ++which) {
    for (const int64_t size : long_sizes(effort))
      schedule.push_back({{Sizes::One, size, which, 1, 0, true}, -1, which});
  }
  return schedule;
}

std::vector<ScheduledCall> schedule_history_calls(const Signature& signature, Effort effort) {
  std::vector<ScheduledCall> schedule{{{Sizes::Last, 12, 0, 1, 0, true}}};
  if (effort != Effort::Quick) schedule.push_back({{Sizes::Mixed, 256, 0, 1}});
  for (const int64_t types : type_numbers(signature, effort == Effort::Thorough ? kMostTypes : 0))
    schedule.push_back({{Sizes::Spread, 3000, 0, 2, types}});
  return schedule;
}

std::vector<std::string> left_out_at(Effort effort) {
  if (effort == Effort::Quick) return {"most long dimensions and extreme values"};
  if (effort == Effort::Usual)
    return {text("the longest dimensions, past {} entries", long_sizes(effort).back())};
  return {};
}

}  // namespace dlop::impl::check
