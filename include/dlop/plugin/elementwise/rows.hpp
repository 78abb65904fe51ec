// What a row function computes with, besides all that an elementwise one does. A Value is a row or a scalar.
// IWYU pragma: private, include <dlop/rowwise.hpp>
#ifndef DLOP_PLUGIN_ELEMENTWISE_ROWS_HPP_
#define DLOP_PLUGIN_ELEMENTWISE_ROWS_HPP_

#include <dlop/plugin/elementwise/value.hpp>

namespace dlop {

constexpr Value len(Value row) { return detail::record<Value>(DLOP_OPCODE_LENGTH, row); }
constexpr Value sum(Value row) { return detail::record<Value>(DLOP_OPCODE_SUM, row); }
constexpr Value max(Value row) { return detail::record<Value>(DLOP_OPCODE_MAX, row); }
constexpr Value min(Value row) { return -max(-row); }
constexpr Value mean(Value row) { return sum(row) / len(row); }
constexpr Value dot(Value a, Value b) { return sum(a * b); }
constexpr Value var(Value row, Value ddof = 0) {
  const Value centred = row - mean(row);
  return dot(centred, centred) / (len(row) - ddof);
}

constexpr Value at(Value row, Value index) { return detail::record<Value>(DLOP_OPCODE_INDEX, row, index); }
constexpr Value full(Value length, Value each) {
  return detail::record<Value>(DLOP_OPCODE_FILL, each, length);
}
constexpr Value concatenate(Value a, Value b) { return detail::record<Value>(DLOP_OPCODE_CONCAT, a, b); }

constexpr Value arange(Value start, Value stop, Value step = 1) {
  const Value count = ceil((stop - start) / step);
  return detail::record<Value>(DLOP_OPCODE_RANGE, start, step, where(count < 0, 0, count));
}
constexpr Value arange(Value stop) { return arange(0, stop); }

// A bound of a slice that is left out.
inline constexpr double unbounded = __builtin_nan("");

// As Python's row[start:stop:step].
constexpr Value slice(Value row, Value start, Value stop = unbounded, Value step = 1) {
  const Value length = len(row);
  const auto known = [&](Value number) {
    return Value(detail::Term{length.term_.tape, number.term_.on(*length.term_.tape)});
  };
  const Condition back = known(step) < 0;
  const Value low = where(back, -1, 0), high = length + low;
  const auto bounded = [&](Value bound, Value otherwise) {
    const Value from_start = where(bound < 0, bound + length, bound);
    return where(isnan(bound), otherwise,
                 where(from_start < low, low, where(from_start > high, high, from_start)));
  };
  const Value positions = arange(bounded(known(start), where(back, high, low)),
                                 bounded(known(stop), where(back, low, high)), step);
  return detail::record<Value>(DLOP_OPCODE_SLICE, row, positions);
}

}  // namespace dlop

#endif  // DLOP_PLUGIN_ELEMENTWISE_ROWS_HPP_
