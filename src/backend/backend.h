// What the host needs of a type of device. The CPU's back end is part of libdlop. Any other is a module,
// `dlop/backend_<device type's name>.so` beside libdlop, opened at the first tensor on such a device.
// Modules are built with libdlop, so this interface is C++ and no part of the ABI.
#pragma once

#include <lib_api.h>

#include <functional>
#include <memory>
#include <optional>

#include "base/error.h"
#include "base/layout.h"

namespace dlop::impl {

struct Settings {
  int threads = 0;  // 0 follows OpenMP's setting
  bool allow_tf32 = false;
  bool deterministic = false;
  bool trace = false;

  bool operator==(const Settings&) const = default;
};

// How far a convolution's dilated kernel reaches along a spatial axis.
inline int64_t reach_of(const DlopConv& conv, int axis) {
  return conv.dilation[axis] * (conv.w->shape[2 + axis] - 1) + 1;
}

// The place for what a back end makes from an operand that never changes, such as a packed copy.
class KeptCopy {
 public:
  struct Content {
    virtual ~Content() = default;
  };

  // Null unless it holds a T.
  template <typename T>
  T* find() const {
    return dynamic_cast<T*>(content_.get());
  }

  template <typename T, typename... Arguments>
  T& make(Arguments&&... arguments) {
    content_.reset();
    content_ = std::make_unique<T>(std::forward<Arguments>(arguments)...);
    return static_cast<T&>(*content_);
  }

 private:
  std::unique_ptr<Content> content_;
};

// One run, as a back end sees it. The run's device is the current one.
class Launch {
 public:
  virtual DLDevice device() const = 0;
  virtual void* stream() const = 0;
  virtual Settings settings() const = 0;

  // Memory on the device that lasts until the run's work is done, aligned to 64 bytes.
  virtual void* workspace(size_t bytes) = 0;
  // As in DlopOpResource, through the context's service if it has one.
  virtual DlopStatus parallel_ranges(int64_t count, int64_t grain, DlopRangeBody body, void* context) = 0;

  // For an operand of a helper whose values the caller vouches for: a place that is the same in each run
  // while those values and the operand's layout are. Null for any other.
  virtual KeptCopy* kept_copy(const DLTensor& operand) = 0;

  // A dense tensor in workspace.
  View scratch(DLDataType dtype, std::span<const int64_t> shape) {
    View view(nullptr, device(), dtype, shape);
    check_layout(view, "workspace");
    view.data = workspace(static_cast<size_t>(byte_count(view)));
    return view;
  }

  // Runs `body(begin, end)`, which must not throw.
  template <typename Body>
  void parallel_for(int64_t count, int64_t grain, Body body) {
    const DlopRangeBody adapter = [](void* context, int64_t begin, int64_t end) -> DlopStatus {
      (*static_cast<Body*>(context))(begin, end);
      return DLOP_OK;
    };
    if (const DlopStatus status = parallel_ranges(count, grain, adapter, &body); status != DLOP_OK) {
      fail(status, "the context's parallel_for failed");
    }
  }

 protected:
  ~Launch() = default;
};

// A helper made ready for one set of shapes, strides, dtypes, options and settings. It belongs to one
// bound call, so it runs on one thread at a time, but on any stream of its device.
template <typename Request>
class Plan {
 public:
  virtual ~Plan() = default;
  // `request` differs from the planned one only in its data pointers, and in alpha and beta. Each of
  // those two stays 0, stays 1, or stays some other value.
  virtual void run(Launch& launch, const Request& request) = 0;
};

// What a GEMM's alpha is multiplied by, in the device's memory: a's scale and b's, or two nulls.
using GemmScales = std::array<const float*, 2>;

struct ScaledGemm : DlopGemm {
  GemmScales scales;
};

// Where the further tensors of dlop/plugin/fused_gemm.h lie, in bytes from c, whose layout they have. An
// offset of 0 is c itself, which for `before` means that it is not stored.
struct GemmOffsets {
  int64_t addend = 0;
  int64_t before = 0;
};

// Only the CPU's plans get one, as a DlopGemm whose `struct_size` takes this in.
struct FusedGemm : DlopGemm {
  GemmOffsets offsets;
};

// An entry of a sparse tensor's index array that breaks the rules.
struct IndexFault {
  int64_t position;
  int64_t value;
};

// A seed and an offset, as DlopRandomKey's `on_device` has them, and what gives the next. It runs on any
// thread.
using KeyWords = std::array<uint64_t, 2>;
using KeySource = std::function<KeyWords()>;

// One object serves all threads and all devices of its type, and is never destroyed. It fails by throwing
// Error. Tensors have been checked, are not empty, and have `strides` set and `byte_offset` 0. Work is
// queued on the launch's stream, and only `wait`, `read_back` and `find_index_fault` wait for it.
class Backend {
 public:
  virtual ~Backend() = default;

  // Makes a device current on this thread, and returns a value that, passed back, restores what was.
  virtual int32_t exchange_device(int32_t device_id) = 0;
  // Whether work on the stream is being recorded into a graph.
  virtual bool capturing(void* stream) = 0;
  // Under capture: device memory that lasts as long as the graph, and that each replay fills from `source`
  // when it gets this far.
  // NOLINTNEXTLINE(performance-unnecessary-value-param)
  virtual const uint64_t* record_key(Launch& /*launch*/, KeySource /*source*/) {
    fail(DLOP_UNSUPPORTED, "it cannot be captured in a graph, since replays would repeat its random numbers");
  }
  // Opens and closes a range for the device's profiler.
  virtual void begin_trace(const char* name) = 0;
  virtual void end_trace() noexcept = 0;

  // In stream order on the current device, aligned to 64 bytes. Under capture, the graph's own.
  virtual void* allocate(size_t bytes, void* stream) = 0;
  virtual void release(void* memory, void* stream) noexcept = 0;

  // Waits for the work queued so far.
  virtual void wait(void* /*stream*/) {}
  virtual void read_back(Launch& launch, const void* from, void* to, size_t bytes) = 0;
  virtual void zero(Launch& launch, void* memory, size_t bytes) = 0;
  // One shape and dtype, and no overlap. Any strides, and any alignment.
  virtual void copy(Launch& launch, const DLTensor& from, const DLTensor& to) = 0;
  // Sums over each dimension where `to` has size 1. One rank and float dtype, aligned; `to` is dense.
  // The result does not depend on the number of threads.
  virtual void sum(Launch& launch, const DLTensor& from, const DLTensor& to) = 0;

  // The first entry of a dense i32 or i64 vector that is not in [0, limit). With `is_indptr`, the first
  // that breaks a run that starts at 0, never falls, and ends at `limit`.
  virtual std::optional<IndexFault> find_index_fault(Launch& launch, const DLTensor& indices, int64_t limit,
                                                     bool is_indptr) = 0;

  // Whether a convolution of this dtype takes operands whose channels are last.
  virtual bool takes_channels_last(DLDataType /*dtype*/) const { return false; }

  // Requests are in the form that DlopServices describes.
  virtual std::unique_ptr<Plan<DlopGemm>> plan(Launch& launch, const DlopGemm& gemm) = 0;
  // The CPU needs none, since the host can read its scales.
  virtual std::unique_ptr<Plan<ScaledGemm>> plan_scaled(Launch& /*launch*/) {
    fail(DLOP_UNSUPPORTED, "this device takes no scales");
  }
  virtual std::unique_ptr<Plan<DlopConv>> plan(Launch& launch, const DlopConv& conv) = 0;
  virtual std::unique_ptr<Plan<DlopActivate>> plan(Launch& launch, const DlopActivate& activate) = 0;
};

Backend& cpu_backend();

// The CPU's own threads, for DlopOpResource's parallel_for: OpenMP, and one thread in a forked child.
// `count` is at least twice `grain`, and `threads` is as in Settings.
DlopStatus cpu_parallel_for(int threads, int64_t count, int64_t grain, DlopRangeBody body, void* context);

}  // namespace dlop::impl

// The export of a back end's module. It may throw Error, such as when there is no driver.
extern "C" __attribute__((visibility("default"))) dlop::impl::Backend* dlop_backend_entry();
