// Ops that are awkward to wire: derivatives of lists that are written, through a saved output and of a
// broadcast, and a nested call with None.
#include <cmath>
#include <dlop/plugin.hpp>

using dlop::Input, dlop::Mutable, dlop::OptionalInput, dlop::Output, dlop::Variadic;

namespace {

template <class Element>
void fill(const Output& y, Element element) {
  for (int64_t i = 0, count = y.numel(); i < count; ++i) y.data<float>()[i] = static_cast<float>(element(i));
}

float at(const Input& x, int64_t i) { return x.data<float>()[i]; }

template <class List>
void add_up(const List& xs, const Output& total) {
  float sum = 0;
  for (const Input x : xs) {
    for (int64_t i = 0; i < x.numel(); ++i) sum += at(x, i);
  }
  *total.data<float>() = sum;
}

void square_all(Mutable calls, Variadic<Mutable> xs, Output total) {
  *calls.data<float>() += 1;
  add_up(xs, total);
  for (const Mutable x : xs) fill(x, [&](int64_t i) { return at(x, i) * at(x, i); });
}

void square_all_backward(Input grad_total, Variadic<Input> grad_new_xs, Variadic<Input> xs,
                         Variadic<Output> grad_xs) {
  for (int64_t k = 0; k < xs.size(); ++k)
    fill(grad_xs[k], [&](int64_t i) { return 2 * at(xs[k], i) * at(grad_new_xs[k], i) + at(grad_total, 0); });
}

void square_all_tangent(Variadic<Input> tangent_xs, Variadic<Input> xs, Variadic<Output> tangent_new_xs,
                        Output tangent_total) {
  add_up(tangent_xs, tangent_total);
  for (int64_t k = 0; k < xs.size(); ++k)
    fill(tangent_new_xs[k], [&](int64_t i) { return 2 * at(xs[k], i) * at(tangent_xs[k], i); });
}

void growth(Input x, double rate, Output y, Output power) {
  fill(power, [&](int64_t i) { return std::exp(rate * at(x, i)); });
  fill(y, [&](int64_t i) { return at(power, i) - 1; });
}

void growth_tangent(Input tangent_x, Input power, double rate, Output tangent_y) {
  fill(tangent_y, [&](int64_t i) { return rate * at(power, i) * at(tangent_x, i); });
}

void add(OptionalInput a, OptionalInput b, Output y) {
  fill(y, [&](int64_t i) { return (a ? at(*a, i) : 0) + (b ? at(*b, i) : 0); });
}

void add_both(Input a, Input b, Output y) { add(a, b, y); }

// It passes its attributes on, None included.
void bounded(dlop::OpResource& res, Input x, dlop::Optional<double> lo, Output y) {
  res.call("real.clamp", {x}, {y}, {{"lo", lo}, {"hi", dlop::Optional<double>()}});
}

}  // namespace

DLOP_LIBRARY(tangents, lib) {
  lib.def("square_all(calls: mut f32[], xs: mut f32[each N]+) -> (total: f32[])")
      .compute<square_all>()
      .backward("square_all_backward")
      .tangent("square_all_tangent");
  lib.def(
         "square_all_backward(grad_total: f32[], grad_new_xs: f32[each N]+, xs: f32[each N]+) -> (grad_xs: "
         "f32[N]+)")
      .compute<square_all_backward>();
  lib.def(
         "square_all_tangent(tangent_xs: f32[each N]+, xs: f32[each N]+) -> (tangent_new_xs: f32[N]+, "
         "tangent_total: f32[])")
      .compute<square_all_tangent>();
  lib.def("growth(x: f32[...], rate: float = 2) -> (y: f32[...], power: saved f32[...])")
      .compute<growth>()
      .tangent("growth_tangent");
  lib.def("growth_tangent(tangent_x: f32[...], power: f32[...], rate: float) -> (tangent_y: f32[...])")
      .compute<growth_tangent>();
  lib.def("add(a: f32[...], b: f32[...]) -> (y: f32[...])").compute<add_both>().tangent("add_tangent");
  lib.def("add_tangent(tangent_a: f32[...]?, tangent_b: f32[...]?) -> (tangent_y: f32[...])").compute<add>();
  lib.def("bounded(x: f32[...], lo: float? = None) -> (y: f32[...])").compute<bounded>();
}
