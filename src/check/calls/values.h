// Makes up the values of inputs.
#pragma once

#include "check/calls/checked_op.h"
#include "check/calls/random.h"

namespace dlop::impl::check {

// Awkward values have zeros among them, and sparse indices that repeat. Smooth ones suit derivatives.
enum class ValueStyle { Awkward, Smooth };

// Draws the stored values anew, within the range.
void fill(Tensor& tensor, const Range& range, ValueStyle style, Random& random);

Tensor make_tensor(std::string name, const Shape& shape, DlopFormat format, const Range& range,
                   ValueStyle style, Random& random);

// The part of a range that floats are drawn from.
std::pair<double, double> usual_span(const Range& range);

}  // namespace dlop::impl::check
