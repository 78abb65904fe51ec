// Formatting through one function, so that only text.cpp compiles fmt's definitions.
#pragma once

#include <fmt/base.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace dlop::impl::check {

std::string format_text(fmt::string_view format, fmt::format_args args);

template <typename... Args>
std::string text(fmt::format_string<Args...> format, Args&&... args) {
  return format_text(format.get(), fmt::make_format_args(args...));
}

std::string join(const std::vector<std::string>& parts, std::string_view between = ", ");

// "[2, 3]"
template <typename Item>
std::string bracketed(const std::vector<Item>& items) {
  std::vector<std::string> parts;
  parts.reserve(items.size());
  for (const Item& item : items) parts.push_back(text("{}", item));
  return text("[{}]", join(parts));
}

// With U+FFFD for each byte that is not UTF-8, and for each control character but newline and tab.
std::string printable(std::string_view raw);
std::string json_string(std::string_view raw);
std::string shell_word(std::string_view raw);

}  // namespace dlop::impl::check
