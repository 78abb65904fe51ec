// The types that a kernel or an inference callback may take, and how each is read from a call.
// IWYU pragma: private, include <dlop/plugin.hpp>
#ifndef DLOP_PLUGIN_PARAMETER_HPP_
#define DLOP_PLUGIN_PARAMETER_HPP_

#include <dlop/plugin/fit.hpp>
#include <dlop/plugin/inference.hpp>
#include <dlop/plugin/resource.hpp>
#include <dlop/plugin/sparse.hpp>

namespace dlop::detail {

// `Source` is what the parameter is read from: a DlopCall, a DlopInference, or void for either.
template <class T>
struct Parameter {
  using Source = void;
  static constexpr Kind kKind = kEnd;
};

template <class T, Kind K>
struct TensorParameter {
  using Source = DlopCall;
  static constexpr Kind kKind = K;
  static int32_t count(const DlopCall* call) { return K & kInput ? call->num_inputs : call->num_outputs; }
  static const DlopTensor* at(const DlopCall* call, int32_t i) {
    return (K & kInput ? call->inputs : call->outputs)[i];
  }
  static bool has(const DlopCall* call, int32_t i) { return at(call, i) != nullptr; }
  static T get(const DlopCall* call, int32_t i) { return T(at(call, i)); }
};

template <>
struct Parameter<Input> : TensorParameter<Input, kInput> {};
template <>
struct Parameter<Mutable> : TensorParameter<Mutable, kInput | kMutable> {};
template <>
struct Parameter<Output> : TensorParameter<Output, kOutput> {};
template <DlopFormat F>
struct Parameter<Sparse<F, Input>> : TensorParameter<Sparse<F, Input>, kInput | F> {};
template <DlopFormat F>
struct Parameter<Unallocated<F>> : TensorParameter<Output, kOutput | (F ? F : kDynamic)> {
  static Unallocated<F> get(const DlopCall* call, int32_t i) { return {call, i}; }
};

template <>
struct Parameter<Shape> {
  using Source = DlopInference;
  static constexpr Kind kKind = kInput | kShape;
  static int32_t count(const DlopInference* from) { return from->num_inputs; }
  static bool has(const DlopInference* from, int32_t i) { return from->inputs[i].ndim >= 0; }
  static Shape get(const DlopInference* from, int32_t i) {
    return Shape(&from->inputs[i], const_cast<DlopInference*>(from));
  }
};

constexpr Kind marked(Kind kind, Kind mark) {
  const Kind roles = kInput | kOutput | (mark == kOptional ? kAttribute : 0);
  return kind & roles && !(kind & (mark | kVariadic)) ? kind | mark : kEnd;
}

template <class T>
struct Parameter<Optional<T>> : Parameter<T> {
  static constexpr Kind kKind = marked(Parameter<T>::kKind, kOptional);
  template <class From>
  static Optional<T> get(const From* from, int32_t i) {
    return {Parameter<T>::get(from, i), Parameter<T>::has(from, i)};
  }
};

template <class T>
struct Parameter<Variadic<T>> : Parameter<T> {
  static constexpr Kind kKind = marked(Parameter<T>::kKind, kVariadic);
  template <class From>
  static Variadic<T> get(const From* from, int32_t first, int32_t length) {
    return {from, first, first + length};
  }
};

template <class T, DlopAttrType Type>
struct AttributeParameter {
  using Source = void;
  static constexpr Kind kKind = kAttribute | Type;
  template <class From>
  static bool has(const From* from, int32_t i) {
    return from->attrs[i].type != 0;
  }
  template <class From>
  static T get(const From* from, int32_t i) {
    const DlopAttr& attr = from->attrs[i];
    if constexpr (Type == DLOP_ATTR_INT || Type == DLOP_ATTR_BOOL) {
      return static_cast<T>(attr.as.i);
    } else if constexpr (Type == DLOP_ATTR_FLOAT) {
      return static_cast<T>(attr.as.f);
    } else if constexpr (Type == DLOP_ATTR_STRING) {
      return attr.as.string;
    } else if constexpr (Type == DLOP_ATTR_DTYPE) {
      return attr.as.dtype;
    } else if constexpr (Type == DLOP_ATTR_FLOATS) {
      return T(attr.as.floats, attr.count);
    } else if constexpr (Type == DLOP_ATTR_STRINGS) {
      return T(attr.as.strings, attr.count);
    } else {
      return T(attr.as.ints, attr.count);
    }
  }
};

template <>
struct Parameter<int64_t> : AttributeParameter<int64_t, DLOP_ATTR_INT> {};
template <>
struct Parameter<double> : AttributeParameter<double, DLOP_ATTR_FLOAT> {};
template <>
struct Parameter<float> : AttributeParameter<float, DLOP_ATTR_FLOAT> {};
template <>
struct Parameter<bool> : AttributeParameter<bool, DLOP_ATTR_BOOL> {};
template <>
struct Parameter<Str> : AttributeParameter<Str, DLOP_ATTR_STRING> {};
template <>
struct Parameter<DType> : AttributeParameter<DType, DLOP_ATTR_DTYPE> {};
template <>
struct Parameter<Ints> : AttributeParameter<Ints, DLOP_ATTR_INTS> {};
template <>
struct Parameter<Floats> : AttributeParameter<Floats, DLOP_ATTR_FLOATS> {};
template <>
struct Parameter<Bools> : AttributeParameter<Bools, DLOP_ATTR_BOOLS> {};
template <>
struct Parameter<Strs> : AttributeParameter<Strs, DLOP_ATTR_STRINGS> {};

template <>
struct Parameter<OpResource> {
  using Source = DlopCall;
  static constexpr Kind kKind = kService;
  static OpResource get(const DlopCall* call, int32_t) { return OpResource(call->resource); }
};

template <>
struct Parameter<Inference> {
  using Source = DlopInference;
  static constexpr Kind kKind = kService;
  static Inference get(const DlopInference* from, int32_t) {
    return Inference(const_cast<DlopInference*>(from));
  }
};

template <class T>
struct Parameter<State<T>> {
  using Source = DlopCall;
  static constexpr Kind kKind = kService | kMutable;
  static State<T> get(const DlopCall* call, int32_t) { return State<T>(static_cast<T*>(call->state)); }

  static DlopStatus create(void*, DlopOpResource* resource, void** state) {
    try {
      if constexpr (std::is_constructible_v<T, OpResource&> && !std::is_aggregate_v<T>) {
        OpResource wrapped(resource);
        *state = new T(wrapped);
      } else {
        *state = new T();
      }
      return DLOP_OK;
    } catch (...) {
      return report(resource);
    }
  }

  static DlopStatus destroy(void*, void* state) {
    try {
      delete static_cast<T*>(state);
      return DLOP_OK;
    } catch (...) {
      return DLOP_FAILED;
    }
  }
};

}  // namespace dlop::detail

#endif  // DLOP_PLUGIN_PARAMETER_HPP_
