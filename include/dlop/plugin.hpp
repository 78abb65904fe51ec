// The C++17 layer for operator authors: header-only, over lib_api.h. docs/cpp.md is its reference.
#ifndef DLOP_PLUGIN_HPP_
#define DLOP_PLUGIN_HPP_

#include <dlop/plugin/cpu.h>

#include <dlop/plugin/library.hpp>

#endif  // DLOP_PLUGIN_HPP_
