// Stands in for cuDNN: plain loops, with the limits that NVIDIA documents.
#include <cudnn.h>

#include "backend/cuda/scalars.h"
#include "libraries.h"

using namespace dlop::impl;
using simulated::machine;

namespace {

constexpr size_t kWorkspace = 512;

struct Operand : cudnnTensorStruct {
  DLDataType dtype() const { return std::array{kF32, kF64, kF16, kBf16}.at(type); }
  int64_t count() const { return int64_t{shape[0]} * strides[0]; }

  const void* data;
};

// Calls `visit` with the offsets in x, w and y of each product.
template <typename Visit>
void for_each_product(const cudnnConvolutionStruct& window, const Operand& x, const Operand& w,
                      const Operand& y, Visit visit) {
  for (int64_t at_y = 0; at_y < y.count(); ++at_y) {
    const int64_t output = at_y / y.strides[1] % y.shape[1];
    const int64_t first_channel = output / (w.shape[0] / window.groups) * w.shape[1];
    for (int64_t tap = 0; tap < w.strides[0]; ++tap) {
      int64_t at_x = at_y / y.strides[0] * x.strides[0] + (first_channel + tap / w.strides[1]) * x.strides[1];
      for (int i = 2; i < x.rank && at_x >= 0; ++i) {
        const int64_t place = at_y / y.strides[i] % y.shape[i] * window.stride[i - 2] -
                              window.padding[i - 2] +
                              tap / w.strides[i] % w.shape[i] * window.dilation[i - 2];
        at_x = place >= 0 && place < x.shape[i] ? at_x + place * x.strides[i] : -1;
      }
      if (at_x >= 0) visit(std::array{at_x, output * w.strides[0] + tap, at_y});
    }
  }
}

// Any call that takes a handle may use its stream.
bool is_usable(cudnnHandle_t handle) {
  if (machine().context() != handle->device) return false;
  machine().require(machine().is_expected(handle->stream), "cuDNN's handle has another caller's stream");
  return true;
}

// The template's arguments are the places of the three tensors among x, w and y.
template <int kFirst, int kSecond, int kResult>
cudnnStatus_t run_pass(cudnnHandle_t handle, const void* alpha, const cudnnTensorStruct* first,
                       const void* first_data, const cudnnTensorStruct* second, const void* second_data,
                       const cudnnConvolutionStruct* window, int /*algorithm*/, void* workspace, size_t bytes,
                       const void* beta, const cudnnTensorStruct* result, void* result_data) {
  if (!is_usable(handle)) return CUDNN_STATUS_NOT_INITIALIZED;
  std::array<Operand, 3> all{};
  all[kFirst] = {*first, first_data};
  all[kSecond] = {*second, second_data};
  all[kResult] = {*result, result_data};
  for (const Operand& tensor : all) {
    machine().require(reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0,
                      "a convolution's operand is not aligned");
  }
  const DLDataType dtype = all[0].dtype();
  const DLDataType scale = dtype == kF64 ? kF64 : kF32;
  machine().require(cuda::load<double>(scale, alpha, 0) == 1 && cuda::load<double>(scale, beta, 0) == 0,
                    "a convolution's scales are not 1 and 0, in the type that its dtype asks for");
  machine().require(bytes >= kWorkspace, "a convolution has too little workspace");
  cudaMemsetAsync(workspace, 0, bytes, handle->stream);
  machine().queue(handle->stream, [=, sizes = *window] {
    std::vector<double> totals(all[kResult].count());
    for_each_product(sizes, all[0], all[1], all[2], [&](const std::array<int64_t, 3>& at) {
      const auto factor = [&](int i) { return cuda::load<double>(dtype, all[i].data, at[i]); };
      totals[at[kResult]] += factor(kFirst) * factor(kSecond);
    });
    for (int64_t i = 0; i < std::ssize(totals); ++i) cuda::store(dtype, result_data, i, totals[i]);
  });
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

cudnnPass* const cudnnConvolutionForward = run_pass<0, 1, 2>;
cudnnPass* const cudnnConvolutionBackwardData = run_pass<1, 2, 0>;
cudnnPass* const cudnnConvolutionBackwardFilter = run_pass<0, 2, 1>;

const char* cudnnGetErrorString(cudnnStatus_t status) {
  return status == CUDNN_STATUS_NOT_INITIALIZED ? "CUDNN_STATUS_NOT_INITIALIZED"
                                                : "CUDNN_STATUS_NOT_SUPPORTED";
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  if (machine().context() == simulated::Machine::kNoContext) return CUDNN_STATUS_NOT_INITIALIZED;
  machine().note_unsafe_call("cudnnCreate");
  *handle = new cudnnContext{machine().context()};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  if (handle->stream != stream) machine().note_unsafe_call("cudnnSetStream");
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorStruct* tensor, cudnnDataType_t type, int rank,
                                         const int* shape, const int* strides) {
  if (rank < 4 || rank > 5) return CUDNN_STATUS_NOT_SUPPORTED;
  *tensor = {type, rank};
  std::copy_n(shape, rank, tensor->shape.begin());
  std::copy_n(strides, rank, tensor->strides.begin());
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetFilterNdDescriptor(cudnnFilterStruct* filter, cudnnDataType_t type, int /*format*/,
                                         int rank, const int* shape) {
  std::vector<int> strides(rank, 1);
  for (int i = rank - 1; i > 0; --i) strides[i - 1] = strides[i] * shape[i];
  return cudnnSetTensorNdDescriptor(filter, type, rank, shape, strides.data());
}

cudnnStatus_t cudnnSetConvolutionNdDescriptor(cudnnConvolutionStruct* window, int rank, const int* padding,
                                              const int* stride, const int* dilation, int /*mode*/,
                                              cudnnDataType_t /*compute*/) {
  std::copy_n(padding, rank, window->padding.begin());
  std::copy_n(stride, rank, window->stride.begin());
  std::copy_n(dilation, rank, window->dilation.begin());
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionGroupCount(cudnnConvolutionStruct* window, int groups) {
  window->groups = groups;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionStruct* /*window*/, cudnnMathType_t /*math*/) {
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnRank(cudnnHandle_t handle, const cudnnTensorStruct* first,
                        const cudnnTensorStruct* /*second*/, const cudnnConvolutionStruct* /*window*/,
                        const cudnnTensorStruct* /*result*/, int /*most*/, int* count, cudnnRanked* ranking) {
  if (!is_usable(handle)) return CUDNN_STATUS_NOT_INITIALIZED;
  const bool lacking = simulated::is_old && first->type >= CUDNN_DATA_HALF;
  ranking[0] = {0, lacking ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS, CUDNN_DETERMINISTIC};
  *count = 1;
  simulated::plans_made += !lacking;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnMeasure(cudnnHandle_t handle, const cudnnTensorStruct* /*first*/,
                           const cudnnTensorStruct* /*second*/, const cudnnConvolutionStruct* /*window*/,
                           const cudnnTensorStruct* /*result*/, int /*algorithm*/, size_t* bytes) {
  *bytes = kWorkspace;
  return is_usable(handle) ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_INITIALIZED;
}
