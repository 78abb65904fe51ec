#include "host/helpers/dispatcher.h"
#include "host/helpers/operands.h"

namespace dlop::impl {
namespace {

void check_like_x(const DLTensor& tensor, const char* name, const DLTensor& x) {
  if (tensor.dtype != x.dtype || !std::ranges::equal(shape_of(tensor), shape_of(x))) {
    refuse("'{}' must be {}, as 'x' is; got {}", name, describe(x), describe(tensor));
  }
}

// Orders the dimensions of all three as those of y lie in memory, so that tensors which are permuted
// alike need no staging.
void order_as_output(View& y, View& x, View& grad) {
  for (int i = 1; i < y.ndim; ++i) {
    for (int j = i; j > 0 && y.strides[j - 1] < y.strides[j]; --j) {
      for (View* view : {&y, &x, &grad}) {
        std::swap(view->shape[j - 1], view->shape[j]);
        std::swap(view->strides[j - 1], view->strides[j]);
      }
    }
  }
}

}  // namespace

void run_activate(const HelperSite& site, Dispatchers& dispatchers, const DlopActivate& request) {
  const bool has_grad = request.grad != nullptr;
  View x = checked_input(site, request.x, "x");
  View grad = has_grad ? checked_input(site, request.grad, "grad") : x;
  View y = checked_output(site, request.y, "y");
  check_float(x, "x");
  check_like_x(grad, "grad", x);
  check_like_x(y, "y", x);
  check_activation(request.activation);
  if (is_empty(y)) return;

  if (!is_dense(y)) order_as_output(y, x, grad);
  make_dense(site, x);
  if (has_grad) make_dense(site, grad);
  Destination destination = dense_destination(
      site, y, {x.data == y.data ? nullptr : &x, !has_grad || grad.data == y.data ? nullptr : &grad});

  PlanKey key(site.launch);
  key.add(x.dtype);
  key.add({{element_count(x), request.activation, has_grad ? 1 : 0}});
  const std::array count{element_count(x)};
  const View flat_x(x.data, x.device, x.dtype, count);
  const View flat_grad(grad.data, x.device, x.dtype, count);
  const View flat_y(destination.view().data, x.device, x.dtype, count);
  dispatchers.activate.run(
      site, key, {sizeof request, &flat_x, has_grad ? &flat_grad : nullptr, &flat_y, request.activation});
  destination.finish();
}

}  // namespace dlop::impl
