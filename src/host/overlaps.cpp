// The part of CallLayout that finds tensors which share memory with one that the op writes.
#include "host/call_layout.h"

namespace dlop::impl {
namespace {

uintptr_t begin_of(const Slot* slot) {
  return reinterpret_cast<uintptr_t>(slot->given.data) + slot->span.begin;
}
uintptr_t end_of(const Slot* slot) { return reinterpret_cast<uintptr_t>(slot->given.data) + slot->span.end; }

}  // namespace

bool CallLayout::overlaps_written(const DLTensor& tensor) const {
  return std::ranges::any_of(written_, [&](const Slot* slot) { return may_overlap(slot->given, tensor); });
}

// A sweep in the order of addresses, which lists of tensors mostly keep from call to call.
bool CallLayout::stage_overlaps() {
  if (!std::ranges::is_sorted(filled_, {}, begin_of)) std::ranges::sort(filled_, {}, begin_of);
  reaching_.clear();
  for (auto own = filled_.begin(); own != filled_.end(); ++own) {
    Slot* slot = *own;
    if (!slot->written) {
      reaching_.push_back(slot);
      continue;
    }
    for (auto next = own + 1; next != filled_.end() && begin_of(*next) < end_of(slot); ++next)
      settle(*slot, **next);
    std::erase_if(reaching_, [&](const Slot* earlier) { return end_of(earlier) <= begin_of(slot); });
    for (Slot* earlier : reaching_) settle(*slot, *earlier);
  }
  return staged_for_overlap_;
}

void CallLayout::settle(Slot& written, Slot& other) {
  if (!may_overlap(written.given, other.given)) return;
  const Slot& input = written.is_output ? other : written;
  const Slot& output = written.is_output ? written : other;
  const bool declared = !input.is_output && output.is_output && output.spec->alias >= 0 &&
                        input.spec == &form_->parsed->inputs[output.spec->alias];
  const bool elementwise = form_->elementwise && !other.written;
  if ((declared || elementwise) && same_elements(written.given, other.given)) return;
  if (other.written) {
    refuse("'{}' and '{}' are both written, so they must not share memory",
           name_of(*std::min(&written, &other)), name_of(*std::max(&written, &other)));
  }
  // A staged tensor is apart from all others. No kernel writes a view, so it is never staged itself.
  if (written.staged || other.staged) return;
  (written.is_output && !written.is_view() ? written : other).set_staged(true);
  staged_for_overlap_ = true;
}

void CallLayout::clear_overlaps() {
  for (Slot* slot : filled_) slot->set_staged(slot->staged_for_layout);
  staged_for_overlap_ = false;
}

}  // namespace dlop::impl
