// A convolution in oneDNN's terms.
#pragma once

#include "backend/cpu/onednn/paths.h"
#include "backend/cpu/onednn/primitive.h"

namespace dlop::impl::cpu {

// A tensor as it lies, but of this dtype. A weight's first dimension is cut into `groups`.
Layout given_layout(const DLTensor& tensor, DLDataType dtype, int64_t groups = 1);

// The primitive for a pass, in the dtype that `choose_conv_dtype` gives, or in f32 if it has no tuned code
// for that. Its data is x, w, y and the bias. It chooses the layout of w, and of x and y unless
// `channels_last`. With `wide_y`, y is f32 in either case.
struct ConvPrimitive {
  static ConvPrimitive make(const DlopConv& conv, Instructions has, bool channels_last, bool wide_y);

  DLDataType dtype;
  Primitive primitive;
};

// A pass, made ready as a Plan is.
class ConvPass {
 public:
  virtual ~ConvPass() = default;
  // False if a 16-bit kernel has given a NaN.
  virtual bool run(Launch& launch, const DlopConv& conv) = 0;
};

std::unique_ptr<ConvPass> make_forward_pass(int threads, const DlopConv& conv, Instructions has);
std::unique_ptr<ConvPass> make_gradient_pass(int threads, const DlopConv& conv, Instructions has);

}  // namespace dlop::impl::cpu
