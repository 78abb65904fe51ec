// Steps of a pipeline for tests, on f32 tensors.
#pragma once

#include <map>

#include "array.h"
#include "script.h"

// A standard op, with attributes that outlast the call.
DlopStage standard(const char* op, uint64_t absent = 0, const DlopAttr* attr = nullptr);

// A step whose new buffers are allocated here, and freed when the pipeline releases them.
class Step : public DlopStep {
 public:
  explicit Step(std::vector<const DlopTensor*> ins, bool wants_gradients = true);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  // Makes this the backward of the step that gave `result`, whose buffers must still be there.
  void follow(const DlopStepResult& result, std::vector<const DlopTensor*> grads, bool donate = false);

  std::map<int32_t, Floats> buffers;
  int allocations = 0;

 private:
  std::vector<const DlopTensor*> ins_;
  std::vector<uint8_t> wanted_;
  std::vector<const DlopTensor*> grads_;
  std::vector<uint8_t> donated_;
  std::deque<Borrowed> kept_;
  std::vector<const DlopTensor*> saved_;
  DlopRandomKey key_{};
};

Floats elements(const DlopStepTensor& result);
