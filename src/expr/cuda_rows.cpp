#include "expr/cuda_rows.h"

#include <fmt/format.h>

#include <algorithm>

namespace dlop::impl::expr {
namespace {

using Kind = Place::Kind;

// R is the type of rows. A thread takes kWidth neighbouring elements at a time.
constexpr const char* kElements = R"(
typedef long long Size;
struct F16 { unsigned short bits; };
struct Bf16 { unsigned short bits; };
template <class To, class T> __device__ inline To widen(T from) { return (To)from; }
template <class To> __device__ inline To widen(Bf16 from) { return __uint_as_float((unsigned)from.bits << 16); }
template <class To> __device__ inline To widen(F16 half) {
  const unsigned short from = half.bits;
  float to;
  asm("cvt.f32.f16 %0, %1;" : "=f"(to) : "h"(from));
  return to;
}
template <class From, class T> __device__ inline void narrow(From x, T& to) {
  const T most = (T)-1 > 0 ? (T)-1 : (T)((1ULL << (8 * sizeof(T) - 1)) - 1), least = (T)~most;
  to = x != x ? 0 : x <= (From)least ? least : x >= (From)most ? most : (T)x;
}
template <class From> __device__ inline void narrow(From x, bool& to) { to = x != 0; }
template <class From> __device__ inline void narrow(From x, float& to) { to = (float)x; }
template <class From> __device__ inline void narrow(From x, double& to) { to = x; }
template <class From> __device__ inline void narrow(From x, F16& half) {
  const float from = (float)x;
  unsigned short to;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to) : "f"(from));
  half.bits = to;
}
template <class From> __device__ inline void narrow(From x, Bf16& half) {
  const float from = (float)x;
  unsigned short to;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(to) : "f"(from));
  half.bits = to;
}

template <class T>
struct Row {
  T* data;
  Size stride;

  struct alignas(kWidth * sizeof(T) < 16 ? kWidth * sizeof(T) : 16) Packet { T items[kWidth]; };
  __device__ Row part(double start, double step) const { return {data + (Size)start * stride, (Size)step * stride}; }
  __device__ bool is_packed(Size left) const {
    return left >= kWidth && stride == 1 && (unsigned long long)data % alignof(Packet) == 0;
  }
  __device__ void load(Size at, Size left, R* to) const {
    Packet packet = {};
    if (is_packed(left)) {
      packet = *(const Packet*)(data + at);
    } else {
#pragma unroll
      for (int k = 0; k < kWidth; ++k) if (k < left) packet.items[k] = data[(at + k) * stride];
    }
#pragma unroll
    for (int k = 0; k < kWidth; ++k) to[k] = widen<R>(packet.items[k]);
  }
  __device__ void store(Size at, Size left, const R* from) const {
    Packet packet;
#pragma unroll
    for (int k = 0; k < kWidth; ++k) narrow(from[k], packet.items[k]);
    if (is_packed(left)) {
      *(Packet*)(data + at) = packet;
    } else {
#pragma unroll
      for (int k = 0; k < kWidth; ++k) if (k < left) data[(at + k) * stride] = packet.items[k];
    }
  }
  __device__ void add(Size at, Size left, const R* more) const {
    R sums[kWidth];
    load(at, left, sums);
#pragma unroll
    for (int k = 0; k < kWidth; ++k) sums[k] += more[k];
    store(at, left, sums);
  }
  __device__ double take(double at, double length) const {
    return at >= 0 && at < length ? widen<double>(data[(Size)at * stride]) : 0;
  }
};

template <class T, int Depth>
struct Tensor {
  T* data;
  Size stride;
  Size totals;
  Size sizes[Depth];
  Size strides[Depth];

  __device__ Row<T> row(Size i) const {
    Size offset = 0;
#pragma unroll
    for (int d = Depth - 1; d >= 0; --d) {
      const Size rest = d > 0 ? i / sizes[d] : 0;
      offset += (i - rest * sizes[d]) * strides[d];
      i = rest;
    }
    return {data + offset, stride};
  }
};
)";

constexpr const char* kGroups = R"(
__device__ inline void wait_for_group() { if (kGroup == 32) __syncwarp(); else __syncthreads(); }

struct Sum {
  template <class V> __device__ static V of(V a, V b) { return a + b; }
  __device__ static double none() { return 0; }
};
struct Max {
  template <class V> __device__ static V of(V a, V b) { return b > a || b != b ? b : a; }
  __device__ static double none() { return __longlong_as_double(0xfff0000000000000ULL); }
};

template <class How>
__device__ inline void fold(double& total, Size left, const R* more) {
  R part = more[0];
#pragma unroll
  for (int k = 1; k < kWidth; ++k) if (k < left) part = How::of(part, more[k]);
  total = How::of(total, (double)part);
}

// Every thread of the group gets the same bits.
template <class How>
__device__ inline double across_group(double x) {
  for (int gap = 16; gap > 0; gap /= 2) {
    const double other = __shfl_xor_sync(0xffffffffu, x, gap);
    x = threadIdx.x & gap ? How::of(other, x) : How::of(x, other);
  }
  if (kGroup == 32) return x;
  __shared__ double of_warps[kThreads / 32];
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
  __syncthreads();
  x = of_warps[0];
  for (int warp = 1; warp < kThreads / 32; ++warp) x = How::of(x, of_warps[warp]);
  return x;
}

// Each warp adds the totals of some groups, for the same 32 columns.
template <class T>
__device__ inline void add_up(const R* totals, Size groups, Size apart, Size length, Row<T> to) {
  __shared__ double parts[kThreads];
  const Size column = (Size)blockIdx.x * 32 + threadIdx.x % 32;
  double sum = 0;
  for (Size group = threadIdx.x / 32; column < length && group < groups; group += kThreads / 32)
    sum += totals[group * apart + column];
  parts[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= 32 || column >= length) return;
  for (int warp = 1; warp < kThreads / 32; ++warp) sum += parts[warp * 32 + threadIdx.x];
  narrow(sum, to.data[column * to.stride]);
}
)";

constexpr const char* kKernel = R"(
struct Arguments {{
  Size phase, rows, groups;
  R* scratch;
  Size apart;
  double* fault;
{members}}};

extern "C" __global__ void __launch_bounds__(kThreads) {name}(const Arguments a) {{
{uniforms}{finishes}  const Size group = ((Size)blockIdx.x * kThreads + threadIdx.x) / kGroup, lane = threadIdx.x % kGroup;
  if (group >= a.groups) return;
  R* const scratch = a.scratch + group * a.apart;
  for (Size i = lane; i < a.apart; i += kGroup) scratch[i] = 0;
  for (Size row = group; row < a.rows; row += a.groups) {{
{stages}  }}
}}
)";

const char* type_of(DLDataType dtype) {
  constexpr const char* kIntegers[2][4] = {
      {"signed char", "short", "int", "long long"},
      {"unsigned char", "unsigned short", "unsigned", "unsigned long long"}};
  if (dtype.code == kDLBool) return "bool";
  if (!is_float(dtype)) return kIntegers[dtype.code == kDLUInt][std::countr_zero(dtype.bits) - 3];
  return dtype == kF16 ? "F16" : dtype == kBf16 ? "Bf16" : dtype == kF32 ? "float" : "double";
}

class Writer {
 public:
  Writer(const Schedule& schedule, const RowVariant& variant)
      : schedule_(schedule),
        body_(schedule.body),
        graph_(body_.graph),
        variant_(variant),
        suffix_(variant.is_f64 ? "" : "f") {}

  std::string source() {
    std::string members, uniforms, finishes;
    int narrowest = variant_.is_f64 ? 8 : 4;
    for (size_t i = 0; i < schedule_.buffers.size(); ++i) members += fmt::format("  Size buffer{};\n", i);
    for (const Id node : uniform_arguments(schedule_)) {
      members += fmt::format("  double s{};\n", node);
      uniforms += fmt::format("  const double s{0} = a.s{0};\n", node);
    }
    for (size_t i = 0; const auto& [dtype, depth] : variant_.tensors) {
      if (dtype.bits != 0) members += fmt::format("  Tensor<{}, {}> t{};\n", type_of(dtype), depth, i);
      if (dtype.bits == 16) narrowest = 2;
      ++i;
    }
    for (size_t i = 0; const Tensor& output : body_.outputs) {
      if (output.is_summed && output.node != kNone) {
        finishes += fmt::format(
            "  if (a.phase == {0}) return add_up(a.scratch + a.t{1}.totals, a.groups, a.apart, {2}, "
            "a.t{1}.row(0));\n",
            i + 1, body_.inputs.size() + i,
            output.is_row ? fmt::format("(Size)s{}", graph_[output.node].length) : "1");
      }
      ++i;
    }
    for (const Stage& stage : schedule_.stages) {
      for (const Id scalar : stage.scalars) write_scalar(scalar);
      if (!stage.passes.empty() && shares_memory()) line("wait_for_group();");
      for (const Pass& pass : stage.passes) write_pass(pass);
    }
    write_ending();
    return fmt::format("typedef {} R;\nconstexpr int kThreads = {}, kGroup = {}, kWidth = {};\n",
                       variant_.is_f64 ? "double" : "float", kBlockThreads, variant_.group,
                       kPacketBytes / narrowest) +
           kElements + kGroups +
           fmt::format(kKernel, fmt::arg("name", kKernelName), fmt::arg("members", members),
                       fmt::arg("uniforms", uniforms), fmt::arg("finishes", finishes),
                       fmt::arg("stages", text_));
  }

 private:
  template <typename... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    text_ += "    " + fmt::format(format, std::forward<Args>(args)...) + "\n";
  }

  bool shares_memory() const {
    return !schedule_.buffers.empty() || std::ranges::any_of(body_.outputs, &Tensor::is_summed);
  }

  // Scalars are kept as doubles. A real one is computed from operands that are rounded as it is.
  void write_scalar(Id at) {
    const Node& node = graph_[at];
    const auto [a, b, c] = node.operands;
    if (node.opcode == DLOP_OPCODE_INPUT)
      return line("const double s{} = a.t{}.row(row).take(0, 1);", at, node.index);
    if (node.opcode == kTake)
      return line("const double s{} = a.t{}.row(row).take(s{}, s{});", at, graph_[a].index, b,
                  graph_[a].length);
    if (node.level == Level::kExact) return line("const double s{} = {};", at, expression(node, "s", ""));
    line("const double s{} = {};", at, expression(node, "(R)s", suffix_));
  }

  std::string row_at(const Place& place) const {
    const size_t output = body_.inputs.size() + place.index;
    std::string whole =
        place.kind == Kind::kInput             ? fmt::format("a.t{}.row(row)", place.index)
        : place.kind == Kind::kBuffer          ? fmt::format("Row<R>{{scratch + a.buffer{}, 1}}", place.index)
        : body_.outputs[place.index].is_summed ? fmt::format("Row<R>{{scratch + a.t{}.totals, 1}}", output)
                                               : fmt::format("a.t{}.row(row)", output);
    if (place.start == kNone) return whole;
    return fmt::format("{}.part(s{}, {})", whole, place.start,
                       place.step == kNone ? "1" : fmt::format("s{}", place.step));
  }

  static const char* reduction_of(const Place& place) {
    return place.kind == Kind::kSum ? "Sum" : place.kind == Kind::kMax ? "Max" : nullptr;
  }

  std::string step_of(const Pass& pass, const DlopNode& node) const {
    if (node.opcode == DLOP_OPCODE_ATTR) return fmt::format("(R)s{}", pass.tile.attrs[node.index]);
    if (node.opcode == DLOP_OPCODE_CONSTANT) return "(R)" + literal(node.constant);
    if (node.opcode != DLOP_OPCODE_INPUT) return expression(node, "v", suffix_);
    const Place& place = pass.reads[node.index];
    return place.kind == Kind::kPosition ? fmt::format("(R)(s{} + (at + k) * s{})", place.start, place.step)
                                         : fmt::format("in{}[k]", node.index);
  }

  void write_pass(const Pass& pass) {
    for (const Place& place : pass.writes) {
      if (reduction_of(place)) line("double s{} = {}::none();", place.index, reduction_of(place));
    }
    line("for (Size at = lane * kWidth, left; (left = (Size)s{} - at) > 0; at += kGroup * kWidth) {{",
         pass.length);
    for (size_t i = 0; i < pass.reads.size(); ++i) {
      if (pass.reads[i].kind != Kind::kPosition)
        line("  R in{0}[kWidth];\n      {1}.load(at, left, in{0});", i, row_at(pass.reads[i]));
    }
    line("  R out[{}][kWidth];\n#pragma unroll\n      for (int k = 0; k < kWidth; ++k) {{",
         pass.writes.size());
    for (size_t i = 0; const DlopNode& node : pass.tile.nodes)
      line("    const {} v{} = {};", node.type == DLOP_NODE_BOOL ? "bool" : "R", i++, step_of(pass, node));
    for (size_t i = 0; i < pass.writes.size(); ++i) line("    out[{}][k] = v{};", i, pass.tile.results[i]);
    line("  }}");
    for (size_t i = 0; const Place& place : pass.writes) {
      if (reduction_of(place)) {
        line("  fold<{}>(s{}, left, out[{}]);", reduction_of(place), place.index, i++);
      } else {
        const bool adds = place.kind == Kind::kOutput && body_.outputs[place.index].is_summed;
        line("  {}.{}(at, left, out[{}]);", row_at(place), adds ? "add" : "store", i++);
      }
    }
    line("}}");
    for (const Place& place : pass.writes) {
      if (reduction_of(place)) line("s{0} = (R)across_group<{1}>(s{0});", place.index, reduction_of(place));
    }
  }

  void write_ending() {
    if (shares_memory()) line("wait_for_group();");
    line("if (lane != 0) continue;");
    for (size_t i = body_.inputs.size(); const Tensor& output : body_.outputs) {
      if (!output.is_row && output.node != kNone && output.is_summed)
        line("scratch[a.t{}.totals] += (R)s{};", i, output.node);
      if (!output.is_row && output.node != kNone && !output.is_summed)
        line("narrow(s{}, *a.t{}.row(row).data);", output.node, i);
      ++i;
    }
    for (int number = 1; const Check& check : body_.checks) {
      line("if (s{} != 0 && a.fault[0] == 0) a.fault[0] = {}, a.fault[1] = s{}, a.fault[2] = s{};",
           check.fails, number++, check.index, check.length);
    }
  }

  const Schedule& schedule_;
  const Body& body_;
  const Graph& graph_;
  const RowVariant& variant_;
  const char* const suffix_;
  std::string text_;
};

}  // namespace

std::vector<Id> uniform_arguments(const Schedule& schedule) {
  const Graph& graph = schedule.body.graph;
  std::vector<Id> used = schedule.body.roots();
  for (const Tensor& output : schedule.body.outputs)
    used.push_back(output.node == kNone ? kNone : graph[output.node].length);
  for (const Stage& stage : schedule.stages) {
    for (const Id scalar : stage.scalars) {
      const Node& node = graph[scalar];
      used.insert(used.end(), std::begin(node.operands), std::end(node.operands));
      if (node.opcode == kTake) used.push_back(graph[node.operands[0]].length);
    }
    for (const Pass& pass : stage.passes) {
      used.push_back(pass.length);
      used.insert(used.end(), pass.tile.attrs.begin(), pass.tile.attrs.end());
      for (const auto* places : {&pass.reads, &pass.writes}) {
        for (const Place& place : *places) used.insert(used.end(), {place.start, place.step});
      }
    }
  }
  std::erase_if(used, [&](Id node) { return node == kNone || graph[node].level != Level::kUniform; });
  std::ranges::sort(used);
  used.erase(std::ranges::unique(used).begin(), used.end());
  return used;
}

std::string cuda_source(const Schedule& schedule, const RowVariant& variant) {
  return Writer(schedule, variant).source();
}

}  // namespace dlop::impl::expr
