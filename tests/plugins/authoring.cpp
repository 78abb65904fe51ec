// One op for each kind of parameter that the C++ layer offers.
#include <complex>
#include <dlop/plugin.hpp>
#include <stdexcept>
#include <string>

using namespace dlop;

namespace {

void attributes(int64_t i, double f, float narrow, bool b, Output y, Str s, DType t, Ints is, Floats fs,
                const Bools& bs, Strs ss) {
  std::string text = std::to_string(i) + " " + std::to_string(f) + " " + std::to_string(narrow) +
                     (b ? " yes " : " no ") + (s == "mean" ? "MEAN" : s.c_str()) + " " + t.name() + " |";
  for (const int64_t item : is) text += " " + std::to_string(item);
  for (const double item : fs) text += " " + std::to_string(item);
  for (const bool item : bs) text += item ? " yes" : " no";
  for (const Str item : ss) text += std::string(" ") + item.c_str();
  text.resize(y.numel(), ' ');
  text.copy(reinterpret_cast<char*>(y.data<uint8_t>()), text.size());
}

void relay_attributes(OpResource& res, Output y) {
  res.call("attributes", {}, {y},
           {{"i", 7},
            {"f", 0.5},
            {"b", true},
            {"s", "sum"},
            {"t", dtype_of<bf16>()},
            {"ints", Ints{1, 2}},
            {"fs", Floats{1.5}},
            {"bs", Bools{1, 0}},
            {"ss", Strs{"p", "q"}}});
}

void affine(Input x, OptionalInput shift, Output y, OptionalOutput copy) noexcept {
  for (int64_t i = 0; i < x.numel(); ++i) {
    y.data<float>()[i] = 2 * x.data<float>()[i] + (shift ? shift->data<float>()[i] : 0);
    if (copy) copy->data<float>()[i] = x.data<float>()[i];
  }
}

void relay(OpResource& res, Input x, OptionalInput shift, Output y) {
  const auto half = res.tensor_like(x);
  res.call("authoring.affine", {x, {}}, {half, {}});
  res.call("affine", {half, shift}, {y, {}});
}

void scale_each(Input factor, Variadic<Input> xs, Output count, Variadic<Output> ys) {
  *count.data<int64_t>() = xs.size();
  int64_t k = 0;
  for (const Input x : xs) {
    for (int64_t i = 0; i < x.numel(); ++i)
      ys[k].data<float>()[i] = *factor.data<float>() * x.data<float>()[i];
    ++k;
  }
}

void increment(Mutable x) {
  for (int64_t i = 0; i < x.numel(); ++i) ++x.data<int32_t>()[i];
}

void runs(Input x, DynamicOutput values, DynamicOutput lengths) {
  const auto* items = x.data<int32_t>();
  int64_t count = 0;
  for (int64_t i = 0; i < x.numel(); ++i) count += i == 0 || items[i] != items[i - 1];
  auto* value = values.allocate(count).data<int32_t>();
  auto* length = lengths.allocate(count).data<int64_t>();
  for (int64_t i = 0, run = -1; i < x.numel(); ++i) {
    if (i == 0 || items[i] != items[i - 1]) length[++run] = 0;
    value[run] = items[i];
    ++length[run];
  }
}

void cast(Input x, DType to, Output y) {
  dispatch_float(x.dtype(), [&](auto from) {
    dispatch_float(to, [&](auto zero) {
      const auto* in = x.data<decltype(from)>();
      auto* out = y.data<decltype(zero)>();
      for (int64_t i = 0, n = x.numel(); i < n; ++i) out[i] = decltype(zero)(Wide<decltype(from)>(in[i]));
    });
  });
}

void reverse(Input x, Output y) {
  dispatch<bool, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t, f16, bf16, float,
           std::complex<float>, std::complex<double>, f8e4m3, f8e5m2>(x.dtype(), [&](auto zero) {
    using T = decltype(zero);
    for (int64_t i = 0; i < x.size(0); ++i)
      y.data<T>()[i * y.stride(0)] = x.data<T>()[(x.size(-1) - 1 - i) * x.stride(0)];
  });
}

struct Counter {
  explicit Counter(OpResource& res) : device(res.device().device_type) {}
  int64_t device;
  int64_t calls = 0;
};

void count_calls(State<Counter> counter, Output y) {
  y.data<int64_t>()[0] = ++counter->calls;
  y.data<int64_t>()[1] = (*counter).device;
}

struct Unbuildable {
  Unbuildable() { throw std::runtime_error("no state today"); }
};
void bad_state(State<Unbuildable>) {}

template <int Mark>
void mark(Output y) {
  *y.data<int32_t>() = Mark;
}

DlopStatus raw_mark(const DlopCall* call) {
  mark<4>(Output(call->outputs[0]));
  return DLOP_OK;
}

void visit(OpResource& res, int64_t n, int64_t grain, Output visits) {
  auto* counts = visits.data<int32_t>();
  for (int64_t i = 0; i < n; ++i) counts[i] = 0;
  res.parallel_for(n, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ++counts[i];
  });
}

void misbehave(OpResource& res, Input x, OptionalInput absent, Str how, bool in_parallel, Output y) {
  const auto act = [&] {
    if (how == "fail") fail(DLOP_INVALID_ARGUMENT, "%d is too %s", 7, "odd");
    if (how == "runtime_error") throw std::runtime_error("100% broken %s");
    if (how == "42") throw 42;  // NOLINT(bugprone-std-exception-baseclass)
    if (how == "bad_alloc") throw std::bad_alloc();
  };
  if (in_parallel) {
    res.parallel_for(64, 1, [&](int64_t, int64_t end) {
      if (end == 64) act();
    });
  } else {
    act();
  }
  if (how == "dtype") x.data<double>();
  if (how == "absent") absent->numel();
  if (how == "dimension") x.size(1);
  if (how == "reshape") x.reshaped({-1, 3});
  if (how == "slice") x.sliced(0, 1, 9);
  if (how == "random") res.random();
  if (how == "identity") x.identity();
  if (how == "workspace") res.workspace<double>(-1);
  if (how == "helper") res.gemm(x, x, y);
  if (how == "call") res.call("nowhere", {x}, {y});
  res.copy(x, y);
}

void tile_shape(Inference& inference, Shape x, Optional<Shape> like, Ints times) {
  inference.require(x.rank() == times.size(), "'times' needs one item for each dimension");
  Dims sizes = x;
  for (int dim = 0; dim < x.rank(); ++dim) sizes[dim] *= times[dim];
  inference.set_output(0, sizes, like ? like->dtype() : x.dtype());
}

void arithmetic(Inference& inference, Variadic<Shape> xs, int64_t own) {
  Dim total = 0;
  for (const Shape x : xs) total += x.size(-1);
  inference.require(total >= 2, "the tensors need two elements between them");
  const Dim a = own ? Dim(total.number()) : total, b = own ? own : 3;
  inference.set_output(0, {0, a + b, a * b, 20 - a, (b - 4 * a) / b + 20, (0 - a) % b, min(a, b), max(a, b),
                           a == b, a != b, a<b, a> b, a <= b});
}

// Row 0 of each output is made one element at a time, and row 1 in bulk.
void numbers(OpResource& res, int64_t begin, int64_t count, Output bits, Output uniform, Output normal) {
  const RandomKey key = res.random();
  for (int64_t i = 0; i < count; ++i) {
    bits.data<uint32_t>()[i] = key.bits(begin + i);
    uniform.data<float>()[i] = key.uniform(begin + i, 1);
    normal.data<float>()[i] = key.normal(begin + i, 2);
  }
  key.fill_bits(begin, count, bits.data<uint32_t>() + count);
  key.fill_uniform(begin, count, uniform.data<float>() + count, 1);
  key.fill_normal(begin, count, normal.data<float>() + count, 2);
}

void nothing(Variadic<Input>, int64_t, Output) {}
void clear(Input, OptionalInput, Ints, Output y) {
  if (y.numel()) std::memset(y.dl().data, 0, y.numel() * y.dtype().bytes());
}

}  // namespace

DLOP_LIBRARY(authoring, lib) {
  static const int table = 0;
  lib.def(
         "numbers(begin: int, count: int) -> (bits: u32[2, count], uniform: f32[2, count], normal: f32[2, "
         "count])")
      .compute<numbers>()
      .draws(4);
  lib.def(
         "attributes(i: int = -3, f: float = 1e+2, narrow: float = 0.25, b: bool = false,\n"
         " s: str = \"a, \\\")\", t: dtype = f32, ints: int[] = [], fs: float[] = [], bs: bool[] = [],"
         " ss: str[] = []) -> (y: u8[128])")
      .compute<attributes>();
  lib.def("relay_attributes() -> (y: u8[128])").compute<relay_attributes>();
  lib.def("affine(x: f32[N], shift: f32[N]?) -> (y: f32[N], copy: f32[N]?)")
      .doc((std::string("Doubles x, ") + "and then shifts it.").c_str())
      .extension("authoring.unknown", 1, &table)
      .compute<affine>();
  lib.def("relay(x: f32[N], shift: f32[N]?) -> (y: f32[N])").compute<relay>(any_device);
  lib.def("scale_each(factor: f32[], xs: f32[each N]+) -> (count: i64[], ys: f32[N]+)").compute<scale_each>();
  lib.def("increment(x: mut i32[...]) -> ()").compute<increment>();
  lib.def("runs(x: i32[N]) -> (values: i32[n <= N], lengths: i64[n])").compute<runs>().synchronizes();
  lib.def("cast(x: T[...], to: dtype) -> (y: to[...])").compute<cast>();
  lib.def("reverse(x: T[N]) -> (y: T[N])").compute<reverse>().strided();
  lib.def("flatten(x: T[*S]) -> (y: T[prod(S)] views x)");
  lib.def("count_calls() -> (y: i64[2])").compute<count_calls>();
  lib.def("bad_state() -> ()").compute<bad_state>();
  lib.def("per_device() -> (y: i32[])").compute<mark<1>>(cuda).compute<mark<2>>(cpu);
  lib.def("two_devices() -> (y: i32[])").compute<mark<3>>(cuda | cpu);
  lib.def("elsewhere() -> (y: i32[])").compute<mark<1>>(cuda | kDLROCM);
  lib.def("raw() -> (y: i32[])").compute({sizeof(DlopKernel), kDLCPU, raw_mark, nullptr, nullptr, nullptr});
  lib.def("visit(n: int, grain: int) -> (visits: i32[n])").compute<visit>();
  lib.def("misbehave(x: f32[N], absent: f32[N]?, how: str, in_parallel: bool = false) -> (y: f32[N])")
      .compute<misbehave>();
  lib.def("tiled_zeros(x: T[*S], like: U[*R]?, times: int[]) -> (y: ?[?])")
      .infer<tile_shape>()
      .compute<clear>();
  lib.def("arithmetic(xs: f32[each N]+, own: int = 0) -> (y: f32[?])").infer<arithmetic>().compute<nothing>();
}
