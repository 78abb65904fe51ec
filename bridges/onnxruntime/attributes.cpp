#include "onnxruntime/attributes.h"

#include <cctype>
#include <cstring>
#include <dlop/plugin/half.hpp>
#include <ranges>
#include <span>
#include <variant>

namespace dlop::bridge::ort {
namespace {

using Absent = std::monostate;
using Unreadable = std::nullptr_t;
using Value =
    std::variant<Absent, Unreadable, int64_t, double, std::string, std::vector<int64_t>, std::vector<double>>;

// ONNX rounds to f32. The shortest decimal that rounds so is nearly always the number that was meant.
double widened(float value) {
  const std::string text = fmt::to_string(value);
  double wide = 0;
  std::from_chars(text.data(), text.data() + text.size(), wide);
  return wide;
}

// Numbers as ints or as doubles: the only one, or else the list.
template <typename Number>
Value numbers(std::span<const Number> given, bool is_list, bool widens = true) {
  std::vector<std::conditional_t<std::is_integral_v<Number>, int64_t, double>> list;
  for (const Number each : given) {
    if constexpr (std::is_same_v<Number, float>) {
      list.push_back(widens ? widened(each) : each);
    } else if constexpr (std::is_same_v<Number, uint64_t>) {
      if (each > INT64_MAX) return Unreadable{};
      list.push_back(static_cast<int64_t>(each));
    } else {
      list.push_back(each);
    }
  }
  return is_list ? Value(list) : Value(list.at(0));
}

// As the text that AttributeList reads.
std::string strings(const OrtApi& api, const OrtValue& tensor, size_t count, bool is_list) {
  std::string text;
  for (size_t i = 0, size = 0; i < count; ++i) {
    check(api, api.GetStringTensorElementLength(&tensor, i, &size));
    std::string item(size, '\0');
    check(api, api.GetStringTensorElement(&tensor, size, i, item.data()));
    text += is_list ? item + '\0' : item;
  }
  return text;
}

// Takes a tensor of rank 0 or 1. Tools write a single value with either rank.
Value read_tensor(const OrtApi& api, OrtValue* tensor, bool wants_list, bool widens = true) {
  ONNXTensorElementDataType type{};
  const int64_t* shape = nullptr;
  size_t rank = 0;
  check(api, api.GetTensorElementTypeAndShapeDataReference(tensor, &type, &shape, &rank));
  if (rank > 1) return Unreadable{};
  const size_t count = rank == 0 ? 1 : shape[0];
  const bool is_list = count != 1 || (rank == 1 && wants_list);
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING) return strings(api, *tensor, count, is_list);
  void* data = nullptr;
  check(api, api.GetTensorMutableData(tensor, &data));
  const auto as = [&]<typename Number>(Number) {
    return numbers<Number>({static_cast<Number*>(data), count}, is_list, widens);
  };
  const std::string_view name = name_of(kDtypes.dtype(type));
  if (name == "bool" || name == "u8") return as(uint8_t{});
  if (name == "u16") return as(uint16_t{});
  if (name == "u32") return as(uint32_t{});
  if (name == "u64") return as(uint64_t{});
  if (name == "i8") return as(int8_t{});
  if (name == "i16") return as(int16_t{});
  if (name == "i32") return as(int32_t{});
  if (name == "i64") return as(int64_t{});
  if (name == "f16") return as(f16{});
  if (name == "bf16") return as(bf16{});
  if (name == "f32") return as(float{});
  if (name == "f64") return as(double{});
  return Unreadable{};
}

// Calls `read` once for the size, and once for the items.
template <typename List, typename Read>
std::optional<List> read_list(const OrtApi& api, Read read, const OrtKernelInfo& node, const char* name) {
  size_t size = 0;
  if (!succeeded(api, read(&node, name, nullptr, &size))) return {};
  List list(size, {});
  if (size > 0) check(api, read(&node, name, list.data(), &size));
  return list;
}

Value read_value(const OrtApi& api, const OrtKernelInfo& node, const char* name, bool wants_list) {
  int64_t integer = 0;
  const Owned<OrtStatus> failure(api.KernelInfoGetAttribute_int64(&node, name, &integer), api.ReleaseStatus);
  if (!failure) return integer;
  // Only the message tells a missing attribute from one of another type.
  if (std::strstr(api.GetErrorMessage(failure.get()), "match") == nullptr ||
      std::strstr(api.GetErrorMessage(failure.get()), "No attribute") != nullptr) {
    return Absent{};
  }
  if (float real = 0; succeeded(api, api.KernelInfoGetAttribute_float(&node, name, &real)))
    return widened(real);
  if (auto text = read_list<std::string>(api, api.KernelInfoGetAttribute_string, node, name)) {
    text->pop_back();
    return *text;
  }
  OrtAllocator* allocator = nullptr;
  check(api, api.GetAllocatorWithDefaultOptions(&allocator));
  if (OrtValue* tensor = nullptr;
      succeeded(api, api.KernelInfoGetAttribute_tensor(&node, name, allocator, &tensor))) {
    return read_tensor(api, Owned<OrtValue>(tensor, api.ReleaseValue).get(), wants_list);
  }
  // A list of another type reads as an empty one.
  auto ints = read_list<std::vector<int64_t>>(api, api.KernelInfoGetAttributeArray_int64, node, name);
  auto floats = read_list<std::vector<float>>(api, api.KernelInfoGetAttributeArray_float, node, name);
  if (floats && (!ints || !floats->empty())) return numbers<float>(*floats, true);
  return ints ? Value(*ints) : Unreadable{};
}

template <typename List>
List read_list(const OrtApi& api, const OrtOpAttr* attr, OrtOpAttrType type) {
  size_t bytes = 0;
  char nothing = 0;
  succeeded(api, api.ReadOpAttr(attr, type, &nothing, 0, &bytes));
  List list(bytes / sizeof(typename List::value_type), {});
  if (bytes > 0) check(api, api.ReadOpAttr(attr, type, list.data(), bytes, &bytes));
  return list;
}

Value read_value(const OrtApi& api, const OrtShapeInferContext& node, const char* name, bool wants_list) {
  const OrtOpAttr* attr = nullptr;
  if (!succeeded(api, api.ShapeInferContext_GetAttribute(&node, name, &attr)) || !attr) return Absent{};
  OrtOpAttrType type = ORT_OP_ATTR_UNDEFINED;
  check(api, api.OpAttr_GetType(attr, &type));
  switch (type) {
    case ORT_OP_ATTR_INT:
      return read_list<std::vector<int64_t>>(api, attr, type).at(0);
    case ORT_OP_ATTR_FLOAT:
      return widened(read_list<std::vector<float>>(api, attr, type).at(0));
    case ORT_OP_ATTR_STRING:
      return read_list<std::string>(api, attr, type);
    case ORT_OP_ATTR_INTS:
      return read_list<std::vector<int64_t>>(api, attr, type);
    case ORT_OP_ATTR_FLOATS:
      return numbers<float>(read_list<std::vector<float>>(api, attr, type), true);
    case ORT_OP_ATTR_TENSOR: {
      OrtValue* tensor = nullptr;
      check(api, api.OpAttr_GetTensorAttributeAsOrtValue(attr, &tensor));
      return read_tensor(api, Owned<OrtValue>(tensor, api.ReleaseValue).get(), wants_list);
    }
    default:
      return Unreadable{};
  }
}

void add(AttributeList& list, const DlopOp& op, const DlopAttrParam& param, const Value& value) {
  if (std::holds_alternative<Absent>(value)) return;
  if (param.type == DLOP_ATTR_STRINGS && !std::holds_alternative<std::string>(value)) {
    refuse(op,
           "ONNX Runtime cannot pass '{}' on as a list; give a tensor, or one string with a zero byte after "
           "each item",
           param.name);
  }
  if (std::holds_alternative<Unreadable>(value)) {
    refuse(op, "'{}' must be a number, a string, a list of numbers or a tensor of rank 0 or 1", param.name);
  }
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    if (param.type != DLOP_ATTR_DTYPE) return list.add(param, *integer);
    const char* name = dlop_dtype_name(kDtypes.dtype(static_cast<size_t>(*integer)));
    list.add_text(param, name != nullptr ? name : fmt::to_string(*integer));
  } else if (const auto* real = std::get_if<double>(&value)) {
    list.add(param, *real);
  } else if (const auto* text = std::get_if<std::string>(&value)) {
    list.add_text(param, *text);
  } else if (const auto* ints = std::get_if<std::vector<int64_t>>(&value)) {
    if (param.type == DLOP_ATTR_FLOATS)
      return list.add(param, std::vector<double>(ints->begin(), ints->end()));
    list.add(param, *ints);
  } else if (const auto* floats = std::get_if<std::vector<double>>(&value)) {
    list.add(param, *floats);
  }
}

// ONNX has no None, so the attribute `dlop.none` names what is.
std::vector<std::string> names_of_none(const DlopOp& op, const Value& value) {
  if (std::holds_alternative<Absent>(value)) return {};
  const auto* text = std::get_if<std::string>(&value);
  if (text == nullptr) refuse(op, "'dlop.none' must be a string of names, with spaces between them");
  std::vector<std::string> names;
  for (const auto word : std::views::split(*text, ' ')) {
    if (word.empty()) continue;
    const std::string& name = names.emplace_back(word.begin(), word.end());
    const auto has = [&](auto params, uint32_t optional) {
      return std::ranges::any_of(
          params, [&](auto* each) { return each->name == name && (each->flags & optional) != 0; });
    };
    if (!has(rules::inputs_of(op), DLOP_PARAM_OPTIONAL) &&
        !has(std::span(op.attrs, op.num_attrs), DLOP_ATTR_PARAM_OPTIONAL)) {
      refuse(op, "'dlop.none' must name optional inputs and attributes; got '{}'", name);
    }
  }
  return names;
}

template <typename Node>
Attributes read_all(const OrtApi& api, const Node& node, const DlopOp& op) {
  Attributes all{AttributeList(op), names_of_none(op, read_value(api, node, "dlop.none", false))};
  for (const DlopAttrParam* param : std::span(op.attrs, op.num_attrs)) {
    const bool wants_list = param->type == DLOP_ATTR_INTS || param->type == DLOP_ATTR_FLOATS ||
                            param->type == DLOP_ATTR_BOOLS || param->type == DLOP_ATTR_STRINGS;
    const Value value = read_value(api, node, param->name, wants_list);
    if (std::ranges::count(all.none, param->name) == 0) {
      add(all.values, op, *param, value);
    } else if (std::holds_alternative<Absent>(value)) {
      all.values.add_none(*param);
    } else {
      refuse(op, "'{}' has a value, but 'dlop.none' names it", param->name);
    }
  }
  return all;
}

// ONNX Runtime does not list a node's attributes, so the bridge can only ask for names that it thinks of.
// dlop.onnxruntime reads the model, and refuses every unknown one.
void refuse_capitals(const OrtApi& api, const OrtKernelInfo& node, const DlopOp& op) {
  const std::span params(op.attrs, op.num_attrs);
  for (const DlopAttrParam* param : params) {
    std::string name = param->name;
    for (char& letter : name) {
      letter = static_cast<char>(std::toupper(letter));
      if (std::ranges::none_of(params, [&](const auto* each) { return each->name == name; }) &&
          !std::holds_alternative<Absent>(read_value(api, node, name.c_str(), false))) {
        refuse(op, "it has no attribute '{}'; it takes '{}'", name, param->name);
      }
    }
  }
}

}  // namespace

Attributes read_attributes(const OrtApi& api, const OrtKernelInfo& node, const DlopOp& op) {
  refuse_capitals(api, node, op);
  return read_all(api, node, op);
}

Attributes read_attributes(const OrtApi& api, const OrtShapeInferContext& node, const DlopOp& op) {
  return read_all(api, node, op);
}

void add_input(const OrtApi& api, AttributeList& list, const DlopOp& op, const DlopAttrParam& param,
               const OrtValue& input) {
  const Value value = read_tensor(api, const_cast<OrtValue*>(&input), param.type == DLOP_ATTR_INTS, false);
  if (std::holds_alternative<Unreadable>(value))
    refuse(op, "the input for '{}' must be a tensor of numbers, of rank 0 or 1", param.name);
  add(list, op, param, value);
}

std::vector<int64_t> read_absent(const OrtApi& api, const OrtKernelInfo& node) {
  return read_list<std::vector<int64_t>>(api, api.KernelInfoGetAttributeArray_int64, node, "dlop.absent")
      .value_or(std::vector<int64_t>());
}

std::optional<DlopRandomKey> read_key(const OrtApi& api, const OrtKernelInfo& node, const DlopOp& op) {
  const Value value = read_value(api, node, "key", false);
  if (std::holds_alternative<Absent>(value)) return {};
  if (const auto* seed = std::get_if<int64_t>(&value)) return DlopRandomKey{static_cast<uint64_t>(*seed)};
  const auto* words = std::get_if<std::vector<int64_t>>(&value);
  if (words == nullptr || words->size() != 2 || words->back() % 4 != 0) {
    refuse(op, "'key' must be an int, or a list of a seed and an offset that is a multiple of 4");
  }
  return DlopRandomKey{static_cast<uint64_t>(words->front()), static_cast<uint64_t>(words->back())};
}

}  // namespace dlop::bridge::ort
