#include "rules/layout.h"

#include <numeric>
#include <tuple>
#include <utility>

namespace dlop::rules {

using impl::TensorSpec;

Order::Order(int rank) : rank_(rank) { std::iota(dims_.begin(), dims_.end(), 0); }

Order Order::of(const DLTensor& tensor) {
  Order order(tensor.ndim);
  // Unsigned, since a stride that reaches no element may be any number.
  const auto step = [&](int8_t dim) {
    const auto stride = static_cast<uint64_t>(tensor.strides[dim]);
    return std::min(stride, -stride);
  };
  uint64_t last = UINT64_MAX;
  bool descends = true;
  for (const int8_t dim : order.dims()) {
    if (tensor.shape[dim] == 0 || (tensor.shape[dim] > 1 && step(dim) == 0)) return order;
    if (tensor.shape[dim] > 1) descends &= step(dim) <= std::exchange(last, step(dim));
  }
  if (descends) return order;
  // A dimension of size 1 has the stride of its outer neighbour, and goes after it, unless it is the first.
  std::ranges::sort(std::span(order.dims_).first(tensor.ndim), {}, [&](int8_t dim) {
    return std::tuple(UINT64_MAX - step(dim), tensor.shape[dim] == 1 && dim > 0, dim);
  });
  return order;
}

Order Order::declared(const TensorSpec& spec, int rank) {
  Order order(rank);
  const auto own = std::span(order.dims_).first(rank).last(spec.order.size());
  const int leading = rank - static_cast<int>(own.size());
  std::ranges::transform(spec.order, own.begin(),
                         [&](int dim) { return static_cast<int8_t>(leading + dim); });
  return order;
}

void Order::lay_out(impl::View& tensor) const {
  uint64_t stride = 1;  // unsigned, since the sizes of an empty tensor may overflow
  for (const int8_t dim : std::views::reverse(dims())) {
    tensor.strides[dim] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(tensor.shape[dim], 1);
  }
}

void Order::permute(impl::View& tensor) const {
  const impl::View before = tensor;  // NOLINT(performance-unnecessary-copy-initialization): it changes below
  for (int at = 0; at < rank_; ++at) {
    tensor.shape[at] = before.shape[dims_[at]];
    tensor.strides[at] = before.strides[dims_[at]];
  }
}

static bool is_element(const TensorSpec& spec) {
  return spec.has(DLOP_PARAM_BATCHED) && spec.dims.size() == 1;
}

bool has_only_elements(const impl::Signature& signature) {
  return std::ranges::all_of(signature.inputs, is_element) &&
         std::ranges::all_of(signature.outputs, is_element);
}

bool keeps_order(const impl::Signature& signature) {
  return has_only_elements(signature) ||
         std::ranges::any_of(signature.outputs, [](const TensorSpec& output) { return output.like >= 0; });
}

bool is_elementwise(const impl::Signature& signature) {
  return std::ranges::any_of(signature.inputs, is_element) &&
         std::ranges::all_of(signature.inputs,
                             [&](const TensorSpec& input) {
                               return is_element(input) || !input.has(DLOP_PARAM_BATCHED | DLOP_PARAM_MUT);
                             }) &&
         std::ranges::all_of(signature.outputs, [&](const TensorSpec& output) {
           return (is_element(output) || output.has(DLOP_PARAM_SUMMED)) && !output.has(DLOP_PARAM_VIEWS) &&
                  output.like < 0;
         });
}

Order output_order(const impl::Signature& signature, const TensorSpec& output, int item,
                   std::span<const int64_t> shape, std::span<const DLTensor* const> inputs) {
  const int rank = static_cast<int>(shape.size());
  const Places places = places_of(signature.inputs, inputs.size());
  if (output.like >= 0) {
    const bool pairs = signature.inputs[output.like].has(DLOP_PARAM_VARIADIC);
    const Positions own = places.of(output.like);
    const DLTensor* model = own.empty() ? nullptr : inputs[own[pairs && item < std::ssize(own) ? item : 0]];
    if (model != nullptr && model->ndim == rank) return Order::of(*model);
  }
  for (size_t at = 0; at < inputs.size() && output.has(DLOP_PARAM_BATCHED) && is_elementwise(signature);
       ++at) {
    if (inputs[at] == nullptr || !signature.inputs[places.index(at)].has(DLOP_PARAM_BATCHED)) continue;
    const DLTensor& input = *inputs[at];
    const bool is_stretched = std::ranges::any_of(std::views::iota(0, input.ndim), [&](int dim) {
      return input.shape[dim] > 1 && input.strides[dim] == 0;
    });
    if (!is_stretched && std::ranges::equal(impl::shape_of(input), shape)) return Order::of(input);
  }
  return Order::declared(output, rank);
}

}  // namespace dlop::rules
