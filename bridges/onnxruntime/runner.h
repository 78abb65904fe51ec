#pragma once

#include <optional>
#include <vector>

#include "onnxruntime/services.h"

namespace dlop::bridge::ort {

class Node;

// A node's bound call, and what it knows from the last shapes. It serves one thread at a time.
class Runner {
 public:
  explicit Runner(Node& node);
  ~Runner() { free_scratch(); }
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  void run(OrtKernelContext& run);

 private:
  struct Input {
    DlopTensor tensor;
    size_t index;  // among the node's inputs
    std::vector<int64_t> shape;
  };
  struct Output {
    enum class Source { kNone, kGraph, kGraphOnDemand, kScratch };
    Source source = Source::kNone;
    const DlopParam* param = nullptr;
    size_t index = 0;  // among the node's outputs
    DlopTensor tensor{};
    std::vector<int64_t> shape;
  };

  // A `mut` input, and the output that is its new value.
  struct Written {
    size_t position;
    Output output;
  };

  void read_numbers(OrtKernelContext& run);
  void read_inputs(OrtKernelContext& run);
  void plan();
  bool is_named(const Output& output, int rank) const;
  void copy_written(bool verify);
  void* graph_output(const Output& output, const DLTensor& wanted, bool verify);
  void* scratch(const DLTensor& wanted);
  static DlopStatus allocate(void* self, int32_t output, DlopPart part, DLTensor* tensor);
  void free_scratch() noexcept;

  Node& node_;
  const OrtApi& api_;
  Services services_;
  host::Context context_;
  std::optional<host::BoundCall> call_;  // made by the first run, if the node has numbers among its inputs
  std::vector<int64_t> sizes_;           // those of the numbers that the plan depends on
  bool planned_ = false;
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  std::vector<Written> written_;
  std::vector<const DlopTensor*> input_list_;
  std::vector<const DlopTensor*> output_list_;
  std::vector<void*> scratch_;
  std::exception_ptr allocation_failure_;
  DlopArguments arguments_{};
};

}  // namespace dlop::bridge::ort
