#include <gtest/gtest.h>

#include <random>

#include "array.h"
#include "script.h"

namespace {

std::string repeat(const std::string& text, int times) {
  std::string all;
  for (int i = 0; i < times; ++i) all += text;
  return all;
}

std::string refusal(const std::string& signature) { return load_error_of(entry_of({{signature}})); }

// The reason alone, without the place.
std::string reason(const std::string& signature) {
  const std::string message = refusal(signature);
  const size_t from = message.find(": ") + 2;
  return message.find("malformed") == std::string::npos ? message
                                                        : message.substr(from, message.find('\n') - from);
}

TEST(Signature, ARefusalShowsThePlace) {
  EXPECT_EQ(refusal("f(x: f32[N) -> ()"),
            "the signature of 'f' is malformed at column 11: expected ',' or ']', got ')'\n"
            "  f(x: f32[N) -> ()\n"
            "            ^");
}

TEST(Signature, EachFaultHasItsReason) {
  const std::pair<const char*, const char*> cases[] = {
      {"", "expected the op's name, got the end"},
      {"f(x: f32[N])", "expected '->', got the end"},
      {"f(x: f32[N]) -> f32[N]",
       "expected '(' and the outputs with their names, as in '-> (y: f32[N])', got 'f32'"},
      {"f(x: f32[N]) -> (y: f32[N // 2])", "write '/', which rounds down"},
      {"f(x: f32[N]) -> () junk", "expected 'where' or the end, got 'junk'"},
      {"f(é: f32[N]) -> ()", "expected a name, got a character that is not printable ASCII"},
      {"f(x: f32[N], x: int) -> ()", "the name 'x' is used twice"},
      {"f(out: f32[N]) -> ()", "'out' cannot name an argument, since Python's calls reserve it"},
      {"f(x: f32[N]) -> () where autocast N", "'autocast' takes a type variable of the inputs; got 'N'"},
      {"f(x: f32[N], to: dtype) -> () where autocast to",
       "'autocast' takes a type variable of the inputs; got 'to'"},
      {"f(x: f32[*S]) -> () where shard S", "'shard' takes the name of one dimension of an input; got 'S'"},
      {"f(x: f32[N]) -> () where shard N, shard N", "'shard N' is given twice"},
      {"f(x: f32[N]) -> () where shard N once b", "there is no input or output 'b'"},
      {"f(x: f32[N]) -> () where shard N once x", "'x' has 'N', so it is sliced and cannot count once"},
      {"f(x: f32[N, N]) -> () where shard N", "'N' cannot shard, since 'x' has it twice"},
      {"f(x: f32[N]) -> (y: f32[N + 1]) where shard N",
       "'N' cannot shard, since the size 'N + 1' is computed from it"},
      {"f(x: f32[N], w: mut f32[]) -> () where shard N",
       "'N' cannot shard, since 'w' is written and lacks it"},
      {"f(x: csr f32[N, M]) -> () where shard N", "'N' cannot shard, since 'x' is sparse"},
      {"f(x: f32[N, M]) -> (y: f32[N, m <= M]) where shard N",
       "'N' cannot shard, since 'y' has a size that only the op knows"},
      {"f(x: f32[shard, autocast]) -> () where shard >= 1, autocast * 2 == shard", "no error"},
      {"f(xs: f32[each N]+, ys: f32[N]+) -> ()",
       "'N' is used for two kinds of dimension; to share it entry by entry, every input that has it must be "
       "a list and say 'each'"},
      {"f(xs: f32[N]+(2)) -> ()", "a list of inputs has the length that the caller gives it"},
      {"f(xs: f32[N]+?) -> ()", "a list of inputs cannot be optional; write '*' for one that may be empty"},
      {"f(xs: f32[each *S]+) -> (y: f32[*S])",
       "'S' differs from entry to entry, so only a list as long as the inputs' may use it"},
      {"f(x: f32[N]) -> (ys: f32[]+(N))", "the length of a list may use only attributes; got 'N'"},
      {"f(xs: f32[N]+, n: int) -> (ys: f32[]+(n), zs: f32[]+)",
       "all lists of outputs must have one length, written the same way"},
      {"f(lo: float = None) -> ()", "only an optional attribute may be None; write 'lo: float? = None'"},
      {"f(n: int?) -> (y: f32[n])", "an optional attribute cannot give a size, a dtype or an axis"},
      {"f(x: f32[N, M] order(0, 0)) -> ()",
       "'order' must list each of the dimensions 0 to 1 once, outermost first"},
      {"f(x: f32[*S] order(0)) -> ()",
       "a tensor with an order must have a fixed number of dimensions, besides '...'"},
      {"f(x: f32[N, C] channels_last) -> ()",
       "'channels_last' needs a batch, channels, and a dimension after them"},
      {"f(x: f32[N]) -> (y: f32[N] like z)", "there is no input 'z'"},
      {"f(x: f32[N]) -> (y: f32[N] views x like x)",
       "a view, its input, and a sparse or data-dependent tensor cannot have an order"},
      {"f(x: f32[N]) -> (y: saved f32[N] for x)",
       "only an output that is saved and optional can be for a gradient"},
      {"f(x: f32[each, S], y: f32[each * S]) -> ()", "no error"},
      {"f(k: int, x: f32[N]) -> ()", "tensors must come before attributes"},
      {"f(k: double) -> ()",
       "expected '[' and the shape of 'k' (an attribute's type is int, float, bool, str or dtype), got ')'"},
      {"f(k: int = 1.5) -> ()", "expected an integer of 64 bits, got '1.5'"},
      {"f(k: bool = 1) -> ()", "expected true or false, got '1'"},
      {"f(s: str = \"a) -> ()", "this string has no closing quote"},
      {"f(x: f32[N]) -> (y: f32[M])", "'M' is not an attribute, and no input has it alone as a dimension"},
      {"f(x: f32[N]?) -> (y: f32[N])",
       "only an optional input binds 'N', so a required output cannot use it"},
      {"f(x: f32[N]) -> (y: T[N])", "no required input has the type variable 'T'"},
      {"f(x: f32[N]) -> () where T: f32", "no input has the type variable 'T'"},
      {"f(x: T[N]) -> () where T: f32, T: f64", "the choices for 'T' are given twice"},
      {"f(x: f32[N, ...]) -> ()", "'...' must come first in a shape"},
      {"f(x: f32[N]) -> (y: f32[...])", "no input has '...'"},
      {"f(x: f32[*A, *B]) -> ()", "the lengths of this shape's groups cannot be told apart"},
      {"f(x: f32[*A], y: f32[A]) -> ()", "'A' is used for two kinds of dimension"},
      {"f(x: f32[*A]) -> (y: f32[A])", "'A' is several sizes; write sum(A), prod(A), len(A) or A[0]"},
      {"f(x: f32[N]) -> (y: f32[prod(N)])", "'N' is not a group or a list of ints"},
      {"f(x: f32[N], p: float) -> (y: f32[N * p])", "a size cannot use 'p', which is a float"},
      {"f(x: f32[N], p: float) -> () where p < N", "the float 'p' can only be compared with a number"},
      {"f(x: f32[N]) -> () where N", "expected a comparison, got the end"},
      {"f(x: f32[N @ N]) -> ()", "an axis must be a number or an attribute"},
      {"f(x: f32[each N]) -> ()", "'each' belongs in a variadic input"},
      {"f(xs: f32[each N]+, z: f32[N]) -> ()",
       "'N' is used for two kinds of dimension; to share it entry by entry, every input that has it must be "
       "a list and say 'each'"},
      {"f(x: f32[N]) -> (y: f32[N]+)",
       "a variadic output needs a variadic input, whose count it takes, or a count of its own: '+(n)'"},
      {"f(x: f32[N]) -> (y: f32[n <= N], z: f32[n + 1])", "the data-dependent size 'n' can only stand alone"},
      {"f(x: csr f32[N]) -> ()", "a csr tensor has two dimensions"},
      {"f(x: f32[N]) -> (y: f32[N] reuses z)", "there is no input 'z'"},
      {"f(x: mut f32[N]) -> (y: f32[N] reuses x)", "an output cannot reuse 'x', which the op writes"},
      {"f(x: f32[N]) -> (y: f32[N] reuses x, z: f32[N] views x)",
       "'y' and 'z' cannot both have the buffer of 'x'"},
      {"f(x: f32[N]) -> (y: f32[?])", "f: its signature has a '?', but it has no inference callback"},
  };
  for (const auto& [signature, expected] : cases) EXPECT_EQ(reason(signature), expected) << signature;
  EXPECT_TRUE(reason("f(x: float32[N]) -> ()").ends_with("or a dtype attribute, got 'float32'"));
}

TEST(Signature, LimitsHoldOnBothSides) {
  const auto nested = [](int depth) {
    return "f(x: f32[" + repeat("(", depth - 1) + "1" + repeat(")", depth - 1) + "]) -> ()";
  };
  EXPECT_EQ(reason(nested(64)), "no error");
  EXPECT_EQ(reason(nested(65)), "an expression may nest 64 levels at most");
  EXPECT_EQ(reason("f(x: f32[1" + repeat("+1", 63) + "]) -> ()"), "no error");
  EXPECT_EQ(reason("f(x: f32[1" + repeat("+1", 64) + "]) -> ()"), "an expression may nest 64 levels at most");

  EXPECT_EQ(reason("f(x: f32[" + repeat("_,", 32) + "]) -> ()"), "no error");
  EXPECT_EQ(reason("f(x: f32[" + repeat("_,", 33) + "]) -> ()"), "a tensor may have 32 dimensions at most");

  std::string inputs;
  for (int i = 0; i < 64; ++i) inputs += "x" + std::to_string(i) + ": f32[],";
  EXPECT_EQ(reason("f(" + inputs + ") -> ()"), "no error");
  EXPECT_EQ(reason("f(" + inputs + "z: f32[]) -> ()"), "an op may have 64 inputs at most");

  EXPECT_EQ(reason("f() -> ()" + repeat(" ", 16384 - 9)), "no error");
  EXPECT_TRUE(
      reason("f() -> ()" + repeat(" ", 16385 - 9)).starts_with("a signature may have 16384 bytes at most"));
}

TEST(Signature, DescribesItsParams) {
  const DlopOp& op = load_op(
      "f(a: T[..., M, K], w: mut T[*S], m: csr f32[M, K]?)\r\n\t-> (y: T[..., M, K] reuses a, s: saved "
      "summed f64[]?)"
      " where T: f32 | f64");
  ASSERT_EQ(op.num_inputs, 3);
  ASSERT_EQ(op.num_outputs, 2);
  EXPECT_STREQ(op.inputs[0]->type, "T[..., M, K]");
  EXPECT_EQ(op.inputs[0]->rank, 2);
  EXPECT_EQ(op.inputs[0]->num_dtypes, 2);
  EXPECT_EQ(op.inputs[1]->flags, DLOP_PARAM_MUT);
  EXPECT_EQ(op.inputs[1]->rank, -1);
  EXPECT_EQ(op.inputs[1]->type_variable, op.inputs[0]->type_variable);
  EXPECT_EQ(op.inputs[2]->format, DLOP_FORMAT_CSR);
  EXPECT_EQ(op.inputs[2]->type_variable, -1);
  EXPECT_EQ(op.outputs[0]->flags, DLOP_PARAM_BATCHED | DLOP_PARAM_REUSES);
  EXPECT_EQ(op.outputs[0]->alias, 0);
  EXPECT_EQ(op.outputs[1]->flags, DLOP_PARAM_SAVED | DLOP_PARAM_SUMMED | DLOP_PARAM_OPTIONAL);
}

TEST(Attributes, DefaultsAndGivenValuesReachTheKernel) {
  std::string seen;
  const DlopOp& op = load_op(
      R"(f(i: int = -3, x: float = 1e-1, b: bool = true, s: str = "a\"b", d: dtype = bf16, js: int[] = [1, -2],
           xs: float[] = [], bs: bool[] = [false, true], ss: str[] = ["p", ""]) -> ())",
      [&](const DlopCall& call) {
        const DlopAttr* a = call.attrs;
        std::ostringstream text;
        text << a[0].as.i << ' ' << a[1].as.f << ' ' << a[2].as.i << ' ' << a[3].as.string << ' '
             << dlop_dtype_name(a[4].as.dtype);
        for (int i = 0; i < a[5].count; ++i) text << " j" << a[5].as.ints[i];
        for (int i = 0; i < a[6].count; ++i) text << " x" << a[6].as.floats[i];
        for (int i = 0; i < a[7].count; ++i) text << " b" << a[7].as.ints[i];
        for (int i = 0; i < a[8].count; ++i) text << " s" << a[8].as.strings[i];
        seen = text.str();
        return DLOP_OK;
      });
  host::BoundCall call(host::Context(), op);
  const std::string defaults = "-3 0.1 1 a\"b bf16 j1 j-2 b0 b1 sp s";
  call.run({}, {});
  EXPECT_EQ(seen, defaults);

  call.rebind({host::attr(nullptr, 7), host::attr("x", 2), host::attr("s", std::string(40, 'z').c_str()),
               host::attr("xs", Sizes{4, 5}), host::attr("js", std::vector<double>{}), host::attr("d", f64),
               host::attr("ss", std::vector{"q"}), host::attr("b", false)});
  call.run({}, {});
  EXPECT_EQ(seen, "7 2 0 " + std::string(40, 'z') + " f64 x4 x5 b0 b1 sq");

  call.rebind({});
  call.run({}, {});
  EXPECT_EQ(seen, defaults);
}

TEST(Attributes, BadOnesAreRefusedAndTheOldOnesStay) {
  double seen = 0;
  const DlopOp& op = load_op(
      R"(f(p: float, k: int = 1, mode: str = "sum", to: dtype = f32) -> ()
         where 0 <= p < 1, k >= 1, mode: "sum" | "mean", to: f32 | i32)",
      [&](const DlopCall& call) {
        seen = call.attrs[0].as.f;
        return DLOP_OK;
      });
  const DlopAttr p = host::attr("p", 0.25);
  host::BoundCall call(host::Context(), op, {p});
  const auto refused = [&](std::vector<DlopAttr> attrs) { return error_of([&] { call.rebind(attrs); }); };
  EXPECT_EQ(refused({}), "f: attribute 'p' is missing; it must be float");
  EXPECT_EQ(refused({p, p}), "f: attribute 'p' is given twice");
  EXPECT_EQ(refused({host::attr("q", 1)}), "f: it has no attribute \"q\"; it has: p, k, mode, to");
  EXPECT_EQ(refused({p, host::attr("k", 1.5)}), "f: attribute 'k' must be int; got float 1.5");
  EXPECT_EQ(refused({host::attr("p", 1)}), "f: 0 <= p < 1 must hold; got 'p' = 1");
  EXPECT_EQ(refused({host::attr("p", __builtin_nan(""))}), "f: 0 <= p < 1 must hold; got 'p' = nan");
  EXPECT_EQ(refused({p, host::attr("k", 0)}), "f: k >= 1 must hold; got 'k' = 0");
  EXPECT_EQ(refused({p, host::attr("mode", "max")}),
            R"(f: attribute 'mode' must be "sum" or "mean"; got "max")");
  EXPECT_EQ(refused({p, host::attr("to", f64)}), "f: attribute 'to' must be f32 or i32; got f64");
  call.run({}, {});
  EXPECT_EQ(seen, 0.25);
}

// Whatever becomes of a good signature, it is loaded or refused, and a loaded one can be asked for shapes.
TEST(Signature, MutationsNeverCrash) {
  const std::string seeds[] = {
      "f(x: T[..., N, C], w: T[O, C / g]?, s: int[] = [1], g: int = 1) -> (y: T[..., N / s[0]] reuses x) "
      "where C % g == 0",
      "f(xs: T[*A, each N @ a, *B]+, a: int = 0) -> (y: T[*A, sum(N), *B], z: i64[n <= prod(A)]?, ys: "
      "T[N]+)"};
  const std::string pieces[] = {"*", "...", "?", "+",   "N", "A", "a", "s",
                                ",", "]",   "[", "@ 0", "-", "0", "_", " "};
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  const DlopDim dims[] = {2, DLOP_DIM_SYMBOL(0), 4};
  int loaded = 0;
  for (int round = 0; round < 1500; ++round) {
    std::string text = seeds[round % 2];
    text.replace(random() % text.size(), random() % 3, pieces[random() % std::size(pieces)]);
    const std::string outcome = error_of([&] {
      const DlopOp& op = load_op(text);
      ++loaded;
      host::BoundCall(host::Context(), op).infer({{dims, 3, f32}}, 1);
    });
    EXPECT_EQ(outcome.find("unknown type"), std::string::npos) << text;
  }
  EXPECT_GT(loaded, 50);
}

}  // namespace
