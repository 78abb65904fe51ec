// Pipelines through host.h. tests/python/nn compares their values with PyTorch's; these count their work.
#include <dlop/plugin/fusion.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "stepping.h"

namespace {

constexpr uint64_t kNoBias = 1 << 2;

// A context that notes the beta and the activation of each GEMM, and where it writes.
class Pipelines : public testing::Test {
 protected:
  static DlopStatus note(void* self, DlopOpResource* /*resource*/, const DlopGemm* gemm) {
    auto& test = *static_cast<Pipelines*>(self);
    test.betas.push_back(gemm->beta);
    test.targets.push_back(gemm->c->data);
    test.activation = gemm->activation;
    return DLOP_UNSUPPORTED;
  }

  std::vector<double> betas;
  std::vector<void*> targets;
  DlopActivation activation = DLOP_ACTIVATION_NONE;
  const DlopServices services{.struct_size = sizeof(DlopServices), .user = this, .gemm = note};
  const host::Context context{&services};

  Array x{{1, 2}, {1, 2}};
  Array weight{{2, 2}, {1, 2, 3, -4}};
  Array other{{1, 2}, {10, 20}};
  Array grad_y{{1, 2}, {1, 1}};
  Array grad_extra{{1, 2}, {100, 200}};
  const std::vector<DlopStage> branching{standard("make_extra_output"), standard("linear", kNoBias),
                                         standard("add_in_place")};
};

TEST_F(Pipelines, BothSumsAreGemmsWithBetaOne) {
  host::Pipeline pipeline(context, branching);
  const Step forward({&x, &weight, &other});
  const DlopStepResult& result = pipeline.forward(forward);
  EXPECT_EQ(betas, std::vector<double>{1});
  EXPECT_EQ(targets[0], other.dl.data);
  EXPECT_EQ(other.values, (Floats{15, 15}));
  EXPECT_EQ(std::pair(result.outputs[0].buffer, result.outputs[1].buffer), std::pair(2, 0));
  EXPECT_EQ(forward.allocations, 0);

  Step backward({&x, &weight, &other});
  backward.follow(result, {&grad_y, &grad_extra}, /*donate=*/true);
  const DlopStepResult& gradients = pipeline.backward(backward);
  EXPECT_EQ(betas.size(), 3);
  EXPECT_EQ(betas[std::ranges::find(targets, grad_extra.dl.data) - targets.begin()], 1);
  EXPECT_EQ(grad_extra.values, (Floats{104, 198}));
  EXPECT_EQ(gradients.outputs[0].tensor->data, grad_extra.dl.data);
  EXPECT_EQ(elements(gradients.outputs[1]), (Floats{1, 2, 1, 2}));
  EXPECT_EQ(gradients.outputs[2].tensor->data, grad_y.dl.data);
  EXPECT_EQ(backward.allocations, 1);
}

TEST_F(Pipelines, AGradientThatIsNotDonatedIsCopiedFirst) {
  host::Pipeline pipeline(context, branching);
  const Step forward({&x, &weight, &other});
  Step backward({&x, &weight, &other});
  backward.follow(pipeline.forward(forward), {&grad_y, &grad_extra});
  EXPECT_EQ(elements(pipeline.backward(backward).outputs[0]), (Floats{104, 198}));
  EXPECT_EQ(grad_extra.values, (Floats{100, 200}));
  EXPECT_EQ(std::ranges::count(betas, 1), 2);
}

TEST_F(Pipelines, UnfusedTheSumsAreOpsOfTheirOwn) {
  host::Pipeline pipeline(context, branching, DLOP_PIPELINE_UNFUSED);
  const Step forward({&x, &weight, &other});
  Step backward({&x, &weight, &other});
  backward.follow(pipeline.forward(forward), {&grad_y, &grad_extra});
  EXPECT_EQ(elements(pipeline.backward(backward).outputs[0]), (Floats{104, 198}));
  EXPECT_EQ(other.values, (Floats{15, 15}));
  EXPECT_EQ(betas, (std::vector<double>{0, 0, 0}));
}

TEST_F(Pipelines, BiasAndActivationAreTheGemmsEpilogue) {
  host::Pipeline pipeline(context, {standard("linear", kNoBias), standard("bias"), standard("relu")});
  const Array bias({2}, {1, 1});
  const Step forward({&x, &weight, &bias});
  const DlopStepResult& result = pipeline.forward(forward);
  EXPECT_EQ(elements(result.outputs[0]), (Floats{6, 0}));
  EXPECT_EQ(targets, std::vector<void*>{result.outputs[0].tensor->data});
  EXPECT_EQ(activation, DLOP_ACTIVATION_RELU);
  EXPECT_EQ(forward.allocations, 1);
}

TEST_F(Pipelines, HintsReuseBuffersThatNothingElseNeeds) {
  const DlopAttr twice = host::attr("scale", 2.0);
  const std::vector stages{standard("scale", 0, &twice), standard("relu"), standard("scale", 0, &twice)};
  host::Pipeline pipeline(context, stages, DLOP_PIPELINE_UNFUSED);
  for (const bool training : {false, true}) {
    const Step step({&x}, training);
    EXPECT_EQ(elements(pipeline.forward(step).outputs[0]), (Floats{4, 8}));
    EXPECT_EQ(step.allocations, training ? 2 : 1);  // the backward needs ReLU's result
    EXPECT_EQ(x.values, (Floats{1, 2}));
  }
}

TEST_F(Pipelines, ABufferGoesBackAfterItsLastUse) {
  const DlopStage linear = standard("linear", kNoBias);
  host::Pipeline pipeline(context, {linear, linear, linear});
  const Step step({&x, &weight, &weight, &weight}, /*wants_gradients=*/false);
  const int32_t buffer = pipeline.forward(step).outputs[0].buffer;
  EXPECT_EQ(step.allocations, 3);
  EXPECT_EQ(step.buffers.size(), 1);
  EXPECT_TRUE(step.buffers.contains(buffer));
}

TEST_F(Pipelines, AWarmStepAllocatesNothingOfItsOwn) {
  host::Pipeline pipeline(host::Context(), branching);
  const Step step({&x, &weight, &other});
  pipeline.forward(step);
  pipeline.forward(step);
  EXPECT_EQ(allocations_outside_onednn([&] { pipeline.forward(step); }), 0);
}

TEST_F(Pipelines, OnlyANewConfigurationMakesAPlan) {
  host::Pipeline pipeline(context, {standard("linear", kNoBias)});
  const Array taller({3, 2});
  std::vector<int64_t> serials;
  for (const auto& [input, training] :
       {std::pair<const Array*, bool>{&x, true}, {&taller, true}, {&x, false}, {&x, true}}) {
    pipeline.forward(Step({input, &weight}, training));
    serials.push_back(pipeline.plan().serial);
  }
  EXPECT_EQ(serials, (Sizes{0, 0, 1, 0}));
  EXPECT_STREQ(pipeline.plan().text, "forward\n  dlop.linear\nbackward\n  dlop.linear_backward\n");
}

TEST_F(Pipelines, ARefusedStepWritesNothing) {
  host::Pipeline pipeline(context, {standard("add_in_place"), standard("linear", kNoBias)});
  const Array narrow({2, 1});
  EXPECT_EQ(error_of([&] { pipeline.forward(Step({&x, &other, &narrow})); }),
            "linear (stage 1): 'weight' must be f32[N, K=2], since 'x' is f32[1, 2]; got f32[2, 1]");
  const Borrowed missing(nullptr, {2, 2});
  EXPECT_EQ(error_of([&] { pipeline.forward(Step({&x, &other, &missing})); }),
            "'weight' of linear (stage 1) is f32[2, 2], but its data is null");
  EXPECT_EQ(error_of([&] { pipeline.forward(Step({&x, &other})); }), "the step must have 3 inputs; got 2");
  EXPECT_EQ(other.values, (Floats{10, 20}));

  const Step forward({&x, &other, &weight});
  Step backward({&x, &other, &weight});
  backward.follow(pipeline.forward(forward), {&narrow});
  EXPECT_EQ(error_of([&] { pipeline.backward(backward); }),
            "the gradient of output 0 must be f32[1, 2]; got f32[2, 1]");
}

TEST_F(Pipelines, StagesAreCheckedAtConstruction) {
  const auto error_for = [&](const std::vector<DlopStage>& stages) {
    return error_of([&] { const host::Pipeline pipeline(context, stages); });
  };
  const DlopStage sparse{sizeof sparse, &load_op("f(a: csr f32[M, K]) -> (y: f32[M])")};
  EXPECT_EQ(error_for({standard("relu"), sparse}),
            "f (stage 1): it cannot be in a pipeline, since it has a sparse tensor");
  EXPECT_EQ(error_for({standard("scale")}),
            "scale (stage 0): attribute 'scale' is missing; it must be float");
  EXPECT_EQ(error_for({standard("linear", 2)}),
            "linear (stage 0): only an optional input after the first may be absent; got input 1");
  EXPECT_EQ(error_for(std::vector(4097, standard("relu"))),
            "a pipeline must have a list of 1 to 4096 stages; got 4097");
}

TEST_F(Pipelines, ANewerHeadersFlagIsUnsupported) {
  const DlopStage stage = standard("relu");
  DlopPipeline* made = nullptr;
  DlopError* error = dlop_pipeline_create(context.get(), &stage, 1, 4, &made);
  EXPECT_EQ(dlop_error_status(error), DLOP_UNSUPPORTED);
  EXPECT_EQ(error_of([&] { host::check(error); }), "unknown pipeline flags 0x4");
}

TEST_F(Pipelines, OutputsAreRowMajorUnlessAnyOrderIsAllowed) {
  const Borrowed transposed(weight.dl.data, {2, 2}, {1, 2});
  for (const uint32_t flags : {0, +DLOP_PIPELINE_ANY_ORDER}) {
    host::Pipeline pipeline(context, {standard("relu"), standard("relu")}, flags | DLOP_PIPELINE_UNFUSED);
    const Step step({&transposed}, /*wants_gradients=*/false);
    const DlopStepTensor y = pipeline.forward(step).outputs[0];
    EXPECT_EQ(elements(y), (Floats{1, 3, 2, 0}));
    EXPECT_EQ(y.tensor->strides[0], flags == 0 ? 2 : 1);
    EXPECT_EQ(step.allocations, 1);
  }
}

TEST_F(Pipelines, NewAttributesKeepThePlan) {
  const DlopAttr twice = host::attr("scale", 2.0);
  host::Pipeline pipeline(context, {standard("relu"), standard("scale", 0, &twice)});
  for (const float scale : {2.0F, 3.0F, -1.0F}) {
    pipeline.rebind(1, {host::attr("scale", double{scale})});
    const Step forward({&x});
    const DlopStepResult& result = pipeline.forward(forward);
    EXPECT_EQ(elements(result.outputs[0]), (Floats{scale, 2 * scale}));
    Step backward({&x});
    backward.follow(result, {&grad_y});
    EXPECT_EQ(elements(pipeline.backward(backward).outputs[0]), (Floats{scale, scale}));
    EXPECT_EQ(pipeline.plan().serial, 0);
  }
  EXPECT_EQ(error_of([&] { pipeline.rebind(2, {twice}); }), "'stage' must be from 0 to 1; got 2");
  EXPECT_EQ(error_of([&] { pipeline.rebind(0, {twice}); }),
            "relu (stage 0): it takes no attributes; got \"scale\"");
}

TEST_F(Pipelines, TheLongestPipelineRuns) {
  host::Pipeline pipeline(context, std::vector(4096, standard("relu")));
  const Step step({&weight}, /*wants_gradients=*/false);
  EXPECT_EQ(elements(pipeline.forward(step).outputs[0]), (Floats{1, 2, 3, 0}));
}

TEST(Fusions, AMalformedChainFailsTheLoad) {
  const auto error_for = [](const char* chain) {
    static std::deque<DlopFusion> kept;
    const DlopExtension extension{DLOP_FUSION, DLOP_FUSION_VERSION,
                                  &kept.emplace_back(DlopFusion{sizeof(DlopFusion), chain})};
    ScriptedOp op{"f(x: f32[N]) -> (y: f32[N])"};
    op.extra.extensions = &extension;
    op.extra.num_extensions = 1;
    return load_error_of(entry_of({op}));
  };
  EXPECT_EQ(error_for("a.b c"), "f: the chain that it fuses must name each op as \"library.op\"; got \"c\"");
  EXPECT_EQ(error_for("a.b"), "f: the chain that it fuses must have 2 to 16 ops; got \"a.b\"");
  EXPECT_EQ(error_for(nullptr), "f: a fusion, or its chain, is null");
}

}  // namespace
