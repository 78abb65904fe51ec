#include "backend/cpu/onednn/conv/describe.h"

namespace dlop::impl::cpu {
namespace {

using Dims = dnnl::memory::dims;
using Tag = dnnl::memory::format_tag;

// The roles of x, w, y and the bias, by pass.
constexpr std::array<std::array<int, 4>, 3> kRoles{{
    {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST, DNNL_ARG_BIAS},
    {DNNL_ARG_DIFF_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST, DNNL_ARG_BIAS},
    {DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_BIAS},
}};

// oneDNN has no tuned depthwise kernels for one dimension, so it gets two, of which the first has size 1.
Dims per_axis(const int64_t* values, int rank, int64_t added) {
  return rank == 1 ? Dims{added, values[0]} : Dims(values, values + rank);
}

Dims per_dimension(const int64_t* values, int ndim, int64_t added) {
  return ndim == 3 ? Dims{values[0], values[1], added, values[2]} : Dims(values, values + ndim);
}

Dims dims_of(const DLTensor& tensor, int64_t groups = 1) {
  Dims dims = per_dimension(tensor.shape, tensor.ndim, 1);
  dims[0] /= groups;
  if (groups > 1) dims.insert(dims.begin(), groups);
  return dims;
}

// Empty if oneDNN has none.
dnnl::primitive_desc describe_pass(const DlopConv& conv, DLDataType dtype, bool channels_last, bool wide_y) {
  const int rank = conv.x->ndim - 2;
  const auto type = onednn_type(dtype);
  const Tag tag = !channels_last ? Tag::any : rank < 3 ? Tag::nhwc : Tag::ndhwc;
  const Layout x(dims_of(*conv.x), type, tag);
  const Layout w(dims_of(*conv.w, conv.groups), type, Tag::any);
  const Layout y(dims_of(*conv.y), wide_y ? onednn_type(kF32) : type, tag);
  const Layout bias = conv.bias != nullptr ? Layout({conv.w->shape[0]}, type, Tag::a) : Layout();
  const Dims stride = per_axis(conv.stride, rank, 1);
  const Dims padding = per_axis(conv.padding, rank, 0);
  Dims gaps = per_axis(conv.dilation, rank, 1);
  for (int64_t& gap : gaps) --gap;

  constexpr auto kDirect = dnnl::algorithm::convolution_direct;
  const auto options = attributes();
  const auto kind =
      conv.pass == DLOP_CONV_FORWARD ? dnnl::prop_kind::forward_inference : dnnl::prop_kind::forward_training;
  dnnl::convolution_forward::primitive_desc forward(engine(), kind, kDirect, x, w, bias, y, stride, gaps,
                                                    padding, padding, options, true);
  if (conv.pass == DLOP_CONV_FORWARD || !forward) return forward;
  if (conv.pass == DLOP_CONV_GRAD_INPUT) {
    return dnnl::convolution_backward_data::primitive_desc(engine(), kDirect, x, w, y, stride, gaps, padding,
                                                           padding, forward, options, true);
  }
  return dnnl::convolution_backward_weights::primitive_desc(engine(), kDirect, x, w, bias, y, stride, gaps,
                                                            padding, padding, forward, options, true);
}

}  // namespace

Layout given_layout(const DLTensor& tensor, DLDataType dtype, int64_t groups) {
  const Dims dims = dims_of(tensor, groups);
  Dims strides =
      per_dimension(tensor.strides, tensor.ndim, tensor.ndim == 3 ? tensor.shape[2] * tensor.strides[2] : 0);
  if (groups > 1) strides.insert(strides.begin(), dims[1] * strides[0]);
  return {dims, onednn_type(dtype), strides};
}

ConvPrimitive ConvPrimitive::make(const DlopConv& conv, Instructions has, bool channels_last, bool wide_y) {
  DLDataType dtype = choose_conv_dtype(conv, has);
  dnnl::primitive_desc description = describe_pass(conv, dtype, channels_last, wide_y);
  if (dtype != kF32 && !is_fast(description)) {
    dtype = kF32;
    description = describe_pass(conv, dtype, channels_last, wide_y);
  }
  if (!description) {
    fail(DLOP_UNSUPPORTED, "oneDNN cannot convolve {} with {}", describe(*conv.x), describe(*conv.w));
  }
  const auto argument = [&](int operand) {
    const int role = kRoles[conv.pass][operand];
    return Primitive::Argument{role, description.query_md(dnnl::query::exec_arg_md, role)};
  };
  return {dtype, Primitive(description, {argument(0), argument(1), argument(2), argument(3)})};
}

}  // namespace dlop::impl::cpu
