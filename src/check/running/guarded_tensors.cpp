#include "check/running/guarded_tensors.h"

#include <algorithm>
#include <cstring>

#include "check/base/text.h"
#include "check/base/worker.h"
#include "rules/layout.h"

namespace dlop::impl::check {
namespace {

constexpr DLDevice kOnCpu{kDLCPU, 0};
constexpr uint8_t kNotANumber = 0xff;  // in every float type

// Calls `visit(memory, offset, bytes)` for runs of elements, where `offset` counts bytes in row-major order.
template <typename Visit>
void for_each_run(const DLTensor& tensor, Visit visit) {
  const int64_t width = element_bytes(tensor.dtype);
  const int64_t count = element_count(tensor);
  char* const first = static_cast<char*>(tensor.data);
  if (count > 0 && is_dense(tensor)) return visit(first, 0, count * width);
  for (int64_t at = 0; at < count; ++at) {
    int64_t offset = 0;
    for (int64_t dim = tensor.ndim, rest = at; dim-- > 0; rest /= tensor.shape[dim]) {
      offset += rest % tensor.shape[dim] * tensor.strides[dim];
    }
    visit(first + offset * width, at * width, width);
  }
}

// The dimension that is number `i` from the innermost.
int dimension_at(Layout layout, int i, int rank) {
  if (layout == Layout::Transposed) return i;
  if (layout == Layout::ChannelsLast && i + 1 < rank) return i == 0 ? 1 : rank - i;
  return rank - 1 - i;
}

void set_strides(View& view, Arrangement arrangement) {
  const auto [layout, spec] = arrangement;
  if (layout == Layout::Dense && spec != nullptr && !spec->order.empty())
    return rules::Order::declared(*spec, view.ndim).lay_out(view);
  if ((layout == Layout::FirstFarApart || layout == Layout::LastFarApart) && view.ndim > 0) {
    const int dim = layout == Layout::FirstFarApart ? 0 : view.ndim - 1;
    view.strides[dim] = (int64_t{1} << 32) / std::max<int64_t>(view.shape[dim] - 1, 1) + element_count(view);
    return;
  }
  int64_t step = layout == Layout::Gapped ? 2 : 1;
  for (int i = 0; i < view.ndim; ++i) {
    const int dim = dimension_at(layout, i, view.ndim);
    const auto is = [&](Layout if_first, Layout if_last) {
      return (layout == if_first && dim == 0) || (layout == if_last && dim == view.ndim - 1);
    };
    const bool reversed = layout == Layout::Reversed || is(Layout::FirstReversed, Layout::LastReversed);
    view.strides[dim] = is(Layout::FirstRepeated, Layout::LastRepeated) ? 0 : reversed ? -step : step;
    step = step * std::max<int64_t>(view.shape[dim], 1) +
           (layout == Layout::Gapped && view.shape[dim] > 1 && i < 2);
  }
}

Tensor index_tensor(const Dims& indices, DLDataType dtype) {
  Tensor tensor{"", dtype, {std::ssize(indices)}};
  tensor.clear();
  for (int64_t i = 0; i < std::ssize(indices); ++i) tensor.set(i, static_cast<double>(indices[i]));
  return tensor;
}

Dims indices_in(const Tensor& tensor) {
  Dims indices(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) {
    indices[i] = static_cast<int64_t>(std::clamp(tensor.get(i), -0x1p62, 0x1p62));
  }
  return indices;
}

std::string part_name(const std::string& name, DlopPart part) {
  constexpr const char* kParts[] = {"", "the values of ", "the indices of ", "the indptr of "};
  return text("{}'{}'", kParts[part], name);
}

}  // namespace

GuardedTensors::~GuardedTensors() {
  if (device_ != nullptr) device_->release_all();
}

View& GuardedTensors::place(const std::string& name, Block::Use use, DLDataType dtype, const Dims& shape,
                            Arrangement arrangement) {
  View view(nullptr, device_ != nullptr ? device_->id() : kOnCpu, dtype, shape);
  set_strides(view, arrangement);
  const ByteSpan span = byte_span(view);
  const uint8_t fill = use == Block::Use::Input ? kNotANumber : fill_;
  const Block& block = memory_.take(name, use, span.end - span.begin, element_alignment(dtype), edge_, fill);
  char* const mirror = device_ != nullptr ? device_->allocate(block.pages.size()) : block.pages.data();
  // An empty tensor may have any address: here a guard's, or null.
  const bool null = block.bytes.empty() && edge_ == Edge::Start;
  view.data = null ? nullptr : mirror + (block.bytes.data() - block.pages.data()) - span.begin;
  return placed_.emplace_back(Placed{&block, view, mirror, false}).view;
}

View GuardedTensors::on_cpu(const DLTensor& tensor) const {
  View view(tensor);
  auto* const address = static_cast<char*>(view.data);
  for (const Placed& placed : placed_) {
    if (address < placed.mirror || address >= placed.mirror + placed.block->pages.size()) continue;
    view.data = placed.block->pages.data() + (address - placed.mirror);
  }
  return view;
}

void GuardedTensors::write(const Tensor& values, const DLTensor& tensor) {
  for_each_run(on_cpu(tensor), [&](char* memory, int64_t offset, int64_t bytes) {
    std::memcpy(memory, &values.bytes[offset], bytes);
  });
}

const DLTensor* GuardedTensors::place_values(const Tensor& tensor, const std::string& name, Block::Use use,
                                             Arrangement arrangement) {
  const View& view = place(name, use, tensor.dtype, tensor.stored_shape(), arrangement);
  write(tensor, view);
  if (use == Block::Use::Input) make_read_only(*placed_.back().block);
  return &view;
}

DlopTensor& GuardedTensors::add_input(const Tensor& tensor, Arrangement arrangement, bool written) {
  DlopTensor& made = tensors_.emplace_back(DlopTensor{.struct_size = sizeof made, .format = tensor.format});
  const auto add_part = [&](DlopPart part, const Tensor& values, Arrangement own = {}) {
    const auto use = written ? Block::Use::Written : Block::Use::Input;
    return place_values(values, part_name(tensor.name, part), use, own);
  };
  if (tensor.format == DLOP_FORMAT_DENSE) {
    made.dl = *add_part(DLOP_PART_DENSE, tensor, arrangement);
    return made;
  }
  made.values = add_part(DLOP_PART_VALUES, tensor);
  made.indices = add_part(DLOP_PART_INDICES, index_tensor(tensor.indices, tensor.index_dtype));
  if (tensor.format == DLOP_FORMAT_CSR) {
    made.indptr = add_part(DLOP_PART_INDPTR, index_tensor(tensor.indptr, tensor.index_dtype));
  }
  made.dl = views_.emplace_back(nullptr, made.values->device, tensor.dtype, tensor.shape);
  made.flags = DLOP_TENSOR_VALIDATED;
  return made;
}

DlopTensor& GuardedTensors::add_output(const std::string& name, DLDataType dtype, const Dims& shape,
                                       Arrangement arrangement) {
  const View& view = place(part_name(name, DLOP_PART_DENSE), Block::Use::Written, dtype, shape, arrangement);
  return tensors_.emplace_back(DlopTensor{sizeof(DlopTensor), view});
}

DlopTensor& GuardedTensors::add_alias(const DlopTensor& input, DLDataType dtype, const Dims& shape,
                                      const TensorSpec& spec) {
  View& view = views_.emplace_back(input.dl.data, input.dl.device, dtype, shape);
  set_strides(view, {.spec = &spec});
  return tensors_.emplace_back(DlopTensor{sizeof(DlopTensor), view});
}

void GuardedTensors::allocate(const std::string& name, DlopPart part, DLTensor& tensor) {
  const Dims shape(tensor.shape, tensor.shape + tensor.ndim);
  tensor.data = place(part_name(name, part), Block::Use::Written, tensor.dtype, shape, {}).data;
  Placed& placed = placed_.back();
  placed.deferred = true;
  if (device_ != nullptr) device_->fill(placed.mirror, fill_, placed.block->pages.size());
}

std::vector<std::span<char>> GuardedTensors::writable() const {
  std::vector<std::span<char>> all;
  for (const Block& block : memory_.blocks()) {
    if (block.use != Block::Use::Input) all.push_back(block.bytes);
  }
  return all;
}

void* GuardedTensors::workspace(size_t bytes, uint8_t fill) {
  constexpr size_t kMostBlocks = 1000;
  constexpr size_t kMostBytes = size_t{1} << 30;
  if (memory_.blocks().size() - placed_.size() >= kMostBlocks) return nullptr;
  if (bytes > kMostBytes && memory_.extent() == Extent::Usual) return nullptr;
  return memory_.take("its workspace", Block::Use::Workspace, bytes, 64, edge_, fill).bytes.data();
}

void GuardedTensors::upload_zeros() {
  for (const Placed& placed : placed_) device_->fill(placed.mirror, 0, placed.block->pages.size());
}

void GuardedTensors::upload() {
  for (const Placed& placed : placed_) {
    if (!placed.deferred) device_->upload(placed.block->pages, placed.mirror);
  }
}

void GuardedTensors::download() {
  for (const Placed& placed : placed_) {
    const Block& block = *placed.block;
    if (block.use != Block::Use::Input) {
      device_->download(placed.mirror, block.pages);
      continue;
    }
    std::vector<char> now(block.pages.size());
    device_->download(placed.mirror, now);
    if (!std::ranges::equal(now, block.pages))
      found(Kind::InputWrite, text("it writes {}, which is not mut", block.name));
  }
}

Tensor GuardedTensors::read_dense(const DLTensor& tensor) const {
  Tensor made{"", tensor.dtype, {tensor.shape, tensor.shape + tensor.ndim}};
  made.clear();
  for_each_run(on_cpu(tensor), [&](const char* memory, int64_t offset, int64_t bytes) {
    std::memcpy(&made.bytes[offset], memory, bytes);
  });
  return made;
}

Tensor GuardedTensors::read(const std::string& name, const DlopTensor& tensor) const {
  const bool dense = tensor.format == DLOP_FORMAT_DENSE;
  Tensor made = read_dense(dense ? tensor.dl : *tensor.values);
  made.name = name;
  if (dense) return made;
  made.shape.assign(tensor.dl.shape, tensor.dl.shape + tensor.dl.ndim);
  made.format = tensor.format;
  made.index_dtype = tensor.indices->dtype;
  made.indices = indices_in(read_dense(*tensor.indices));
  if (tensor.format == DLOP_FORMAT_CSR) made.indptr = indices_in(read_dense(*tensor.indptr));
  return made;
}

void GuardedTensors::check_untouched() {
  if (memory_.extent() == Extent::Vast) return;  // which would take too long to look through
  for (const Block& block : memory_.blocks()) {
    if (block.use != Block::Use::Input) check_margins(block);
  }
  for (const Placed& placed : placed_) {
    const Block& block = *placed.block;
    if (block.use == Block::Use::Input || is_dense(placed.view)) continue;
    for_each_run(on_cpu(placed.view),
                 [&](char* memory, int64_t, int64_t bytes) { std::memset(memory, fill_, bytes); });
    if (std::ranges::any_of(block.bytes, [&](uint8_t byte) { return byte != fill_; })) {
      found(Kind::OutOfBoundsWrite, text("it writes between the elements of {}", block.name));
    }
  }
}

}  // namespace dlop::impl::check
