#include "check/calls/schedule.h"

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

}  // namespace

std::vector<ScheduledCall> schedule_calls(const Signature& signature) {
  std::vector<ScheduledCall> schedule;
  const auto add = [&](const CallStyle& style) { schedule.push_back({style}); };
  for (const int64_t types : type_numbers(signature, kMostCombinations))
    add({.rank = 1, .types = types, .plain = true});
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

  for (int which = 0; which < 7; ++which)
    schedule.push_back({{Sizes::One, 263, which, 1, 0, true}, -1, true});
  for (int which = 0; which < 7; ++which) schedule.push_back({{Sizes::One, 1031, which, 1, -1}, -1, true});
  for (int64_t volume = 1 << 12; volume <= 1 << 18; volume *= 4) {
    schedule.push_back({{Sizes::Spread, volume, 0, 1, 0, true}, -1, true});
    if (volume < 1 << 18) schedule.push_back({{Sizes::Spread, volume * 2, 0, 2}, -1, true});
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
  return schedule;
}

std::vector<ScheduledCall> schedule_gradient_calls(const Signature& signature) {
  std::vector<ScheduledCall> schedule;
  const auto add = [&](const CallStyle& style) { schedule.push_back({style}); };
  for (const int64_t types : type_numbers(signature, kMostCombinations))
    add({.rank = 1, .types = types, .plain = true});
  for (const int rank : {2, 0}) add({.rank = rank, .types = 0, .plain = true});
  add({Sizes::All, 1, 0, 1, 0, true});
  for (int i = 0; i < 8; ++i) add({.types = i % 2 == 0 ? 0 : -1, .broadcast = i < 3});
  for (const int64_t types : type_numbers(signature, kMostTypes)) add({Sizes::Spread, 100, 0, 1, types});
  for (int which = 0; which < 3; ++which) add({Sizes::One, 67, which, 1, 0, true});
  return schedule;
}

}  // namespace dlop::impl::check
