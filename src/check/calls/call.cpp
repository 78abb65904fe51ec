#include "check/calls/call.h"

#include "base/error.h"
#include "base/layout.h"
#include "check/base/text.h"
#include "registry/signature_lexer.h"

namespace dlop::impl::check {
namespace {

bool is_bool(DlopAttrType type) { return type == DLOP_ATTR_BOOL || type == DLOP_ATTR_BOOLS; }

std::string spell_attr(DlopAttrType type, const Attr& attr) {
  if (attr.none) return "None";
  if (type == DLOP_ATTR_DTYPE) return describe(attr.dtype);
  std::vector<std::string> items;
  items.reserve(attr.ints.size() + attr.floats.size() + attr.strings.size());
  for (const int64_t item : attr.ints)
    items.push_back(is_bool(type) ? text("{}", item != 0) : text("{}", item));
  for (const double item : attr.floats) items.push_back(text("{}", item));
  for (const std::string& item : attr.strings) {
    std::string& quoted = items.emplace_back("\"");
    for (const char c : item) quoted += text("{}{}", c == '"' || c == '\\' ? "\\" : "", c);
    quoted += '"';
  }
  return type < DLOP_ATTR_INTS ? items[0] : bracketed(items);
}

class CallParser {
 public:
  CallParser(const Signature& signature, const Signature& source)
      : signature_(signature), source_(source), lexer_(source), partial_(signature) {}

  PartialCall parse() {
    while (!lexer_.peek().empty()) {
      item();
      if (!lexer_.peek().empty()) lexer_.expect(",");
    }
    for (const std::string_view name : lists_)
      set_length(name, std::ssize(partial_.inputs[index_of(signature_.inputs, name)]));
    partial_.by_user = true;
    return partial_;
  }

 private:
  void item() {
    const std::string_view name = lexer_.peek();
    const int attr = index_of(signature_.attrs, name);
    const int variable =
        name == "..." ? static_cast<int>(signature_.variables.size()) : index_of(signature_.variables, name);
    const int type = index_of(signature_.type_variables, name);
    if (lexer_.peek_second() == ":") return input();
    if (name == "len" && lexer_.peek_second() == "(") return length();
    if (attr < 0 && variable < 0 && type < 0) {
      lexer_.expected("an input and ':', or an attribute, a size or a type variable and '='");
    }
    lexer_.take();
    lexer_.expect("=");
    if (attr >= 0) return set(partial_.attrs[attr], name, attr_value(signature_.attrs[attr]));
    if (variable < 0) return set(partial_.types[type], name, dtype());
    const bool alone = name != "..." && signature_.variables[variable].kind == Variable::Kind::Size;
    set(partial_.sizes[variable], name, alone ? Dims{size()} : dims());
    if (name != "..." && signature_.variables[variable].kind == Variable::Kind::Each)
      set_length(name, std::ssize(*partial_.sizes[variable]));
  }

  void length() {
    lexer_.take();
    lexer_.take();
    const std::string_view name = lexer_.peek();
    const int param = index_of(signature_.inputs, name);
    if (param < 0 || !signature_.inputs[param].has(DLOP_PARAM_VARIADIC))
      lexer_.expected("the name of a list among the inputs");
    lexer_.take();
    lexer_.expect(")");
    lexer_.expect("=");
    set_length(name, size());
  }

  void set_length(std::string_view name, int64_t length) {
    if (length > kMostInList)
      reject_signature(source_, name, text("a list may have {} tensors here; got {}", kMostInList, length));
    if (partial_.length.value_or(length) != length) {
      reject_signature(
          source_, name,
          text("all lists must have one length, here {}; got {} for '{}'", *partial_.length, length, name));
    }
    partial_.length = length;
  }

  template <typename Value>
  void set(std::optional<Value>& given, std::string_view name, Value value) {
    if (given) reject_signature(source_, name, text("'{}' is given twice", name));
    given = std::move(value);
  }

  template <typename Item>
  void list(Item item) {
    lexer_.expect("[");
    while (!lexer_.accept("]")) {
      item();
      if (lexer_.peek() != "]") lexer_.expect(",");
    }
  }

  int64_t size() {
    const std::string_view first = lexer_.peek();
    const int64_t value = lexer_.integer();
    if (value < 0 || value > kMaxExtent) reject_signature(source_, first, "a size must be 0 to 2^62");
    return value;
  }

  Dims dims() {
    Dims all;
    list([&] { all.push_back(size()); });
    return all;
  }

  DLDataType dtype() {
    const auto named = dtype_from_name(lexer_.peek());
    if (!named) lexer_.expected("a dtype");
    lexer_.take();
    return *named;
  }

  Attr attr_value(const AttrSpec& spec) {
    if (spec.has(DLOP_ATTR_PARAM_OPTIONAL) && lexer_.accept("None")) return {.none = true};
    const DlopAttrType type = spec.type;
    Attr attr;
    const auto item = [&] {
      if (is_bool(type)) {
        if (lexer_.peek() != "true" && lexer_.peek() != "false") lexer_.expected("true or false");
        attr.ints.push_back(lexer_.take() == "true");
      } else if (type == DLOP_ATTR_INT || type == DLOP_ATTR_INTS) {
        attr.ints.push_back(lexer_.integer());
      } else if (type == DLOP_ATTR_FLOAT || type == DLOP_ATTR_FLOATS) {
        attr.floats.push_back(lexer_.real());
      } else if (type == DLOP_ATTR_DTYPE) {
        attr.dtype = dtype();
      } else {
        attr.strings.push_back(lexer_.string());
      }
    };
    type < DLOP_ATTR_INTS ? item() : list(item);
    return attr;
  }

  void input() {
    const std::string_view name = lexer_.peek();
    const int param = index_of(signature_.inputs, name);
    if (param < 0) lexer_.expected("the name of an input");
    lexer_.take();
    lexer_.take();
    const TensorSpec& spec = signature_.inputs[param];
    const bool sparse = spec.format != DLOP_FORMAT_DENSE;
    if (sparse) lexer_.expect(format_name(spec.format));
    Shape shape;
    if (lexer_.peek() != "[") shape.dtype = dtype();
    shape.dims = dims();
    if (sparse && lexer_.accept("stored")) shape.stored = size();
    if (!sparse && lexer_.accept("=")) {
      list([&] { shape.values.push_back(lexer_.real()); });
      if (std::ssize(shape.values) != product(shape.dims)) {
        reject_signature(
            source_, name,
            text("'{}' needs {} values; got {}", name, product(shape.dims), shape.values.size()));
      }
    }
    if (spec.has(DLOP_PARAM_VARIADIC)) {
      lists_.push_back(name);
    } else if (!partial_.inputs[param].empty()) {
      reject_signature(source_, name, text("'{}' is given twice", name));
    }
    partial_.inputs[param].push_back(std::move(shape));
  }

  const Signature& signature_;
  const Signature& source_;
  Lexer lexer_;
  PartialCall partial_;
  std::vector<std::string_view> lists_;  // each place that names one
};

}  // namespace

Attr Attr::from(const DlopAttr& given) {
  const auto& as = given.as;
  switch (given.type) {
    case 0:
      return {.none = true};
    case DLOP_ATTR_FLOAT:
      return {.floats = {as.f}};
    case DLOP_ATTR_STRING:
      return {.strings = {as.string}};
    case DLOP_ATTR_DTYPE:
      return {.dtype = as.dtype};
    case DLOP_ATTR_FLOATS:
      return {.floats = {as.floats, as.floats + given.count}};
    case DLOP_ATTR_STRINGS:
      return {.strings = {as.strings, as.strings + given.count}};
    default:
      return {given.type < DLOP_ATTR_INTS ? Dims{as.i} : Dims(as.ints, as.ints + given.count)};
  }
}

AttrList::AttrList(const Signature& signature, const std::vector<Attr>& attrs) {
  for (size_t i = 0; i < attrs.size(); ++i) {
    const Attr& attr = attrs[i];
    const AttrSpec& spec = signature.attrs[i];
    DlopAttr& made = list_.emplace_back(DlopAttr{spec.name.c_str(), attr.none ? 0 : spec.type});
    if (made.type == DLOP_ATTR_INT || made.type == DLOP_ATTR_BOOL) made.as.i = attr.ints[0];
    if (made.type == DLOP_ATTR_FLOAT) made.as.f = attr.floats[0];
    if (made.type == DLOP_ATTR_STRING) made.as.string = attr.strings[0].c_str();
    if (made.type == DLOP_ATTR_DTYPE) made.as.dtype = attr.dtype;
    if (made.type < DLOP_ATTR_INTS) continue;
    made.count = static_cast<int32_t>(attr.ints.size() + attr.floats.size() + attr.strings.size());
    if (!attr.ints.empty()) made.as.ints = attr.ints.data();
    if (!attr.floats.empty()) made.as.floats = attr.floats.data();
    if (attr.strings.empty()) continue;
    auto& pointers = strings_.emplace_back();
    for (const std::string& item : attr.strings) pointers.push_back(item.c_str());
    made.as.strings = pointers.data();
  }
}

std::vector<DlopShape> Call::shapes() const {
  std::vector<DlopShape> all;
  all.reserve(inputs.size());
  for (const auto& input : inputs) {
    all.push_back(input
                      ? DlopShape{input->dims.data(), static_cast<int32_t>(input->dims.size()), input->dtype}
                      : DlopShape{nullptr, -1});
  }
  return all;
}

PartialCall::PartialCall(const Signature& signature)
    : inputs(signature.inputs.size()),
      attrs(signature.attrs.size()),
      types(signature.type_variables.size()),
      sizes(signature.variables.size() + 1) {}

bool PartialCall::has_inputs() const {
  return length == 0 || std::ranges::any_of(inputs, [](auto& given) { return !given.empty(); });
}

bool PartialCall::has_values() const {
  return std::ranges::any_of(inputs | std::views::join, [](auto& shape) { return !shape.values.empty(); });
}

std::string spell(const Signature& signature, const Call& call) {
  std::vector<std::string> items;
  for (int i = 0; i < std::ssize(call.inputs); ++i) {
    if (!call.inputs[i]) continue;
    const Shape& shape = *call.inputs[i];
    const TensorSpec& spec = spec_at(signature.inputs, i, call.inputs.size());
    const std::string format = spec.format == DLOP_FORMAT_DENSE ? "" : text("{} ", format_name(spec.format));
    items.push_back(text("{}: {}{}{}", spec.name, format, describe(shape.dtype), bracketed(shape.dims)));
    if (shape.stored >= 0) items.back() += text(" stored {}", shape.stored);
    if (!shape.values.empty()) items.back() += " = " + bracketed(shape.values);
  }
  const auto list =
      std::ranges::find_if(signature.inputs, [](auto& input) { return input.has(DLOP_PARAM_VARIADIC); });
  if (list != signature.inputs.end() && places_of(signature.inputs, call.inputs.size()).length() == 0)
    items.push_back(text("len({}) = 0", list->name));
  for (size_t i = 0; i < call.attrs.size(); ++i) {
    const AttrSpec& spec = signature.attrs[i];
    items.push_back(text("{} = {}", spec.name, spell_attr(spec.type, call.attrs[i])));
  }
  return join(items);
}

PartialCall parse_call(const Signature& signature, const std::string& source) {
  try {
    return CallParser(signature, {.text = source}).parse();
  } catch (const Error& error) {
    refuse("cannot read the call of {} {}", signature.name, syntax_message(error));
  }
}

std::string_view syntax_message(const std::exception& error) {
  const std::string_view message = error.what();
  const size_t place = message.find("at column");
  return place == std::string_view::npos ? message : message.substr(place);
}

}  // namespace dlop::impl::check
