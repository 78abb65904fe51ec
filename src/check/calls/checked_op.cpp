#include "check/calls/checked_op.h"

#include <dlop/plugin/check.h>

#include <charconv>
#include <dlop/host.hpp>

#include "base/error.h"
#include "check/base/text.h"
#include "registry/input_matcher.h"
#include "registry/signature_lexer.h"

namespace dlop::impl::check {
namespace {

constexpr std::array kWaivable{Kind::Nondeterministic,
                               Kind::ThreadDependent,
                               Kind::WrongGradient,
                               Kind::WrongTangent,
                               Kind::Leak,
                               Kind::DeviceMismatch,
                               Kind::DtypeMismatch,
                               Kind::SizeDependent,
                               Kind::IndexOverflow,
                               Kind::NeedlessOverflow,
                               Kind::SwallowedNan};

bool is_comparison(std::string_view mark) {
  return mark == "<" || mark == "<=" || mark == ">" || mark == ">=" || mark == "==" || mark == "!=";
}

// The text up to the next token outside brackets for which `ends` holds.
template <typename Ends>
std::string_view take_until(Lexer& lexer, Ends ends) {
  const std::string_view first = lexer.peek();
  int depth = 0;
  do {
    const std::string_view token = lexer.take();
    depth += (token == "(" || token == "[") - (token == ")" || token == "]");
  } while (!lexer.peek().empty() && (depth > 0 || !ends(lexer.peek())));
  return lexer.since(first);
}

bool has_where(const Signature& signature) {
  Lexer lexer(signature);
  take_until(lexer, [](std::string_view token) { return token == "where"; });
  return !lexer.peek().empty();
}

// The mark that says the same with its sides swapped.
std::string mirrored(std::string_view mark) {
  std::string swapped(mark);
  if (mark[0] == '<' || mark[0] == '>') swapped[0] = mark[0] == '<' ? '>' : '<';
  return swapped;
}

void narrow(Range& range, std::string_view mark, double limit) {
  range.sorted |= mark == "sorted";
  range.distinct |= mark == "distinct";
  if (mark == "!=") range.excluded.push_back(limit);
  if (mark == ">=" || mark == "==") range.low = std::max(range.low, limit);
  if (mark == "<=" || mark == "==") range.high = std::min(range.high, limit);
  if (mark == ">") range.low = std::max(range.low, std::nextafter(limit, INFINITY));
  if (mark == "<") range.high = std::min(range.high, std::nextafter(limit, -INFINITY));
}

// Narrows it to the dtype's integers, and refuses one with too few values for the shape.
void fit(Range& range, const Shape& shape, const std::string& name) {
  double room = range.low <= range.high ? INFINITY : 0;
  if (!is_inexact(shape.dtype)) {
    const bool has_sign = shape.dtype.code == kDLInt;
    const double end =
        shape.dtype.code == kDLBool ? 2 : std::ldexp(1, std::min(shape.dtype.bits - has_sign, 53));
    range.low = std::max(std::ceil(range.low), has_sign ? -end : 0);
    range.high = std::min(std::floor(range.high), end - 1);
    room = range.high - range.low + 1;
    for (const double value : range.excluded) room -= range.low <= value && value <= range.high;
  }
  const int64_t needed = range.distinct && !shape.dims.empty() ? shape.dims.back() : 1;
  if (product(shape.dims) > 0 && room < static_cast<double>(needed)) {
    refuse("the domain of '{}' has too few values", name);
  }
}

}  // namespace

CheckedOp::CheckedOp(const Op& form) : op(form) {
  const auto stated = [&](std::string_view name) {
    std::vector<std::string> texts;
    for (const char* text : op.extensions_named<char>(name, DLOP_CHECK_VERSION)) {
      if (text == nullptr) refuse("its extension {} has no text", name);
      texts.emplace_back(text);
    }
    return texts;
  };
  try {
    if (const std::string domain = join(stated(DLOP_CHECK_DOMAIN)); !domain.empty()) read_domain(domain);
    for (const std::string& sample : stated(DLOP_CHECK_SAMPLE))
      samples.push_back(parse_call(signature(), sample));
    for (const std::string& waiver : stated(DLOP_CHECK_WAIVER)) read_waiver(waiver);
  } catch (const Error& error) {
    throw Finding{Kind::BadStatement, error.what()};
  }
}

// The signature's own parser does the work: a clause on sizes is appended to it as it is, and a limit that is
// an expression as a clause that always holds.
void CheckedOp::read_domain(const std::string& domain) try {
  const Signature source{.text = domain};
  std::vector<std::string> clauses;
  std::vector<std::string> exprs;
  for (Lexer lexer(source); !lexer.peek().empty(); lexer.accept(",")) {
    const std::string_view first = lexer.peek();
    if ((first == "sorted" || first == "distinct") && lexer.peek_second() == "(") {
      lexer.take();
      lexer.take();
      bounds_.push_back({index_of(op.parsed->inputs, lexer.peek()), std::string(first)});
      if (bounds_.back().input < 0) lexer.expected("the name of an input");
      lexer.take();
      lexer.expect(")");
      continue;
    }
    const auto operand = [&] {
      if (lexer.peek().empty()) lexer.expected("an expression");
      return take_until(lexer, [](std::string_view token) { return token == "," || is_comparison(token); });
    };
    std::string_view left = operand();
    if (!is_comparison(lexer.peek())) lexer.expected("a comparison");
    while (is_comparison(lexer.peek())) {
      const std::string_view mark = lexer.take();
      const std::string_view right = operand();
      if (const int input = index_of(op.parsed->inputs, left); input >= 0) {
        add_bound(input, std::string(mark), right, exprs);
      } else if (const int other = index_of(op.parsed->inputs, right); other >= 0) {
        add_bound(other, mirrored(mark), left, exprs);
      } else {
        clauses.push_back(text("{} {} {}", left, mark, right));
      }
      left = right;
    }
  }

  for (const std::string& expr : exprs) clauses.push_back(text("{0} == {0}", expr));
  const char* joint = clauses.empty() ? "" : has_where(*op.parsed) ? ", " : " where ";
  narrowed_ = parse_signature((op.parsed->text + joint + join(clauses)).c_str());
  const auto added = std::span(narrowed_->constraints).last(exprs.size());
  for (Bound& bound : bounds_) {
    if (bound.expr >= 0) bound.expr = added[bound.expr].left;
  }
} catch (const Error& error) {
  refuse("cannot read its domain {}", syntax_message(error));
}

void CheckedOp::add_bound(int input, std::string mark, std::string_view limit,
                          std::vector<std::string>& exprs) {
  Bound& bound = bounds_.emplace_back(Bound{input, std::move(mark)});
  if (std::from_chars(limit.begin(), limit.end(), bound.number).ptr == limit.end()) return;
  const int attr = index_of(op.parsed->attrs, limit);
  if (attr >= 0 && op.parsed->attrs[attr].type == DLOP_ATTR_FLOAT) {
    bound.attr = attr;
  } else {
    bound.expr = static_cast<int>(exprs.size());
    exprs.emplace_back(limit);
  }
}

void CheckedOp::read_waiver(std::string_view name) {
  std::vector<std::string> names;
  for (const Kind kind : kWaivable) {
    if (name_of(kind) == name) return waivers.push_back(kind);
    names.emplace_back(name_of(kind));
  }
  refuse("it can waive only {}; got '{}'", join(names), name);
}

CallFacts CheckedOp::facts_of(const Call& call) const {
  const AttrList attrs(signature(), call.attrs);
  const std::vector<DlopShape> shapes = call.shapes();
  static const host::Context kContext;
  host::BoundCall bound_call(kContext, op, attrs.get());
  const DlopInferred& inferred = bound_call.infer(shapes);
  CallFacts facts;
  for (const DlopShape& shape : std::span(inferred.outputs, inferred.num_outputs)) {
    auto& output = facts.outputs.emplace_back();
    if (shape.ndim < 0) continue;
    output = {shape.dtype, {shape.dims, shape.dims + shape.ndim}};
    for (int64_t& dim : output->dims) dim = DLOP_DIM_IS_NUMBER(dim) ? dim : -1;
  }

  Bindings bindings;
  InputMatcher matcher;
  bindings.reset(signature(), attrs.get().data(), 0, shapes.size());
  matcher.match(bindings, shapes);
  facts.ranges.resize(shapes.size());
  for (int i = 0; i < std::ssize(shapes); ++i) {
    if (!call.inputs[i]) continue;
    const TensorSpec& spec = spec_at(signature().inputs, i, shapes.size());
    for (const Bound& bound : bounds_) {
      if (&signature().inputs[bound.input] != &spec) continue;
      if (bound.attr >= 0 && call.attrs[bound.attr].none) continue;
      double limit = bound.attr >= 0 ? call.attrs[bound.attr].floats[0] : bound.number;
      if (bound.expr >= 0) {
        const DlopDim size = bindings.evaluate(bound.expr);
        if (size == kUnbound) continue;
        limit = static_cast<double>(size);
      }
      narrow(facts.ranges[i], bound.mark, limit);
    }
    fit(facts.ranges[i], *call.inputs[i], spec.name);
  }
  return facts;
}

bool CheckedOp::takes(const Call& call) const try {
  facts_of(call);
  return true;
} catch (const std::runtime_error&) {
  return false;
}

bool has_state(const Op& op) {
  return std::ranges::any_of(std::span(op.device_types, op.num_device_types), [&](int32_t type) {
    const DlopKernel* kernel = op.kernel_for(type);
    return kernel != nullptr && kernel->create_state != nullptr;
  });
}

bool runs_on(const DlopOp& op, int32_t device_type) {
  return std::ranges::any_of(std::span(op.device_types, op.num_device_types),
                             [&](int32_t type) { return type == device_type || type == DLOP_ANY_DEVICE; });
}

}  // namespace dlop::impl::check
