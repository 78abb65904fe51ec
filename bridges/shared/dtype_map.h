#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <initializer_list>
#include <utility>

namespace dlop::bridge {

// Between DLPack's dtypes and a framework's codes for them, in which 0 is no dtype.
template <typename Code>
class DtypeMap {
 public:
  struct Pair {
    Code code;
    uint8_t kind;  // a DLDataTypeCode
    uint8_t bits;
  };

  constexpr DtypeMap(std::initializer_list<Pair> pairs) {
    for (const Pair& pair : pairs) dtypes_[pair.code] = {pair.kind, pair.bits, 1};
  }

  // With 0 bits, which the host refuses, if dlop has no such dtype.
  DLDataType dtype(size_t code) const { return code < dtypes_.size() ? dtypes_[code] : DLDataType{}; }

  Code code(DLDataType dtype) const {
    for (size_t code = 0; code < dtypes_.size(); ++code) {
      if (dtypes_[code].code == dtype.code && dtypes_[code].bits == dtype.bits) return Code(code);
    }
    return Code();
  }

 private:
  std::array<DLDataType, 32> dtypes_{};
};

}  // namespace dlop::bridge
