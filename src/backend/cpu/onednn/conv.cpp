#include "backend/cpu/onednn/elements.h"
#include "backend/cpu/onednn/plans.h"
#include "backend/cpu/onednn/primitive.h"

namespace dlop::impl::cpu {
namespace {

using Dims = dnnl::memory::dims;

Layout dense_layout(const Dims& dims, DLDataType dtype) {
  const View view(nullptr, {}, dtype, dims);
  return {dims, onednn_type(dtype), Dims(view.strides, view.strides + view.ndim)};
}

// Takes a dense tensor to the dtype and the layout that the primitive chose, or back.
class Operand {
 public:
  Operand(const Layout& chosen, DLDataType dtype, bool written)
      : chosen_(chosen), dtype_(dtype), bytes_(chosen.get_size()), written_(written) {
    if (chosen.is_zero()) return;
    const Layout dense = dense_layout(chosen.get_dims(), dtype);
    if (dense == chosen) return;
    const Layout& from = written ? chosen : dense;
    const Layout& to = written ? dense : chosen;
    reorder_ = Primitive(dnnl::reorder::primitive_desc(engine(), from, engine(), to, attributes()),
                         {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
  }

  const Layout& layout() const { return chosen_; }

  // Gives the memory for the primitive. `tensor` may be null.
  void* open(Launch& launch, const DLTensor* tensor) {
    if (tensor == nullptr) return nullptr;
    given_ = Rows::flat(tensor->data, tensor->dtype, element_count(*tensor));
    dense_ = tensor->dtype == dtype_ ? given_ : given_.scratch(launch, dtype_);
    arranged_ = reorder_ ? launch.workspace(bytes_) : dense_.data;
    if (!written_) {
      transform(launch, given_, dense_);
      if (reorder_) reorder_->run(reorder_->take_scratchpad(launch), {dense_.data, arranged_});
    }
    return arranged_;
  }

  // Brings what the primitive wrote to the tensor that was opened.
  void close(Launch& launch, DlopActivation activation) {
    if (!written_ || bytes_ == 0) return;
    if (reorder_) reorder_->run(reorder_->take_scratchpad(launch), {arranged_, dense_.data});
    transform(launch, dense_, given_, {.activation = activation});
  }

 private:
  Layout chosen_;
  DLDataType dtype_;
  size_t bytes_;
  bool written_;
  std::optional<Primitive> reorder_;
  Rows given_{};
  Rows dense_{};
  void* arranged_ = nullptr;
};

// f32 with channels in blocks of 8, or dense if there are fewer, as in a network's first layer.
Layout blocked_layout(const DLTensor& tensor) {
  using Tag = dnnl::memory::format_tag;
  const Dims dims(tensor.shape, tensor.shape + tensor.ndim);
  if (dims[1] < 8) return dense_layout(dims, kF32);
  return {dims, onednn_type(kF32), std::array{Tag::nCw8c, Tag::nChw8c, Tag::nCdhw8c}[tensor.ndim - 3]};
}

// The primitive for a pass in `dtype`, with layouts of its own choice unless `in_blocks`. Empty if there is
// none.
dnnl::primitive_desc describe_pass(const DlopConv& conv, DLDataType dtype, DlopActivation activation,
                                   bool in_blocks = false) {
  const auto any_layout = [&](const DLTensor& tensor, int64_t groups = 1) {
    Dims dims(tensor.ndim + (groups > 1 ? 1 : 0), groups);
    *std::copy_backward(tensor.shape, tensor.shape + tensor.ndim, dims.end()) /= groups;
    return Layout(dims, onednn_type(dtype), dnnl::memory::format_tag::any);
  };
  const Layout x = in_blocks ? blocked_layout(*conv.x) : any_layout(*conv.x);
  const Layout w = any_layout(*conv.w, conv.groups);
  const Layout y = in_blocks ? blocked_layout(*conv.y) : any_layout(*conv.y);
  const Layout bias = conv.bias != nullptr ? any_layout(*conv.bias) : Layout();
  const int rank = conv.x->ndim - 2;
  const Dims stride(conv.stride, conv.stride + rank);
  const Dims padding(conv.padding, conv.padding + rank);
  Dims gaps(conv.dilation, conv.dilation + rank);
  for (int64_t& gap : gaps) --gap;

  constexpr auto kDirect = dnnl::algorithm::convolution_direct;
  const auto options = attributes(false, activation);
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

// With AVX2, oneDNN would choose channels last, which measures slower once the reorders are counted.
dnnl::primitive_desc describe_f32_pass(const DlopConv& conv, DlopActivation activation) {
  if (allowed_isa() == Isa::kAvx2 && conv.pass == DLOP_CONV_FORWARD && conv.groups == 1 &&
      conv.y->shape[1] >= 8) {
    if (auto description = describe_pass(conv, kF32, activation, true); is_fast(description))
      return description;
  }
  return describe_pass(conv, kF32, activation);
}

// The roles of x, w, y and the bias, by pass.
constexpr std::array<std::array<int, 4>, 3> kRoles{{
    {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST, DNNL_ARG_BIAS},
    {DNNL_ARG_DIFF_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST, DNNL_ARG_BIAS},
    {DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_BIAS},
}};

class ConvPlan final : public Plan<DlopConv> {
 public:
  ConvPlan(int threads, const dnnl::primitive_desc& description, DlopConvPass pass, DLDataType dtype,
           DlopActivation left_over)
      : threads_(threads),
        left_over_(left_over),
        x_(chosen(description, pass, 0), dtype, pass == DLOP_CONV_GRAD_INPUT),
        w_(chosen(description, pass, 1), dtype, pass == DLOP_CONV_GRAD_WEIGHT),
        y_(chosen(description, pass, 2), dtype, pass == DLOP_CONV_FORWARD),
        bias_(chosen(description, pass, 3), dtype, pass == DLOP_CONV_GRAD_WEIGHT),
        convolution_(description, {{kRoles[pass][0], x_.layout()},
                                   {kRoles[pass][1], w_.layout()},
                                   {kRoles[pass][2], y_.layout()},
                                   {kRoles[pass][3], bias_.layout()}}) {}

  void run(Launch& launch, const DlopConv& conv) override {
    const ThreadScope scope(threads_);
    convolution_.run(convolution_.take_scratchpad(launch),
                     {x_.open(launch, conv.x), w_.open(launch, conv.w), y_.open(launch, conv.y),
                      bias_.open(launch, conv.bias)});
    for (Operand* operand : {&x_, &w_, &y_, &bias_}) operand->close(launch, left_over_);
  }

 private:
  static Layout chosen(const dnnl::primitive_desc& description, DlopConvPass pass, int operand) {
    return description.query_md(dnnl::query::exec_arg_md, kRoles[pass][operand]);
  }

  int threads_;
  DlopActivation left_over_;  // an activation that the primitive does not do
  Operand x_;
  Operand w_;
  Operand y_;
  Operand bias_;
  Primitive convolution_;
};

}  // namespace

std::unique_ptr<Plan<DlopConv>> plan_conv(int threads, const DlopConv& conv) {
  DLDataType dtype = conv.x->dtype;
  if (dtype == kF64) return plan_f64_conv(threads);
  const bool fuse = can_fuse(conv.activation);
  const DlopActivation fused = fuse ? conv.activation : DLOP_ACTIVATION_NONE;
  dnnl::primitive_desc description;
  if (dtype != kF32) description = describe_pass(conv, dtype, fused);
  if (!is_fast(description)) {
    dtype = kF32;
    description = describe_f32_pass(conv, fused);
  }
  if (!description) {
    fail(DLOP_UNSUPPORTED, "oneDNN cannot convolve {} with {}", describe(*conv.x), describe(*conv.w));
  }
  return std::make_unique<ConvPlan>(threads, description, conv.pass, dtype,
                                    fuse ? DLOP_ACTIVATION_NONE : conv.activation);
}

}  // namespace dlop::impl::cpu
