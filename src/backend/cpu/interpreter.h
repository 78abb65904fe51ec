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

// A math function of one or two numbers, with the very bits that a loop gives an element.
template <typename R>
R as_element(DlopOpcode function, R a, R b);

}  // namespace dlop::impl::cpu
