// The host's services. lib_api.h has their contracts; here a failure is an exception.
// IWYU pragma: private, include <dlop/plugin.hpp>
#ifndef DLOP_PLUGIN_RESOURCE_HPP_
#define DLOP_PLUGIN_RESOURCE_HPP_

#include <dlop/plugin/cpu.h>

#include <dlop/plugin/options.hpp>
#include <dlop/plugin/random.hpp>

namespace dlop {

// Use it only on the kernel's thread, and not in the body of a parallel_for.
class OpResource {
 public:
  explicit OpResource(DlopOpResource* resource) : self_(resource) {}

  DlopOpResource* raw() const { return self_; }
  DLDevice device() const { return self_->device; }
  void* stream() const { return self_->stream; }

  RandomKey random() const {
    if (!self_->random) fail(DLOP_FAILED, "the kernel asked for random numbers, but the op has no draws()");
    return *self_->random;
  }

  // Uninitialised memory on the call's device, which lasts until the call's work is done.
  template <class T>
  T* workspace(int64_t count) const {
    return static_cast<T*>(reserve(count, sizeof(T)));
  }

  // A dense, uninitialised tensor in workspace.
  View<Output> tensor(DType dtype, Ints shape) const {
    View<Output> view(DLTensor{nullptr, device(), 0, dtype, nullptr, nullptr, 0});
    view.layout_.tensor.dl.data = reserve(view.layout_.set_dense(shape.data(), shape.size()), dtype.bytes());
    return view;
  }
  View<Output> tensor_like(const Tensor& model) const { return tensor(model.dtype(), model.shape()); }

  // `x` itself if it is dense, and otherwise a dense copy in workspace.
  View<Input> dense(const Input& x) const {
    if (x.is_dense()) return View<Input>(x.dl());
    const auto packed = tensor_like(x);
    copy(x, packed);
    return View<Input>(packed.dl());
  }

  // Runs `body(begin, end)` over [0, count) on the CPU's threads, about `grain` items or more at a time.
  // An exception in the body fails the call.
  template <class Body>
  void parallel_for(int64_t count, int64_t grain, const Body& body) const {
    struct Job {
      const Body& body;
      DlopOpResource* resource;

      static DlopStatus run(void* context, int64_t begin, int64_t end) {
        const Job& job = *static_cast<const Job*>(context);
        try {
          job.body(begin, end);
          return DLOP_OK;
        } catch (...) {
          return detail::report(job.resource);
        }
      }
    } job{body, self_};
    check(self_->parallel_for(self_, count, grain, Job::run, &job));
  }

  // The same, where `body(begin, end, scratch)` also gets `size` uninitialised elements that no other thread
  // has, as a Row<T>.
  template <class T, class Body>
  void parallel_for(int64_t count, int64_t grain, int64_t size, const Body& body) const {
    const size_t bytes = bytes_of(size, sizeof(T));
    parallel_for(count, grain, [&](int64_t begin, int64_t end) {
      struct Scratch {
        ~Scratch() { ::operator delete(memory, std::align_val_t{64}); }
        void* memory;
      } const scratch{::operator new(bytes, std::align_val_t{64})};
      body(begin, end, Row<T>(static_cast<T*>(scratch.memory), size));
    });
  }

  // Cuts [0, count) into ranges by `count` and `grain` alone, and joins their `body(begin, end)` in order
  // with `combine(a, b)`. So the result does not depend on the threads. An empty count is one empty range.
  template <class Body, class Combine>
  auto parallel_reduce(int64_t count, int64_t grain, const Body& body, const Combine& combine) const {
    using T = decltype(body(count, count));
    static_assert(std::is_trivially_copyable_v<T>, "dlop: parallel_reduce joins numbers, or structs of them");
    const int64_t pieces = pieces_of(count, grain, 256);
    T* const results = workspace<T>(pieces);
    in_pieces(
        count, pieces,
        [&](int64_t piece, int64_t begin, int64_t end) { new (results + piece) T(body(begin, end)); },
        [&](int64_t piece, int64_t later) {
          new (results + piece) T(combine(results[piece], results[later]));
        });
    return results[0];
  }

  // The same for `size` sums at once, as for a weight's gradient. `body(begin, end, totals)` adds into a
  // Row<T> that starts as zeros. The result lies in workspace.
  template <class T, class Body>
  Row<T> parallel_sum(int64_t count, int64_t grain, int64_t size, const Body& body) const {
    // A range adds few enough terms in a row to stay accurate, and no two share a cache line.
    const int64_t pieces = pieces_of(count, grain, count / 4096 > 64 ? count / 4096 : 64);
    const auto apart = static_cast<int64_t>((bytes_of(size, sizeof(T)) + 63) / 64 * 64 / sizeof(T));
    T* const totals = static_cast<T*>(reserve(apart, static_cast<size_t>(pieces) * sizeof(T)));
    in_pieces(
        count, pieces,
        [&](int64_t piece, int64_t begin, int64_t end) {
          for (int64_t i = 0; i < size; ++i) totals[piece * apart + i] = T{};
          body(begin, end, Row<T>(totals + piece * apart, size));
        },
        [&](int64_t piece, int64_t later) {
          vectorized([to = totals + piece * apart, from = totals + later * apart, size] {
            for (int64_t i = 0; i < size; ++i) to[i] += from[i];
          });
        });
    return {totals, size};
  }

  // Waits for the device, and returns one value from its memory.
  template <class T>
  T read_back(const T* on_device) const {
    T value;
    check(self_->read_back(self_, on_device, &value, sizeof value));
    return value;
  }

  void copy(const Input& from, const Output& to) const { check(self_->copy(self_, &from.dl(), &to.dl())); }
  void sum(const Input& from, const Output& to) const { check(self_->sum(self_, &from.dl(), &to.dl())); }

  // c = a @ b, and then the epilogue.
  void gemm(const Input& a, const Input& b, const Output& c, const Epilogue& then = {}) const {
    const DlopGemm request{sizeof request, &a.dl(),     &b.dl(),    &c.dl(),
                           then.bias_,     then.alpha_, then.beta_, then.activation_};
    check(self_->gemm(self_, &request));
  }

  // The epilogue may have a bias and an activation.
  void conv(const Input& x, const Input& w, const Output& y, const Window& window = {},
            const Epilogue& then = {}) const {
    if (then.alpha_ != 1 || then.beta_ != 0) fail(DLOP_UNSUPPORTED, "conv takes no alpha or beta");
    DlopConv request = window.describe(DLOP_CONV_FORWARD, x, w, y);
    request.bias = then.bias_;
    request.activation = then.activation_;
    check(self_->conv(self_, &request));
  }

  void conv_grad_input(const Input& grad_y, const Input& w, const Output& grad_x,
                       const Window& window = {}) const {
    const DlopConv request = window.describe(DLOP_CONV_GRAD_INPUT, grad_x, w, grad_y);
    check(self_->conv(self_, &request));
  }

  void conv_grad_weight(const Input& grad_y, const Input& x, const Output& grad_w, const Window& window = {},
                        const OptionalOutput& grad_bias = {}) const {
    DlopConv request = window.describe(DLOP_CONV_GRAD_WEIGHT, x, grad_w, grad_y);
    if (grad_bias) request.bias = &grad_bias->dl();
    check(self_->conv(self_, &request));
  }

  void activate(Activation kind, const Input& x, const Output& y) const {
    const DlopActivate request{sizeof request, &x.dl(), nullptr, &y.dl(), DlopActivation(kind)};
    check(self_->activate(self_, &request));
  }

  // grad_x = grad_y * activation'(x)
  void activate_grad(Activation kind, const Input& x, const Input& grad_y, const Output& grad_x) const {
    const DlopActivate request{sizeof request, &x.dl(), &grad_y.dl(), &grad_x.dl(), DlopActivation(kind)};
    check(self_->activate(self_, &request));
  }

  // Runs "library.op", or "op" of the kernel's own library, into the given outputs.
  void call(const char* op, detail::List<detail::Argument<false>> inputs,
            detail::List<detail::Argument<true>> outputs, detail::List<detail::Attr> attrs = {},
            const DlopRandomKey* key = nullptr) const {
    static_assert(sizeof(*outputs.data()) == sizeof(DlopTensor*) &&
                  sizeof(*attrs.data()) == sizeof(DlopAttr));
    DlopArguments arguments{};
    arguments.struct_size = sizeof arguments;
    arguments.inputs = reinterpret_cast<const DlopTensor* const*>(inputs.data());
    arguments.outputs = reinterpret_cast<const DlopTensor* const*>(outputs.data());
    arguments.num_inputs = static_cast<int32_t>(inputs.size());
    arguments.num_outputs = static_cast<int32_t>(outputs.size());
    for (int i = 0; i < outputs.size() && i < 64; ++i) {
      if (!outputs[i].tensor) arguments.unwanted |= uint64_t{1} << i;
    }
    arguments.random = key;
    check(self_->call(self_, op, &arguments, attrs.data(), static_cast<int32_t>(attrs.size())));
  }

  // An optional service's table, or null if the host lacks it.
  template <class Table>
  const Table* extension(const char* name, uint32_t version) const {
    return static_cast<const Table*>(self_->extension(self_, name, version));
  }

 private:
  static size_t bytes_of(int64_t count, size_t each) {
    if (static_cast<uint64_t>(count) > INT64_MAX / each) {
      fail(DLOP_OUT_OF_MEMORY, "the kernel asked for a workspace of %lld items",
           static_cast<long long>(count));
    }
    return static_cast<size_t>(count) * each;
  }

  void* reserve(int64_t count, size_t each) const {
    void* memory = nullptr;
    check(self_->workspace(self_, bytes_of(count, each), &memory));
    return memory;
  }

  // A power of two, so that the usual numbers of threads get equal shares.
  static int64_t pieces_of(int64_t count, int64_t grain, int64_t most) {
    const int64_t fit = count / (grain > 1 ? grain : 1);
    int64_t pieces = 1;
    while (2 * pieces <= fit && 2 * pieces <= most) pieces *= 2;
    return pieces;
  }

  // Runs each piece, and then joins them in pairs, so that the error of a sum grows slowly.
  template <class Run, class Join>
  void in_pieces(int64_t count, int64_t pieces, const Run& run, const Join& join) const {
    const auto start = [&](int64_t piece) {
      return count / pieces * piece + (piece < count % pieces ? piece : count % pieces);
    };
    parallel_for(pieces, 1, [&](int64_t first, int64_t end) {
      for (int64_t piece = first; piece < end; ++piece) run(piece, start(piece), start(piece + 1));
    });
    for (int64_t gap = 1; gap < pieces; gap *= 2) {
      for (int64_t piece = 0; piece < pieces; piece += 2 * gap) join(piece, piece + gap);
    }
  }

  DlopOpResource* self_;
};

// A kernel's cache: a T made on first use, from an OpResource& if it takes one. The host may drop it
// between any two calls, so no result may depend on it.
template <class T>
class State {
 public:
  explicit State(T* value) : value_(value) {}
  T& operator*() const { return *value_; }
  T* operator->() const { return value_; }

 private:
  T* value_;
};

}  // namespace dlop

#endif  // DLOP_PLUGIN_RESOURCE_HPP_
