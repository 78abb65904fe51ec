// Registers fixed functions under whatever signature the environment gives, or throws while loading.
#include <cstdlib>
#include <dlop/plugin.hpp>
#include <stdexcept>

void kernel(dlop::OpResource&, dlop::Input, int64_t, dlop::Output) {}
void callback(dlop::Inference&, dlop::Shape, double) {}

DLOP_LIBRARY(authoring_misfit, lib) {
  const dlop::Str signature = std::getenv("MISFIT_SIGNATURE");
  if (signature == "runtime_error") throw std::runtime_error("no ops today");
  if (signature == "42") throw 42;  // NOLINT(bugprone-std-exception-baseclass)
  auto& op = lib.def(signature.c_str()).compute<kernel>();
  if (std::strstr(signature.c_str(), "[?]")) op.infer<callback>();
}
