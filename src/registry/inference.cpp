#include "registry/inference.h"

#include <fmt/format.h>

#include "base/dtype.h"
#include "base/error.h"
#include "base/failure.h"

namespace dlop::impl {

int input_count(const Op& op, int given) {
  const rules::Params params = rules::inputs_of(op);
  if (given >= 0 && given <= rules::count_with(params, rules::kMaxListLength))
    return std::max(given, op.num_inputs);
  if (op.parsed->variadic()) {
    refuse("'{}' may have {} tensors at most; got {}", rules::param_at(params, given).name,
           rules::kMaxListLength, rules::list_length(op, given));
  }
  refuse("it takes at most {} input{}; got {}", op.num_inputs, op.num_inputs == 1 ? "" : "s", given);
}

// What an op's inference callback is handed.
struct Inference::Callback : DlopInference {
  Inference& owner;
  Failure failure;

  template <typename Body>
  static DlopStatus serve(DlopInference* self, Body body) {
    auto& callback = static_cast<Callback&>(*self);
    return callback.failure.guard([&] { body(callback.owner, callback.owner.bindings_.table()); });
  }

  static void check(const DimTable& table, DlopDim dim) {
    if (!table.is_valid(dim)) refuse("its inference callback used {}, which is no dimension", dim);
  }

  static DlopStatus do_fail(DlopInference* self, DlopStatus status, const char* message) {
    return static_cast<Callback&>(*self).failure.record(status, message);
  }

  static DlopStatus do_combine(DlopInference* self, DlopDimOp op, DlopDim a, DlopDim b, DlopDim* result) {
    return serve(self, [&](Inference&, DimTable& table) {
      if (op < DLOP_DIM_ADD || op > DLOP_DIM_LESS_EQUAL) {
        refuse("its inference callback used the unknown operation {}", op);
      }
      check(table, a);
      check(table, b);
      try {
        *result = table.combine(op, a, b);
      } catch (const Error&) {
        rethrow_about("its inference callback cannot work out a size");
      }
    });
  }

  static DlopStatus do_require(DlopInference* self, DlopDim condition, const char* message) {
    return serve(self, [&](Inference&, DimTable& table) {
      check(table, condition);
      if (!table.require(condition))
        refuse("{}", message ? message : "a requirement of the op does not hold");
    });
  }

  static DlopStatus do_set_output(DlopInference* self, int32_t output, const DlopShape* shape) {
    return serve(self, [&](Inference& owner, DimTable& table) {
      if (output < 0 || output >= std::ssize(owner.outputs_)) {
        refuse("its inference callback set output {}, but there are {}", output, owner.outputs_.size());
      }
      const TensorSpec& spec = spec_at(owner.bindings_.signature().outputs, output);
      if (shape == nullptr || (spec.shape_by_callback && shape->ndim > 0 && shape->dims == nullptr)) {
        refuse("its inference callback gave '{}' a null shape", spec.name);
      }
      DlopShape& result = owner.outputs_[output];
      if (spec.dtype_by_callback) result.dtype = shape->dtype;
      if (!spec.shape_by_callback) return;
      const bool fits = spec.format == DLOP_FORMAT_CSR
                            ? shape->ndim == 2
                            : shape->ndim >= (spec.format == DLOP_FORMAT_DENSE ? 0 : 1);
      if (!fits || shape->ndim > DLOP_MAX_RANK) {
        refuse("its inference callback gave {} '{}' {} dimensions", format_name(spec.format), spec.name,
               shape->ndim);
      }
      for (int i = 0; i < shape->ndim; ++i) {
        check(table, shape->dims[i]);
        if (DLOP_DIM_IS_NUMBER(shape->dims[i]) && shape->dims[i] < 0) {
          refuse("'{}' would have a negative size: {}", spec.name, shape->dims[i]);
        }
        owner.output_dims_[output][i] = shape->dims[i];
      }
      result.ndim = shape->ndim;
    });
  }
};

void Inference::check_attrs(const Op& op, const DlopAttr* attrs) {
  bindings_.reset(*op.parsed, attrs, 0);
  bindings_.check_attr_choices();
  bindings_.check_constraints();
}

void Inference::run(const Op& op, const DlopAttr* attrs, std::span<const DlopShape> inputs,
                    int32_t num_symbols) {
  const Signature& signature = *op.parsed;
  const int count = static_cast<int>(inputs.size());
  for (int i = 0; i < count; ++i) {
    const TensorSpec& spec = spec_at(signature.inputs, i);
    if (inputs[i].ndim < 0 && !spec.has(DLOP_PARAM_OPTIONAL)) {
      refuse("the input '{}' is missing; it must be {}", name_at(signature.inputs, i), spec.type_text);
    }
  }
  bindings_.reset(signature, attrs, num_symbols);
  bindings_.check_attr_choices();
  matcher_.match(bindings_, inputs);

  outputs_.resize(rules::output_count(op, count));
  output_dims_.resize(outputs_.size());
  for (int i = 0; i < std::ssize(outputs_); ++i) infer_output(i);
  if (op.infer != nullptr) run_callback(op, inputs);
}

void Inference::infer_output(int output) {
  const Signature& signature = bindings_.signature();
  const TensorSpec& spec = spec_at(signature.outputs, output);
  const int item = rules::item_index(signature.outputs.size(), output);
  DimTable& table = bindings_.table();
  auto& dims = output_dims_[output];
  int rank = 0;
  bool absent = false;
  const auto append = [&](DlopDim dim) {
    if (rank == DLOP_MAX_RANK) refuse("'{}' would have more than {} dimensions", spec.name, DLOP_MAX_RANK);
    absent |= dim == kUnbound;
    dims[rank++] = dim;
  };
  const auto size_of = [&](const DimSpec& dim) {
    const DlopDim size = bindings_.evaluate(dim.expr, item);
    const bool may_be_negative = DLOP_DIM_IS_NUMBER(size) || table.node(size) != nullptr;
    if (may_be_negative && !table.require(table.combine(DLOP_DIM_LESS_EQUAL, 0, size))) {
      refuse("'{}' would have a negative size: {} is {}, since {}", spec.name, dim.text, size,
             bindings_.describe_names({dim.expr}));
    }
    return size;
  };

  for (const DimSpec& dim : spec.dims) {
    if (dim.kind == DimSpec::Kind::Batch) {
      std::ranges::for_each(matcher_.batch(), append);
    } else if (dim.kind == DimSpec::Kind::Computed) {
      append(size_of(dim));
    } else if (dim.kind == DimSpec::Kind::DataDependent) {
      append(table.data_dependent(size_of(dim)));
      bindings_[dim.reference].input = 0;
      bindings_[dim.reference].dims.push_back(dims[rank - 1]);
    } else if (!bindings_.is_bound(dim.reference)) {
      absent = true;
    } else {
      for (const DlopDim size : bindings_.list(dim.reference)) {
        if (DLOP_DIM_IS_NUMBER(size) && size < 0) {
          refuse("'{}' would have a negative size: '{}' holds {}", spec.name, dim.reference.name, size);
        }
        append(size);
      }
    }
  }
  const DLDataType dtype = spec.type_variable < 0 ? spec.dtype : matcher_.dtype(spec.type_variable);
  absent |= spec.type_variable >= 0 && dtype.bits == 0;
  outputs_[output] = {dims.data(), absent || spec.shape_by_callback ? -1 : rank, dtype};
}

void Inference::run_callback(const Op& op, std::span<const DlopShape> inputs) {
  Callback callback{
      {sizeof(DlopInference), inputs.data(), bindings_.attrs(), static_cast<int32_t>(inputs.size()),
       op.num_attrs, Callback::do_fail, Callback::do_combine, Callback::do_require, Callback::do_set_output},
      *this};
  const DlopStatus status = op.infer(op.infer_context, &callback);
  if (status != DLOP_OK) callback.failure.raise(status, "its inference callback");
  for (int i = 0; i < std::ssize(outputs_); ++i) {
    if (outputs_[i].ndim >= 0 && dtype_name(outputs_[i].dtype) != nullptr) continue;
    if (!spec_at(op.parsed->outputs, i).has(DLOP_PARAM_OPTIONAL)) {
      fail(DLOP_FAILED, "its inference callback gave '{}' no {}", name_at(op.parsed->outputs, i),
           outputs_[i].ndim < 0 ? "shape" : "known dtype");
    }
    outputs_[i].ndim = -1;
  }
}

}  // namespace dlop::impl
