#include "registry/derived_ops.h"

#include <fmt/ranges.h>

#include "base/dtype.h"
#include "expr/derivative.h"
#include "expr/elementwise.h"

namespace dlop::impl {
namespace {

// Writes a signature with the attributes, the dtypes and the conditions of another.
class SignatureWriter {
 public:
  SignatureWriter(const Signature& model, const expr::Body& body) : model_(model), body_(body) {
    for (const TensorSpec& spec : model.inputs) input_names_.push_back(spec.name);
    for (const TensorSpec& spec : model.outputs) output_names_.push_back(spec.name);
  }

  // A derivative's own derivative would otherwise have two tensors of one name.
  void number_tensors() {
    std::string stem = "tensor";
    const auto has_stem = [&](const auto& each) { return each.name.find(stem) != std::string::npos; };
    while (std::ranges::any_of(model_.attrs, has_stem) || std::ranges::any_of(model_.variables, has_stem))
      stem += '_';
    int count = 0;
    for (auto* names : {&input_names_, &output_names_}) {
      for (std::string& name : *names) name = fmt::format("{}{}", stem, count++);
    }
  }

  std::string forward(std::string_view name) const {
    std::vector<std::string> outputs;
    outputs.reserve(output_names_.size());
    for (size_t i = 0; i < output_names_.size(); ++i)
      outputs.push_back(param(output_names_[i], model_.outputs[i], body_.outputs[i].is_summed,
                              is_optional(model_.outputs[i])));
    return whole(name, {}, outputs);
  }

  std::string backward(std::string_view name) const {
    const bool has_batch = std::ranges::any_of(body_.inputs, &expr::Tensor::is_batched);
    const bool has_several = std::ranges::count(body_.outputs, true, &expr::Tensor::is_float) > 1;
    std::vector<std::string> taken, given;
    for (size_t i = 0; i < output_names_.size(); ++i) {
      if (body_.outputs[i].is_float)
        taken.push_back(param("grad_" + output_names_[i], model_.outputs[i], false,
                              has_several || is_optional(model_.outputs[i])));
    }
    for (size_t i = 0; i < input_names_.size(); ++i) {
      if (body_.inputs[i].is_float)
        given.push_back(param("grad_" + input_names_[i], model_.inputs[i],
                              has_batch && !body_.inputs[i].is_batched, true));
    }
    return whole(name, taken, given);
  }

  std::string tangent(std::string_view name) const {
    std::vector<std::string> taken, given;
    for (size_t i = 0; i < input_names_.size(); ++i) {
      if (body_.inputs[i].is_float)
        taken.push_back(param("tangent_" + input_names_[i], model_.inputs[i], false, true));
    }
    for (size_t i = 0; i < output_names_.size(); ++i) {
      if (body_.outputs[i].is_float)
        given.push_back(
            param("tangent_" + output_names_[i], model_.outputs[i], body_.outputs[i].is_summed, true));
    }
    return whole(name, taken, given);
  }

 private:
  static bool is_optional(const TensorSpec& spec) { return spec.has(DLOP_PARAM_OPTIONAL); }

  static std::string param(std::string_view name, const TensorSpec& like, bool summed, bool optional) {
    std::vector<std::string_view> dims;
    std::ranges::transform(like.dims, std::back_inserter(dims), &DimSpec::text);
    return fmt::format("{}: {}{}[{}]{}", name, summed ? "summed " : "", like.dtype_text,
                       fmt::join(dims, ", "), optional ? "?" : "");
  }

  static std::string attribute(const AttrSpec& attr) {
    std::string typed = fmt::format("{}: {}", attr.name, attr_type_name(attr.type));
    if (!attr.default_value) return typed;
    const DlopAttr& value = attr.default_value->get();
    if (attr.type == DLOP_ATTR_FLOAT) return fmt::format("{} = {}", typed, value.as.f);
    return attr.type == DLOP_ATTR_INT ? fmt::format("{} = {}", typed, value.as.i)
                                      : fmt::format("{} = {}", typed, value.as.i != 0);
  }

  std::string whole(std::string_view name, const std::vector<std::string>& more,
                    const std::vector<std::string>& outputs) const {
    std::vector<std::string> params, clauses;
    for (size_t i = 0; i < input_names_.size(); ++i)
      params.push_back(param(input_names_[i], model_.inputs[i], false, is_optional(model_.inputs[i])));
    params.insert(params.end(), more.begin(), more.end());
    std::ranges::transform(model_.attrs, std::back_inserter(params), attribute);
    const auto uses = [&](const TypeVariable& variable) {
      const auto has_it = [&](const std::string& text) {
        return text.find(fmt::format(" {}[", variable.name)) != text.npos;
      };
      return std::ranges::any_of(params, has_it) || std::ranges::any_of(outputs, has_it);
    };
    for (const TypeVariable& variable : model_.type_variables) {
      std::vector<const char*> names;
      std::ranges::transform(variable.allowed, std::back_inserter(names), dtype_name);
      if (uses(variable)) clauses.push_back(fmt::format("{}: {}", variable.name, fmt::join(names, " | ")));
    }
    for (const Constraint& constraint : model_.constraints) clauses.emplace_back(constraint.text);
    return fmt::format("{}({}) -> ({}){}{}", name, fmt::join(params, ", "), fmt::join(outputs, ", "),
                       clauses.empty() ? "" : " where ", fmt::join(clauses, ", "));
  }

  const Signature& model_;
  const expr::Body& body_;
  std::vector<std::string> input_names_;
  std::vector<std::string> output_names_;
};

bool is_known(const DlopElementwise& function) {
  return std::ranges::all_of(expr::nodes_of(function),
                             [](auto& node) { return expr::find_opcode(node.opcode) != nullptr; });
}

// The graph of an elementwise op's own backward, which its author may have written.
std::optional<expr::Body> spliced_backward(const Op& op, const expr::Body& forward) {
  const Op& backward = static_cast<const Op&>(*op.backward);
  if (!backward.elementwise || !is_known(*backward.elementwise) || backward.num_outputs != op.num_inputs)
    return std::nullopt;
  expr::Body body = expr::backward_frame(forward);
  std::vector<expr::Id> made;
  for (DlopNode node : expr::nodes_of(*backward.elementwise)) {
    if (node.opcode == DLOP_OPCODE_INPUT) {
      const auto [role, index] = op.backward_inputs[node.index];
      made.push_back(role == DLOP_WIRE_OUTPUT
                         ? forward.outputs[index].node
                         : body.inputs[index + (role == DLOP_WIRE_INPUT ? 0 : op.num_inputs)].node);
      continue;
    }
    if (node.opcode == DLOP_OPCODE_ATTR)
      node.index = index_of(op.parsed->attrs, backward.attrs[node.index]->name);
    for (expr::Id& operand : node.operands) operand = operand < 0 ? expr::kNone : made[operand];
    made.push_back(body.graph.add(node));
  }
  for (int i = 0; i < backward.num_outputs; ++i)
    body.outputs[op.backward_outputs[i]].node = made[backward.elementwise->results[i]];
  return body;
}

}  // namespace

bool has_derivatives(const expr::Body& body) {
  return std::ranges::any_of(body.inputs, &expr::Tensor::is_float) &&
         std::ranges::any_of(body.outputs, &expr::Tensor::is_float);
}

DerivedOp backward_op(const Op& op) {
  const Generated& own = *op.generated;
  return {SignatureWriter(*op.parsed, own.body).backward(op.backward_name),
          std::make_shared<Generated>(expr::backward_of(own.body), own.passes)};
}

std::shared_ptr<const Generated> body_of(const Op& op) {
  if (op.generated) return op.generated;
  if (!op.elementwise || op.draws > 0 || !is_known(*op.elementwise)) return nullptr;
  const auto elements = [](const std::vector<TensorSpec>& specs) {
    std::vector<expr::Tensor> tensors;
    tensors.reserve(specs.size());
    for (const TensorSpec& spec : specs)
      tensors.push_back({.name = spec.name, .is_batched = true, .is_float = true});
    return tensors;
  };
  const DlopElementwise& function = *op.elementwise;
  const DlopBody given{sizeof given,        function.nodes,       function.results,  function.num_nodes,
                       function.num_inputs, function.num_outputs, function.num_attrs};
  return std::make_shared<Generated>(
      expr::read_body(given, elements(op.parsed->inputs), elements(op.parsed->outputs), op.num_attrs));
}

std::vector<DerivedOp> twin_ops(const Op& op) {
  const std::shared_ptr<const Generated> own = body_of(op);
  if (!own || !has_derivatives(own->body) ||
      op.num_inputs + std::max(op.num_inputs, op.num_outputs) > int{kMaxParams})
    return {};
  const bool is_derived = op.generated || op.backward == nullptr;
  if (is_derived && op.tangent != nullptr && !op.generated) return {};
  const std::optional<expr::Body> backward =
      is_derived ? expr::backward_of(own->body) : spliced_backward(op, own->body);
  if (!backward) return {};
  SignatureWriter writer(*op.parsed, own->body);
  writer.number_tensors();
  const std::string name = fmt::format("{}_twin", op.name);
  return {{writer.forward(name), own},
          {writer.backward(name + "_backward"), std::make_shared<Generated>(*backward)},
          {writer.tangent(name + "_tangent"),
           std::make_shared<Generated>(expr::tangent_of(own->body, *backward))}};
}

}  // namespace dlop::impl
