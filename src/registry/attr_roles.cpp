// What a signature does with each attribute, which tells a framework whether it may change from run to run.
#include "registry/signature.h"

namespace dlop::impl {
namespace {

// Calls `visit(reference)` for each name in the expression, or `visit_length` for one inside `len`.
template <typename Visit>
void for_each_name(const Signature& signature, int index, Visit visit, Visit visit_length) {
  if (index < 0) return;
  const Expr& expr = signature.exprs[index];
  if (expr.kind != Expr::Kind::Number && expr.kind != Expr::Kind::Binary)
    (expr.kind == Expr::Kind::Length ? visit_length : visit)(expr.reference);
  for_each_name(signature, expr.left, visit, visit_length);
  for_each_name(signature, expr.right, visit, visit_length);
}

template <typename Visit>
void for_each_name(const Signature& signature, int index, Visit visit) {
  for_each_name(signature, index, visit, visit);
}

}  // namespace

void resolve_attr_roles(Signature& signature) {
  const auto mark = [&](uint32_t flag) {
    return [&signature, flag](const Reference& name) {
      if (!name.is_attr) return;
      AttrSpec& attr = signature.attrs[name.index];
      if (attr.has(DLOP_ATTR_PARAM_OPTIONAL))
        reject_signature(signature, name.name,
                         "an optional attribute cannot give a size, a dtype or an axis");
      attr.flags |= flag;
      attr.affects_tensors = true;
    };
  };
  for (const auto* specs : {&signature.inputs, &signature.outputs}) {
    for (const TensorSpec& spec : *specs) {
      // A list keeps its length while its items change.
      for_each_name(signature, spec.count, mark(DLOP_ATTR_PARAM_FIXED), mark(DLOP_ATTR_PARAM_SIZE));
      if (const int attr = spec.type_variable < 0 ? -1 : signature.type_variables[spec.type_variable].attr;
          attr >= 0)
        mark(DLOP_ATTR_PARAM_FIXED)({spec.dtype_text, true, attr});
      for (const DimSpec& dim : spec.dims) {
        mark(DLOP_ATTR_PARAM_SIZE)(dim.reference);
        for_each_name(signature, dim.expr, mark(DLOP_ATTR_PARAM_SIZE));
        for_each_name(signature, dim.axis, mark(DLOP_ATTR_PARAM_FIXED));
      }
    }
  }
  for (const Constraint& constraint : signature.constraints) {
    std::vector<Reference> names;
    for (const int side : {constraint.left, constraint.right})
      for_each_name(signature, side, [&](const Reference& name) { names.push_back(name); });
    if (std::ranges::all_of(names, &Reference::is_attr)) continue;
    for (const Reference& name : names) {
      if (name.is_attr) signature.attrs[name.index].affects_tensors = true;
    }
  }
  for (AttrSpec& attr : signature.attrs) {
    if (signature.needs_callback()) attr.flags |= DLOP_ATTR_PARAM_FIXED;
  }
}

}  // namespace dlop::impl
