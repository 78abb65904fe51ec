// The kernel of bench_call.py for TVM-FFI, which checks neither dtypes nor shapes.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

extern "C" __attribute__((visibility("default"))) void bare_add(DLTensor* a, DLTensor* b, DLTensor* y) {
  const auto* first = static_cast<const float*>(a->data);
  const auto* second = static_cast<const float*>(b->data);
  auto* sum = static_cast<float*>(y->data);
  for (int64_t i = 0; i < y->shape[0]; ++i) sum[i] = first[i] + second[i];
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(add, bare_add)
