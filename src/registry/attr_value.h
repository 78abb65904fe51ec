#pragma once

#include <lib_api.h>

#include <string>
#include <string_view>
#include <vector>

namespace dlop::impl {

inline constexpr int32_t kMaxAttrItems = 1 << 20;  // of a list, and bytes of a string

const char* attr_type_name(DlopAttrType type);  // as in signatures; null if unknown
std::string describe(const DlopAttr& attr);

// An attribute that owns its text and items. Assigning reuses the memory that it has.
class AttrValue {
 public:
  AttrValue() = default;
  AttrValue(AttrValue&&) = default;
  AttrValue& operator=(AttrValue&&) = default;

  const DlopAttr& get() const { return attr_; }

  // Copies `given` as a value of `type`, which is 0 for None, or refuses it. `name` must outlive this.
  void assign(const char* name, DlopAttrType type, const DlopAttr& given);
  // Whether assigning `given`, which may be anything, would change nothing.
  bool holds(const DlopAttr& given) const;

 private:
  void assign_strings(const char* const* strings, int32_t count);

  DlopAttr attr_{};
  std::vector<int64_t> ints_;
  std::vector<double> floats_;
  std::vector<char> text_;
  std::vector<const char*> strings_;
};

}  // namespace dlop::impl
