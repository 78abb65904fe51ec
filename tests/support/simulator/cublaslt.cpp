// Stands in for cuBLASLt: plain loops, with the limits that NVIDIA documents and those that others have met.
#include <cublasLt.h>

#include <cstring>

#include "backend/cuda/scalars.h"
#include "libraries.h"

using namespace dlop::impl;
using simulated::machine;

namespace {

using Layout = cublasLtMatrixLayoutOpaque_t;
using Operation = cublasLtMatmulDescOpaque_t;

// The search offers an algorithm for a longer batch too, which then fails to run.
constexpr int32_t kMostBatches = 65535;
// A result with this many columns gets the tiled kernel, whose ReLU turns NaN into 0.
constexpr uint32_t kTile = 16;

DLDataType dtype_of(cudaDataType_t type) {
  return std::array{kF32, kF64, kF16, kBf16, kI8, kI32, kF8E4M3, kF8E5M2}.at(type);
}

bool is_aligned_to(const void* data, uintptr_t bytes) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

size_t workspace_for(const Layout& result) { return result.batches > 1 ? 1024 : 0; }

struct Operand : Layout {
  int64_t offset(int64_t batch, int64_t row, int64_t column) const {
    if (transposed) std::swap(row, column);
    return batch * batch_stride + column * leading + row;
  }
  double at(int64_t batch, int64_t row, int64_t column) const {
    return cuda::load<double>(dtype_of(type), data, offset(batch, row, column));
  }

  const void* data;
  bool transposed = false;
};

struct Product {
  double factor(double value) const {
    if (operation.compute != CUBLAS_COMPUTE_32F_FAST_TF32) return value;
    return std::bit_cast<float>(std::bit_cast<uint32_t>(static_cast<float>(value)) & ~0x1fffU);
  }

  double activated(double x) const {
    if ((operation.epilogue & CUBLASLT_EPILOGUE_RELU) != 0) return tiled ? std::fmax(x, 0) : x < 0 ? 0 : x;
    if ((operation.epilogue & CUBLASLT_EPILOGUE_GELU) == 0) return x;
    return x / 2 * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
  }

  void operator()() const {
    const int64_t depth = a.transposed ? a.rows : a.columns;
    for (int64_t i = 0; i < c.batches * c.rows * c.columns; ++i) {
      const int64_t row = i % c.rows;
      const int64_t column = i / c.rows % c.columns;
      const int64_t batch = i / c.rows / c.columns;
      double total = 0;
      for (int64_t k = 0; k < depth; ++k)
        total += factor(a.at(batch, row, k)) * factor(b.at(batch, k, column));
      total *= alpha;
      if (operation.scale_a != nullptr) total *= *operation.scale_a * *operation.scale_b;
      if (beta != 0) total += beta * c.at(batch, row, column);
      if ((operation.epilogue & CUBLASLT_EPILOGUE_BIAS) != 0) {
        total += cuda::load<double>(dtype_of(c.type), operation.bias, row);
      }
      cuda::store(dtype_of(c.type), result, c.offset(batch, row, column), activated(total));
    }
  }

  Operation operation;
  Operand a;
  Operand b;
  Operand c;
  void* result;
  double alpha;
  double beta;
  bool tiled;
};

void check_form(const Operation& operation, const Layout& a, const Layout& b, const Layout& d) {
  for (const Layout& matrix : {a, b, d}) {
    machine().require(matrix.leading >= matrix.rows, "a matrix's leading dimension is too small");
    machine().require(matrix.batches == d.batches, "a matmul's batches differ");
  }
  const bool flip_a = operation.transpose_a == CUBLAS_OP_T;
  const bool flip_b = operation.transpose_b == CUBLAS_OP_T;
  machine().require((flip_a ? a.columns : a.rows) == d.rows && (flip_b ? b.rows : b.columns) == d.columns &&
                        (flip_a ? a.rows : a.columns) == (flip_b ? b.columns : b.rows),
                    "a matmul's shapes do not fit");
  const bool narrow = dtype_of(a.type).bits == 8;
  machine().require(narrow || operation.scale_a == nullptr, "a matmul has scales, but is not of FP8");
  machine().require(
      !narrow || (flip_a && !flip_b && (a.leading | b.leading | d.leading | a.rows | d.rows) % 16 == 0),
      "an 8-bit matmul is not in form");
}

template <typename Object>
cublasStatus_t made(Object** place, Object object) {
  *place = new Object(object);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Object>
cublasStatus_t destroyed(Object* object) {
  delete object;
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_INITIALIZED ? "the library was not initialized" : "it is not supported";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  if (machine().context() == simulated::Machine::kNoContext) return CUBLAS_STATUS_NOT_INITIALIZED;
  machine().note_unsafe_call("cublasLtCreate");
  *handle = new int(machine().context());
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtSetAttribute(void* object, cublasLtAttribute attribute, const void* value,
                                    size_t size) {
  if (size != attribute.size) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(static_cast<char*>(object) + attribute.offset, value, size);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType_t type, int64_t rows,
                                          int64_t columns, int64_t leading) {
  return made(layout, {type, rows, columns, leading});
}
cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  return made(operation, {compute, scale});
}
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* wishes) { return made(wishes, {}); }

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroyed(layout); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) { return destroyed(operation); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t wishes) {
  return destroyed(wishes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t wishes, int /*most*/,
                                              cublasLtMatmulHeuristicResult_t* results, int* found) {
  if (machine().context() != *handle) return CUBLAS_STATUS_NOT_INITIALIZED;
  check_form(*operation, *a, *b, *d);
  const bool narrow = dtype_of(a->type).bits == 8;
  const auto& [a_step, b_step, c_step, d_step] = wishes->alignment;
  machine().require(!narrow || (a_step | b_step | c_step | d_step) % 16 == 0,
                    "an 8-bit matmul is not aligned");
  if (a->type == CUDA_R_8F_E5M2 && b->type == CUDA_R_8F_E5M2) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (simulated::is_old && (narrow || operation->epilogue != CUBLASLT_EPILOGUE_DEFAULT)) {
    return CUBLAS_STATUS_ARCH_MISMATCH;
  }
  ++simulated::plans_made;
  results[0] = {{{a_step, b_step, c_step, d_step}, d->columns >= kTile ? kTile : 1}, workspace_for(*d)};
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, size_t workspace_bytes,
                              cudaStream_t stream) {
  if (machine().context() != *handle) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (d_layout->batches > kMostBatches) return CUBLAS_STATUS_NOT_SUPPORTED;
  const uint32_t* step = algorithm->alignment;
  machine().require(is_aligned_to(a, step[0]) && is_aligned_to(b, step[1]) && is_aligned_to(c, step[2]) &&
                        is_aligned_to(d, step[3]) && is_aligned_to(operation->bias, step[3]),
                    "a matmul's operand is less aligned than planned");
  machine().require(is_aligned_to(operation->scale_a, 16) && is_aligned_to(operation->scale_b, 16),
                    "a matmul's scales are not aligned");
  machine().require(is_aligned_to(workspace, 256) && workspace_bytes >= workspace_for(*d_layout),
                    "a matmul's workspace is not as planned");
  if (machine().stream(stream).aside) {
    ++simulated::products_aside;
  } else {
    simulated::activations_fused +=
        (operation->epilogue & (CUBLASLT_EPILOGUE_RELU | CUBLASLT_EPILOGUE_GELU)) != 0;
  }
  if (workspace_bytes > 0) cudaMemsetAsync(workspace, 0, workspace_bytes, stream);
  const DLDataType scale = dtype_of(operation->scale);
  machine().queue(stream, Product{*operation,
                                  {*a_layout, a, operation->transpose_a == CUBLAS_OP_T},
                                  {*b_layout, b, operation->transpose_b == CUBLAS_OP_T},
                                  {*c_layout, c},
                                  d,
                                  cuda::load<double>(scale, alpha, 0),
                                  cuda::load<double>(scale, beta, 0),
                                  algorithm->tile == kTile});
  return CUBLAS_STATUS_SUCCESS;
}
