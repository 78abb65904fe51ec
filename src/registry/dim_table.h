#pragma once

#include <dlop/host.h>

#include <limits>
#include <span>
#include <string>
#include <vector>

namespace dlop::impl {

// The value of a name that only an absent input would have bound. Arithmetic passes it on.
inline constexpr DlopDim kUnbound = std::numeric_limits<DlopDim>::max();

// Arithmetic on dimensions. Numbers are folded; the rest becomes nodes and conditions for the caller.
class DimTable {
 public:
  void reset(int32_t num_symbols) {
    num_symbols_ = num_symbols;
    nodes_.clear();
    conditions_.clear();
  }

  // Whether it is a number in range, a symbol or a node.
  bool is_valid(DlopDim dim) const;
  // Refuses a division by zero and a result out of range.
  DlopDim combine(DlopDimOp op, DlopDim a, DlopDim b);
  DlopDim data_dependent(DlopDim bound);

  // False if the condition is known not to hold. A symbolic one is noted.
  bool require(DlopDim condition);
  bool require_equal(DlopDim a, DlopDim b) { return a == b || require(combine(DLOP_DIM_EQUAL, a, b)); }

  std::span<const DlopDimNode> nodes() const { return nodes_; }
  std::span<const DlopDim> conditions() const { return conditions_; }
  // Null for a number or one of the caller's symbols.
  const DlopDimNode* node(DlopDim dim) const;

 private:
  DlopDim add_node(DlopDimNode node);

  int32_t num_symbols_ = 0;
  std::vector<DlopDimNode> nodes_;
  std::vector<DlopDim> conditions_;
};

std::string describe_dim(DlopDim dim);         // "3", or "?" if it is symbolic
std::string describe(const DlopShape& shape);  // "f32[3, ?]"

}  // namespace dlop::impl
