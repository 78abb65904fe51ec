// One token of a decoder's int8 products: through the fully checked call, and with the kernel linked in.
#include <dlop/host.h>

#include <cstdio>
#include <vector>

#include "../../examples/intgemm/kernel.hpp"

namespace {

bool succeeded(DlopError* error) {
  if (!error) return true;
  std::fprintf(stderr, "%s\n", dlop_error_message(error));
  dlop_error_free(error);
  return false;
}

DlopTensor describe(void* data, DLDataType dtype, int64_t* shape) {
  return {.struct_size = sizeof(DlopTensor), .dl = {data, {kDLCPU, 0}, 2, dtype, shape, nullptr, 0}};
}

struct Product {
  int8_t *a, *w;
  int32_t* y;
  int64_t k, n;
  std::vector<int8_t> packed;
  DlopBoundCall* call;
};

struct Decoder {
  DlopContext* context = nullptr;
  const DlopOp* op = nullptr;
  std::vector<Product> products;
  std::vector<int16_t> wide;
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

Decoder* decoder_create(const char* plugin) {
  Decoder decoder;
  const DlopLibrary* library = nullptr;
  const bool ready = succeeded(dlop_load(plugin, 0, &library)) &&
                     succeeded(dlop_find_op(library, "intgemm", &decoder.op)) &&
                     succeeded(dlop_context_create(nullptr, &decoder.context)) &&
                     succeeded(dlop_context_set(decoder.context, DLOP_SETTING_THREADS, 1));
  return ready ? new Decoder(decoder) : nullptr;
}

void decoder_free(Decoder* decoder) {
  for (const Product& product : decoder->products) dlop_bound_call_free(product.call);
  dlop_context_free(decoder->context);
  delete decoder;
}

// The arrays are the caller's, and must outlast the decoder.
bool decoder_add(Decoder* decoder, int8_t* a, int8_t* w, int32_t* y, int64_t k, int64_t n) {
  auto& product = decoder->products.emplace_back(
      Product{a, w, y, k, n, std::vector<int8_t>(intgemm::packed_size(k, n)), nullptr});
  intgemm::pack({w, k, n, n, 1}, 0, intgemm::panels(n), product.packed.data());
  decoder->wide.resize(std::max<size_t>(decoder->wide.size(), intgemm::even(k)));
  return succeeded(dlop_bind(decoder->context, decoder->op, nullptr, 0, &product.call));
}

void decoder_run_linked(Decoder* decoder) {
  for (const auto& [a, w, y, k, n, packed, call] : decoder->products) {
    intgemm::widen({a, 1, k, k, 1}, decoder->wide.data());
    intgemm::multiply(decoder->wide.data(), packed.data(), k, 0, intgemm::panels(n), {y, 1, n, n, 1});
  }
}

bool decoder_run_plugin(Decoder* decoder) {
  uint64_t identity = 0;
  for (const auto& [a, w, y, k, n, packed, call] : decoder->products) {
    int64_t a_shape[] = {1, k}, w_shape[] = {k, n}, y_shape[] = {1, n};
    const DlopTensor left = describe(a, {kDLInt, 8, 1}, a_shape),
                     result = describe(y, {kDLInt, 32, 1}, y_shape);
    DlopTensor weight = describe(w, {kDLInt, 8, 1}, w_shape);
    weight.flags = DLOP_TENSOR_VOUCHED;
    weight.identity = ++identity;
    const DlopTensor *inputs[] = {&left, &weight}, *outputs[] = {&result};
    const DlopArguments arguments{sizeof arguments, inputs, outputs, 2, 1};
    if (!succeeded(dlop_run(call, &arguments))) return false;
  }
  return true;
}
}
#pragma GCC visibility pop
