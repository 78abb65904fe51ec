// `square` written directly for XLA's FFI, as its guide does it.
#include <xla/ffi/api/ffi.h>

namespace ffi = xla::ffi;

namespace {

// NOLINTNEXTLINE(performance-unnecessary-value-param)
ffi::Error square(ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> y) {
  const float* in = x.typed_data();
  float* out = y->typed_data();
  for (size_t i = 0, n = x.element_count(); i < n; ++i) out[i] = in[i] * in[i];
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(direct_square, square,
                              ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::F32>>());
#pragma GCC visibility pop
