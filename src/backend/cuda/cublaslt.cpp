#include <cublasLt.h>

#include <algorithm>
#include <vector>

#include "backend/cuda/imports.h"
#include "backend/cuda/libraries.h"
#include "backend/cuda/nan_probe.h"
#include "backend/cuda/operations.h"
#include "backend/cuda/per_device.h"

namespace dlop::impl::cuda {
namespace {

DLOP_IMPORT(cublasLtCreate);
DLOP_IMPORT(cublasLtGetStatusString);
DLOP_IMPORT(cublasLtMatmul);
DLOP_IMPORT(cublasLtMatmulAlgoGetHeuristic);
DLOP_IMPORT(cublasLtMatmulDescCreate);
DLOP_IMPORT(cublasLtMatmulDescDestroy);
DLOP_IMPORT(cublasLtMatmulDescSetAttribute);
DLOP_IMPORT(cublasLtMatmulPreferenceCreate);
DLOP_IMPORT(cublasLtMatmulPreferenceDestroy);
DLOP_IMPORT(cublasLtMatmulPreferenceSetAttribute);
DLOP_IMPORT(cublasLtMatrixLayoutCreate);
DLOP_IMPORT(cublasLtMatrixLayoutDestroy);
DLOP_IMPORT(cublasLtMatrixLayoutSetAttribute);

// What NVIDIA advises for Hopper. A run takes only what its algorithm needs.
constexpr uint64_t kMostWorkspace = uint64_t{32} << 20;
// Some kernels give each matrix a block along a grid's z, which takes 65,535. This is the most below that
// for which each part of a batch starts as well aligned as the first.
constexpr int64_t kMostBatches = 65535 / kFullAlignment * kFullAlignment;

void check_blas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(status == CUBLAS_STATUS_ALLOC_FAILED ? DLOP_OUT_OF_MEMORY : DLOP_FAILED, "cuBLASLt: {}",
       cublasLtGetStatusString(status));
}

cublasLtHandle_t handle_of(DLDevice device) {
  static constinit PerDevice<cublasLtHandle_t> handles;
  return handles.get(device.device_id, [] {
    cublasLtHandle_t handle = nullptr;
    check_blas(cublasLtCreate(&handle));
    return handle;
  });
}

cudaDataType_t cuda_type(DLDataType dtype) {
  if (dtype == kF32) return CUDA_R_32F;
  if (dtype == kF64) return CUDA_R_64F;
  if (dtype == kF16) return CUDA_R_16F;
  if (dtype == kBf16) return CUDA_R_16BF;
  if (dtype == kI8) return CUDA_R_8I;
  if (dtype == kI32) return CUDA_R_32I;
  return dtype == kF8E4M3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
}

cublasComputeType_t compute_type(const Matmul& matmul) {
  const DLDataType dtype = matmul.left.dtype;
  if (dtype == kF64) return CUBLAS_COMPUTE_64F;
  if (dtype == kI8) return CUBLAS_COMPUTE_32I;
  return dtype == kF32 && matmul.allow_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

uint32_t epilogue_of(const Matmul& matmul) {
  const bool bias = matmul.has_bias;
  if (matmul.activation == DLOP_ACTIVATION_RELU)
    return bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
  if (matmul.activation == DLOP_ACTIVATION_GELU_TANH) {
    return bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
  }
  return bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

// `Value` must be the very type that cublasLt.h gives for the attribute.
template <typename Value, typename Setter, typename Object, typename Attribute>
void set(Setter setter, Object* object, Attribute attribute, std::type_identity_t<Value> value) {
  check_blas(setter(object, attribute, &value, sizeof value));
}

template <typename Opaque>
using Owned = std::unique_ptr<Opaque, cublasStatus_t (*)(Opaque*)>;

Owned<cublasLtMatrixLayoutOpaque_t> layout_of(const Matrix& matrix, int64_t batches) {
  cublasLtMatrixLayout_t layout = nullptr;
  check_blas(cublasLtMatrixLayoutCreate(&layout, cuda_type(matrix.dtype), matrix.rows, matrix.columns,
                                        matrix.leading));
  Owned<cublasLtMatrixLayoutOpaque_t> owned(layout, cublasLtMatrixLayoutDestroy);
  if (batches > 1) {
    constexpr auto kSet = cublasLtMatrixLayoutSetAttribute;
    set<int32_t>(kSet, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batches));
    set<int64_t>(kSet, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }
  return owned;
}

// A pointer's alignment holds for each matrix of its batch only as far as their stride allows.
uint32_t alignment_of(const Matmul& matmul, const Matrix& matrix) {
  const int64_t element = element_bytes(matrix.dtype);
  const int64_t steps =
      std::max<int64_t>(matmul.alignment, element) | (matmul.batches > 1 ? matrix.batch_stride * element : 0);
  return static_cast<uint32_t>(steps & -steps);
}

// One call of cublasLtMatmul.
class Product {
 public:
  Product(Launch& launch, const Matmul& matmul)
      : handle_(handle_of(launch.device())),
        scale_(matmul.left.dtype == kF64  ? CUDA_R_64F
               : matmul.left.dtype == kI8 ? CUDA_R_32I
                                          : CUDA_R_32F),
        left_(layout_of(matmul.left, matmul.batches)),
        right_(layout_of(matmul.right, matmul.batches)),
        result_(layout_of(matmul.result, matmul.batches)) {
    cublasLtMatmulDesc_t operation = nullptr;
    check_blas(cublasLtMatmulDescCreate(&operation, compute_type(matmul), scale_));
    operation_.reset(operation);
    constexpr auto kSet = cublasLtMatmulDescSetAttribute;
    set<int32_t>(kSet, operation, CUBLASLT_MATMUL_DESC_TRANSA,
                 matmul.left.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set<int32_t>(kSet, operation, CUBLASLT_MATMUL_DESC_TRANSB,
                 matmul.right.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set<uint32_t>(kSet, operation, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_of(matmul));
    // The search reads nothing of these addresses but their alignment.
    if (matmul.has_scales) set_scales(matmul.alignment, matmul.alignment);
    if (matmul.has_bias) set_bias(std::max<uintptr_t>(matmul.alignment, element_bytes(matmul.result.dtype)));
  }

  bool find_algorithm(const Matmul& matmul) {
    cublasLtMatmulPreference_t wishes = nullptr;
    check_blas(cublasLtMatmulPreferenceCreate(&wishes));
    const Owned<cublasLtMatmulPreferenceOpaque_t> owned(wishes, cublasLtMatmulPreferenceDestroy);
    constexpr auto kSet = cublasLtMatmulPreferenceSetAttribute;
    set<uint64_t>(kSet, wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMostWorkspace);
    // The other ways to split K round their partial sums to the result's dtype.
    set<uint32_t>(kSet, wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                  CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    set<uint32_t>(kSet, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                  alignment_of(matmul, matmul.left));
    set<uint32_t>(kSet, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                  alignment_of(matmul, matmul.right));
    set<uint32_t>(kSet, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                  alignment_of(matmul, matmul.result));
    set<uint32_t>(kSet, wishes, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
                  alignment_of(matmul, matmul.result));
    int found = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle_, operation_.get(), left_.get(), right_.get(), result_.get(),
                                       result_.get(), wishes, 1, &algorithm_, &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE ||
        status == CUBLAS_STATUS_ARCH_MISMATCH) {
      return false;
    }
    check_blas(status);
    return found > 0 && algorithm_.state == CUBLAS_STATUS_SUCCESS;
  }

  size_t workspace_bytes() const { return algorithm_.workspaceSize; }
  std::string algorithm() const {
    return {reinterpret_cast<const char*>(&algorithm_.algo), sizeof algorithm_.algo};
  }

  void run(Launch& launch, const MatmulData& data, void* workspace) {
    if (data.bias != nullptr) set_bias(reinterpret_cast<uintptr_t>(data.bias));
    if (data.left_scale != nullptr) {
      set_scales(reinterpret_cast<uintptr_t>(data.left_scale), reinterpret_cast<uintptr_t>(data.right_scale));
    }
    if (scale_ == CUDA_R_64F) return run_as<double>(launch, data, workspace);
    scale_ == CUDA_R_32I ? run_as<int32_t>(launch, data, workspace) : run_as<float>(launch, data, workspace);
  }

 private:
  void set_bias(uintptr_t address) {
    set<uintptr_t>(cublasLtMatmulDescSetAttribute, operation_.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                   address);
  }

  void set_scales(uintptr_t left, uintptr_t right) {
    constexpr auto kSet = cublasLtMatmulDescSetAttribute;
    set<uintptr_t>(kSet, operation_.get(), CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, left);
    set<uintptr_t>(kSet, operation_.get(), CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, right);
  }

  template <typename Scale>
  void run_as(Launch& launch, const MatmulData& data, void* workspace) {
    const auto alpha = static_cast<Scale>(data.alpha);
    const auto beta = static_cast<Scale>(data.beta);
    check_blas(cublasLtMatmul(handle_, operation_.get(), &alpha, data.left, left_.get(), data.right,
                              right_.get(), &beta, data.result, result_.get(), data.result, result_.get(),
                              &algorithm_.algo, workspace, workspace_bytes(),
                              static_cast<cudaStream_t>(launch.stream())));
  }

  cublasLtHandle_t handle_;
  cudaDataType_t scale_;
  Owned<cublasLtMatrixLayoutOpaque_t> left_;
  Owned<cublasLtMatrixLayoutOpaque_t> right_;
  Owned<cublasLtMatrixLayoutOpaque_t> result_;
  Owned<cublasLtMatmulDescOpaque_t> operation_{nullptr, cublasLtMatmulDescDestroy};
  cublasLtMatmulHeuristicResult_t algorithm_{};
};

// A long batch goes in parts of kMostBatches, and then the rest.
class MatmulPlan final : public Plan<MatmulData> {
 public:
  explicit MatmulPlan(const Matmul& matmul) : matmul_(matmul) {}

  void add(std::unique_ptr<Product> product) {
    bytes_ = std::max(bytes_, product->workspace_bytes());
    products_.push_back(std::move(product));
  }
  std::string algorithms() const { return products_.front()->algorithm() + products_.back()->algorithm(); }

  void run(Launch& launch, const MatmulData& data) override {
    void* workspace = bytes_ > 0 ? aligned_workspace(launch, bytes_) : nullptr;
    for (int64_t first = 0; first < matmul_.batches; first += kMostBatches) {
      const auto offset = [=](const Matrix& matrix) {
        return first * matrix.batch_stride * element_bytes(matrix.dtype);
      };
      MatmulData part = data;
      part.left = static_cast<const char*>(data.left) + offset(matmul_.left);
      part.right = static_cast<const char*>(data.right) + offset(matmul_.right);
      part.result = static_cast<char*>(data.result) + offset(matmul_.result);
      const bool is_full = matmul_.batches - first >= kMostBatches;
      (is_full ? products_.front() : products_.back())->run(launch, part, workspace);
    }
  }

 private:
  Matmul matmul_;
  std::vector<std::unique_ptr<Product>> products_;  // for a full part and for the rest, where there is each
  size_t bytes_ = 0;
};

std::unique_ptr<Plan<MatmulData>> plan_matmul(Launch& launch, const Matmul& matmul) {
  const RelaxedCapture relaxed;
  auto plan = std::make_unique<MatmulPlan>(matmul);
  for (const int64_t batches :
       {matmul.batches >= kMostBatches ? kMostBatches : 0, matmul.batches % kMostBatches}) {
    if (batches == 0) continue;
    Matmul part = matmul;
    part.batches = batches;
    auto product = std::make_unique<Product>(launch, part);
    if (!product->find_algorithm(part)) return nullptr;
    plan->add(std::move(product));
  }
  const bool fused = matmul.activation != DLOP_ACTIVATION_NONE;
  return !fused || keeps_nan(launch, matmul, *plan, plan->algorithms()) ? std::move(plan) : nullptr;
}

}  // namespace
}  // namespace dlop::impl::cuda

dlop::impl::cuda::MatmulPlanner dlop_matmul_planner() {
  dlop::impl::cuda::open_imports();
  return dlop::impl::cuda::plan_matmul;
}
