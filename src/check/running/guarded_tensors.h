// The tensors of one run, laid out in guarded memory. For a device, that holds a mirror of its memory.
#pragma once

#include <dlop/host.h>

#include "base/layout.h"
#include "check/base/tensor.h"
#include "check/running/device.h"
#include "check/running/guarded_memory.h"
#include "registry/signature.h"

namespace dlop::impl::check {

enum class Layout {
  Dense,  // in the order that the signature declares, so that the kernel gets this memory and not a copy
  Transposed,
  ChannelsLast,
  Gapped,
  Reversed,
  FirstReversed,  // in its first dimension alone
  LastReversed,
  FirstRepeated,  // with a stride of 0 for that dimension, along which the values must not change
  LastRepeated,
  FirstFarApart,  // so that this dimension spans over 2^32 elements, which takes vast memory
  LastFarApart,
};

struct Arrangement {
  Layout layout = Layout::Dense;
  const TensorSpec* spec = nullptr;  // if it may declare an order
};

class GuardedTensors {
 public:
  // `fill` is what outputs start as. `device` is null for the CPU.
  GuardedTensors(Device* device, Edge edge, uint8_t fill, Extent extent = Extent::Usual)
      : device_(device), edge_(edge), fill_(fill), memory_(extent) {}
  GuardedTensors(const GuardedTensors&) = delete;
  GuardedTensors& operator=(const GuardedTensors&) = delete;
  ~GuardedTensors();

  DlopTensor& add_input(const Tensor& tensor, Arrangement arrangement = {}, bool written = false);
  DlopTensor& add_output(const std::string& name, DLDataType dtype, const Dims& shape,
                         Arrangement arrangement);
  // A dense output in the memory of `input`.
  DlopTensor& add_alias(const DlopTensor& input, DLDataType dtype, const Dims& shape, const TensorSpec& spec);
  // As DlopAllocateOutput.
  void allocate(const std::string& name, DlopPart part, DLTensor& tensor);
  // The memory of the written tensors and of the workspace.
  std::vector<std::span<char>> writable() const;
  // Null once there are very many.
  void* workspace(size_t bytes, uint8_t fill);

  // For a device: queue zeros, or what has been added, to its memory; and after it is done, fetch that back.
  void upload_zeros();
  void upload();
  void download();

  // Both take a dense tensor that has been added, or a part of one.
  void write(const Tensor& values, const DLTensor& tensor);
  Tensor read(const std::string& name, const DlopTensor& tensor) const;
  // Throws a finding if anything but the written tensors' elements has changed. It spoils those elements.
  void check_untouched();

 private:
  struct Placed {
    const Block* block;
    View view;     // as the kernel sees it
    char* mirror;  // of the block's pages, on the device
    bool deferred;
  };

  View& place(const std::string& name, Block::Use use, DLDataType dtype, const Dims& shape,
              Arrangement arrangement);
  const DLTensor* place_values(const Tensor& tensor, const std::string& name, Block::Use use,
                               Arrangement arrangement);
  // The same elements in the guarded memory.
  View on_cpu(const DLTensor& tensor) const;
  Tensor read_dense(const DLTensor& tensor) const;

  Device* device_;
  Edge edge_;
  uint8_t fill_;
  GuardedMemory memory_;
  std::deque<Placed> placed_;
  std::deque<View> views_;
  std::deque<DlopTensor> tensors_;
};

}  // namespace dlop::impl::check
