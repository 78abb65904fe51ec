// Finite differences of a loss: the sum of each result times a random gradient.
//
// A difference is no oracle. Across a kink, at a sharp bend or in a narrow type it is wrong itself, but then
// its two sides, or two step sizes, disagree. So each estimate carries its own doubt, and a derivative is
// wrong only if it lies outside that doubt at every one of several steps.
#pragma once

#include "check/running/runner.h"

namespace dlop::impl::check {

// What a backward or a tangent op says of the loss's slope in some scalars of one input.
struct Claims {
  Kind kind;  // of the finding if one is wrong
  const char* op;
  Dims elements;
  std::vector<double> slopes;  // for each of those
  double largest = 0;          // of the finite slopes in that input, as far as they are known
  // The same op's slope for an element, with f32 for the 16-bit types. It throws if there is no such call.
  std::function<double(int64_t)> in_f32;
};

class Differences {
 public:
  // The loss has the results that the derivative in this direction takes or gives.
  Differences(const Case& test, rules::Direction direction);

  bool is_measurable() const { return !weights_.empty() && epsilon_ <= epsilon(kBf16); }
  Runner& runner() { return runner_; }  // that gave the results
  // Both are as a wiring counts results.
  const Tensors& results() const { return results_; }
  const Tensors& gradients() const { return gradients_; }

  // Some of an input's stored scalars.
  Dims elements_of(size_t input) const;
  // Returns how many of the slopes it could measure. Throws a finding if one is wrong.
  int64_t judge(size_t input, const Claims& claims);

 private:
  struct Precision {
    double step;    // the longer of the two
    double shrink;  // the shorter one, as a part of that
    double relative;
    std::array<double, 4> scales;  // of both steps, for each estimate
  };

  struct Estimate {
    double slope;
    double doubt;
  };

  // What a result adds to the loss. Both are dense.
  struct Weight {
    size_t result;
    std::vector<double> gradients;
    std::vector<double> values;
  };

  static Precision precision_for(double epsilon);
  void choose_gradients(rules::Direction direction);
  std::optional<Estimate> one_side(size_t input, int64_t at, double step);
  bool keeps_to_domain(size_t input, int64_t at) const;
  std::optional<Estimate> estimate(size_t input, int64_t at, double scale);
  bool agrees_in_f32(const Claims& claims, int64_t at, double claimed) const;

  Case test_;
  Runner runner_;
  const Tensors results_;
  Tensors gradients_;
  std::vector<Weight> weights_;
  double epsilon_ = 0;  // of the narrowest float in the call
  double reach_ = 0;    // the largest input, if that is unusual
  Precision precision_{};
  bool all_finite_ = true;
};

// With f32 for the 16-bit floats.
Tensors in_f32(Tensors tensors);

}  // namespace dlop::impl::check
