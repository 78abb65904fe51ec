// A parsed signature. docs/signatures.md defines the language.
#pragma once

#include <dlop/host.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "registry/attr_value.h"
#include "rules/places.h"

namespace dlop::impl {

inline constexpr size_t kMaxSignatureBytes = 16384;
inline constexpr int kMaxExpressionDepth = 64;
inline constexpr size_t kMaxParams = 64;  // of each kind, so that a mask of 64 bits covers them

// What a name in a shape or a constraint stands for.
struct Reference {
  std::string_view name;
  bool is_attr = false;
  int index = -1;  // into `attrs` or `variables`
};

struct Expr {
  enum class Kind { Number, Name, Item, Length, Product, Sum, Binary };
  Kind kind = Kind::Number;
  std::string_view text;
  int64_t number = 0;          // a Number's value, or an Item's position
  std::optional<double> real;  // for a literal that is no integer, which can only bound a float attribute
  Reference reference;
  DlopDimOp op = 0;
  int left = -1;  // indices into `exprs`
  int right = -1;
  int depth = 1;
};

// A name that inputs bind to sizes.
struct Variable {
  enum class Kind { Size, Group, Each, EachGroup, DataDependent };
  std::string_view name;
  Kind kind;
  bool always_bound = false;  // by a required input
};

struct DimSpec {
  enum class Kind { Any, Size, Computed, Batch, Group, Each, EachGroup, DataDependent };
  Kind kind = Kind::Any;
  std::string_view text;
  Reference reference;  // of all but Any, Computed and Batch
  int expr = -1;        // a Computed size, or the bound of a DataDependent one
  int axis = -1;        // the expression after `@`

  bool is_group() const { return kind == Kind::Group || kind == Kind::EachGroup; }
};

struct TensorSpec {
  std::string name;
  std::string_view type_text;
  DlopFormat format = DLOP_FORMAT_DENSE;
  uint32_t flags = 0;  // DLOP_PARAM_*
  std::string_view dtype_text;
  DLDataType dtype{};      // if it is fixed
  int type_variable = -1;  // if it is not
  bool dtype_by_callback = false;
  bool shape_by_callback = false;
  std::vector<DimSpec> dims;
  std::string_view alias_name;
  int alias = -1;
  int count = -1;  // the expression that gives a list's length
  std::string_view like_name;
  int like = -1;           // the input whose memory order an output takes
  std::vector<int> order;  // of the dimensions after any `...`, outermost first; empty if none is declared
  std::string_view order_text;
  std::vector<std::string_view> for_names;
  uint64_t wanted_for = 0;  // as in DlopParam

  bool has(uint32_t flag) const { return (flags & flag) != 0; }
};

struct TypeVariable {
  std::string_view name;
  std::vector<DLDataType> allowed;
  int attr = -1;          // the dtype attribute that sets it, if any
  bool autocast = false;  // its inputs may be rounded down
};

struct AttrSpec {
  std::string name;
  DlopAttrType type = 0;
  std::optional<AttrValue> default_value;
  std::vector<std::string> choices;  // of a str; empty if any will do
  uint32_t flags = 0;                // DLOP_ATTR_PARAM_*
  bool affects_tensors = false;      // another value may change which tensors fit, or the outputs' types

  bool has(uint32_t flag) const { return (flags & flag) != 0; }
};

struct Constraint {
  std::string_view text;
  DlopDimOp op;
  int left;
  int right;
  bool on_float = false;  // one side is a float attribute, and the other a literal
};

// A `shard` clause.
struct Shard {
  Reference dimension;
  std::vector<std::string_view> once;  // names of tensors
};

// The string views in it point into `text`, so it stays where it was made.
struct Signature {
  std::string text;
  std::string name;
  std::vector<TensorSpec> inputs;
  std::deque<AttrSpec> attrs;  // a deque, since default values point at their names
  std::vector<TensorSpec> outputs;
  std::vector<Expr> exprs;
  std::vector<Variable> variables;
  std::vector<TypeVariable> type_variables;
  std::vector<Constraint> constraints;
  std::vector<std::string_view> autocast;  // names of type variables
  std::vector<Shard> shards;
  // An order of the inputs in which the length of every group can be told.
  std::vector<int> match_order;

  bool variadic() const {
    return std::ranges::any_of(inputs, [](auto& input) { return input.has(DLOP_PARAM_VARIADIC); });
  }
  // Whether `dim` is this name alone.
  bool is_named(const DimSpec& dim, std::string_view name) const {
    return dim.expr >= 0 && dim.kind != DimSpec::Kind::DataDependent &&
           exprs[dim.expr].kind == Expr::Kind::Name && exprs[dim.expr].reference.name == name;
  }
  bool needs_callback() const {
    return std::ranges::any_of(
        outputs, [](auto& output) { return output.dtype_by_callback || output.shape_by_callback; });
  }
};

// The index of the item with this name, or -1.
template <typename Items>
int index_of(const Items& items, std::string_view name) {
  const auto found = std::ranges::find_if(items, [&](const auto& item) { return item.name == name; });
  return found == items.end() ? -1 : static_cast<int>(found - items.begin());
}

// For a call with `count` tensors in all among these params.
inline rules::Places places_of(const std::vector<TensorSpec>& specs, size_t count) {
  uint64_t lists = 0;
  for (size_t i = 0; i < specs.size(); ++i) lists |= uint64_t{specs[i].has(DLOP_PARAM_VARIADIC)} << i;
  return {lists, specs.size(), count};
}
// The param of such a call's tensor number `position`.
inline const TensorSpec& spec_at(const std::vector<TensorSpec>& specs, size_t position, size_t count) {
  return specs[places_of(specs, count).index(position)];
}
// Its name in messages: "x", or "xs[2]".
std::string name_at(const std::vector<TensorSpec>& specs, size_t position, size_t count);

const char* format_name(DlopFormat format);  // null if unknown
bool is_identifier(std::string_view text);

// Refuses a malformed signature, with a message that shows the place.
std::unique_ptr<const Signature> parse_signature(const char* text);

// The second half of parsing: ties names to what they stand for, and checks the rules between parts.
void resolve_signature(Signature& signature);

// Parts of that, which run once the names are resolved: what the signature promises of the op, and the roles
// of its attributes.
void resolve_claims(Signature& signature);
void resolve_attr_roles(Signature& signature);

// Refuses the signature because of `where`, which is a part of its text.
[[noreturn]] void reject_signature(const Signature& signature, std::string_view where, std::string_view why);

}  // namespace dlop::impl
