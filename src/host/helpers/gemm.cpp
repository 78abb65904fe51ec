// Brings any GEMM to the form that back ends take: one batch dimension, and matrices that BLAS can read.
#include <utility>

#include "host/helpers/dispatcher.h"
#include "host/helpers/gemm_check.h"
#include "host/helpers/operands.h"

namespace dlop::impl {
namespace {

// The last two dimensions of an operand.
struct Matrix {
  explicit Matrix(const DLTensor& tensor)
      : rows(tensor.shape[tensor.ndim - 2]),
        columns(tensor.shape[tensor.ndim - 1]),
        row_stride(tensor.strides[tensor.ndim - 2]),
        column_stride(tensor.strides[tensor.ndim - 1]) {}

  bool has_dense_rows() const {
    return (columns == 1 || column_stride == 1) && (rows == 1 || row_stride >= columns);
  }
  bool has_dense_columns() const {
    return (rows == 1 || row_stride == 1) && (columns == 1 || column_stride >= rows);
  }
  bool is_readable() const { return has_dense_rows() || has_dense_columns(); }

  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
};

bool batches_run_forwards(const DLTensor& tensor) {
  for (int i = 0; i < tensor.ndim - 2; ++i) {
    if (tensor.shape[i] > 1 && tensor.strides[i] < 0) return false;
  }
  return true;
}

void make_readable(const HelperSite& site, View& operand) {
  if (!is_aligned(operand) || !Matrix(operand).is_readable() || !batches_run_forwards(operand)) {
    operand = staged_copy(site, operand);
  }
}

// Makes dimension `outer` part of dimension `inner`, if its steps continue those. It leaves size 1.
bool try_fold(View& tensor, int outer, int inner) {
  if (tensor.shape[inner] == 1) {
    tensor.strides[inner] = tensor.strides[outer];
  } else if (tensor.strides[outer] != tensor.strides[inner] * tensor.shape[inner]) {
    return false;
  }
  tensor.shape[inner] *= std::exchange(tensor.shape[outer], 1);
  return true;
}

// The same, through a staged copy if need be.
void fold(const HelperSite& site, View& tensor, int outer, int inner) {
  if (try_fold(tensor, outer, inner)) return;
  View order = tensor;
  std::rotate(order.shape + outer, order.shape + outer + 1, order.shape + inner);
  std::rotate(order.strides + outer, order.strides + outer + 1, order.strides + inner);
  tensor = staged_copy(site, order);
  std::rotate(tensor.shape + outer, tensor.shape + inner - 1, tensor.shape + inner);
  std::rotate(tensor.strides + outer, tensor.strides + inner - 1, tensor.strides + inner);
  try_fold(tensor, outer, inner);
}

void sum_over(const HelperSite& site, View& tensor, int dimension) {
  View total = tensor;
  total.shape[dimension] = 1;
  total = site.launch.scratch(tensor.dtype, shape_of(total));
  sum_helper(site, &tensor, &total);
  tensor = total;
}

// Removes a leading dimension that c lacks. If both a and b vary along it, it joins K.
void remove_summed(const HelperSite& site, CheckedGemm& gemm, int dimension) {
  View& a = gemm.a;
  View& b = gemm.b;
  const int64_t size = std::max(a.shape[dimension], b.shape[dimension]);
  if (size == 1) return;
  for (View* view : {&a, &b}) {
    if (view->shape[dimension] == 1) view->strides[dimension] = 0;
  }
  if (is_float(a.dtype) && (a.strides[dimension] == 0 || b.strides[dimension] == 0)) {
    // The sum of a @ b[i] is a @ the sum of b[i].
    View& shared = a.strides[dimension] == 0 && b.shape[dimension] == size ? a : b;
    shared.shape[dimension] = 1;
    return sum_over(site, &shared == &a ? b : a, dimension);
  }
  a.shape[dimension] = b.shape[dimension] = size;
  check_layout(a, "a");
  check_layout(b, "b");
  fold(site, a, dimension, gemm.column_dimension());
  fold(site, b, dimension, gemm.row_dimension());
}

// With nothing to sum, c still gets its epilogue. One product of zeros gives that.
void use_zero_operands(const HelperSite& site, CheckedGemm& gemm) {
  const Matrix c(gemm.c);
  gemm.a = site.launch.scratch(gemm.a.dtype, {{c.rows, 1}});
  gemm.b = site.launch.scratch(gemm.b.dtype, {{1, c.columns}});
  gemm.alpha = 1;
  for (View* view : {&gemm.a, &gemm.b}) {
    fill_with_zeros(site, *view);
    raise_rank(*view, gemm.c.ndim);
  }
}

// Computes c's transpose, as b's times a's.
void transpose(CheckedGemm& gemm) {
  std::swap(gemm.a, gemm.b);
  for (View* view : {&gemm.a, &gemm.b, &gemm.c}) {
    std::swap(view->shape[gemm.row_dimension()], view->shape[gemm.column_dimension()]);
    std::swap(view->strides[gemm.row_dimension()], view->strides[gemm.column_dimension()]);
  }
}

// Gives a and b the leading dimensions of c, and leaves as few of them as the strides allow.
void fold_batches(View& a, View& b, View& c) {
  const int rows = c.ndim - 2;
  int inner = rows;
  for (int outer = rows - 1; outer >= 0; --outer) {
    if (c.shape[outer] == 1) continue;
    for (View* view : {&a, &b}) {
      if (std::exchange(view->shape[outer], c.shape[outer]) == 1) view->strides[outer] = 0;
    }
    View new_a = a;
    View new_b = b;
    View new_c = c;
    if (inner == rows) new_b.shape[outer] = 1;
    if ((inner == rows ? b.strides[outer] == 0 : try_fold(new_b, outer, inner)) &&
        try_fold(new_a, outer, inner) && try_fold(new_c, outer, inner) && Matrix(new_a).is_readable() &&
        Matrix(new_c).has_dense_rows()) {
      a = new_a;
      b = new_b;
      c = new_c;
    } else {
      inner = outer;
    }
  }
}

// One leading dimension of `tensor`, or none if `batch` is -1, and its matrix. A dimension of size 1
// gets a stride that suits BLAS, and the last stride is 1 just if the rows are dense.
View three_dimensions(const View& tensor, int batch) {
  const Matrix matrix(tensor);
  View view(tensor.data, tensor.device, tensor.dtype,
            {{batch < 0 ? 1 : tensor.shape[batch], matrix.rows, matrix.columns}});
  if (!matrix.has_dense_rows()) {
    view.strides[1] = 1;
    view.strides[2] = matrix.column_stride;
  } else if (matrix.rows > 1) {
    view.strides[1] = matrix.row_stride;
  }
  view.strides[0] = batch >= 0 ? tensor.strides[batch]
                               : std::max(matrix.rows * view.strides[1], matrix.columns * view.strides[2]);
  return view;
}

int64_t kind_of_scale(double scale) { return scale == 0 ? 0 : scale == 1 ? 1 : 2; }

PlanKey key_of(const Launch& launch, const FusedGemm& gemm) {
  PlanKey key(launch);
  for (const DLTensor* tensor : {gemm.a, gemm.b, gemm.c}) {
    key.add(tensor->dtype);
    key.add(shape_of(*tensor));
    key.add({tensor->strides, 3});
  }
  key.add(
      {{gemm.bias != nullptr ? 1 : 0, kind_of_scale(gemm.alpha), kind_of_scale(gemm.beta), gemm.activation}});
  key.add(gemm.offsets.before != 0 ? 1 : 0);
  return key;
}

// The back end takes the longest leading dimension, and this loops over any others.
void dispatch(const HelperSite& site, Dispatchers& dispatchers, CheckedGemm& gemm, View c, GemmScales scales,
              GemmOffsets offsets) {
  fold_batches(gemm.a, gemm.b, c);
  const int leading = c.ndim - 2;
  int batch = static_cast<int>(std::max_element(c.shape, c.shape + leading) - c.shape);
  if (leading == 0 || c.shape[batch] == 1) batch = -1;

  const std::array<const View*, 3> wholes{&gemm.a, &gemm.b, &c};
  std::array parts{three_dimensions(gemm.a, batch), three_dimensions(gemm.b, batch),
                   three_dimensions(c, batch)};
  const bool fused = offsets.addend != 0 || offsets.before != 0;
  const FusedGemm request{{fused ? sizeof(FusedGemm) : sizeof(DlopGemm), &parts[0], &parts[1], &parts[2],
                           gemm.has_bias ? &gemm.bias : nullptr, gemm.alpha, gemm.beta, gemm.activation},
                          offsets};
  const PlanKey key = key_of(site.launch, request);
  const int64_t steps = element_count(c) / element_count(parts[2]);
  for (int64_t step = 0; step < steps; ++step) {
    for (size_t operand = 0; step > 0 && operand < parts.size(); ++operand) {
      const View& whole = *wholes[operand];
      int64_t offset = 0;
      int64_t rest = step;
      for (int i = leading - 1; i >= 0; --i) {
        if (i == batch) continue;
        offset += rest % c.shape[i] * whole.strides[i];
        rest /= c.shape[i];
      }
      parts[operand].data = first_element(whole) + offset * element_bytes(whole.dtype);
    }
    if (scales[0] != nullptr) {
      dispatchers.scaled_gemm.run(site, key, {request, scales});
    } else {
      dispatchers.gemm.run(site, key, request);
    }
  }
}

}  // namespace

void run_gemm(const HelperSite& site, Dispatchers& dispatchers, const DlopGemm& request, GemmScales scales,
              GemmOffsets offsets) {
  CheckedGemm gemm(site, request);
  if (scales[0] != nullptr && gemm.a.dtype != kF8E4M3 && gemm.a.dtype != kF8E5M2) {
    refuse("'a' must be f8e4m3 or f8e5m2, since it has a scale; got {}", describe(*request.a));
  }
  if (scales[0] != nullptr && site.launch.device().device_type == kDLCPU) {
    gemm.alpha *= double{*scales[0]} * *scales[1];
    scales = {};
  }
  View& c = gemm.c;
  if (is_empty(c)) return;
  if (is_empty(gemm.a) || is_empty(gemm.b)) use_zero_operands(site, gemm);

  // A bias belongs to the columns, and only `a` may be u8.
  if (!Matrix(c).has_dense_rows() && Matrix(c).has_dense_columns() && !gemm.has_bias && gemm.a.dtype != kU8) {
    transpose(gemm);
  }
  for (int i = 0; i < gemm.row_dimension(); ++i) {
    for (View* view : {&gemm.a, &gemm.b}) {
      if (c.shape[i] > 1 && view->strides[i] == 0) view->shape[i] = 1;  // so that no repeat is staged
    }
  }
  for (int i = gemm.row_dimension() - 1; i >= 0; --i) {
    if (c.shape[i] == 1) remove_summed(site, gemm, i);
  }
  make_readable(site, gemm.a);
  make_readable(site, gemm.b);
  if (gemm.has_bias) make_dense(site, gemm.bias);

  const bool staged = !is_aligned(c) || !Matrix(c).has_dense_rows() || !batches_run_forwards(c) ||
                      may_overlap(c, gemm.a) || may_overlap(c, gemm.b) ||
                      (gemm.has_bias && may_overlap(c, gemm.bias));
  Destination destination(site, c, staged);
  if (staged && gemm.beta != 0) site.backend.copy(site.launch, c, destination.view());
  dispatch(site, dispatchers, gemm, destination.view(), scales, offsets);
  destination.finish();
}

}  // namespace dlop::impl
