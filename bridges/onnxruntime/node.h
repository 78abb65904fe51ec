#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "onnxruntime/attributes.h"
#include "onnxruntime/copier.h"
#include "onnxruntime/schema.h"

namespace dlop::bridge::ort {

class Runner;

// A node of a session's graph.
class Node {
 public:
  Node(const OrtApi& api, const OrtKernelInfo& info, const Schema& schema, DLDeviceType platform);
  ~Node();

  // Any number of threads may call this at once.
  OrtStatus* compute(OrtKernelContext& run) noexcept;

 private:
  friend class Runner;

  // What the graph says of one of the node's outputs.
  enum class Declared { kUnnamed, kScalar, kOther };

  struct Input {
    DlopTensor tensor;  // with its flags, and an identity if it is constant
    size_t index;       // among the node's inputs, or kNowhere
  };
  // An attribute that is an input of the node.
  struct Number {
    const DlopAttrParam* param;
    size_t index;
  };

  void find_numbers(const OrtKernelInfo& info, const Schema& schema, size_t count);
  void find_inputs(const OrtKernelInfo& info, const Schema& schema, size_t count);
  static Declared declared(const OrtApi& api, const OrtKernelInfo& info, size_t output);
  void run_on_spare(OrtKernelContext& run);

  const OrtApi& api_;
  const DlopOp& op_;
  const Attributes attributes_;
  Owned<OrtAllocator> allocator_;
  DLDevice device_{};
  int64_t threads_ = 0;
  std::vector<Number> numbers_;
  std::vector<Input> inputs_;     // by position in the call
  std::optional<Copier> copier_;  // if the op writes an input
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
