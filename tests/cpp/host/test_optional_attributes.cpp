#include <gtest/gtest.h>

#include "array.h"
#include "script.h"

namespace {

// Its output is `lo`, or -1 if that is None.
DlopStatus lower_bound(const DlopCall& call) {
  element(call.outputs[0], 0) = call.attrs[0].type == 0 ? -1 : static_cast<float>(call.attrs[0].as.f);
  return DLOP_OK;
}

TEST(OptionalAttributes, MayBecomeNoneAndAValueBetweenRuns) {
  host::BoundCall call(host::Context(),
                       load_op("f(lo: float? = 3, k: int = 1) -> (y: f32[]) where lo > 0", lower_bound));
  Array y({});
  const auto with = [&](const DlopAttr& attr) {
    call.rebind({attr});
    call.run({}, {&y});
    return y.values[0];
  };
  EXPECT_EQ(with(host::attr("k", 2)), 3);
  EXPECT_EQ(with(host::attr("lo", std::nullopt)), -1);
  EXPECT_EQ(with(host::attr("lo", std::optional(2))), 2);
  EXPECT_EQ(with(host::attr("lo", std::optional<double>())), -1);
  EXPECT_EQ(error_of([&] { with(host::attr("lo", 0.0)); }), "f: lo > 0 must hold; got 'lo' = 0");
  EXPECT_EQ(error_of([&] { with(host::attr("k", std::nullopt)); }), "f: attribute 'k' must be int; got None");
  call.rebind({host::attr("lo", 5)});
  call.run_again({y.values.data()});
  EXPECT_EQ(y.values[0], 5);
}

TEST(OptionalAttributes, AreDescribed) {
  const DlopOp& op = load_op("f(x: f32[N], lo: float?, n: int, parts: int) -> (ys: f32[n]+(parts))");
  EXPECT_EQ(op.attrs[0]->default_value->type, 0);
  EXPECT_EQ(op.attrs[0]->flags, DLOP_ATTR_PARAM_OPTIONAL);
  EXPECT_EQ(op.attrs[1]->flags, DLOP_ATTR_PARAM_SIZE);
  EXPECT_EQ(op.attrs[2]->flags, DLOP_ATTR_PARAM_FIXED);
}

}  // namespace
