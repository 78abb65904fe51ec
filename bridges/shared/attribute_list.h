// Attributes that a framework stores in its graph, gathered for dlop_bind.
#pragma once

#include <fmt/format.h>

#include <charconv>
#include <deque>
#include <dlop/host.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "shared/refuse.h"

namespace dlop::bridge {

// Owns the values. The host checks their types against the signature.
class AttributeList {
 public:
  explicit AttributeList(const DlopOp& op) : op_(op) {}

  const std::vector<DlopAttr>& all() const { return attrs_; }

  // Graphs have no booleans, so integers stand for them.
  void add(const DlopAttrParam& param, int64_t value) {
    attrs_.push_back(host::attr(param.name, value));
    if (param.type == DLOP_ATTR_BOOL) attrs_.back().type = DLOP_ATTR_BOOL;
  }
  void add(const DlopAttrParam& param, std::vector<int64_t> values) {
    attrs_.push_back(host::attr(param.name, ints_.emplace_back(std::move(values))));
    if (param.type == DLOP_ATTR_BOOLS) attrs_.back().type = DLOP_ATTR_BOOLS;
  }
  void add(const DlopAttrParam& param, double value) { attrs_.push_back(host::attr(param.name, value)); }
  void add(const DlopAttrParam& param, std::vector<double> values) {
    attrs_.push_back(host::attr(param.name, floats_.emplace_back(std::move(values))));
  }

  void add_none(const DlopAttrParam& param) { attrs_.push_back({.name = param.name}); }

  // Any type of value, exactly. Numbers are decimal, and a zero byte ends each item of a list.
  void add_text(const DlopAttrParam& param, std::string_view text) {
    switch (param.type) {
      case DLOP_ATTR_INT:
      case DLOP_ATTR_BOOL:
        return add(param, number<int64_t>(param, text));
      case DLOP_ATTR_FLOAT:
        return add(param, number<double>(param, text));
      case DLOP_ATTR_INTS:
      case DLOP_ATTR_BOOLS:
        return add(param, items(text, [&](auto item) { return number<int64_t>(param, item); }));
      case DLOP_ATTR_FLOATS:
        return add(param, items(text, [&](auto item) { return number<double>(param, item); }));
      case DLOP_ATTR_STRINGS:
        strings_.push_back(items(text, [&](auto item) { return keep(item); }));
        return attrs_.push_back(host::attr(param.name, strings_.back()));
      case DLOP_ATTR_DTYPE:
        attrs_.push_back(host::attr(param.name, dlop_dtype_from_name(keep(text))));
        if (attrs_.back().as.dtype.bits != 0) return;
        refuse(op_, "'{}' must name a dtype, such as \"f32\"; got {:?}", param.name, text);
      default:
        if (text.find('\0') != text.npos) refuse(op_, "'{}' must not contain a null character", param.name);
        attrs_.push_back(host::attr(param.name, keep(text)));
    }
  }

 private:
  const char* keep(std::string_view text) { return texts_.emplace_back(text).c_str(); }

  template <typename Number>
  Number number(const DlopAttrParam& param, std::string_view text) const {
    Number value{};
    const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
    if (error != std::errc() || end != text.end()) {
      refuse(op_, "'{}' must be {}; got {:?}", param.name, std::is_integral_v<Number> ? "an int" : "a float",
             text);
    }
    return value;
  }

  template <typename Read>
  static std::vector<std::invoke_result_t<Read, std::string_view>> items(std::string_view text, Read read) {
    std::vector<std::invoke_result_t<Read, std::string_view>> values;
    for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
      end = std::min(text.find('\0', begin), text.size());
      values.push_back(read(text.substr(begin, end - begin)));
    }
    return values;
  }

  const DlopOp& op_;
  std::vector<DlopAttr> attrs_;
  std::deque<std::string> texts_;
  std::deque<std::vector<int64_t>> ints_;
  std::deque<std::vector<double>> floats_;
  std::deque<std::vector<const char*>> strings_;
};

}  // namespace dlop::bridge
