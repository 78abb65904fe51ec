#include "registry/signature.h"

#include <fmt/format.h>

#include "base/error.h"

namespace dlop::impl {

std::string name_at(const std::vector<TensorSpec>& specs, size_t position, size_t count) {
  const TensorSpec& spec = spec_at(specs, position, count);
  if (!spec.has(DLOP_PARAM_VARIADIC)) return spec.name;
  return fmt::format("{}[{}]", spec.name, places_of(specs, count).item(position));
}

const char* format_name(DlopFormat format) {
  static constexpr const char* kNames[] = {"dense", "csr", "row_sparse"};
  return format >= DLOP_FORMAT_DENSE && format <= DLOP_FORMAT_ROW_SPARSE ? kNames[format] : nullptr;
}

void reject_signature(const Signature& signature, std::string_view where, std::string_view why) {
  constexpr size_t kShownAround = 100;
  const size_t at = where.data() - signature.text.data();
  const size_t from = at - std::min(at, kShownAround);
  std::string line = signature.text.substr(from, at - from + kShownAround);
  std::ranges::replace_if(line, [](unsigned char c) { return c < ' '; }, ' ');
  std::ranges::replace_if(line, [](unsigned char c) { return c > '~'; }, '?');
  refuse("the signature{} is malformed at column {}: {}\n  {}\n  {:>{}}",
         signature.name.empty() ? "" : fmt::format(" of '{}'", signature.name), at + 1, why, line, '^',
         at - from + 1);
}

}  // namespace dlop::impl
