// Stands in for the header of this name, with what the back end uses of it. cudnn.cpp has the functions.
#pragma once

#include <cuda_runtime_api.h>

#include <array>

enum cudnnStatus_t { CUDNN_STATUS_SUCCESS, CUDNN_STATUS_NOT_INITIALIZED, CUDNN_STATUS_NOT_SUPPORTED };
enum cudnnDataType_t { CUDNN_DATA_FLOAT, CUDNN_DATA_DOUBLE, CUDNN_DATA_HALF, CUDNN_DATA_BFLOAT16 };
enum cudnnMathType_t { CUDNN_DEFAULT_MATH, CUDNN_TENSOR_OP_MATH, CUDNN_FMA_MATH };
enum cudnnDeterminism_t { CUDNN_NON_DETERMINISTIC, CUDNN_DETERMINISTIC };
enum { CUDNN_TENSOR_NCHW };
enum { CUDNN_CROSS_CORRELATION };

struct cudnnContext {
  int device;
  cudaStream_t stream = nullptr;
};

struct cudnnTensorStruct {
  cudnnDataType_t type;
  int rank;
  std::array<int, 5> shape;
  std::array<int, 5> strides;
};
using cudnnFilterStruct = cudnnTensorStruct;

struct cudnnConvolutionStruct {
  std::array<int, 3> padding;
  std::array<int, 3> stride;
  std::array<int, 3> dilation;
  int groups = 1;
};

struct cudnnRanked {
  int algo;
  cudnnStatus_t status;
  cudnnDeterminism_t determinism;
  cudnnMathType_t mathType;
};

using cudnnHandle_t = cudnnContext*;
using cudnnConvolutionFwdAlgo_t = int;
using cudnnConvolutionBwdDataAlgo_t = int;
using cudnnConvolutionBwdFilterAlgo_t = int;
using cudnnConvolutionFwdAlgoPerf_t = cudnnRanked;
using cudnnConvolutionBwdDataAlgoPerf_t = cudnnRanked;
using cudnnConvolutionBwdFilterAlgoPerf_t = cudnnRanked;

const char* cudnnGetErrorString(cudnnStatus_t status);
cudnnStatus_t cudnnCreate(cudnnHandle_t* handle);
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream);

template <typename Struct>
cudnnStatus_t cudnnCreateDescriptor(Struct** descriptor) {
  *descriptor = new Struct{};
  return CUDNN_STATUS_SUCCESS;
}
template <typename Struct>
void cudnnDestroyDescriptor(Struct* descriptor) {
  delete descriptor;
}
inline constexpr auto cudnnCreateTensorDescriptor = cudnnCreateDescriptor<cudnnTensorStruct>;
inline constexpr auto cudnnCreateFilterDescriptor = cudnnCreateDescriptor<cudnnFilterStruct>;
inline constexpr auto cudnnCreateConvolutionDescriptor = cudnnCreateDescriptor<cudnnConvolutionStruct>;
inline constexpr auto cudnnDestroyTensorDescriptor = cudnnDestroyDescriptor<cudnnTensorStruct>;
inline constexpr auto cudnnDestroyFilterDescriptor = cudnnDestroyDescriptor<cudnnFilterStruct>;
inline constexpr auto cudnnDestroyConvolutionDescriptor = cudnnDestroyDescriptor<cudnnConvolutionStruct>;

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorStruct* tensor, cudnnDataType_t type, int rank,
                                         const int* shape, const int* strides);
cudnnStatus_t cudnnSetFilterNdDescriptor(cudnnFilterStruct* filter, cudnnDataType_t type, int format,
                                         int rank, const int* shape);
cudnnStatus_t cudnnSetConvolutionNdDescriptor(cudnnConvolutionStruct* window, int rank, const int* padding,
                                              const int* stride, const int* dilation, int mode,
                                              cudnnDataType_t compute);
cudnnStatus_t cudnnSetConvolutionGroupCount(cudnnConvolutionStruct* window, int groups);
cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionStruct* window, cudnnMathType_t math);

// Each pass reads `first` and `second`, and writes `result`.
cudnnStatus_t cudnnRank(cudnnHandle_t handle, const cudnnTensorStruct* first, const cudnnTensorStruct* second,
                        const cudnnConvolutionStruct* window, const cudnnTensorStruct* result, int most,
                        int* count, cudnnRanked* ranking);
inline constexpr auto cudnnGetConvolutionForwardAlgorithm_v7 = cudnnRank;
inline constexpr auto cudnnGetConvolutionBackwardDataAlgorithm_v7 = cudnnRank;
inline constexpr auto cudnnGetConvolutionBackwardFilterAlgorithm_v7 = cudnnRank;

cudnnStatus_t cudnnMeasure(cudnnHandle_t handle, const cudnnTensorStruct* first,
                           const cudnnTensorStruct* second, const cudnnConvolutionStruct* window,
                           const cudnnTensorStruct* result, int algorithm, size_t* bytes);
inline constexpr auto cudnnGetConvolutionForwardWorkspaceSize = cudnnMeasure;
inline constexpr auto cudnnGetConvolutionBackwardDataWorkspaceSize = cudnnMeasure;
inline constexpr auto cudnnGetConvolutionBackwardFilterWorkspaceSize = cudnnMeasure;

using cudnnPass = cudnnStatus_t(cudnnHandle_t handle, const void* alpha, const cudnnTensorStruct* first,
                                const void* first_data, const cudnnTensorStruct* second,
                                const void* second_data, const cudnnConvolutionStruct* window, int algorithm,
                                void* workspace, size_t bytes, const void* beta,
                                const cudnnTensorStruct* result, void* result_data);
extern cudnnPass* const cudnnConvolutionForward;         // x, w and y
extern cudnnPass* const cudnnConvolutionBackwardData;    // w, y and x
extern cudnnPass* const cudnnConvolutionBackwardFilter;  // x, y and w
