// What AdamW does to one element, for any device's kernel to apply.
#pragma once

#include <cmath>
#include <dlop/plugin.hpp>
#include <vector>

// One parameter with its gradient and its moments, as flat arrays.
template <class T>
struct Entry {
  T* param;
  const T* grad;
  float* mean;
  float* square;
  int64_t size;
};

class Rule {
 public:
  Rule(int64_t step, double lr, double beta1, double beta2, double eps, double weight_decay)
      : mean_rate_(float(1 - beta1)),
        square_rate_(float(1 - beta2)),
        beta2_(float(beta2)),
        decay_(float(1 - lr * weight_decay)),
        step_size_(float(lr / (1 - std::pow(beta1, step)))),
        root_scale_(float(1 / std::sqrt(1 - std::pow(beta2, step)))),
        eps_(float(eps)) {}

  // `Number` is float, or a vector of floats. `param` may be narrower.
  template <class T, class Number>
  DLOP_HOST_DEVICE void update(T& param, const T& grad, Number& mean, Number& square) const {
    using std::sqrt;
    mean += mean_rate_ * (grad - mean);
    square = beta2_ * square + square_rate_ * grad * grad;
    param = decay_ * param - step_size_ * mean / (root_scale_ * sqrt(square) + eps_);
  }

 private:
  float mean_rate_, square_rate_, beta2_, decay_, step_size_, root_scale_, eps_;
};

// In adamw.cu.
template <class T>
void update_on_gpu(dlop::OpResource& res, Rule rule, const std::vector<Entry<T>>& entries);
