#pragma once

#include "shim.h"

namespace dlop::torch {

// An op's attributes, taken from the dispatcher's stack. Its memory is kept from call to call.
class Attributes {
 public:
  // `stack` has one value for each attribute of `op`.
  void read(const DlopOp& op, const Boxed* stack);
  const std::vector<DlopAttr>& all() const { return attrs_; }
  // Refuses the values that PyTorch can pass and a DlopAttr cannot hold.
  void validate(const DlopOp& op) const;

 private:
  struct Value {
    std::vector<int64_t> ints;
    std::vector<double> floats;
    std::vector<std::string> strings;
    std::vector<const char*> texts;
  };

  static DlopAttr unbox(DlopAttrType type, Boxed boxed, Value& value);

  std::vector<DlopAttr> attrs_;
  std::vector<Value> values_;
};

}  // namespace dlop::torch
