#pragma once

#include <forward_list>
#include <span>
#include <vector>

#include "errors.h"

namespace dlop::python {

// Folds a value into a fingerprint.
inline uint64_t mix(uint64_t fingerprint, uint64_t value) {
  return (fingerprint ^ value) * 0x9e3779b97f4a7c15;
}

// Python values as an op's attributes, with the memory that those point to.
class Attributes {
 public:
  // `values` has an entry for each of the op's attributes, which is null if it was left out. Bit i of
  // `unknown` lets attribute i be None even if it is not optional.
  void read(const DlopOp& op, PyObject* const* values, uint64_t unknown = 0);
  // It ignores other names.
  void read(const DlopOp& op, const nb::dict& named, uint64_t unknown = 0);
  void clear();

  std::span<const DlopAttr> all() const { return attrs_; }
  uint64_t fingerprint() const { return fingerprint_; }

 private:
  DlopAttr convert(DlopAttrType type, nb::handle value);
  DlopAttr convert_list(DlopAttrType type, nb::handle value);

  std::vector<DlopAttr> attrs_;
  std::vector<nb::object> sequences_;
  std::forward_list<std::vector<int64_t>> ints_;
  std::forward_list<std::vector<double>> floats_;
  std::forward_list<std::vector<const char*>> strings_;
  uint64_t fingerprint_ = 0;
};

}  // namespace dlop::python
