#include "registry/dim_table.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "base/layout.h"

namespace dlop::impl {
namespace {

constexpr size_t kMaxNodes = 1 << 16;
// Equal expressions become one node if they are made within this many of each other.
constexpr size_t kNodesSearched = 256;

__int128 fold(DlopDimOp op, int64_t a, int64_t b) {
  switch (op) {
    case DLOP_DIM_ADD:
      return static_cast<__int128>(a) + b;
    case DLOP_DIM_SUBTRACT:
      return static_cast<__int128>(a) - b;
    case DLOP_DIM_MULTIPLY:
      return static_cast<__int128>(a) * b;
    case DLOP_DIM_DIVIDE:
      return a / b - (a % b != 0 && (a < 0) != (b < 0));
    case DLOP_DIM_MODULO:
      return a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
    case DLOP_DIM_MIN:
      return std::min(a, b);
    case DLOP_DIM_MAX:
      return std::max(a, b);
    case DLOP_DIM_EQUAL:
      return a == b;
    case DLOP_DIM_NOT_EQUAL:
      return a != b;
    case DLOP_DIM_LESS:
      return a < b;
    default:
      return a <= b;
  }
}

// Identities that keep common symbolic results as plain as the author wrote them.
std::optional<DlopDim> simplify(DlopDimOp op, DlopDim a, DlopDim b) {
  const bool additive = op == DLOP_DIM_ADD || op == DLOP_DIM_SUBTRACT;
  const bool scaling = op == DLOP_DIM_MULTIPLY || op == DLOP_DIM_DIVIDE;
  if ((additive && b == 0) || (scaling && b == 1)) return a;
  if ((op == DLOP_DIM_ADD && a == 0) || (op == DLOP_DIM_MULTIPLY && a == 1)) return b;
  if ((op == DLOP_DIM_MULTIPLY && (a == 0 || b == 0)) || (op == DLOP_DIM_MODULO && b == 1)) return 0;
  if (a != b) return std::nullopt;
  if (op == DLOP_DIM_MIN || op == DLOP_DIM_MAX) return a;
  if (op == DLOP_DIM_SUBTRACT || op >= DLOP_DIM_EQUAL) return static_cast<DlopDim>(fold(op, 0, 0));
  return std::nullopt;
}

}  // namespace

bool DimTable::is_valid(DlopDim dim) const {
  if (DLOP_DIM_IS_NUMBER(dim)) return dim <= kMaxExtent;
  return DLOP_DIM_SYMBOL_NUMBER(dim) < num_symbols_ + std::ssize(nodes_);
}

DlopDim DimTable::combine(DlopDimOp op, DlopDim a, DlopDim b) {
  if (a == kUnbound || b == kUnbound) return kUnbound;
  if ((op == DLOP_DIM_DIVIDE || op == DLOP_DIM_MODULO) && b == 0) refuse("it divides by zero");
  if (DLOP_DIM_IS_NUMBER(a) && DLOP_DIM_IS_NUMBER(b)) {
    const __int128 result = fold(op, a, b);
    if (result > kMaxExtent || result < -kMaxExtent) refuse("it passes 2^62");
    return static_cast<DlopDim>(result);
  }
  if (const auto simple = simplify(op, a, b)) return *simple;
  for (size_t i = nodes_.size() - std::min(nodes_.size(), kNodesSearched); i < nodes_.size(); ++i) {
    if (nodes_[i].op == op && nodes_[i].a == a && nodes_[i].b == b) {
      return DLOP_DIM_SYMBOL(num_symbols_ + static_cast<int64_t>(i));
    }
  }
  return add_node({op, a, b});
}

DlopDim DimTable::data_dependent(DlopDim bound) {
  return bound == kUnbound ? kUnbound : add_node({DLOP_DIM_DATA_DEPENDENT, bound, 0});
}

DlopDim DimTable::add_node(DlopDimNode node) {
  if (nodes_.size() == kMaxNodes) refuse("it takes more than {} symbolic steps", kMaxNodes);
  nodes_.push_back(node);
  return DLOP_DIM_SYMBOL(num_symbols_ + std::ssize(nodes_) - 1);
}

bool DimTable::require(DlopDim condition) {
  if (DLOP_DIM_IS_NUMBER(condition)) return condition != 0;
  if (conditions_.empty() || conditions_.back() != condition) conditions_.push_back(condition);
  return true;
}

const DlopDimNode* DimTable::node(DlopDim dim) const {
  if (DLOP_DIM_IS_NUMBER(dim) || DLOP_DIM_SYMBOL_NUMBER(dim) < num_symbols_) return nullptr;
  return &nodes_[DLOP_DIM_SYMBOL_NUMBER(dim) - num_symbols_];
}

std::string describe_dim(DlopDim dim) { return DLOP_DIM_IS_NUMBER(dim) ? fmt::to_string(dim) : "?"; }

std::string describe(const DlopShape& shape) {
  std::vector<std::string> dims;
  for (const DlopDim dim : std::span(shape.dims, shape.ndim)) dims.push_back(describe_dim(dim));
  return fmt::format("{}[{}]", describe(shape.dtype), fmt::join(dims, ", "));
}

}  // namespace dlop::impl
