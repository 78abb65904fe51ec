// _native.pyi describes what these take and give.
#include "bodies.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <functional>

#include "base/error.h"
#include "describe.h"
#include "expr/cpp_source.h"
#include "expr/schedule.h"
#include "op.h"
#include "registry/library.h"

namespace dlop::python {
namespace {

namespace expr = impl::expr;

// A node, or a number.
using Operand = std::variant<int32_t, double>;

struct Operands {
  Value operator[](size_t i) const { return Value(terms.at(i)); }
  Condition truth(size_t i) const { return Condition(terms.at(i)); }

  std::vector<detail::Term> terms;
};

// The functions of dlop/rowwise.hpp, by their names there.
const auto& functions() {
  using Function = detail::Term (*)(const Operands&);
  // NOLINTBEGIN(bugprone-macro-parentheses)
#define DLOP_ENTRY_(name, result) {name, [](const Operands& a) { return (result).term_; }},
#define DLOP_OF_ONE_(name, ...) DLOP_ENTRY_(#name, dlop::name(a[0]))
#define DLOP_OF_TWO_(name, ...) DLOP_ENTRY_(#name, dlop::name(a[0], a[1]))
#define DLOP_OF_THREE_(name) DLOP_ENTRY_(#name, dlop::name(a[0], a[1], a[2]))
#define DLOP_INFIX_(symbol, ...) DLOP_ENTRY_(#symbol, a[0] symbol a[1])
  // clang-format off
  static const std::map<std::string, Function> all{
      DLOP_ENTRY_("-", a.terms.size() == 1 ? -a[0] : a[0] - a[1])
      DLOP_ENTRY_("max", a.terms.size() == 1 ? max(a[0]) : max(a[0], a[1]))
      DLOP_ENTRY_("min", a.terms.size() == 1 ? min(a[0]) : min(a[0], a[1]))
      DLOP_FUNCTIONS_OF_ONE_(DLOP_OF_ONE_) DLOP_FUNCTIONS_OF_TWO_(DLOP_OF_TWO_) DLOP_OPERATORS_(DLOP_INFIX_)
      DLOP_INFIX_(<) DLOP_INFIX_(<=) DLOP_INFIX_(>) DLOP_INFIX_(>=) DLOP_INFIX_(==) DLOP_INFIX_(!=)
      DLOP_OF_ONE_(abs) DLOP_OF_ONE_(isnan) DLOP_OF_ONE_(isinf) DLOP_OF_ONE_(isfinite)
      DLOP_OF_ONE_(len) DLOP_OF_ONE_(sum) DLOP_OF_ONE_(mean)
      DLOP_OF_TWO_(maximum) DLOP_OF_TWO_(minimum) DLOP_OF_TWO_(dot) DLOP_OF_TWO_(var)
      DLOP_OF_TWO_(at) DLOP_OF_TWO_(full) DLOP_OF_TWO_(concatenate) DLOP_OF_THREE_(arange)
      DLOP_ENTRY_("slice", slice(a[0], a[1], a[2], a[3]))
      DLOP_ENTRY_("where", where(a.truth(0), a[1], a[2]))
      DLOP_ENTRY_("!", !a.truth(0))
      DLOP_ENTRY_("&&", a.truth(0) && a.truth(1))
      DLOP_ENTRY_("||", a.truth(0) || a.truth(1))
      DLOP_ENTRY_("seed", detail::record<Value>(DLOP_OPCODE_SEED, a[0]))
      DLOP_ENTRY_("pull", detail::record<Value>(DLOP_OPCODE_PULL, a[0], a[1], a[2]))
      DLOP_ENTRY_("own_vjp", detail::record<Value>(DLOP_OPCODE_OWN_VJP, a[0], a[1], a[2]))};
  // clang-format on
  // NOLINTEND(bugprone-macro-parentheses)
  return all;
}

// What the compiler does for a row function in C++. Each node is checked as it comes.
class Recording : detail::Recorder {
 public:
  explicit Recording(const std::string& text)
      : Recorder{append}, signature_(impl::parse_signature(text.c_str())), tensors_(*signature_) {
    body_.num_attrs = static_cast<int32_t>(signature_->attrs.size());
    body_.add_inputs(tensors_.inputs);
    for (int32_t i = 0; i < std::ssize(tensors_.inputs); ++i)
      add({DLOP_OPCODE_INPUT, DLOP_NODE_REAL, {-1, -1, -1}, i});
    for (int32_t i = 0; i < body_.num_attrs; ++i) add({DLOP_OPCODE_ATTR, DLOP_NODE_REAL, {-1, -1, -1}, i});
  }

  const std::string& name() const { return signature_->name; }
  size_t num_inputs() const { return tensors_.inputs.size(); }

  nb::list parameters() const {
    nb::list all;
    for (size_t i = 0; const expr::Tensor& input : tensors_.inputs) {
      const impl::TensorSpec& spec = signature_->inputs[i++];
      const bool is_bool = spec.type_variable < 0 && spec.dtype.code == kDLBool;
      all.append(nb::make_tuple(input.name,
                                input.is_float ? "float"
                                : is_bool      ? "bool"
                                               : "int",
                                input.is_row, nb::none()));
    }
    for (const impl::AttrSpec& attr : signature_->attrs) {
      const auto given =
          attr.default_value ? std::optional(impl::number_of(attr.default_value->get())) : std::nullopt;
      all.append(nb::make_tuple(attr.name, impl::attr_type_name(attr.type), false, given));
    }
    return all;
  }

  nb::list sizes() const {
    nb::list names;
    for (const impl::Variable& variable : signature_->variables) names.append(std::string(variable.name));
    return names;
  }

  int32_t apply(const std::string& function, const std::vector<Operand>& given) {
    Operands operands;
    for (const Operand& each : given) {
      // A function works out what it can from numbers, but needs a node to record on.
      const bool needs_node = operands.terms.empty() || std::holds_alternative<int32_t>(each);
      operands.terms.push_back(needs_node ? detail::Term{this, node_of(each)}
                                          : Value(std::get<double>(each)).term_);
    }
    return functions().at(function)(operands).on(*this);
  }

  std::optional<std::pair<std::string, int32_t>> finish(const std::vector<Operand>& given) {
    std::vector<expr::Id> results;
    results.reserve(given.size());
    for (const Operand& each : given) results.push_back(made_[results_.emplace_back(node_of(each))]);
    body_.set_outputs(tensors_.outputs, results);
    const std::optional<expr::Misfit> misfit = impl::find_disagreement(*signature_, body_);
    if (!misfit) return std::nullopt;
    return std::pair(misfit->why,
                     static_cast<int32_t>(std::ranges::find(made_, misfit->cause) - made_.begin()));
  }

  std::string source() const { return expr::cpp_source(nodes_, results_, body_); }

  // For `dlop check`: an integer input that indexes an input's row lies within it.
  std::string domain() const {
    std::map<std::string, std::string> clauses;
    for (const expr::Check& check : body_.checks) {
      const expr::Node &index = body_.graph[check.index], &length = body_.graph[check.length];
      if (index.opcode != DLOP_OPCODE_INPUT || length.opcode != expr::kSize) continue;
      const expr::Tensor& input = body_.inputs[index.index];
      const impl::DimSpec& dim = signature_->inputs[length.index].dims.back();
      if (!input.is_float) clauses.try_emplace(input.name, fmt::format("0 <= {} < {}", input.name, dim.text));
    }
    std::string text;
    for (const auto& [name, clause] : clauses) text += (text.empty() ? "" : ", ") + clause;
    return text;
  }

 private:
  static int32_t append(Recorder& recorder, const DlopNode& node) {
    auto& self = static_cast<Recording&>(recorder);
    if (self.nodes_.size() == DLOP_MAX_NODES) impl::refuse("it has more than {} steps", DLOP_MAX_NODES);
    self.nodes_.push_back(node);
    self.made_.push_back(self.body_.add(self.nodes_.data(), self.made_));
    return static_cast<int32_t>(self.nodes_.size() - 1);
  }

  int32_t node_of(const Operand& operand) {
    const double* number = std::get_if<double>(&operand);
    return number != nullptr ? Value(*number).term_.on(*this) : std::get<int32_t>(operand);
  }

  const std::unique_ptr<const impl::Signature> signature_;
  const impl::BodyTensors tensors_;
  std::vector<DlopNode> nodes_;
  std::vector<int32_t> results_;
  std::vector<expr::Id> made_;
  expr::Body body_;
};

nb::object twin(nb::handle handle, const std::string& name) {
  const std::vector<impl::DerivedOp> ops = impl::twin_ops(registered(from_handle(handle)));
  // Like a plugin, it lasts as long as the process.
  return ops.empty() ? nb::none() : nb::object(describe(*new impl::Library(name, ops)));
}

// An op's body, with the sizes of one call.
struct SizedBody {
  SizedBody(nb::handle handle, const std::vector<int64_t>& lengths, const std::vector<double>& attrs) {
    const auto generated = impl::body_of(registered(from_handle(handle)));
    if (!generated) impl::refuse("it has no formula");
    body = expr::specialised(generated->body, {});
    if (lengths.size() != body.inputs.size() || std::ssize(attrs) != body.num_attrs)
      impl::refuse("its call has the wrong arguments");
    if (const auto misfit = expr::find_sizes(body, lengths, attrs, values)) impl::refuse("{}", misfit->why);
  }

  expr::Body body;
  std::vector<double> values;
};

bool needs_f64(nb::handle handle, const std::vector<int64_t>& lengths, const std::vector<double>& attrs,
               const std::vector<std::string>& names) {
  const auto [body, values] = SizedBody(handle, lengths, attrs);
  if (names.size() != body.inputs.size() + body.outputs.size())
    impl::refuse("its call has the wrong arguments");
  std::vector<DLDataType> dtypes(names.size());
  std::ranges::transform(names, dtypes.begin(),
                         [](auto& name) { return dlop_dtype_from_name(name.c_str()); });
  return expr::Schedule(body, {}).needs_f64(dtypes, expr::longest_row(body, values));
}

nb::object formula(nb::handle handle, const std::vector<int64_t>& lengths, const std::vector<double>& attrs) {
  const auto [body, values] = SizedBody(handle, lengths, attrs);
  nb::list nodes, outputs, checks;
  for (expr::Id at = 0; at < body.graph.size(); ++at) {
    const expr::Node& node = body.graph[at];
    nb::list operands;
    for (const expr::Id operand : node.operands) {
      if (operand != expr::kNone) operands.append(operand);
    }
    const std::optional<double> value =
        node.level == expr::Level::kUniform ? std::optional(values[at]) : std::nullopt;
    nodes.append(nb::make_tuple(expr::find_any_opcode(node.opcode)->spelling, operands, node.index, value,
                                node.level != expr::Level::kReal, node.type == DLOP_NODE_BOOL));
  }
  for (const expr::Tensor& output : body.outputs) outputs.append(output.node);
  for (const expr::Check& check : body.checks) checks.append(check.fails);
  return nb::make_tuple(nodes, outputs, checks);
}

}  // namespace

void define_bodies(nb::module_& module) {
  nb::class_<Recording>(module, "Recording")
      .def(nb::init<const std::string&>())
      .def_prop_ro("name", &Recording::name)
      .def_prop_ro("num_inputs", &Recording::num_inputs)
      .def_prop_ro("parameters", &Recording::parameters)
      .def_prop_ro("sizes", &Recording::sizes)
      .def("apply", &Recording::apply)
      .def("finish", &Recording::finish)
      .def("domain", &Recording::domain)
      .def("source", &Recording::source);
#define DLOP_NAME_(name, ...) #name,
  module.attr("FUNCTIONS_OF_ONE") = std::vector<std::string>{DLOP_FUNCTIONS_OF_ONE_(DLOP_NAME_)};
  module.def("twin", twin);
  module.def("formula", formula);
  module.def("needs_f64", needs_f64);
  module.def("has_formula",
             [](nb::handle op) { return impl::body_of(registered(from_handle(op))) != nullptr; });
}

}  // namespace dlop::python
