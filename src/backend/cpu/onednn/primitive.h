// What the plans that use oneDNN share.
#pragma once

#include <oneapi/dnnl/dnnl.hpp>

#include "backend/backend.h"

namespace dlop::impl::cpu {

using Layout = dnnl::memory::desc;

const dnnl::engine& engine();
dnnl::memory::data_type onednn_type(DLDataType dtype);

// oneDNN takes its number of threads from OpenMP's setting for this thread, which PyTorch shares.
class ThreadScope {
 public:
  explicit ThreadScope(int threads);
  ThreadScope(const ThreadScope&) = delete;
  ThreadScope& operator=(const ThreadScope&) = delete;
  ~ThreadScope();

 private:
  int before_;
  bool changed_;
};

// Whether a primitive may end with this activation. oneDNN's ReLU turns NaN into 0.
inline bool can_fuse(DlopActivation activation) { return activation != DLOP_ACTIVATION_RELU; }

// A scratchpad of ours, and these steps after the product: adding to the output, then the activation.
dnnl::primitive_attr attributes(bool accumulate = false, DlopActivation activation = DLOP_ACTIVATION_NONE);

// Whether oneDNN has more for this than its reference code, which is hundreds of times slower.
bool is_fast(const dnnl::primitive_desc_base& description);

// A primitive with its memory objects, so that running it only sets pointers.
class Primitive {
 public:
  struct Argument {
    int role;       // DNNL_ARG_*
    Layout layout;  // empty for one that is not used
  };
  Primitive(const dnnl::primitive_desc_base& description, std::initializer_list<Argument> arguments);

  // Null if the primitive needs none.
  void* take_scratchpad(Launch& launch) const;
  // `data` is in the order of the constructor's arguments.
  void run(void* scratchpad, std::initializer_list<void*> data);

 private:
  dnnl::primitive primitive_;
  dnnl::stream stream_;
  size_t scratchpad_bytes_;
  std::vector<dnnl::memory> memories_;  // the scratchpad's is last; empty where not used
  std::vector<dnnl_exec_arg_t> used_;
};

}  // namespace dlop::impl::cpu
