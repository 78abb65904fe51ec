// Gives the dispatcher its kernels.
#include <nanobind/stl/array.h>
#include <pthread.h>

#include <mutex>

#include "autograd.h"
#include "pipeline.h"

// PyTorch turns a C++ exception into a RuntimeError, unless it has this base, which lets the thrower choose.
// The name alone identifies it.
namespace pybind11 {
class __attribute__((visibility("default"))) builtin_exception : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
  virtual void set_error() const = 0;
};
}  // namespace pybind11

namespace dlop::torch {
namespace {

constexpr size_t kMaxOps = 16384;
// A boxed kernel gets no pointer to data, so an operator needs an entry point of its own to find its op. Past
// this many ops, Python passes the kernel's number as an argument, which is slower.
constexpr size_t kNumEntries = 1024;
constexpr size_t kNumKeys = 3;

// An op's idle calls, so that each thread works on its own. Kernels last as long as the process.
struct Kernel {
  const DlopOp& op;
  AutogradHooks hooks;
  std::mutex mutex;
  std::vector<std::unique_ptr<Call>> idle;
};

std::array<Kernel*, kMaxOps> kernels;
size_t num_kernels = 0;
nb::handle make_exception;   // (status, message)
nb::handle helper_settings;  // (cuda, convolution)

class Lease {
 public:
  explicit Lease(Kernel& kernel) : kernel_(kernel) {
    const std::scoped_lock lock(kernel.mutex);
    if (kernel.idle.empty()) kernel.idle.push_back(std::make_unique<Call>(kernel.op));
    call_ = std::move(kernel.idle.back());
    kernel.idle.pop_back();
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() {
    call_->clear();
    const std::scoped_lock lock(kernel_.mutex);
    kernel_.idle.push_back(std::move(call_));
  }

  Call& call() const { return *call_; }

 private:
  Kernel& kernel_;
  std::unique_ptr<Call> call_;
};

void set_python_error(DlopStatus status, const char* message) {
  const nb::object error = make_exception(status, nb::bytes(message));
  PyErr_SetObject(error.type().ptr(), error.ptr());
}

class HostFailure final : public pybind11::builtin_exception {
 public:
  explicit HostFailure(const host::Error& error) : builtin_exception(error.what()), status_(error.status()) {}
  void set_error() const override { set_python_error(status_, what()); }

 private:
  DlopStatus status_;
};

class PythonFailure final : public pybind11::builtin_exception {
 public:
  explicit PythonFailure(nb::python_error&& error)
      : builtin_exception(""), error_(std::make_shared<nb::python_error>(std::move(error))) {}
  const char* what() const noexcept override { return error_->what(); }
  void set_error() const override { error_->restore(); }

 private:
  std::shared_ptr<nb::python_error> error_;
};

void open(const nb::bytes& path, const nb::dict& dtypes, nb::handle exceptions, nb::handle settings) {
  make_exception = exceptions.inc_ref();
  helper_settings = settings.inc_ref();
  shim.open(path.c_str());
  for (const auto [ours, theirs] : dtypes) {
    shim.dtypes.emplace_back(shim.constant(std::string("dtype_") + nb::str(theirs).c_str()),
                             dlop_dtype_from_name(nb::str(ours).c_str()));
  }
  read_helper_settings = [](bool convolution) {
    const nb::gil_scoped_acquire gil;
    const auto flags = nb::cast<std::array<bool, 2>>(helper_settings(convolution));
    return HelperSettings{.allow_tf32 = flags[0], .deterministic = flags[1]};
  };
  // A forked child lacks the thread that may have held a lock.
  pthread_atfork(nullptr, nullptr, [] {
    for (Kernel* kernel : std::span(kernels).first(num_kernels)) std::construct_at(&kernel->mutex);
  });
}

void drop_dead_constants() {
  for (Kernel* kernel : std::span(kernels).first(num_kernels)) {
    const std::scoped_lock lock(kernel->mutex);
    for (const std::unique_ptr<Call>& call : kernel->idle) call->drop_dead_constants();
  }
}

size_t add_kernel(const nb::capsule& handle, nb::object differentiate, nb::object record,
                  nb::object bump_versions) {
  const auto& op = *static_cast<const DlopOp*>(handle.data("DlopOp"));
  if (num_kernels == kMaxOps) {
    fail(DLOP_UNSUPPORTED, std::string(op.name) + ": a process can register at most " +
                               std::to_string(kMaxOps) + " ops with PyTorch");
  }
  kernels[num_kernels] =
      new Kernel{op, {std::move(differentiate), std::move(record), std::move(bump_versions)}};
  return num_kernels++;
}

[[gnu::noinline]] void enter(const Boxed* arguments, Boxed* results, size_t number, Key key) try {
  Kernel& kernel = *kernels[number];
  const Lease lease(kernel);
  Call& call = lease.call();
  call.read(arguments);
  run_for(key, call, kernel.hooks);
  call.write(results);
} catch (const host::Error& error) {
  throw HostFailure(error);
} catch (nb::python_error& error) {
  throw PythonFailure(std::move(error));
}

template <size_t... Entry>
constexpr std::array<BoxedKernel, sizeof...(Entry)> make_entries(std::index_sequence<Entry...> /*all*/) {
  return {[](Boxed* stack, uint64_t, uint64_t) {
    enter(stack, stack, Entry / kNumKeys, static_cast<Key>(Entry % kNumKeys));
  }...};
}

void register_kernel(const char* space, const char* name, const char* key, BoxedKernel kernel) {
  void* library = nullptr;  // never deleted, since that would take the kernel away
  check(shim.new_library(space, key, "dlop", 0, &library));
  check(shim.library_impl(library, name, kernel, kShimVersion));
}

void implement(const char* space, const char* name, size_t number, bool with_autograd) {
  static constexpr auto kEntries = make_entries(std::make_index_sequence<kNumKeys * kNumEntries>());
  const auto entry = [&](Key key) { return kEntries.at(kNumKeys * number + static_cast<size_t>(key)); };
  register_kernel(space, name, "CompositeExplicitAutograd", entry(Key::kBackend));
  if (!with_autograd) return;
  register_kernel(space, name, "Autograd", entry(Key::kAutograd));
  if (rules::any_has(rules::inputs_of(kernels[number]->op), DLOP_PARAM_MUT))
    register_kernel(space, name, "ADInplaceOrView", entry(Key::kInplace));
}

void implement_by_number(const char* space, const char* name) {
  register_kernel(space, name, "CompositeExplicitAutograd", [](Boxed* stack, uint64_t, uint64_t) {
    if (stack[0] >= num_kernels) throw std::out_of_range("dlop has no such kernel");
    enter(stack + 1, stack, stack[0], Key::kBackend);
  });
}

}  // namespace
}  // namespace dlop::torch

NB_MODULE(_torch_bridge, module) {
  using namespace dlop::torch;
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const dlop::host::Error& error) {
      set_python_error(error.status(), error.what());
    }
  });
  module.def("open", dlop::torch::open);
  module.def("open_autograd", open_autograd, nb::arg().none(), nb::arg());
  module.def("has_tangent", has_tangent);
  define_constants(module, drop_dead_constants);
  define_pipeline(module);
  module.attr("NUM_ENTRIES") = kNumEntries;
  module.def("add_kernel", add_kernel);
  module.def("implement", implement);
  module.def("implement_by_number", implement_by_number);
}
