#include "base/dtype.h"

#include <fmt/format.h>

#include <array>

namespace dlop::impl {
namespace {

struct Named {
  const char* name;
  DLDataType dtype;
};

constexpr auto kNamed = std::to_array<Named>({
    {"f32", kF32},
    {"f64", kF64},
    {"f16", kF16},
    {"bf16", kBf16},
    {"bool", {kDLBool, 8, 1}},
    {"i8", kI8},
    {"i16", {kDLInt, 16, 1}},
    {"i32", kI32},
    {"i64", kI64},
    {"u8", kU8},
    {"u16", {kDLUInt, 16, 1}},
    {"u32", {kDLUInt, 32, 1}},
    {"u64", {kDLUInt, 64, 1}},
    {"c64", {kDLComplex, 64, 1}},
    {"c128", {kDLComplex, 128, 1}},
    {"f8e4m3", kF8E4M3},
    {"f8e5m2", kF8E5M2},
});

constexpr auto kAll = [] {
  std::array<DLDataType, kNamed.size()> all{};
  for (size_t i = 0; i < all.size(); ++i) all[i] = kNamed[i].dtype;
  return all;
}();

}  // namespace

std::span<const DLDataType> all_dtypes() { return kAll; }

const char* dtype_name(DLDataType dtype) {
  for (const Named& named : kNamed) {
    if (named.dtype == dtype) return named.name;
  }
  return nullptr;
}

std::optional<DLDataType> dtype_from_name(std::string_view name) {
  for (const Named& named : kNamed) {
    if (named.name == name) return named.dtype;
  }
  return std::nullopt;
}

std::string describe(DLDataType dtype) {
  if (const char* name = dtype_name(dtype)) return name;
  return fmt::format("dtype(code={}, bits={}, lanes={})", dtype.code, dtype.bits, dtype.lanes);
}

std::string describe(std::span<const DLDataType> choices) {
  std::string text;
  for (size_t i = 0; i < choices.size(); ++i) {
    if (i > 0) text += i + 1 < choices.size() ? ", " : " or ";
    text += describe(choices[i]);
  }
  return text;
}

std::string device_type_name(int32_t type) {
  switch (type) {
    case kDLCPU:
      return "cpu";
    case kDLCUDA:
      return "cuda";
    case kDLROCM:
      return "rocm";
    case kDLExtDev:
      return "ext_dev";
    default:
      return fmt::format("device_type_{}", type);
  }
}

std::string describe(DLDevice device) {
  if (device.device_type == kDLCPU) return "cpu";
  return fmt::format("{}:{}", device_type_name(device.device_type), device.device_id);
}

}  // namespace dlop::impl
