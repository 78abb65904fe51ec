// A tensor's elements as one C++ type, for host and CUDA device code.
// IWYU pragma: private, include <dlop/plugin.hpp>
#ifndef DLOP_PLUGIN_ELEMENTS_HPP_
#define DLOP_PLUGIN_ELEMENTS_HPP_

#include <dlop/plugin/bounds.hpp>
#include <initializer_list>

namespace dlop {

// It owns nothing, and is cheap to copy into a lambda or a CUDA kernel. With DLOP_DEBUG defined, an index out
// of range fails the call.
template <class T, int kRank>
class Elements {
  static_assert(kRank >= 1 && kRank <= DLOP_MAX_RANK, "dlop: a typed view has at least one dimension");

 public:
  // A row with no gaps.
  DLOP_HOST_DEVICE Elements(T* data, int64_t size) : data_(data), sizes_{size}, strides_{1} {
    static_assert(kRank == 1, "dlop: only a Row is made from a pointer and a size");
  }

  // The same elements, to read.
  template <class Other, class = std::enable_if_t<std::is_same_v<const Other, T> && !std::is_const_v<Other>>>
  DLOP_HOST_DEVICE Elements(const Elements<Other, kRank>& other) : Elements(other.data_, other, 0) {}

  template <class... Indices>
  DLOP_HOST_DEVICE T& operator()(Indices... indices) const {
    static_assert(sizeof...(Indices) == kRank && (std::is_integral_v<Indices> && ...),
                  "dlop: give one integer for each dimension of the view");
    const int64_t at[] = {static_cast<int64_t>(indices)...};
    int64_t offset = 0;
    for (int dim = 0; dim < kRank; ++dim) offset += at[dim] * strides_[dim];
    return *checked(at, kRank, offset);
  }

  // An element of a row, or else the view that has this first index.
  DLOP_HOST_DEVICE decltype(auto) operator[](int64_t index) const {
    T* const first = checked(&index, 1, index * strides_[0]);
    if constexpr (kRank == 1) {
      return *first;
    } else {
      Elements<T, kRank - 1> part(first, *this, 1);
#ifdef DLOP_DEBUG
      if (index < 0 || index >= sizes_[0]) part.sizes_[0] = 0;  // a GPU's thread goes on after a fault
#endif
      return part;
    }
  }

  // The view of [begin, end) of the first dimension.
  DLOP_HOST_DEVICE Elements sliced(int64_t begin, int64_t end) const {
    Elements part = *this;
    const int64_t last = end - 1;
    part.sizes_[0] = end - begin;
    if (begin != end) {
      checked(end > begin ? &last : &part.sizes_[0], 1, 0);
      part.data_ = checked(&begin, 1, begin * strides_[0]);
#ifdef DLOP_DEBUG
      if (begin < 0 || end > sizes_[0]) part.sizes_[0] = 0;
#endif
    }
    return part;
  }

  // A negative dimension counts from the end. Strides count elements.
  DLOP_HOST_DEVICE int64_t size(int dim = 0) const { return sizes_[dim < 0 ? dim + kRank : dim]; }
  DLOP_HOST_DEVICE int64_t stride(int dim = 0) const { return strides_[dim < 0 ? dim + kRank : dim]; }
  DLOP_HOST_DEVICE T* data() const { return data_; }

 private:
  template <class, int>
  friend class Elements;
  friend class Input;
  friend class Output;

  // Leading dimensions are merged, or added with a size of 1, to make `kRank`.
  Elements(T* data, const DlopTensor* tensor) : data_(data), tensor_(tensor) {
    const DLTensor& dl = tensor->dl;
    bool is_empty = false;
    for (int dim = 0; dim < dl.ndim; ++dim) is_empty |= dl.shape[dim] == 0;
    for (int dim = 0; dim < kRank; ++dim) {
      const int own = dim + dl.ndim - kRank;
      sizes_[dim] = own < 0 ? 1 : dl.shape[own];
      strides_[dim] = own < 0 ? 1 : dl.strides[own];
    }
    for (int own = dl.ndim - kRank - 1; own >= 0; --own) {
      if (sizes_[0] == 1) strides_[0] = dl.strides[own];
      if (!is_empty && dl.shape[own] != 1 && dl.strides[own] != sizes_[0] * strides_[0])
        fail(DLOP_FAILED, "the kernel merged dimensions of a tensor that has gaps between them");
      sizes_[0] =
          static_cast<int64_t>(static_cast<uint64_t>(sizes_[0]) * static_cast<uint64_t>(dl.shape[own]));
    }
  }

  template <class Whole>
  DLOP_HOST_DEVICE Elements(T* data, const Whole& whole, int skipped) : data_(data), tensor_(whole.tensor_) {
    for (int dim = 0; dim < kRank; ++dim) {
      sizes_[dim] = whole.sizes_[dim + skipped];
      strides_[dim] = whole.strides_[dim + skipped];
    }
  }

  DLOP_HOST_DEVICE T* checked([[maybe_unused]] const int64_t* index, [[maybe_unused]] int count,
                              int64_t offset) const {
#ifdef DLOP_DEBUG
    for (int dim = 0; dim < count; ++dim) {
      if (index[dim] >= 0 && index[dim] < sizes_[dim]) continue;
      detail::OutOfRange fault{tensor_, data_, !std::is_const_v<T>, count, kRank, {}, {}};
      for (int each = 0; each < count; ++each) fault.index[each] = index[each];
      for (int each = 0; each < kRank; ++each) fault.sizes[each] = sizes_[each];
      return static_cast<T*>(detail::refuse(fault));
    }
#endif
    return data_ + offset;
  }

  T* data_;
  int64_t sizes_[kRank];
  int64_t strides_[kRank];
  const DlopTensor* tensor_ = nullptr;  // only to be compared with, since it may be gone
};

template <class T>
Elements(T* data, int64_t size) -> Elements<T, 1>;

template <class T>
using Row = Elements<T, 1>;

namespace detail {

template <class T>
constexpr bool kIsRow = false;
template <class T>
inline constexpr bool kIsRow<Row<T>> = true;

}  // namespace detail
}  // namespace dlop

#endif  // DLOP_PLUGIN_ELEMENTS_HPP_
