// The uniform nodes of one call.
#pragma once

#include <optional>

#include "expr/body.h"

namespace dlop::impl::expr {

// Sizes that do not fit together.
struct Misfit {
  std::string why;
  Id cause;
};

// Gives `values` an entry for each node, and computes the uniform ones. `lengths` are those of the inputs and
// then of the outputs, with -1 for an absent one. Without a misfit, no row of the body passes the end of its
// tensor.
std::optional<Misfit> find_sizes(const Body& body, std::span<const int64_t> lengths,
                                 std::span<const double> attrs, std::vector<double>& values);

// The length of the body's longest row, from the `values` of find_sizes.
int64_t longest_row(const Body& body, std::span<const double> values);

}  // namespace dlop::impl::expr
