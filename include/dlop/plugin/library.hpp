// Defines a plugin's library and its ops.
// IWYU pragma: private, include <dlop/plugin.hpp>
#ifndef DLOP_PLUGIN_LIBRARY_HPP_
#define DLOP_PLUGIN_LIBRARY_HPP_

#include <dlop/plugin/check.h>
#include <dlop/plugin/fusion.h>
#include <dlop/plugin/only_for.h>
#include <dlop/plugin/tangent.h>

#include <dlop/plugin/adapter.hpp>

// Starts the function that defines a plugin's ops, where `library` is a dlop::Library&. Write it once,
// outside any namespace. It may run more than once in a process, so it should change no global.
#define DLOP_LIBRARY(name, library)                                         \
  __attribute__((cold)) static void dlop_define_library_(::dlop::Library&); \
  extern "C" DlopStatus dlop_plugin_entry(DlopRegistrar* registrar) {       \
    return ::dlop::Library::enter(registrar, #name, dlop_define_library_);  \
  }                                                                         \
  static void dlop_define_library_(::dlop::Library& library)  // NOLINT(bugprone-macro-parentheses)

namespace dlop {

// A set of device types, joined with `|`.
class Devices {
 public:
  constexpr Devices(DLDeviceType type) : mask_(uint64_t{1} << type) {}
  friend constexpr Devices operator|(Devices a, Devices b) { return Devices(a.mask_ | b.mask_); }

 private:
  friend class OpDef;

  constexpr explicit Devices(uint64_t mask) : mask_(mask) {}
  constexpr bool has(int32_t type) const { return mask_ >> type & 1; }

  uint64_t mask_;
};

inline constexpr Devices cpu = kDLCPU;
inline constexpr Devices cuda = kDLCUDA;
// For a kernel that touches tensors only through OpResource.
inline constexpr Devices any_device = static_cast<DLDeviceType>(DLOP_ANY_DEVICE);

// Whether the plugin's .cu files are built in, as dlop's build tools tell all of its sources.
#if defined(DLOP_WITH_CUDA) || defined(__CUDACC__)
constexpr bool with_cuda = true;
#else
constexpr bool with_cuda = false;
#endif
constexpr Devices built_devices = with_cuda ? cpu | cuda : cpu;

namespace detail {

// Memory that lasts until the entry returns.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  __attribute__((cold)) ~Arena() {
    while (last_) ::operator delete(std::exchange(last_, *static_cast<void**>(last_)));
  }

  // A copy of `used` bytes, with `extra` more after them.
  __attribute__((cold, noinline)) void* copy(const void* from, size_t used, size_t extra) {
    auto* block = static_cast<void**>(::operator new(sizeof(void*) + used + extra));
    *block = std::exchange(last_, block);
    return used ? std::memcpy(block + 1, from, used) : block + 1;
  }

  const char* keep(const char* text) {
    return text ? static_cast<const char*>(copy(text, std::strlen(text) + 1, 0)) : nullptr;
  }

  template <class T>
  const T* append(const T* items, int32_t count, const T& item) {
    auto* grown = static_cast<T*>(copy(items, static_cast<size_t>(count) * sizeof(T), sizeof(T)));
    grown[count] = item;
    return grown;
  }

 private:
  void* last_ = nullptr;
};

}  // namespace detail

// An op being defined. It copies the text that it is given.
class OpDef {
 public:
  // The function's inputs, outputs and attributes each come in the signature's order.
  // A compiler that is given a template or an overloaded name can only quote this parameter's name.
  template <auto one_function_and_not_a_template_or_an_overloaded_name>
  OpDef& compute(Devices devices = cpu) {
    using Adapter = detail::Adapter<DlopCall, one_function_and_not_a_template_or_an_overloaded_name>;
    if constexpr (Adapter::kValid) add(Adapter::kernel(), Adapter::kKinds, devices);
    return *this;
  }

  // A kernel written against lib_api.h itself.
  OpDef& compute(const DlopKernel& kernel) {
    def_.kernels = arena_->append(def_.kernels, def_.num_kernels, kernel);
    ++def_.num_kernels;
    return *this;
  }

  // The function takes a Shape for each input, and the attributes.
  template <auto one_function_and_not_a_template_or_an_overloaded_name>
  OpDef& infer() {
    using Adapter = detail::Adapter<DlopInference, one_function_and_not_a_template_or_an_overloaded_name>;
    if constexpr (Adapter::kValid) {
      def_.infer = Adapter::infer;
      inference_ = Adapter::kKinds;
    }
    return *this;
  }

  OpDef& doc(const char* text) { return def_.doc = arena_->keep(text), *this; }
  OpDef& backward(const char* op) { return def_.backward = arena_->keep(op), *this; }
  // The op that gives the outputs' tangents, for forward mode.
  OpDef& tangent(const char* op) { return extension(DLOP_TANGENT, DLOP_TANGENT_VERSION, lasting(op)); }
  // How many 32-bit random numbers an element takes at most.
  OpDef& draws(int32_t count) { return def_.draws = count, *this; }
  // The kernels take any strides, so the host need not copy.
  OpDef& strided() { return def_.flags |= DLOP_OP_STRIDED, *this; }
  // The kernels wait for the device.
  OpDef& synchronizes() { return def_.flags |= DLOP_OP_SYNCHRONIZES, *this; }

  // For `dlop check`; docs/check.md has the grammars. These three keep a pointer, so they take literals.
  template <size_t Size>
  OpDef& domain(const char (&clauses)[Size]) {
    return extension(DLOP_CHECK_DOMAIN, DLOP_CHECK_VERSION, clauses);
  }
  template <size_t Size>
  OpDef& sample(const char (&call)[Size]) {
    return extension(DLOP_CHECK_SAMPLE, DLOP_CHECK_VERSION, call);
  }
  template <size_t Size>
  OpDef& waive(const char (&kind)[Size]) {
    return extension(DLOP_CHECK_WAIVER, DLOP_CHECK_VERSION, kind);
  }

  // `data` must last as long as the process.
  OpDef& extension(const char* name, uint32_t version, const void* data) {
    def_.extensions =
        arena_->append(def_.extensions, def_.num_extensions, {arena_->keep(name), version, data});
    ++def_.num_extensions;
    return *this;
  }

  // The op does the work of a chain of others, as fusion.h describes. `accepts` may turn a call down.
  __attribute__((cold)) OpDef& fuses(const char* chain, bool (*accepts)(const DlopFusionQuery&) = nullptr) {
    const DlopFusionPredicate ask = [](void* function, const DlopFusionQuery* query) -> DlopStatus {
      try {
        return reinterpret_cast<decltype(accepts)>(function)(*query) ? DLOP_OK : DLOP_UNSUPPORTED;
      } catch (...) {
        return DLOP_FAILED;
      }
    };
    return extension(DLOP_FUSION, DLOP_FUSION_VERSION,
                     new DlopFusion{sizeof(DlopFusion), lasting(chain), accepts ? ask : nullptr,
                                    reinterpret_cast<void*>(accepts)});
  }

  // A backward reads this input only to make this optional output, as only_for.h describes.
  __attribute__((cold)) OpDef& only_for(const char* input, const char* output) {
    return extension(DLOP_ONLY_FOR, DLOP_ONLY_FOR_VERSION,
                     new DlopOnlyFor{sizeof(DlopOnlyFor), lasting(input), lasting(output)});
  }

  OpDef(const OpDef&) = delete;
  OpDef& operator=(const OpDef&) = delete;

 private:
  friend class Library;

  OpDef(detail::Arena* arena, const char* signature) : arena_(arena) {
    def_.struct_size = sizeof def_;
    def_.signature = arena->keep(signature);
  }

  // An extension's data is never freed, since the host keeps the pointers.
  __attribute__((cold)) static const char* lasting(const char* text) {
    const size_t size = std::strlen(text) + 1;
    return static_cast<const char*>(std::memcpy(new char[size], text, size));
  }

  __attribute__((cold, noinline)) void add(DlopKernel kernel, const detail::Kind* kinds, Devices devices) {
    functions_ = arena_->append(functions_, num_functions_, kinds);
    ++num_functions_;
#ifdef DLOP_DEBUG
    kernel.context = const_cast<char*>(lasting(def_.signature));  // for RunningCall
#endif
    for (kernel.device_type = 0; kernel.device_type < 64; ++kernel.device_type) {
      if (devices.has(kernel.device_type)) compute(kernel);
    }
  }

  // The host goes first, since it has the better message for a malformed signature.
  void define(DlopRegistrar* registrar) const {
    check(registrar->define_op(registrar, &def_));
    for (int32_t i = 0; i < num_functions_; ++i) detail::check_fit(def_.signature, functions_[i], false);
    if (inference_) detail::check_fit(def_.signature, inference_, true);
  }

  detail::Arena* arena_;
  DlopOpDef def_{};
  const detail::Kind* const* functions_ = nullptr;
  int32_t num_functions_ = 0;
  const detail::Kind* inference_ = nullptr;
  OpDef* next_ = nullptr;
};

class Library {
 public:
  // docs/signatures.md has the grammar.
  __attribute__((cold, noinline)) OpDef& def(const char* signature) {
    auto* op = new (arena_.copy(nullptr, 0, sizeof(OpDef))) OpDef(&arena_, signature);
    *std::exchange(tail_, &op->next_) = op;
    return *op;
  }

 private:
  friend auto ::dlop_plugin_entry(DlopRegistrar* registrar) -> DlopStatus;

  // The body of dlop_plugin_entry, which DLOP_LIBRARY writes.
  __attribute__((cold)) static DlopStatus enter(DlopRegistrar* registrar, const char* name,
                                                void (*define)(Library&)) {
    try {
      Library library(name);
      define(library);
      check(registrar->define_library(registrar, &library.def_));
      for (const OpDef* op = library.ops_; op; op = op->next_) op->define(registrar);
      return DLOP_OK;
    } catch (...) {
      return detail::report(registrar);
    }
  }

  // All that this layer uses is in the first ABI.
  explicit Library(const char* name) : def_{sizeof def_, 1, name} {}

  detail::Arena arena_;
  DlopLibraryDef def_;
  OpDef* ops_ = nullptr;
  OpDef** tail_ = &ops_;
};

}  // namespace dlop

#endif  // DLOP_PLUGIN_LIBRARY_HPP_
