// The checker's module for an NVIDIA GPU.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>
#include <vector>

#include "base/error.h"
#include "check/running/device.h"

namespace dlop::impl::check {
namespace {

using namespace std::chrono_literals;

void require(cudaError_t status, const char* action) {
  if (status != cudaSuccess) fail(DLOP_FAILED, "CUDA cannot {}: {}", action, cudaGetErrorString(status));
}

std::optional<std::string> fault_of(cudaError_t status) {
  if (status == cudaSuccess) return {};
  cudaGetLastError();
  return cudaGetErrorString(status);
}

// Hands out parts of large chunks, and keeps the chunks. Allocating waits for the device and is forbidden
// under capture, but a run that repeats an earlier one needs no new chunk.
class Chunks {
 public:
  explicit Chunks(cudaError_t (*allocate)(void**, size_t)) : allocate_(allocate) {}

  char* take(size_t bytes) {
    constexpr size_t kAlignment = 256;
    constexpr size_t kLeastChunk = size_t{64} << 20;
    bytes = (bytes / kAlignment + 1) * kAlignment;
    for (; next_ < chunks_.size() && bytes > chunks_[next_].size() - used_; ++next_) used_ = 0;
    if (next_ == chunks_.size()) {
      void* memory = nullptr;
      require(allocate_(&memory, std::max(bytes, kLeastChunk)), "allocate memory");
      chunks_.emplace_back(static_cast<char*>(memory), std::max(bytes, kLeastChunk));
    }
    used_ += bytes;
    return chunks_[next_].data() + used_ - bytes;
  }
  void rewind() noexcept { next_ = used_ = 0; }

 private:
  cudaError_t (*allocate_)(void**, size_t);
  std::vector<std::span<char>> chunks_;
  size_t next_ = 0;
  size_t used_ = 0;
};

class CudaDevice final : public Device {
 public:
  CudaDevice() {
    require(cudaGetDevice(&index_), "find a GPU");
    require(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "make a stream");
  }

  DLDevice id() const override { return {kDLCUDA, index_}; }
  void* stream() const override { return stream_; }

  char* allocate(size_t bytes) override { return memory_.take(bytes); }
  void release_all() noexcept override {
    held_ = false;
    cudaDeviceSynchronize();
    if (graph_ != nullptr) cudaGraphExecDestroy(graph_);
    graph_ = nullptr;
    memory_.rewind();
    pinned_.rewind();
  }

  // Through pinned memory, since a copy from any other may wait for the stream.
  void upload(std::span<const char> from, char* to) override {
    if (from.empty()) return;
    char* staged = pinned_.take(from.size());
    std::memcpy(staged, from.data(), from.size());
    require(cudaMemcpyAsync(to, staged, from.size(), cudaMemcpyHostToDevice, stream_), "copy to the GPU");
  }
  void fill(char* to, uint8_t byte, size_t count) override {
    if (count > 0) require(cudaMemsetAsync(to, byte, count, stream_), "fill memory");
  }
  void download(const char* from, std::span<char> to) override {
    if (!to.empty())
      require(cudaMemcpy(to.data(), from, to.size(), cudaMemcpyDeviceToHost), "copy from the GPU");
  }

  // It lets go by itself after a while, for a kernel that waits for the stream.
  void hold() override {
    held_ = true;
    const auto wait = [](void* held) {
      const auto end = std::chrono::steady_clock::now() + 20ms;
      while (*static_cast<std::atomic<bool>*>(held) && std::chrono::steady_clock::now() < end) {
        std::this_thread::sleep_for(100us);
      }
    };
    require(cudaLaunchHostFunc(stream_, wait, &held_), "hold the stream");
  }

  std::optional<std::string> finish() override {
    if (held_) {
      cudaStreamSynchronize(cudaStreamLegacy);
      std::this_thread::sleep_for(1ms);  // for streams that the plugin has made
      held_ = false;
    }
    return fault_of(cudaDeviceSynchronize());
  }

  void begin_capture() override {
    require(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "capture");
  }
  std::optional<std::string> end_capture() override {
    cudaGraph_t captured = nullptr;
    if (auto fault = fault_of(cudaStreamEndCapture(stream_, &captured))) return fault;
    const cudaError_t status = cudaGraphInstantiate(&graph_, captured, 0);
    cudaGraphDestroy(captured);
    return fault_of(status);
  }
  void replay() override { require(cudaGraphLaunch(graph_, stream_), "replay a graph"); }

 private:
  int index_ = 0;
  cudaStream_t stream_ = nullptr;
  cudaGraphExec_t graph_ = nullptr;
  Chunks memory_{cudaMalloc};
  Chunks pinned_{cudaMallocHost};
  std::atomic<bool> held_ = false;
};

}  // namespace
}  // namespace dlop::impl::check

dlop::impl::check::Device* dlop_check_device_entry() { return new dlop::impl::check::CudaDevice; }
