// ONNX Runtime's C API, with exceptions. A process may hold several copies of it, so no table is global.
#pragma once

#include <onnxruntime_c_api.h>

#include <dlop/host.hpp>
#include <memory>

#include "rules/places.h"
#include "shared/dtype_map.h"

namespace dlop::bridge::ort {

// Every later release serves this version too.
inline constexpr uint32_t kApiVersion = 24;

inline constexpr DtypeMap<ONNXTensorElementDataType> kDtypes{
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL, kDLBool, 8},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8, kDLInt, 8},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16, kDLInt, 16},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32, kDLInt, 32},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, kDLInt, 64},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8, kDLUInt, 8},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16, kDLUInt, 16},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32, kDLUInt, 32},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64, kDLUInt, 64},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, kDLFloat, 16},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, kDLFloat, 32},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, kDLFloat, 64},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, kDLBfloat, 16},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN, kDLFloat8_e4m3fn, 8},
    {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2, kDLFloat8_e5m2, 8},
};

inline const char* name_of(DLDataType dtype) {
  const char* name = dlop_dtype_name(dtype);
  return name != nullptr ? name : "another type";
}

template <typename Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

[[noreturn, gnu::cold]] inline void raise(const OrtApi& api, OrtStatus* status) {
  const Owned<OrtStatus> owned(status, api.ReleaseStatus);
  throw host::Error(DLOP_FAILED, api.GetErrorMessage(status));
}

inline void check(const OrtApi& api, OrtStatus* status) {
  if (status != nullptr) raise(api, status);
}

// Frees the status.
inline bool succeeded(const OrtApi& api, OrtStatus* status) {
  if (status != nullptr) api.ReleaseStatus(status);
  return status == nullptr;
}

// Runs `body` for a callback, which must return its failure and not throw it.
template <typename Body>
OrtStatus* guarded(const OrtApi& api, Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const host::Error& error) {
    return api.CreateStatus(error.status() == DLOP_INVALID_ARGUMENT ? ORT_INVALID_ARGUMENT : ORT_FAIL,
                            error.what());
  } catch (const std::exception& error) {
    return api.CreateStatus(ORT_FAIL, error.what());
  }
}

}  // namespace dlop::bridge::ort
