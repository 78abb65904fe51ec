#include <cudnn.h>

#include <algorithm>

#include "backend/cuda/imports.h"
#include "backend/cuda/libraries.h"
#include "backend/cuda/operations.h"
#include "backend/cuda/per_device.h"

namespace dlop::impl::cuda {
namespace {

DLOP_IMPORT(cudnnConvolutionBackwardData);
DLOP_IMPORT(cudnnConvolutionBackwardFilter);
DLOP_IMPORT(cudnnConvolutionForward);
DLOP_IMPORT(cudnnCreate);
DLOP_IMPORT(cudnnCreateConvolutionDescriptor);
DLOP_IMPORT(cudnnCreateFilterDescriptor);
DLOP_IMPORT(cudnnCreateTensorDescriptor);
DLOP_IMPORT(cudnnDestroyConvolutionDescriptor);
DLOP_IMPORT(cudnnDestroyFilterDescriptor);
DLOP_IMPORT(cudnnDestroyTensorDescriptor);
DLOP_IMPORT(cudnnGetConvolutionBackwardDataAlgorithm_v7);
DLOP_IMPORT(cudnnGetConvolutionBackwardDataWorkspaceSize);
DLOP_IMPORT(cudnnGetConvolutionBackwardFilterAlgorithm_v7);
DLOP_IMPORT(cudnnGetConvolutionBackwardFilterWorkspaceSize);
DLOP_IMPORT(cudnnGetConvolutionForwardAlgorithm_v7);
DLOP_IMPORT(cudnnGetConvolutionForwardWorkspaceSize);
DLOP_IMPORT(cudnnGetErrorString);
DLOP_IMPORT(cudnnSetConvolutionGroupCount);
DLOP_IMPORT(cudnnSetConvolutionMathType);
DLOP_IMPORT(cudnnSetConvolutionNdDescriptor);
DLOP_IMPORT(cudnnSetFilterNdDescriptor);
DLOP_IMPORT(cudnnSetStream);
DLOP_IMPORT(cudnnSetTensorNdDescriptor);

// An algorithm that wants more is taken only if there is no other.
constexpr size_t kMostWorkspace = size_t{1} << 30;

void check_dnn(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS) fail(DLOP_FAILED, "cuDNN: {}", cudnnGetErrorString(status));
}

// A handle serves one thread at a time, and keeps the stream of its last user, which may be gone by now.
struct Handle {
  // Any use of `raw` must hold the lock that this returns.
  [[nodiscard]] std::unique_lock<std::mutex> take(const Launch& launch) {
    std::unique_lock lock(mutex);
    check_dnn(cudnnSetStream(raw, static_cast<cudaStream_t>(launch.stream())));
    return lock;
  }

  cudnnHandle_t raw = nullptr;
  std::mutex mutex;
};

Handle& handle_of(DLDevice device) {
  static constinit PerDevice<Handle> handles;
  return handles.get(device.device_id, [] {
    cudnnHandle_t raw = nullptr;
    check_dnn(cudnnCreate(&raw));
    return Handle{raw};
  });
}

template <typename Struct, auto kCreate, auto kDestroy>
class Descriptor {
 public:
  Descriptor() { check_dnn(kCreate(&raw_)); }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { kDestroy(raw_); }
  operator Struct*() const { return raw_; }

 private:
  Struct* raw_ = nullptr;
};
using Tensor = Descriptor<cudnnTensorStruct, cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor>;
using Filter = Descriptor<cudnnFilterStruct, cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor>;
using Window =
    Descriptor<cudnnConvolutionStruct, cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor>;

std::array<int, 5> ints(const int64_t* values, int count) {
  std::array<int, 5> narrow{};
  std::copy_n(values, count, narrow.begin());
  return narrow;
}

cudnnDataType_t cudnn_type(DLDataType dtype) {
  if (dtype.bits == 16) return dtype == kF16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
  return dtype == kF32 ? CUDNN_DATA_FLOAT : CUDNN_DATA_DOUBLE;
}

void describe_tensor(const Tensor& descriptor, const DLTensor& tensor) {
  const View dense(nullptr, tensor.device, tensor.dtype, shape_of(tensor));
  check_dnn(cudnnSetTensorNdDescriptor(descriptor, cudnn_type(dense.dtype), dense.ndim,
                                       ints(dense.shape, dense.ndim).data(),
                                       ints(dense.strides, dense.ndim).data()));
}

class ConvPlan final : public Plan<DlopConv> {
 public:
  ConvPlan(Launch& launch, const DlopConv& conv) : handle_(handle_of(launch.device())) {
    const DLDataType dtype = conv.x->dtype;
    const int rank = conv.x->ndim;
    describe_tensor(x_, *conv.x);
    describe_tensor(y_, *conv.y);
    check_dnn(cudnnSetFilterNdDescriptor(w_, cudnn_type(dtype), CUDNN_TENSOR_NCHW, rank,
                                         ints(conv.w->shape, rank).data()));
    check_dnn(cudnnSetConvolutionNdDescriptor(window_, rank - 2, ints(conv.padding, 3).data(),
                                              ints(conv.stride, 3).data(), ints(conv.dilation, 3).data(),
                                              CUDNN_CROSS_CORRELATION,
                                              dtype == kF64 ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT));
    check_dnn(cudnnSetConvolutionGroupCount(window_, static_cast<int>(conv.groups)));
    // For f32, cuDNN's default is TF32.
    const bool strict = dtype == kF32 && !launch.settings().allow_tf32;
    math_ = dtype.bits == 16 ? CUDNN_TENSOR_OP_MATH : strict ? CUDNN_FMA_MATH : CUDNN_DEFAULT_MATH;
  }

  bool find_algorithm(const Launch& launch, DlopConvPass pass) {
    const bool deterministic = launch.settings().deterministic;
    const auto lock = handle_.take(launch);
    if (pass == DLOP_CONV_FORWARD) {
      return choose<cudnnConvolutionFwdAlgoPerf_t>(deterministic, cudnnGetConvolutionForwardAlgorithm_v7,
                                                   cudnnGetConvolutionForwardWorkspaceSize, x_, w_, y_);
    }
    if (pass == DLOP_CONV_GRAD_INPUT) {
      return choose<cudnnConvolutionBwdDataAlgoPerf_t>(
          deterministic, cudnnGetConvolutionBackwardDataAlgorithm_v7,
          cudnnGetConvolutionBackwardDataWorkspaceSize, w_, y_, x_);
    }
    return choose<cudnnConvolutionBwdFilterAlgoPerf_t>(
        deterministic, cudnnGetConvolutionBackwardFilterAlgorithm_v7,
        cudnnGetConvolutionBackwardFilterWorkspaceSize, x_, y_, w_);
  }

  void run(Launch& launch, const DlopConv& conv) override {
    conv.x->dtype == kF64 ? run_as<double>(launch, conv) : run_as<float>(launch, conv);
  }

 private:
  // Takes the best in cuDNN's ranking that keeps to the settings.
  template <typename Ranked>
  bool choose(bool deterministic, auto rank, auto measure, const auto& first, const auto& second,
              const auto& result) {
    std::array<Ranked, 32> ranking{};
    int count = 0;
    check_dnn(cudnnSetConvolutionMathType(window_, math_));
    if (rank(handle_.raw, first, second, window_, result, ranking.size(), &count, ranking.data()) !=
        CUDNN_STATUS_SUCCESS) {
      return false;
    }
    for (const size_t most : {kMostWorkspace, SIZE_MAX}) {
      for (const Ranked& entry : std::span(ranking).first(count)) {
        if (entry.status != CUDNN_STATUS_SUCCESS) continue;
        if (deterministic && entry.determinism != CUDNN_DETERMINISTIC) continue;
        // An entry holds for its own kind of arithmetic, which for f32 is not its to choose.
        check_dnn(
            cudnnSetConvolutionMathType(window_, math_ == CUDNN_TENSOR_OP_MATH ? entry.mathType : math_));
        algorithm_ = entry.algo;
        const cudnnStatus_t status =
            measure(handle_.raw, first, second, window_, result, entry.algo, &bytes_);
        if (status == CUDNN_STATUS_SUCCESS && bytes_ <= most) return true;
      }
    }
    return false;
  }

  template <typename Scale>
  void run_as(Launch& launch, const DlopConv& conv) {
    const Scale one = 1;
    const Scale zero = 0;
    void* x = conv.x->data;
    void* w = conv.w->data;
    void* y = conv.y->data;
    void* workspace = bytes_ > 0 ? aligned_workspace(launch, bytes_) : nullptr;
    const RelaxedCapture relaxed;  // cuDNN sets up a stream and an algorithm at their first use
    const auto lock = handle_.take(launch);
    if (conv.pass == DLOP_CONV_FORWARD) {
      check_dnn(cudnnConvolutionForward(handle_.raw, &one, x_, x, w_, w, window_,
                                        static_cast<cudnnConvolutionFwdAlgo_t>(algorithm_), workspace, bytes_,
                                        &zero, y_, y));
    } else if (conv.pass == DLOP_CONV_GRAD_INPUT) {
      check_dnn(cudnnConvolutionBackwardData(handle_.raw, &one, w_, w, y_, y, window_,
                                             static_cast<cudnnConvolutionBwdDataAlgo_t>(algorithm_),
                                             workspace, bytes_, &zero, x_, x));
    } else {
      check_dnn(cudnnConvolutionBackwardFilter(handle_.raw, &one, x_, x, y_, y, window_,
                                               static_cast<cudnnConvolutionBwdFilterAlgo_t>(algorithm_),
                                               workspace, bytes_, &zero, w_, w));
    }
  }

  Handle& handle_;
  Tensor x_;
  Filter w_;
  Tensor y_;
  Window window_;
  cudnnMathType_t math_;
  int algorithm_ = 0;
  size_t bytes_ = 0;
};

std::unique_ptr<Plan<DlopConv>> plan_products(Launch& launch, const DlopConv& conv) {
  for (const DLTensor* tensor : {conv.x, conv.w, conv.y}) {
    if (element_count(*tensor) > INT32_MAX) {
      fail(DLOP_UNSUPPORTED, "cuDNN takes tensors of under 2^31 elements; got {}", describe(*tensor));
    }
  }
  const RelaxedCapture relaxed;
  auto plan = std::make_unique<ConvPlan>(launch, conv);
  return plan->find_algorithm(launch, conv.pass) ? std::move(plan) : nullptr;
}

}  // namespace
}  // namespace dlop::impl::cuda

dlop::impl::cuda::ConvPlanner dlop_conv_planner() {
  dlop::impl::cuda::open_imports();
  return dlop::impl::cuda::plan_products;
}
