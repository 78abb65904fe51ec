#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "onnxruntime/attributes.h"

namespace dlop::bridge::ort {

class Runner;

// A node of a session's graph. Its inputs are the op's, and its outputs are the op's that are not `saved`.
class Node {
 public:
  Node(const OrtApi& api, const OrtKernelInfo& info, const DlopOp& op, DLDeviceType platform);
  ~Node();

  // Any number of threads may call this at once.
  OrtStatus* compute(OrtKernelContext& run) noexcept;

 private:
  friend class Runner;

  // What the graph says of one of the node's outputs.
  enum class Declared { kUnnamed, kScalar, kOther };

  static Declared declared(const OrtApi& api, const OrtKernelInfo& info, size_t output);
  void run_on_spare(OrtKernelContext& run);

  const OrtApi& api_;
  const DlopOp& op_;
  const AttributeList attributes_;
  Owned<OrtAllocator> allocator_;
  DLDevice device_{};
  int64_t threads_ = 0;
  std::vector<DlopTensor> inputs_;  // with the flags and identities of those that are constant
  std::vector<Declared> outputs_;
  DlopRandomKey key_{};
  std::atomic<uint64_t> runners_ = 0;  // how many have been made

  // A session is usually run by one thread at a time, which takes no lock.
  std::unique_ptr<Runner> first_;
  std::atomic<bool> first_is_busy_ = false;
  std::mutex spares_mutex_;
  std::vector<std::unique_ptr<Runner>> spares_;
};

}  // namespace dlop::bridge::ort
