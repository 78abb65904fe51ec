#pragma once

#include <memory>
#include <span>
#include <utility>

#include "errors.h"

namespace dlop::python {

// The context of every call from Python. It lasts as long as the process.
DlopContext* context();

// Ends a PyEval_SaveThread.
void take_gil(PyThreadState* thread) noexcept;

// Idle objects, so that each thread, and each call within a call, works on its own. The GIL guards it.
template <typename Item>
class Pool {
 public:
  std::unique_ptr<Item> take() {
    if (idle_ == nullptr) return std::make_unique<Item>();
    std::unique_ptr<Item> item = std::move(idle_);
    idle_ = std::move(item->next_idle);
    return item;
  }

  void give_back(std::unique_ptr<Item> item) {
    item->next_idle = std::move(idle_);
    idle_ = std::move(item);
  }

 private:
  std::unique_ptr<Item> idle_;
};

// A DlopBoundCall, and the decision whether to release the GIL while it runs.
//
// Releasing costs as much as a small op, and sizes do not tell how long an op takes. So the GIL is
// released unless a run on like arguments was timed as short within the last few milliseconds.
class BoundCall {
 public:
  void bind(const DlopOp& op, std::span<const DlopAttr> attrs);
  DlopBoundCall* get() const { return call_.get(); }
  void allow_any_order(bool allowed) {
    if (std::exchange(any_order_, allowed) != allowed) check(dlop_allow_any_order(get(), allowed));
  }

  // Runs the op, or with `gradients` its backward. `fingerprint` is equal for like arguments.
  DlopError* run(const DlopArguments& arguments, const DlopArguments* gradients, uint64_t fingerprint);

  // Holds the GIL for a callback that `run` makes.
  class Callback {
   public:
    explicit Callback(BoundCall& call);
    Callback(const Callback&) = delete;
    Callback& operator=(const Callback&) = delete;
    ~Callback();

   private:
    BoundCall& call_;
    bool released_;
  };

  std::unique_ptr<BoundCall> next_idle;

 private:
  struct Free {
    void operator()(DlopBoundCall* call) const { dlop_bound_call_free(call); }
  };

  void release_gil();
  void retake_gil();

  std::unique_ptr<DlopBoundCall, Free> call_;
  PyThreadState* thread_ = nullptr;  // set while the GIL is released
  bool any_order_ = false;
  int64_t released_at_ = 0;
  int64_t nanoseconds_run_ = 0;
  uint64_t short_fingerprint_ = 0;
  int64_t short_tick_ = -1;
};

using BoundCallPool = Pool<BoundCall>;

}  // namespace dlop::python
