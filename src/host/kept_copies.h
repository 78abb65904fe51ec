#pragma once

#include <list>
#include <span>

#include "backend/backend.h"
#include "host/slot.h"

namespace dlop::impl {

// What a back end has made from a bound call's vouched inputs, such as packed weights. A helper sees only
// addresses, so an operand counts as vouched for if it lies within such an input.
class KeptCopies {
 public:
  // As Launch::kept_copy, during a run on `slots`.
  KeptCopy* find(std::span<const Slot> slots, const DLTensor& operand);
  void clear() { inputs_.clear(); }

 private:
  struct Part {
    int64_t offset;  // in bytes, from the input's first element
    View layout;
    KeptCopy copy;
  };
  struct Input {
    int position;
    uint64_t identity;
    uint64_t version;
    View layout;
    std::list<Part> parts;
    int64_t bytes = 0;  // of all the parts
  };

  Input& entry_for(const Slot& slot);

  std::list<Input> inputs_;  // the latest that each position has had
};

}  // namespace dlop::impl
