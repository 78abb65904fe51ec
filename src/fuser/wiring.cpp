#include "fuser/wiring.h"

#include <fmt/format.h>

#include "base/dtype.h"
#include "base/error.h"

namespace dlop::impl::fuser {
namespace {

// A parameter of one of the chain's ops.
struct Port {
  enum class Kind { Outside, Inside, Output, Attr };

  Kind kind;
  std::string_view name;
  size_t link;
  const Node* node;
  size_t index;
  bool taken = false;

  Value value() const { return (kind == Kind::Output ? node->outputs : node->inputs)[index]; }
  bool answers_to(std::string_view wanted) const {
    return wanted == name || wanted == fmt::format("{}_{}", name, link);
  }
};

class Ports {
 public:
  explicit Ports(std::span<const Node* const> links) {
    for (size_t link = 0; link < links.size(); ++link) {
      const Node* node = links[link];
      if (node == nullptr) continue;
      const Signature& signature = *node->op->parsed;
      for (size_t i = 0; i < node->inputs.size(); ++i) {
        if (node->inputs[i] == kAbsent) continue;
        const auto kind = is_made(node->inputs[i]) ? Port::Kind::Inside : Port::Kind::Outside;
        all_.push_back({kind, signature.inputs[i].name, link, node, i});
      }
      for (size_t i = 0; i < node->attrs.size(); ++i)
        all_.push_back({Port::Kind::Attr, signature.attrs[i].name, link, node, i});
      for (size_t i = 0; i < node->outputs.size(); ++i) {
        if (node->makes(i)) made_.push_back(node->outputs[i]);
        if (is_made(node->outputs[i]))
          all_.push_back({Port::Kind::Output, signature.outputs[i].name, link, node, i});
      }
    }
  }

  // Null if the chain has none.
  const Port* take(Port::Kind kind, std::string_view name) {
    Port* found = nullptr;
    for (Port& port : all_) {
      if (port.kind != kind || !port.answers_to(name)) continue;
      if (found != nullptr) refuse("the chain has more than one '{}'", name);
      found = &port;
    }
    if (found != nullptr) found->taken = true;
    return found;
  }

  Value output(std::string_view name) const {
    for (auto port = all_.rbegin(); port != all_.rend(); ++port) {
      const bool fits =
          port->kind == Port::Kind::Output || (port->kind == Port::Kind::Inside && port->name != name);
      if (fits && port->answers_to(name)) return port->value();
    }
    return kAbsent;
  }

  void check_all_taken() const {
    for (const Port& port : all_) {
      const auto covers = [&](const Port& other) {
        return other.taken && other.kind == port.kind &&
               (port.kind == Port::Kind::Attr ? &other == &port : other.value() == port.value());
      };
      if ((port.kind == Port::Kind::Outside || port.kind == Port::Kind::Attr) &&
          std::ranges::none_of(all_, covers))
        refuse("it does not take '{}' of {}", port.name, port.node->name());
    }
  }

  [[noreturn]] void refuse_to_lose(Value value) const {
    const Port& port = *std::ranges::find_if(
        all_, [&](const Port& other) { return other.kind == Port::Kind::Output && other.value() == value; });
    refuse("it does not give '{}' of {}, which is needed", port.name, port.node->name());
  }

 private:
  bool is_made(Value value) const { return std::ranges::find(made_, value) != made_.end(); }

  std::vector<Port> all_;
  std::vector<Value> made_;
};

void wire_inputs(Node& node, Ports& ports, const Demand& demand) {
  const Signature& signature = *node.op->parsed;
  for (const TensorSpec& spec : signature.inputs) {
    const Port* port = ports.take(Port::Kind::Outside, spec.name);
    node.inputs.push_back(port != nullptr ? port->value() : kAbsent);
    node.gradient_of.push_back(port != nullptr ? port->node->gradient_of[port->index] : kAbsent);
    if (port == nullptr) {
      if (!spec.has(DLOP_PARAM_OPTIONAL)) refuse("the chain has no input '{}'", spec.name);
      continue;
    }
    if (spec.has(DLOP_PARAM_MUT) != port->node->op->parsed->inputs[port->index].has(DLOP_PARAM_MUT))
      refuse("its '{}' must be mut exactly if the chain's is", spec.name);
    const DlopParam& param = *node.op->inputs[node.inputs.size() - 1];
    const std::span allowed(param.dtypes, param.num_dtypes);
    const DLDataType dtype = demand.dtypes[port->value()];
    if (dtype.bits != 0 && std::ranges::find(allowed, dtype) == allowed.end())
      refuse("'{}' must be {}; got {}", spec.name, describe(allowed), describe(dtype));
  }
  for (const AttrSpec& spec : signature.attrs) {
    const Port* port = ports.take(Port::Kind::Attr, spec.name);
    if (port == nullptr && !spec.default_value) refuse("the chain has no attribute '{}'", spec.name);
    const DlopAttr* fallback = node.op->attrs[node.attrs.size()]->default_value;
    node.add_attribute(port ? *port->node->origins[port->index] : *fallback, spec.name.c_str());
    const DlopAttr& attr = node.attrs.back();
    if (attr.type == 0 ? !spec.has(DLOP_ATTR_PARAM_OPTIONAL) : attr.type != spec.type)
      refuse("its '{}' must be {}", spec.name, attr.type == 0 ? "optional" : attr_type_name(attr.type));
  }
  ports.check_all_taken();
}

void wire_outputs(Node& node, const Ports& ports, std::span<const Value> needed) {
  for (const TensorSpec& spec : node.op->parsed->outputs) {
    const Value value = ports.output(spec.name);
    if (value == kAbsent && !spec.has(DLOP_PARAM_OPTIONAL)) refuse("the chain has no output '{}'", spec.name);
    if (value != kAbsent && std::ranges::find(node.outputs, value) != node.outputs.end())
      refuse("it gives '{}' twice", spec.name);
    node.outputs.push_back(value);
  }
  for (const Value value : needed) {
    if (std::ranges::find(node.outputs, value) == node.outputs.end()) ports.refuse_to_lose(value);
  }
}

}  // namespace

void check_attributes(const Node& node, const Demand& demand) {
  Inference().check_attrs(*node.op, node.attrs.data());
  const Fusion& fusion = *node.fusion;
  if (fusion.accepts == nullptr) return;
  std::vector<DLDataType> dtypes;
  dtypes.reserve(node.inputs.size());
  for (const Value input : node.inputs)
    dtypes.push_back(input == kAbsent ? DLDataType{} : demand.dtypes[input]);
  const DlopFusionQuery query{sizeof query,      demand.device,       dtypes.data(),
                              node.attrs.data(), node.op->num_inputs, node.op->num_attrs};
  if (fusion.accepts(fusion.context, &query) != DLOP_OK) refuse("its predicate declined");
}

std::vector<Value> needed_outside(std::span<const Node* const> nodes, const Demand& demand) {
  std::vector<Value> needed;
  for (const Node* node : nodes) {
    for (size_t i = 0; node != nullptr && i < node->outputs.size(); ++i) {
      if (!node->makes(i)) continue;
      int64_t inside = 0;
      for (const Node* reader : nodes)
        inside += reader ? std::ranges::count(reader->inputs, node->outputs[i]) : 0;
      if (demand.readers[node->outputs[i]] > inside) needed.push_back(node->outputs[i]);
    }
  }
  return needed;
}

Node wire(const Op& op, const Fusion& fusion, std::span<const Node* const> links, const Demand& demand) {
  if (const char* why = unfit_for_pipeline(op)) refuse("{}", why);
  if (op.kernel_for(demand.device.device_type) == nullptr)
    refuse("it has no kernel for {}", device_type_name(demand.device.device_type));

  Node node{.op = &op, .stage = kMaxStages, .first_draw = INT32_MAX, .fusion = &fusion};
  int32_t draws = 0;
  int32_t end_of_draws = 0;
  for (const Node* link : links) {
    if (link == nullptr) continue;
    node.stage = std::min(node.stage, link->stage);
    if (link->op->draws == 0) continue;
    node.first_draw = std::min(node.first_draw, link->first_draw);
    end_of_draws = std::max(end_of_draws, link->first_draw + link->op->draws);
    draws += link->op->draws;
  }
  node.first_draw = std::min(node.first_draw, end_of_draws);
  // A backward need not repeat its forward's draws.
  if (end_of_draws - node.first_draw != draws) refuse("the chain's draws do not follow one another");
  if (op.draws != draws) refuse("it must make the chain's {} draws; got {}", draws, op.draws);

  Ports ports(links);
  wire_inputs(node, ports, demand);
  wire_outputs(node, ports, needed_outside(links, demand));
  check_attributes(node, demand);
  return node;
}

}  // namespace dlop::impl::fuser
