// The steps by which a failing call is made smaller.
#include <numeric>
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

// The same with only the entries from `begin` to `end` of its lists.
Assignment with_entries(Assignment assignment, int64_t begin, int64_t end) {
  assignment.items = end - begin;
  for (size_t i = 0; i < assignment.ranks.size(); ++i) {
    Dims& ranks = assignment.ranks[i];
    if (ranks.empty()) continue;
    const auto start = [&](int64_t item) {
      return assignment.sizes[i].begin() + std::reduce(ranks.begin(), ranks.begin() + item);
    };
    assignment.sizes[i] = Dims(start(begin), start(end));
    ranks = Dims(ranks.begin() + begin, ranks.begin() + end);
  }
  return assignment;
}

// The rank of the entry that has size number `at`.
int64_t& rank_at(Dims& ranks, int64_t at) {
  auto rank = ranks.begin();
  while (at >= *rank) at -= *rank++;
  return *rank;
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
    const bool optional = signature_.inputs[i].has(DLOP_PARAM_OPTIONAL) && partial_.inputs[i].empty();
    if (optional && assignment.present[i]) all.emplace_back(assignment).present[i] = false;
  }
  if (signature_.variadic() && !partial_.length) {
    for (const int64_t items : sizes_below(assignment.items))
      all.push_back(with_entries(assignment, 0, items));
    if (assignment.items > 1) all.push_back(with_entries(assignment, 1, assignment.items));
  }
  for (size_t i = 0; i < assignment.sizes.size(); ++i) {
    for (size_t at = 0; at < assignment.sizes[i].size() && !assignment.fixed_sizes[i]; ++at) {
      if (i == batch || is_a(i, Variable::Kind::Group) || is_a(i, Variable::Kind::EachGroup)) {
        Dims& dims = all.emplace_back(assignment).sizes[i];
        dims.erase(dims.begin() + static_cast<ptrdiff_t>(at));
        if (is_a(i, Variable::Kind::EachGroup)) --rank_at(all.back().ranks[i], static_cast<int64_t>(at));
        align_axes(all.back());
      }
      for (const int64_t less : sizes_below(assignment.sizes[i][at]))
        all.emplace_back(assignment).sizes[i][at] = less;
    }
  }
  for (size_t i = 0; i < assignment.attrs.size(); ++i) {
    const AttrSpec& spec = signature_.attrs[i];
    if (!spec.default_value || assignment.fixed_attrs[i]) continue;
    const Attr usual = Attr::from(spec.default_value->get());
    if (spec.type == DLOP_ATTR_DTYPE && (!usual.none || assignment.attrs[i].none)) continue;
    if (usual != assignment.attrs[i]) all.emplace_back(assignment).attrs[i] = usual;
  }
  return all;
}

}  // namespace dlop::impl::check
