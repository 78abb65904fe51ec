// A pipeline's two directions, unfused, as calls that read and write numbered values.
#pragma once

#include <deque>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "host/attributes.h"

namespace dlop::impl::fuser {

inline constexpr int32_t kMaxStages = 4096;

// A tensor that is written once. A view with its input's own shape is no new value, so it neither runs nor
// stands between two ops that could fuse.
using Value = int32_t;
inline constexpr Value kAbsent = -1;

// A value that is the gradient of `of`. It is summed to that one's shape before use, if it is larger.
struct Gradient {
  Value value = kAbsent;
  Value of = kAbsent;
};

// One call. Its lists follow the op's signature.
struct Node {
  const Op* op = nullptr;
  std::vector<DlopAttr> attrs;           // borrowed from the graph
  std::vector<const DlopAttr*> origins;  // for each of those: the stage's, or its default
  std::vector<Value> inputs;
  std::vector<Value> outputs;
  std::vector<Value> gradient_of;  // for each input; kAbsent unless it is a Gradient
  int32_t stage = 0;
  int32_t first_draw = 0;          // of the step's key
  const Fusion* fusion = nullptr;  // the one that made it, if any

  void add_attribute(const DlopAttr& origin, const char* name);
  // Takes the values that the stages have now.
  void refresh_attributes();

  const TensorSpec& output_spec(size_t output) const { return op->parsed->outputs[output]; }
  bool makes(size_t output) const;
  // Whether it has no work to do but to see memory under other shapes.
  bool only_views() const;
  // Whether it needs the input's elements, and not just its shape.
  bool reads(size_t input) const;

  std::string name() const;     // "library.op"
  std::string subject() const;  // for messages
};

// Why `op` cannot be a node, or null.
const char* unfit_for_pipeline(const Op& op);

class Graph {
 public:
  Graph(const DlopStage* stages, int32_t count);

  // Gives a stage other attributes. `Any` means that plans no longer hold, and `Harmless` that they may.
  Attributes::Change rebind(int32_t stage, const DlopAttr* attrs, int32_t num_attrs);

  int32_t num_inputs() const { return static_cast<int32_t>(input_names.size()); }

  // The inputs are the first values, and those of the forward pass follow.
  int32_t num_values = 0;
  std::vector<std::string> input_names;  // for messages
  std::vector<bool> written;             // for each input
  std::vector<DlopStepSource> sources;   // for each input and value of the forward pass
  int32_t draws = 0;

  std::vector<Node> forward;  // one for each stage
  std::vector<Value> outputs;

  std::vector<Node> backward;     // in the order that they run, without the stages that have none
  std::vector<Gradient> seeds;    // one for each output, and then any that are always zero
  std::vector<Gradient> results;  // for each input; its value is absent if no backward gives it

 private:
  void add_stage(const DlopStage& stage);
  void add_outputs(Node& node);
  void add_backward(const Node& stage, Value& chain, size_t& extra_outputs);

  std::deque<Attributes> attributes_;
  Inference inference_;
};

// The output that the next stage takes, or -1.
int chain_output(const Op& op);

}  // namespace dlop::impl::fuser
