// How a call's backward is wired to it, and what the call must keep for that. Positions count the forward's
// tensors, as in places.h.
#pragma once

#include <string>
#include <vector>

#include "rules/places.h"

namespace dlop::rules {

// For each input of `op`, the optional output that is the only reason to read its elements, or -1. Refuses
// a malformed dlop/plugin/only_for.h extension.
std::vector<int> only_for(const DlopOp& op);

// Its memory is reused from one assignment to the next.
class Wiring {
 public:
  // A tensor that the backward takes.
  struct Source {
    DlopWireRole role;
    int position;   // among the forward's inputs, or its outputs
    int param;      // the backward's
    bool optional;  // then a missing gradient stays absent; otherwise zeros stand in for it
  };

  // A tensor that the backward gives. It has the call's whole `...`, so the gradient of an input that was
  // broadcast remains to be summed.
  struct Target {
    int input;  // the position of the forward's input whose gradient it is
    int param;  // the backward's
  };

  Wiring() = default;
  Wiring(const DlopOp& form, int num_inputs) { assign(form, num_inputs); }
  // `form` need not have a backward.
  void assign(const DlopOp& form, int num_inputs);

  // Both are in the order of the backward's call.
  const std::vector<Source>& sources() const { return sources_; }
  const std::vector<Target>& targets() const { return targets_; }
  // For each of the backward's attributes, the index of the forward's.
  const std::vector<int>& attributes() const { return attributes_; }

  // Why the input at `position` can have no gradient, as in "it has no backward". Empty if it can.
  std::string obstacle(int position) const;

  // What becomes of a gradient that reaches an output.
  enum class Fate : uint8_t {
    Taken,    // the backward takes it
    Dropped,  // the output counts as a constant, as an index does
    // The output is saved, so only a second derivative reaches it. Dropping that would give a wrong number.
    Refused
  };
  Fate fate(int output) const;

  // The backward's DlopArguments::unwanted. `is_wanted(position)` tells if an input's gradient is.
  template <typename IsWanted>
  uint64_t unwanted(IsWanted is_wanted) const {
    uint64_t mask = optional_outputs_;
    for (const Target& target : targets_) {
      if (is_wanted(target.input)) mask &= ~(uint64_t{1} << target.param);
    }
    return mask;
  }

  // For each source, whether the backward then reads its elements. If not, the forward need not keep them:
  // any memory of that type will do.
  std::vector<bool> reads(uint64_t unwanted) const;

  bool takes(DlopWireRole role) const { return std::ranges::count(sources_, role, &Source::role) > 0; }

 private:
  const DlopOp* form_ = nullptr;
  std::vector<Source> sources_;
  std::vector<Target> targets_;
  std::vector<int> attributes_;
  uint64_t optional_outputs_ = 0;
};

}  // namespace dlop::rules
