// Elementwise functions on a type of device. The CPU's code is part of libdlop. Any other's is a module,
// `dlop/elementwise_<device type's name>.so`, so that only those who run such an op need its compiler.
#pragma once

#include <dlop/plugin/elementwise.h>

#include "backend/backend.h"

namespace dlop::impl {

// The tensors have one shape, which is not empty, and one float dtype. They are aligned, with any strides.
struct ElementwiseRequest {
  std::span<const DLTensor* const> tensors;  // inputs, then outputs; all outputs but one may be null
  const DLTensor* leader;                    // an output, whose order in memory the work follows
  const double* attrs;
};

// Unlike other plans, it serves every request for its function.
using ElementwisePlan = Plan<ElementwiseRequest>;
// `function` has been validated, or is the host's own, with no loops.
using ElementwisePlanner = std::unique_ptr<ElementwisePlan> (*)(const DlopElementwise& function);

std::unique_ptr<ElementwisePlan> plan_cpu_elementwise(const DlopElementwise& function);

}  // namespace dlop::impl

extern "C" __attribute__((visibility("default"))) dlop::impl::ElementwisePlanner dlop_elementwise_planner();
