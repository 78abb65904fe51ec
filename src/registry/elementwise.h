#pragma once

#include <dlop/plugin/elementwise.h>

#include <optional>
#include <span>

#include "registry/signature.h"

namespace dlop::impl {

// An op's elementwise function, if it lists one. Refuses one that is malformed or does not fit the signature.
std::optional<DlopElementwise> find_elementwise(const Signature& signature,
                                                std::span<const DlopExtension> extensions);

}  // namespace dlop::impl
