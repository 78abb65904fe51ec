// Arguments that may be absent, or many.
// IWYU pragma: private, include <dlop/plugin.hpp>
#ifndef DLOP_PLUGIN_OPTIONAL_HPP_
#define DLOP_PLUGIN_OPTIONAL_HPP_

#include <dlop/plugin/tensor.hpp>

namespace dlop {
namespace detail {

// How a function's parameter of type T is read from a call; parameter.hpp has them all.
template <class T>
struct Parameter;

}  // namespace detail

// A tensor or an attribute marked `?`. Using an absent one fails the call.
template <class T>
class Optional {
 public:
  Optional() : value_(nothing()), present_(false) {}
  Optional(const T& value, bool present = true) : value_(value), present_(present) {}

  explicit operator bool() const { return present_; }
  const T& operator*() const {
    if (!present_) fail(DLOP_FAILED, "the kernel used an optional argument that is absent");
    return value_;
  }
  const T* operator->() const { return &**this; }
  T value_or(const T& other) const { return present_ ? value_ : other; }

 private:
  static T nothing() {
    if constexpr (std::is_default_constructible_v<T>) {
      return T();
    } else {
      return T(nullptr);
    }
  }

  T value_;
  bool present_;
};

using OptionalInput = Optional<Input>;
using OptionalOutput = Optional<Output>;

// An argument marked `+` or `*`.
template <class T>
class Variadic {
  using Source = typename detail::Parameter<T>::Source;

 public:
  Variadic(const Source* source, int32_t first, int32_t end) : source_(source), first_(first), end_(end) {}

  int64_t size() const { return end_ - first_; }
  T operator[](int64_t index) const {
    const auto offset = static_cast<int32_t>(detail::position(index, size(), "tensor"));
    return detail::Parameter<T>::get(source_, first_ + offset);
  }
  detail::Cursor<Variadic> begin() const { return {this, 0}; }
  detail::Cursor<Variadic> end() const { return {this, size()}; }

 private:
  const Source* source_;
  int32_t first_;
  int32_t end_;
};

}  // namespace dlop

#endif  // DLOP_PLUGIN_OPTIONAL_HPP_
