#include "expr/cuda_rows.h"

#include <fmt/format.h>

#include <algorithm>

#include "expr/cuda_row_parts.h"

namespace dlop::impl::expr {
namespace {

using Kind = Place::Kind;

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
  __shared__ Packet<R, 4> shared[kShared / 4 + 1];
  R* const scratch = kShared > 0 ? (R*)shared + threadIdx.x / kGroup * a.apart : a.scratch + group * a.apart;
  if (kHasScratch) for (Size i = lane; i < a.apart; i += kGroup) scratch[i] = 0;
  for (Size row = group; row < a.rows; row += a.groups) {{
{stages}  }}
  if (kShared == 0 || a.scratch == nullptr) return;
  wait_for_group();
  for (Size i = lane; i < a.apart; i += kGroup) a.scratch[group * a.apart + i] = scratch[i];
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
    for (size_t i = 0; i < schedule_.buffers.size(); ++i) members += fmt::format("  Size buffer{};\n", i);
    for (const Id node : uniform_arguments(schedule_)) {
      members += fmt::format("  double s{};\n", node);
      uniforms += fmt::format("  const double s{0} = a.s{0};\n", node);
    }
    for (size_t i = 0; const auto& [dtype, depth] : variant_.tensors) {
      if (dtype.bits != 0) members += fmt::format("  Tensor<{}, {}> t{};\n", type_of(dtype), depth, i);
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
    return fmt::format(
               "typedef {} R;\ntypedef {} Index;\n"
               "constexpr int kThreads = {}, kGroup = {}, kWidth = {}, kShared = {}, kColumns = {};\n"
               "constexpr bool kHasScratch = {};\n",
               variant_.is_f64 ? "double" : "float", variant_.wide_index ? "unsigned long long" : "unsigned",
               variant_.threads(), variant_.group, variant_.width(), variant_.shared, kColumnsPerBlock,
               shares_memory()) +
           kRowElements + kRowGroups +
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
    return place.kind == Kind::kPosition ? fmt::format("(R)(s{} + (i + k) * s{})", place.start, place.step)
                                         : fmt::format("in{}[c].get(k)", node.index);
  }

  // A thread loads this many packets of each row before it computes, as far as its registers allow.
  static int packets_in_flight(const Pass& pass) {
    constexpr size_t kMostLoads = 8, kMostNodes = 256;
    const size_t most = std::min({size_t{kRowPacketsPerThread}, kMostNodes / pass.tile.nodes.size(),
                                  kMostLoads / std::max<size_t>(pass.reads.size(), 1)});
    return std::max(static_cast<int>(std::bit_floor(most)), 1);
  }

  void write_pass(const Pass& pass) {
    for (const Place& place : pass.writes) {
      if (reduction_of(place)) line("auto total{} = {}::none();", place.index, reduction_of(place));
    }
    line("{{");
    std::string has_packets = "true", loads;
    const auto name_row = [&](const std::string& name, const Place& place) {
      line("const auto {} = {};", name, row_at(place));
      has_packets += fmt::format(" && {}.has_packets()", name);
    };
    for (size_t i = 0; i < pass.reads.size(); ++i) {
      if (pass.reads[i].kind != Kind::kPosition) name_row(fmt::format("from{}", i), pass.reads[i]);
    }
    for (size_t i = 0; i < pass.writes.size(); ++i) {
      if (!reduction_of(pass.writes[i])) name_row(fmt::format("to{}", i), pass.writes[i]);
    }
    line("constexpr int kCount = {};", packets_in_flight(pass));
    line("sweep<kCount>((Index)s{}, {}, [&](auto wide, Index at, Index end) {{", pass.length, has_packets);
    line("  constexpr int kWide = decltype(wide)::kValue;");
    for (size_t i = 0; i < pass.reads.size(); ++i) {
      if (pass.reads[i].kind == Kind::kPosition) continue;
      line("  typename decltype(from{0})::template Of<kWide> in{0}[kCount];", i);
      loads += fmt::format(" in{0}[c] = from{0}.template at<kWide>(i);", i);
    }
    constexpr const char* kEachPacket =
        "#pragma unroll\n      for (int c = 0; c < kCount; ++c) if (const Index i = at + c * kGroup * kWide; "
        "i < end)";
    line("{} {{{} }}", kEachPacket, loads);
    line("{} {{", kEachPacket);
    write_packet(pass);
    line("  }}\n    }});\n    }}");
    for (const Place& place : pass.writes) {
      if (reduction_of(place))
        line("const double s{0} = (R)across_group<{1}>(total{0});", place.index, reduction_of(place));
    }
  }

  void write_packet(const Pass& pass) {
    line("    R out[{}][kWide];\n#pragma unroll\n        for (int k = 0; k < kWide; ++k) {{",
         pass.writes.size());
    for (size_t i = 0; const DlopNode& node : pass.tile.nodes)
      line("      const {} v{} = {};", node.type == DLOP_NODE_BOOL ? "bool" : "R", i++, step_of(pass, node));
    for (size_t i = 0; i < pass.writes.size(); ++i) line("      out[{}][k] = v{};", i, pass.tile.results[i]);
    line("    }}");
    for (size_t i = 0; const Place& place : pass.writes) {
      if (reduction_of(place)) {
        line("    fold<{}>(total{}, out[{}]);", reduction_of(place), place.index, i++);
      } else {
        const bool adds = place.kind == Kind::kOutput && body_.outputs[place.index].is_summed;
        line("    to{0}.{1}(i, out[{0}]);", i++, adds ? "add" : "store");
      }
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
      line("if (s{} != 0) report(a.fault, {}, s{}, s{});", check.fails, number++, check.index, check.length);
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

int RowVariant::width() const {
  const bool has_halves =
      std::ranges::any_of(tensors, [](const Layout& each) { return each.dtype.bits == 16; });
  return kPacketBytes / (has_halves ? 2 : is_f64 ? 8 : 4);
}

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
