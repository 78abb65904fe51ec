// The CUDA runtime, and what the back end asks of the driver and of its other modules, over the machine.
#include <cuda_runtime_api.h>

#include <cstring>
#include <utility>

#include "backend/cuda/libraries.h"
#include "base/nvidia_driver.h"

using simulated::machine, simulated::Machine;

namespace dlop::impl {

// The linker takes these, and so leaves out the real ones of dlop_base.
void nvidia::require_driver() {}
bool nvidia::thread_has_context() { return machine().context() != Machine::kNoContext; }
void nvidia::unbind_context() { machine().set_context(Machine::kNoContext); }

cuda::MatmulPlanner cuda::matmul_planner() { return dlop_matmul_planner(); }
cuda::ConvPlanner cuda::conv_planner() { return dlop_conv_planner(); }

}  // namespace dlop::impl

namespace {

template <typename Allocate>
cudaError_t try_to(Allocate allocate) {
  try {
    allocate();
    return cudaSuccess;
  } catch (const dlop::impl::Error&) {
    return cudaErrorMemoryAllocation;
  }
}

cudaError_t queue(cudaStream_t stream, simulated::Task task) {
  machine().queue(stream, std::move(task));
  return cudaSuccess;
}

}  // namespace

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t error) {
  return std::array{"no error", "out of memory", "invalid device ordinal", "the capture is spoilt"}.at(error);
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = Machine::kDevices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = machine().context() == Machine::kNoContext ? 0 : machine().context();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= Machine::kDevices) return cudaErrorInvalidDevice;
  machine().set_context(device);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  *stream = new simulated::Stream{.device = machine().use_context(), .aside = flags == cudaStreamNonBlocking};
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  machine().drain(*stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  machine().wait(stream);
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  return queue(stream, [=] { function(argument); });
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  machine().note_unsafe_call("cudaMalloc");
  return try_to([&] { machine().begin_life(*memory = machine().reserve(machine().use_context(), bytes)); });
}

cudaError_t cudaMallocHost(void** memory, size_t bytes) {
  machine().note_unsafe_call("cudaMallocHost");
  *memory = new char[bytes];
  return cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  machine().note_unsafe_call("cudaMemPoolCreate");
  *pool = new cudaMemPoolProps(*properties);
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, int /*attribute*/, void* /*value*/) {
  machine().note_unsafe_call("cudaMemPoolSetAttribute");
  return cudaSuccess;
}

cudaError_t cudaMallocAsync(void** memory, size_t bytes, cudaStream_t stream) {
  return try_to([&] { *memory = machine().allocate(bytes, stream); });
}

cudaError_t cudaMallocFromPoolAsync(void** memory, size_t bytes, cudaMemPool_t pool, cudaStream_t stream) {
  machine().require(pool->location.id == machine().use_context(), "memory came from another device's pool");
  return cudaMallocAsync(memory, bytes, stream);
}

cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream) {
  machine().release(memory, stream);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return queue(stream, [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaMemsetAsync(void* memory, int byte, size_t bytes, cudaStream_t stream) {
  return queue(stream, [=] { std::memset(memory, byte, bytes); });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  const bool relaxed = machine().exchange_relaxed(*mode == cudaStreamCaptureModeRelaxed);
  *mode = relaxed ? cudaStreamCaptureModeRelaxed : cudaStreamCaptureModeGlobal;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  cudaGraph_t graph = nullptr;
  return cudaStreamGetCaptureInfo(stream, status, nullptr, &graph);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, void* /*id*/,
                                     cudaGraph_t* graph) {
  machine().use_context();
  *graph = machine().stream(stream).capture;
  *status = *graph != nullptr ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* held, cudaHostFn_t destroy,
                                 unsigned /*count*/, unsigned /*flags*/) {
  *object = new std::shared_ptr<void>(held, destroy);
  return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object) {
  delete object;
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned /*count*/,
                                      unsigned /*flags*/) {
  graph->emplace_back([held = *object] {});
  return cudaUserObjectRelease(object);
}
