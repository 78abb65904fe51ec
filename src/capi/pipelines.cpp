#include "capi/boundary.h"
#include "fuser/pipeline.h"

using namespace dlop::impl;

struct DlopPipeline final : fuser::Pipeline {
  using Pipeline::Pipeline;
};

DlopError* dlop_pipeline_create(DlopContext* context, const DlopStage* stages, int32_t num_stages,
                                uint32_t flags, DlopPipeline** pipeline) {
  return guarded([&] {
    required(pipeline, "pipeline") = nullptr;
    *pipeline = new DlopPipeline(required(context, "context").shared, stages, num_stages, flags);
  });
}

void dlop_pipeline_free(DlopPipeline* pipeline) { delete pipeline; }

DlopError* dlop_pipeline_rebind(DlopPipeline* pipeline, int32_t stage, const DlopAttr* attrs,
                                int32_t num_attrs) {
  return guarded([&] { required(pipeline, "pipeline").rebind(stage, attrs, num_attrs); });
}

DlopError* dlop_pipeline_forward(DlopPipeline* pipeline, const DlopStep* step,
                                 const DlopStepResult** result) {
  return guarded([&] {
    required(result, "result") = nullptr;
    *result = &required(pipeline, "pipeline").forward(required(step, "step"));
  });
}

DlopError* dlop_pipeline_backward(DlopPipeline* pipeline, const DlopStep* step,
                                  const DlopStepResult** result) {
  return guarded([&] {
    required(result, "result") = nullptr;
    *result = &required(pipeline, "pipeline").backward(required(step, "step"));
  });
}

DlopError* dlop_pipeline_plan(DlopPipeline* pipeline, const DlopStep* step, const DlopPlan** plan) {
  return guarded([&] {
    required(plan, "plan") = nullptr;
    *plan = &required(pipeline, "pipeline").describe_plan(step);
  });
}
