// The library does a convolution's products, and kernels do its bias and activation.
#include <utility>

#include "backend/cuda/libraries.h"
#include "backend/cuda/operations.h"

namespace dlop::impl::cuda {
namespace {

// A dense tensor as [N, C, all the rest].
View flattened(const DLTensor& tensor) {
  const int64_t rest = element_count(tensor) / tensor.shape[0] / tensor.shape[1];
  return {tensor.data, tensor.device, tensor.dtype, {{tensor.shape[0], tensor.shape[1], rest}}};
}

// A request as the library takes it, in `dtype`. One spatial dimension gains a second, of size 1.
struct Products {
  Products(const DlopConv& conv, DLDataType dtype)
      : tensors{View(*conv.x), View(*conv.w), View(*conv.y)}, request(conv) {
    for (View& tensor : tensors) {
      tensor.dtype = dtype;
      if (tensor.ndim > 3) continue;
      tensor.shape[3] = std::exchange(tensor.shape[2], 1);
      tensor.ndim = 4;
      tensor.set_dense_strides();
    }
    if (conv.x->ndim == 3) {
      for (int64_t* option : {request.stride, request.padding, request.dilation})
        std::swap(option[0], option[1]);
    }
    request.x = &tensors[0];
    request.w = &tensors[1];
    request.y = &tensors[2];
    request.bias = nullptr;
    request.activation = DLOP_ACTIVATION_NONE;
  }
  Products(const Products&) = delete;
  Products& operator=(const Products&) = delete;

  std::array<View, 3> tensors;
  DlopConv request;
};

class ConvPlan final : public Plan<DlopConv> {
 public:
  ConvPlan(DLDataType dtype, std::unique_ptr<Plan<DlopConv>> products)
      : dtype_(dtype), products_(std::move(products)) {}

  void run(Launch& launch, const DlopConv& conv) override {
    const std::array given{conv.x, conv.w, conv.y};
    const size_t written = conv.pass == DLOP_CONV_GRAD_INPUT ? 0 : conv.pass == DLOP_CONV_GRAD_WEIGHT ? 1 : 2;
    Products products(conv, dtype_);
    for (size_t i = 0; i < given.size(); ++i) {
      View& tensor = products.tensors[i];
      if (dtype_ == conv.x->dtype && reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0) continue;
      tensor.data = aligned_workspace(launch, byte_count(tensor));
      if (i != written) transform(launch, flattened(*given[i]), flattened(tensor));
    }
    products_->run(launch, products.request);

    const View& result = products.tensors[written];
    const Epilogue epilogue{.bias = conv.pass == DLOP_CONV_FORWARD ? conv.bias : nullptr,
                            .bias_dimension = 1,
                            .activation = conv.activation};
    if (result.data != given[written]->data || epilogue.bias != nullptr) {
      transform(launch, flattened(result), flattened(*given[written]), epilogue);
    } else if (conv.activation != DLOP_ACTIVATION_NONE) {
      activate(launch, {sizeof(DlopActivate), conv.y, nullptr, conv.y, conv.activation});
    }
    if (conv.pass == DLOP_CONV_GRAD_WEIGHT && conv.bias != nullptr) {
      const DLTensor& bias = *conv.bias;
      sum(launch, flattened(*conv.y), View(bias.data, bias.device, bias.dtype, {{1, bias.shape[0], 1}}));
    }
  }

 private:
  DLDataType dtype_;
  std::unique_ptr<Plan<DlopConv>> products_;
};

}  // namespace

std::unique_ptr<Plan<DlopConv>> plan_conv(Launch& launch, ConvPlanner planner, const DlopConv& conv) {
  for (const DLDataType dtype : {conv.x->dtype, conv.x->dtype.bits == 16 ? kF32 : kF64}) {
    if (auto products = planner(launch, Products(conv, dtype).request)) {
      return std::make_unique<ConvPlan>(dtype, std::move(products));
    }
  }
  fail(DLOP_UNSUPPORTED, "cuDNN cannot convolve {} with {}", describe(*conv.x), describe(*conv.w));
}

}  // namespace dlop::impl::cuda
