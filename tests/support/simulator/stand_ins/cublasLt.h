// Stands in for the header of this name, with what the back end uses of it. cublaslt.cpp has the functions.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

enum cublasStatus_t {
  CUBLAS_STATUS_SUCCESS,
  CUBLAS_STATUS_NOT_INITIALIZED,
  CUBLAS_STATUS_ALLOC_FAILED,
  CUBLAS_STATUS_INVALID_VALUE,
  CUBLAS_STATUS_ARCH_MISMATCH,
  CUBLAS_STATUS_NOT_SUPPORTED,
};
enum cudaDataType_t {
  CUDA_R_32F,
  CUDA_R_64F,
  CUDA_R_16F,
  CUDA_R_16BF,
  CUDA_R_8I,
  CUDA_R_32I,
  CUDA_R_8F_E4M3,
  CUDA_R_8F_E5M2,
};
enum cublasComputeType_t {
  CUBLAS_COMPUTE_32F,
  CUBLAS_COMPUTE_32F_FAST_TF32,
  CUBLAS_COMPUTE_64F,
  CUBLAS_COMPUTE_32I,
};
enum { CUBLAS_OP_N, CUBLAS_OP_T };
enum { CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2 };
enum {
  CUBLASLT_EPILOGUE_DEFAULT = 1,
  CUBLASLT_EPILOGUE_RELU = 2,
  CUBLASLT_EPILOGUE_BIAS = 4,
  CUBLASLT_EPILOGUE_RELU_BIAS = CUBLASLT_EPILOGUE_RELU | CUBLASLT_EPILOGUE_BIAS,
  CUBLASLT_EPILOGUE_GELU = 32,
  CUBLASLT_EPILOGUE_GELU_BIAS = CUBLASLT_EPILOGUE_GELU | CUBLASLT_EPILOGUE_BIAS,
};

struct cublasLtMatrixLayoutOpaque_t {
  cudaDataType_t type;
  int64_t rows;
  int64_t columns;
  int64_t leading;
  int32_t batches = 1;
  int64_t batch_stride = 0;
};

struct cublasLtMatmulDescOpaque_t {
  cublasComputeType_t compute;
  cudaDataType_t scale;
  int32_t transpose_a = CUBLAS_OP_N;
  int32_t transpose_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
  const float* scale_a = nullptr;
  const float* scale_b = nullptr;
};

struct cublasLtMatmulPreferenceOpaque_t {
  uint64_t most_workspace = 0;
  uint32_t reductions = ~0U;
  uint32_t alignment[4] = {256, 256, 256, 256};
};

struct cublasLtMatmulAlgo_t {
  uint32_t alignment[4];
  uint32_t tile;
};

struct cublasLtMatmulHeuristicResult_t {
  cublasLtMatmulAlgo_t algo;
  size_t workspaceSize;
  cublasStatus_t state;
};

using cublasLtHandle_t = const int*;  // its device
using cublasLtMatrixLayout_t = cublasLtMatrixLayoutOpaque_t*;
using cublasLtMatmulDesc_t = cublasLtMatmulDescOpaque_t*;
using cublasLtMatmulPreference_t = cublasLtMatmulPreferenceOpaque_t*;

// An attribute is the place of its field, and a value of any other size is refused.
struct cublasLtAttribute {
  size_t offset;
  size_t size;
};
#define DLOP_ATTRIBUTE(name, Struct, field)                                                 \
  inline constexpr cublasLtAttribute CUBLASLT_##name {                                      \
    offsetof(cublasLt##Struct##Opaque_t, field), sizeof(cublasLt##Struct##Opaque_t{}.field) \
  }
DLOP_ATTRIBUTE(MATRIX_LAYOUT_BATCH_COUNT, MatrixLayout, batches);
DLOP_ATTRIBUTE(MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, MatrixLayout, batch_stride);
DLOP_ATTRIBUTE(MATMUL_DESC_TRANSA, MatmulDesc, transpose_a);
DLOP_ATTRIBUTE(MATMUL_DESC_TRANSB, MatmulDesc, transpose_b);
DLOP_ATTRIBUTE(MATMUL_DESC_EPILOGUE, MatmulDesc, epilogue);
DLOP_ATTRIBUTE(MATMUL_DESC_BIAS_POINTER, MatmulDesc, bias);
DLOP_ATTRIBUTE(MATMUL_DESC_A_SCALE_POINTER, MatmulDesc, scale_a);
DLOP_ATTRIBUTE(MATMUL_DESC_B_SCALE_POINTER, MatmulDesc, scale_b);
DLOP_ATTRIBUTE(MATMUL_PREF_MAX_WORKSPACE_BYTES, MatmulPreference, most_workspace);
DLOP_ATTRIBUTE(MATMUL_PREF_REDUCTION_SCHEME_MASK, MatmulPreference, reductions);
DLOP_ATTRIBUTE(MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, MatmulPreference, alignment[0]);
DLOP_ATTRIBUTE(MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, MatmulPreference, alignment[1]);
DLOP_ATTRIBUTE(MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, MatmulPreference, alignment[2]);
DLOP_ATTRIBUTE(MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, MatmulPreference, alignment[3]);
#undef DLOP_ATTRIBUTE

cublasStatus_t cublasLtSetAttribute(void* object, cublasLtAttribute attribute, const void* value,
                                    size_t size);
inline constexpr auto cublasLtMatrixLayoutSetAttribute = cublasLtSetAttribute;
inline constexpr auto cublasLtMatmulDescSetAttribute = cublasLtSetAttribute;
inline constexpr auto cublasLtMatmulPreferenceSetAttribute = cublasLtSetAttribute;

const char* cublasLtGetStatusString(cublasStatus_t status);
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle);
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType_t type, int64_t rows,
                                          int64_t columns, int64_t leading);
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout);
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t compute,
                                        cudaDataType_t scale);
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation);
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* wishes);
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t wishes);

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t wishes, int most,
                                              cublasLtMatmulHeuristicResult_t* results, int* found);
cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream);
