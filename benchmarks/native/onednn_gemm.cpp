// relu(a @ b + bias) on oneDNN with nothing in between: one fused primitive, made once with its arguments.
#include <oneapi/dnnl/dnnl.hpp>

namespace {

struct Gemm {
  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream{engine};
  dnnl::matmul matmul;
  std::unordered_map<int, dnnl::memory> arguments;
};

}  // namespace

extern "C" {

// With `transposed`, b lies as [n, k]. With `packed`, it is copied here to the layout that oneDNN likes
// best, which is open only to a caller who knows that it will not change.
[[gnu::visibility("default")]] void* make_gemm(int64_t m, int64_t n, int64_t k, float* a, float* b,
                                               float* bias, float* y, bool transposed, bool packed) {
  using Tag = dnnl::memory::format_tag;
  auto* gemm = new Gemm;
  const auto layout = [](int64_t rows, int64_t columns, Tag tag) {
    return dnnl::memory::desc({rows, columns}, dnnl::memory::data_type::f32, tag);
  };
  dnnl::post_ops steps;
  steps.append_eltwise(dnnl::algorithm::eltwise_relu, 0, 0);
  dnnl::primitive_attr options;
  options.set_post_ops(steps);
  options.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  dnnl::memory weights(layout(k, n, transposed ? Tag::ba : Tag::ab), gemm->engine, b);
  const dnnl::matmul::primitive_desc description(gemm->engine, layout(m, k, Tag::ab),
                                                 packed ? layout(k, n, Tag::any) : weights.get_desc(),
                                                 layout(1, n, Tag::ab), layout(m, n, Tag::ab), options);
  if (packed) {
    dnnl::memory arranged(description.weights_desc(), gemm->engine);
    dnnl::reorder(weights, arranged).execute(gemm->stream, weights, arranged);
    weights = std::move(arranged);
  }
  gemm->matmul = dnnl::matmul(description);
  gemm->arguments = {{DNNL_ARG_SRC, {description.src_desc(), gemm->engine, a}},
                     {DNNL_ARG_WEIGHTS, weights},
                     {DNNL_ARG_BIAS, {description.bias_desc(), gemm->engine, bias}},
                     {DNNL_ARG_DST, {description.dst_desc(), gemm->engine, y}},
                     {DNNL_ARG_SCRATCHPAD, {description.scratchpad_desc(), gemm->engine}}};
  return gemm;
}

[[gnu::visibility("default")]] void run_gemm(void* made) {
  const auto* gemm = static_cast<const Gemm*>(made);
  gemm->matmul.execute(gemm->stream, gemm->arguments);
}

[[gnu::visibility("default")]] void free_gemm(void* made) { delete static_cast<Gemm*>(made); }
}
