// Turns a function with typed parameters into the ABI's callback.
// IWYU pragma: private, include <dlop/plugin.hpp>
#ifndef DLOP_PLUGIN_ADAPTER_HPP_
#define DLOP_PLUGIN_ADAPTER_HPP_

#include <dlop/plugin/parameter.hpp>
#include <utility>

namespace dlop::detail {

template <class T>
using ParameterOf = Parameter<std::remove_cv_t<std::remove_reference_t<T>>>;

// The compiler's message names `T`.
template <class Source, class T>
constexpr bool accept_parameter() {
  using Own = typename ParameterOf<T>::Source;
  constexpr bool ok = ParameterOf<T>::kKind != kEnd && (std::is_void_v<Own> || std::is_same_v<Own, Source>);
  static_assert(ok || !std::is_same_v<Source, DlopCall>,
                "dlop: a kernel cannot take this type. It may take OpResource&, State<T>, Input, Mutable, "
                "Output, DynamicOutput, CsrInput, CsrOutput, RowSparseInput, RowSparseOutput, Optional<> or "
                "Variadic<> of those tensors, and attributes as int64_t, double, float, bool, Str, DType, "
                "Ints, Floats, Bools, Strs or Optional<> of those");
  static_assert(ok || !std::is_same_v<Source, DlopInference>,
                "dlop: an inference callback cannot take this type. It may take Inference&, Shape, "
                "Optional<Shape>, Variadic<Shape>, and attributes as int64_t, double, float, bool, Str, "
                "DType, Ints, Floats, Bools, Strs or Optional<> of those");
  return ok;
}

// How many of the first `end` parameters have the role of that at `position`, and all of `marks`.
constexpr int32_t count_in_role(const Kind* kinds, size_t position, size_t end, Kind marks) {
  int32_t count = 0;
  for (size_t i = 0; i < end; ++i)
    count += (kinds[i] & (kRole | marks)) == ((kinds[position] & kRole) | marks);
  return count;
}

// Lets a temporary bind to a reference parameter.
template <class T>
T& as_lvalue(T&& value) {
  return static_cast<T&>(value);
}

template <class Source, auto Function, class Type = decltype(Function)>
struct Adapter {
  static_assert(sizeof(Type) == 0,
                "dlop: a kernel or an inference callback must be a function returning void");
  static constexpr bool kValid = false;
};

template <class Source, auto Function, class... Parameters>
struct Adapter<Source, Function, void (*)(Parameters...)> {
  static constexpr bool kValid = (accept_parameter<Source, Parameters>() && ...);
  static constexpr Kind kKinds[] = {ParameterOf<Parameters>::kKind..., kEnd};

  static DlopStatus compute(const DlopCall* call) {
    try {
#ifdef DLOP_DEBUG
      const RunningCall running(call);
#endif
      apply(call, std::index_sequence_for<Parameters...>());
      return DLOP_OK;
    } catch (...) {
      return report(call->resource);
    }
  }

  static DlopStatus infer(void*, DlopInference* inference) {
    try {
      apply(inference, std::index_sequence_for<Parameters...>());
      return DLOP_OK;
    } catch (...) {
      return report(inference);
    }
  }

  static DlopKernel kernel() {
    static_assert((0 + ... + int{kIsState<Parameters>}) <= 1, "dlop: a kernel may take only one State");
    DlopKernel described{sizeof described, DLOP_ANY_DEVICE, compute, nullptr, nullptr, nullptr};
    (add_state<Parameters>(described), ...);
    return described;
  }

 private:
  template <class T>
  static constexpr bool kIsState = ParameterOf<T>::kKind == (kService | kMutable);

  // All lists of a role have one length, so the number of tensors tells where each parameter's lie.
  template <class T, size_t Position>
  static auto get(const Source* source) {
    using Own = ParameterOf<T>;
    constexpr int32_t kIndex = count_in_role(kKinds, Position, Position, 0);
    constexpr int32_t kLists = count_in_role(kKinds, Position, sizeof...(Parameters), kVariadic);
    if constexpr (kLists == 0) {
      return Own::get(source, kIndex);
    } else {
      constexpr int32_t kSingles = count_in_role(kKinds, Position, sizeof...(Parameters), 0) - kLists;
      constexpr int32_t kListsBefore = count_in_role(kKinds, Position, Position, kVariadic);
      const int32_t length = (Own::count(source) - kSingles) / kLists;
      const int32_t first = kIndex + kListsBefore * (length - 1);
      if constexpr ((Own::kKind & kVariadic) != 0) {
        return Own::get(source, first, length);
      } else {
        return Own::get(source, first);
      }
    }
  }

  template <size_t... Positions>
  static void apply([[maybe_unused]] const Source* source, std::index_sequence<Positions...>) {
    Function(as_lvalue(get<Parameters, Positions>(source))...);
  }

  template <class T>
  static void add_state([[maybe_unused]] DlopKernel& described) {
    if constexpr (kIsState<T>) {
      described.create_state = ParameterOf<T>::create;
      described.destroy_state = ParameterOf<T>::destroy;
    }
  }
};

template <class Source, auto Function, class... Parameters>
struct Adapter<Source, Function, void (*)(Parameters...) noexcept>
    : Adapter<Source, Function, void (*)(Parameters...)> {};

}  // namespace dlop::detail

#endif  // DLOP_PLUGIN_ADAPTER_HPP_
