// Uses its C++ runtime's strings and exceptions, and reports which runtime that is. NAME names the library.
#include <dlop/plugin.hpp>
#include <stdexcept>
#include <string>

static void runtime(bool throws, dlop::Output y) {
#ifdef _LIBCPP_VERSION
  const std::string name = "libc++";
#else
  const std::string name = "libstdc++ ABI " + std::to_string(_GLIBCXX_USE_CXX11_ABI);
#endif
  if (throws) throw std::runtime_error("thrown on " + name);
  *y.data<int64_t>() = sizeof(std::string);
}

#ifndef NAME
#define NAME authoring_runtime
#endif
#define EXPANDED_LIBRARY(name, lib) DLOP_LIBRARY(name, lib)

EXPANDED_LIBRARY(NAME, lib) { lib.def("string_size(throws: bool = false) -> (y: i64[])").compute<runtime>(); }
