#pragma once

#include "attributes.h"
#include "outputs.h"

namespace dlop::python {

// Tensors in the order of a signature, variadic ones spread out. An absent one is null.
struct TensorList {
  void add(Operand* operand);
  void clear();
  int32_t size() const { return static_cast<int32_t>(tensors.size()); }

  std::vector<Operand*> operands;
  std::vector<const DlopTensor*> tensors;
};

// The memory of a call, which is kept so that a warm call allocates nothing.
struct CallMemory {
  std::vector<std::unique_ptr<Operand>> store;
  std::vector<Operand*> operands;  // those of `store` that are in use
  TensorList inputs;
  TensorList copies;  // the inputs, with a copy in place of each that the op writes
  TensorList outputs;
  TensorList output_grads;
  Attributes attributes;
  Outputs made;
  std::unique_ptr<CallMemory> next_idle;
};

// One call of an op from Python. Give it the arguments, and then run it in one direction.
class Call {
 public:
  Call(const DlopOp& op, BoundCallPool& pool);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  // `values` has an entry for each input and then each attribute, which is null if it was left out. `mut`
  // inputs are only read unless the call `writes`.
  void read_arguments(PyObject* const* values, bool writes = true);
  void read_out(nb::handle out);
  void read_key(nb::handle key);
  void set_key(const DlopRandomKey& key) { key_ = key; }
  // As many as `count_output_grads` says.
  void read_output_grads(PyObject* const* values);

  // The name of an argument through which a framework is recording derivatives, or null. Such a call
  // must not be run.
  const char* tracked() const { return tracked_; }
  bool has_required_inputs() const;
  bool has_kind(const ArrayKind& kind) const;
  // Whether all its tensors are PyTorch's, and dlop.torch.freeze has marked one.
  bool reads_frozen() const;
  bool is_on_device() const { return on_device_ != nullptr; }

  nb::object forward();
  nb::object backward();
  // All that a forward gives, as a wiring counts it. It writes to copies of the `mut` inputs.
  nb::object results();

 private:
  void add(TensorList& list, nb::handle value, const char* name, Access access);
  void add_all(TensorList& list, const DlopParam& param, nb::handle value, const char* name, Access access,
               bool like_inputs);
  PyObject* const* add_visible(TensorList& list, PyObject* const* values, const char* name, Access access);
  void join_queue(const Operand& operand);
  int num_outputs() const;

  void bind();
  DlopArguments arguments(const TensorList& inputs, const TensorList& outputs) const;
  DlopError* run(const DlopArguments& forward, const DlopArguments* gradients, uint64_t fingerprint);
  const DlopResult& run_forward(const TensorList& inputs, bool keep_saved);
  void mark_written(const TensorList& inputs);
  nb::object output(const TensorList& inputs, const DlopResult& result, size_t index);
  void recompute_results();

  const DlopOp& op_;
  BoundCallPool* pool_;
  std::unique_ptr<CallMemory> memory_;
  std::unique_ptr<BoundCall> bound_;
  std::optional<DlopRandomKey> key_;
  const Operand* largest_constant_ = nullptr;
  const Operand* on_device_ = nullptr;  // the first that is not on the CPU
  Queue queue_;
  const char* tracked_ = nullptr;
  const char* first_list_ = nullptr;
  size_t list_length_ = 0;  // of the inputs' lists
  uint64_t fingerprint_ = 0;
};

// The number of outputs that users see.
int count_visible_outputs(const DlopOp& op);
// The number of gradients that vjp takes: of those, and then of the writes that the backward goes through.
int count_output_grads(const DlopOp& op);

}  // namespace dlop::python
