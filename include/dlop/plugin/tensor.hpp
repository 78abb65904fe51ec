// Dense tensors, and views of them. None owns its elements, and none outlasts the call.
// IWYU pragma: private, include <dlop/plugin.hpp>
#ifndef DLOP_PLUGIN_TENSOR_HPP_
#define DLOP_PLUGIN_TENSOR_HPP_

#include <dlop/plugin/attribute.hpp>
#include <dlop/plugin/elements.hpp>

namespace dlop {

template <class Access>
class View;

// What dense and sparse tensors share. A negative dimension counts from the end.
class Tensor {
 public:
  explicit Tensor(const DlopTensor* tensor) : tensor_(tensor) {}

  int rank() const { return dl().ndim; }
  int64_t size(int64_t dim) const { return dl().shape[detail::position(dim, rank(), "dimension")]; }
  Ints shape() const { return {dl().shape, rank()}; }
  int64_t numel() const {
    uint64_t count = 1;  // unsigned, since sizes before a 0 may overflow
    for (int dim = 0; dim < rank(); ++dim) count *= static_cast<uint64_t>(dl().shape[dim]);
    return static_cast<int64_t>(count);
  }
  DType dtype() const { return dl().dtype; }
  DLDevice device() const { return dl().device; }

  // Whether the caller vouches that all tensors with this identity and version hold the same values. Asking
  // for those of any other tensor, or of a view, fails the call.
  bool is_vouched() const { return (tensor_->flags & DLOP_TENSOR_VOUCHED) != 0; }
  uint64_t identity() const { return vouched().identity; }
  uint64_t version() const { return vouched().version; }

  const DLTensor& dl() const { return tensor_->dl; }
  const DlopTensor& raw() const { return *tensor_; }

 protected:
  const DlopTensor* tensor_;

 private:
  const DlopTensor& vouched() const {
    if (!is_vouched())
      fail(DLOP_FAILED, "the kernel asked for the identity of a tensor that nobody vouches for");
    return *tensor_;
  }
};

// A dense tensor to read.
class Input : public Tensor {
 public:
  explicit Input(const DlopTensor* tensor) : Tensor(tensor) {}
  // The copy would outlive the view's shape. Keep the view with `auto`, or take a `const Input&`.
  template <class Access>
  Input(View<Access>&&) = delete;

  // The first element. Fails the call if T is not the tensor's dtype.
  template <class T>
  const T* data() const {
    if (dtype() != dtype_of<T>()) refuse(dtype_of<T>(), dtype());
    return static_cast<const T*>(dl().data);
  }

  // A view to index as `x(i, j)`. Its first dimension stands for all that the others leave, so `as<T, 2>()`
  // gives the rows of a tensor of any rank, and `as<T, 1>()` its elements.
  template <class T, int kRank>
  Elements<const T, kRank> as() const {
    return {data<T>(), tensor_};
  }

  // In elements.
  int64_t stride(int64_t dim) const { return dl().strides[detail::position(dim, rank(), "dimension")]; }

  // Whether it is row-major with no gaps, as every argument is unless the op is strided.
  bool is_dense() const {
    if (numel() == 0) return true;
    int64_t step = 1;
    for (int dim = rank() - 1; dim >= 0; step *= dl().shape[dim--]) {
      if (dl().shape[dim] != 1 && dl().strides[dim] != step) return false;
    }
    return true;
  }

  View<Input> transposed(int64_t a = -2, int64_t b = -1) const;
  // Of a dense tensor. One size may be -1, for what is left.
  View<Input> reshaped(Ints shape) const;
  View<Input> sliced(int64_t dim, int64_t begin, int64_t end) const;

 private:
  [[noreturn]] __attribute__((cold, noinline)) static void refuse(DType wanted, DType actual) {
    fail(DLOP_FAILED, "the kernel asked for %s data from a tensor of %s", wanted.name(), actual.name());
  }
};

// A dense tensor to write.
class Output : public Input {
 public:
  explicit Output(const DlopTensor* tensor) : Input(tensor) {}
  template <class Access>
  Output(View<Access>&&) = delete;

  template <class T>
  T* data() const {
    return const_cast<T*>(Input::data<T>());
  }

  template <class T, int kRank>
  Elements<T, kRank> as() const {
    return {data<T>(), tensor_};
  }

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): a view of an output can be written
  View<Output> transposed(int64_t a = -2, int64_t b = -1) const;
  View<Output> reshaped(Ints shape) const;
  View<Output> sliced(int64_t dim, int64_t begin, int64_t end) const;
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)
};

// A `mut` input.
class Mutable : public Output {
 public:
  explicit Mutable(const DlopTensor* tensor) : Output(tensor) {}
};

namespace detail {

// A tensor's description, with room for its sizes and strides.
struct Layout {
  explicit Layout(const DLTensor& from) { assign(from); }
  Layout(const Layout&) = delete;
  Layout& operator=(const Layout&) = delete;

  void assign(const DLTensor& from) {
    for (int dim = 0; dim < from.ndim; ++dim) {
      shape[dim] = from.shape[dim];
      strides[dim] = from.strides[dim];
    }
    const DLTensor dl{from.data, from.device, from.ndim, from.dtype, shape, strides, 0};
    tensor = {sizeof tensor, dl, DLOP_FORMAT_DENSE, 0, nullptr, nullptr, nullptr, 0, 0};
  }

  // Makes it dense with these sizes, and returns the number of elements.
  int64_t set_dense(const int64_t* sizes, int64_t rank) {
    if (rank > DLOP_MAX_RANK) fail(DLOP_FAILED, "a tensor may have at most %d dimensions", DLOP_MAX_RANK);
    tensor.dl.ndim = static_cast<int32_t>(rank);
    int64_t count = 1;
    for (int64_t dim = rank - 1; dim >= 0; --dim) {
      shape[dim] = sizes[dim];
      strides[dim] = count;
      if (sizes[dim] < 0) fail(DLOP_FAILED, "a tensor cannot have a negative size");
      if (count != 0 && sizes[dim] > INT64_MAX / count) fail(DLOP_OUT_OF_MEMORY, "a tensor is too large");
      count *= sizes[dim];
    }
    return count;
  }

  void transpose(const Input& from, int64_t a, int64_t b) {
    a = position(a, from.rank(), "dimension");
    b = position(b, from.rank(), "dimension");
    shape[a] = from.size(b);
    shape[b] = from.size(a);
    strides[a] = from.stride(b);
    strides[b] = from.stride(a);
  }

  void reshape(const Input& from, Ints sizes) {
    if (!from.is_dense()) fail(DLOP_FAILED, "the kernel reshaped a tensor that is not dense");
    int64_t known[DLOP_MAX_RANK];
    int64_t open = -1;
    for (int64_t dim = 0; dim < sizes.size() && dim < DLOP_MAX_RANK; ++dim) {
      if (sizes[dim] == -1 && open < 0) open = dim;
      known[dim] = dim == open ? 1 : sizes[dim];
    }
    int64_t count = set_dense(known, sizes.size());
    if (open >= 0) {
      known[open] = count == 0 ? 0 : from.numel() / count;
      count = set_dense(known, sizes.size());
    }
    if (count != from.numel()) {
      fail(DLOP_FAILED, "the kernel reshaped %lld elements to a shape of %lld",
           static_cast<long long>(from.numel()), static_cast<long long>(count));
    }
  }

  void slice(const Input& from, int64_t dim, int64_t begin, int64_t end) {
    dim = position(dim, from.rank(), "dimension");
    if (begin < 0 || end < begin || end > shape[dim]) {
      fail(DLOP_FAILED, "the kernel sliced [%lld, %lld) from a dimension of %lld",
           static_cast<long long>(begin), static_cast<long long>(end), static_cast<long long>(shape[dim]));
    }
    shape[dim] = end - begin;
    if (end == begin || from.numel() == 0) return;
    const auto element = static_cast<int64_t>(from.dtype().bytes());
    tensor.dl.data = static_cast<char*>(tensor.dl.data) + begin * strides[dim] * element;
  }

  DlopTensor tensor;
  int64_t shape[DLOP_MAX_RANK];
  int64_t strides[DLOP_MAX_RANK];
};

}  // namespace detail

// An Input or an Output that carries its own sizes and strides.
template <class Access>
class View : public Access {
 public:
  // `from` has `strides` set and `byte_offset` 0.
  explicit View(const DLTensor& from) : Access(nullptr), layout_(from) { this->tensor_ = &layout_.tensor; }
  View(const View& other) : View(other.dl()) {}
  View& operator=(const View& other) {
    if (this != &other) layout_.assign(other.dl());
    return *this;
  }

 private:
  friend class Input;
  friend class Output;
  friend class OpResource;

  template <class... Values>
  View(const Input& from, void (detail::Layout::*change)(const Input&, Values...), Values... values)
      : View(from.dl()) {
    (layout_.*change)(from, values...);
  }

  detail::Layout layout_;
};

inline View<Input> Input::transposed(int64_t a, int64_t b) const {
  return {*this, &detail::Layout::transpose, a, b};
}
inline View<Input> Input::reshaped(Ints shape) const { return {*this, &detail::Layout::reshape, shape}; }
inline View<Input> Input::sliced(int64_t dim, int64_t begin, int64_t end) const {
  return {*this, &detail::Layout::slice, dim, begin, end};
}
inline View<Output> Output::transposed(int64_t a, int64_t b) const {
  return {*this, &detail::Layout::transpose, a, b};
}
inline View<Output> Output::reshaped(Ints shape) const { return {*this, &detail::Layout::reshape, shape}; }
inline View<Output> Output::sliced(int64_t dim, int64_t begin, int64_t end) const {
  return {*this, &detail::Layout::slice, dim, begin, end};
}

}  // namespace dlop

#endif  // DLOP_PLUGIN_TENSOR_HPP_
