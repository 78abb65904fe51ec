// Ops made of the vector layer's rows, typed views and parallel helpers.
#include <dlop/simd.hpp>

namespace {

namespace simd = dlop::simd;
using dlop::Input, dlop::Mutable, dlop::OpResource, dlop::Output, dlop::Row, dlop::Str, dlop::Variadic;

void convert(Input x, dlop::DType /*to*/, Output y) {
  dlop::dispatch<float, double, dlop::f16, dlop::bf16, int32_t, bool>(x.dtype(), [&](auto from) {
    dlop::dispatch_float(y.dtype(), [&](auto to) {
      simd::map(y.as<decltype(to), 1>(), x.as<decltype(from), 1>(), [](auto v) { return v; });
    });
  });
}

void reduce(Input x, Output y) {
  dlop::dispatch<float, double, dlop::bf16>(x.dtype(), [&](auto zero) {
    const auto row = x.as<decltype(zero), 1>();
    const auto results = y.as<double, 1>();
    results(0) = simd::reduce_sum(row, [](auto v) { return v + 1; });
    results(1) = simd::reduce_max(row);
    results(2) = simd::reduce_min(row);
  });
}

void step(Mutable a, Mutable b, Input by) {
  simd::update(a.as<dlop::f16, 1>(), b.as<float, 1>(), by.as<float, 1>(), [](auto& p, auto& q, auto size) {
    p += where(size > 0 && !(size >= 4), size, -1);
    q = min(max(q, 0.5), size);
  });
}

void transpose(Input x, Output y) {
  const auto from = x.as<dlop::bf16, 2>();
  const auto to = y.as<dlop::bf16, 2>();
  for (int64_t i = 0; i < from.size(0); ++i) {
    for (int64_t j = 0; j < from.size(-1); ++j) {
      to(j, i) = 1.0F;
      to[j][i] += from(i, j);
    }
  }
}

void sums(OpResource& res, Input x, Output total, Output columns, Output reversed) {
  const auto rows = x.as<float, 2>();
  const auto of_rows = [&](int64_t begin, int64_t end) {
    float sum = 0;
    for (int64_t row = begin; row < end; ++row) sum += simd::reduce_sum(rows[row]);
    return sum;
  };
  total.as<float, 1>()(0) =
      res.parallel_reduce(rows.size(), 3, of_rows, [](float a, float b) { return a + b; });
  const auto add = [&](int64_t begin, int64_t end, Row<float> totals) {
    for (int64_t row = begin; row < end; ++row)
      simd::update(totals, rows[row], [](auto& sum, auto v) { sum += v; });
  };
  simd::map(columns.as<float, 1>(), res.parallel_sum<float>(rows.size(), 3, rows.size(1), add),
            [](auto v) { return v; });
  res.parallel_for<float>(rows.size(), 1, rows.size(1), [&](int64_t begin, int64_t end, Row<float> scratch) {
    for (int64_t row = begin, last = scratch.size() - 1; row < end; ++row) {
      for (int64_t i = 0; i <= last; ++i) scratch(last - i) = rows(row, i);
      simd::map(reversed.as<float, 2>()[row], scratch, [](auto v) { return v; });
    }
  });
}

void misuse(OpResource& res, Input x, Variadic<Input> others, Str how, int64_t at, Output y) {
  const auto out = y.as<float, 2>();
  const auto same = [](auto v) { return v; };
  if (how == "lengths") simd::map(out[0], x.as<float, 1>(), same);
  if (how == "gaps") simd::map(out[0].sliced(0, 2), x.transposed().as<float, 2>()[0], same);
  if (how == "merge") x.transposed().as<float, 1>();
  if (how == "read") out(0, 0) = x.as<float, 2>()(1, at);
  if (how == "view") out(0, 0) = x.transposed().as<float, 2>()(at, 0);
  if (how == "list") out(0, 0) = others[1].as<float, 1>()[at];
  if (how == "slice") out[0].sliced(1, at);
  if (how == "own") res.tensor_like(x).as<float, 1>()(at) = 0;
  if (how == "write") {
    res.parallel_for(2, 1, [&](int64_t begin, int64_t /*end*/) { out(at, begin) = 0; });
  }
}

}  // namespace

DLOP_LIBRARY(rows, lib) {
  lib.def("convert(x: T[*S], to: dtype) -> (y: to[*S])").compute<convert>();
  lib.def("reduce(x: T[N]) -> (y: f64[3])").compute<reduce>();
  lib.def("step(a: mut f16[N], b: mut f32[N], by: f32[N]) -> ()").compute<step>();
  lib.def("transpose(x: bf16[M, N]) -> (y: bf16[N, M])").compute<transpose>().strided();
  lib.def("sums(x: f32[*S, N]) -> (total: f32[], columns: f32[N], reversed: f32[*S, N])").compute<sums>();
  lib.def("misuse(x: f32[M, N], others: f32[each K]+, how: str, at: int = 0) -> (y: f32[M, N])")
      .compute<misuse>();
}
