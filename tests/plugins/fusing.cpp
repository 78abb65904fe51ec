// Ops for pipelines. Each call of a kernel or of an elementwise loop is logged, and `calls` reads the log.
#include <dlop/plugin/philox.h>

#include <cmath>
#include <dlop/elementwise.hpp>
#include <mutex>
#include <vector>

using dlop::Input, dlop::OptionalOutput, dlop::Output;

namespace {

// What the log holds. A loop adds its count of elements after its code.
enum Code : int8_t { kShift = 1, kShiftBackward, kTwice, kTwiceBackward, kShiftTwice, kBothBackward, kTile };

std::mutex mutex;
std::vector<int64_t> logged;

void note(std::initializer_list<int64_t> entries) {
  const std::scoped_lock lock(mutex);
  logged.insert(logged.end(), entries);
}

void calls(Input /*like*/, dlop::DynamicOutput entries) {
  const std::scoped_lock lock(mutex);
  std::copy(logged.begin(), logged.end(),
            entries.allocate(static_cast<int64_t>(logged.size())).data<int64_t>());
  logged.clear();
}

void affine(Code code, const Input& x, double scale, double by, const Output& y) {
  note({code});
  dlop::dispatch<float, double>(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    for (int64_t i = 0; i < y.numel(); ++i) y.data<T>()[i] = static_cast<T>((x.data<T>()[i] + by) * scale);
  });
}

void shift(Input x, double by, Output y) { affine(kShift, x, 1, by, y); }
void shift_backward(Input grad_y, Output grad_x) { affine(kShiftBackward, grad_y, 1, 0, grad_x); }
void twice(Input x, Output y) { affine(kTwice, x, 2, 0, y); }
void twice_backward(Input grad_y, Output grad_x) { affine(kTwiceBackward, grad_y, 2, 0, grad_x); }
void shift_twice(Input x, double by, Output y) { affine(kShiftTwice, x, 2, by, y); }
void both_backward(Input grad_y, Output grad_x) { affine(kBothBackward, grad_y, 2, 0, grad_x); }

void split(Input x, Output y, Output sign) {
  for (int64_t i = 0; i < y.numel(); ++i) {
    sign.data<int64_t>()[i] = x.data<float>()[i] < 0 ? -1 : 1;
    y.data<float>()[i] = std::abs(x.data<float>()[i]);
  }
}

void split_backward(Input grad_y, Input sign, Output grad_x) {
  for (int64_t i = 0; i < grad_x.numel(); ++i)
    grad_x.data<float>()[i] = grad_y.data<float>()[i] * static_cast<float>(sign.data<int64_t>()[i]);
}

// It draws, and its backward does not.
void jitter(dlop::OpResource& res, Input x, Output y) {
  for (int64_t i = 0; i < y.numel(); ++i)
    y.data<float>()[i] = x.data<float>()[i] + dlop_random_uniform(res.random(), i, 0);
}

void jitter_backward(Input grad_y, Output grad_x) { affine(kShiftBackward, grad_y, 1, 0, grad_x); }

void dropout_jitter_backward(dlop::OpResource& res, Input grad_y, double p, Output grad_x) {
  for (int64_t i = 0; i < grad_x.numel(); ++i) {
    const bool kept = dlop_random_uniform(res.random(), i, 0) >= p;
    grad_x.data<float>()[i] = kept ? static_cast<float>(grad_y.data<float>()[i] / (1 - p)) : 0;
  }
}

template <typename Real>
DlopStatus negate(void* /*context*/, const void* const* inputs, void* const* outputs, const double* /*attrs*/,
                  int64_t count) {
  note({kTile, count});
  for (int64_t i = 0; i < count; ++i)
    static_cast<Real*>(outputs[0])[i] = -static_cast<const Real*>(inputs[0])[i];
  return DLOP_OK;
}

constexpr DlopNode kNodes[] = {{DLOP_OPCODE_INPUT, DLOP_NODE_REAL, {-1, -1, -1}, 0, 0},
                               {DLOP_OPCODE_NEGATE, DLOP_NODE_REAL, {0, -1, -1}, 0, 0}};
constexpr int32_t kResult = 1;
constexpr DlopElementwise kNegate{
    sizeof kNegate, negate<float>, negate<double>, nullptr, kNodes, &kResult, 2, 1, 1, 0};

constexpr auto kRotate = [](auto x, auto other, dlop::Attribute angle) {
  return dlop::Values{x * dlop::cos(angle) - other * dlop::sin(angle),
                      x * dlop::sin(angle) + other * dlop::cos(angle)};
};

}  // namespace

DLOP_LIBRARY(fusing, lib) {
  lib.def("calls(like: T[*S]) -> (entries: i64[n <= 1000000])").compute<calls>();
  lib.def("shift(x: T[...], by: float) -> (y: T[...] reuses x) where T: f32 | f64")
      .compute<shift>()
      .backward("shift_backward");
  lib.def("shift_backward(grad_y: T[...]) -> (grad_x: T[...] reuses grad_y)").compute<shift_backward>();
  lib.def("twice(x: T[...]) -> (y: T[...] reuses x) where T: f32 | f64")
      .compute<twice>()
      .backward("twice_backward");
  lib.def("twice_backward(grad_y: T[...]) -> (grad_x: T[...] reuses grad_y)").compute<twice_backward>();
  lib.def("shift_twice(x: f32[*S], by: float) -> (y: f32[*S]) where prod(S) <= 100")
      .compute<shift_twice>()
      .fuses("fusing.shift fusing.twice",
             [](const DlopFusionQuery& query) { return query.attrs[0].as.f >= 0; });
  lib.def("both_backward(grad_y: T[...]) -> (grad_x: T[...])")
      .compute<both_backward>()
      .fuses("fusing.twice_backward\n  fusing.shift_backward");
  // It lacks the attribute `scale`, so it must never be used.
  lib.def("careless(x: T[...]) -> (y: T[...])").compute<twice>().fuses("fusing.twice dlop.scale");
  lib.def("split(x: f32[...]) -> (y: f32[...], sign: i64[...])").compute<split>().backward("split_backward");
  lib.def("split_backward(grad_y: f32[...], sign: i64[...]) -> (grad_x: f32[...])").compute<split_backward>();
  lib.def("jitter(x: f32[*S]) -> (y: f32[*S])").compute<jitter>().draws(1).backward("jitter_backward");
  lib.def("jitter_backward(grad_y: f32[*S]) -> (grad_x: f32[*S])").compute<jitter_backward>();
  lib.def("dropout_jitter_backward(grad_y: f32[*S], p: float) -> (grad_x: f32[*S])")
      .compute<dropout_jitter_backward>()
      .draws(1)
      .fuses("dlop.dropout_backward dlop.scale_backward? fusing.jitter_backward");
  dlop::detail::define_one(lib, "negate(x: T[...]) -> (y: T[...] reuses x) where T: f32 | f64", kNegate);
  dlop::elementwise<kRotate>(lib, "rotate(x, other, angle: float) -> (y, z)");
}
