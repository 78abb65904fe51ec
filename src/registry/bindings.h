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
  };

  // Unbinds every name. Both arguments must last until the next reset.
  void reset(const Signature& signature, const DlopAttr* attrs, int32_t num_symbols);

  const Signature& signature() const { return *signature_; }
  const DlopAttr* attrs() const { return attrs_; }
  DimTable& table() { return table_; }
  const DimTable& table() const { return table_; }
  Binding& operator[](const Reference& variable) { return variables_[variable.index]; }

  bool is_bound(const Reference& reference) const {
    return reference.is_attr || variables_[reference.index].input >= 0;
  }
  // The items of a bound group or `each` name, or of a list of ints.
  std::span<const DlopDim> list(const Reference& reference) const;

  // May give kUnbound. `item` counts the tensors of a variadic param, for `each` names.
  DlopDim evaluate(int expr, int item = 0);

  // Refuses attributes and sizes that break a `where` clause. Clauses with unbound names are skipped.
  void check_attr_choices() const;
  void check_constraints();

  // The values that the expressions use: "H = 3, k = 2".
  std::string describe_names(std::initializer_list<int> exprs) const;

 private:
  DlopDim compute(const Expr& expr, int item);
  bool holds(const Constraint& constraint);
  void collect_names(int expr, std::vector<std::string>& names) const;

  const Signature* signature_ = nullptr;
  const DlopAttr* attrs_ = nullptr;
  DimTable table_;
  std::vector<Binding> variables_;
};

}  // namespace dlop::impl
