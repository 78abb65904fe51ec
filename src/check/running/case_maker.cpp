#include "check/running/case_maker.h"

#include "base/error.h"
#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/calls/generator.h"
#include "check/running/runner.h"

namespace dlop::impl::check {
namespace {

using rules::Direction;

bool derives(const Op& op, const Op& forward, Direction direction) {
  return derivative_form(forward, direction) == &op;
}

bool takes_dtypes(const Op& op, const Tensors& inputs) {
  for (int i = 0; i < std::ssize(inputs); ++i) {
    const DlopParam& param = rules::param_at(rules::inputs_of(op), i, inputs.size());
    const std::span allowed(param.dtypes, param.num_dtypes);
    if (inputs[i] && std::ranges::find(allowed, inputs[i]->dtype) == allowed.end()) return false;
  }
  return true;
}

Case derivative_case(const Case& forward, const CheckedOp& derivative, ValueStyle style) {
  const Op& op = forward.checked->op;
  const Tensors results = [&] {
    const Circumstance in_forward(text("in its forward, {}", op.name));
    return forward.as_wired(run(forward, {.prefer_cpu = true}));
  }();

  Random random(forward.seed, 2);
  Tensors inputs;
  std::vector<size_t> made_up;  // gradients or tangents
  const rules::Wiring wiring = forward.wiring(
      derives(derivative.op, op, Direction::Backward) ? Direction::Backward : Direction::Tangent);
  for (const auto& [role, position, param, optional] : wiring.sources()) {
    const bool is_tangent = role == DLOP_WIRE_INPUT_TANGENT;
    const bool is_made_up = is_tangent || role == DLOP_WIRE_OUTPUT_GRAD;
    const bool dropped = is_made_up && optional && random.one_in(3);
    const Tensors& from = role == DLOP_WIRE_INPUT || is_tangent ? forward.inputs : results;
    if (inputs.emplace_back(dropped ? std::nullopt : from[position]) && is_made_up)
      made_up.push_back(inputs.size() - 1);
  }
  if (wiring.takes(DLOP_WIRE_INPUT_TANGENT) && made_up.empty()) refuse("none of its forward's inputs moves");

  const bool may_refuse = derivative.has_domain() || !takes_dtypes(derivative.op, inputs);
  Case made;
  try {
    made = forward.derived(derivative, wiring, std::move(inputs));
  } catch (const std::runtime_error& error) {
    if (may_refuse) refuse("{}", error.what());
    found(Kind::Failure, text("its signature refuses what its forward gives it: {}", error.what()));
  }
  for (const size_t at : made_up) fill(*made.inputs[at], made.ranges[at], style, random);
  return made;
}

}  // namespace

CaseMaker::CaseMaker(const Op& op, ValueStyle style) : value_style_(style) {
  const std::vector<const Op*> forms = forms_of(*op.library);
  chain_.emplace_back(op);
  while (source().samples.empty()) {
    const auto forward = std::ranges::find_if(forms, [&](const Op* form) {
      return (derives(source().op, *form, Direction::Backward) ||
              derives(source().op, *form, Direction::Tangent)) &&
             std::ranges::none_of(chain_, [&](const CheckedOp& link) { return &link.op == form; });
    });
    if (forward == forms.end()) break;
    chain_.emplace_front(**forward);
  }
  // A backward has its forward's waivers, since a generated one can state none.
  for (const Kind kind : std::vector(source().waivers)) chain_.back().waivers.push_back(kind);
}

bool CaseMaker::has_only_samples() const {
  return std::ranges::any_of(source().samples, &PartialCall::has_values);
}

std::optional<Case> CaseMaker::make(const Call& call, uint64_t seed,
                                    const std::optional<Extreme>& extreme) try {
  const ValueStyle style = extreme ? ValueStyle::Smooth : value_style_;
  Case made = first_case(call, seed, style);
  if (extreme && !extreme->apply(made.signature(), made.ranges, made.inputs)) return {};
  for (size_t i = 1; i < chain_.size(); ++i) made = derivative_case(made, chain_[i], style);
  made.source = &source();
  made.source_call = call;
  if (!has_only_samples() &&
      std::ranges::all_of(call.inputs, [](auto& x) { return !x || x->values.empty(); })) {
    made.remake = [this](const Call& other, uint64_t its_seed, const Extreme& how) {
      return source().takes(other) ? make(other, its_seed, how) : std::nullopt;
    };
  }
  made.vary = [this, call](Change change, uint64_t other) { return vary(call, change, other); };
  return made;
} catch (const Refusal& refused) {
  refusal_ = refused.message;
  return {};
} catch (const Error& error) {
  if (error.status() != DLOP_INVALID_ARGUMENT) throw;
  refusal_ = error.what();
  return {};
}

Case CaseMaker::first_case(const Call& call, uint64_t seed, ValueStyle style) const {
  Case made{source().facts_of(call), &source(), call, {}, seed, {seed, 4 * (seed % 3)}, true};
  for (int i = 0; i < std::ssize(call.inputs); ++i) {
    auto& input = made.inputs.emplace_back();
    if (!call.inputs[i]) continue;
    heartbeat();
    Random random(seed, 100 + i);
    const auto& specs = made.signature().inputs;
    input = make_tensor(name_at(specs, i, call.inputs.size()), *call.inputs[i],
                        spec_at(specs, i, call.inputs.size()).format, made.ranges[i], style, random);
    made.made_up &= call.inputs[i]->values.empty();
  }
  return made;
}

std::optional<Case> CaseMaker::vary(const Call& call, Change change, uint64_t seed) {
  if (change == Change::Values) return make(call, seed);
  const Signature& signature = source().signature();
  PartialCall partial(signature);
  if (has_only_samples()) {
    if (change == Change::Sizes) return {};
    partial = Random(seed).pick(source().samples);
  } else if (change == Change::Sizes) {
    partial.attrs.assign(call.attrs.begin(), call.attrs.end());
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      const int type = spec_at(signature.inputs, i, call.inputs.size()).type_variable;
      if (type >= 0 && call.inputs[i]) partial.types[type] = call.inputs[i]->dtype;
    }
  }
  CallGenerator generator(source(), partial);
  const CallStyle even{
      .sizes = CallStyle::Sizes::Even, .rank = static_cast<int>(1 + seed % 2), .plain = seed % 4 < 2};
  const CallStyle ones{.sizes = CallStyle::Sizes::All, .amount = 1, .rank = 1};
  const auto assignment = generator.generate(change == Change::All ? CallStyle{}
                                             : seed % 8 == 7       ? ones
                                                                   : even,
                                             seed);
  return assignment ? make(*generator.call_of(*assignment), seed) : std::nullopt;
}

}  // namespace dlop::impl::check
