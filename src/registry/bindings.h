#pragma once

#include <span>
#include <string>
#include <vector>

#include "registry/dim_table.h"
#include "registry/signature.h"

namespace dlop::impl {

// The values that a signature's names have in one call, and the expressions over them. Its memory is
// reused from call to call.
class Bindings {
 public:
  struct Binding {
    int input = -1;  // the position of the tensor that bound it; -1 while it is unbound
    std::vector<DlopDim> dims;
    std::vector<size_t> ends;  // of each entry's dims, for an `each` name
  };

  // Unbinds every name. The signature and `attrs` must last until the next reset. An attribute that is None
  // is unbound. Bit i of `symbolic` is set if the ints of attribute i are DlopDims, and not plain numbers.
  void reset(const Signature& signature, const DlopAttr* attrs, int32_t num_symbols, size_t num_inputs = 0,
             uint64_t symbolic = 0);

  const Signature& signature() const { return *signature_; }
  const DlopAttr* attrs() const { return attrs_; }
  DimTable& table() { return table_; }
  const DimTable& table() const { return table_; }
  Binding& operator[](const Reference& variable) { return variables_[variable.index]; }

  bool is_bound(const Reference& reference) const {
    return reference.is_attr ? attrs_[reference.index].type != 0 : variables_[reference.index].input >= 0;
  }
  // The items of a bound group or `each` name, or of a list of ints. For an `each` group, those of one entry.
  std::span<const DlopDim> list(const Reference& reference, int item = 0) const;
  // The dims that entry `item` gave an `each` name.
  std::span<const DlopDim> entry(const Reference& reference, int item) const;

  // May give kUnbound. `item` counts the tensors of a variadic param, for `each` names.
  DlopDim evaluate(int expr, int item = 0);

  // Refuses attributes and sizes that break a `where` clause. Clauses with unbound names are skipped.
  void check_attr_choices() const;
  void check_constraints();

  // The values that the expressions use: "H = 3, k = 2".
  std::string describe_names(std::initializer_list<int> exprs) const;

 private:
  DlopDim as_size(int64_t value, int attr) const;
  DlopDim compute(const Expr& expr, int item);
  bool holds(const Constraint& constraint);
  void collect_names(int expr, std::vector<std::string>& names) const;

  const Signature* signature_ = nullptr;
  const DlopAttr* attrs_ = nullptr;
  size_t num_inputs_ = 0;
  uint64_t symbolic_ = 0;
  DimTable table_;
  std::vector<Binding> variables_;
};

}  // namespace dlop::impl
