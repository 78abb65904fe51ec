#include "check/base/text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <clocale>
#include <cuchar>

namespace dlop::impl::check {

std::string format_text(fmt::string_view format, fmt::format_args args) { return fmt::vformat(format, args); }

std::string join(const std::vector<std::string>& parts, std::string_view between) {
  return fmt::to_string(fmt::join(parts, between));
}

std::string printable(std::string_view raw) {
  static const locale_t kUtf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t previous = uselocale(kUtf8);
  std::string clean;
  while (!raw.empty()) {
    char32_t code = 0;
    std::mbstate_t state{};
    const size_t length = std::mbrtoc32(&code, raw.data(), raw.size(), &state);
    const bool sound = length <= 4 && code <= 0x10ffff && (code >= ' ' || code == '\n' || code == '\t');
    clean += sound ? raw.substr(0, length) : "\uFFFD";
    raw.remove_prefix(sound ? length : 1);
  }
  uselocale(previous);
  return clean;
}

std::string json_string(std::string_view raw) {
  std::string quoted = "\"";
  for (const char c : printable(raw)) {
    if (c == '"' || c == '\\' || c == '\n' || c == '\t') quoted += '\\';
    quoted += c == '\n' ? 'n' : c == '\t' ? 't' : c;
  }
  return quoted + '"';
}

std::string shell_word(std::string_view raw) {
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.' || c == '/';
  };
  if (!raw.empty() && std::ranges::all_of(raw, is_plain)) return std::string(raw);
  std::string quoted = "'";
  for (const char c : raw) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + '\'';
}

}  // namespace dlop::impl::check
