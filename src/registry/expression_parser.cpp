#include "registry/expression_parser.h"

#include <fmt/format.h>

#include "base/layout.h"

namespace dlop::impl {
namespace {

class ExpressionParser {
 public:
  ExpressionParser(Lexer& lexer, Signature& signature) : lexer_(lexer), signature_(signature) {}

  int sum() {
    const std::string_view first = lexer_.peek();
    int left = product();
    while (lexer_.peek() == "+" || lexer_.peek() == "-") {
      const DlopDimOp op = lexer_.take() == "+" ? DLOP_DIM_ADD : DLOP_DIM_SUBTRACT;
      left = binary(first, op, left, product());
    }
    return left;
  }

 private:
  int product() {
    const std::string_view first = lexer_.peek();
    int left = operand();
    while (lexer_.peek() == "*" || lexer_.peek() == "/" || lexer_.peek() == "%") {
      const std::string_view mark = lexer_.take();
      if (mark == "/" && lexer_.peek() == "/")
        reject_signature(signature_, mark, "write '/', which rounds down");
      const DlopDimOp op = mark == "*" ? DLOP_DIM_MULTIPLY : mark == "/" ? DLOP_DIM_DIVIDE : DLOP_DIM_MODULO;
      left = binary(first, op, left, operand());
    }
    return left;
  }

  int operand() {
    const std::string_view first = lexer_.peek();
    check_depth(first, ++nesting_);
    const int index = lexer_.at_number() ? literal() : lexer_.at_name() ? named() : marked();
    --nesting_;
    return index;
  }

  int literal() {
    const std::string_view first = lexer_.peek();
    if (first.find_first_of(".eE") != std::string_view::npos) return add(first, {.real = lexer_.real()});
    const int64_t value = lexer_.integer();
    if (value > kMaxExtent) reject_signature(signature_, first, "a size must be at most 2^62");
    return add(first, {.number = value});
  }

  int marked() {
    const std::string_view first = lexer_.peek();
    if (lexer_.accept("(")) {
      const int inner = sum();
      lexer_.expect(")");
      return inner;
    }
    if (!lexer_.accept("-")) lexer_.expected("a number, a name or '('");
    const int negated = operand();
    Expr& expr = signature_.exprs[negated];
    if (expr.kind != Expr::Kind::Number) return binary(first, DLOP_DIM_SUBTRACT, add(first, {}), negated);
    expr.text = lexer_.since(first);
    expr.number = -expr.number;
    if (expr.real) expr.real = -*expr.real;
    return negated;
  }

  int named() {
    const std::string_view name = lexer_.take();
    if (lexer_.accept("[")) {
      const int64_t position = lexer_.integer();
      lexer_.expect("]");
      return add(name, {.kind = Expr::Kind::Item, .number = position, .reference = {name}});
    }
    if (!lexer_.accept("(")) return add(name, {.kind = Expr::Kind::Name, .reference = {name}});
    if (name == "min" || name == "max") {
      const int left = sum();
      lexer_.expect(",");
      const int right = sum();
      lexer_.expect(")");
      return binary(name, name == "min" ? DLOP_DIM_MIN : DLOP_DIM_MAX, left, right);
    }
    if (name != "len" && name != "prod" && name != "sum") {
      reject_signature(signature_, name, fmt::format("expected min, max, len, prod or sum, got '{}'", name));
    }
    const Expr::Kind kind = name == "len"   ? Expr::Kind::Length
                            : name == "sum" ? Expr::Kind::Sum
                                            : Expr::Kind::Product;
    const std::string_view list = lexer_.name("the name of a group or a list");
    lexer_.expect(")");
    return add(name, {.kind = kind, .reference = {list}});
  }

  int binary(std::string_view first, DlopDimOp op, int left, int right) {
    const int depth = 1 + std::max(signature_.exprs[left].depth, signature_.exprs[right].depth);
    check_depth(first, depth);
    return add(first, {.kind = Expr::Kind::Binary, .op = op, .left = left, .right = right, .depth = depth});
  }

  int add(std::string_view first, Expr expr) {
    expr.text = lexer_.since(first);
    signature_.exprs.push_back(expr);
    return static_cast<int>(signature_.exprs.size()) - 1;
  }

  void check_depth(std::string_view where, int depth) const {
    if (depth <= kMaxExpressionDepth) return;
    reject_signature(signature_, where,
                     fmt::format("an expression may nest {} levels at most", kMaxExpressionDepth));
  }

  Lexer& lexer_;
  Signature& signature_;
  int nesting_ = 0;
};

}  // namespace

int parse_expression(Lexer& lexer, Signature& signature) { return ExpressionParser(lexer, signature).sum(); }

}  // namespace dlop::impl
