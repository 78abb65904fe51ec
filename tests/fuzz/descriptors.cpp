// Calls with arbitrary tensors, arguments and attributes. A malformed one must be refused, a warm call must
// judge as a new one does, and only what the op writes may change.
#include <array>

#include "definitions.h"
#include "harness.h"

namespace {

constexpr int kArenaBytes = 2048;
constexpr int64_t kMost = int64_t{1} << 62;

// Tensors lie in this memory, where they may overlap in any way.
using Arena = std::vector<char>;

const std::vector<std::string> kSignatures = {
    "add(a: T[...], b: T[...]) -> (y: T[...] reuses a)",
    "add_backward(grad_y: T[...], a: T[...], y: T[...]) -> (grad_a: T[...]?, grad_b: T[...])",
    "step(w: mut T[...], g: T[...]?) -> ()",
    "pair(x: T[*S]) -> (y: T[*S], z: T[*S]? reuses x)",
    "pair_backward(grad_y: T[*S], grad_z: T[*S]?) -> (grad_x: T[*S] views grad_y)",
    "same(x: T[*S]) -> (y: T[*S] views x, z: T[*S])",
    "many(xs: T[*S]+) -> (ys: T[*S]+)",
    "lists(ws: mut T[each *S]+, gs: T[each *S]+, lo: float? = None) -> ()",
    "alike(x: T[*S]) -> (y: T[*S] like x)",
    "ordered(x: T[..., A, B] order(1, 0)) -> (y: T[..., A, B] order(1, 0) reuses x)",
    "some(x: T[*S]) -> (y: T[n <= prod(S)])",
    R"(tuned(x: T[*S], k: int = 1, p: float = 0, b: bool = true, s: str = "a", to: dtype = f32,
             ks: int[] = [], ps: float[] = [], bs: bool[] = [], ss: str[] = []) -> (y: to[*S])
       where 0 <= p < 1, k > 0, len(ks) < 9)",
};

class Descriptor : public DlopTensor {
 public:
  // Ordinarily it has the shape `sizes`, and memory of its own as tensor number `position`.
  Descriptor(Choices& choices, std::vector<int64_t> sizes, DLDataType dtype, int position, Arena& arena)
      : DlopTensor{choices.rarely() ? choices.below(256) : sizeof(DlopTensor)}, sizes_(std::move(sizes)) {
    if (choices.below(8) == 1) sizes_.assign(choices.among({0, 1, 2, 3, 7, 32, 33}), 1);
    for (int64_t& size : sizes_) size = choices.below(8) == 1 ? choices.size() : size;
    dl.ndim = choices.rarely() ? choices.among({-1, 33, INT32_MAX, INT32_MIN}) : std::ssize(sizes_);
    dl.shape = choices.mostly(sizes_.data());
    dl.dtype = choices.dtype({&dtype, 1});
    dl.device = {choices.rarely() ? static_cast<DLDeviceType>(choices.below(70) - 1) : kDLCPU,
                 choices.mostly(0)};
    format = choices.mostly<DlopFormat>(DLOP_FORMAT_DENSE);
    flags = choices.below(4) == 1 ? choices.below(8) : 0;
    if (choices.below(2) == 1) {
      strides_.resize(sizes_.size());
      for (int64_t& stride : strides_)
        stride = choices.mostly(choices.among<int64_t>({1, 2, 0, -1, 4, 6, -4, 12}));
      dl.strides = strides_.data();
    }
    const int place = (position + choices.below(8)) % 8 * (kArenaBytes / 8);
    dl.data = choices.mostly(arena.data() + place);
    if (dl.data != nullptr) dl.byte_offset = choices.among({0, 4, 8, 16, 1, 64, 128});
    judge(arena);
  }

  bool malformed() const { return malformed_; }
  // Whether it is sound, but claims more memory than there is.
  bool imaginary() const { return imaginary_; }

 private:
  void judge(const Arena& arena) {
    if (struct_size < sizeof(DlopTensor) || format != DLOP_FORMAT_DENSE || dl.ndim < 0 ||
        dl.ndim > DLOP_MAX_RANK || (dl.ndim > 0 && dl.shape == nullptr) ||
        dlop_dtype_name(dl.dtype) == nullptr ||
        std::ranges::any_of(sizes_, [](int64_t size) { return size < 0; })) {
      return;
    }
    const int bytes = dl.dtype.bits / 8;
    const auto count = count_up_to(dl, kMost / bytes);
    if (!count || (*count > 0 && dl.data == nullptr)) return;
    __int128 low = 0;
    __int128 high = strides_.empty() ? *count : 1;
    for (size_t i = 0; i < strides_.size() && *count > 0; ++i) {
      (strides_[i] < 0 ? low : high) += static_cast<__int128>(strides_[i]) * (sizes_[i] - 1);
      if (high - low > kMost / bytes) return;
    }
    malformed_ = false;
    if (*count == 0) return;
    const int64_t first = address_of(dl, 0) - arena.data();
    imaginary_ = first + low * bytes < 0 || first + high * bytes > kArenaBytes;
  }

  std::vector<int64_t> sizes_;
  std::vector<int64_t> strides_;
  bool malformed_ = true;
  bool imaginary_ = false;
};

class Trial {
 public:
  Trial(const DlopOp& op, Choices& choices) : op_(op), choices_(choices), sizes_(choices.below(4)) {
    for (int64_t& size : sizes_) size = choices.size();
    dtype_ = choices.dtype({{{kDLFloat, 32, 1}, {kDLUInt, 8, 1}, {kDLFloat, 64, 1}}});
    num_inputs_ = choices.rarely() ? choices.below(5) : op.num_inputs;
    tensors_.resize(num_inputs_ + (choices.rarely() ? choices.below(5) : op.num_outputs));
    list_.resize(tensors_.size());
    for (size_t i = 0; i < tensors_.size(); ++i) replace(static_cast<int>(i));
  }

  void vary() {
    if (!tensors_.empty()) replace(choices_.below(static_cast<int>(tensors_.size())));
  }

  void run(DlopBoundCall* warm, DlopBoundCall* cold) {
    const auto any = [&](auto property) {
      return std::ranges::any_of(tensors_,
                                 [&](auto& tensor) { return tensor && std::invoke(property, tensor); });
    };
    ProbeLibrary::dry = any(&Descriptor::imaginary);
    // The host itself copies a view, with no memory that could be denied it.
    if (ProbeLibrary::dry && op_.num_outputs > 0 && (op_.outputs[0]->flags & DLOP_PARAM_VIEWS) != 0) return;

    const DlopArguments forward =
        arguments(std::span(list_).first(num_inputs_), std::span(list_).subspan(num_inputs_));
    std::ranges::fill(arena_, 0);
    const auto verdict = refusal(dlop_run(warm, &forward));
    expect(verdict || !any(&Descriptor::malformed));
    if (!ProbeLibrary::dry) expect_only_written_change(!verdict || dlop_result(warm)->partial != 0);
    expect(verdict == refusal(dlop_run(cold, &forward)));

    if (op_.backward == nullptr || ProbeLibrary::dry) return;
    const DlopArguments gradients =
        arguments(std::span(list_).subspan(num_inputs_), std::span(list_).first(num_inputs_));
    refusal(dlop_run_backward(cold, &forward, &gradients));
  }

 private:
  void replace(int position) {
    tensors_[position].reset();
    if (choices_.below(16) != 1) {
      tensors_[position] = std::make_unique<Descriptor>(choices_, sizes_, dtype_, position, arena_);
    }
    list_[position] = tensors_[position].get();
  }

  DlopArguments arguments(std::span<const DlopTensor*> inputs, std::span<const DlopTensor*> outputs) {
    DlopArguments made{choices_.rarely() ? choices_.below(256) : sizeof made, choices_.mostly(inputs.data()),
                       choices_.mostly(outputs.data())};
    made.num_inputs = choices_.rarely() ? -1 : std::ssize(inputs);
    made.num_outputs = choices_.rarely() ? -1 : std::ssize(outputs);
    made.unwanted = choices_.mostly(uint64_t{0});
    if (!choices_.rarely()) outputs_.serve(made);
    return made;
  }

  void expect_only_written_change(bool ran) const {
    Arena rest = arena_;
    for (int i = 0; ran && i < std::ssize(list_); ++i) {
      const bool written =
          i >= num_inputs_ ||
          (dlop::rules::param_at(dlop::rules::inputs_of(op_), i, num_inputs_).flags & DLOP_PARAM_MUT) != 0;
      if (list_[i] == nullptr || !written) continue;
      const DLTensor& tensor = list_[i]->dl;
      const auto count = count_up_to(tensor, kArenaBytes);
      expect(count.has_value());
      for (int64_t j = 0; j < *count; ++j) {
        std::fill_n(&rest[address_of(tensor, j) - arena_.data()], tensor.dtype.bits / 8, 0);
      }
    }
    static const Arena zeros(kArenaBytes);
    expect(rest == zeros);
  }

  const DlopOp& op_;
  Choices& choices_;
  std::vector<int64_t> sizes_;
  DLDataType dtype_;
  int num_inputs_;
  Arena arena_ = Arena(kArenaBytes);
  std::vector<std::unique_ptr<Descriptor>> tensors_;
  std::vector<const DlopTensor*> list_;
  Outputs outputs_;
};

}  // namespace

void fuzz(std::span<const uint8_t> input) {
  static const std::array libraries{ProbeLibrary(kSignatures, 0), ProbeLibrary(kSignatures, DLOP_OP_STRIDED)};
  Choices choices(input);
  ProbeLibrary::dry = false;
  if (choices.below(8) == 7) return load_arbitrary_definitions(choices);

  const auto ops = libraries[choices.below(2)].ops();
  expect(!ops.empty());
  const DlopOp& op = *ops[choices.below(static_cast<int>(ops.size()))];
  const Choices for_attrs = choices;
  const Call warm = bind(op, choices);
  if (!warm) return;
  Trial trial(op, choices);
  for (int round = 0; round < 4 && (round == 0 || !choices.done()); ++round) {
    Choices again = for_attrs;
    trial.run(warm.get(), bind(op, again).get());
    trial.vary();
  }
}
