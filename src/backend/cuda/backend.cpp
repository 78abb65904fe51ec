#include <nvtx3/nvToolsExt.h>

#include "backend/cuda/graph_keys.h"
#include "backend/cuda/libraries.h"
#include "backend/cuda/operations.h"
#include "backend/cuda/per_device.h"
#include "base/nvidia_driver.h"

namespace dlop::impl::cuda {
namespace {

// How much free workspace a device keeps when the program waits for it.
constexpr uint64_t kMostKept = uint64_t{256} << 20;
// No tensor's device has this index, even by mistake.
constexpr int32_t kNoDevice = INT32_MIN;

cudaStream_t stream_of(void* stream) { return static_cast<cudaStream_t>(stream); }

int32_t current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "find the current device");
  return device;
}

// A pool of our own, so that its settings touch no other library's.
cudaMemPool_t make_pool(int32_t device) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = device;
  cudaMemPool_t pool = nullptr;
  check(cudaMemPoolCreate(&pool, &properties), "make a memory pool");
  uint64_t kept = kMostKept;
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept), "set up a memory pool");
  return pool;
}

class CudaBackend final : public Backend {
 public:
  // The runtime says that device 0 is current on a thread that has no context. But cuBLASLt and cuDNN need
  // one, and to make device 0 current afterwards would create one there. So such a thread has kNoDevice.
  int32_t exchange_device(int32_t device_id) override {
    const int32_t previous = nvidia::thread_has_context() ? current_device() : kNoDevice;
    if (device_id == previous) return previous;
    if (device_id == kNoDevice) {
      nvidia::unbind_context();
    } else {
      check(cudaSetDevice(device_id), "make the tensors' device current");
    }
    return previous;
  }

  bool capturing(void* stream) override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(stream_of(stream), &status), "use the stream");
    return status != cudaStreamCaptureStatusNone;
  }
  const uint64_t* record_key(Launch& launch, KeySource source) override {
    return cuda::record_key(launch, std::move(source));
  }

  void begin_trace(const char* name) override { nvtxRangePushA(name); }
  void end_trace() noexcept override { nvtxRangePop(); }

  void* allocate(size_t bytes, void* stream) override {
    const int32_t device = current_device();
    void* memory = nullptr;
    const cudaError_t status = cudaMallocFromPoolAsync(
        &memory, bytes, pools_.get(device, [=] { return make_pool(device); }), stream_of(stream));
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      fail(DLOP_OUT_OF_MEMORY, "out of memory: {} bytes were needed on cuda:{}", bytes, device);
    }
    check(status, "allocate workspace");
    return memory;
  }
  void release(void* memory, void* stream) noexcept override {
    // It fails only on a lost device or a spoilt capture, which the caller's next use of either reports.
    if (cudaFreeAsync(memory, stream_of(stream)) != cudaSuccess) cudaGetLastError();
  }

  void wait(void* stream) override {
    check(cudaStreamSynchronize(stream_of(stream)), "finish the stream's work");
  }
  void read_back(Launch& launch, const void* from, void* to, size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(launch.stream())), "copy to the CPU");
    wait(launch.stream());
  }
  void zero(Launch& launch, void* memory, size_t bytes) override {
    check(cudaMemsetAsync(memory, 0, bytes, stream_of(launch.stream())), "fill memory with zeros");
  }
  void copy(Launch& launch, const DLTensor& from, const DLTensor& to) override {
    cuda::copy(launch, from, to);
  }
  void sum(Launch& launch, const DLTensor& from, const DLTensor& to) override { cuda::sum(launch, from, to); }
  std::optional<IndexFault> find_index_fault(Launch& launch, const DLTensor& indices, int64_t limit,
                                             bool is_indptr) override {
    return cuda::find_index_fault(*this, launch, indices, limit, is_indptr);
  }

  std::unique_ptr<Plan<DlopGemm>> plan(Launch& /*launch*/, const DlopGemm& /*gemm*/) override {
    return plan_gemm(*this, matmul_planner());
  }
  std::unique_ptr<Plan<ScaledGemm>> plan_scaled(Launch& /*launch*/) override {
    return plan_scaled_gemm(*this, matmul_planner());
  }
  std::unique_ptr<Plan<DlopConv>> plan(Launch& launch, const DlopConv& conv) override {
    return plan_conv(launch, conv_planner(), conv);
  }
  std::unique_ptr<Plan<DlopActivate>> plan(Launch& /*launch*/, const DlopActivate& /*activate*/) override {
    return plan_activate();
  }

 private:
  PerDevice<cudaMemPool_t> pools_;
};

Backend* open_backend() {
  nvidia::require_driver();
  int devices = 0;
  check(cudaGetDeviceCount(&devices), "find a GPU");
  static Backend* const backend = new CudaBackend;
  return backend;
}

}  // namespace
}  // namespace dlop::impl::cuda

dlop::impl::Backend* dlop_backend_entry() { return dlop::impl::cuda::open_backend(); }
