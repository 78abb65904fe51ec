// How a call's backward or tangent op is wired to it, and what the call must keep for that.
//
// Positions count the forward's tensors, as in places.h. Its results are its outputs, and then the new value
// of each tensor that is `mut`, in the inputs' order.
#pragma once

#include <string>
#include <vector>

#include "rules/places.h"

namespace dlop::rules {

// For each input of `op`, a bit for each of the optional outputs that are the only reasons to read its
// elements; 0 if it is always read. A body shows that, and any other op says it through
// dlop/plugin/only_for.h. Refuses a malformed extension.
std::vector<uint64_t> only_for(const DlopOp& op);

enum class Direction : uint8_t { Backward, Tangent };

// "The derivative" is the backward or the tangent op. Memory is reused from one assignment to the next.
class Wiring {
 public:
  // A tensor that the derivative takes.
  struct Source {
    DlopWireRole role;
    int position;   // among the forward's inputs, or its results
    int param;      // the derivative's
    bool optional;  // then a missing gradient or tangent stays absent; otherwise zeros stand in for it
  };

  // A tensor that the derivative gives. It has the call's whole `...`, so the gradient of an input that was
  // broadcast remains to be summed.
  struct Target {
    int position;  // of the input whose gradient it is, or of the result whose tangent it is
    int param;     // the derivative's
  };

  Wiring() = default;
  Wiring(const DlopOp& form, int num_inputs, int num_outputs, Direction direction = Direction::Backward) {
    assign(form, num_inputs, num_outputs, direction);
  }
  // `form` need not have the derivative.
  void assign(const DlopOp& form, int num_inputs, int num_outputs, Direction direction = Direction::Backward);

  // Both are in the order of the derivative's call.
  const std::vector<Source>& sources() const { return sources_; }
  const std::vector<Target>& targets() const { return targets_; }
  // For each of the derivative's attributes, the index of the forward's.
  const std::vector<int>& attributes() const { return attributes_; }
  // For each result after the outputs, the position of its input.
  const std::vector<int>& written() const { return written_; }

  // Why nothing can be differentiated with respect to this input, as in "it has no backward". Empty if it
  // can.
  std::string obstacle(int position) const;

  // What becomes of the derivative through a result.
  enum class Fate : uint8_t {
    Taken,    // the backward takes its gradient, or the tangent op gives its tangent
    Dropped,  // it counts as a constant, as an index does
    Refused   // it is no constant, so dropping it would give a wrong number
  };
  Fate fate(int result) const;

  // The derivative's DlopArguments::unwanted. `is_wanted(position)` tells if a target is.
  template <typename IsWanted>
  uint64_t unwanted(IsWanted is_wanted) const {
    uint64_t mask = optional_outputs_;
    for (const Target& target : targets_) {
      if (is_wanted(target.position)) mask &= ~(uint64_t{1} << target.param);
    }
    return mask;
  }

  // For each source, whether the derivative then reads its elements. If not, the forward need not keep them:
  // any memory of that type will do.
  std::vector<bool> reads(uint64_t unwanted) const;

  bool takes(DlopWireRole role) const { return std::ranges::count(sources_, role, &Source::role) > 0; }

 private:
  // Between a result's positions, and its index as DlopWire has it.
  Positions results_of(int index) const;
  int index_of(int result) const;

  const DlopOp* form_ = nullptr;
  const DlopOp* derivative_ = nullptr;
  Direction direction_ = Direction::Backward;
  Places inputs_;
  Places outputs_;
  std::vector<Source> sources_;
  std::vector<Target> targets_;
  std::vector<int> attributes_;
  std::vector<int> written_;
  uint64_t optional_outputs_ = 0;
};

}  // namespace dlop::rules
