// Shares a GEMM between the library and the kernels around it. The library is column-major, so it is asked
// for c's transpose: b's transpose times a's, which are the same bytes.
#include <algorithm>

#include "backend/cuda/libraries.h"
#include "backend/cuda/operations.h"

namespace dlop::impl::cuda {
namespace {

// Kernels for 8-bit types need K innermost in both operands, and sizes and addresses in multiples of this.
constexpr int64_t kStep = 16;

struct Recipe {
  // Packed operands are copied to workspace, padded with zeros. Widened ones change their dtype too.
  enum class Operands { AsTheyLie, Packed, Widened } operands;
  // The library writes c with the whole epilogue; or with all but the activation; or a bare product.
  enum class Result { Activated, Biased, Bare } result;
};
using enum Recipe::Operands;
using enum Recipe::Result;

int64_t padded(int64_t size) { return (size + kStep - 1) / kStep * kStep; }

// It holds every value exactly, and every GPU multiplies it.
DLDataType widened(DLDataType dtype) {
  return is_8_bit_integer(dtype) || dtype == kF64 ? kF64 : dtype.bits == 8 ? kF16 : kF32;
}
DLDataType product_dtype(DLDataType dtype) { return dtype == kI8 ? kI32 : dtype == kF64 ? kF64 : kF32; }

View transposed(const DLTensor& tensor) {
  View view(tensor);
  std::swap(view.shape[1], view.shape[2]);
  std::swap(view.strides[1], view.strides[2]);
  return view;
}

// The transpose of an operand, as the library sees it.
Matrix matrix_of(const DLTensor& tensor) {
  const int inner = tensor.strides[2] == 1 ? 2 : 1;
  return {tensor.dtype,      tensor.shape[inner], tensor.shape[3 - inner], tensor.strides[3 - inner],
          tensor.strides[0], inner == 1};
}

// A tensor with dense rows, with no memory yet. A matrix that the batch shares stays shared.
View layout_like(const DLTensor& model, DLDataType dtype, int64_t rows, int64_t columns) {
  View view(nullptr, model.device, dtype, {{model.shape[0], rows, columns}});
  check_layout(view, "workspace");
  if (model.strides[0] == 0) view.strides[0] = 0;
  return view;
}

// The three tensors that the library gets.
struct Layouts {
  Layouts(const DlopGemm& gemm, Recipe recipe) : a(*gemm.a), b(*gemm.b), c(*gemm.c) {
    int64_t m = c.shape[1];
    int64_t n = c.shape[2];
    if (recipe.operands != AsTheyLie) {
      if (recipe.result == Bare) m = padded(m), n = padded(n);
      const int64_t k = padded(a.shape[2]);
      const bool widen = recipe.operands == Widened;
      a = layout_like(*gemm.a, widen ? widened(a.dtype) : a.dtype, m, k);
      b = transposed(layout_like(*gemm.b, widen ? widened(b.dtype) : b.dtype, n, k));
    }
    if (recipe.result == Bare) c = View(nullptr, c.device, product_dtype(a.dtype), {{c.shape[0], m, n}});
  }

  View a;
  View b;
  View c;
};

// Whether the library's epilogue is known to mean what the request's does.
bool may_fuse(const DlopGemm& gemm, Recipe recipe) {
  const DLDataType a = gemm.a->dtype;
  const DLDataType c = gemm.c->dtype;
  if (recipe.operands == Widened) return false;
  if (is_8_bit_integer(a)) {
    return c == kI32 && gemm.alpha == 1 && gemm.beta == 0 && gemm.bias == nullptr &&
           gemm.activation == DLOP_ACTIVATION_NONE;
  }
  // The library has its own ideas of the bias's dtype for an f32 result of narrower operands.
  if (gemm.bias != nullptr && c == kF32 && a != kF32) return false;
  // Its search for an algorithm never sees beta, and FP8 with both may fail only when it runs.
  if (a.bits == 8 && gemm.bias != nullptr && gemm.beta != 0) return false;
  if (gemm.activation == DLOP_ACTIVATION_RELU) return true;
  // A smooth activation must not get a sum that has been rounded to 16 bits.
  if (recipe.result == Biased) return gemm.activation == DLOP_ACTIVATION_NONE || c.bits != 16;
  // Its tanh is an approximation, good enough only for 16 bits.
  return gemm.activation == DLOP_ACTIVATION_GELU_TANH && c.bits == 16;
}

bool suits_8_bits(const Matmul& matmul) {
  int64_t steps = matmul.alignment;
  for (const Matrix& matrix : {matmul.left, matmul.right, matmul.result}) {
    steps |= matrix.rows | matrix.leading | (matmul.batches > 1 ? matrix.batch_stride : 0);
  }
  return matmul.right.dtype != kU8 && matmul.left.transposed && !matmul.right.transposed &&
         steps % kStep == 0;
}

class GemmPlan final : public Plan<DlopGemm>, public Plan<ScaledGemm> {
 public:
  GemmPlan(Backend& backend, MatmulPlanner planner) : backend_(backend), planner_(planner) {}

  void run(Launch& launch, const DlopGemm& gemm) override { run(launch, ScaledGemm{gemm, {}}); }

  void run(Launch& launch, const ScaledGemm& gemm) override {
    uintptr_t addresses = 0;
    for (const float* scale : gemm.scales) addresses |= reinterpret_cast<uintptr_t>(scale) % kStep;
    for (const DLTensor* tensor : {gemm.a, gemm.b, gemm.c, gemm.bias}) {
      if (tensor != nullptr) addresses |= reinterpret_cast<uintptr_t>(tensor->data);
    }
    size_t kind = 0;
    while (addresses % kAlignments[kind] != 0) ++kind;
    if (!choices_[kind]) choices_[kind] = choose(launch, gemm, kAlignments[kind]);
    follow(launch, gemm, *choices_[kind]);
  }

 private:
  // An algorithm may count on its pointers' alignment, so there is a choice for each of these.
  static constexpr std::array<uint32_t, 3> kAlignments{kFullAlignment, kStep, 1};

  struct Choice {
    Recipe recipe;
    Layouts layouts;
    std::unique_ptr<Plan<MatmulData>> matmul;
  };

  std::unique_ptr<Choice> choose(Launch& launch, const ScaledGemm& gemm, uint32_t alignment) const {
    for (const auto operands : {AsTheyLie, Packed, Widened}) {
      for (const auto result : {Activated, Biased, Bare}) {
        const Recipe recipe{operands, result};
        if (result != Bare && !may_fuse(gemm, recipe)) continue;
        const Layouts layouts(gemm, recipe);
        const Matmul matmul{matrix_of(layouts.b),
                            matrix_of(layouts.a),
                            matrix_of(layouts.c),
                            layouts.c.shape[0],
                            result != Bare && gemm.bias != nullptr,
                            result != Bare && gemm.beta != 0,
                            result != Bare && gemm.scales[0] != nullptr,
                            result == Activated ? gemm.activation : DLOP_ACTIVATION_NONE,
                            launch.settings().allow_tf32,
                            operands != AsTheyLie && result == Bare ? kAlignments[0] : alignment};
        if (layouts.a.dtype.bits == 8 && !suits_8_bits(matmul)) continue;
        if (auto plan = planner_(launch, matmul))
          return std::make_unique<Choice>(recipe, layouts, std::move(plan));
      }
    }
    fail(DLOP_UNSUPPORTED, "cuBLASLt cannot multiply {} by {}", describe(*gemm.a), describe(*gemm.b));
  }

  // Both have K as their last dimension.
  void* pack(Launch& launch, const DLTensor& operand, View to) const {
    View from(operand);
    if (from.strides[0] == 0) from.shape[0] = to.shape[0] = 1;
    to.data = aligned_workspace(launch, byte_count(to));
    if (element_count(to) != element_count(from)) backend_.zero(launch, to.data, byte_count(to));
    std::copy_n(from.shape, 3, to.shape);
    from.dtype == to.dtype ? copy(launch, from, to) : transform(launch, from, to);
    return to.data;
  }

  void follow(Launch& launch, const ScaledGemm& gemm, const Choice& choice) const {
    const auto& [recipe, layouts, matmul] = choice;
    const DLTensor& c = *gemm.c;
    MatmulData data{
        gemm.b->data, gemm.a->data, c.data,         gemm.bias != nullptr ? gemm.bias->data : nullptr,
        gemm.alpha,   gemm.beta,    gemm.scales[1], gemm.scales[0]};
    if (recipe.operands != AsTheyLie) {
      data.left = pack(launch, transposed(*gemm.b), transposed(layouts.b));
      data.right = pack(launch, *gemm.a, layouts.a);
    }
    if (recipe.result == Bare) {
      View product = layouts.c;
      product.data = aligned_workspace(launch, byte_count(product));
      matmul->run(launch, {data.left, data.right, product.data, nullptr, 1, 0});
      return transform(launch, product, c,
                       {gemm.alpha, gemm.beta, gemm.bias, 2, gemm.activation, gemm.scales});
    }
    matmul->run(launch, data);
    if (recipe.result == Activated || gemm.activation == DLOP_ACTIVATION_NONE) return;
    if (is_dense(c)) return activate(launch, {sizeof(DlopActivate), &c, nullptr, &c, gemm.activation});
    transform(launch, c, c, {.activation = gemm.activation});
  }

  Backend& backend_;
  MatmulPlanner planner_;
  std::array<std::unique_ptr<Choice>, kAlignments.size()> choices_;
};

class ActivatePlan final : public Plan<DlopActivate> {
 public:
  void run(Launch& launch, const DlopActivate& request) override { activate(launch, request); }
};

}  // namespace

std::unique_ptr<Plan<DlopGemm>> plan_gemm(Backend& backend, MatmulPlanner planner) {
  return std::make_unique<GemmPlan>(backend, planner);
}

std::unique_ptr<Plan<ScaledGemm>> plan_scaled_gemm(Backend& backend, MatmulPlanner planner) {
  return std::make_unique<GemmPlan>(backend, planner);
}

std::unique_ptr<Plan<DlopActivate>> plan_activate() { return std::make_unique<ActivatePlan>(); }

}  // namespace dlop::impl::cuda
