// Chooses the sizes that a call leaves open.
#include "check/calls/generator.h"

namespace dlop::impl::check {
namespace {

using Dim = DimSpec::Kind;

int64_t choose_size(const CallStyle& style, int64_t number, int64_t count, int64_t room, Random& random) {
  constexpr int64_t kMixed[] = {1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 257};
  switch (style.sizes) {
    case CallStyle::Sizes::Small:
      return random.between(2, count > 6 ? 3 : 5);
    case CallStyle::Sizes::Even:
      return 2 << random.between(0, count > 4 ? 1 : 3);
    case CallStyle::Sizes::Mixed:
      return random.pick(std::span(kMixed, std::ranges::upper_bound(kMixed, room)));
    case CallStyle::Sizes::Spread: {
      const double share =
          number + 1 == count ? 1 : random.real(0.3, 1.9) / static_cast<double>(count - number);
      return std::llround(std::pow(room, share)) | 1;
    }
    case CallStyle::Sizes::All:
      return style.amount;
    default:
      return random.between(count > 4 ? 1 : 2, 3);
  }
}

int64_t count_dims(const Signature& signature, Dim kind) {
  int64_t count = 0;
  for (const TensorSpec& input : signature.inputs)
    count += std::ranges::count(input.dims, kind, &DimSpec::kind);
  return count;
}

void set_last_sizes(const Signature& signature, Assignment& assignment, int64_t size) {
  for (const TensorSpec& input : signature.inputs) {
    // A group may be empty, which makes an earlier size the last.
    for (const DimSpec& dim : std::views::reverse(input.dims)) {
      const bool named = dim.kind == Dim::Size || dim.kind == Dim::Each || dim.is_group();
      if (named ? dim.reference.is_attr : dim.kind != Dim::Batch) break;
      const size_t at = named ? dim.reference.index : signature.variables.size();
      if (assignment.sizes[at].empty()) continue;
      if (!assignment.fixed_sizes[at]) assignment.sizes[at].back() = size;
      break;
    }
  }
}

}  // namespace

// Gives each name that is not fixed its number of sizes.
std::vector<CallGenerator::OpenSize> CallGenerator::open_sizes(Assignment& assignment, const CallStyle& style,
                                                               int attempt, Random& random) const {
  const auto rank = [&] {
    return style.rank >= 0 && attempt < 8 ? style.rank : random.between(0, attempt < 8 ? 2 : 4);
  };
  const size_t batch = signature_.variables.size();
  std::vector<OpenSize> open;
  for (size_t i = 0; i < assignment.sizes.size(); ++i) {
    const auto kind = i < batch ? signature_.variables[i].kind : Variable::Kind::Group;
    if (assignment.fixed_sizes[i] || kind == Variable::Kind::DataDependent) continue;
    Dims entries;
    if (i < batch && is_per_entry(signature_.variables[i])) {
      for (int64_t item = 0; item < assignment.items; ++item) {
        const int64_t length = kind == Variable::Kind::Each ? 1 : rank();
        assignment.ranks[i].push_back(length);
        entries.resize(entries.size() + length, item);
      }
    } else {
      int64_t length = kind == Variable::Kind::Size ? 1 : rank();
      if (i > batch) length = count_dims(signature_, Dim::Any);
      if (i == batch && count_dims(signature_, Dim::Batch) == 0) length = 0;
      entries.assign(length, -1);
    }
    assignment.sizes[i].resize(entries.size());
    for (size_t at = 0; at < entries.size(); ++at) open.push_back({&assignment.sizes[i][at], entries[at]});
  }
  return open;
}

// Later attempts stray further from the style, since it may be what the signature cannot have.
void CallGenerator::choose_sizes(Assignment& assignment, const CallStyle& style, int attempt,
                                 Random& random) const {
  const std::vector<OpenSize> open = open_sizes(assignment, style, attempt, random);
  const auto after = [](int64_t room, int64_t size) {
    return std::max<int64_t>(room / std::max<int64_t>(size, 1), 1);
  };
  // The style's volume is for each entry of the lists. The first is chosen with the sizes that all share.
  for (int64_t item = 0; item < std::max<int64_t>(assignment.items, 1); ++item) {
    std::vector<int64_t*> own;
    int64_t room = std::max<int64_t>(style.amount, 1);
    for (const auto& [size, entry] : open) {
      if (std::max<int64_t>(entry, 0) == item) own.push_back(size);
      if (entry < 0 && item > 0) room = after(room, *size);
    }
    random.shuffle(own);
    for (int64_t i = 0; i < std::ssize(own); ++i) {
      *own[i] = choose_size(style, i, std::ssize(own), room, random);
      if (attempt >= kAttempts / 3 && random.one_in(2)) *own[i] += random.between(0, attempt - kAttempts / 3);
      room = after(room, *own[i]);
    }
  }
  if (attempt >= kAttempts / 3) return;
  if (style.sizes == CallStyle::Sizes::One && !open.empty())
    *open[style.which % open.size()].size = style.amount;
  if (style.sizes == CallStyle::Sizes::Last) set_last_sizes(signature_, assignment, style.amount);
}

}  // namespace dlop::impl::check
