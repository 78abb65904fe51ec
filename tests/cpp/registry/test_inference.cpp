#include <gtest/gtest.h>

#include <fstream>

#include "array.h"
#include "script.h"

namespace {

using host::attr;

struct In {
  Sizes dims;
  DLDataType dtype = f32;
  bool absent = false;
};
const In kAbsent{.absent = true};
constexpr DlopDim kA = DLOP_DIM_SYMBOL(0);
constexpr DlopDim kB = DLOP_DIM_SYMBOL(1);

std::string text_of(const DlopInferred& inferred, DlopDim dim) {
  if (DLOP_DIM_IS_NUMBER(dim)) return std::to_string(dim);
  if (dim == kA || dim == kB) return dim == kA ? "A" : "B";
  const DlopDimNode& node = inferred.nodes[DLOP_DIM_SYMBOL_NUMBER(dim) - 2];
  if (node.op == DLOP_DIM_DATA_DEPENDENT) return "<=" + text_of(inferred, node.a);
  const char* marks[] = {"", "+", "-", "*", "/", "%", " min ", " max ", "==", "!=", "<", "<="};
  return "(" + text_of(inferred, node.a) + marks[node.op] + text_of(inferred, node.b) + ")";
}

// The outputs and any conditions, or the error.
std::string infer(const DlopOp& op, const std::vector<In>& inputs, const std::vector<DlopAttr>& attrs = {}) {
  std::vector<DlopShape> shapes;
  shapes.reserve(inputs.size());
  for (const In& in : inputs)
    shapes.push_back({in.dims.data(), in.absent ? -1 : static_cast<int>(in.dims.size()), in.dtype});
  std::string text;
  const std::string error = error_of([&] {
    host::BoundCall call(host::Context(), op, attrs);
    const DlopInferred& inferred = call.infer(shapes, 2);
    for (int i = 0; i < inferred.num_outputs; ++i) {
      const DlopShape& shape = inferred.outputs[i];
      text += shape.ndim < 0 ? " none" : std::string(" ") + dlop_dtype_name(shape.dtype) + "[";
      for (int d = 0; d < shape.ndim; ++d) text += (d > 0 ? "," : "") + text_of(inferred, shape.dims[d]);
      if (shape.ndim >= 0) text += ']';
    }
    for (int i = 0; i < inferred.num_conditions; ++i)
      text += " if " + text_of(inferred, inferred.conditions[i]);
  });
  return error == "no error" ? text.substr(1) : error;
}

TEST(Inference, Gemm) {
  const DlopOp& op =
      load_op("gemm_relu(a: T[..., M, K], b: T[K, N], bias: T[N]?) -> (y: T[..., M, N]) where T: f32 | bf16");
  EXPECT_EQ(infer(op, {{{5, 8, 64}}, {{64, 16}}}), "f32[5,8,16]");
  EXPECT_EQ(infer(op, {{{kA, 64}}, {{kB, 16}}, {{16}}}), "f32[A,16] if (64==B)");
  EXPECT_EQ(infer(op, {{{8, 64}}, {{32, 16}}}),
            "gemm_relu: 'b' must be f32[K=64, N], since 'a' is f32[8, 64]; got f32[32, 16]");
  EXPECT_EQ(infer(op, {{{8, 64}}, {{64, 16}, f64}}),
            "gemm_relu: 'b' must be f32[K=64, N], since 'a' is f32[8, 64]; got f64[64, 16]");
  EXPECT_EQ(infer(op, {{{8, 64}, f64}, {{64, 16}}}), "gemm_relu: 'a' must be f32 or bf16; got f64[8, 64]");
  EXPECT_EQ(infer(op, {{{8}}, {{8, 1}}}),
            "gemm_relu: 'a' must be f32[..., M, K], with at least 2 dimensions; got f32[8]");
  EXPECT_EQ(infer(op, {{{8, 64}}, {{64}}}),
            "gemm_relu: 'b' must be f32[K=64, N], with 2 dimensions; got f32[64]");
  EXPECT_EQ(infer(op, {{{8, 64}}}), "gemm_relu: the input 'b' is missing; it must be T[K, N]");
  EXPECT_EQ(infer(op, {{}, {}, {}, {}}), "gemm_relu: it takes at most 3 inputs; got 4");
}

TEST(Inference, Broadcasting) {
  const DlopOp& op = load_op("add(a: T[...], b: T[...]) -> (y: T[...])");
  EXPECT_EQ(infer(op, {{{4, 1}}, {{2, 1, 3}}}), "f32[2,4,3]");
  EXPECT_EQ(infer(op, {{{1}}, {{0}}}), "f32[0]");
  EXPECT_EQ(infer(op, {{}, {}}), "f32[]");
  EXPECT_EQ(infer(op, {{{kA, 1}}, {{kA, kB}}}), "f32[A,B]");
  EXPECT_EQ(infer(op, {{{kA}}, {{3}}}), "f32[3] if (A==3)");
  EXPECT_EQ(
      infer(op, {{{3}}, {{4}}}),
      "add: 'b' must be f32[...] with a '...' that broadcasts with that of 'a', which is f32[3]; got f32[4]");
}

TEST(Inference, Convolution) {
  const DlopOp& op = load_op(
      "conv(x: T[N, C, H], w: T[O, C / groups, K], stride: int[] = [1], pad: int = 0, groups: int = 1)"
      " -> (y: T[N, O, (H + 2 * pad - K) / stride[0] + 1]) where groups >= 1, C % groups == 0");
  EXPECT_EQ(
      infer(op, {{{2, 6, 9}}, {{4, 3, 3}}}, {attr("stride", Sizes{2}), attr("pad", 1), attr("groups", 2)}),
      "f32[2,4,5]");
  EXPECT_EQ(infer(op, {{{kA, 6, kB}}, {{4, 6, 3}}}), "f32[A,4,((B-3)+1)] if (0<=((B-3)+1))");
  EXPECT_EQ(
      infer(op, {{{2, 6, 9}}, {{4, 5, 3}}}),
      "conv: 'w' must be f32[O, C / groups, K], where C / groups is 6 since C = 6 from 'x', 'groups' = 1;"
      " got f32[4, 5, 3]");
  EXPECT_EQ(infer(op, {{{2, 6, 9}}, {{4, 1, 3}}}, {attr("groups", 4)}),
            "conv: C % groups == 0 must hold; got C = 6 from 'x', 'groups' = 4");
  EXPECT_EQ(
      infer(op, {{{2, 6, 1}}, {{4, 6, 3}}}),
      "conv: 'y' would have a negative size: (H + 2 * pad - K) / stride[0] + 1 is -1, since H = 1 from 'x',"
      " 'pad' = 0, K = 3 from 'w', 'stride' = [1]");
  EXPECT_TRUE(
      infer(op, {{{2, 6, 9}}, {{4, 6, 3}}}, {attr("stride", Sizes{0})}).ends_with("it divides by zero"));
  EXPECT_TRUE(
      infer(op, {{{2, 6, 9}}, {{4, 6, 3}}}, {attr("stride", Sizes{})}).ends_with("'stride' has no item 0"));
  EXPECT_TRUE(
      infer(op, {{{2, 6, 9}}, {{4, 6, 3}}}, {attr("pad", INT64_C(1) << 62)}).ends_with("it passes 2^62"));
  EXPECT_TRUE(
      infer(op, {{{2, 6, 9}}, {{4, 6, 3}}}, {attr("pad", INT64_MIN)}).ends_with("got -9223372036854775808"));
}

TEST(Inference, DivisionRoundsDown) {
  const DlopOp& op =
      load_op("f(a: int, b: int) -> (y: f32[a / b + 9, a % b + 9, min(a, b) + 9, max(-a, b) + 9])");
  EXPECT_EQ(infer(op, {}, {attr("a", -7), attr("b", 2)}), "f32[5,10,2,16]");
  EXPECT_EQ(infer(op, {}, {attr("a", 7), attr("b", -2)}), "f32[5,8,7,7]");
}

TEST(Inference, AnAxis) {
  const DlopOp& sum = load_op("sum(x: T[*A, K @ axis, *B], axis: int) -> (y: T[*A, *B])");
  EXPECT_EQ(infer(sum, {{{2, 3, 4}}}, {attr("axis", 1)}), "f32[2,4]");
  EXPECT_EQ(infer(sum, {{{2, 3, 4}}}, {attr("axis", -1)}), "f32[2,3]");
  EXPECT_EQ(infer(sum, {{{2}}}, {attr("axis", 1)}),
            "sum: 'axis' must be a dimension of 'x', which is f32[2]; got 1");

  const DlopOp& back = load_op("back(g: T[*A, *B], x: T[*A, K @ axis, *B], axis: int) -> (y: T[*A, K, *B])");
  EXPECT_EQ(infer(back, {{{2, 4}}, {{2, 3, 4}}}, {attr("axis", 1)}), "f32[2,3,4]");
  EXPECT_EQ(infer(back, {{{2, 3}}, {{2, 3, 4}}}, {attr("axis", 1)}),
            "back: 'g' must be f32[*A=[2], *B=[4]], since 'x' is f32[2, 3, 4]; got f32[2, 3]");
}

TEST(Inference, Variadic) {
  const DlopOp& op =
      load_op("concat(xs: T[*A, each N @ axis, *B]+, axis: int = 0) -> (y: T[*A, sum(N), *B], ys: T[N]+)");
  EXPECT_EQ(infer(op, {{{2, 3}}, {{2, 5}}}, {attr("axis", 1)}), "f32[2,8] f32[3] f32[5]");
  EXPECT_EQ(
      infer(op, {{{2, 3}}, {{2, 5}}}),
      "concat: 'xs[1]' must be f32[*A=[], each N @ axis, *B=[3]], since 'xs[0]' is f32[2, 3]; got f32[2, 5]");
  EXPECT_EQ(infer(op, {}), "concat: the input 'xs[0]' is missing; it must be T[*A, each N @ axis, *B]");
  EXPECT_TRUE(infer(op, std::vector<In>(4096, {{1}})).starts_with("f32[4096] "));
  EXPECT_EQ(infer(op, std::vector<In>((1 << 20) + 1, {{1}})),
            "concat: 'xs' may have 1048576 tensors at most; got 1048577");
}

TEST(Inference, ListsAndDtypesFromAttributes) {
  const DlopOp& op =
      load_op("f(x: T[*S], shape: int[], to: dtype = i32) -> (y: to[*shape]) where prod(S) == prod(shape)");
  EXPECT_EQ(infer(op, {{{2, 6}}}, {attr("shape", Sizes{3, 4})}), "i32[3,4]");
  EXPECT_EQ(infer(op, {{{2, 6}}}, {attr("shape", Sizes{5})}),
            "f: prod(S) == prod(shape) must hold; got S = [2, 6] from 'x', 'shape' = [5]");
  EXPECT_EQ(infer(op, {{{2, 6}}}, {attr("shape", Sizes{-3, -4})}),
            "f: 'y' would have a negative size: 'shape' holds -3");
  EXPECT_EQ(infer(op, {{}}, {attr("shape", Sizes(33, 1))}), "f: 'y' would have more than 32 dimensions");
}

TEST(Inference, OptionalAndDataDependentOutputs) {
  const DlopOp& op =
      load_op("f(x: f32[N], b: U[M]?) -> (v: f32[n <= N], c: i64[n, 2], gb: U[M]?) where M < N");
  EXPECT_EQ(infer(op, {{{5}}, kAbsent}), "f32[<=5] i64[<=5,2] none");
  EXPECT_EQ(infer(op, {{{5}}, {{3}, f64}}), "f32[<=5] i64[<=5,2] f64[3]");
}

// y is x as a matrix of `columns` columns, in x's dtype.
DlopStatus infer_matrix(void*, DlopInference* in) {
  DlopDim dims[] = {1, in->attrs[0].as.i};
  DlopDim rest = 0;
  DlopDim fits = 0;
  DlopStatus status = DLOP_OK;
  for (int i = 0; i < in->inputs[0].ndim; ++i)
    status |= in->combine(in, DLOP_DIM_MULTIPLY, dims[0], in->inputs[0].dims[i], dims);
  if (status == DLOP_OK) status = in->combine(in, DLOP_DIM_MODULO, dims[0], dims[1], &rest);
  if (status == DLOP_OK) status = in->combine(in, DLOP_DIM_EQUAL, rest, 0, &fits);
  if (status == DLOP_OK) status = in->require(in, fits, "the columns must divide the elements");
  if (status == DLOP_OK) status = in->combine(in, DLOP_DIM_DIVIDE, dims[0], dims[1], dims);
  const DlopShape shape{dims, 2, in->inputs[0].dtype};
  return status == DLOP_OK ? in->set_output(in, 0, &shape) : status;
}

TEST(Inference, ACallbackStaysSymbolic) {
  const DlopOp& op =
      load_ops({{.signature = "f(x: T[*S], columns: int) -> (y: ?[?])", .extra = {.infer = infer_matrix}}});
  EXPECT_EQ(infer(op, {{{2, 6}, f64}}, {attr("columns", 4)}), "f64[3,4]");
  EXPECT_EQ(infer(op, {{{kA, 6}}}, {attr("columns", 4)}), "f32[((A*6)/4),4] if (((A*6)%4)==0)");
  EXPECT_EQ(infer(op, {{{2, 6}}}, {attr("columns", 5)}), "f: the columns must divide the elements");
  EXPECT_EQ(infer(op, {{{2, 6}}}, {attr("columns", 0)}),
            "f: its inference callback cannot work out a size: it divides by zero");

  const auto lazy = [](void*, DlopInference*) -> DlopStatus { return DLOP_OK; };
  EXPECT_EQ(infer(load_ops({{.signature = "f() -> (y: f32[?])", .extra = {.infer = lazy}}}), {}),
            "f: its inference callback gave 'y' no shape");
}

// The manual's examples: each starts at the margin, and a backward follows its forward.
TEST(Inference, TheManualsExamplesLoadAndWire) {
  std::ifstream manual(SIGNATURES_MANUAL);
  std::string line;
  while (std::getline(manual, line) && line != "## Examples") continue;
  std::vector<ScriptedOp> ops;
  while (std::getline(manual, line) && !line.starts_with("## ")) {
    if (line.empty() || line == "```") continue;
    if (line[0] != ' ') ops.emplace_back();
    ops.back().signature += line;
  }
  std::deque<std::string> backwards;
  for (size_t i = 1; i < ops.size(); ++i) {
    const std::string name = ops[i].signature.substr(0, ops[i].signature.find('('));
    if (name.ends_with("_backward")) ops[i - 1].extra.backward = backwards.emplace_back(name).c_str();
  }
  EXPECT_EQ(backwards.size(), 7);
  const DlopLibrary& library = load_entry(entry_of(ops));
  EXPECT_EQ(infer(host::find_op(library, "attention"), {{{2, 8, 5, 16}}, {{2, 2, 7, 16}}, {{2, 2, 7, 32}}}),
            "f32[2,8,5,32] f32[2,8,5]");
  EXPECT_EQ(infer(host::find_op(library, "topk"), {{{4, 9}}}, {attr("k", 3)}), "f32[4,3] i64[4,3]");
  EXPECT_EQ(
      infer(host::find_op(library, "concat_backward"), {{{5, 2}}, {{1, 2}}, {{4, 2}}}, {attr("axis", 0)}),
      "f32[1,2] f32[4,2]");
}

}  // namespace
