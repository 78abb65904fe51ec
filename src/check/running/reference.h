// The NumPy functions of `--reference`, which the `dlop` command runs for this program.
#pragma once

#include "check/calls/case.h"

namespace dlop::impl::check {

// `link` is "FILE:NAME,NAME": the number of an open socket to that command, and the functions that it has.
void use_reference(const std::string& link);
bool uses_reference();
bool has_reference(std::string_view op);

struct Answer {
  std::string failure;   // why there is none
  Tensors results;       // as Runner::run gives them, with nothing for those that the function leaves out
  double tolerance = 0;  // that the function asks for
  double seconds = 0;
};

// Runs the function on `inputs`, with all floats as f64.
Answer ask_reference(const Case& test, const Tensors& inputs);
// Gives its median time in the case's own dtypes, and no results.
Answer time_reference(const Case& test);

}  // namespace dlop::impl::check
