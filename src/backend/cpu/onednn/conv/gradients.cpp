// A gradient's pass is one primitive, on oneDNN's own threads, unless that cannot be trusted with it.
#include <atomic>

#include "backend/cpu/onednn/conv/describe.h"
#include "backend/cpu/onednn/conv/patches.h"
#include "backend/cpu/onednn/elements.h"

namespace dlop::impl::cpu {
namespace {

View dense_f32(const DLTensor& like, void* data = nullptr) {
  return {data, like.device, kF32, shape_of(like)};
}

// Takes a tensor to the dtype and the layout that the primitive chose, or back. The tensor may be absent.
class Operand {
 public:
  // With no primitive, those are f32 and dense.
  Operand(const DLTensor* tensor, const std::optional<ConvPrimitive>& pass, size_t index, bool written,
          int64_t groups = 1)
      : dtype_(pass ? pass->dtype : kF32), written_(written) {
    if (tensor == nullptr) return;
    const Layout given = given_layout(*tensor, dtype_, groups);
    const Layout chosen =
        pass ? pass->primitive.layout(index) : given_layout(dense_f32(*tensor), kF32, groups);
    bytes_ = chosen.get_size();
    if (given != chosen) reorder_ = written ? make_reorder(chosen, given) : make_reorder(given, chosen);
  }

  // Gives the memory for the primitive.
  void* open(Launch& launch, const DLTensor* tensor) {
    if (tensor == nullptr) return nullptr;
    given_ = Matrices::flat(tensor->data, tensor->dtype, element_count(*tensor));
    typed_ = tensor->dtype == dtype_ ? given_ : given_.scratch(launch, dtype_);
    arranged_ = reorder_ ? launch.workspace(bytes_) : typed_.data;
    if (!written_) {
      transform(launch, given_, typed_);
      if (reorder_) reorder_->run(reorder_->take_scratchpad(launch), {typed_.data, arranged_});
    }
    return arranged_;
  }

  // Brings what the primitive wrote to the tensor that was opened.
  void close(Launch& launch) {
    if (!written_ || bytes_ == 0) return;
    if (reorder_) reorder_->run(reorder_->take_scratchpad(launch), {arranged_, typed_.data});
    transform(launch, typed_, given_);
  }

 private:
  DLDataType dtype_;
  bool written_;
  size_t bytes_ = 0;
  std::optional<Primitive> reorder_;
  Matrices given_{};
  Matrices typed_{};
  void* arranged_ = nullptr;
};

class GradientPass final : public ConvPass {
 public:
  GradientPass(int threads, const DlopConv& conv, Instructions has)
      : threads_(threads),
        pass_(make_primitive(conv, has)),
        x_(conv.x, pass_, 0, conv.pass == DLOP_CONV_GRAD_INPUT),
        w_(conv.w, pass_, 1, conv.pass == DLOP_CONV_GRAD_WEIGHT, conv.groups),
        y_(conv.y, pass_, 2, false),
        bias_(conv.bias, pass_, 3, true) {}

  bool run(Launch& launch, const DlopConv& conv) override {
    const TeamScope team(threads_);
    const auto data = {x_.open(launch, conv.x), w_.open(launch, conv.w), y_.open(launch, conv.y),
                       bias_.open(launch, conv.bias)};
    pass_ ? pass_->primitive.run(pass_->primitive.take_scratchpad(launch), data)
          : use_patches(launch, conv, data.begin());
    for (Operand* operand : {&x_, &w_, &bias_}) operand->close(launch);
    if (!pass_ || pass_->dtype == kF32) return true;
    const DLTensor& written = conv.pass == DLOP_CONV_GRAD_INPUT ? *conv.x : *conv.w;
    const Matrices all = Matrices::flat(written.data, written.dtype, element_count(written));
    std::atomic<bool> sound = true;
    launch.parallel_for(all.columns, 1 << 16, [&](int64_t begin, int64_t end) {
      if (has_nan(all.dtype, all.at(0, begin), end - begin)) sound = false;
    });
    return sound;
  }

 private:
  static std::optional<ConvPrimitive> make_primitive(const DlopConv& conv, Instructions has) {
    if (!onednn_may_convolve(conv)) return std::nullopt;
    return ConvPrimitive::make(conv, has, !is_dense(*conv.x) || !is_dense(*conv.y), false);
  }

  void use_patches(Launch& launch, DlopConv conv, void* const* data) const {
    std::array<View, 4> views;
    const std::array operands{&conv.x, &conv.w, &conv.y, &conv.bias};
    for (size_t i = 0; i < views.size(); ++i) {
      if (*operands[i] != nullptr) *operands[i] = &(views[i] = dense_f32(**operands[i], data[i]));
    }
    convolve_by_patches(launch, threads_, conv);
  }

  int threads_;
  std::optional<ConvPrimitive> pass_;
  Operand x_;
  Operand w_;
  Operand y_;
  Operand bias_;
};

}  // namespace

std::unique_ptr<ConvPass> make_gradient_pass(int threads, const DlopConv& conv, Instructions has) {
  return while_planning(threads, [&] { return std::make_unique<GradientPass>(threads, conv, has); });
}

}  // namespace dlop::impl::cpu
