#include "backend/cpu/onednn/gemm/matmul.h"

#include <cstring>

#include "backend/cpu/onednn/gemm/product.h"
#include "backend/cpu/onednn/primitive.h"

namespace dlop::impl::cpu {
namespace {

// Each matrix of an operand once, with its dense lines as rows.
Matrices lines_of(const Matrices& operand) {
  Matrices lines = operand.has_dense_rows() ? operand : operand.transposed();
  if (lines.batch_stride == 0) lines.batches = 1;
  return lines;
}

// The layout of an operand that has grown to this size, and lies as it did but with no gaps.
Matrices grown(const Matrices& operand, int64_t rows, int64_t columns) {
  if (rows == operand.rows && columns == operand.columns) return operand;
  if (!operand.has_dense_rows()) return grown(operand.transposed(), columns, rows).transposed();
  return {nullptr, operand.dtype, operand.batches,
          rows,    columns,       operand.batch_stride == 0 ? 0 : rows * columns,
          columns};
}

// The operand itself if it has the size of `layout`, and otherwise a copy with zeros after its elements.
Matrices padded(Launch& launch, const Matrices& operand, Matrices layout) {
  if (layout.rows == operand.rows && layout.columns == operand.columns) return operand;
  const Matrices from = lines_of(operand);
  const Matrices to =
      lines_of(operand.has_dense_rows() ? layout : layout.transposed()).scratch(launch, layout.dtype);
  const int64_t bytes = element_bytes(to.dtype);
  launch.parallel_for(to.batches * to.rows, divide_up(1 << 16, to.columns), [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) {
      const int64_t row = line % to.rows;
      const int64_t copied = row < from.rows ? from.columns * bytes : 0;
      char* target = to.matrix(line / to.rows).at(row, 0);
      if (copied > 0) std::memcpy(target, from.matrix(line / to.rows).at(row, 0), copied);
      std::memset(target + copied, 0, to.columns * bytes - copied);
    }
  });
  layout.data = to.data;
  return layout;
}

// Whether its matrices follow one another with no gaps. oneDNN takes no other batch in all its kernels.
bool is_plain_batch(const Matrices& operand) {
  const Matrices lines = lines_of(operand);
  return lines.row_stride == lines.columns &&
         (lines.batches == 1 || lines.batch_stride == lines.rows * lines.columns);
}

Layout layout_of(const Matrices& operand, bool batched) {
  const auto [data, dtype, batches, rows, columns, batch_stride, row_stride, column_stride] = operand;
  if (!batched) return {{rows, columns}, onednn_type(dtype), {row_stride, column_stride}, true};
  return {{lines_of(operand).batches, rows, columns},
          onednn_type(dtype),
          {rows * columns, row_stride, column_stride},
          true};
}

// A way to share a GEMM between oneDNN and the passes around it.
struct Recipe {
  bool fuse;  // oneDNN writes c, with all but the activation; otherwise it writes the bare product to
              // workspace
  bool loop;  // oneDNN gets one matrix at a time
};

class MatmulPlan final : public Plan<DlopGemm> {
 public:
  MatmulPlan(int threads, const Product& product, int64_t depth, Recipe recipe)
      : threads_(threads),
        recipe_(recipe),
        a_(grown(product.a, product.a.rows, depth)),
        b_(grown(product.b, depth, product.b.columns)),
        c_(recipe.fuse ? product.c : product.c.dense_like(nullptr, kF32)),
        may_arrange_(recipe.loop && is_float(b_.dtype) && lines_of(b_).batches == 1) {}

  // Says whether oneDNN has tuned code that follows the recipe.
  bool prepare(const Epilogue& epilogue) {
    if (!recipe_.loop && (c_.batches == 1 || (a_.batch_stride == 0 && b_.batch_stride == 0) ||
                          !is_plain_batch(a_) || !is_plain_batch(b_) || !is_plain_batch(c_))) {
      return false;
    }
    matmul_ = make_matmul(epilogue, layout_of(b_, !recipe_.loop));
    return matmul_.has_value();
  }

  void run(Launch& launch, const DlopGemm& gemm) override {
    const Product product = Product::of(gemm);
    const GemmOffsets offsets = product.epilogue.offsets;
    KeptCopy* kept = may_arrange_ ? launch.kept_copy(*gemm.b) : nullptr;
    const Arranged* arranged = kept != nullptr ? arrange(launch, product, *kept) : nullptr;
    Primitive& matmul = arranged != nullptr ? *arranged_matmul_ : *matmul_;
    const Matrices a = padded(launch, product.a, a_);
    const Matrices b = arranged != nullptr ? Matrices::flat(arranged->memory.data(), b_.dtype, 1)
                                           : padded(launch, product.b, b_);
    const Matrices sums = recipe_.fuse ? product.c.moved(offsets.before) : product.c.scratch(launch, kF32);
    if (recipe_.fuse && gemm.beta != 0) transform(launch, product.c.moved(offsets.addend), sums);
    auto alpha = static_cast<float>(gemm.alpha);
    void* bias = gemm.bias != nullptr ? gemm.bias->data : nullptr;
    void* scratchpad = matmul.take_scratchpad(launch);
    for (int64_t i = 0; i < (recipe_.loop ? sums.batches : 1); ++i) {
      const TeamScope team(threads_);
      matmul.run(scratchpad, {a.matrix(i).data, b.matrix(i).data, sums.matrix(i).data, bias, &alpha});
    }
    transform(launch, sums, product.c,
              recipe_.fuse ? Epilogue{.activation = gemm.activation} : product.epilogue);
  }

 private:
  std::optional<Primitive> make_matmul(const Epilogue& epilogue, const Layout& b) const {
    const bool batched = !recipe_.loop;
    auto options = attributes();
    Layout alpha;
    Layout bias;
    if (recipe_.fuse && epilogue.beta == 1) {
      dnnl::post_ops steps;
      steps.append_sum();
      options.set_post_ops(steps);
    }
    if (recipe_.fuse && epilogue.alpha != 1) {
      options.set_scales_mask(DNNL_ARG_WEIGHTS, 0);
      alpha = Layout({1}, dnnl::memory::data_type::f32, dnnl::memory::format_tag::a);
    }
    if (recipe_.fuse && epilogue.bias != nullptr)
      bias = layout_of(Matrices::flat(nullptr, c_.dtype, c_.columns), batched);
    const Layout a = layout_of(a_, batched);
    const Layout c = layout_of(c_, batched);
    if (!a || !b || !c) return std::nullopt;
    const dnnl::matmul::primitive_desc description(engine(), a, b, bias, c, options, true);
    if (!is_fast(description)) return std::nullopt;
    return Primitive(description, {{DNNL_ARG_SRC, a},
                                   {DNNL_ARG_WEIGHTS, description.weights_desc()},
                                   {DNNL_ARG_DST, c},
                                   {DNNL_ARG_BIAS, bias},
                                   {DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS, alpha}});
  }

  // A b that never changes, in the layout that oneDNN likes best. Null if it has no use for that.
  const Arranged* arrange(Launch& launch, const Product& product, KeptCopy& kept) {
    if (!arranged_matmul_) {
      const Layout any({b_.rows, b_.columns}, onednn_type(b_.dtype), dnnl::memory::format_tag::any);
      arranged_matmul_ = while_planning(threads_, [&] { return make_matmul(product.epilogue, any); });
      may_arrange_ = arranged_matmul_.has_value();
      if (!may_arrange_) return nullptr;
    }
    const Layout& layout = arranged_matmul_->layout(1);
    return &Arranged::in(kept, layout, 1, [&](char* memory) {
      Primitive reorder =
          while_planning(threads_, [&] { return make_reorder(layout_of(b_, false), layout); });
      void* from = padded(launch, product.b, b_).data;
      void* scratchpad = reorder.take_scratchpad(launch);
      const TeamScope team(threads_);
      reorder.run(scratchpad, {from, memory});
    });
  }

  int threads_;
  Recipe recipe_;
  Matrices a_;  // these three give only the layout
  Matrices b_;
  Matrices c_;
  std::optional<Primitive> matmul_;
  bool may_arrange_;
  std::optional<Primitive> arranged_matmul_;
};

}  // namespace

std::unique_ptr<Plan<DlopGemm>> plan_matmul(int threads, const DlopGemm& gemm, int64_t depth) {
  const Product product = Product::of(gemm);
  // oneDNN fixes beta when it plans.
  const bool may_fuse =
      (gemm.beta == 0 || gemm.beta == 1) &&
      (product.epilogue.offsets.before != 0 || may_round_before(gemm.activation, gemm.c->dtype));
  for (const bool loop : {false, true}) {
    for (const bool fuse : {true, false}) {
      auto plan = std::make_unique<MatmulPlan>(threads, product, depth, Recipe{fuse, loop});
      if ((may_fuse || !fuse) && while_planning(threads, [&] { return plan->prepare(product.epilogue); }))
        return plan;
    }
  }
  return nullptr;
}

}  // namespace dlop::impl::cpu
