#include "backend/cuda/nan_probe.h"

#include <algorithm>
#include <map>
#include <vector>

#include "backend/cuda/operations.h"
#include "backend/cuda/per_device.h"

namespace dlop::impl::cuda {
namespace {

constexpr const char* kAction = "try a fused activation";

// A run on a stream of its own, which waits for no other.
class SideLaunch final : public Launch {
 public:
  explicit SideLaunch(const Launch& caller) : device_(caller.device()), settings_(caller.settings()) {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), kAction);
  }
  SideLaunch(const SideLaunch&) = delete;
  SideLaunch& operator=(const SideLaunch&) = delete;
  ~SideLaunch() {
    for (void* memory : taken_) {
      if (memory != nullptr) cudaFreeAsync(memory, stream_);
    }
    cudaStreamSynchronize(stream_);  // the pool gives its memory back to the device only then
    cudaStreamDestroy(stream_);
  }

  DLDevice device() const override { return device_; }
  void* stream() const override { return stream_; }
  Settings settings() const override { return settings_; }
  void* workspace(size_t bytes) override {
    check(cudaMallocAsync(&taken_.emplace_back(), bytes, stream_), kAction);
    return taken_.back();
  }
  DlopStatus parallel_ranges(int64_t count, int64_t /*grain*/, DlopRangeBody body, void* context) override {
    return body(context, 0, count);
  }
  KeptCopy* kept_copy(const DLTensor& /*operand*/) override { return nullptr; }

  char* filled(size_t bytes, int byte) {
    void* memory = aligned_workspace(*this, bytes);
    check(cudaMemsetAsync(memory, byte, bytes, stream_), kAction);
    return static_cast<char*>(memory);
  }

  bool holds_nan(const char* element, DLDataType dtype) {
    uint64_t bits = 0;
    check(cudaMemcpyAsync(&bits, element, element_bytes(dtype), cudaMemcpyDefault, stream_), kAction);
    check(cudaStreamSynchronize(stream_), kAction);
    const uint64_t infinity = dtype == kF64    ? 0x7ff0000000000000
                              : dtype == kF32  ? 0x7f800000
                              : dtype == kBf16 ? 0x7f80
                                               : 0x7c00;
    return (bits & ((uint64_t{1} << (dtype.bits - 1)) - 1)) > infinity;
  }

 private:
  DLDevice device_;
  Settings settings_;
  cudaStream_t stream_ = nullptr;
  std::vector<void*> taken_;
};

size_t span_in_bytes(const Matrix& matrix, int64_t batches) {
  return ((batches - 1) * matrix.batch_stride + (matrix.columns - 1) * matrix.leading + matrix.rows) *
         element_bytes(matrix.dtype);
}

bool try_on_nan(const Launch& caller, const Matmul& matmul, Plan<MatmulData>& plan) {
  SideLaunch launch(caller);
  const size_t bytes = span_in_bytes(matmul.result, matmul.batches);
  // Bytes of all ones are NaN in every float dtype, so one block serves as each input.
  const char* nans = launch.filled(
      std::max({span_in_bytes(matmul.left, matmul.batches), span_in_bytes(matmul.right, matmul.batches),
                static_cast<size_t>(matmul.result.rows) * sizeof(double)}),
      0xff);
  char* result = launch.filled(bytes, 0);
  const auto* scale = matmul.has_scales ? reinterpret_cast<const float*>(nans) : nullptr;
  plan.run(launch, {nans, nans, result, matmul.has_bias ? nans : nullptr, 1, matmul.has_beta ? 1.0 : 0.0,
                    scale, scale});
  // A kernel may have other code for the tiles at a matrix's far edges.
  const DLDataType dtype = matmul.result.dtype;
  return launch.holds_nan(result, dtype) && launch.holds_nan(result + bytes - element_bytes(dtype), dtype);
}

struct Answers {
  std::mutex mutex;
  std::map<std::string, bool> by_kernel;
};

}  // namespace

bool keeps_nan(const Launch& launch, const Matmul& matmul, Plan<MatmulData>& plan, std::string algorithm) {
  for (const Matrix& matrix : {matmul.left, matmul.right, matmul.result}) {
    for (const int trait : {int{matrix.dtype.code}, int{matrix.dtype.bits}, int{matrix.transposed}}) {
      algorithm += static_cast<char>(trait);
    }
  }
  for (const bool trait : {matmul.has_bias, matmul.has_beta, matmul.has_scales, matmul.allow_tf32}) {
    algorithm += static_cast<char>(trait);
  }
  algorithm += static_cast<char>(matmul.activation);

  static constinit PerDevice<Answers> all;
  Answers& answers = all.get(launch.device().device_id, [] { return Answers(); });
  const std::scoped_lock lock(answers.mutex);
  if (const auto known = answers.by_kernel.find(algorithm); known != answers.by_kernel.end()) {
    return known->second;
  }
  try {
    const bool kept = try_on_nan(launch, matmul, plan);
    return answers.by_kernel[std::move(algorithm)] = kept;
  } catch (const Error&) {
    return false;  // a device that is full may have room for the next trial
  }
}

}  // namespace dlop::impl::cuda
