#pragma once

#include <vector>

#include "registry/inference.h"

namespace dlop::impl {

// A bound call's own copy of its attributes, in the signature's order.
class Attributes {
 public:
  enum class Change { None, Harmless, Any };  // a harmless one leaves the tensors' types as they are

  // Takes `given` over the defaults. If it is refused, the old values stay.
  Change assign(const Op& op, const DlopAttr* given, int32_t count, Inference& inference);

  // The address changes with the values.
  const DlopAttr* data() const { return current_.attrs.data(); }

 private:
  struct Set {
    std::vector<AttrValue> values;
    std::vector<DlopAttr> attrs;
  };

  bool assigned_ = false;
  Set current_;
  Set spare_;
};

}  // namespace dlop::impl
