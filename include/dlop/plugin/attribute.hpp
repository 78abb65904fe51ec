// The C++ types of attributes. Each is a view of the host's memory, and lasts for one call.
// IWYU pragma: private, include <dlop/plugin.hpp>
#ifndef DLOP_PLUGIN_ATTRIBUTE_HPP_
#define DLOP_PLUGIN_ATTRIBUTE_HPP_

#include <dlop/plugin/dtype.hpp>
#include <initializer_list>

namespace dlop {
namespace detail {

// Turns a negative index into one from the end, and fails the call if it is out of range.
inline int64_t position(int64_t index, int64_t count, const char* what) {
  if (index < -count || index >= count) {
    fail(DLOP_INVALID_ARGUMENT, "%s %lld is out of range: there are %lld", what,
         static_cast<long long>(index), static_cast<long long>(count));
  }
  return index < 0 ? index + count : index;
}

template <class Sequence>
struct Cursor {
  const Sequence* sequence;
  int64_t index;
  auto operator*() const { return (*sequence)[index]; }
  void operator++() { ++index; }
  bool operator!=(const Cursor& other) const { return index != other.index; }
};

// Items of type T, kept elsewhere as `Stored`.
template <class T, class Stored = T>
class List {
 public:
  List(const Stored* items, int64_t count) : items_(items), count_(count) {}
  // For passing `{1, 2}` as an argument: such a list ends with the statement.
  List(std::initializer_list<Stored> items) : List(items.begin(), static_cast<int64_t>(items.size())) {}

  int64_t size() const { return count_; }
  const Stored* data() const { return items_; }
  T operator[](int64_t index) const { return T(items_[position(index, count_, "item")]); }
  Cursor<List> begin() const { return {this, 0}; }
  Cursor<List> end() const { return {this, count_}; }

 private:
  const Stored* items_;
  int64_t count_;
};

}  // namespace detail

// A `str` attribute. It compares by content.
class Str {
 public:
  Str(const char* text) : text_(text) {}
  const char* c_str() const { return text_; }
  friend bool operator==(Str a, Str b) { return std::strcmp(a.text_, b.text_) == 0; }
  friend bool operator!=(Str a, Str b) { return !(a == b); }

 private:
  const char* text_;
};

using Ints = detail::List<int64_t>;
using Floats = detail::List<double>;
using Bools = detail::List<bool, int64_t>;
using Strs = detail::List<Str, const char*>;

template <class T>
class Optional;

namespace detail {

// A named attribute for OpResource::call, written `{"axis", 1}`. An absent Optional is None.
struct Attr : DlopAttr {
  template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
  Attr(const char* key, T value) : Attr(key, std::is_same_v<T, bool> ? DLOP_ATTR_BOOL : DLOP_ATTR_INT, 0) {
    if constexpr (std::is_floating_point_v<T>) {
      type = DLOP_ATTR_FLOAT;
      as.f = value;
    } else {
      as.i = static_cast<int64_t>(value);
    }
  }
  Attr(const char* key, Str value) : Attr(key, DLOP_ATTR_STRING, 0) { as.string = value.c_str(); }
  Attr(const char* key, DType value) : Attr(key, DLOP_ATTR_DTYPE, 0) { as.dtype = value; }
  Attr(const char* key, Ints list) : Attr(key, DLOP_ATTR_INTS, list.size()) { as.ints = list.data(); }
  Attr(const char* key, Floats list) : Attr(key, DLOP_ATTR_FLOATS, list.size()) { as.floats = list.data(); }
  Attr(const char* key, Bools list) : Attr(key, DLOP_ATTR_BOOLS, list.size()) { as.ints = list.data(); }
  Attr(const char* key, Strs list) : Attr(key, DLOP_ATTR_STRINGS, list.size()) { as.strings = list.data(); }
  template <class T>
  Attr(const char* key, const Optional<T>& value) : Attr(value ? Attr(key, *value) : Attr(key, 0, 0)) {}

 private:
  Attr(const char* key, DlopAttrType kind, int64_t length)
      : DlopAttr{key, kind, static_cast<int32_t>(length), {}} {}
};

}  // namespace detail
}  // namespace dlop

#endif  // DLOP_PLUGIN_ATTRIBUTE_HPP_
