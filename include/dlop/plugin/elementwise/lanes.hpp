// A graph as a loop over vectors, for one instruction set. loops.hpp includes this once for each, with:
//   DLOP_ISA_      the namespace to define
//   DLOP_BYTES_    the size of a vector
//   DLOP_TARGET_   the attributes of every function here. GCC fixes the form of a vector comparison before it
//                  inlines, so one set of templates cannot serve all instruction sets.
// IWYU pragma: private, include <dlop/elementwise.hpp>

namespace dlop::detail::DLOP_ISA_ {

using F32 = float __attribute__((vector_size(DLOP_BYTES_)));
using F64 = double __attribute__((vector_size(DLOP_BYTES_)));
using Bits = uint64_t __attribute__((vector_size(DLOP_BYTES_)));

#define DLOP_LANES_ inline __attribute__((always_inline, DLOP_TARGET_))

// The vector layer's functions.
#define DLOP_FUNCTION_(name, parameters, ...)                              \
  template <class V>                                                       \
  inline __attribute__((flatten, DLOP_TARGET_)) V name parameters {        \
    using Whole = simd::Vector<std::decay_t<decltype(a[0])>, DLOP_BYTES_>; \
    return simd::name(__VA_ARGS__).raw;                                    \
  }
#define DLOP_OF_ONE_(name, ...) DLOP_FUNCTION_(name, (V a), Whole(a))
#define DLOP_OF_TWO_(name, ...) DLOP_FUNCTION_(name, (V a, V b), Whole(a), Whole(b))
DLOP_FUNCTIONS_OF_ONE_(DLOP_OF_ONE_)
DLOP_FUNCTIONS_OF_TWO_(DLOP_OF_TWO_)
#undef DLOP_OF_ONE_
#undef DLOP_OF_TWO_
#undef DLOP_FUNCTION_

// A bool is a lane of all ones or all zeros. Operands that the opcode lacks are ignored.
template <DlopOpcode Opcode, class V>
DLOP_LANES_ V apply([[maybe_unused]] V a, [[maybe_unused]] V b, [[maybe_unused]] V c) {
#define DLOP_CASE_(OPCODE, result) \
  if constexpr (Opcode == DLOP_OPCODE_##OPCODE) return V(result);
#define DLOP_OF_ONE_(name, OPCODE, ...) DLOP_CASE_(OPCODE, name(a))
#define DLOP_OF_TWO_(name, OPCODE, ...) DLOP_CASE_(OPCODE, name(a, b))
#define DLOP_OPERATOR_(symbol, OPCODE, ...) DLOP_CASE_(OPCODE, a symbol b)
  DLOP_CASE_(WHERE, (Bits(a) & Bits(b)) | (~Bits(a) & Bits(c)))
  DLOP_CASE_(LESS, a < b)
  DLOP_CASE_(LESS_EQUAL, a <= b)
  DLOP_CASE_(EQUAL, a == b)
  DLOP_CASE_(NOT, ~Bits(a))
  DLOP_CASE_(AND, Bits(a) & Bits(b))
  DLOP_CASE_(OR, Bits(a) | Bits(b))
  DLOP_CASE_(NEGATE, -a)
  DLOP_OPERATORS_(DLOP_OPERATOR_)
  DLOP_FUNCTIONS_OF_ONE_(DLOP_OF_ONE_)
  DLOP_FUNCTIONS_OF_TWO_(DLOP_OF_TWO_)
#undef DLOP_OPERATOR_
#undef DLOP_OF_TWO_
#undef DLOP_OF_ONE_
#undef DLOP_CASE_
}

template <class Program, class T>
struct Loop {
  using V = std::conditional_t<sizeof(T) == 4, F32, F64>;
  static constexpr int kConstants = Program::kInputs + Program::kAttrs;
  static constexpr int kSteps = Program::kGraph.first_step;
  static constexpr int kEnd = Program::kGraph.size;

  __attribute__((DLOP_TARGET_ DLOP_NO_FMA_)) static DlopStatus run(void*, const void* const* inputs,
                                                                   void* const* outputs, const double* attrs,
                                                                   int64_t count) {
    // Copies, which no store can change, so that they stay in registers.
    const T* from[Program::kInputs];
    T* to[Program::kOutputs];
    for (int i = 0; i < Program::kInputs; ++i) from[i] = static_cast<const T*>(inputs[i]);
    for (int i = 0; i < Program::kOutputs; ++i) to[i] = static_cast<T*>(outputs[i]);
    V values[kEnd];
    set_attrs(values, attrs, Indices<Program::kAttrs>());
    set_constants(values, Indices<kSteps - kConstants>());
    for (int64_t at = 0; at < count; at += sizeof(V) / sizeof(T)) {
      load(values, from, at, Indices<Program::kInputs>());
      compute<kSteps>(values, Indices<kEnd - kSteps>());
      store(values, to, at, Indices<Program::kOutputs>());
    }
    return DLOP_OK;
  }

 protected:
  template <int... I>
  static DLOP_LANES_ void set_attrs([[maybe_unused]] V* values, [[maybe_unused]] const double* attrs,
                                    Each<I...>) {
    ((values[Program::kInputs + I] = static_cast<T>(attrs[I]) - V{}), ...);
  }

  template <int... I>
  static DLOP_LANES_ void set_constants([[maybe_unused]] V* values, Each<I...>) {
    ((values[kConstants + I] = static_cast<T>(NodeOf<Program, kConstants + I>::kConstant) - V{}), ...);
  }

  template <int... I>
  static DLOP_LANES_ void load(V* values, const T* const* from, int64_t at, Each<I...>) {
    (__builtin_memcpy(&values[I], from[I] + at, sizeof(V)), ...);
  }

  template <int First, int... I>
  static DLOP_LANES_ void compute([[maybe_unused]] V* values, Each<I...>) {
    ((values[First + I] = apply<NodeOf<Program, First + I>::kOpcode>(values[NodeOf<Program, First + I>::kA],
                                                                     values[NodeOf<Program, First + I>::kB],
                                                                     values[NodeOf<Program, First + I>::kC])),
     ...);
  }

  template <int... I>
  static DLOP_LANES_ void store(const V* values, T* const* to, int64_t at, Each<I...>) {
    (__builtin_memcpy(to[I] + at, &values[Program::kGraph.results[I]], sizeof(V)), ...);
  }
};

// A DlopPass, for tensors of `Element`. `Program` has `kUses` too.
template <class Program, class Element>
struct Pass : Loop<Program, float> {
  using Base = Loop<Program, float>;
  using Whole = simd::Vector<float, DLOP_BYTES_>;

  __attribute__((flatten, DLOP_TARGET_ DLOP_NO_FMA_)) static DlopStatus run(void*, const void* const* inputs,
                                                                            void* const* outputs,
                                                                            const double* attrs,
                                                                            int64_t count) {
    const void* from[Program::kInputs];
    void* to[Program::kOutputs];
    F32 values[Base::kEnd], totals[Program::kOutputs];
    for (int i = 0; i < Program::kInputs; ++i) from[i] = inputs[i];
    for (int i = 0; i < Program::kOutputs; ++i) {
      to[i] = outputs[i];
      totals[i] = (Program::kUses[Program::kInputs + i] == DLOP_USE_MAX ? -__builtin_inff() : 0) - F32{};
    }
    Base::set_attrs(values, attrs, Indices<Program::kAttrs>());
    Base::set_constants(values, Indices<Base::kSteps - Base::kConstants>());
    for (int64_t at = 0; at < count; at += Whole::kLanes) {
      read(values, from, at, Indices<Program::kInputs>());
      Base::template compute<Base::kSteps>(values, Indices<Base::kEnd - Base::kSteps>());
      write(values, totals, to, at, Indices<Program::kOutputs>());
    }
    for (int i = 0; i < Program::kOutputs; ++i) {
      const DlopUse use = Program::kUses[Program::kInputs + i];
      if (use == DLOP_USE_SUM) *static_cast<float*>(to[i]) = simd::reduce_sum(Whole(totals[i]));
      if (use == DLOP_USE_MAX) *static_cast<float*>(to[i]) = simd::reduce_max(Whole(totals[i]));
    }
    return DLOP_OK;
  }

 private:
  template <int I>
  using Stored = std::conditional_t<Program::kUses[I] == DLOP_USE_TENSOR, Element, float>;

  template <int... I>
  static DLOP_LANES_ void read(F32* values, const void* const* from, int64_t at, Each<I...>) {
    ((values[I] = Whole::load(static_cast<const Stored<I>*>(from[I]) + at).raw), ...);
  }

  template <int I>
  static DLOP_LANES_ void write_one(F32 value, [[maybe_unused]] F32& total, [[maybe_unused]] Stored<I>* to) {
    if constexpr (Program::kUses[I] == DLOP_USE_ADDED) value += Whole::load(to).raw;
    if constexpr (Program::kUses[I] == DLOP_USE_SUM) total += value;
    if constexpr (Program::kUses[I] == DLOP_USE_MAX) total = simd::max(Whole(total), Whole(value)).raw;
    if constexpr (Program::kUses[I] < DLOP_USE_SUM) Whole(value).store(to);
  }

  template <int... I>
  static DLOP_LANES_ void write(const F32* values, F32* totals, void* const* to, int64_t at, Each<I...>) {
    constexpr int kFirst = Program::kInputs;
    (write_one<kFirst + I>(
         values[Program::kGraph.results[I]], totals[I],
         static_cast<Stored<kFirst + I>*>(to[I]) + (Program::kUses[kFirst + I] < DLOP_USE_SUM ? at : 0)),
     ...);
  }
};

// Runs any Steps, which are its context, whose opcodes are among the bits of `kOpcodes`.
template <class T, uint64_t kOpcodes>
struct Interpreter {
  static DlopStatus run(void* context, const void* const* inputs, void* const* outputs, const double* attrs,
                        int64_t count) {
    const Steps& steps = *static_cast<const Steps*>(context);
    constexpr int64_t kOnStack = 16384 / kBytes, kLongest = 1024 / kBytes, kShortest = 256 / kBytes;
    int64_t tile = kLongest;
    while (tile > kShortest && steps.fixed + steps.tiles * tile > kOnStack) tile /= 2;
    const int64_t vectors = steps.fixed + steps.tiles * tile;
    alignas(kBytes) char on_stack[kOnStack * kBytes];
    void* const on_heap =
        vectors > kOnStack ? __builtin_malloc(static_cast<size_t>(vectors * kBytes)) : nullptr;
    if (vectors > kOnStack && !on_heap) return DLOP_OUT_OF_MEMORY;
    Frame frame{steps, inputs, on_heap ? static_cast<char*>(on_heap) : on_stack, tile * kBytes, 0};
    frame.fill(attrs);
    for (const int64_t end = count * int64_t{sizeof(T)}; frame.at < end; frame.at += frame.tile)
      frame.run(end - frame.at < frame.tile ? end - frame.at : frame.tile, outputs);
    __builtin_free(on_heap);
    return DLOP_OK;
  }

 private:
  using V = std::conditional_t<sizeof(T) == 4, F32, F64>;
  static constexpr int64_t kBytes = DLOP_BYTES_;

  // Its byte i is at `data + (i & mask)`.
  struct Operand {
    const char* data;
    int64_t mask;
  };
  using Step = void (*)(const Operand*, char*, int64_t);

  static DLOP_LANES_ V load(const Operand& from, int64_t at) {
    V value;
    __builtin_memcpy(&value, from.data + (at & from.mask), sizeof value);
    return value;
  }

  // An INPUT copies.
  template <DlopOpcode kOpcode>
  __attribute__((DLOP_TARGET_ DLOP_NO_FMA_)) static void step(const Operand* from, char* to, int64_t bytes) {
    const Operand a = from[0], b = from[1], c = from[2];
    for (int64_t at = 0; at < bytes; at += kBytes) {
      V value = load(a, at);
      if constexpr (kOpcode != DLOP_OPCODE_INPUT) value = apply<kOpcode>(value, load(b, at), load(c, at));
      __builtin_memcpy(to + at, &value, sizeof value);
    }
  }

  template <DlopOpcode kOpcode>
  static constexpr Step step_if_used() {
    if constexpr (kOpcode == DLOP_OPCODE_INPUT ||
                  (kOpcode > DLOP_OPCODE_CONSTANT && (kOpcodes >> kOpcode & 1))) {
      return step<kOpcode>;
    } else {
      return nullptr;
    }
  }

  template <int... kEach>
  static Step step_for(DlopOpcode opcode, Each<kEach...>) {
    static constexpr Step kTable[] = {step_if_used<kEach>()...};
    return kTable[opcode];
  }

  // Sizes and positions are in bytes.
  struct Frame {
    const Steps& steps;
    const void* const* inputs;
    char* scratch;
    int64_t tile;
    int64_t at;

    char* own(int32_t node) const {
      const Steps::Place place = steps.places[node];
      return scratch +
             (place.kind == place.kFixed ? place.index * kBytes : steps.fixed * kBytes + place.index * tile);
    }
    Operand input(int32_t index) const { return {static_cast<const char*>(inputs[index]) + at, -1}; }
    Operand operand(int32_t node) const {
      const Steps::Place place = steps.places[node];
      return place.kind == place.kArgument ? input(place.index)
                                           : Operand{own(node), place.kind == place.kTile ? -1 : 0};
    }

    __attribute__((DLOP_TARGET_)) void fill(const double* attrs) const {
      for (int32_t i = 0; i < steps.size; ++i) {
        if (steps.places[i].kind != Steps::Place::kFixed) continue;
        const DlopNode& node = steps.nodes[i];
        const V value =
            static_cast<T>(node.opcode == DLOP_OPCODE_ATTR ? attrs[node.index] : node.constant) - V{};
        __builtin_memcpy(own(i), &value, sizeof value);
      }
    }

    void run(int64_t bytes, void* const* outputs) const {
      for (int32_t i = 0; i < steps.size; ++i) {
        if (steps.places[i].kind != Steps::Place::kTile) continue;
        const DlopNode& node = steps.nodes[i];
        const Operand first = node.operands[0] < 0 ? input(node.index) : operand(node.operands[0]);
        const Operand all[] = {first, node.operands[1] < 0 ? first : operand(node.operands[1]),
                               node.operands[2] < 0 ? first : operand(node.operands[2])};
        step_for(node.opcode, Indices<kNumOpcodes>())(all, own(i), bytes);
      }
      for (int32_t i = 0; i < steps.outputs; ++i) {
        const Operand result = operand(steps.results[i]), all[] = {result, result, result};
        step<DLOP_OPCODE_INPUT>(all, static_cast<char*>(outputs[i]) + at, bytes);
      }
    }
  };
};

#undef DLOP_LANES_

}  // namespace dlop::detail::DLOP_ISA_

#undef DLOP_ISA_
#undef DLOP_BYTES_
#undef DLOP_TARGET_
