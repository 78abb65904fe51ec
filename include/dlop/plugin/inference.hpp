// What an inference callback works with: sizes that may be numbers or symbols.
// IWYU pragma: private, include <dlop/plugin.hpp>
#ifndef DLOP_PLUGIN_INFERENCE_HPP_
#define DLOP_PLUGIN_INFERENCE_HPP_

#include <dlop/plugin/attribute.hpp>

namespace dlop {

// A comparison of Dims is a Dim that is 0 or 1, not a bool, since it may not be known yet.
class Dim {
 public:
  Dim(int64_t number = 0) : dim_(number), host_(nullptr) {
    if (!is_number() || number > kLimit) fail(DLOP_INVALID_ARGUMENT, "a size is beyond 2^62");
  }
  Dim(DlopDim dim, DlopInference* host) : dim_(dim), host_(host) {}

  bool is_number() const { return DLOP_DIM_IS_NUMBER(dim_); }
  int64_t number() const {
    if (!is_number()) fail(DLOP_UNSUPPORTED, "inference needs a number for a size that is symbolic");
    return dim_;
  }
  DlopDim raw() const { return dim_; }

  friend Dim operator+(Dim a, Dim b) { return combine(DLOP_DIM_ADD, a, b); }
  friend Dim operator-(Dim a, Dim b) { return combine(DLOP_DIM_SUBTRACT, a, b); }
  friend Dim operator*(Dim a, Dim b) { return combine(DLOP_DIM_MULTIPLY, a, b); }
  // Division rounds down, and a remainder has the divisor's sign.
  friend Dim operator/(Dim a, Dim b) { return combine(DLOP_DIM_DIVIDE, a, b); }
  friend Dim operator%(Dim a, Dim b) { return combine(DLOP_DIM_MODULO, a, b); }
  friend Dim min(Dim a, Dim b) { return combine(DLOP_DIM_MIN, a, b); }
  friend Dim max(Dim a, Dim b) { return combine(DLOP_DIM_MAX, a, b); }
  friend Dim operator==(Dim a, Dim b) { return combine(DLOP_DIM_EQUAL, a, b); }
  friend Dim operator!=(Dim a, Dim b) { return combine(DLOP_DIM_NOT_EQUAL, a, b); }
  friend Dim operator<(Dim a, Dim b) { return combine(DLOP_DIM_LESS, a, b); }
  friend Dim operator<=(Dim a, Dim b) { return combine(DLOP_DIM_LESS_EQUAL, a, b); }
  friend Dim operator>(Dim a, Dim b) { return b < a; }
  friend Dim operator>=(Dim a, Dim b) { return b <= a; }
  Dim& operator+=(Dim other) { return *this = *this + other; }
  Dim& operator*=(Dim other) { return *this = *this * other; }

 private:
  static constexpr int64_t kLimit = int64_t{1} << 62;

  static Dim combine(DlopDimOp op, Dim a, Dim b) {
    DlopInference* host = a.host_ ? a.host_ : b.host_;
    if (!host) return fold(op, a.dim_, b.dim_);
    DlopDim result = 0;
    check(host->combine(host, op, a.dim_, b.dim_, &result));
    return {result, host};
  }

  // For two numbers of the author's own, which know no host.
  static int64_t fold(DlopDimOp op, int64_t a, int64_t b) {
    switch (op) {
      case DLOP_DIM_ADD:
        return a > 0 && b > kLimit - a ? INT64_MAX : a + b;
      case DLOP_DIM_SUBTRACT:
        return fold(DLOP_DIM_ADD, a, -b);
      case DLOP_DIM_MULTIPLY:
        return b != 0 && (a < 0 ? -a : a) > kLimit / (b < 0 ? -b : b) ? INT64_MAX : a * b;
      case DLOP_DIM_DIVIDE:
        if (b == 0) fail(DLOP_INVALID_ARGUMENT, "a size is divided by zero");
        return a / b - (a % b != 0 && (a < 0) != (b < 0));
      case DLOP_DIM_MODULO:
        return a - fold(DLOP_DIM_DIVIDE, a, b) * b;
      case DLOP_DIM_MIN:
        return a < b ? a : b;
      case DLOP_DIM_MAX:
        return a < b ? b : a;
      case DLOP_DIM_EQUAL:
        return a == b;
      case DLOP_DIM_NOT_EQUAL:
        return a != b;
      case DLOP_DIM_LESS:
        return a < b;
      default:
        return a <= b;
    }
  }

  DlopDim dim_;
  DlopInference* host_;
};

// An input as inference sees it. A negative dimension counts from the end.
class Shape {
 public:
  explicit Shape(const DlopShape* shape, DlopInference* host = nullptr) : shape_(shape), host_(host) {}

  int rank() const { return shape_->ndim; }
  Dim size(int64_t dim) const { return {shape_->dims[detail::position(dim, rank(), "dimension")], host_}; }
  DType dtype() const { return shape_->dtype; }

 private:
  const DlopShape* shape_;
  DlopInference* host_;
};

// An output's sizes, as they are put together.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<Dim> sizes) {
    for (const Dim size : sizes) push_back(size);
  }
  Dims(const Shape& shape) {
    for (int dim = 0; dim < shape.rank(); ++dim) push_back(shape.size(dim));
  }

  int rank() const { return rank_; }
  Dim& operator[](int64_t dim) { return sizes_[detail::position(dim, rank_, "dimension")]; }
  Dim operator[](int64_t dim) const { return sizes_[detail::position(dim, rank_, "dimension")]; }
  void push_back(Dim size) {
    if (rank_ == DLOP_MAX_RANK) {
      fail(DLOP_INVALID_ARGUMENT, "a tensor may have at most %d dimensions", DLOP_MAX_RANK);
    }
    sizes_[rank_++] = size;
  }

 private:
  Dim sizes_[DLOP_MAX_RANK];
  int rank_ = 0;
};

class Inference {
 public:
  explicit Inference(DlopInference* inference) : self_(inference) {}

  // Refuses the call unless `condition` holds. A symbolic one is checked when it is known.
  void require(Dim condition, const char* message) const {
    check(self_->require(self_, condition.raw(), message));
  }

  // Gives what the signature leaves as `?` in an output: its sizes, its dtype, or both.
  void set_output(int32_t output, const Dims& sizes, DType dtype = DLDataType{}) const {
    DlopDim dims[DLOP_MAX_RANK];
    for (int dim = 0; dim < sizes.rank(); ++dim) dims[dim] = sizes[dim].raw();
    const DlopShape shape{dims, sizes.rank(), dtype};
    check(self_->set_output(self_, output, &shape));
  }

 private:
  DlopInference* self_;
};

}  // namespace dlop

#endif  // DLOP_PLUGIN_INFERENCE_HPP_
