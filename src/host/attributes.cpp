#include "host/attributes.h"

#include <fmt/ranges.h>

#include <array>
#include <cstring>

#include "base/error.h"

namespace dlop::impl {
namespace {

int position_of(const Op& op, const DlopAttr& attr, int given_at) {
  if (attr.name == nullptr) return given_at;
  for (int i = 0; i < op.num_attrs; ++i) {
    if (std::strcmp(op.attrs[i]->name, attr.name) == 0) return i;
  }
  if (op.num_attrs == 0) refuse("it takes no attributes; got {:?}", attr.name);
  std::vector<std::string_view> names;
  for (const AttrSpec& spec : op.parsed->attrs) names.emplace_back(spec.name);
  refuse("it has no attribute {:?}; it has: {}", attr.name, fmt::join(names, ", "));
}

}  // namespace

Attributes::Change Attributes::assign(const Op& op, const DlopAttr* given, int32_t count,
                                      Inference& inference) {
  if (count < 0 || (count > 0 && given == nullptr))
    refuse("its list of {} attributes is null or negative", count);
  std::array<const DlopAttr*, kMaxParams> chosen;
  std::fill_n(chosen.begin(), op.num_attrs, nullptr);
  for (int i = 0; i < count; ++i) {
    const int at = position_of(op, given[i], i);
    if (at >= op.num_attrs) refuse("it takes at most {} attributes; got {}", op.num_attrs, count);
    if (chosen[at] != nullptr) refuse("attribute '{}' is given twice", op.attrs[at]->name);
    chosen[at] = &given[i];
  }

  Change change = assigned_ ? Change::None : Change::Any;
  for (int i = 0; i < op.num_attrs; ++i) {
    const DlopAttrParam& param = *op.attrs[i];
    if (chosen[i] == nullptr) chosen[i] = param.default_value;
    if (chosen[i] == nullptr)
      refuse("attribute '{}' is missing; it must be {}", param.name, attr_type_name(param.type));
    if (assigned_ && !current_.values[i].holds(*chosen[i])) {
      change = std::max(change, op.parsed->attrs[i].affects_tensors ? Change::Any : Change::Harmless);
    }
  }
  if (change == Change::None) return change;

  spare_.values.resize(op.num_attrs);
  spare_.attrs.resize(op.num_attrs);
  for (int i = 0; i < op.num_attrs; ++i) {
    const bool is_none = chosen[i]->type == 0 && op.parsed->attrs[i].has(DLOP_ATTR_PARAM_OPTIONAL);
    spare_.values[i].assign(op.attrs[i]->name, is_none ? 0 : op.attrs[i]->type, *chosen[i]);
    spare_.attrs[i] = spare_.values[i].get();
  }
  // Forms may differ in their constraints, so with several the check waits for the inputs.
  if (op.next_form == nullptr) inference.check_attrs(op, spare_.attrs.data());
  std::swap(current_, spare_);
  assigned_ = true;
  return change;
}

}  // namespace dlop::impl
