#include "rules/axes.h"

#include "registry/inference.h"

namespace dlop::rules {
namespace {

using impl::DimSpec;
using impl::Signature;
using impl::TensorSpec;

// Whether the results for the entries of `...` can be made apart, and then joined or summed.
bool is_separable(const Signature& signature) {
  return std::ranges::all_of(signature.outputs, [](const TensorSpec& output) {
    return output.has(DLOP_PARAM_BATCHED | DLOP_PARAM_SUMMED) && output.format == DLOP_FORMAT_DENSE &&
           !output.has(DLOP_PARAM_DATA_DEPENDENT);
  });
}

class Finder {
 public:
  Finder(const impl::Op& form, const DlopAttr* attrs, std::span<const DlopShape> inputs, int32_t num_symbols,
         uint64_t changing)
      : signature_(*form.parsed),
        inputs_(inputs),
        num_outputs_(impl::output_count(form, attrs, inputs.size())) {
    bindings_.reset(signature_, attrs, num_symbols, inputs.size(), changing);
    matcher_.match(bindings_, inputs);
  }

  Axes find() {
    Axes axes{.batch_rank = static_cast<int>(matcher_.batch().size())};
    for (int at = 0; at < std::ssize(inputs_); ++at) axes.depths.push_back(depth(at));
    for (int dim = 0; dim < axes.batch_rank && is_separable(signature_); ++dim) {
      if (std::optional<Axis> axis = batch_axis(dim)) axes.shards.push_back(std::move(*axis));
    }
    for (const impl::Shard& shard : signature_.shards) {
      if (bindings_.is_bound(shard.dimension)) axes.shards.push_back(declared_axis(shard));
    }
    return axes;
  }

 private:
  int depth(int input) const {
    const bool batched = spec_at(signature_.inputs, input, inputs_.size()).has(DLOP_PARAM_BATCHED);
    return batched && inputs_[input].ndim >= 0 ? matcher_.batch_rank(input) : -1;
  }

  std::optional<Axis> batch_axis(int dim) const {
    const std::span<const DlopDim> batch = matcher_.batch();
    if (batch[dim] == 1) return std::nullopt;
    Axis axis{"..."};
    for (int at = 0; at < std::ssize(inputs_); ++at) {
      const int own = dim - (static_cast<int>(batch.size()) - depth(at));
      const bool has_it = own >= 0 && inputs_[at].dims[own] != 1;
      // Every slice would write it.
      if (!has_it && inputs_[at].ndim >= 0 &&
          spec_at(signature_.inputs, at, inputs_.size()).has(DLOP_PARAM_MUT))
        return std::nullopt;
      axis.inputs.push_back(has_it ? own : kWhole);
    }
    for (int at = 0; at < num_outputs_; ++at)
      axis.outputs.push_back(spec_at(signature_.outputs, at, num_outputs_).has(DLOP_PARAM_BATCHED) ? dim
                                                                                                   : kSummed);
    return axis;
  }

  Axis declared_axis(const impl::Shard& shard) {
    Axis axis{std::string(shard.dimension.name)};
    const auto role = [&](const TensorSpec& spec, int item, int batch_rank, Role otherwise) -> int {
      if (std::ranges::count(shard.once, spec.name) > 0) return kOnce;
      int dim = 0;
      for (const DimSpec& each : spec.dims) {
        if (signature_.is_named(each, shard.dimension.name)) return dim;
        dim += each.kind == DimSpec::Kind::Batch ? batch_rank
               : !each.is_group()                ? 1
               : bindings_.is_bound(each.reference)
                   ? static_cast<int>(bindings_.list(each.reference, item).size())
                   : 0;
      }
      return otherwise;
    };
    for (int at = 0; at < std::ssize(inputs_); ++at)
      axis.inputs.push_back(inputs_[at].ndim < 0 ? kWhole
                                                 : role(spec_at(signature_.inputs, at, inputs_.size()),
                                                        places_of(signature_.inputs, inputs_.size()).item(at),
                                                        depth(at), kWhole));
    for (int at = 0; at < num_outputs_; ++at) {
      axis.outputs.push_back(role(spec_at(signature_.outputs, at, num_outputs_),
                                  places_of(signature_.outputs, num_outputs_).item(at),
                                  static_cast<int>(matcher_.batch().size()), kSummed));
    }
    return axis;
  }

  const Signature& signature_;
  const std::span<const DlopShape> inputs_;
  const int num_outputs_;
  impl::Bindings bindings_;
  impl::InputMatcher matcher_;
};

}  // namespace

Axes axes_of(const impl::Op& form, const DlopAttr* attrs, std::span<const DlopShape> inputs,
             int32_t num_symbols, uint64_t changing) {
  return Finder(form, attrs, inputs, num_symbols, changing).find();
}

bool folds(const DlopOp& form, const Axes& axes, std::span<const DlopShape> inputs,
           const std::vector<bool>& mapped) {
  // Folding would give each entry of a random op other numbers than it gets in a call of its own.
  if (form.draws > 0) return false;
  for (size_t at = 0; at < inputs.size(); ++at) {
    if (inputs[at].ndim < 0) continue;
    const bool has_room =
        axes.depths[at] >= 0 && inputs[at].ndim - axes.depths[at] + axes.batch_rank < DLOP_MAX_RANK;
    if (mapped[at] ? !has_room : has(param_at(inputs_of(form), at, inputs.size()), DLOP_PARAM_MUT))
      return false;
  }
  return std::ranges::all_of(outputs_of(form),
                             [](const DlopParam* output) { return has(*output, DLOP_PARAM_BATCHED); });
}

}  // namespace dlop::rules
