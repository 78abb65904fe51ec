// A body as the C++ of a plugin's DlopBody, with compiled loops for the passes that most calls run.
#pragma once

#include <string>

#include "expr/body.h"

namespace dlop::impl::expr {

// It defines `const DlopBody& body()`. `nodes` and `results` are what `forward` was read from.
std::string cpp_source(std::span<const DlopNode> nodes, std::span<const int32_t> results,
                       const Body& forward);

}  // namespace dlop::impl::expr
