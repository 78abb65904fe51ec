// A body's derivatives, which are bodies too. Integers have none.
#pragma once

#include "expr/body.h"

namespace dlop::impl::expr {

// It takes the inputs and then each float output's gradient, and gives each float input's gradient.
Body backward_of(const Body& forward);

// The first half of that, for a caller with a backward of its own: a copy that takes the gradients too, and
// whose outputs are yet to get their nodes.
Body backward_frame(const Body& forward);

// It takes the inputs and then each float input's tangent, and gives each float output's tangent. It is the
// transpose of `backward`, so the two agree even where the author has supplied a derivative.
Body tangent_of(const Body& forward, const Body& backward);

// Whether the results stay the same when this scalar moves by any amount, as a softmax does with the greatest
// element that it subtracts. Then no gradient need reach it.
bool ignores_shifts(const Graph& graph, Id scalar, std::span<const Id> results);

}  // namespace dlop::impl::expr
