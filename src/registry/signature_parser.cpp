#include <fmt/format.h>

#include <cstring>

#include "base/dtype.h"
#include "base/error.h"
#include "registry/expression_parser.h"

namespace dlop::impl {
namespace {

// Python's keywords, and the keyword arguments that every op takes there.
constexpr std::string_view kReservedNames =
    " False None True and as assert async await break class continue def del elif else except finally for "
    "from"
    " global if import in is key lambda nonlocal not or out pass raise return try while with yield ";

class SignatureParser {
 public:
  explicit SignatureParser(Signature& signature) : signature_(signature), lexer_(signature) {}

  void parse() {
    signature_.name = lexer_.name("the op's name");
    list("(", ")", [&] { input_or_attr(); });
    lexer_.expect("->");
    if (lexer_.peek() != "(") lexer_.expected("'(' and the outputs with their names, as in '-> (y: f32[N])'");
    list("(", ")", [&] { output(); });
    if (lexer_.accept("where")) {
      do {
        clause();
      } while (lexer_.accept(","));
      if (!lexer_.peek().empty()) lexer_.expected("',' or the end");
    }
    if (!lexer_.peek().empty()) lexer_.expected("'where' or the end");
  }

 private:
  template <typename Item>
  void list(std::string_view open, std::string_view close, Item item) {
    lexer_.expect(open);
    while (!lexer_.accept(close)) {
      item();
      if (!lexer_.accept(",") && lexer_.peek() != close) lexer_.expected(fmt::format("',' or '{}'", close));
    }
  }

  [[noreturn]] void reject(std::string_view where, std::string_view why) const {
    reject_signature(signature_, where, why);
  }

  std::string_view new_name() {
    const std::string_view name = lexer_.name("a name");
    if (index_of(signature_.inputs, name) >= 0 || index_of(signature_.attrs, name) >= 0 ||
        index_of(signature_.outputs, name) >= 0) {
      reject(name, fmt::format("the name '{}' is used twice", name));
    }
    lexer_.expect(":");
    return name;
  }

  template <typename Specs>
  auto& append(Specs& specs, std::string_view name, std::string_view kind) {
    if (specs.size() == kMaxParams)
      reject(name, fmt::format("an op may have {} {} at most", kMaxParams, kind));
    specs.emplace_back().name = name;
    return specs.back();
  }

  void input_or_attr() {
    const std::string_view name = new_name();
    if (kReservedNames.find(fmt::format(" {} ", name)) != std::string_view::npos) {
      reject(name, fmt::format("'{}' cannot name an argument, since Python's calls reserve it", name));
    }
    if (const DlopAttrType type = attr_type()) {
      AttrSpec& attr = append(signature_.attrs, name, "attributes");
      attr.type = type;
      if (lexer_.accept("?")) {
        attr.flags = DLOP_ATTR_PARAM_OPTIONAL;
        attr.default_value.emplace().assign(attr.name.c_str(), 0, {});
      }
      if (lexer_.accept("=")) default_value(attr);
      return;
    }
    if (!signature_.attrs.empty()) reject(name, "tensors must come before attributes");
    TensorSpec& input = append(signature_.inputs, name, "inputs");
    if (lexer_.accept("mut")) input.flags |= DLOP_PARAM_MUT;
    tensor(input, /*is_output=*/false);
    while (order(input)) {
    }
  }

  void output() {
    TensorSpec& output = append(signature_.outputs, new_name(), "outputs");
    if (lexer_.accept("saved")) output.flags |= DLOP_PARAM_SAVED;
    if (lexer_.accept("summed")) output.flags |= DLOP_PARAM_SUMMED;
    tensor(output, /*is_output=*/true);
    while (order(output) || relation(output)) {
    }
  }

  // These two take a clause after a tensor's type, if one is next.
  bool order(TensorSpec& spec) {
    const std::string_view first = lexer_.peek();
    const int rank = static_cast<int>(spec.dims.size()) - spec.has(DLOP_PARAM_BATCHED);
    if (!spec.order_text.empty()) return false;
    if (lexer_.accept("order")) {
      list("(", ")",
           [&] { spec.order.push_back(static_cast<int>(std::clamp<int64_t>(lexer_.integer(), -1, rank))); });
    } else if (lexer_.accept("channels_last")) {
      if (rank < 3) reject(first, "'channels_last' needs a batch, channels, and a dimension after them");
      for (int dim = 0; dim < rank; ++dim) spec.order.push_back(dim == 0 ? 0 : dim % (rank - 1) + 1);
    } else {
      return false;
    }
    spec.order_text = lexer_.since(first);
    return true;
  }

  bool relation(TensorSpec& output) {
    if (output.alias_name.empty() && (lexer_.peek() == "reuses" || lexer_.peek() == "views")) {
      output.flags |= lexer_.take() == "views" ? DLOP_PARAM_VIEWS : DLOP_PARAM_REUSES;
      output.alias_name = lexer_.name("the name of an input");
    } else if (output.like_name.empty() && lexer_.accept("like")) {
      output.like_name = lexer_.name("the name of an input");
    } else if (lexer_.accept("for")) {
      output.for_names.push_back(lexer_.name("the name of an input"));
    } else {
      return false;
    }
    return true;
  }

  // Takes an attribute's type, if one is next. `bool[N]` is a tensor, and `bool[]` a list.
  DlopAttrType attr_type() {
    Lexer ahead = lexer_;
    std::string text(ahead.take());
    if (ahead.accept("[")) {
      if (!ahead.accept("]")) return 0;
      text += "[]";
    }
    for (DlopAttrType type = DLOP_ATTR_INT; attr_type_name(type) != nullptr; ++type) {
      if (text != attr_type_name(type)) continue;
      while (lexer_.peek().data() != ahead.peek().data()) lexer_.take();
      return type;
    }
    return 0;
  }

  void default_value(AttrSpec& attr) {
    if (lexer_.peek() == "None" && !attr.has(DLOP_ATTR_PARAM_OPTIONAL)) {
      reject(lexer_.peek(), fmt::format("only an optional attribute may be None; write '{}: {}? = None'",
                                        attr.name, attr_type_name(attr.type)));
    }
    if (lexer_.accept("None")) return;
    std::vector<int64_t> ints;
    std::vector<double> floats;
    std::vector<std::string> strings;
    const auto item = [&] {
      if (attr.type == DLOP_ATTR_INT || attr.type == DLOP_ATTR_INTS) {
        ints.push_back(lexer_.integer());
      } else if (attr.type == DLOP_ATTR_FLOAT || attr.type == DLOP_ATTR_FLOATS) {
        floats.push_back(lexer_.real());
      } else if (attr.type == DLOP_ATTR_BOOL || attr.type == DLOP_ATTR_BOOLS) {
        if (lexer_.peek() != "true" && lexer_.peek() != "false") lexer_.expected("true or false");
        ints.push_back(lexer_.take() == "true");
      } else {
        strings.push_back(lexer_.string());
      }
    };
    DlopAttr value{.type = attr.type};
    std::vector<const char*> pointers;
    if (attr.type == DLOP_ATTR_DTYPE) {
      value.as.dtype = dtype();
    } else if (attr.type < DLOP_ATTR_INTS) {
      item();
      if (!ints.empty()) value.as.i = ints[0];
      if (!floats.empty()) value.as.f = floats[0];
      if (!strings.empty()) value.as.string = strings[0].c_str();
    } else {
      list("[", "]", item);
      for (const std::string& string : strings) pointers.push_back(string.c_str());
      value.count = static_cast<int32_t>(ints.size() + floats.size() + strings.size());
      if (!ints.empty()) value.as.ints = ints.data();
      if (!floats.empty()) value.as.floats = floats.data();
      if (!strings.empty()) value.as.strings = pointers.data();
    }
    attr.default_value.emplace().assign(attr.name.c_str(), attr.type, value);
  }

  DLDataType dtype() {
    const auto named = dtype_from_name(lexer_.peek());
    if (!named) lexer_.expected(fmt::format("a dtype ({})", describe(all_dtypes())));
    lexer_.take();
    return *named;
  }

  void tensor(TensorSpec& spec, bool is_output) {
    const std::string_view first = lexer_.peek();
    if (lexer_.accept("csr")) {
      spec.format = DLOP_FORMAT_CSR;
    } else if (lexer_.accept("row_sparse")) {
      spec.format = DLOP_FORMAT_ROW_SPARSE;
    }
    spec.dtype_by_callback = is_output && lexer_.peek() == "?";
    spec.dtype_text = spec.dtype_by_callback ? lexer_.take() : lexer_.name("a dtype or a type variable");
    if (lexer_.peek() != "[") {
      lexer_.expected(
          fmt::format("'[' and the shape of '{}'{}", spec.name,
                      is_output ? "" : " (an attribute's type is int, float, bool, str or dtype)"));
    }
    if (is_output && lexer_.peek_second() == "?") {
      for (const char* token : {"[", "?", "]"}) lexer_.expect(token);
      spec.shape_by_callback = true;
    } else {
      list("[", "]", [&] { dim(spec, is_output); });
    }
    spec.type_text = lexer_.since(first);
    if (lexer_.peek() == "+" || lexer_.peek() == "*")
      spec.flags |= DLOP_PARAM_VARIADIC | (lexer_.take() == "*" ? DLOP_PARAM_MAY_BE_EMPTY : 0);
    if (spec.has(DLOP_PARAM_VARIADIC) && lexer_.peek() == "(") {
      if (!is_output) reject(lexer_.peek(), "a list of inputs has the length that the caller gives it");
      lexer_.take();
      spec.flags |= DLOP_PARAM_COUNTED;
      spec.count = parse_expression(lexer_, signature_);
      lexer_.expect(")");
    }
    if (!is_output && spec.has(DLOP_PARAM_VARIADIC) && lexer_.peek() == "?")
      reject(lexer_.peek(), "a list of inputs cannot be optional; write '*' for one that may be empty");
    if (lexer_.accept("?")) spec.flags |= DLOP_PARAM_OPTIONAL;
  }

  // `each * S` is a product if the signature has named a size `each`.
  bool at_each_group() const {
    if (lexer_.peek() != "each" || lexer_.peek_second() != "*") return false;
    for (Lexer all(signature_); !all.peek().empty(); all.take()) {
      const std::string_view next = all.peek_second();
      if (all.peek() == "each" && (next == "," || next == "]" || next == ":" || next == "@")) return false;
    }
    Lexer ahead = lexer_;
    ahead.take();
    return is_identifier(ahead.peek_second());
  }

  void dim(TensorSpec& spec, bool is_output) {
    const std::string_view first = lexer_.peek();
    DimSpec dim;
    if (lexer_.accept("...")) {
      if (!spec.dims.empty()) reject(first, "'...' must come first in a shape");
      dim.kind = DimSpec::Kind::Batch;
      spec.flags |= DLOP_PARAM_BATCHED;
    } else if (lexer_.accept("*")) {
      dim = {.kind = DimSpec::Kind::Group, .reference = {lexer_.name("the name of a group")}};
    } else if (at_each_group()) {
      if (is_output) reject(first, "'each' belongs in a variadic input; in an output, write the name alone");
      lexer_.take();
      lexer_.take();
      dim = {.kind = DimSpec::Kind::EachGroup, .reference = {lexer_.take()}};
    } else if (is_output && lexer_.at_name() && lexer_.peek_second() == "<=") {
      dim = {.kind = DimSpec::Kind::DataDependent, .reference = {lexer_.take()}};
      lexer_.take();
      dim.expr = parse_expression(lexer_, signature_);
    } else {
      if (lexer_.accept("_")) {
        if (is_output) reject(first, "an output's size cannot be '_'");
      } else if (first == "each" && is_identifier(lexer_.peek_second())) {
        if (is_output)
          reject(first, "'each' belongs in a variadic input; in an output, write the name alone");
        lexer_.take();
        dim = {.kind = DimSpec::Kind::Each, .reference = {lexer_.take()}};
      } else {
        dim = {.kind = DimSpec::Kind::Computed, .expr = parse_expression(lexer_, signature_)};
      }
      if (!is_output && lexer_.accept("@")) dim.axis = parse_expression(lexer_, signature_);
    }
    dim.text = lexer_.since(first);
    spec.dims.push_back(dim);
  }

  void clause() {
    if (lexer_.at_name() && lexer_.peek_second() == ":") return choices();
    // A dimension may have either name, but is never followed by another name.
    if (is_identifier(lexer_.peek_second())) {
      if (lexer_.accept("shard")) return shard();
      if (lexer_.accept("autocast")) return signature_.autocast.push_back(lexer_.take());
    }
    const std::string_view first = lexer_.peek();
    const size_t before = signature_.constraints.size();
    int left = parse_expression(lexer_, signature_);
    for (std::string_view mark = lexer_.peek();
         mark == "==" || mark == "!=" || mark == "<" || mark == "<=" || mark == ">" || mark == ">=";
         mark = lexer_.peek()) {
      lexer_.take();
      const int right = parse_expression(lexer_, signature_);
      const DlopDimOp op = mark == "=="       ? DLOP_DIM_EQUAL
                           : mark == "!="     ? DLOP_DIM_NOT_EQUAL
                           : mark.size() == 1 ? DLOP_DIM_LESS
                                              : DLOP_DIM_LESS_EQUAL;
      const bool reversed = mark[0] == '>';
      signature_.constraints.push_back({{}, op, reversed ? right : left, reversed ? left : right});
      left = right;
    }
    if (signature_.constraints.size() == before) lexer_.expected("a comparison");
    for (Constraint& link : std::span(signature_.constraints).subspan(before))
      link.text = lexer_.since(first);
  }

  void shard() {
    Shard& shard = signature_.shards.emplace_back(Shard{{lexer_.take()}});
    while (lexer_.accept("once")) shard.once.push_back(lexer_.name("the name of a tensor"));
  }

  void choices() {
    const std::string_view name = lexer_.take();
    lexer_.take();
    const int attr = index_of(signature_.attrs, name);
    const bool of_string = attr >= 0 && signature_.attrs[attr].type == DLOP_ATTR_STRING;
    if (of_string ? !signature_.attrs[attr].choices.empty()
                  : index_of(signature_.type_variables, name) >= 0) {
      reject(name, fmt::format("the choices for '{}' are given twice", name));
    }
    if (!of_string) signature_.type_variables.push_back({name});
    do {
      if (of_string) {
        signature_.attrs[attr].choices.push_back(lexer_.string());
      } else {
        signature_.type_variables.back().allowed.push_back(dtype());
      }
    } while (lexer_.accept("|"));
  }

  Signature& signature_;
  Lexer lexer_;
};

}  // namespace

std::unique_ptr<const Signature> parse_signature(const char* text) {
  if (strnlen(text, kMaxSignatureBytes + 1) > kMaxSignatureBytes) {
    refuse("a signature may have {} bytes at most; the one that starts {:?} has more", kMaxSignatureBytes,
           std::string_view(text, 40));
  }
  auto signature = std::make_unique<Signature>();
  signature->text = text;
  SignatureParser(*signature).parse();
  resolve_signature(*signature);
  return signature;
}

}  // namespace dlop::impl
