#include "outputs.h"

namespace dlop::python {
namespace {

const char* first_byte(const DLTensor& tensor) {
  return static_cast<const char*>(tensor.data) + tensor.byte_offset;
}

}  // namespace

void Outputs::prepare(DlopArguments& arguments, BoundCall& call, const DlopOp& op, rules::Params params,
                      int count, std::span<Operand* const> operands) {
  call_ = &call;
  op_ = &op;
  params_ = params;
  count_ = count;
  operands_ = operands;
  arguments.allocate = allocate;
  arguments.allocate_context = this;
  const Operand* like = model(false);
  call.allow_any_order(like == nullptr || like->kind->takes_strides());
}

void Outputs::clear() {
  allocations_.clear();
  cursor_ = 0;
  failure_.reset();
}

// The operand whose type a result takes: the first, but one of its own format before another, and a
// plain array before a Constant or a scalar.
const Operand* Outputs::model(bool sparse) const {
  const Operand* best = nullptr;
  int best_score = -1;
  for (const Operand* operand : operands_) {
    const int score = (operand->is_sparse() == sparse ? 2 : 0) + (operand->constant == nullptr ? 1 : 0) +
                      (operand->scalar ? 0 : 4);
    if (score > best_score) {
      best = operand;
      best_score = score;
    }
    if (score == 7) break;
  }
  return best;
}

DlopStatus Outputs::allocate(void* context, int32_t output, DlopPart part, DLTensor* tensor) noexcept {
  auto& self = *static_cast<Outputs*>(context);
  const BoundCall::Callback gil(*self.call_);
  try {
    const Operand* like = self.model(part != DLOP_PART_DENSE);
    nb::object array = like != nullptr ? like->kind->allocate(*tensor, like->values().array)
                                       : numpy_kind().allocate(*tensor, {});
    self.allocations_.push_back({static_cast<size_t>(output), part, std::move(array)});
    return DLOP_OK;
  } catch (nb::python_error& error) {
    self.failure_.emplace(std::move(error));
    self.failed_index_ = output;
    return DLOP_FAILED;
  } catch (const std::bad_alloc&) {
    return DLOP_OUT_OF_MEMORY;
  }
}

void Outputs::raise(DlopError* error) const {
  if (!failure_) python::raise(error);
  dlop_error_free(error);
  blame(*failure_, op_->name, rules::param_at(params_, failed_index_, count_).name);
}

nb::object Outputs::take_part(size_t index, DlopPart part) {
  for (size_t tried = 0; tried < allocations_.size(); ++tried, ++cursor_) {
    if (cursor_ == allocations_.size()) cursor_ = 0;
    Allocation& allocation = allocations_[cursor_];
    if (allocation.index != index || allocation.part != part) continue;
    const Operand* like = model(part != DLOP_PART_DENSE);
    if (like == nullptr) return std::move(allocation.array);
    return like->kind->publish(std::move(allocation.array), like->values().array);
  }
  return {};
}

nb::object Outputs::view(const DLTensor& tensor, const Operand* base) const {
  for (auto next = operands_.begin(); base == nullptr && next != operands_.end(); ++next) {
    const DLTensor& dl = (*next)->tensor.dl;
    if (first_byte(dl) == first_byte(tensor) && size_in_bytes(dl) == size_in_bytes(tensor)) base = *next;
  }
  if (base == nullptr) refuse("lies in no memory that the call was given");
  if (base->constant == nullptr) return base->kind->publish(base->kind->alias(*base, tensor), base->array);

  // A view would let its holder change the Constant.
  Operand copy;
  copy.view(imported("dlop._core.arrays", "private_copy")(base->array), Access::kRead);
  DLTensor moved = tensor;
  moved.data = const_cast<char*>(first_byte(copy.tensor.dl));
  return view(moved, &copy);
}

nb::object Outputs::take(size_t index, const DlopTensor& tensor, const Operand* base) {
  try {
    if (tensor.format == DLOP_FORMAT_DENSE) {
      nb::object array = take_part(index, DLOP_PART_DENSE);
      return array.is_valid() ? std::move(array) : view(tensor.dl, base);
    }
    const nb::object values = take_part(index, DLOP_PART_VALUES);
    const nb::object indices = take_part(index, DLOP_PART_INDICES);
    if (tensor.format == DLOP_FORMAT_ROW_SPARSE) {
      return imported("dlop._core.sparse", "RowSparse")(indices, values, shape_tuple(tensor.dl));
    }
    const Operand* like = model(true);
    return imported("dlop._core.sparse", "join_csr")(shape_tuple(tensor.dl), values, indices,
                                                     take_part(index, DLOP_PART_INDPTR),
                                                     like != nullptr ? like->array : nb::none());
  } catch (const nb::python_error& error) {
    blame(error, op_->name, rules::param_at(params_, index, count_).name);
  }
}

}  // namespace dlop::python
