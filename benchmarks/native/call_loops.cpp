// The timed loops of bench_call.py. Each makes `calls` calls of an add of one element, on new addresses each
// time, and returns whether the sums are right.
#include <dlfcn.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <array>
#include <dlop/host.hpp>
#include <optional>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

namespace ffi = tvm::ffi;
namespace host = dlop::host;

constexpr int kPlaces = 8;
std::array<float, kPlaces> as, bs, ys;
int64_t one = 1;

std::optional<host::BoundCall> bound;
std::optional<ffi::Module> tvm_module;
ffi::Function tvm_add;
void (*bare_add)(DLTensor*, DLTensor*, DLTensor*);

DLTensor fresh(float* data) { return {data, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &one, &one, 0}; }

template <typename Add>
bool loop(int calls, Add add) {
  for (int i = 0; i < kPlaces; ++i) as[i] = static_cast<float>(i), bs[i] = 0.5F, ys[i] = 0;
  for (unsigned i = 0; i < static_cast<unsigned>(calls); ++i) add(i % kPlaces);
  return std::equal(as.begin(), as.end(), ys.begin(), [](float a, float y) { return y == a + 0.5F; });
}

void run_checked(unsigned i) {
  const DlopTensor a = host::tensor(fresh(&as[i]));
  const DlopTensor b = host::tensor(fresh(&bs[i]));
  const DlopTensor y = host::tensor(fresh(&ys[i]));
  bound->run({&a, &b}, {&y});
}

struct Borrow {
  float* memory;
  void AllocData(DLTensor* tensor) const { tensor->data = memory; }
  void FreeData(DLTensor*) const {}
};

}  // namespace

EXPORT void set_up(const char* dlop_plugin, const char* tvm_plugin) {
  bound.emplace(host::Context(), host::find_op(host::load(dlop_plugin), "add"));
  run_checked(0);
  tvm_module = ffi::Module::LoadFromFile(tvm_plugin);
  tvm_add = (*tvm_module)->GetFunction("add").value();
  bare_add = reinterpret_cast<decltype(bare_add)>(dlsym(dlopen(tvm_plugin, RTLD_NOW), "bare_add"));
}

EXPORT bool dlop_checked(int calls) {
  return loop(calls, [](unsigned i) { run_checked(i); });
}

EXPORT bool dlop_bound(int calls) {
  return loop(calls, [](unsigned i) { bound->run_again({&as[i], &bs[i], &ys[i]}); });
}

EXPORT bool tvm_fresh(int calls) {
  return loop(calls, [](unsigned i) {
    DLTensor a = fresh(&as[i]), b = fresh(&bs[i]), y = fresh(&ys[i]);
    tvm_add(&a, &b, &y);
  });
}

EXPORT bool tvm_tensors(int calls) {
  std::vector<ffi::Tensor> tensors;
  for (int i = 0; i < kPlaces; ++i) {
    for (float* data : {&as[i], &bs[i], &ys[i]}) {
      tensors.push_back(
          ffi::Tensor::FromNDAlloc(Borrow{data}, ffi::Shape{1}, {kDLFloat, 32, 1}, {kDLCPU, 0}));
    }
  }
  return loop(calls, [&](unsigned i) { tvm_add(tensors[3 * i], tensors[3 * i + 1], tensors[3 * i + 2]); });
}

// Arguments packed once, with only the addresses changed.
EXPORT bool tvm_packed(int calls) {
  DLTensor a = fresh(nullptr), b = a, y = a;
  const ffi::AnyView arguments[] = {&a, &b, &y};
  ffi::Any result;
  return loop(calls, [&](unsigned i) {
    a.data = &as[i], b.data = &bs[i], y.data = &ys[i];
    tvm_add.CallPacked(arguments, 3, &result);
  });
}

EXPORT bool function_pointer(int calls) {
  DLTensor a = fresh(nullptr), b = a, y = a;
  return loop(calls, [&](unsigned i) {
    a.data = &as[i], b.data = &bs[i], y.data = &ys[i];
    bare_add(&a, &b, &y);
  });
}
