// An elementwise graph as CUDA source. It includes no header, and holds no text of the plugin's.
#pragma once

#include <string>
#include <vector>

#include "base/dtype.h"
#include "expr/elementwise.h"

namespace dlop::impl::expr {

inline constexpr const char* kKernelName = "dlop_elementwise";
inline constexpr int kBlockThreads = 256;
inline constexpr int kPacketBytes = 16;
// Each thread loads this many packets before it computes, to keep the memory busy.
inline constexpr int kPacketsPerThread = 2;

// How a kernel reaches a packet's neighbouring elements in one tensor.
enum class Access { kAbsent, kPacket, kRepeated, kEach };

struct TensorLayout {
  Access access;
  int depth;  // of its loops

  bool operator==(const TensorLayout&) const = default;
};

// All that a kernel is specialised on. Sizes and strides are arguments, so new shapes seldom need another.
struct KernelVariant {
  DLDataType dtype;
  bool wide_index;                    // for 2^31 elements or more
  std::vector<TensorLayout> tensors;  // inputs, then outputs

  static int threads() { return kBlockThreads; }  // of a block

  bool operator==(const KernelVariant&) const = default;
};

// A node that is an operator, a call or a `where`, in C. Its operands are the variables `prefix` and their
// number.
std::string expression(const DlopNode& node, const char* prefix, const char* suffix);
// A double, exactly.
std::string literal(double number);

// The kernel's one argument is a row of 64-bit words: the number of elements; the number of blocks that do
// packets; each attribute, as the type that it computes in; and for each tensor that is there, its address,
// its loops' sizes, and their strides. The blocks after those do what is left, an element to a thread.
//
// Fails if the graph has an opcode that this host does not know.
std::string cuda_source(const DlopElementwise& function, const KernelVariant& variant);

}  // namespace dlop::impl::expr
