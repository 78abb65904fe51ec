#include "backend/cpu/interpreter.h"

#include <dlop/plugin/elementwise/loops.hpp>

namespace dlop::impl::cpu {

Interpreted::Interpreted(const DlopElementwise& graph)
    : DlopElementwise(graph), steps_(std::make_unique<detail::Steps>(graph)) {
  loop_f32 = detail::widest_interpreter<float>();
  loop_f64 = detail::widest_interpreter<double>();
  context = steps_.get();
}

}  // namespace dlop::impl::cpu
