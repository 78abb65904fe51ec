#include "host/helpers/dispatcher.h"
#include "host/helpers/operands.h"

namespace dlop::impl {
namespace {

constexpr int64_t kMaxOption = INT32_MAX;

// A request whose tensors have been checked one by one.
struct Convolution {
  Convolution(const HelperSite& site, const DlopConv& request)
      : options(request),
        x(operand(site, request.x, "x", DLOP_CONV_GRAD_INPUT)),
        w(operand(site, request.w, "w", DLOP_CONV_GRAD_WEIGHT)),
        y(operand(site, request.y, "y", DLOP_CONV_FORWARD)),
        bias(request.bias != nullptr ? operand(site, request.bias, "bias", DLOP_CONV_GRAD_WEIGHT) : View()) {}

  View operand(const HelperSite& site, const DLTensor* tensor, const char* name, DlopConvPass writer) const {
    return options.pass == writer ? checked_output(site, tensor, name) : checked_input(site, tensor, name);
  }
  bool has_bias() const { return options.bias != nullptr; }

  DlopConv options;
  View x;
  View w;
  View y;
  View bias;
};

void check_option(const char* name, int dimension, int64_t value, int64_t least) {
  if (value < least || value > kMaxOption) {
    refuse("'{}[{}]' must be from {} to {}; got {}", name, dimension, least, kMaxOption, value);
  }
}

int64_t output_size(const Convolution& conv, int dimension) {
  const DlopConv& options = conv.options;
  check_option("stride", dimension, options.stride[dimension], 1);
  check_option("padding", dimension, options.padding[dimension], 0);
  check_option("dilation", dimension, options.dilation[dimension], 1);
  const int64_t kernel = conv.w.shape[2 + dimension];
  if (kernel < 1 || kernel > kMaxOption) {
    refuse("'w' must have kernel sizes from 1 to {}; got {}", kMaxOption, describe(conv.w));
  }
  const int64_t reach = reach_of(options, dimension);
  const int64_t padded = conv.x.shape[2 + dimension] + 2 * options.padding[dimension];
  if (padded < reach) {
    refuse(
        "'x' with its padding must be at least {} in dimension {}, since 'w' is {} with dilation {}; got {}",
        reach, 2 + dimension, describe(conv.w), options.dilation[dimension], describe(conv.x));
  }
  return (padded - reach) / options.stride[dimension] + 1;
}

void check_shapes(const Convolution& conv) {
  const auto& [options, x, w, y, bias] = conv;
  if (x.ndim < 3 || x.ndim > 5) refuse("'x' must be [N, C] and 1 to 3 more dimensions; got {}", describe(x));
  check_float(x, "x");
  check_same_dtype(w, "w", x, "x");
  if (w.ndim != x.ndim) {
    refuse("'w' must have {} dimensions, since 'x' is {}; got {}", x.ndim, describe(x), describe(w));
  }
  if (options.groups < 1 || x.shape[1] % options.groups != 0 || w.shape[0] % options.groups != 0) {
    refuse("'groups' must be positive, and divide the {} input and {} output channels; got {}", x.shape[1],
           w.shape[0], options.groups);
  }
  if (w.shape[1] != x.shape[1] / options.groups) {
    refuse("'w' must have {} input channels, since 'x' is {} and 'groups' is {}; got {}",
           x.shape[1] / options.groups, describe(x), options.groups, describe(w));
  }
  View expected = x;
  expected.shape[1] = w.shape[0];
  for (int i = 0; i < x.ndim - 2; ++i) expected.shape[2 + i] = output_size(conv, i);
  if (y.dtype != x.dtype || !std::ranges::equal(shape_of(y), shape_of(expected))) {
    refuse("'y' must be {}, since 'x' is {} and 'w' is {}; got {}", describe(expected), describe(x),
           describe(w), describe(y));
  }
  if (conv.has_bias() && (bias.dtype != x.dtype || bias.ndim != 1 || bias.shape[0] != w.shape[0])) {
    refuse("'bias' must be {}[{}], since 'w' is {}; got {}", describe(x.dtype), w.shape[0], describe(w),
           describe(bias));
  }
}

void check_pass(const Convolution& conv) {
  const DlopConv& options = conv.options;
  if (options.pass < DLOP_CONV_FORWARD || options.pass > DLOP_CONV_GRAD_WEIGHT) {
    refuse("'pass' must be one of DLOP_CONV_*; got {}", options.pass);
  }
  check_activation(options.activation);
  if (options.pass != DLOP_CONV_FORWARD && options.activation != DLOP_ACTIVATION_NONE) {
    refuse("'activation' must be none in a gradient's pass; got {}", options.activation);
  }
  if (options.pass == DLOP_CONV_GRAD_WEIGHT && conv.has_bias() && may_overlap(conv.w, conv.bias)) {
    refuse("'w' and 'bias' are both written, so they must not share memory");
  }
}

// With an empty operand there are no products, and only the bias is left.
void run_without_products(const HelperSite& site, Dispatchers& dispatchers, Convolution& conv) {
  View& bias = conv.bias;
  for (; conv.has_bias() && bias.ndim < conv.y.ndim - 1; ++bias.ndim) {
    bias.shape[bias.ndim] = bias.strides[bias.ndim] = 1;
  }
  if (conv.options.pass == DLOP_CONV_GRAD_INPUT) {
    fill_with_zeros(site, conv.x);
  } else if (conv.options.pass == DLOP_CONV_GRAD_WEIGHT) {
    if (conv.has_bias()) sum_helper(site, &conv.y, &bias);
    fill_with_zeros(site, conv.w);
  } else {
    conv.has_bias() ? copy_helper(site, &bias, &conv.y) : fill_with_zeros(site, conv.y);
    run_activate(site, dispatchers,
                 {sizeof(DlopActivate), &conv.y, nullptr, &conv.y, conv.options.activation});
  }
}

// Gives a tensor the plain strides of one whose channels are last, if it lies so and is not dense too.
bool tidy_channels_last(View& tensor) {
  View moved = tensor;
  const auto rotate = [&](int first) {
    std::rotate(moved.shape + 1, moved.shape + first, moved.shape + moved.ndim);
    std::rotate(moved.strides + 1, moved.strides + first, moved.strides + moved.ndim);
  };
  rotate(2);
  if (is_dense(tensor) || !is_dense_and_aligned(moved)) return false;
  moved.set_dense_strides();
  rotate(moved.ndim - 1);
  tensor = moved;
  return true;
}

void dispatch(const HelperSite& site, Dispatchers& dispatchers, DlopConv request, const View& x,
              const View& w, const View& y, const View* bias) {
  for (int i = x.ndim - 2; i < 3; ++i) {
    request.stride[i] = request.dilation[i] = 1;
    request.padding[i] = 0;
  }
  request.x = &x;
  request.w = &w;
  request.y = &y;
  request.bias = bias;
  PlanKey key(site.launch);
  key.add(x.dtype);
  key.add({{request.pass, request.activation, request.groups, bias != nullptr ? 1 : 0}});
  key.add(request.stride);
  key.add(request.padding);
  key.add(request.dilation);
  key.add((is_dense(x) ? 1 : 0) + (is_dense(w) ? 2 : 0) + (is_dense(y) ? 4 : 0));
  key.add(shape_of(x));
  key.add(shape_of(w));
  dispatchers.conv.run(site, key, request);
}

}  // namespace

void run_conv(const HelperSite& site, Dispatchers& dispatchers, const DlopConv& request) {
  Convolution conv(site, request);
  check_pass(conv);
  check_shapes(conv);
  if (is_empty(conv.x) || is_empty(conv.w)) return run_without_products(site, dispatchers, conv);

  View* bias = conv.has_bias() ? &conv.bias : nullptr;
  const bool channels_last =
      site.backend.takes_channels_last(conv.x.dtype) && site.replacement(&DlopServices::conv) == nullptr;
  const auto is_usable = [&](View& tensor) { return channels_last && tidy_channels_last(tensor); };
  const auto destination = [&](View& tensor, std::initializer_list<const DLTensor*> inputs) {
    return is_usable(tensor) ? Destination(site, tensor, overlaps_any(tensor, inputs))
                             : dense_destination(site, tensor, inputs);
  };
  if (request.pass != DLOP_CONV_GRAD_INPUT && !is_usable(conv.x)) make_dense(site, conv.x);
  if (request.pass != DLOP_CONV_GRAD_WEIGHT && !is_usable(conv.w)) make_dense(site, conv.w);
  if (request.pass != DLOP_CONV_FORWARD && !is_usable(conv.y)) make_dense(site, conv.y);
  if (request.pass == DLOP_CONV_FORWARD) {
    if (bias != nullptr) make_dense(site, *bias);
    Destination y = destination(conv.y, {&conv.x, &conv.w, bias});
    dispatch(site, dispatchers, request, conv.x, conv.w, y.view(), bias);
    y.finish();
  } else if (request.pass == DLOP_CONV_GRAD_INPUT) {
    Destination x = destination(conv.x, {&conv.w, &conv.y});
    dispatch(site, dispatchers, request, x.view(), conv.w, conv.y, nullptr);
    x.finish();
  } else {
    Destination w = destination(conv.w, {&conv.x, &conv.y});
    std::optional<Destination> grad_bias;
    if (bias != nullptr) bias = &grad_bias.emplace(dense_destination(site, *bias, {&conv.x, &conv.y})).view();
    dispatch(site, dispatchers, request, conv.x, w.view(), conv.y, bias);
    w.finish();
    if (grad_bias) grad_bias->finish();
  }
}

}  // namespace dlop::impl
