// `axpy` written directly for XLA's FFI, as its guide does it.
#include <xla/ffi/api/ffi.h>

namespace ffi = xla::ffi;

namespace {

using Floats = ffi::Buffer<ffi::F32>;

// NOLINTNEXTLINE(performance-unnecessary-value-param)
ffi::Error axpy(Floats x, Floats y, float alpha, ffi::Result<Floats> z) {
  const float *xs = x.typed_data(), *ys = y.typed_data();
  float* zs = z->typed_data();
  for (size_t i = 0, n = y.element_count(); i < n; ++i) zs[i] = alpha * xs[i] + ys[i];
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    direct_axpy, axpy, ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Attr<float>("alpha").Ret<Floats>());
#pragma GCC visibility pop
