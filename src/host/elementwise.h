#pragma once

#include <memory>

#include "backend/elementwise.h"
#include "base/shared_library.h"

namespace dlop::impl {

// The module that builds kernels from graphs, for a device other than the CPU.
SharedLibrary generator_for(DLDevice device);
ElementwisePlanner elementwise_planner(DLDevice device);

// Serves DlopElementwiseService for one bound call on one device, and keeps the last function's plan.
class ElementwiseRunner {
 public:
  void run(Launch& launch, const DlopCall& call, const DlopElementwise* function);
  void drop_plan() { plan_.reset(); }

 private:
  const DlopElementwise* planned_ = nullptr;
  DlopElementwise function_{};
  std::unique_ptr<ElementwisePlan> plan_;
};

}  // namespace dlop::impl
