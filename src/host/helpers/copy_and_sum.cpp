#include "host/helpers/operands.h"

namespace dlop::impl {
namespace {

// `from` broadcasts to `to`, which is not empty.
void copy_checked(const HelperSite& site, const View& from, const View& to) {
  View source = from;
  source.broadcast_to(shape_of(to));
  if (same_elements(source, to)) return;
  if (may_overlap(from, to)) {
    source = staged_copy(site, from);
    source.broadcast_to(shape_of(to));
  }
  site.backend.copy(site.launch, source, to);
}

}  // namespace

void copy_helper(const HelperSite& site, const DLTensor* from, const DLTensor* to) {
  run_helper("copy", [&] {
    const View source = checked_input(site, from, "from");
    const View target = checked_output(site, to, "to");
    check_same_dtype(target, "to", source, "from");
    if (!broadcasts_to(shape_of(source), shape_of(target))) {
      refuse("'from' must broadcast to 'to', which is {}; got {}", describe(target), describe(source));
    }
    if (!is_empty(target)) copy_checked(site, source, target);
  });
}

void sum_helper(const HelperSite& site, const DLTensor* from, const DLTensor* to) {
  run_helper("sum", [&] {
    View source = checked_input(site, from, "from");
    View target = checked_output(site, to, "to");
    check_float(source, "from");
    check_same_dtype(target, "to", source, "from");
    if (!broadcasts_to(shape_of(target), shape_of(source))) {
      refuse("'to' must broadcast to 'from', which is {}; got {}", describe(source), describe(target));
    }
    if (is_empty(source)) return fill_with_zeros(site, target);
    raise_rank(target, source.ndim);
    if (element_count(source) == element_count(target)) return copy_checked(site, source, target);
    if (!is_aligned(source)) source = staged_copy(site, source);
    Destination destination = dense_destination(site, target, {&source});
    site.backend.sum(site.launch, source, destination.view());
    destination.finish();
  });
}

}  // namespace dlop::impl
