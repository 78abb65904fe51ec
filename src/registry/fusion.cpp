#include "registry/fusion.h"

#include "base/error.h"
#include "base/sized.h"
#include "registry/extensions.h"
#include "registry/signature.h"

namespace dlop::impl {
namespace {

constexpr size_t kMaxChain = 16;

Fusion::Link parse_link(std::string_view word) {
  const bool optional = word.ends_with('?');
  const std::string_view name = word.substr(0, word.size() - optional);
  const size_t dot = name.find('.');
  if (dot == std::string_view::npos || !is_identifier(name.substr(0, dot)) ||
      !is_identifier(name.substr(dot + 1))) {
    refuse("the chain that it fuses must name each op as \"library.op\"; got {:?}", word);
  }
  return {name.substr(0, dot), name.substr(dot + 1), optional};
}

std::vector<Fusion::Link> parse_chain(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  std::vector<Fusion::Link> chain;
  size_t begin = text.find_first_not_of(kSpace);
  while (begin != std::string_view::npos && chain.size() <= kMaxChain) {
    const size_t end = text.find_first_of(kSpace, begin);
    chain.push_back(parse_link(text.substr(begin, end - begin)));
    begin = text.find_first_not_of(kSpace, end);
  }
  if (chain.size() < 2 || chain.size() > kMaxChain)
    refuse("the chain that it fuses must have 2 to {} ops; got {:?}", kMaxChain, text);
  return chain;
}

}  // namespace

std::vector<Fusion> find_fusions(std::span<const DlopExtension> extensions) {
  std::vector<Fusion> fusions;
  for (const auto* given : find_extensions<DlopFusion>(extensions, DLOP_FUSION, DLOP_FUSION_VERSION)) {
    const DlopFusion fusion = given != nullptr ? read_sized(given) : DlopFusion{};
    if (fusion.chain == nullptr) refuse("a fusion, or its chain, is null");
    fusions.push_back({parse_chain(fusion.chain), fusion.accepts, fusion.context});
  }
  return fusions;
}

}  // namespace dlop::impl
