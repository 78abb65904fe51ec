#pragma once

#include <dlop/plugin/elementwise/steps.hpp>
#include <memory>

namespace dlop::impl::cpu {

// Gives loops to a graph that no plugin has compiled.
class Interpreted : public DlopElementwise {
 public:
  // The graph's nodes must outlast this.
  explicit Interpreted(const DlopElementwise& graph);

 private:
  std::unique_ptr<detail::Steps> steps_;
};

}  // namespace dlop::impl::cpu
