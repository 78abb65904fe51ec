// With DLOP_DEBUG defined, turns an index out of range into an error that names its tensor.
// IWYU pragma: private, include <dlop/plugin.hpp>
#ifndef DLOP_PLUGIN_BOUNDS_HPP_
#define DLOP_PLUGIN_BOUNDS_HPP_

#include <dlop/plugin/fit.hpp>
#include <dlop/plugin/half.hpp>

#ifdef DLOP_DEBUG
#include <mutex>
#include <string>
#include <vector>

namespace dlop::detail {

struct OutOfRange {
  const DlopTensor* tensor;  // that the view was made from, or null
  const void* data;
  bool is_written;
  int count;  // of the indices
  int rank;
  int64_t index[DLOP_MAX_RANK];
  int64_t sizes[DLOP_MAX_RANK];
};

// A call whose kernel is running. Its `context` is the op's signature.
class RunningCall {
 public:
  explicit RunningCall(const DlopCall* call) : call_(call) {
    const std::lock_guard lock(mutex);
    calls.push_back(call);
  }
  RunningCall(const RunningCall&) = delete;
  RunningCall& operator=(const RunningCall&) = delete;
  ~RunningCall() {
    const std::lock_guard lock(mutex);
    for (auto at = calls.begin(); at != calls.end(); ++at) {
      if (*at != call_) continue;
      calls.erase(at);
      break;
    }
  }

  // An argument that the view was made from, or else one that it lies in. Any thread of the call may ask.
  static std::string name_of(const OutOfRange& fault) {
    const std::lock_guard lock(mutex);
    for (const bool by_address : {false, true}) {
      for (auto call = calls.rbegin(); call != calls.rend(); ++call) {
        for (const bool is_output : {fault.is_written, !fault.is_written}) {
          const int32_t count = is_output ? (*call)->num_outputs : (*call)->num_inputs;
          for (int32_t at = 0; at < count; ++at) {
            const DlopTensor* tensor = (is_output ? (*call)->outputs : (*call)->inputs)[at];
            if (tensor && (by_address ? holds(*tensor, fault.data) : tensor == fault.tensor))
              return name_at(static_cast<const char*>((*call)->context), is_output ? kOutput : kInput, at,
                             count);
          }
        }
      }
    }
    return "the kernel's own memory";
  }

 private:
  static bool holds(const DlopTensor& tensor, const void* address) {
    if (tensor.format != DLOP_FORMAT_DENSE) {
      const auto in = [&](const DLTensor* part) { return part && holds(*part, address); };
      return in(tensor.values) || in(tensor.indices) || in(tensor.indptr);
    }
    return holds(tensor.dl, address);
  }

  static bool holds(const DLTensor& dl, const void* address) {
    uintptr_t low = reinterpret_cast<uintptr_t>(dl.data), high = low;
    for (int dim = 0; dim < dl.ndim; ++dim) {
      if (dl.shape[dim] == 0) return false;
      (dl.strides[dim] < 0 ? low : high) +=
          static_cast<uintptr_t>((dl.shape[dim] - 1) * dl.strides[dim] * (dl.dtype.bits / 8));
    }
    return low <= reinterpret_cast<uintptr_t>(address) && reinterpret_cast<uintptr_t>(address) <= high;
  }

  // Of the tensor at a position among the `count` of its role, whose lists all have one length.
  static std::string name_at(const char* signature, Kind role, int32_t at, int32_t count) {
    std::vector<std::pair<std::string, bool>> params;
    int32_t lists = 0;
    SignatureReader reader(signature);
    reader.start();
    for (Kind kind = reader.next(); kind != kEnd; kind = reader.next()) {
      if (!(kind & role)) continue;
      params.emplace_back(std::string(reader.name, static_cast<size_t>(reader.name_length)),
                          kind & kVariadic);
      lists += params.back().second;
    }
    const int32_t length = lists == 0 ? 1 : (count - static_cast<int32_t>(params.size())) / lists + 1;
    for (const auto& [name, is_list] : params) {
      if (at < (is_list ? length : 1)) return "'" + name + (is_list ? "[" + std::to_string(at) + "]'" : "'");
      at -= is_list ? length : 1;
    }
    return "an argument";
  }

  static inline std::mutex mutex;
  static inline std::vector<const DlopCall*> calls;
  const DlopCall* call_;
};

[[noreturn]] inline void fail_for(const OutOfRange& fault) {
  const auto list = [](const int64_t* numbers, int count) {
    std::string text;
    for (int i = 0; i < count; ++i) text += (i > 0 ? ", " : "") + std::to_string(numbers[i]);
    return text;
  };
  fail(DLOP_FAILED, "the index (%s) is out of range for a view of %s with the sizes [%s]",
       list(fault.index, fault.count).c_str(), RunningCall::name_of(fault).c_str(),
       list(fault.sizes, fault.rank).c_str());
}

#ifdef __CUDACC__
// A GPU's thread cannot throw. The first keeps its fault here, for check_launch, and all get a harmless
// element.
static __device__ OutOfRange fault_on_device;
static __device__ __align__(16) char harmless_element[16];
#endif

static DLOP_HOST_DEVICE inline void* refuse(const OutOfRange& fault) {
#ifdef __CUDA_ARCH__
  if (atomicCAS(&fault_on_device.rank, 0, fault.rank) == 0) fault_on_device = fault;
  return harmless_element;
#else
  fail_for(fault);
#endif
}

}  // namespace dlop::detail
#endif

#endif  // DLOP_PLUGIN_BOUNDS_HPP_
