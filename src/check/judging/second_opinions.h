// What else can say what an op's results should be: a reference, its body, and its own widest dtypes.
#pragma once

#include "check/judging/probes.h"

namespace dlop::impl::check {

struct Truth {
  const char* name;  // for messages
  Oracle oracle;     // which refers to the case
};

// The function that `--reference` has for the op, or else its body if it is generated.
std::optional<Truth> reference_of(const Case& test);
// Throws a finding if there is one, and it disagrees. `least` is as in Margin.
void compare_with_reference(const Case& test, const Tensors& got, double least);

// Gives `compare` a long call with all its values positive. Sums of values of either sign stay small, but
// those of one sign grow until a narrow total takes no more terms.
void try_one_sign(const Baseline& test, void (*compare)(const Case&, const Tensors&, double least));

// Once a function has taken this long on a call, it gets no larger one.
void set_slow_reference(double seconds);
// Tells what that has left out, and whether the function has failed on every call.
void report_on_reference();

// Whether it carries a graph, all of which this host knows.
bool has_body(const Op& op);
Tensors run_body(const Case& test, const Tensors& inputs);

struct Widened {
  Baseline call;
  std::string name;  // of its dtype

  std::optional<Disagreement> disagreement_of(const Case& test, const Tensors& got, double least) const;
};

// The call on the same values in wider dtypes, if the op has any.
std::optional<Widened> widened_call(const Case& test);

}  // namespace dlop::impl::check
