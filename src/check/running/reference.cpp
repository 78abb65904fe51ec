#include "check/running/reference.h"

#include <sstream>

#include "check/base/channel.h"
#include "check/base/text.h"

namespace dlop::impl::check {
namespace {

int socket_file = -1;
std::string functions;  // each between commas

std::string json_of(const AttrSpec& spec, const Attr& attr) {
  if (attr.none) return "null";
  if (spec.type == DLOP_ATTR_DTYPE) return text(R"({{"dtype": "{}"}})", describe(attr.dtype));
  const bool is_bool = spec.type == DLOP_ATTR_BOOL || spec.type == DLOP_ATTR_BOOLS;
  std::vector<std::string> items;
  std::ranges::transform(attr.strings, std::back_inserter(items), json_string);
  for (const int64_t item : attr.ints) items.push_back(is_bool ? text("{}", item != 0) : text("{}", item));
  for (const double item : attr.floats) items.push_back(text(R"({{"float": "{}"}})", item));
  return spec.type < DLOP_ATTR_INTS ? items[0] : bracketed(items);
}

// Each param, with the dtype and the shape of each of its tensors.
std::string json_of(const std::vector<TensorSpec>& specs, const std::vector<std::optional<Shape>>& shapes) {
  std::vector<std::string> params;
  for (int i = 0; i < std::ssize(specs); ++i) {
    std::vector<std::string> types;
    for (const int at : places_of(specs, shapes.size()).of(i)) {
      const auto& shape = shapes[at];
      types.push_back(shape ? text(R"(["{}", {}])", describe(shape->dtype), bracketed(shape->dims)) : "null");
    }
    params.push_back(text(R"({{"name": "{}", "is_list": {}, "mut": {}, "saved": {}, "types": {}}})",
                          specs[i].name, specs[i].has(DLOP_PARAM_VARIADIC), specs[i].has(DLOP_PARAM_MUT),
                          specs[i].has(DLOP_PARAM_SAVED), bracketed(types)));
  }
  return bracketed(params);
}

Answer ask(const Case& test, Tensors inputs, bool timed) {
  const Signature& signature = test.signature();
  std::vector<std::string> attrs;
  attrs.reserve(signature.attrs.size());
  for (size_t i = 0; i < signature.attrs.size(); ++i)
    attrs.push_back(
        text(R"(["{}", {}])", signature.attrs[i].name, json_of(signature.attrs[i], test.call.attrs[i])));
  // NumPy lacks some of the narrow floats, and is slow in the others.
  for (auto& input : inputs) {
    if (input && is_inexact(input->dtype) && (!timed || input->dtype.bits <= 16))
      input = converted(*input, timed ? kF32 : widest_like(input->dtype));
  }
  const Channel channel(socket_file);
  channel.send(text(R"({{"op": "{}", "timed": {}, "inputs": {}, "attributes": {}, "outputs": {}}})",
                    signature.name, timed, json_of(signature.inputs, test.call.inputs), bracketed(attrs),
                    json_of(signature.outputs, test.outputs)));
  channel.send(inputs);
  Answer answer{channel.receive_text()};
  if (!answer.failure.empty()) return answer;
  std::istringstream(channel.receive_text()) >> answer.tolerance >> answer.seconds;
  answer.results = channel.receive_tensors();
  return answer;
}

}  // namespace

void use_reference(const std::string& link) {
  socket_file = std::stoi(link);
  functions = text(",{},", link.substr(link.find(':') + 1));
}

bool uses_reference() { return socket_file >= 0; }

bool has_reference(std::string_view op) { return functions.find(text(",{},", op)) != std::string::npos; }

Answer ask_reference(const Case& test, const Tensors& inputs) { return ask(test, inputs, false); }
Answer time_reference(const Case& test) { return ask(test, test.inputs, true); }

}  // namespace dlop::impl::check
