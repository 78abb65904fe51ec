// The settings that OpResource's helpers take.
// IWYU pragma: private, include <dlop/plugin.hpp>
#ifndef DLOP_PLUGIN_OPTIONS_HPP_
#define DLOP_PLUGIN_OPTIONS_HPP_

#include <dlop/plugin/optional.hpp>

namespace dlop {

enum class Activation : DlopActivation {
  none = DLOP_ACTIVATION_NONE,
  relu = DLOP_ACTIVATION_RELU,
  gelu = DLOP_ACTIVATION_GELU,
  gelu_tanh = DLOP_ACTIVATION_GELU_TANH,
  silu = DLOP_ACTIVATION_SILU,
  sigmoid = DLOP_ACTIVATION_SIGMOID,
  tanh = DLOP_ACTIVATION_TANH
};

// result = activation(alpha * product + beta * result + bias). It refers to its bias, and copies nothing.
class Epilogue {
 public:
  Epilogue bias(const Input& tensor) const { return with(&Epilogue::bias_, &tensor.dl()); }
  Epilogue bias(const OptionalInput& tensor) const { return tensor ? bias(*tensor) : *this; }
  Epilogue alpha(double value) const { return with(&Epilogue::alpha_, value); }
  Epilogue beta(double value) const { return with(&Epilogue::beta_, value); }
  Epilogue activation(Activation kind) const { return with(&Epilogue::activation_, DlopActivation(kind)); }
  Epilogue relu() const { return activation(Activation::relu); }

 private:
  friend class OpResource;

  template <class T>
  Epilogue with(T Epilogue::* field, T value) const {
    Epilogue changed = *this;
    changed.*field = value;
    return changed;
  }

  const DLTensor* bias_ = nullptr;
  double alpha_ = 1;
  double beta_ = 0;
  DlopActivation activation_ = DLOP_ACTIVATION_NONE;
};

// How a convolution's kernel moves. Give one value for all spatial dimensions, or a list of one for each.
class Window {
 public:
  Window stride(int64_t value) const { return stride(Ints(&value, 1)); }
  Window padding(int64_t value) const { return padding(Ints(&value, 1)); }
  Window dilation(int64_t value) const { return dilation(Ints(&value, 1)); }
  Window stride(Ints values) const { return with(&Window::stride_, values); }
  Window padding(Ints values) const { return with(&Window::padding_, values); }
  Window dilation(Ints values) const { return with(&Window::dilation_, values); }
  Window groups(int64_t count) const {
    Window changed = *this;
    changed.groups_ = count;
    return changed;
  }

 private:
  friend class OpResource;

  struct Setting {
    int64_t values[3];
    int64_t count;

    void spread(const char* name, int64_t spatial, int64_t (&to)[3]) const {
      if (count != 1 && count != spatial) {
        fail(DLOP_INVALID_ARGUMENT, "conv: %s has %lld values for %lld spatial dimensions", name,
             static_cast<long long>(count), static_cast<long long>(spatial));
      }
      for (int dim = 0; dim < 3; ++dim) to[dim] = values[dim < count ? dim : 0];
    }
  };

  Window with(Setting Window::* field, Ints values) const {
    Window changed = *this;
    (changed.*field).count = values.size();
    for (int dim = 0; dim < 3 && dim < values.size(); ++dim) (changed.*field).values[dim] = values[dim];
    return changed;
  }

  DlopConv describe(DlopConvPass pass, const Input& x, const Input& w, const Input& y) const {
    DlopConv conv{sizeof conv, pass, DLOP_ACTIVATION_NONE, &x.dl(), &w.dl(), &y.dl(), nullptr, {}, {}, {}, 0};
    stride_.spread("stride", x.rank() - 2, conv.stride);
    padding_.spread("padding", x.rank() - 2, conv.padding);
    dilation_.spread("dilation", x.rank() - 2, conv.dilation);
    conv.groups = groups_;
    return conv;
  }

  Setting stride_{{1}, 1};
  Setting padding_{{0}, 1};
  Setting dilation_{{1}, 1};
  int64_t groups_ = 1;
};

namespace detail {

// A tensor passed to OpResource::call; `{}` leaves an optional one out.
template <bool Written>
struct Argument {
  Argument() = default;
  template <class T, class = decltype(static_cast<const Tensor*>(static_cast<T*>(nullptr)))>
  Argument(const T& given) : tensor(&given.raw()) {
    static_assert(!Written || std::is_base_of_v<Output, T>, "dlop: an op's output must be a dlop::Output");
  }
  template <class T>
  Argument(const Optional<T>& given) : tensor(given ? Argument(*given).tensor : nullptr) {}

  const DlopTensor* tensor = nullptr;
};

}  // namespace detail
}  // namespace dlop

#endif  // DLOP_PLUGIN_OPTIONS_HPP_
