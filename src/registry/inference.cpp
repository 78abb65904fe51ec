#include "registry/inference.h"

#include <fmt/format.h>

#include "base/dtype.h"
#include "base/error.h"
#include "base/failure.h"
#include "base/layout.h"

namespace dlop::impl {

int input_count(const Op& op, int given) {
  const rules::Params params = rules::inputs_of(op);
  const rules::Places places(params, std::max(given, 0));
  if (places.num_lists() == 0 || given < 0) {
    if (given >= 0 && given <= op.num_inputs) return op.num_inputs;
    refuse("it takes at most {} input{}; got {}", op.num_inputs, op.num_inputs == 1 ? "" : "s", given);
  }
  const DlopParam& list =
      **std::ranges::find_if(params, [](auto* x) { return rules::has(*x, DLOP_PARAM_VARIADIC); });
  if (places.length() > rules::kMaxListLength)
    refuse("'{}' may have {} tensors at most; got {}", list.name, rules::kMaxListLength, places.length());
  if (given > places.size()) {
    refuse("its {} lists must have one length; got {} tensors for them", places.num_lists(),
           given - places.with_length(0).size());
  }
  if (places.length() > 0 || rules::has(list, DLOP_PARAM_MAY_BE_EMPTY)) return places.size();
  if (&list != params.back()) refuse("'{}' must have a tensor or more; got none", list.name);
  return op.num_inputs;  // whose last is then missing
}

int output_count(const Op& op, const DlopAttr* attrs, size_t num_inputs) {
  const Signature& signature = *op.parsed;
  const auto list = std::ranges::find_if(signature.outputs, [](auto& output) { return output.count >= 0; });
  if (list == signature.outputs.end()) return rules::output_count(op, num_inputs);
  Bindings bindings;
  bindings.reset(signature, attrs, 0);
  const DlopDim length = bindings.evaluate(list->count);
  const int least = list->has(DLOP_PARAM_MAY_BE_EMPTY) ? 0 : 1;
  if (length < least || length > rules::kMaxListLength) {
    refuse("'{}' must have {} to {} tensors; got {}, since {}", list->name, least, rules::kMaxListLength,
           length, bindings.describe_names({list->count}));
  }
  return places_of(signature.outputs, 0).with_length(static_cast<int>(length)).size();
}

void check_shapes(const Op& op, std::span<const DlopShape> inputs, int32_t num_symbols) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const DlopShape& shape = inputs[i];
    if (shape.ndim < 0) continue;
    const std::string& name = spec_at(op.parsed->inputs, i, inputs.size()).name;
    if (shape.ndim > DLOP_MAX_RANK || (shape.ndim > 0 && shape.dims == nullptr)) {
      refuse("'{}' must have a list of 0 to {} dimensions; got {}", name, DLOP_MAX_RANK, shape.ndim);
    }
    for (const DlopDim dim : std::span(shape.dims, shape.ndim)) {
      if (DLOP_DIM_IS_NUMBER(dim) ? dim < 0 || dim > kMaxExtent
                                  : DLOP_DIM_SYMBOL_NUMBER(dim) >= num_symbols) {
        refuse("a dimension of '{}' must be 0 to 2^62, or one of the {} symbols; got {}", name, num_symbols,
               dim);
      }
    }
  }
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
      const TensorSpec& spec = spec_at(owner.bindings_.signature().outputs, output, owner.outputs_.size());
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
                    int32_t num_symbols, uint64_t changing) {
  const Signature& signature = *op.parsed;
  const int count = static_cast<int>(inputs.size());
  for (int i = 0; i < count; ++i) {
    const TensorSpec& spec = spec_at(signature.inputs, i, count);
    if (inputs[i].ndim < 0 && !spec.has(DLOP_PARAM_OPTIONAL)) {
      refuse("the input '{}' is missing; it must be {}", name_at(signature.inputs, i, count), spec.type_text);
    }
  }
  bindings_.reset(signature, attrs, num_symbols, count, changing);
  bindings_.check_attr_choices();
  matcher_.match(bindings_, inputs);

  outputs_.resize(output_count(op, attrs, count));
  output_dims_.resize(outputs_.size());
  for (int i = 0; i < std::ssize(outputs_); ++i) infer_output(i);
  if (op.infer != nullptr && changing == 0) run_callback(op, inputs);
}

void Inference::infer_output(int output) {
  const Signature& signature = bindings_.signature();
  const TensorSpec& spec = spec_at(signature.outputs, output, outputs_.size());
  const int item = places_of(signature.outputs, outputs_.size()).item(output);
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
      for (const DlopDim size : bindings_.list(dim.reference, item)) {
        if (DLOP_DIM_IS_NUMBER(size) && size < 0) {
          refuse("'{}' would have a negative size: '{}' holds {}", spec.name, dim.reference.name, size);
        }
        append(size);
      }
    }
  }
  const DLDataType dtype = spec.type_variable < 0 ? spec.dtype : matcher_.dtype(spec.type_variable);
  absent |= spec.type_variable >= 0 && dtype.bits == 0;
  if (absent && !spec.has(DLOP_PARAM_OPTIONAL))
    refuse("its lists must not be empty, since '{}' takes a size or its dtype from them", spec.name);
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
    if (!spec_at(op.parsed->outputs, i, outputs_.size()).has(DLOP_PARAM_OPTIONAL)) {
      fail(DLOP_FAILED, "its inference callback gave '{}' no {}",
           name_at(op.parsed->outputs, i, outputs_.size()), outputs_[i].ndim < 0 ? "shape" : "known dtype");
    }
    outputs_[i].ndim = -1;
  }
}

}  // namespace dlop::impl
