// The steps by which a failing call is made smaller.
#include <set>

#include "check/calls/generator.h"

namespace dlop::impl::check {
namespace {

// Every small size, some that leave a vector loop the same tail, and ever shorter steps down from this one.
std::set<int64_t> sizes_below(int64_t size) {
  std::set<int64_t> sizes;
  for (int64_t less = 0; less < size; less += less < 16 ? 1 : (size - less + 1) / 2) sizes.insert(less);
  for (int64_t less = size % 8; less < std::min<int64_t>(size, 136); less += 8) sizes.insert(less);
  return sizes;
}

}  // namespace

std::vector<Assignment> CallGenerator::simpler(const Assignment& assignment) const {
  std::vector<Assignment> all;
  const size_t batch = signature_.variables.size();
  const auto is_a = [&](size_t i, Variable::Kind kind) {
    return i < batch && signature_.variables[i].kind == kind;
  };
  if (assignment.broadcast != 0) all.emplace_back(assignment).broadcast = 0;
  for (size_t i = 0; i < assignment.present.size(); ++i) {
    const bool optional = signature_.inputs[i].has(DLOP_PARAM_OPTIONAL) && !partial_.inputs[i];
    if (optional && assignment.present[i]) all.emplace_back(assignment).present[i] = false;
  }
  if (assignment.items > 1 && !is_list_given()) {
    Assignment& fewer = all.emplace_back(assignment);
    --fewer.items;
    for (size_t i = 0; i < batch; ++i) {
      if (is_a(i, Variable::Kind::Each)) fewer.sizes[i].pop_back();
    }
  }
  for (size_t i = 0; i < assignment.sizes.size(); ++i) {
    for (size_t at = 0; at < assignment.sizes[i].size() && !assignment.fixed_sizes[i]; ++at) {
      if (i == batch || is_a(i, Variable::Kind::Group)) {
        Dims& dims = all.emplace_back(assignment).sizes[i];
        dims.erase(dims.begin() + static_cast<ptrdiff_t>(at));
        align_axes(all.back());
      }
      for (const int64_t less : sizes_below(assignment.sizes[i][at]))
        all.emplace_back(assignment).sizes[i][at] = less;
    }
  }
  for (size_t i = 0; i < assignment.attrs.size(); ++i) {
    const AttrSpec& spec = signature_.attrs[i];
    if (!spec.default_value || spec.type == DLOP_ATTR_DTYPE || assignment.fixed_attrs[i]) continue;
    const Attr usual = Attr::from(spec.default_value->get());
    if (usual != assignment.attrs[i]) all.emplace_back(assignment).attrs[i] = usual;
  }
  return all;
}

}  // namespace dlop::impl::check
