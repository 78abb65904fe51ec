// Calls into the one library of NVIDIA's that a module uses. A manylinux wheel may link only libraries that
// it carries, and these are too large to carry, so the module opens its library through its run path.
#pragma once

#include <algorithm>
#include <cstddef>

// Declares `name` here, as a function that calls the library's function of that name.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define DLOP_IMPORT(name) constexpr auto name = ::dlop::impl::cuda::Import<decltype(::name), #name>::call

namespace dlop::impl::cuda {

// Fails, naming the package to install, if the library is missing.
void open_imports();
// Fails as open_imports does, or if the library has no such function.
void* imported_address(const char* name);

template <size_t kSize>
struct Symbol {
  constexpr Symbol(const char (&name)[kSize]) { std::copy_n(name, kSize, text); }
  char text[kSize]{};
};

template <typename Function, Symbol kSymbol>
struct Import;

template <typename Result, typename... Arguments, Symbol kSymbol>
struct Import<Result(Arguments...), kSymbol> {
  static Result call(Arguments... arguments) {
    static const auto kFunction = reinterpret_cast<Result (*)(Arguments...)>(imported_address(kSymbol.text));
    return kFunction(arguments...);
  }
};

}  // namespace dlop::impl::cuda
