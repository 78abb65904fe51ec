// The clauses that promise something of an op, where the others limit its calls.
#include <fmt/format.h>

#include "registry/signature.h"

namespace dlop::impl {
namespace {

template <typename... Args>
[[noreturn]] void reject(const Signature& signature, std::string_view where, fmt::format_string<Args...> why,
                         Args&&... args) {
  reject_signature(signature, where, fmt::format(why, std::forward<Args>(args)...));
}

bool mentions(const Signature& signature, int expr, std::string_view name) {
  if (expr < 0) return false;
  const Expr& own = signature.exprs[expr];
  return own.reference.name == name || mentions(signature, own.left, name) ||
         mentions(signature, own.right, name);
}

void check_tensor(const Signature& signature, const Shard& shard, const TensorSpec& spec, bool is_output) {
  const std::string_view name = shard.dimension.name;
  int count = 0;
  for (const DimSpec& dim : spec.dims) {
    if (signature.is_named(dim, name)) {
      ++count;
    } else if (mentions(signature, dim.expr, name)) {
      reject(signature, name, "'{}' cannot shard, since the size '{}' is computed from it", name, dim.text);
    }
  }
  const char* why = nullptr;
  if (count > 1) why = "has it twice";
  if (count == 0 && spec.has(DLOP_PARAM_MUT)) why = "is written and lacks it";
  if (count == 0 && spec.has(DLOP_PARAM_VIEWS) && std::ranges::count(shard.once, spec.name) == 0)
    why = "is a view that lacks it";
  if (spec.format != DLOP_FORMAT_DENSE && (count > 0 || is_output)) why = "is sparse";
  if (spec.shape_by_callback || spec.has(DLOP_PARAM_DATA_DEPENDENT))
    why = "has a size that only the op knows";
  if (why != nullptr) reject(signature, name, "'{}' cannot shard, since '{}' {}", name, spec.name, why);
  const auto once = std::ranges::find(shard.once, spec.name);
  if (count > 0 && once != shard.once.end())
    reject(signature, *once, "'{}' has '{}', so it is sliced and cannot count once", spec.name, name);
}

void resolve_shard(const Signature& signature, Shard& shard) {
  const std::string_view name = shard.dimension.name;
  shard.dimension.index = index_of(signature.variables, name);
  if (shard.dimension.index < 0 || signature.variables[shard.dimension.index].kind != Variable::Kind::Size)
    reject(signature, name, "'shard' takes the name of one dimension of an input; got '{}'", name);
  if (&*std::ranges::find(signature.shards, name, [](auto& each) { return each.dimension.name; }) != &shard)
    reject(signature, name, "'shard {}' is given twice", name);
  for (const std::string_view tensor : shard.once) {
    if (index_of(signature.inputs, tensor) < 0 && index_of(signature.outputs, tensor) < 0)
      reject(signature, tensor, "there is no input or output '{}'", tensor);
  }
  for (const TensorSpec& input : signature.inputs) check_tensor(signature, shard, input, false);
  for (const TensorSpec& output : signature.outputs) check_tensor(signature, shard, output, true);
}

int input_named(const Signature& signature, std::string_view name) {
  const int index = index_of(signature.inputs, name);
  if (index < 0) reject(signature, name, "there is no input '{}'", name);
  return index;
}

void check_order(const Signature& signature, const TensorSpec& spec, bool is_viewed) {
  const std::string_view text = spec.order_text.empty() ? spec.like_name : spec.order_text;
  if (text.empty()) return;
  if (spec.format != DLOP_FORMAT_DENSE || is_viewed || spec.has(DLOP_PARAM_VIEWS | DLOP_PARAM_DATA_DEPENDENT))
    reject(signature, text, "a view, its input, and a sparse or data-dependent tensor cannot have an order");
  if (spec.order_text.empty()) return;
  if (!spec.like_name.empty())
    reject(signature, text, "an output has its own order or is like an input, not both");
  if (spec.shape_by_callback || std::ranges::any_of(spec.dims, &DimSpec::is_group))
    reject(signature, text, "a tensor with an order must have a fixed number of dimensions, besides '...'");
  const int rank = static_cast<int>(spec.dims.size()) - spec.has(DLOP_PARAM_BATCHED);
  if (!std::ranges::is_permutation(spec.order, std::views::iota(0, rank)))
    reject(signature, text, "'order' must list each of the dimensions 0 to {} once, outermost first",
           rank - 1);
}

void resolve_output(const Signature& signature, TensorSpec& output) {
  check_order(signature, output, false);
  if (!output.like_name.empty()) output.like = input_named(signature, output.like_name);
  for (const std::string_view name : output.for_names) {
    if (!output.has(DLOP_PARAM_SAVED) || !output.has(DLOP_PARAM_OPTIONAL))
      reject(signature, name, "only an output that is saved and optional can be for a gradient");
    output.wanted_for |= uint64_t{1} << input_named(signature, name);
  }
}

}  // namespace

void resolve_claims(Signature& signature) {
  for (TensorSpec& output : signature.outputs) resolve_output(signature, output);
  for (const TensorSpec& input : signature.inputs) {
    check_order(signature, input, std::ranges::any_of(signature.outputs, [&](const TensorSpec& output) {
                  return output.has(DLOP_PARAM_VIEWS) && output.alias_name == input.name;
                }));
  }
  for (const std::string_view name : signature.autocast) {
    const int index = index_of(signature.type_variables, name);
    if (index < 0 || signature.type_variables[index].attr >= 0)
      reject(signature, name, "'autocast' takes a type variable of the inputs; got '{}'", name);
    signature.type_variables[index].autocast = true;
  }
  for (Shard& shard : signature.shards) resolve_shard(signature, shard);
}

}  // namespace dlop::impl
