#include <gtest/gtest.h>

#include "shortage.h"
#include "stepping.h"

namespace {

// A chain that has a fused GEMM, a run of elementwise ops, a branch and a join.
struct OutOfMemoryInAPipeline : testing::Test {
  static void make_scarce(Step& step) {
    step.allocate = [](void*, int32_t, DLTensor* tensor) { return allocate_scarce(tensor); };
    step.release = nullptr;
  }

  // A step that fails may have added to `other` already, so each try starts afresh.
  DlopError* forward(const host::Pipeline& pipeline, const Step& step) {
    std::ranges::fill(other.values, 10);
    return dlop_pipeline_forward(pipeline.get(), &step, &result);
  }

  // y = 10 + 2 * relu(relu(x @ weight.T + bias))
  void expect_outputs() const { EXPECT_EQ(elements(result->outputs[0]), (Floats{22, 10})); }

  const DlopAttr twice = host::attr("scale", 2.0);
  const std::vector<DlopStage> stages{standard("make_extra_output"),
                                      standard("linear", 1 << 2),
                                      standard("bias"),
                                      standard("relu"),
                                      standard("relu"),
                                      standard("scale", 0, &twice),
                                      standard("add_in_place")};
  const Array x{{1, 2}, {1, 2}};
  const Array weight{{2, 2}, {1, 2, 3, -4}};
  const Array bias{{2}, {1, 1}};
  Array other{{1, 2}};
  const std::vector<const DlopTensor*> inputs{&x, &weight, &bias, &other};
  const DlopStepResult* result = nullptr;
};

TEST_F(OutOfMemoryInAPipeline, Construction) {
  fail_each_allocation([&](const host::Context& context, const Attempt& attempt) {
    DlopPipeline* pipeline = nullptr;
    const bool made = attempt(
        [&] { return dlop_pipeline_create(context.get(), stages.data(), std::ssize(stages), 0, &pipeline); });
    EXPECT_EQ(made, pipeline != nullptr);
    dlop_pipeline_free(pipeline);
  });
}

TEST_F(OutOfMemoryInAPipeline, Planning) {
  const Step step(inputs);
  const std::string expected = host::Pipeline(host::Context(), stages).plan(&step).text;
  fail_each_allocation([&](const host::Context& context, const Attempt& attempt) {
    const host::Pipeline pipeline(context, stages);
    const DlopPlan* plan = nullptr;
    if (!attempt([&] { return dlop_pipeline_plan(pipeline.get(), &step, &plan); })) return;
    EXPECT_EQ(plan->text, expected);
  });
}

TEST_F(OutOfMemoryInAPipeline, Forward) {
  fail_each_allocation([&](const host::Context& context, const Attempt& attempt) {
    host::Pipeline pipeline(context, stages);
    Step step(inputs);
    make_scarce(step);
    pipeline.plan(&step);
    if (attempt([&] { return forward(pipeline, step); })) expect_outputs();
  });
}

TEST_F(OutOfMemoryInAPipeline, Backward) {
  const Array grad_y({1, 2}, {1, 1});
  fail_each_allocation([&](const host::Context& context, const Attempt& attempt) {
    const host::Pipeline pipeline(context, stages);
    const Step first(inputs);
    host::check(forward(pipeline, first));
    Step step(inputs);
    step.follow(*result, {&grad_y, nullptr});
    make_scarce(step);
    if (!attempt([&] { return dlop_pipeline_backward(pipeline.get(), &step, &result); })) return;
    EXPECT_EQ(elements(result->outputs[0]), (Floats{2, 4}));
    EXPECT_EQ(elements(result->outputs[1]), (Floats{2, 4, 0, 0}));
    EXPECT_EQ(elements(result->outputs[2]), (Floats{2, 0}));
  });
}

}  // namespace
