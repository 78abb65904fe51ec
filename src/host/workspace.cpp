#include "host/workspace.h"

#include <algorithm>

namespace dlop::impl {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kSmallestBlock = 4096;
constexpr size_t kMostKept = size_t{4} << 20;

}  // namespace

Workspace::~Workspace() {
  for (const Block& block : blocks_) cpu_backend().release(block.memory, nullptr);
}

void* Workspace::take(Backend& backend, DLDevice device, void* stream, size_t bytes) {
  if (bytes > kMaxExtent) fail(DLOP_OUT_OF_MEMORY, "cannot allocate {} bytes of workspace", bytes);
  bytes = (std::max<size_t>(bytes, 1) + kAlignment - 1) / kAlignment * kAlignment;
  const bool on_cpu = device.device_type == kDLCPU;
  const bool small = on_cpu && bytes < SpareMemory::kSmallest;
  if (small && services_.allocate == nullptr) return take_kept(bytes);

  // Room comes first, so that memory is never held without a record of it.
  if (loans_.size() == loans_.capacity()) loans_.reserve(2 * loans_.size() + 4);
  Loan loan{nullptr, bytes, nullptr, device, stream};
  if (!borrow_from_embedder(loan)) {
    if (small) return take_kept(bytes);
    loan.memory = on_cpu ? spare_.take(bytes) : backend.allocate(bytes, stream);
    loan.backend = &backend;
  }
  loans_.push_back(loan);
  ++top_.loans;
  return loan.memory;
}

bool Workspace::borrow_from_embedder(Loan& loan) {
  if (services_.allocate == nullptr) return false;
  const DlopStatus status =
      services_.allocate(services_.user, loan.device, loan.stream, loan.bytes, &loan.memory);
  if (status == DLOP_UNSUPPORTED) return false;
  if (status != DLOP_OK || loan.memory == nullptr) {
    fail(DLOP_OUT_OF_MEMORY, "the context's allocator could not give {} bytes on {}", loan.bytes,
         describe(loan.device));
  }
  return true;
}

void* Workspace::take_kept(size_t bytes) {
  Mark at = top_;
  if (at.used > 0 && bytes > blocks_[at.block].size - at.used) at = {at.block + 1, 0, at.loans};
  if (at.block == blocks_.size()) blocks_.push_back({nullptr, 0});
  Block& block = blocks_[at.block];
  if (block.size < bytes) {
    cpu_backend().release(block.memory, nullptr);
    block = {nullptr, 0};
    const size_t size = std::max(bytes, kSmallestBlock);
    block = {static_cast<char*>(cpu_backend().allocate(size, nullptr)), size};
  }
  top_ = {at.block, at.used + bytes, at.loans};
  return block.memory + at.used;
}

void Workspace::rewind(Mark mark) noexcept {
  for (; loans_.size() > mark.loans; loans_.pop_back()) {
    const Loan& loan = loans_.back();
    if (loan.backend == nullptr) {
      services_.release(services_.user, loan.device, loan.stream, loan.memory);
    } else if (loan.device.device_type == kDLCPU) {
      spare_.give_back(loan.memory, loan.bytes);
    } else {
      loan.backend->release(loan.memory, loan.stream);
    }
  }
  top_ = mark;
}

void Workspace::reset() noexcept {
  rewind({});
  size_t kept = 0;
  for (Block& block : blocks_) {
    if (kept + block.size <= kMostKept) {
      kept += block.size;
    } else {
      cpu_backend().release(block.memory, nullptr);
      block = {nullptr, 0};
    }
  }
}

}  // namespace dlop::impl
