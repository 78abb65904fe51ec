#pragma once

#include <dlop/plugin/elementwise.h>

#include <optional>
#include <span>

#include "registry/signature.h"

namespace dlop::impl {

// Refuses attributes other than the floats, ints and bools that a graph can take.
void check_numbers(const Signature& signature);
double number_of(const DlopAttr& attr);

// An op's elementwise function, if it lists one. Refuses one that is malformed or does not fit the signature.
std::optional<DlopElementwise> find_elementwise(const Signature& signature,
                                                std::span<const DlopExtension> extensions);

}  // namespace dlop::impl
