#include "registry/attr_value.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "base/dtype.h"
#include "base/error.h"

namespace dlop::impl {
namespace {

constexpr int32_t kItemsShown = 16;

bool is_list(DlopAttrType type) { return type >= DLOP_ATTR_INTS && type <= DLOP_ATTR_STRINGS; }

bool same_bits(double a, double b) { return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b); }
bool same_text(const char* own, const char* given) {
  return given != nullptr && std::strcmp(own, given) == 0;
}

bool converts(const DlopAttr& given, DlopAttrType type) {
  return given.type == type || (given.type == DLOP_ATTR_INT && type == DLOP_ATTR_FLOAT) ||
         (given.type == DLOP_ATTR_INTS && type == DLOP_ATTR_FLOATS) ||
         (is_list(given.type) && is_list(type) && given.count == 0);
}

void check_pointers(const char* name, const DlopAttr& given) {
  if (is_list(given.type)) {
    if (given.count < 0 || given.count > kMaxAttrItems) {
      refuse("attribute '{}' must have 0 to {} items; got {}", name, kMaxAttrItems, given.count);
    }
    if (given.count > 0 && given.as.ints == nullptr) refuse("attribute '{}' has null items", name);
  }
  std::span<const char* const> strings;
  if (given.type == DLOP_ATTR_STRING) strings = {&given.as.string, 1};
  if (given.type == DLOP_ATTR_STRINGS) strings = {given.as.strings, static_cast<size_t>(given.count)};
  for (const char* string : strings) {
    if (string == nullptr) refuse("attribute '{}' has a null string", name);
    if (strnlen(string, kMaxAttrItems + 1) > kMaxAttrItems) {
      refuse("attribute '{}' must have strings of at most {} bytes; got a longer one", name, kMaxAttrItems);
    }
  }
}

void check_bools(const char* name, std::span<const int64_t> values) {
  for (const int64_t value : values) {
    if (value != 0 && value != 1) refuse("attribute '{}' is a bool, so must be 0 or 1; got {}", name, value);
  }
}

template <typename Item>
std::string describe_items(const Item* items, int32_t count) {
  return fmt::format("[{}{}]", fmt::join(items, items + std::min(count, kItemsShown), ", "),
                     count > kItemsShown ? ", ..." : "");
}

}  // namespace

const char* attr_type_name(DlopAttrType type) {
  static constexpr const char* kNames[] = {"int",   "float",   "bool",   "str",  "dtype",
                                           "int[]", "float[]", "bool[]", "str[]"};
  return type >= DLOP_ATTR_INT && type <= DLOP_ATTR_STRINGS ? kNames[type - DLOP_ATTR_INT] : nullptr;
}

std::string describe(const DlopAttr& attr) {
  switch (attr.type) {
    case 0:
      return "None";
    case DLOP_ATTR_INT:
      return fmt::to_string(attr.as.i);
    case DLOP_ATTR_FLOAT:
      return fmt::to_string(attr.as.f);
    case DLOP_ATTR_BOOL:
      return fmt::to_string(attr.as.i != 0);
    case DLOP_ATTR_STRING:
      return fmt::format("{:?}", std::string_view(attr.as.string).substr(0, 80));
    case DLOP_ATTR_DTYPE:
      return describe(attr.as.dtype);
    case DLOP_ATTR_FLOATS:
      return describe_items(attr.as.floats, attr.count);
    case DLOP_ATTR_STRINGS:
      return describe_items(attr.as.strings, attr.count);
    default:
      return describe_items(attr.as.ints, attr.count);
  }
}

void AttrValue::assign(const char* name, DlopAttrType type, const DlopAttr& given) {
  if (type == 0) {
    attr_ = {name};
    return;
  }
  if (given.type == 0) refuse("attribute '{}' must be {}; got None", name, attr_type_name(type));
  if (attr_type_name(given.type) == nullptr) {
    refuse("attribute '{}' must be {}; got the unknown type {}", name, attr_type_name(type), given.type);
  }
  check_pointers(name, given);
  if (!converts(given, type)) {
    refuse("attribute '{}' must be {}; got {} {}", name, attr_type_name(type), attr_type_name(given.type),
           describe(given));
  }
  attr_ = {name, type, is_list(type) ? given.count : 0, given.as};
  switch (type) {
    case DLOP_ATTR_FLOAT:
      if (given.type == DLOP_ATTR_INT) attr_.as.f = static_cast<double>(given.as.i);
      break;
    case DLOP_ATTR_BOOL:
      check_bools(name, {&given.as.i, 1});
      break;
    case DLOP_ATTR_STRING:
      assign_strings(&given.as.string, 1);
      attr_.as.string = strings_[0];
      break;
    case DLOP_ATTR_INTS:
    case DLOP_ATTR_BOOLS:
      ints_.assign(given.as.ints, given.as.ints + given.count);
      if (type == DLOP_ATTR_BOOLS) check_bools(name, ints_);
      attr_.as.ints = ints_.data();
      break;
    case DLOP_ATTR_FLOATS:
      if (given.type == DLOP_ATTR_INTS) {
        floats_.assign(given.as.ints, given.as.ints + given.count);
      } else {
        floats_.assign(given.as.floats, given.as.floats + given.count);
      }
      attr_.as.floats = floats_.data();
      break;
    case DLOP_ATTR_STRINGS:
      assign_strings(given.as.strings, given.count);
      attr_.as.strings = strings_.data();
      break;
    default:
      break;
  }
}

void AttrValue::assign_strings(const char* const* strings, int32_t count) {
  text_.clear();
  for (const char* string : std::span(strings, count)) {
    text_.insert(text_.end(), string, string + std::strlen(string) + 1);
  }
  strings_.clear();
  for (size_t at = 0; at < text_.size(); at += std::strlen(&text_[at]) + 1) strings_.push_back(&text_[at]);
}

bool AttrValue::holds(const DlopAttr& given) const {
  if (given.type == DLOP_ATTR_INT && attr_.type == DLOP_ATTR_FLOAT) {
    return same_bits(attr_.as.f, static_cast<double>(given.as.i));
  }
  if (given.type != attr_.type) return false;
  if (is_list(given.type) && (given.count != attr_.count || (given.count > 0 && given.as.ints == nullptr))) {
    return false;
  }
  switch (attr_.type) {
    case 0:
      return true;
    case DLOP_ATTR_INT:
    case DLOP_ATTR_BOOL:
      return attr_.as.i == given.as.i;
    case DLOP_ATTR_FLOAT:
      return same_bits(attr_.as.f, given.as.f);
    case DLOP_ATTR_STRING:
      return same_text(attr_.as.string, given.as.string);
    case DLOP_ATTR_DTYPE:
      return attr_.as.dtype == given.as.dtype;
    case DLOP_ATTR_INTS:
    case DLOP_ATTR_BOOLS:
      return std::equal(ints_.begin(), ints_.end(), given.as.ints);
    case DLOP_ATTR_FLOATS:
      return std::equal(floats_.begin(), floats_.end(), given.as.floats, same_bits);
    case DLOP_ATTR_STRINGS:
      return std::equal(strings_.begin(), strings_.end(), given.as.strings, same_text);
    default:
      return false;
  }
}

}  // namespace dlop::impl
