// Generated kernels through NVRTC and its disk cache, which need no GPU.
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <limits>

#include "backend/nvrtc/compiler.h"
#include "backend/nvrtc/disk_cache.h"
#include "base/error.h"
#include "expr/cuda_rows.h"
#include "expr/derivative.h"

namespace dlop::impl {
namespace {

namespace fs = std::filesystem;
using expr::Access;

class Nvrtc : public testing::Test {
 protected:
  void SetUp() override { setenv("DLOP_CACHE_DIR", root.c_str(), 1); }
  void TearDown() override { fs::remove_all(root); }

  std::vector<fs::path> files() const { return {fs::directory_iterator(folder), fs::directory_iterator()}; }

  int32_t add(DlopNode node) {
    nodes.push_back(node);
    return results[0] = results[1] = static_cast<int32_t>(nodes.size() - 1);
  }

  // Each step feeds the next, so that the compiler drops none.
  void add_every_opcode() {
    int32_t real = 2;
    int32_t condition = add({DLOP_OPCODE_LESS, DLOP_NODE_BOOL, {0, 1, -1}});
    for (DlopOpcode opcode = DLOP_OPCODE_LESS; const auto* known = expr::find_opcode(opcode); ++opcode) {
      const bool logic = known->operand_type == DLOP_NODE_BOOL;
      const int32_t second = known->num_operands == 1 ? -1 : logic ? 3 : 1;
      const int32_t made = add({opcode, known->type, {logic ? condition : real, second, -1}});
      if (known->type == DLOP_NODE_BOOL) condition = made;
      real = add({DLOP_OPCODE_WHERE, DLOP_NODE_REAL, {condition, made == condition ? real : made, 0}});
    }
    for (const double constant : {-0.1, 1e300, -std::numeric_limits<double>::infinity(), std::nan("")}) {
      const int32_t made = add({DLOP_OPCODE_CONSTANT, DLOP_NODE_REAL, {-1, -1, -1}, 0, constant});
      real = add({DLOP_OPCODE_WHERE, DLOP_NODE_REAL, {condition, real, made}});
    }
  }

  std::string source(const expr::KernelVariant& variant) const {
    const DlopTileLoop unused = [](auto...) -> DlopStatus { return DLOP_FAILED; };
    const DlopElementwise function{sizeof function,
                                   unused,
                                   unused,
                                   nullptr,
                                   nodes.data(),
                                   results,
                                   static_cast<int32_t>(nodes.size()),
                                   2,
                                   2,
                                   1};
    return expr::cuda_source(expr::validated(&function), variant);
  }

  std::string dense_source(DLDataType dtype = kF32) const {
    return source({dtype, false, {4, {Access::kPacket, 1}}});
  }

  const fs::path root = fs::path(testing::TempDir()) / ("dlop cache " + std::to_string(getpid()));
  const fs::path folder = root / "kernels";
  std::vector<DlopNode> nodes{{DLOP_OPCODE_INPUT, DLOP_NODE_REAL, {-1, -1, -1}, 0},
                              {DLOP_OPCODE_INPUT, DLOP_NODE_REAL, {-1, -1, -1}, 1},
                              {DLOP_OPCODE_ATTR, DLOP_NODE_REAL, {-1, -1, -1}, 0}};
  int32_t results[2] = {0, 1};
};

bool is_cubin(const std::string& code) {
  return code.starts_with("\177ELF") && code.find(expr::kKernelName) != std::string::npos;
}

TEST_F(Nvrtc, CompilesEveryOpcode) {
  add_every_opcode();
  for (const DLDataType dtype : {kF32, kF64}) EXPECT_TRUE(is_cubin(nvrtc::compile(dense_source(dtype), 90)));
}

TEST_F(Nvrtc, CompilesEveryDtypeAndLayout) {
  add({DLOP_OPCODE_ADD, DLOP_NODE_REAL, {0, 1, -1}});
  for (const DLDataType dtype : {kF16, kBf16, kF32, kF64}) {
    const expr::KernelVariant variant{
        dtype,
        dtype == kF16,
        {{Access::kRepeated, 2}, {Access::kPacket, 3}, {Access::kAbsent, 0}, {Access::kEach, 2}}};
    EXPECT_TRUE(is_cubin(nvrtc::compile(source(variant), 80)));
  }
}

TEST_F(Nvrtc, ANewerGpuGetsPtxWithWideLoadsAndAnOlderOneAnError) {
  const std::string ptx = nvrtc::compile(dense_source(kBf16), 990);
  EXPECT_TRUE(testing::internal::RE::PartialMatch(ptx, R"(ld\.global\.v4\.[ub]32)")) << ptx;
  EXPECT_TRUE(testing::internal::RE::PartialMatch(ptx, R"(st\.global\.v4\.[ub]32)"));
  EXPECT_THROW(nvrtc::compile(dense_source(), 35), Error);
}

// A loss with each kind of reduction, an index, a rearranged row and a shared input.
expr::Body row_body() {
  expr::Body body;
  body.add_inputs({{"x", true, true, true}, {"w", false, true, true}, {"label", true, false, false}});
  const auto input = [&](int i) { return body.graph.value(body.inputs[i].node); };
  const Value row = slice(input(0) * input(1), unbounded, unbounded, -1) + arange(len(input(0)));
  const expr::Id loss = body.graph.id(log(sum(exp(row - max(row)))) - at(row, input(2)));
  body.set_outputs({{"loss", true, false, true}}, {&loss, 1});
  return body;
}

TEST_F(Nvrtc, CompilesRowsForAWarpAndForABlock) {
  const expr::Schedule forward(row_body(), {}), backward(expr::backward_of(row_body()), {});
  for (const DLDataType dtype : {kBf16, kF16, kF64}) {
    expr::RowVariant variant{
        dtype == kF64, dtype == kF16 ? 8 : 256, {6, {dtype, 2}}, dtype == kF64, dtype == kBf16 ? 1024 : 0};
    variant.tensors[2].dtype = kI64;
    EXPECT_TRUE(is_cubin(nvrtc::compile(expr::cuda_source(backward, variant), 90)));
    variant.tensors.resize(4);
    const std::string ptx = nvrtc::compile(expr::cuda_source(forward, variant), 990);
    EXPECT_TRUE(testing::internal::RE::PartialMatch(ptx, R"(ld\.global\.(v4\.[ubf]32|v2\.[ubf]64))")) << ptx;
  }
}

TEST_F(Nvrtc, TheLargestScratchLeavesRoomToSumOutputsOfEachDtype) {
  expr::Body body;
  body.add_inputs({{"x", true, true, true}});
  const expr::Id rows[] = {body.inputs[0].node, body.inputs[0].node, body.inputs[0].node};
  body.set_outputs({3, {"total", false, true, true, true}}, rows);
  const expr::RowVariant variant{.is_f64 = false,
                                 .group = 1024,
                                 .tensors = {{kF32, 1}, {kF16, 1}, {kBf16, 1}, {kF32, 1}},
                                 .shared = expr::kMostSharedBytes / sizeof(float)};
  EXPECT_TRUE(is_cubin(nvrtc::compile(expr::cuda_source(expr::Schedule(body, {}), variant), 90)));
}

TEST_F(Nvrtc, AnUnknownOpcodeIsRefused) {
  add({1000, DLOP_NODE_REAL, {0, -1, -1}});
  EXPECT_THROW(dense_source(), Error);
}

TEST_F(Nvrtc, KernelsAreCachedAndDamagedOnesRebuilt) {
  const std::string code = nvrtc::compile(dense_source(), 90);
  ASSERT_EQ(files().size(), 1);
  const fs::path file = files()[0];
  fs::create_hard_link(file, root / "first");
  EXPECT_EQ(nvrtc::compile(dense_source(), 90), code);
  EXPECT_TRUE(fs::equivalent(file, root / "first"));

  fs::resize_file(file, fs::file_size(file) - 1);
  EXPECT_TRUE(is_cubin(nvrtc::compile(dense_source(), 90)));
  EXPECT_FALSE(fs::equivalent(file, root / "first"));
  nvrtc::compile(dense_source(), 80);
  EXPECT_EQ(files().size(), 2);
}

TEST_F(Nvrtc, TheCacheIsPrivateAndExpires) {
  nvrtc::write_cached("old", "code");
  EXPECT_EQ(fs::status(root).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
  fs::last_write_time(files()[0], fs::file_time_type::clock::now() - std::chrono::days(31));
  nvrtc::write_cached("new", "code");
  EXPECT_EQ(nvrtc::read_cached("old"), std::nullopt);
  EXPECT_EQ(nvrtc::read_cached("new"), "code");

  fs::permissions(folder, fs::perms::others_write, fs::perm_options::add);
  EXPECT_EQ(nvrtc::read_cached("new"), std::nullopt);
}

}  // namespace
}  // namespace dlop::impl
