#include "capi/boundary.h"
#include "host/bound_call.h"

using namespace dlop::impl;

struct DlopBoundCall final : BoundCall {
  using BoundCall::BoundCall;
};

namespace {

// Runs `body(call)`, and names the op in any error.
template <typename Body>
[[gnu::always_inline]] inline DlopError* on_call(DlopBoundCall* call, Body body) noexcept {
  try {
    body(required(call, "call"));
    return nullptr;
  } catch (...) {
    return make_error(call == nullptr ? nullptr : call->op().name);
  }
}

}  // namespace

DlopError* dlop_bind(DlopContext* context, const DlopOp* op, const DlopAttr* attrs, int32_t num_attrs,
                     DlopBoundCall** call) {
  return guarded(
      [&] {
        required(call, "call") = nullptr;
        *call = new DlopBoundCall(required(context, "context").shared,
                                  static_cast<const Op&>(required(op, "op")), attrs, num_attrs, {});
      },
      op == nullptr ? nullptr : op->name);
}

DlopError* dlop_rebind(DlopBoundCall* call, const DlopAttr* attrs, int32_t num_attrs) {
  return on_call(call, [&](BoundCall& bound) { bound.rebind(attrs, num_attrs); });
}

void dlop_bound_call_free(DlopBoundCall* call) { delete call; }

DlopError* dlop_allow_any_order(DlopBoundCall* call, int32_t allowed) {
  return on_call(call, [&](BoundCall& bound) { bound.allow_any_order(allowed != 0); });
}

DlopError* dlop_run(DlopBoundCall* call, const DlopArguments* arguments) {
  return on_call(call, [&](BoundCall& bound) { bound.run(required(arguments, "arguments")); });
}

DlopError* dlop_run_again(DlopBoundCall* call, void* const* data, void* stream) {
  return on_call(call, [&](BoundCall& bound) { bound.run_again(data, stream); });
}

const DlopShortcut* dlop_shortcut(DlopBoundCall* call) {
  DlopShortcut& shortcut = call->shortcut();
  shortcut.finish = [](DlopBoundCall* finished, DlopStatus status) {
    return on_call(finished, [&](BoundCall& bound) { bound.end_directly(status); });
  };
  return &shortcut;
}

const DlopResult* dlop_result(DlopBoundCall* call) { return &call->result(); }

DlopError* dlop_run_backward(DlopBoundCall* call, const DlopArguments* forward,
                             const DlopArguments* gradients) {
  return on_call(call, [&](BoundCall& bound) {
    bound.run_backward(required(forward, "forward"), required(gradients, "gradients"));
  });
}

DlopError* dlop_infer(DlopBoundCall* call, const DlopShape* inputs, int32_t num_inputs, int32_t num_symbols,
                      const DlopInferred** inferred) {
  return on_call(call, [&](BoundCall& bound) {
    required(inferred, "inferred") = nullptr;
    *inferred = &bound.infer(inputs, num_inputs, num_symbols);
  });
}
