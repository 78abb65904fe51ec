// `...` promises that each entry could have been run alone, which is what vmap and sharding rely on.
#include <set>

#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/judging/probes.h"

namespace dlop::impl::check {
namespace {

constexpr int64_t kMostEntries = 32;  // that are all run; of more, only some are

class Splitter {
 public:
  explicit Splitter(const Baseline& whole) : whole_(whole), entries_(product(whole.batch)) {}

  // The ways in which a random op may count the elements of an entry, for the `first` of its key.
  std::set<int64_t, std::greater<>> element_counts() const {
    if (whole_.checked->op.draws == 0) return {0};
    std::set<int64_t, std::greater<>> counts{1};
    for (int i = 0; i < std::ssize(whole_.results); ++i) {
      if (!spec(i).has(DLOP_PARAM_BATCHED)) continue;
      const auto& tensor = i < outputs() ? whole_.results[i] : whole_.inputs[i - outputs()];
      if (tensor) counts.insert(product(tensor->shape) / entries_);
    }
    return counts;
  }

  std::optional<std::string> first_difference(int64_t elements) const {
    const Tolerance tolerance = rounding(whole_.inputs, whole_.results);
    Tensors sums(whole_.results.size());
    const int64_t step = entries_ <= kMostEntries ? 1 : (entries_ - 1) / 3;
    for (int64_t entry = entries_ - 1; entry >= 0; entry -= step) {
      const std::string words = text("run alone, entry {} of the {} in '...' differs", entry, entries_);
      const std::optional<Case> alone = entry_case(entry, elements);
      if (!alone) return {};
      const Tensors got = [&] {
        const Circumstance split(text("with entry {} of '...' alone", entry));
        return run(*alone);
      }();
      Tensors expected(got.size());
      for (int i = 0; i < std::ssize(got); ++i) {
        if (got[i] && spec(i).has(DLOP_PARAM_BATCHED)) expected[i] = entry_of(*whole_.results[i], entry);
        if (got[i] && spec(i).has(DLOP_PARAM_SUMMED)) add(sums[i], *got[i]);
      }
      if (const auto differs = difference(got, expected, tolerance)) return text("{}: {}", words, *differs);
    }
    if (step > 1) return {};
    Tensors totals(sums.size());
    for (size_t i = 0; i < sums.size(); ++i) {
      if (sums[i]) totals[i] = widened(*whole_.results[i]);
    }
    const auto differs =
        difference(totals, sums, {tolerance.relative * std::sqrt(entries_), tolerance.terms});
    if (differs) return text("a summed output is not the sum over the entries of '...': {}", *differs);
    return {};
  }

 private:
  int outputs() const { return static_cast<int>(whole_.outputs.size()); }
  const TensorSpec& spec(int result) const {
    const Signature& signature = whole_.signature();
    return result < outputs() ? spec_at(signature.outputs, result)
                              : spec_at(signature.inputs, result - outputs());
  }

  Tensor entry_of(const Tensor& tensor, int64_t entry) const {
    Tensor part{tensor.name, tensor.dtype, tensor.shape};
    std::fill_n(part.shape.begin(), whole_.batch.size(), 1);
    const int64_t bytes = std::ssize(tensor.bytes) / entries_;
    part.bytes.assign(tensor.bytes.begin() + entry * bytes, tensor.bytes.begin() + (entry + 1) * bytes);
    return part;
  }

  std::optional<Case> entry_case(int64_t entry, int64_t elements) const try {
    Tensors inputs;
    for (int i = 0; i < std::ssize(whole_.inputs); ++i) {
      const auto& input = whole_.inputs[i];
      inputs.push_back(input && spec(outputs() + i).has(DLOP_PARAM_BATCHED) ? entry_of(*input, entry)
                                                                            : input);
    }
    Case alone = whole_.with(std::move(inputs));
    alone.key.first += entry * elements;
    return alone;
  } catch (const std::runtime_error&) {
    return {};  // its inference callback wants more entries
  }

  // Narrow integers are left out, since their sums wrap.
  static void add(std::optional<Tensor>& sum, const Tensor& part) {
    if (!is_inexact(part.dtype) && (part.dtype.code != kDLInt || part.dtype.bits < 32)) return;
    const Tensor wide = widened(part);
    for (int64_t at = 0; sum && at < wide.size(); ++at) sum->set(at, sum->get(at) + wide.get(at));
    if (!sum) sum = wide;
  }

  const Baseline& whole_;
  int64_t entries_;
};

}  // namespace

void probe_batch(const Baseline& test) {
  if (product(test.batch) < 2 || test.broadcasts) return;
  const Splitter splitter(test);
  std::optional<std::string> first;
  for (const int64_t elements : splitter.element_counts()) {
    const std::optional<std::string> differs = splitter.first_difference(elements);
    if (!differs) return;
    if (!first) first = differs;
  }
  if (test.checked->op.draws > 0) *first += "\nA random op must number its elements from its key's `first`";
  found(Kind::FalseBatch, *first);
}

}  // namespace dlop::impl::check
