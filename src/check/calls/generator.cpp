#include "check/calls/generator.h"

#include <unistd.h>

#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/layout.h"
#include "check/base/worker.h"
#include "registry/input_matcher.h"

namespace dlop::impl::check {
namespace {

constexpr int64_t kMostElements = 1 << 22;  // in a tensor of a call that nobody asked for

using Dim = DimSpec::Kind;

// In a tensor of a call that is given. Each is held twice, beside others.
int64_t most_that_fit(DLDataType dtype) {
  static const int64_t kMemory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return kMemory / 4 / element_bytes(dtype);
}

// Leaves out the first dimensions of `...`, and makes some of the others 1.
Dims thinned(const Dims& batch, Random& random) {
  Dims kept(batch.begin() + random.between(0, std::ssize(batch)), batch.end());
  for (int64_t& size : kept) size = random.one_in(2) ? 1 : size;
  return kept;
}

}  // namespace

int64_t count_types(const Signature& signature, int64_t most) {
  int64_t count = 1;
  for (const TypeVariable& type : signature.type_variables)
    count = std::min(most, count * std::ssize(type.allowed));
  return count;
}

void bind_assignment(Bindings& bindings, const Signature& signature, const Assignment& assignment,
                     const AttrList& attrs) {
  bindings.reset(signature, attrs.get().data(), 0);
  for (int i = 0; i < std::ssize(signature.variables); ++i) {
    Bindings::Binding& binding = bindings[{.index = i}];
    binding.input = 0;
    binding.dims = assignment.sizes[i];
    std::partial_sum(assignment.ranks[i].begin(), assignment.ranks[i].end(),
                     std::back_inserter(binding.ends));
  }
}

std::optional<Assignment> CallGenerator::generate(const CallStyle& style, uint64_t seed) {
  Random random(seed, 1);
  const bool empty_is_wanted = style.amount == 0 && style.sizes >= CallStyle::Sizes::All;
  std::optional<Assignment> idle;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    heartbeat();
    try {
      Assignment made = choose(style, attempt, random);
      align_axes(made);
      satisfy_constraints(signature_, made, random);
      align_axes(made);
      if (!call_of(made)) continue;
      if (writes_ || empty_is_wanted) return made;
      if (!idle) idle = made;
    } catch (const Error& error) {
      refusal_ = error.what();
    }
  }
  return idle;
}

Assignment CallGenerator::choose(const CallStyle& style, int attempt, Random& random) const {
  Assignment made;
  for (int i = 0; i < std::ssize(signature_.attrs); ++i) {
    const bool by_default = partial_.by_user && signature_.attrs[i].default_value;
    made.attrs.push_back(partial_.attrs[i] ? *partial_.attrs[i]
                                           : choose_attr(signature_, i, style.plain || by_default, random));
    made.fixed_attrs.push_back(partial_.attrs[i] || by_default);
  }
  choose_types(made, style, random);
  for (size_t i = 0; i < signature_.inputs.size(); ++i) {
    const bool wanted = !partial_.has_inputs() && (style.plain || random.one_in(2));
    made.present.push_back(!partial_.inputs[i].empty() || wanted ||
                           !signature_.inputs[i].has(DLOP_PARAM_OPTIONAL));
  }
  if (signature_.variadic()) {
    const int64_t few = style.plain && attempt == 0 ? 2 : random.between(1, 4);
    made.items = partial_.length.value_or(style.items >= 0 && attempt < 8 ? style.items : few);
  }
  made.broadcast = style.broadcast && !partial_.by_user ? random.bits() : 0;

  for (const auto& given : partial_.sizes) {
    made.sizes.push_back(given.value_or(Dims{}));
    made.fixed_sizes.push_back(given.has_value());
  }
  made.ranks.resize(signature_.variables.size());
  for (size_t i = 0; i < made.ranks.size(); ++i) {
    if (!partial_.sizes[i] || !is_per_entry(signature_.variables[i])) continue;
    // A call gives `each N` a size for each entry, and `each *S` one shape for all.
    const bool is_group = signature_.variables[i].kind == Variable::Kind::EachGroup;
    made.ranks[i].assign(made.items, is_group ? std::ssize(made.sizes[i]) : 1);
    if (is_group) made.sizes[i].clear();
    for (int64_t item = 0; is_group && item < made.items; ++item)
      std::ranges::copy(*partial_.sizes[i], std::back_inserter(made.sizes[i]));
  }
  made.sizes.emplace_back();
  made.fixed_sizes.push_back(false);
  if (partial_.has_inputs()) bind_given_inputs(made);
  choose_sizes(made, style, attempt, random);
  return made;
}

void CallGenerator::choose_types(Assignment& assignment, const CallStyle& style, Random& random) const {
  uint64_t number = style.types < 0 ? random.bits() : style.types;
  for (size_t i = 0; i < signature_.type_variables.size(); ++i) {
    const TypeVariable& variable = signature_.type_variables[i];
    // f32 comes first, since it is what users expect to see.
    const size_t count = variable.allowed.size();
    const size_t first = std::ranges::find(variable.allowed, kF32) - variable.allowed.begin();
    DLDataType dtype = partial_.types[i].value_or(variable.allowed[(first + number % count) % count]);
    number /= count;
    for (size_t param = 0; param < partial_.inputs.size(); ++param) {
      for (const Shape& given : partial_.inputs[param]) {
        if (given.dtype.bits != 0 && signature_.inputs[param].type_variable == static_cast<int>(i))
          dtype = given.dtype;
      }
    }
    if (variable.attr >= 0 && assignment.fixed_attrs[variable.attr])
      dtype = assignment.attrs[variable.attr].dtype;
    if (variable.attr >= 0) assignment.attrs[variable.attr].dtype = dtype;
    assignment.types.push_back(dtype);
  }
}

void CallGenerator::bind_given_inputs(Assignment& assignment) const {
  const Call given = given_call(assignment);
  const AttrList attrs(signature_, assignment.attrs);
  const std::vector<DlopShape> shapes = given.shapes();
  Bindings bindings;
  InputMatcher matcher;
  bindings.reset(signature_, attrs.get().data(), 0, shapes.size());
  matcher.match(bindings, shapes);
  const auto fix = [&](size_t index, std::span<const int64_t> dims) {
    assignment.sizes[index].assign(dims.begin(), dims.end());
    assignment.fixed_sizes[index] = true;
  };
  for (int i = 0; i < std::ssize(signature_.variables); ++i) {
    if (!bindings.is_bound({.index = i})) continue;
    const Bindings::Binding& binding = bindings[{.index = i}];
    fix(i, binding.dims);
    assignment.ranks[i].resize(binding.ends.size());
    std::adjacent_difference(binding.ends.begin(), binding.ends.end(), assignment.ranks[i].begin());
  }
  for (size_t i = 0; i < signature_.inputs.size(); ++i) {
    if (!partial_.inputs[i].empty() && signature_.inputs[i].has(DLOP_PARAM_BATCHED))
      fix(signature_.variables.size(), matcher.batch());
  }
}

// Points each attribute that is an axis at its dimension, from the same end as before.
void CallGenerator::align_axes(Assignment& assignment) const {
  for (const TensorSpec& input : signature_.inputs) {
    int64_t rank = 0;
    int64_t position = 0;
    const Expr* axis = nullptr;
    for (const DimSpec& dim : input.dims) {
      if (dim.axis >= 0) axis = &signature_.exprs[dim.axis];
      if (dim.axis >= 0) position = rank;
      const Reference& group = dim.reference;
      if (dim.kind == Dim::EachGroup) {
        rank += assignment.items > 0 ? assignment.ranks[group.index][0] : 0;
        continue;
      }
      rank += dim.kind != Dim::Group ? 1
                                     : std::ssize(group.is_attr ? assignment.attrs[group.index].ints
                                                                : assignment.sizes[group.index]);
    }
    if (axis == nullptr || axis->kind != Expr::Kind::Name || assignment.fixed_attrs[axis->reference.index])
      continue;
    int64_t& value = assignment.attrs[axis->reference.index].ints[0];
    value = value < 0 ? position - rank : position;
  }
}

// With only the inputs that the partial call gives.
Call CallGenerator::given_call(const Assignment& assignment) const {
  Call call{{}, assignment.attrs};
  for (size_t param = 0; param < signature_.inputs.size(); ++param) {
    const TensorSpec& spec = signature_.inputs[param];
    const size_t end = call.inputs.size() + (spec.has(DLOP_PARAM_VARIADIC) ? assignment.items : 1);
    for (Shape shape : partial_.inputs[param]) {
      if (shape.dtype.bits == 0)
        shape.dtype = spec.type_variable < 0 ? spec.dtype : assignment.types[spec.type_variable];
      call.inputs.emplace_back(std::move(shape));
    }
    call.inputs.resize(end);
  }
  return call;
}

Call CallGenerator::build(const Assignment& assignment) const {
  Call call = given_call(assignment);
  const AttrList attrs(signature_, assignment.attrs);
  Bindings bindings;
  bind_assignment(bindings, signature_, assignment, attrs);
  std::optional<Random> thinner;
  if (assignment.broadcast != 0) thinner.emplace(assignment.broadcast);
  const Dims& batch = assignment.sizes[signature_.variables.size()];
  const Dims& unnamed = assignment.sizes.back();
  size_t next_unnamed = 0;
  const rules::Places places = places_of(signature_.inputs, call.inputs.size());
  for (int i = 0; i < places.size(); ++i) {
    auto& input = call.inputs[i];
    if (input || !assignment.present[places.index(i)]) continue;
    const TensorSpec& spec = signature_.inputs[places.index(i)];
    const int item = places.item(i);
    input = {spec.type_variable < 0 ? spec.dtype : assignment.types[spec.type_variable]};
    const auto append = [&](std::span<const int64_t> more) {
      input->dims.insert(input->dims.end(), more.begin(), more.end());
    };
    for (const DimSpec& dim : spec.dims) {
      if (dim.kind == Dim::Batch)
        append(thinner && !spec.has(DLOP_PARAM_MUT) ? thinned(batch, *thinner) : batch);
      if (dim.kind == Dim::Size || dim.kind == Dim::Group) append(bindings.list(dim.reference));
      if (dim.kind == Dim::Each || dim.kind == Dim::EachGroup) append(bindings.entry(dim.reference, item));
      if (dim.kind == Dim::Computed) input->dims.push_back(bindings.evaluate(dim.expr, item));
      if (dim.kind == Dim::Any) input->dims.push_back(unnamed[next_unnamed++ % unnamed.size()]);
    }
  }
  return call;
}

std::optional<Call> CallGenerator::call_of(const Assignment& assignment) try {
  Call call = build(assignment);
  const CallFacts facts = checked_.facts_of(call);
  if (places_of(signature_.outputs, facts.outputs.size()).length() > kMostInList)
    refuse("a list of outputs would have over {} tensors", kMostInList);
  for (const auto* shapes : {&std::as_const(call.inputs), &facts.outputs}) {
    for (int i = 0; i < std::ssize(*shapes); ++i) {
      const TensorSpec& spec =
          spec_at(shapes == &call.inputs ? signature_.inputs : signature_.outputs, i, shapes->size());
      const auto& shape = (*shapes)[i];
      if (!shape) continue;
      const int64_t most = partial_.by_user ? most_that_fit(shape->dtype) : kMostElements;
      const bool by_rows = partial_.by_user && spec.format == DLOP_FORMAT_CSR;
      if (std::max(shape->stored, by_rows ? shape->dims[0] : product(shape->dims)) > most) {
        refuse("'{}' would have over {} elements{}", spec.name, most,
               partial_.by_user ? ", a quarter of this machine's memory" : "");
      }
    }
  }
  writes_ = facts.outputs.empty() || std::ranges::any_of(facts.outputs, [](auto& output) {
              return output && product(output->dims) != 0;
            });
  return call;
} catch (const std::runtime_error& error) {
  refusal_ = error.what();
  return {};
}

}  // namespace dlop::impl::check
