#include "expr/cuda_source.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>

#include "base/error.h"

namespace dlop::impl::expr {
namespace {

// T is stored, and R is computed with.
constexpr const char* kWideTypes = R"(typedef {0} T;
typedef {0} R;
__device__ inline R widen(T from) {{ return from; }}
__device__ inline T narrow(R from) {{ return from; }}
)";

constexpr const char* kF16Types = R"(typedef unsigned short T;
typedef float R;
__device__ inline R widen(T from) { R to; asm("cvt.f32.f16 %0, %1;" : "=f"(to) : "h"(from)); return to; }
__device__ inline T narrow(R from) { T to; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to) : "f"(from)); return to; }
)";

constexpr const char* kBf16Types = R"(typedef unsigned short T;
typedef float R;
__device__ inline R widen(T from) { return __uint_as_float((unsigned)from << 16); }
__device__ inline T narrow(R from) { T to; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to) : "f"(from)); return to; }
)";

constexpr const char* kTensors = R"(
enum Access { kAbsent, kPacket, kRepeated, kEach };
constexpr int kWidth = kPacketBytes / sizeof(T);
struct alignas(kPacketBytes) Packet { T items[kWidth]; };
union Attr { R value; long long word; };

template <int How, int Depth>
struct Tensor {
  T* data;
  long long sizes[Depth];
  long long strides[Depth];

  __device__ T* at(Index i) const {
    long long offset = 0;
#pragma unroll
    for (int d = Depth - 1; d >= 0; --d) {
      const Index rest = d > 0 ? i / (Index)sizes[d] : 0;
      const long long stride = How == kPacket && d == Depth - 1 ? 1 : strides[d];
      offset += (long long)(i - rest * (Index)sizes[d]) * stride;
      i = rest;
    }
    return data + offset;
  }
  __device__ Packet load(Index first) const {
    if (How == kPacket) return *(const Packet*)at(first);
    Packet packet;
#pragma unroll
    for (int k = 0; k < kWidth; ++k) packet.items[k] = *at(How == kRepeated ? first : first + k);
    return packet;
  }
  __device__ void store(Index first, const Packet& packet) const {
    if (How == kPacket) {
      *(Packet*)at(first) = packet;
      return;
    }
#pragma unroll
    for (int k = 0; k < kWidth; ++k) *at(first + k) = packet.items[k];
  }
};
)";

constexpr const char* kKernel = R"(
struct Arguments {{
  long long count;
  long long packet_blocks;
{members}}};

__device__ __forceinline__ void compute(const Arguments& a, const T* in, T* out) {{
{steps}}}

extern "C" __global__ void __launch_bounds__(kThreads) {name}(const Arguments a) {{
  constexpr Index kSpan = kThreads * kPackets * kWidth;
  const Index packet_blocks = (Index)a.packet_blocks;
  T in[kInputs], out[kOutputs];
  if (blockIdx.x >= packet_blocks) {{
    const Index i = packet_blocks * kSpan + (blockIdx.x - packet_blocks) * kThreads + threadIdx.x;
    if (i >= (Index)a.count) return;
{load_one}    compute(a, in, out);
{store_one}    return;
  }}
  const Index start = blockIdx.x * kSpan + threadIdx.x * kWidth;
  Packet loaded[kPackets][kInputs], made[kOutputs];
#pragma unroll
  for (int p = 0; p < kPackets; ++p) {{
    const Index i = start + p * kThreads * kWidth;
{load_packet}  }}
#pragma unroll
  for (int p = 0; p < kPackets; ++p) {{
#pragma unroll
    for (int k = 0; k < kWidth; ++k) {{
#pragma unroll
      for (int j = 0; j < kInputs; ++j) in[j] = loaded[p][j].items[k];
      compute(a, in, out);
#pragma unroll
      for (int j = 0; j < kOutputs; ++j) made[j].items[k] = out[j];
    }}
    const Index i = start + p * kThreads * kWidth;
{store_packet}  }}
}}
)";

std::string types_for(DLDataType dtype) {
  if (dtype.bits == 16) return dtype == kF16 ? kF16Types : kBf16Types;
  return fmt::format(kWideTypes, dtype == kF64 ? "double" : "float");
}

std::string leaf(const DlopNode& node) {
  if (node.opcode == DLOP_OPCODE_INPUT) return fmt::format("widen(in[{}])", node.index);
  return node.opcode == DLOP_OPCODE_ATTR ? fmt::format("a.attr{}.value", node.index)
                                         : "(R)" + literal(node.constant);
}

std::string steps_of(const DlopElementwise& function, DLDataType dtype) {
  std::string steps;
  for (int32_t i = 0; i < function.num_nodes; ++i) {
    const DlopNode& node = function.nodes[i];
    steps += fmt::format(
        "  const {} v{} = {};\n", node.type == DLOP_NODE_BOOL ? "bool" : "R", i,
        node.opcode <= DLOP_OPCODE_CONSTANT ? leaf(node) : expression(node, "v", dtype == kF64 ? "" : "f"));
  }
  for (int32_t i = 0; i < function.num_outputs; ++i) {
    steps += fmt::format("  out[{}] = narrow(v{});\n", i, function.results[i]);
  }
  return steps;
}

}  // namespace

std::string literal(double number) {
  if (std::isfinite(number)) return fmt::format("{:a}", number);
  return fmt::format("__longlong_as_double({}LL)", std::bit_cast<int64_t>(number));
}

std::string expression(const DlopNode& node, const char* prefix, const char* suffix) {
  const Opcode* known = find_opcode(node.opcode);
  if (known == nullptr) {
    fail(DLOP_UNSUPPORTED, "it runs only on the CPU, since this dlop does not know the opcode {}",
         node.opcode);
  }
  const auto operand = [&](int i) { return fmt::format("{}{}", prefix, node.operands[i]); };
  if (known->form == Opcode::Form::kWhere)
    return fmt::format("{} ? {} : {}", operand(0), operand(1), operand(2));
  if (known->form == Opcode::Form::kPrefix) return known->spelling + operand(0);
  if (known->form == Opcode::Form::kInfix)
    return fmt::format("{} {} {}", operand(0), known->spelling, operand(1));
  return fmt::format("{}{}({}{})", known->spelling, suffix, operand(0),
                     known->num_operands == 1 ? "" : ", " + operand(1));
}

std::string cuda_source(const DlopElementwise& function, const KernelVariant& variant) {
  std::string members, load_one, store_one, load_packet, store_packet;
  for (int32_t i = 0; i < function.num_attrs; ++i) members += fmt::format("  Attr attr{};\n", i);
  for (int32_t i = 0; i < std::ssize(variant.tensors); ++i) {
    const auto [access, depth] = variant.tensors[i];
    if (access == Access::kAbsent) continue;
    members += fmt::format("  Tensor<{}, {}> tensor{};\n", static_cast<int>(access), depth, i);
    if (const int32_t output = i - function.num_inputs; output < 0) {
      load_one += fmt::format("    in[{0}] = *a.tensor{0}.at(i);\n", i);
      load_packet += fmt::format("    loaded[p][{0}] = a.tensor{0}.load(i);\n", i);
    } else {
      store_one += fmt::format("    *a.tensor{}.at(i) = out[{}];\n", i, output);
      store_packet += fmt::format("    a.tensor{}.store(i, made[{}]);\n", i, output);
    }
  }
  const std::string settings = fmt::format(
      "typedef unsigned {} Index;\n"
      "constexpr int kThreads = {}, kPacketBytes = {}, kPackets = {}, kInputs = {}, kOutputs = {};\n",
      variant.wide_index ? "long long" : "int", kBlockThreads, kPacketBytes, kPacketsPerThread,
      function.num_inputs, function.num_outputs);
  return types_for(variant.dtype) + settings + kTensors +
         fmt::format(kKernel, fmt::arg("name", kKernelName), fmt::arg("members", members),
                     fmt::arg("steps", steps_of(function, variant.dtype)), fmt::arg("load_one", load_one),
                     fmt::arg("store_one", store_one), fmt::arg("load_packet", load_packet),
                     fmt::arg("store_packet", store_packet));
}

}  // namespace dlop::impl::expr
