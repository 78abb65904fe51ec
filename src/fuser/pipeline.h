#pragma once

#include <list>

#include "fuser/executor.h"

namespace dlop::impl::fuser {

// What host.h calls a pipeline. Work is done as early as it can be: the graph and the fusions that could
// apply at construction, the plan once for each Configuration, and the binding when shapes change.
class Pipeline {
 public:
  Pipeline(std::shared_ptr<Context> context, const DlopStage* stages, int32_t count, uint32_t flags);

  void rebind(int32_t stage, const DlopAttr* attrs, int32_t num_attrs);
  const DlopStepResult& forward(const DlopStep& given);
  const DlopStepResult& backward(const DlopStep& given);
  const DlopPlan& describe_plan(const DlopStep* given);

 private:
  struct Planned {
    Planned(const Pipeline& owner, Configuration configuration);
    Plan plan;
    Binding binding;
    int64_t serial;
  };

  Planned& plan_for(const DlopStep& step);
  void check_memory(const DlopTensor& tensor, std::string_view name) const;
  void check_written(const DlopStep& step) const;
  void check_backward(const DlopStep& step, const Planned& planned) const;
  void shield_from_writes();
  const DlopStepResult& finish(const Program& program, size_t num_outputs, const DlopRandomKey& key);

  const std::shared_ptr<Context> context_;
  Graph graph_;
  std::optional<Matcher> matcher_;
  std::vector<Value> written_;
  std::list<Planned> plans_;  // the latest first
  int64_t plans_made_ = 0;
  Configuration asked_;

  Resource resource_;
  Executor executor_;
  std::vector<DlopStepTensor> tensors_;
  DlopStepResult result_{};
  std::string text_;
  std::vector<DlopStepSource> sources_;
  DlopPlan described_{};
};

}  // namespace dlop::impl::fuser
