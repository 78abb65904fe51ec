#include "backend/cpu/onednn/gemm/matmul.h"
#include "backend/cpu/onednn/gemm/product.h"
#include "backend/cpu/onednn/plans.h"

namespace dlop::impl::cpu {
namespace {

// A small c has too little to share among threads, so a long K is cut into runs too, by the shape alone.
int64_t count_runs(const Product& product) {
  constexpr int64_t kSmall = 128 * 128;
  constexpr int64_t kShortestRun = 4096;
  constexpr int64_t kMostRuns = 64;
  const Matrices& c = product.c;
  if (c.batches > 1 || c.rows * c.columns > kSmall || std::max(c.rows, c.columns) > 256 ||
      product.sum_dtype() == kI32)
    return 1;
  return static_cast<int64_t>(
      std::bit_floor<uint64_t>(std::clamp<int64_t>(product.depth() / kShortestRun, 1, kMostRuns)));
}

class OwnPlan final : public Plan<DlopGemm> {
 public:
  OwnPlan(int threads, GemmCode code) : threads_(threads), code_(code) {}

  void run(Launch& launch, const DlopGemm& gemm) override {
    const Product product = Product::of(gemm);
    if (const int64_t runs = count_runs(product); runs > 1) return multiply_in_runs(launch, product, runs);
    multiply(launch, product, launch.kept_copy(*gemm.b));
  }

 private:
  void multiply(Launch& launch, const Product& product, KeptCopy* kept) const {
    if (code_ == GemmCode::kTiny) return multiply_tiny(launch, threads_, product);
    if (code_ == GemmCode::kStreamed) return multiply_streamed(launch, threads_, product);
    multiply_packed(launch, threads_, product, kept);
  }

  // The runs are a batch of products. What is left of K after them is added to the first.
  void multiply_in_runs(Launch& launch, const Product& whole, int64_t runs) const {
    const auto [a, b, c, epilogue] = whole;
    const int64_t length = whole.depth() / runs;
    const auto batch = [&](Matrices first, int64_t step) {
      first.batches = runs;
      first.batch_stride = length * step;
      return first;
    };
    const Matrices sums = batch(c, 0).scratch(launch, whole.sum_dtype());
    const Product parts{batch(a.part(0, 0, a.rows, length), a.column_stride),
                        batch(b.part(0, 0, length, b.columns), b.row_stride), sums};
    multiply(launch, parts, nullptr);
    const Matrices total = sums.matrix(0);
    if (const int64_t done = runs * length; done < whole.depth())
      multiply_packed(launch, threads_,
                      {a.part(0, done, a.rows, runs), b.part(done, 0, runs, b.columns), total, {.beta = 1}});
    for (int64_t run = 1; run < runs; ++run) transform_matrix(sums.matrix(run), total, {.beta = 1});
    transform_matrix(total, c, epilogue);
  }

  int threads_;
  GemmCode code_;
};

}  // namespace

std::unique_ptr<Plan<DlopGemm>> plan_gemm(int threads, const DlopGemm& gemm) {
  const GemmPath path = choose_gemm_path(gemm, allowed_instructions());
  if (path.code == GemmCode::kOneDnn) {
    if (auto plan = plan_matmul(threads, gemm, path.depth)) return plan;
  }
  return std::make_unique<OwnPlan>(threads, path.code);
}

}  // namespace dlop::impl::cpu
