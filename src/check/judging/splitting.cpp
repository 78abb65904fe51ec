// `...` and `shard` promise that a call may be run in parts, which is what vmap and sharding rely on. The
// parts are cut, and their results put together, as src/rules tells the bridges to.
#include <set>

#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/judging/probes.h"
#include "rules/axes.h"

namespace dlop::impl::check {
namespace {

constexpr int64_t kMostEntries = 32;  // that are all run; of more, only some are
constexpr int64_t kMostCuts = 256;    // that are tried, to find two slices that the signature accepts

// The indices from `begin` to `end` of an axis.
struct Slice {
  const rules::Axis* axis;
  int64_t begin;
  int64_t end;
};
// A part of a call has a slice of one axis or more.
using Part = std::vector<Slice>;

// The axes of `...`, or those of the `shard` clauses.
std::vector<rules::Axis> axes_of(const Case& test, bool of_batch) {
  const AttrList attrs(test.signature(), test.call.attrs);
  auto axes = rules::axes_of(test.checked->op, attrs.get().data(), test.call.shapes(), 0).shards;
  std::erase_if(axes, [&](const rules::Axis& axis) { return (axis.name == "...") != of_batch; });
  return axes;
}

int64_t length_of(const rules::Axis& axis, const Case& test) {
  const auto sliced = std::ranges::find_if(axis.inputs, [](int role) { return role >= 0; });
  return test.inputs[sliced - axis.inputs.begin()]->shape[*sliced];
}

// `result` counts the outputs and then the inputs, as Runner::run gives them.
int role_of(const rules::Axis& axis, size_t result) {
  return result < axis.outputs.size() ? axis.outputs[result] : axis.inputs[result - axis.outputs.size()];
}

Tensor sliced(const Tensor& tensor, int dim, int64_t begin, int64_t end) {
  Tensor slice{tensor.name, tensor.dtype, tensor.shape};
  slice.shape[dim] = end - begin;
  const int64_t step =
      product({tensor.shape.begin() + dim + 1, tensor.shape.end()}) * element_bytes(tensor.dtype);
  for (int64_t at = 0; at < std::ssize(tensor.bytes); at += step * tensor.shape[dim]) {
    const auto first = tensor.bytes.begin() + at;
    slice.bytes.insert(slice.bytes.end(), first + begin * step, first + end * step);
  }
  return slice;
}

// What `part` has of a tensor, which is counted as in `role_of`.
Tensor share_of(Tensor tensor, size_t result, const Part& part) {
  for (const Slice& slice : part) {
    if (const int dim = role_of(*slice.axis, result); dim >= 0)
      tensor = sliced(tensor, dim, slice.begin, slice.end);
  }
  return tensor;
}

// The inputs that count once are zeros unless `gets_once`. Nothing if the op has no call of those sizes.
std::optional<Case> case_of(const Case& whole, const Part& part, bool gets_once = true) try {
  Tensors inputs(whole.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!whole.inputs[i]) continue;
    inputs[i] = share_of(*whole.inputs[i], whole.outputs.size() + i, part);
    if (!gets_once && part[0].axis->inputs[i] == rules::kOnce) inputs[i]->clear();
  }
  return whole.with(std::move(inputs));
} catch (const std::runtime_error&) {
  return {};
}

// Compares the results of parts with those of the whole. Each function returns the first difference.
class Comparison {
 public:
  explicit Comparison(const Baseline& whole)
      : whole_(whole), tolerance_(rounding(whole.inputs, whole.results)), sums_(whole.results.size()) {}

  std::optional<std::string> add(const Part& part, const Tensors& got) {
    ++parts_;
    Tensors expected(got.size());
    for (size_t i = 0; i < got.size(); ++i) {
      if (!got[i]) continue;
      if (role_of(*part[0].axis, i) == rules::kSummed) {
        accumulate(sums_[i], *got[i]);
      } else {
        expected[i] = share_of(*whole_.results[i], i, part);
      }
    }
    return difference(got, expected, tolerance_);
  }

  // For the summed outputs, once all the parts have been added.
  std::optional<std::string> finish() const {
    Tensors totals(sums_.size());
    for (size_t i = 0; i < sums_.size(); ++i) {
      if (sums_[i]) totals[i] = widened(*whole_.results[i]);
    }
    return difference(totals, sums_, {tolerance_.relative * std::sqrt(parts_), tolerance_.terms});
  }

 private:
  // Narrow integers are left out, since their sums wrap.
  static void accumulate(std::optional<Tensor>& sum, const Tensor& term) {
    if (!is_inexact(term.dtype) && (term.dtype.code != kDLInt || term.dtype.bits < 32)) return;
    const Tensor wide = widened(term);
    for (int64_t at = 0; sum && at < wide.size(); ++at) sum->set(at, sum->get(at) + wide.get(at));
    if (!sum) sum = wide;
  }

  const Baseline& whole_;
  Tolerance tolerance_;
  Tensors sums_;
  int64_t parts_ = 0;
};

// Runs the entries of `...` one at a time.
class BatchCheck {
 public:
  explicit BatchCheck(const Baseline& whole) : whole_(whole), axes_(axes_of(whole, true)) {
    for (const rules::Axis& axis : axes_) entries_ *= length_of(axis, whole);
  }

  int64_t entries() const { return entries_; }

  // The ways in which a random op may count the elements of an entry, for the `first` of its key.
  std::set<int64_t, std::greater<>> element_counts() const {
    if (whole_.checked->op.draws == 0) return {0};
    std::set<int64_t, std::greater<>> counts{1};
    const size_t outputs = whole_.outputs.size();
    for (size_t i = 0; i < whole_.results.size(); ++i) {
      const auto& tensor = i < outputs ? whole_.results[i] : whole_.inputs[i - outputs];
      const bool has_entries = std::ranges::any_of(axes_, [&](auto& axis) { return role_of(axis, i) >= 0; });
      if (tensor && has_entries) counts.insert(product(share_of(*tensor, i, part_for(0)).shape));
    }
    return counts;
  }

  std::optional<std::string> first_difference(int64_t elements) const {
    Comparison comparison(whole_);
    const int64_t step = entries_ <= kMostEntries ? 1 : (entries_ - 1) / 3;
    for (int64_t entry = entries_ - 1; entry >= 0; entry -= step) {
      const Part part = part_for(entry);
      std::optional<Case> alone = case_of(whole_, part);
      if (!alone) return {};  // its inference callback wants more entries
      alone->key.first += entry * elements;
      const Circumstance split(text("with entry {} of '...' alone", entry));
      if (const auto differs = comparison.add(part, run(*alone)))
        return text("run alone, entry {} of the {} in '...' differs: {}", entry, entries_, *differs);
    }
    if (const auto differs = step == 1 ? comparison.finish() : std::nullopt)
      return text("a summed output is not the sum over the entries of '...': {}", *differs);
    return {};
  }

 private:
  Part part_for(int64_t entry) const {
    Part part;
    for (auto axis = axes_.rbegin(); axis != axes_.rend(); ++axis) {
      const int64_t length = length_of(*axis, whole_);
      part.push_back({&*axis, entry % length, entry % length + 1});
      entry /= length;
    }
    return part;
  }

  const Baseline& whole_;
  std::vector<rules::Axis> axes_;
  int64_t entries_ = 1;
};

// Two slices, of unlike lengths if the op takes such. Then comes an empty one, as a spare device would get.
std::vector<Slice> slices_of(const rules::Axis& axis, const Case& whole) {
  const int64_t length = length_of(axis, whole);
  const auto is_valid = [&](int64_t begin, int64_t end) {
    return case_of(whole, {{&axis, begin, end}}).has_value();
  };
  for (int64_t tried = 0; tried < std::min(length - 1, kMostCuts); ++tried) {
    heartbeat();
    const int64_t cut = 1 + (length / 4 + tried) % (length - 1);
    if (!is_valid(0, cut) || !is_valid(cut, length)) continue;
    std::vector<Slice> slices{{&axis, 0, cut}, {&axis, cut, length}};
    if (is_valid(length, length)) slices.push_back({&axis, length, length});
    return slices;
  }
  return {};
}

void check_shards(const rules::Axis& axis, const Baseline& whole) {
  const std::vector<Slice> slices = slices_of(axis, whole);
  if (slices.empty()) return;
  Comparison comparison(whole);
  for (size_t i = 0; i < slices.size(); ++i) {
    const Part part{slices[i]};
    const Circumstance split(text("on the slice {}:{} of '{}'", slices[i].begin, slices[i].end, axis.name),
                             Kind::FalseShard);
    const bool gets_once = i == whole.seed % slices.size();
    if (const auto differs = comparison.add(part, run(*case_of(whole, part, gets_once))))
      found(Kind::FalseShard, *differs);
  }
  if (const auto differs = comparison.finish()) {
    found(Kind::FalseShard,
          text("an output without '{0}' is not the sum over slices of '{0}': {1}\n"
               "An input that is added to the sum, or an output that is whole on each slice, needs `once`",
               axis.name, *differs));
  }
}

}  // namespace

void probe_batch(const Baseline& test) {
  const BatchCheck check(test);
  if (check.entries() < 2) return;
  std::optional<std::string> first;
  for (const int64_t elements : check.element_counts()) {
    const std::optional<std::string> differs = check.first_difference(elements);
    if (!differs) return;
    if (!first) first = differs;
  }
  if (test.checked->op.draws > 0) *first += "\nA random op must number its elements from its key's `first`";
  found(Kind::FalseBatch, *first);
}

void probe_shards(const Baseline& test) {
  // A key's `first` can place a random op's slice only along `...`, so any other slice draws other numbers.
  if (test.checked->op.draws > 0) return;
  for (const rules::Axis& axis : axes_of(test, false)) check_shards(axis, test);
}

}  // namespace dlop::impl::check
