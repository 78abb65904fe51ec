// Ops from one function of rows, in C++17. docs/rowwise.md is the reference.
#ifndef DLOP_ROWWISE_HPP_
#define DLOP_ROWWISE_HPP_

#include <dlop/plugin/body.h>

#include <dlop/plugin/elementwise/graph.hpp>
#include <dlop/plugin/elementwise/rows.hpp>
#include <dlop/plugin/library.hpp>

namespace dlop {
namespace detail {

// A trace with no room to spare.
template <class Source>
struct Recorded {
  static constexpr int32_t kSize = Source::kTrace.tape.size;
  static_assert(Source::kTrace.tape.num_overrides == 0, "dlop: in C++, a row function cannot call with_vjp");

  static constexpr Graph<kSize> copy() {
    Graph<kSize> graph{};
    for (int32_t i = 0; i < kSize; ++i) graph.nodes[i] = Source::kTrace.tape.nodes[i];
    for (int32_t i = 0; i < Source::kTrace.outputs; ++i) graph.results[i] = Source::kTrace.results[i];
    return graph;
  }
  static constexpr Graph<kSize> kGraph = copy();
  static constexpr DlopBody kBody{
      sizeof(DlopBody),       kGraph.nodes,         kGraph.results, kSize, Source::kTrace.inputs,
      Source::kTrace.outputs, Source::kTrace.attrs, nullptr,        0};
};

}  // namespace detail

// Defines an op and its backward from a constexpr lambda that lies outside any function. The lambda takes the
// signature's inputs, and then its attributes as dlop::Attribute.
template <const auto& Function>
OpDef& rowwise(Library& library, const char* signature) {
  return library.def(signature).extension(DLOP_BODY, DLOP_BODY_VERSION,
                                          &detail::Recorded<detail::Traced<detail::Lambda<Function>>>::kBody);
}

}  // namespace dlop

#endif  // DLOP_ROWWISE_HPP_
