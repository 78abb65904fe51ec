#include <fmt/format.h>

#include <array>
#include <numeric>

#include "base/dtype.h"
#include "registry/signature.h"

namespace dlop::impl {
namespace {

using Dim = DimSpec::Kind;

class Resolver {
 public:
  explicit Resolver(Signature& signature) : s_(signature) {}

  void resolve() {
    for (size_t i = 0; i < s_.attrs.size(); ++i) {
      if (s_.attrs[i].type == DLOP_ATTR_DTYPE) s_.type_variables[type_variable(s_.attrs[i].name)].attr = i;
    }
    for (TensorSpec& input : s_.inputs) bind_names(input);
    for (TensorSpec& input : s_.inputs) resolve_input(input);
    resolve_lists();
    order_inputs();
    for (Constraint& constraint : s_.constraints) resolve_constraint(constraint);
    for (TensorSpec& output : s_.outputs) resolve_output(output);
    for (size_t i = 0; i < s_.type_variables.size(); ++i) {
      TypeVariable& variable = s_.type_variables[i];
      if (variable.attr < 0 && !binder_of_type(i, /*required=*/false)) {
        reject(variable.name, "no input has the type variable '{}'", variable.name);
      }
      if (variable.allowed.empty()) variable.allowed.assign(all_dtypes().begin(), all_dtypes().end());
    }
  }

 private:
  // Where an expression stands, which decides the names that it may use.
  struct Place {
    bool may_be_absent;     // what it belongs to is skipped if an optional input's name is unbound
    bool variadic = false;  // in a list's shape
    bool counted = false;   // in that of a list whose length is not the inputs'
    bool attrs_only = false;
  };

  template <typename... Args>
  [[noreturn]] void reject(std::string_view where, fmt::format_string<Args...> why, Args&&... args) const {
    reject_signature(s_, where, fmt::format(why, std::forward<Args>(args)...));
  }

  int type_variable(std::string_view name) {
    if (index_of(s_.type_variables, name) < 0) s_.type_variables.push_back({name});
    return index_of(s_.type_variables, name);
  }

  bool binder_of_type(int variable, bool required) const {
    return std::ranges::any_of(s_.inputs, [&](const TensorSpec& input) {
      return input.type_variable == variable && !(required && input.has(DLOP_PARAM_OPTIONAL));
    });
  }

  void resolve_dtype(TensorSpec& spec) {
    const std::string_view name = spec.dtype_text;
    const int attr = index_of(s_.attrs, name);
    if (spec.dtype_by_callback) return;
    if (const auto fixed = dtype_from_name(name)) {
      spec.dtype = *fixed;
    } else if (attr >= 0 ? s_.attrs[attr].type == DLOP_ATTR_DTYPE : name[0] >= 'A' && name[0] <= 'Z') {
      spec.type_variable = type_variable(name);
    } else {
      reject(name, "expected a dtype ({}), a type variable with a capital, or a dtype attribute, got '{}'",
             describe(all_dtypes()), name);
    }
  }

  void declare(Reference& reference, Variable::Kind kind, bool always_bound) {
    const std::string_view name = reference.name;
    if (index_of(s_.attrs, name) >= 0) reject(name, "'{}' is already an attribute", name);
    if (index_of(s_.variables, name) < 0) s_.variables.push_back({name, kind});
    reference.index = index_of(s_.variables, name);
    Variable& variable = s_.variables[reference.index];
    if (variable.kind != kind) {
      const bool in_list = std::ranges::any_of(std::array{variable.kind, kind}, [](auto each) {
        return each == Variable::Kind::Each || each == Variable::Kind::EachGroup;
      });
      reject(name, "'{}' is used for two kinds of dimension{}", name,
             in_list ? "; to share it entry by entry, every input that has it must be a list and say 'each'"
                     : "");
    }
    variable.always_bound |= always_bound;
  }

  void bind_names(TensorSpec& input) {
    const bool required = !input.has(DLOP_PARAM_OPTIONAL);
    for (DimSpec& dim : input.dims) {
      if (dim.kind == Dim::Computed) {
        const Expr& expr = s_.exprs[dim.expr];
        if (expr.kind != Expr::Kind::Name || index_of(s_.attrs, expr.reference.name) >= 0) continue;
        dim.kind = Dim::Size;
        dim.reference = expr.reference;
        declare(dim.reference, Variable::Kind::Size, required);
      } else if (dim.kind == Dim::Group && index_of(s_.attrs, dim.reference.name) < 0) {
        declare(dim.reference, Variable::Kind::Group, required);
      } else if (dim.kind == Dim::Each || dim.kind == Dim::EachGroup) {
        if (!input.has(DLOP_PARAM_VARIADIC)) reject(dim.text, "'each' belongs in a variadic input");
        declare(dim.reference, dim.kind == Dim::Each ? Variable::Kind::Each : Variable::Kind::EachGroup,
                true);
      }
    }
  }

  void resolve_lists() {
    const auto is_list = [](const TensorSpec& spec) { return spec.has(DLOP_PARAM_VARIADIC); };
    const bool may_be_empty =
        std::ranges::count_if(s_.inputs, is_list) > 1 ||
        std::ranges::any_of(s_.inputs, [](auto& x) { return x.has(DLOP_PARAM_MAY_BE_EMPTY); });
    for (TensorSpec& input : s_.inputs)
      input.flags |= is_list(input) && may_be_empty ? DLOP_PARAM_MAY_BE_EMPTY : 0;
    const auto first = std::ranges::find_if(s_.outputs, is_list);
    const auto length_of = [&](const TensorSpec& list) {
      return list.count < 0 ? "" : s_.exprs[list.count].text;
    };
    for (TensorSpec& output : s_.outputs | std::views::filter(is_list)) {
      if (length_of(output) != length_of(*first))
        reject(output.type_text, "all lists of outputs must have one length, written the same way");
      if (output.count >= 0) {
        resolve_expr(output.count, {.may_be_absent = false, .attrs_only = true});
      } else if (!s_.variadic()) {
        reject(
            output.type_text,
            "a variadic output needs a variadic input, whose count it takes, or a count of its own: '+(n)'");
      } else if (may_be_empty) {
        output.flags |= DLOP_PARAM_MAY_BE_EMPTY;
      }
    }
  }

  // Returns the variable, or null for an attribute.
  const Variable* look_up(Reference& reference, Place place) {
    const std::string_view name = reference.name;
    reference.index = index_of(s_.attrs, name);
    reference.is_attr = reference.index >= 0;
    if (reference.is_attr) return nullptr;
    reference.index = index_of(s_.variables, name);
    if (reference.index < 0)
      reject(name, "'{}' is not an attribute, and no input has it alone as a dimension", name);
    const Variable& variable = s_.variables[reference.index];
    if (place.attrs_only) reject(name, "the length of a list may use only attributes; got '{}'", name);
    if (variable.kind == Variable::Kind::EachGroup && (!place.variadic || place.counted))
      reject(name, "'{}' differs from entry to entry, so only a list as long as the inputs' may use it",
             name);
    if (variable.kind == Variable::Kind::DataDependent) {
      reject(name, "the data-dependent size '{}' can only stand alone", name);
    }
    if (!variable.always_bound && !place.may_be_absent) {
      reject(name, "only an optional input binds '{}', so a required output cannot use it", name);
    }
    return &variable;
  }

  void resolve_list(Reference& reference, Place place, bool any_items) {
    const Variable* variable = look_up(reference, place);
    const DlopAttrType type = variable ? 0 : s_.attrs[reference.index].type;
    if (variable ? variable->kind == Variable::Kind::Size
                 : type != DLOP_ATTR_INTS && !(any_items && type > DLOP_ATTR_INTS)) {
      reject(reference.name, "'{}' is not a group or a list of ints", reference.name);
    }
  }

  void resolve_expr(int index, Place place) {
    Expr& expr = s_.exprs[index];
    if (expr.kind == Expr::Kind::Number) {
      if (expr.real) reject(expr.text, "a size must be an integer, got '{}'", expr.text);
    } else if (expr.kind == Expr::Kind::Binary) {
      resolve_expr(expr.left, place);
      resolve_expr(expr.right, place);
    } else if (expr.kind != Expr::Kind::Name) {
      resolve_list(expr.reference, place, expr.kind == Expr::Kind::Length);
    } else if (const Variable* variable = look_up(expr.reference, place)) {
      if (variable->kind == Variable::Kind::Group || variable->kind == Variable::Kind::EachGroup ||
          (variable->kind == Variable::Kind::Each && (!place.variadic || place.counted))) {
        reject(expr.text, "'{0}' is several sizes; write sum({0}), prod({0}), len({0}) or {0}[0]", expr.text);
      }
    } else if (const DlopAttrType type = s_.attrs[expr.reference.index].type;
               type != DLOP_ATTR_INT && type != DLOP_ATTR_BOOL &&
               !(type == DLOP_ATTR_INTS && place.variadic)) {
      reject(expr.text, "a size cannot use '{}', which is a {}", expr.text, attr_type_name(type));
    }
  }

  void resolve_constraint(Constraint& constraint) {
    for (auto [side, other] :
         {std::pair(constraint.left, constraint.right), {constraint.right, constraint.left}}) {
      Expr& expr = s_.exprs[side];
      const int attr = expr.kind == Expr::Kind::Name ? index_of(s_.attrs, expr.reference.name) : -1;
      if (attr < 0 || s_.attrs[attr].type != DLOP_ATTR_FLOAT) continue;
      if (s_.exprs[other].kind != Expr::Kind::Number) {
        reject(s_.exprs[other].text, "the float '{}' can only be compared with a number", expr.text);
      }
      look_up(expr.reference, {true});
      constraint.on_float = true;
      return;
    }
    resolve_expr(constraint.left, {true});
    resolve_expr(constraint.right, {true});
  }

  void check_tensor(const TensorSpec& spec) const {
    const auto sizes =
        std::ranges::count_if(spec.dims, [](auto& dim) { return dim.kind != Dim::Batch && !dim.is_group(); });
    if (sizes > DLOP_MAX_RANK)
      reject(spec.type_text, "a tensor may have {} dimensions at most", DLOP_MAX_RANK);
    if (spec.format == DLOP_FORMAT_DENSE) return;
    if (spec.has(DLOP_PARAM_BATCHED | DLOP_PARAM_MUT | DLOP_PARAM_DATA_DEPENDENT)) {
      reject(spec.type_text, "a sparse tensor cannot be mut, or have '...' or a data-dependent size");
    }
    if (spec.shape_by_callback) return;
    if (spec.format == DLOP_FORMAT_CSR && (sizes != 2 || spec.dims.size() != 2)) {
      reject(spec.type_text, "a csr tensor has two dimensions");
    }
    if (sizes == 0) reject(spec.type_text, "a row_sparse tensor needs a dimension for its rows");
  }

  void resolve_input(TensorSpec& input) {
    resolve_dtype(input);
    bool has_axis = false;
    for (DimSpec& dim : input.dims) {
      if (dim.kind == Dim::Computed) resolve_expr(dim.expr, {true, input.has(DLOP_PARAM_VARIADIC)});
      if (dim.kind == Dim::Group) resolve_list(dim.reference, {true}, false);
      if (dim.axis < 0) continue;
      if (has_axis || input.has(DLOP_PARAM_BATCHED))
        reject(dim.text, "a shape may have one '@', and none beside '...'");
      has_axis = true;
      resolve_expr(dim.axis, {true});
      const Expr& axis = s_.exprs[dim.axis];
      if (axis.kind != Expr::Kind::Number && !axis.reference.is_attr) {
        reject(axis.text, "an axis must be a number or an attribute");
      }
    }
    check_tensor(input);
  }

  // Whether no two dimensions of unknown length stand on one side of the input's `@`.
  static bool can_match(const TensorSpec& input, const std::vector<bool>& known) {
    int unknown = 0;
    for (const DimSpec& dim : input.dims) {
      if (dim.axis >= 0) unknown = 0;
      unknown +=
          dim.kind == Dim::Batch || (dim.is_group() && !dim.reference.is_attr && !known[dim.reference.index]);
      if (unknown > 1) return false;
    }
    return true;
  }

  void order_inputs() {
    std::vector<bool> known(s_.variables.size());
    std::vector<int> waiting(s_.inputs.size());
    std::iota(waiting.begin(), waiting.end(), 0);
    while (!waiting.empty()) {
      const auto next = std::ranges::find_if(waiting, [&](int i) { return can_match(s_.inputs[i], known); });
      if (next == waiting.end()) {
        reject(s_.inputs[waiting[0]].type_text, "the lengths of this shape's groups cannot be told apart");
      }
      const TensorSpec& input = s_.inputs[*next];
      for (const DimSpec& dim : input.dims) {
        if (dim.is_group() && !dim.reference.is_attr && !input.has(DLOP_PARAM_OPTIONAL)) {
          known[dim.reference.index] = true;
        }
      }
      s_.match_order.push_back(*next);
      waiting.erase(next);
    }
  }

  void resolve_output_dim(TensorSpec& output, DimSpec& dim) {
    const Place place{output.has(DLOP_PARAM_OPTIONAL), output.has(DLOP_PARAM_VARIADIC), output.count >= 0};
    if (dim.kind == Dim::Group) return resolve_list(dim.reference, place, false);
    if (dim.kind == Dim::Batch) return;
    const Reference& alone = s_.exprs[dim.expr].reference;
    const int earlier = s_.exprs[dim.expr].kind == Expr::Kind::Name ? index_of(s_.variables, alone.name) : -1;
    if (dim.kind == Dim::DataDependent) {
      resolve_expr(dim.expr, place);
      if (index_of(s_.variables, dim.reference.name) >= 0) {
        reject(dim.text, "'{}' is already a dimension", dim.reference.name);
      }
      declare(dim.reference, Variable::Kind::DataDependent, true);
    } else if (earlier >= 0 && s_.variables[earlier].kind == Variable::Kind::DataDependent) {
      dim.kind = Dim::Size;
      dim.reference = {alone.name, false, earlier};
    } else {
      return resolve_expr(dim.expr, place);
    }
    if (output.has(DLOP_PARAM_DATA_DEPENDENT | DLOP_PARAM_VARIADIC | DLOP_PARAM_BATCHED)) {
      reject(dim.text, "an output may have one data-dependent size, and none if it is variadic or has '...'");
    }
    output.flags |= DLOP_PARAM_DATA_DEPENDENT;
  }

  void resolve_output(TensorSpec& output) {
    resolve_dtype(output);
    if (output.type_variable >= 0 && s_.type_variables[output.type_variable].attr < 0 &&
        !binder_of_type(output.type_variable, !output.has(DLOP_PARAM_OPTIONAL))) {
      reject(output.dtype_text, "no required input has the type variable '{}'", output.dtype_text);
    }
    for (DimSpec& dim : output.dims) resolve_output_dim(output, dim);
    check_tensor(output);
    if (output.has(DLOP_PARAM_BATCHED | DLOP_PARAM_SUMMED) &&
        std::ranges::none_of(s_.inputs, [](auto& input) { return input.has(DLOP_PARAM_BATCHED); })) {
      reject(output.type_text, "no input has '...'");
    }
    if (output.has(DLOP_PARAM_BATCHED) && output.has(DLOP_PARAM_SUMMED)) {
      reject(output.type_text, "a sum over '...' cannot have '...' itself");
    }
    if (!output.alias_name.empty()) resolve_alias(output);
  }

  void resolve_alias(TensorSpec& output) {
    const std::string_view name = output.alias_name;
    output.alias = index_of(s_.inputs, name);
    if (output.alias < 0) reject(name, "there is no input '{}'", name);
    const TensorSpec& input = s_.inputs[output.alias];
    if (input.format != DLOP_FORMAT_DENSE || output.format != DLOP_FORMAT_DENSE ||
        ((input.flags | output.flags) & (DLOP_PARAM_VARIADIC | DLOP_PARAM_DATA_DEPENDENT)) != 0) {
      reject(name, "sparse, variadic and data-dependent tensors cannot share a buffer");
    }
    if (output.has(DLOP_PARAM_VIEWS) && input.has(DLOP_PARAM_OPTIONAL)) {
      reject(name, "a view needs a required input");
    }
    if (output.has(DLOP_PARAM_REUSES) && input.has(DLOP_PARAM_MUT)) {
      reject(name, "an output cannot reuse '{}', which the op writes", name);
    }
    for (const TensorSpec& other : s_.outputs) {
      if (&other != &output && other.alias == output.alias &&
          ((other.flags | output.flags) & DLOP_PARAM_REUSES) != 0) {
        reject(name, "'{}' and '{}' cannot both have the buffer of '{}'", other.name, output.name, name);
      }
    }
  }

  Signature& s_;
};

}  // namespace

void resolve_signature(Signature& signature) {
  Resolver(signature).resolve();
  resolve_claims(signature);
  resolve_attr_roles(signature);
}

}  // namespace dlop::impl
