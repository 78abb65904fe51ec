// The ops that the host writes for one that has a body or an elementwise graph.
#pragma once

#include "registry/op.h"

namespace dlop::impl {

struct DerivedOp {
  std::string signature;
  std::shared_ptr<const Generated> generated;
};

bool has_derivatives(const expr::Body& body);

// NAME_backward, for an op with a body.
DerivedOp backward_op(const Op& op);

// An op's own body, or one made from its elementwise graph. Null if it has neither.
std::shared_ptr<const Generated> body_of(const Op& op);

// NAME_twin, which is `op` with other names for its tensors; its backward; and its tangent op. Each has
// a body, and so a twin of its own. Empty if `op` has no body, or has a derivative that is no graph.
std::vector<DerivedOp> twin_ops(const Op& op);

}  // namespace dlop::impl
