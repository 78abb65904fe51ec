#pragma once

#include "base/dtype.h"
#include "fuser/matching.h"

namespace dlop::impl::fuser {

// All that a plan depends on. Shapes are not among it.
struct Configuration {
  DLDevice device{};
  std::vector<DLDataType> dtypes;  // for each input
  std::vector<uint8_t> wanted;     // likewise

  bool operator==(const Configuration&) const = default;
};

// Which nodes run, and which of them fuse.
class Plan {
 public:
  // With no `matcher`, nothing fuses.
  Plan(const Graph& graph, const Matcher* matcher, Configuration configuration);

  // Takes the attributes that the stages have now. False if some fusion does not hold for them.
  bool refresh_attributes() noexcept;

  const Configuration configuration;
  Grouping forward;
  Grouping backward;
  // What the unfused backward reads of the forward pass. Fusion changes nothing here, so that the two
  // directions need not know of each other.
  std::vector<Value> saved;
  // What it takes but, for these wanted gradients, does not read. Memory of the right size stands in.
  std::vector<Value> blanks;
  // The saved outputs that only unwanted gradients need. They are absent in both directions.
  std::vector<Value> omitted;
  std::vector<Gradient> results;    // for each input; the value is absent unless it is wanted
  std::vector<int32_t> readers[2];  // as in Demand, for each direction
  std::string obstacle;             // why there can be no backward step, if so

 private:
  Demand demand_;
};

}  // namespace dlop::impl::fuser
