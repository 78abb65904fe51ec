#include "check/calls/generator.h"

#include <unistd.h>

#include <utility>

#include "base/error.h"
#include "base/layout.h"
#include "check/base/worker.h"
#include "registry/input_matcher.h"

namespace dlop::impl::check {
namespace {

constexpr int kAttempts = 240;
constexpr int64_t kMostElements = 1 << 22;  // in a tensor of a call that nobody asked for

using Dim = DimSpec::Kind;

int64_t choose_size(const CallStyle& style, int64_t number, int64_t count, int64_t room, Random& random) {
  constexpr int64_t kMixed[] = {1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 257};
  switch (style.sizes) {
    case CallStyle::Sizes::Small:
      return random.between(2, count > 6 ? 3 : 5);
    case CallStyle::Sizes::Even:
      return 2 << random.between(0, count > 4 ? 1 : 3);
    case CallStyle::Sizes::Mixed:
      return random.pick(std::span(kMixed, std::ranges::upper_bound(kMixed, room)));
    case CallStyle::Sizes::Spread: {
      const double share =
          number + 1 == count ? 1 : random.real(0.3, 1.9) / static_cast<double>(count - number);
      return std::llround(std::pow(room, share)) | 1;
    }
    case CallStyle::Sizes::All:
      return style.amount;
    default:
      return random.between(count > 4 ? 1 : 2, 3);
  }
}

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
    made.present.push_back(partial_.inputs[i] || wanted || !signature_.inputs[i].has(DLOP_PARAM_OPTIONAL));
  }
  if (signature_.variadic()) {
    const int64_t given = places_of(signature_.inputs, partial_.inputs.size()).length();
    made.items = is_list_given() ? given : style.plain && attempt == 0 ? 2 : random.between(1, 4);
  }
  made.broadcast = style.broadcast && !partial_.by_user ? random.bits() : 0;

  for (const auto& given : partial_.sizes) {
    made.sizes.push_back(given.value_or(Dims{}));
    made.fixed_sizes.push_back(given.has_value());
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
    for (int at = 0; at < std::ssize(partial_.inputs); ++at) {
      const bool tells = partial_.inputs[at] && partial_.inputs[at]->dtype.bits != 0;
      if (tells &&
          spec_at(signature_.inputs, at, partial_.inputs.size()).type_variable == static_cast<int>(i))
        dtype = partial_.inputs[at]->dtype;
    }
    if (variable.attr >= 0 && assignment.fixed_attrs[variable.attr])
      dtype = assignment.attrs[variable.attr].dtype;
    if (variable.attr >= 0) assignment.attrs[variable.attr].dtype = dtype;
    assignment.types.push_back(dtype);
  }
}

void CallGenerator::bind_given_inputs(Assignment& assignment) const {
  Call given;
  for (size_t i = 0; i < partial_.inputs.size(); ++i) given.inputs.push_back(given_input(assignment, i));
  const AttrList attrs(signature_, assignment.attrs);
  const std::vector<DlopShape> shapes = given.shapes();
  Bindings bindings;
  InputMatcher matcher;
  bindings.reset(signature_, attrs.get().data(), 0);
  matcher.match(bindings, shapes);
  const auto fix = [&](size_t index, std::span<const int64_t> dims) {
    assignment.sizes[index].assign(dims.begin(), dims.end());
    assignment.fixed_sizes[index] = true;
  };
  for (int i = 0; i < std::ssize(signature_.variables); ++i) {
    if (bindings.is_bound({.index = i})) fix(i, bindings.list({.index = i}));
  }
  for (size_t i = 0; i < signature_.inputs.size(); ++i) {
    if (partial_.inputs[i] && signature_.inputs[i].has(DLOP_PARAM_BATCHED))
      fix(signature_.variables.size(), matcher.batch());
  }
}

// Later attempts stray further from the style, since it may be what the signature cannot have.
void CallGenerator::choose_sizes(Assignment& assignment, const CallStyle& style, int attempt,
                                 Random& random) const {
  const auto count_dims = [&](Dim kind) {
    int64_t count = 0;
    for (const TensorSpec& input : signature_.inputs)
      count += std::ranges::count(input.dims, kind, &DimSpec::kind);
    return count;
  };
  const auto rank = [&] {
    return style.rank >= 0 && attempt < 8 ? style.rank : random.between(0, attempt < 8 ? 2 : 4);
  };
  const size_t batch = signature_.variables.size();
  std::vector<int64_t*> open;
  for (size_t i = 0; i < assignment.sizes.size(); ++i) {
    const auto kind = i < batch ? signature_.variables[i].kind : Variable::Kind::Group;
    if (assignment.fixed_sizes[i] && kind == Variable::Kind::Each)
      assignment.items = std::ssize(assignment.sizes[i]);
    if (assignment.fixed_sizes[i] || kind == Variable::Kind::DataDependent) continue;
    int64_t length = kind == Variable::Kind::Size   ? 1
                     : kind == Variable::Kind::Each ? assignment.items
                                                    : rank();
    if (i > batch || (i == batch && count_dims(Dim::Batch) == 0))
      length = i > batch ? count_dims(Dim::Any) : 0;
    assignment.sizes[i].resize(length);
    for (int64_t& size : assignment.sizes[i]) open.push_back(&size);
  }

  int64_t* const chosen =
      style.sizes == CallStyle::Sizes::One && !open.empty() ? open[style.which % open.size()] : nullptr;
  random.shuffle(open);
  int64_t room = std::max<int64_t>(style.amount, 1);
  for (int64_t i = 0; i < std::ssize(open); ++i) {
    *open[i] = choose_size(style, i, std::ssize(open), room, random);
    if (attempt >= kAttempts / 3 && random.one_in(2)) *open[i] += random.between(0, attempt - kAttempts / 3);
    room = std::max<int64_t>(room / std::max<int64_t>(*open[i], 1), 1);
  }
  if (attempt >= kAttempts / 3) return;
  if (chosen != nullptr) *chosen = style.amount;
  for (const TensorSpec& input : signature_.inputs) {
    // A group may be empty, which makes an earlier size the last.
    for (auto dim = input.dims.rbegin(); style.sizes == CallStyle::Sizes::Last && dim != input.dims.rend();
         ++dim) {
      const bool named = dim->kind == Dim::Size || dim->kind == Dim::Group || dim->kind == Dim::Each;
      if (named ? dim->reference.is_attr : dim->kind != Dim::Batch) break;
      const size_t at = named ? dim->reference.index : batch;
      if (assignment.sizes[at].empty()) continue;
      if (!assignment.fixed_sizes[at]) assignment.sizes[at].back() = style.amount;
      break;
    }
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

bool CallGenerator::is_list_given() const {
  for (int at = 0; at < std::ssize(partial_.inputs); ++at) {
    if (partial_.inputs[at] &&
        spec_at(signature_.inputs, at, partial_.inputs.size()).has(DLOP_PARAM_VARIADIC))
      return true;
  }
  return false;
}

std::optional<Shape> CallGenerator::given_input(const Assignment& assignment, size_t position) const {
  std::optional<Shape> shape = position < partial_.inputs.size() ? partial_.inputs[position] : std::nullopt;
  const TensorSpec& spec = spec_at(signature_.inputs, position, partial_.inputs.size());
  if (shape && shape->dtype.bits == 0)
    shape->dtype = spec.type_variable < 0 ? spec.dtype : assignment.types[spec.type_variable];
  return shape;
}

Call CallGenerator::build(const Assignment& assignment) const {
  Call call{{}, assignment.attrs};
  const AttrList attrs(signature_, assignment.attrs);
  Bindings bindings;
  bind_assignment(bindings, signature_, assignment, attrs);
  std::optional<Random> thinner;
  if (assignment.broadcast != 0) thinner.emplace(assignment.broadcast);
  const Dims& batch = assignment.sizes[signature_.variables.size()];
  const Dims& unnamed = assignment.sizes.back();
  size_t next_unnamed = 0;
  const rules::Places places =
      places_of(signature_.inputs, 0).with_length(static_cast<int>(assignment.items));
  for (int i = 0; i < places.size(); ++i) {
    auto& input = call.inputs.emplace_back(given_input(assignment, i));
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
      if (dim.kind == Dim::Each) input->dims.push_back(bindings.list(dim.reference)[item]);
      if (dim.kind == Dim::Computed) input->dims.push_back(bindings.evaluate(dim.expr, item));
      if (dim.kind == Dim::Any) input->dims.push_back(unnamed[next_unnamed++ % unnamed.size()]);
    }
  }
  return call;
}

std::optional<Call> CallGenerator::call_of(const Assignment& assignment) try {
  Call call = build(assignment);
  const CallFacts facts = checked_.facts_of(call);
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
