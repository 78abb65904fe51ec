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

// A boxed kernel gets no pointer to data, so each needs its own address. Thunk i, 16 bytes long, passes i to
// dlop_torch_enter as a fourth argument.
#define DLOP_NUM_THUNKS 32768
#define DLOP_TEXT(macro) NB_TOSTRING(macro)
asm(".pushsection .text\n .balign 16\n .globl dlop_torch_thunks\n .hidden dlop_torch_thunks\n"
    "dlop_torch_thunks:\n .set .Lthunk, 0\n .rept " DLOP_TEXT(DLOP_NUM_THUNKS) "\n"
    "endbr64\n movl $.Lthunk, %ecx\n jmp dlop_torch_enter\n .balign 16\n"
    ".set .Lthunk, .Lthunk + 1\n .endr\n .popsection");
extern "C" __attribute__((visibility("hidden"))) char dlop_torch_thunks[];

namespace dlop::torch {
namespace {

constexpr size_t kThunkBytes = 16;
constexpr size_t kMaxOps = DLOP_NUM_THUNKS / 2;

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

void register_thunk(const char* space, const char* name, const char* key, size_t thunk) {
  void* library = nullptr;  // never deleted, since that would take the kernel away
  check(shim.new_library(space, key, "dlop", 0, &library));
  const auto kernel = reinterpret_cast<BoxedKernel>(dlop_torch_thunks + thunk * kThunkBytes);
  check(shim.library_impl(library, name, kernel, kShimVersion));
}

// With no `differentiate`, it registers no autograd kernel.
void implement(const char* space, const char* name, const nb::capsule& handle, nb::object differentiate,
               nb::object record) {
  const auto& op = *static_cast<const DlopOp*>(handle.data("DlopOp"));
  if (num_kernels == kMaxOps) {
    fail(DLOP_UNSUPPORTED, std::string(op.name) + ": a process can register at most " +
                               std::to_string(kMaxOps) + " ops with PyTorch");
  }
  const bool with_autograd = !differentiate.is_none();
  kernels[num_kernels] = new Kernel{op, {std::move(differentiate), std::move(record)}};
  const size_t thunk = 2 * num_kernels++;
  register_thunk(space, name, "CompositeExplicitAutograd", thunk);
  if (!with_autograd) return;
  for (const char* key : {"AutogradCPU", "AutogradCUDA"}) register_thunk(space, name, key, thunk + 1);
}

}  // namespace

extern "C" [[gnu::used]] void dlop_torch_enter(Boxed* stack, uint64_t /*arguments*/, uint64_t /*results*/,
                                               uint32_t thunk) try {
  Kernel& kernel = *kernels[thunk / 2];
  const Lease lease(kernel);
  Call& call = lease.call();
  call.read(stack);
  if (thunk % 2 == 0) {
    call.run();
  } else {
    run_with_autograd(call, kernel.hooks);
  }
  call.write(stack);
} catch (const host::Error& error) {
  throw HostFailure(error);
} catch (nb::python_error& error) {
  throw PythonFailure(std::move(error));
}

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
  module.def("open_autograd", open_autograd);
  define_pipeline(module);
  module.def("implement", implement, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
}
