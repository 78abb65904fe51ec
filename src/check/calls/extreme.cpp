#include "check/calls/extreme.h"

#include "check/base/text.h"

namespace dlop::impl::check {

bool Extreme::apply(const Signature& signature, const std::vector<Range>& ranges, Tensors& inputs) const {
  if (scale == 1 && offset == 0) return true;
  // A sum of products of such values leaves f16's range, through no fault of the op.
  const double most_in_f16 = input < 0 ? 32 : 600;
  const rules::Places places = places_of(signature.inputs, inputs.size());
  bool changed = false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    auto& tensor = inputs[i];
    if (!tensor || (input >= 0 && places.index(i) != input) || ranges[i].sorted || ranges[i].distinct)
      continue;
    if (!is_inexact(tensor->dtype) || tensor->dtype.bits == 8) continue;
    if (tensor->dtype == kF16 && reach() > most_in_f16) return false;
    for (int64_t at = 0; at < tensor->size(); ++at) {
      const double usual = tensor->get(at);
      tensor->set(at, scale * usual + offset);
      const bool allowed = ranges[i].holds(tensor->get(at)) && std::isfinite(tensor->get(at));
      if (!allowed) tensor->set(at, usual);
      changed |= allowed;
    }
  }
  return changed;
}

std::string Extreme::words(const Signature& signature) const {
  const std::string what = input < 0 ? "its floats" : text("'{}'", signature.inputs[input].name);
  if (scale == 0) return text("with zeros for {}", what);
  return offset != 0 ? text("with {} moved by {:g}", what, offset)
                     : text("with {} scaled by {:.3g}", what, scale);
}

std::vector<int> float_params(const Signature& signature) {
  constexpr size_t kMost = 6;
  std::vector<int> params;
  for (int i = 0; i < std::ssize(signature.inputs) && params.size() < kMost; ++i) {
    const TensorSpec& spec = signature.inputs[i];
    if (spec.type_variable < 0
            ? is_inexact(spec.dtype)
            : std::ranges::any_of(signature.type_variables[spec.type_variable].allowed, is_inexact))
      params.push_back(i);
  }
  return params;
}

// Branches tend to lie at 3, 6, 20 or 50. exp overflows at 11 in f16, at 89 in f32 and at 710 in f64, and a
// square at 256 in f16. An epsilon of 1e-5 shows in a variance at the first tiny scale, and in a size at the
// second.
std::vector<Extreme> extremes_of(const Signature& signature) {
  constexpr Extreme kEach[] = {{4},      {1, -4}, {1, 4},     {16},      {1, -24}, {1, 24},   {64}, {1, -120},
                               {1, 120}, {256},   {1, -1000}, {1, 1000}, {0x1p-9}, {0x1p-20}, {0}};
  constexpr Extreme kAll[] = {{4}, {16}, {0x1p-9}, {0x1p-20}, {0}};
  const std::vector<int> params = float_params(signature);
  std::vector<Extreme> all;
  for (const Extreme& each : kEach) {
    for (const int param : params) all.push_back({each.scale, each.offset, param});
  }
  if (params.size() > 1) all.insert(all.end(), std::begin(kAll), std::end(kAll));
  return all;
}

}  // namespace dlop::impl::check
