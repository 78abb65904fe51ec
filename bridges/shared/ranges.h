#pragma once

#include <lib_api.h>

#include <algorithm>
#include <atomic>

namespace dlop::bridge {

// A parallel_for, cut into ranges for a framework's threads to run.
class Ranges {
 public:
  Ranges(int64_t count, int64_t grain, int64_t threads, DlopRangeBody body, void* context)
      : count_(count),
        size_(std::max<int64_t>(1, std::min(count / grain, threads))),
        body_(body),
        context_(context) {}

  int64_t size() const { return size_; }
  DlopStatus status() const { return status_.load(std::memory_order_relaxed); }

  // Any thread may call this, once for each range.
  void run(int64_t range) {
    const DlopStatus status = body_(context_, start(range), start(range + 1));
    if (status != DLOP_OK) status_.store(status, std::memory_order_relaxed);
  }

 private:
  int64_t start(int64_t range) const { return count_ / size_ * range + std::min(range, count_ % size_); }

  const int64_t count_;
  const int64_t size_;
  const DlopRangeBody body_;
  void* const context_;
  std::atomic<DlopStatus> status_ = DLOP_OK;
};

}  // namespace dlop::bridge
