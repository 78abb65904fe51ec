// The work for which the standard ops need code of their own on each device. All else they do through the
// host's helpers and its elementwise service.
#pragma once

#include <dlop/plugin/elementwise.h>

#include <dlop/plugin.hpp>

namespace standard {

using dlop::Activation, dlop::DType, dlop::Input, dlop::OpResource, dlop::Output, dlop::Wide;

// What the tensors of a job share. Each is dense, and is a matrix of this shape or one of its rows.
struct Rows {
  DType dtype;
  int64_t count;
  int64_t width;
};

// y = (x - mean) / deviation * weight + bias, within each row. Any output may be the array of x.
struct Norm {
  Rows rows;
  DType parameters;  // of weight and bias: that of the rows, or its wide type
  bool centred;      // otherwise the mean is taken as 0, and not stored
  double eps;
  const void* x;
  const void* other;   // or null; x + other, rounded, then takes the place of x
  const void* weight;  // or null
  const void* bias;    // or null
  void* sum;           // x + other, or null; may be the array of `other`
  void* y;
  void* statistics;  // for each row, the mean and 1 / deviation, in the wide type
};

// Each output may be null. grad_x may be the array of grad_y.
struct NormBackward {
  Rows rows;
  DType parameters;  // of weight, grad_weight and grad_bias
  bool centred;
  const void* grad_y;
  const void* x;
  const void* weight;  // or null
  const void* statistics;
  const void* grad_extra;  // or null; it is added to grad_x
  void* grad_x;
  void* grad_weight;
  void* grad_bias;
};

// Calls `body(T{}, P{})` with the types of a norm's rows and of its parameters.
template <class Job, class Body>
void dispatch_norm(const Job& job, Body body) {
  dlop::dispatch_float(job.rows.dtype, [&](auto zero) {
    if (job.parameters == job.rows.dtype) return body(zero, zero);
    body(zero, Wide<decltype(zero)>{});
  });
}

// grad_x is the activation's gradient, and grad_bias the sum of its rows. With no activation, grad_y's rows
// are summed, and x and grad_x are not used. grad_x may be the array of grad_y.
struct BiasGradient {
  Rows rows;
  Activation activation;
  const DlopElementwise* function;  // the activation's backward, of x and grad_y
  const void* x;
  const void* grad_y;
  void* grad_x;
  void* grad_bias;
};

// Divides x by a scale that takes its greatest finite size to the format's, and rounds it.
struct Quantization {
  Rows rows;
  DType format;
  const void* x;
  void* plain;
  void* transposed;  // or null
  float* scale;      // written
};

struct Kernels {
  void (*norm)(OpResource&, const Norm&);
  void (*norm_backward)(OpResource&, const NormBackward&);
  void (*bias_gradient)(OpResource&, const BiasGradient&);
  void (*dropout)(OpResource&, const Input& x, double p, const Output& y);
  void (*cast)(OpResource&, const Input& x, const Output& y);
  void (*quantize)(OpResource&, const Quantization&);
};

// The CPU's are built in. Those for the DLDeviceType N lie beside this plugin in ops_deviceN.so, which is
// opened at first use, so that the plugin builds and loads without that device's tools.
const Kernels& kernels_for(const OpResource& res);

// The last `dims` dimensions of a tensor make a row.
inline Rows rows_of(const Input& tensor, int64_t dims = 1) {
  uint64_t sizes[2] = {1, 1};  // unsigned, since sizes before a 0 may overflow
  for (int dim = 0; dim < tensor.rank(); ++dim) sizes[dim >= tensor.rank() - dims] *= tensor.size(dim);
  return {tensor.dtype(), static_cast<int64_t>(sizes[0]), static_cast<int64_t>(sizes[1])};
}

inline void* address(const Input& tensor) { return tensor.dl().data; }
template <class Tensor>
void* address(const dlop::Optional<Tensor>& tensor) {
  return tensor ? address(*tensor) : nullptr;
}

template <class To, class From>
DLOP_HOST_DEVICE To same_bits(From from) {
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

DLOP_HOST_DEVICE constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace standard

// The one export of a device's module.
extern "C" __attribute__((visibility("default"))) const standard::Kernels* dlop_standard_kernels();
