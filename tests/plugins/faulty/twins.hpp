// For plugins whose kernels are written once, with `Bug` to switch their one fault on. Each op is defined
// twice: with the fault as NAME, and without it as sound_NAME.
#pragma once

#include <algorithm>
#include <cmath>
#include <dlop/plugin.hpp>
#include <string>
#include <type_traits>

using namespace dlop;

inline const float* in(const Input& x) { return x.data<float>(); }
inline float* out(const Output& y) { return y.data<float>(); }

// Calls `body(x, y, n)` with each row of `x`, and with the same row of `y`, whatever its length.
template <class T = float, class Body>
void for_rows(const Input& x, const Output& y, Body body) {
  const int64_t n = x.size(-1);
  const int64_t rows = n > 0 ? x.numel() / n : y.numel();
  const int64_t width = rows > 0 ? y.numel() / rows : 0;
  for (int64_t row = 0; row < rows; ++row) body(x.data<T>() + row * n, y.data<T>() + row * width, n);
}

// Calls `define(bug, def)` twice. `def(signature)` defines an op, and `def.name(op)` is the twin's name for
// one.
struct Twin {
  Library& lib;
  const char* prefix;

  std::string name(const char* op) const { return prefix + std::string(op); }
  OpDef& operator()(const char* signature) const { return lib.def(name(signature).c_str()); }
};

template <class Define>
void define_twins(Library& lib, Define define) {
  define(std::true_type{}, Twin{lib, ""});
  define(std::false_type{}, Twin{lib, "sound_"});
}
