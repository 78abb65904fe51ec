// Holds an op's narrow dtypes to its widest.
#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/judging/second_opinions.h"

namespace dlop::impl::check {
namespace {

// The op's call with the widest of the floats that each type variable allows, up to `bits`.
Case widest(const Case& test, int bits) {
  const Signature& signature = test.signature();
  // A backward's signature may allow dtypes that its forward never gives it.
  const auto is_given = [&](DLDataType dtype) {
    return std::ranges::any_of(
        (test.source ? test.source : test.checked)->signature().type_variables,
        [&](auto& variable) { return std::ranges::count(variable.allowed, dtype) > 0; });
  };
  const auto widen = [&](const TensorSpec& spec, DLDataType dtype) {
    if (spec.type_variable < 0) return dtype;
    const bool is_complex = dtype.code == kDLComplex;
    for (const DLDataType other : signature.type_variables[spec.type_variable].allowed) {
      const bool alike = is_complex ? other.code == kDLComplex : is_float(dtype) && is_float(other);
      if (alike && other.bits > dtype.bits && element_alignment(other) * 8 <= bits && is_given(other))
        dtype = other;
    }
    return dtype;
  };
  Case wide = test;
  for (size_t i = 0; i < wide.inputs.size(); ++i) {
    auto& input = wide.inputs[i];
    if (!input) continue;
    const TensorSpec& spec = spec_at(signature.inputs, i, wide.inputs.size());
    input = converted(*input, widen(spec, input->dtype));
    const int attr = spec.type_variable < 0 ? -1 : signature.type_variables[spec.type_variable].attr;
    if (attr >= 0) wide.call.attrs[attr].dtype = input->dtype;
  }
  return wide.with(wide.inputs);
}

// A random op may use other bits of its draws in another dtype. A mask that comes out the same shows that it
// has not.
bool draws_alike(const Tensors& a, const Tensors& b) {
  if (a.empty() || !a[0] || !b[0]) return false;
  const std::vector<double> first = values_of(*a[0]);
  const auto is_zero = [](double value) { return value == 0; };
  const int64_t zeros = std::ranges::count_if(first, is_zero);
  return zeros >= 16 && std::ssize(first) - zeros >= 16 &&
         std::ranges::equal(first, values_of(*b[0]), {}, is_zero, is_zero);
}

}  // namespace

void try_one_sign(const Baseline& test, void (*compare)(const Case&, const Tensors&, double)) {
  constexpr int64_t kLongSum = 256;  // elements, from which a sum in 16 bits can stall
  if (test.elements() < kLongSum || !test.source) return;
  const Extreme positive{.offset = 2};
  const Circumstance moved(positive.words(test.source->signature()));
  if (const std::optional<Baseline> other = try_at(test, positive)) compare(*other, other->results, 0);
}

std::optional<Widened> widened_call(const Case& test) {
  if (test.checked->waives(Kind::DtypeMismatch)) return {};
  // With no epsilon of its own, an op may take its dtype's.
  for (size_t i = 0; i < test.call.attrs.size(); ++i) {
    if (test.call.attrs[i].none && test.signature().attrs[i].name.starts_with("eps")) return {};
  }
  // A backward may take what its forward saved only in f32, and a kernel may lack f64.
  for (const int bits : {64, 32}) {
    try {
      Case wide = widest(test, bits);
      const auto differs = std::ranges::mismatch(wide.inputs, test.inputs, [](auto& a, auto& b) {
                             return !a || a->dtype == b->dtype;
                           }).in1;
      if (differs == wide.inputs.end()) return {};
      std::string name = describe((*differs)->dtype);
      if (std::optional<Tensors> results = run_on(wide, wide.inputs))
        return Widened{{std::move(wide), std::move(*results)}, std::move(name)};
    } catch (const std::runtime_error&) {
      continue;  // its signature has no such call
    }
  }
  return {};
}

std::optional<Disagreement> Widened::disagreement_of(const Case& test, const Tensors& got,
                                                     double least) const {
  if (test.checked->op.draws > 0 && !draws_alike(got, call.results)) return {};
  const Oracle oracle = [&](const Tensors& inputs) {
    return &inputs == &test.inputs ? call.results : run_on(call, inputs);
  };
  return disagreement(test, got, oracle, {.least = least});
}

void probe_dtypes(const Baseline& test) {
  const auto compare = [](const Case& each, const Tensors& got, double least) {
    const std::optional<Widened> wide = widened_call(each);
    if (const auto differs = wide ? wide->disagreement_of(each, got, least) : std::nullopt)
      found(Kind::DtypeMismatch, differs->words(text("the same call in {}", wide->name)));
  };
  compare(test, test.results, 0);
  if (test.is_narrow()) try_one_sign(test, compare);
}

}  // namespace dlop::impl::check
