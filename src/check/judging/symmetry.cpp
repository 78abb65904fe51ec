// A kernel that works in blocks may be wrong only past the first, or in a tail. With no reference, the op's
// own small calls tell what is right: a symmetry that they have, a long call must have too.
#include <numeric>
#include <set>

#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/calls/random.h"
#include "check/judging/probes.h"

namespace dlop::impl::check {
namespace {

constexpr int64_t kShort[] = {8, 32};  // the lengths that symmetries are learnt at
constexpr int64_t kShift = 3;

enum class Symmetry {
  Shuffle,  // as a sum, a softmax or a product of matrices has
  Shift,    // by a few places, over zeros at the end, as a scan or a convolution has
};

// Calls `visit(index, first, count)` for each run of scalars that has one index along `dim`.
template <typename Visit>
void for_each_slice(const Tensor& tensor, size_t dim, Visit visit) {
  if (tensor.size() == 0) return;
  const int64_t run = tensor.size() / product({tensor.shape.begin(), tensor.shape.begin() + dim + 1});
  for (int64_t first = 0; first < tensor.size(); first += run)
    visit(first / run % tensor.shape[dim], first, run);
}

// All the dimensions of a call that have one length.
class Dimension {
 public:
  Dimension(const Case& test, int64_t length) : test_(test), length_(length) {}

  // Those of an input, or of a result as Runner::run counts them.
  std::vector<size_t> in_input(size_t input) const { return among(test_.inputs[input]->shape); }
  std::vector<size_t> in_result(size_t result) const {
    return result < test_.outputs.size() ? among(test_.outputs[result]->dims)
                                         : in_input(result - test_.outputs.size());
  }
  // Whether it holds indices into this dimension, as labels do.
  bool indexes(size_t input) const {
    const Range& range = test_.ranges[input];
    return !is_inexact(test_.inputs[input]->dtype) && range.low == 0 &&
           range.high == static_cast<double>(length_ - 1);
  }

  // The call with another length, and smooth values that grow along it, so that its end counts most.
  std::optional<Case> resized(int64_t length, uint64_t seed) const {
    Call call = test_.call;
    for (auto& input : call.inputs) {
      if (input) std::ranges::replace(input->dims, length_, length);
    }
    std::optional<Case> made = test_.remake(call, seed, {});
    if (!made || made->outputs.size() != test_.outputs.size()) return {};
    for (size_t i = 0; i < made->inputs.size(); ++i) {
      auto& tensor = made->inputs[i];
      if (!tensor || in_input(i).empty() || !is_float(tensor->dtype)) continue;
      for_each_slice(*tensor, in_input(i)[0], [&](int64_t index, int64_t first, int64_t run) {
        const double factor = 0.25 + 0.75 * static_cast<double>(index + 1) / static_cast<double>(length);
        for (int64_t at = first; at < first + run; ++at) {
          if (made->ranges[i].holds(0) && made->ranges[i].holds(tensor->get(at) * factor))
            tensor->set(at, tensor->get(at) * factor);
        }
      });
    }
    return made;
  }

  // Whether the result has this dimension where the given call's has, and no other size that follows it.
  bool fits(const Case& other, size_t result, int64_t length) const {
    if (result >= test_.outputs.size()) return true;
    if (!test_.outputs[result] || !other.outputs[result]) return false;
    Dims dims = test_.outputs[result]->dims;
    std::ranges::replace(dims, length_, length);
    return dims == other.outputs[result]->dims && std::ranges::count(dims, -1) == 0;
  }

 private:
  std::vector<size_t> among(const Dims& shape) const {
    std::vector<size_t> dims;
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      if (shape[dim] == length_) dims.push_back(dim);
    }
    return dims;
  }

  const Case& test_;
  int64_t length_;
};

// Index i of `dims` takes what index `from[i]` has.
void reorder(Tensor& tensor, const std::vector<size_t>& dims, const Dims& from) {
  const int64_t width = element_alignment(tensor.dtype);
  for (const size_t dim : dims) {
    const std::vector<char> before = tensor.bytes;
    for_each_slice(tensor, dim, [&](int64_t index, int64_t first, int64_t run) {
      std::copy_n(&before[(first + (from[index] - index) * run) * width], run * width,
                  &tensor.bytes[first * width]);
    });
  }
}

void fill_end(Tensor& tensor, const std::vector<size_t>& dims, double value) {
  for (const size_t dim : dims) {
    for_each_slice(tensor, dim, [&](int64_t index, int64_t first, int64_t run) {
      for (int64_t at = first; at < first + run && index >= tensor.shape[dim] - kShift; ++at)
        tensor.set(at, value);
    });
  }
}

// One symmetry of one result, along one dimension.
class Law {
 public:
  Law(const Case& test, const Dimension& dimension, Symmetry symmetry, size_t result)
      : test_(test), dimension_(dimension), symmetry_(symmetry), result_(result) {}

  struct Trial {
    bool is_telling = false;  // the call was valid, and gave more than zeros
    std::optional<Disagreement> breach;
  };

  Trial at(int64_t length, uint64_t number) const {
    std::optional<Case> made = dimension_.resized(length, test_.seed + number);
    if (!made || !dimension_.fits(*made, result_, length)) return {};
    Dims from(length);
    std::iota(from.begin(), from.end(), 0);
    if (symmetry_ == Symmetry::Shift) {
      std::rotate(from.begin(), from.end() - kShift, from.end());
    } else {
      Random(made->seed, 7).shuffle(from);
    }
    if (!clear_ends(*made, made->inputs)) return {};
    std::optional<Tensors> results = run_on(*made, made->inputs);
    if (!results || !(*results)[result_] || (*results)[result_]->format != DLOP_FORMAT_DENSE) return {};
    Tensors got(results->size());
    got[result_] = std::move((*results)[result_]);
    if (largest_in(values_of(*got[result_])) == 0) return {};
    bool ran = false;
    const Oracle moved = [&](const Tensors& inputs) {
      std::optional<Tensors> others = run_moved(*made, inputs, from);
      ran |= others.has_value();
      return others;
    };
    std::optional<Disagreement> breach = disagreement(*made, got, moved);
    return {ran, breach};
  }

  bool holds_at(int64_t length, int times) const {
    for (int number = 0; number < times; ++number) {
      if (const Trial trial = at(length, number); !trial.is_telling || trial.breach) return false;
    }
    return true;
  }

  const char* words() const { return symmetry_ == Symmetry::Shift ? "shifted" : "shuffled"; }

 private:
  // False if the domain is in the way.
  bool clear_ends(const Case& made, Tensors& inputs) const {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i] || dimension_.in_input(i).empty()) continue;
      if (made.ranges[i].sorted) return false;
      if (symmetry_ != Symmetry::Shift) continue;
      if (!made.ranges[i].holds(0) || made.ranges[i].distinct) return false;
      fill_end(*inputs[i], dimension_.in_input(i), 0);
    }
    return true;
  }

  // The results for the moved inputs, moved back.
  std::optional<Tensors> run_moved(const Case& made, Tensors inputs, const Dims& from) const {
    Dims to(from.size());
    for (int64_t i = 0; i < std::ssize(from); ++i) to[from[i]] = i;
    clear_ends(made, inputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i]) continue;
      reorder(*inputs[i], dimension_.in_input(i), from);
      if (!dimension_.indexes(i) || made.ranges[i].high != static_cast<double>(to.size() - 1)) continue;
      for (int64_t at = 0; at < inputs[i]->size(); ++at)
        inputs[i]->set(at, static_cast<double>(to[static_cast<size_t>(inputs[i]->get(at))]));
    }
    std::optional<Tensors> results = run_on(made, inputs);
    if (!results) return {};
    Tensor& result = *(*results)[result_];
    reorder(result, dimension_.in_result(result_), to);
    if (symmetry_ != Symmetry::Shift) return results;
    result = converted(result, widest_like(result.dtype));
    fill_end(result, dimension_.in_result(result_), NAN);
    return results;
  }

  const Case& test_;
  const Dimension& dimension_;
  Symmetry symmetry_;
  size_t result_;
};

// Whether small changes of single values show. They do not in an op that quantises, as many do by blocks.
bool is_smooth(const Dimension& dimension, uint64_t seed) {
  const std::optional<Case> made = dimension.resized(kShort[1], seed);
  const std::optional<Tensors> results = made ? run_on(*made, made->inputs) : std::nullopt;
  Random random(seed, 8);
  for (size_t i = 0; results && i < made->inputs.size(); ++i) {
    if (!made->inputs[i] || dimension.in_input(i).empty() || !is_float(made->inputs[i]->dtype)) continue;
    for (int tried = 0; tried < 6; ++tried) {
      Tensors inputs = made->inputs;
      const int64_t at = random.between(0, inputs[i]->size() - 1);
      inputs[i]->set(at, inputs[i]->get(at) * (1 - std::max(0x1p-9, epsilon(inputs[i]->dtype))));
      if (!made->ranges[i].holds(inputs[i]->get(at))) continue;
      const std::optional<Tensors> others = run_on(*made, inputs);
      if (!others || !difference(*others, *results)) return false;
    }
  }
  return results.has_value();
}

// An op may have a window or blocks by design. It then has a number that says so, or it quantises.
bool may_be_intended(const Case& test, const Dimension& dimension, const Disagreement& breach) {
  const auto is_long = [](int64_t number) { return std::abs(number) >= kShort[1] / 2; };
  if (std::ranges::any_of(test.call.attrs,
                          [&](auto& attr) { return std::ranges::any_of(attr.ints, is_long); }))
    return true;
  if (!is_float(breach.dtype)) return true;
  return std::abs(breach.got - breach.expected) < breach.scale / 3 && !is_smooth(dimension, test.seed);
}

void try_law(const Case& test, const Dimension& dimension, const Law& law, int64_t length) {
  if (!law.holds_at(kShort[0], 1)) return;
  const std::optional<Disagreement> breach = law.at(length, 0).breach;
  if (!breach || !law.holds_at(kShort[0], 4) || !law.holds_at(kShort[1], 4)) return;
  // An integer that is no index may be a length, which short calls are within.
  for (size_t i = 0; i < test.inputs.size(); ++i) {
    const auto& input = test.inputs[i];
    if (input && !is_inexact(input->dtype) && dimension.in_input(i).empty() && !dimension.indexes(i)) return;
  }
  if (!law.at(length, 1).breach && !law.at(length, 2).breach) return;
  const auto whole_blocks = static_cast<int64_t>(2 * std::bit_floor(static_cast<uint64_t>(length)));
  const bool is_of_tail = law.holds_at(whole_blocks, 3);
  const std::string words =
      text("{}\nThat makes no difference where the dimension has {} entries{}",
           breach->words(text("the same call {} along its dimension of {}", law.words(), length)), kShort[1],
           is_of_tail ? text(" or {}, so look at the tail after a block", whole_blocks)
                      : ", so look at how blocks are joined");
  if (is_of_tail || !may_be_intended(test, dimension, *breach)) found(Kind::SizeDependent, words);
  note("symmetry", words);
}

}  // namespace

void probe_symmetries(const Baseline& test) {
  if (!test.made_up || !test.remake || !test.has_elements() || test.checked->op.draws > 0) return;
  if (test.checked->waives(Kind::SizeDependent)) return;
  std::set<int64_t> lengths;
  for (const auto& input : test.inputs) {
    if (input && input->format != DLOP_FORMAT_DENSE) return;
    if (input) lengths.insert(input->shape.begin(), input->shape.end());
  }
  for (const int64_t length : std::ranges::subrange(lengths.upper_bound(kShort[1]), lengths.end())) {
    const Dimension dimension(test, length);
    for (size_t result = 0; result < std::min<size_t>(test.results.size(), 8); ++result) {
      if (!test.results[result]) continue;
      const Law shuffle(test, dimension, Symmetry::Shuffle, result);
      try_law(test, dimension,
              shuffle.holds_at(kShort[0], 1) ? shuffle : Law(test, dimension, Symmetry::Shift, result),
              length);
    }
  }
}

}  // namespace dlop::impl::check
