#pragma once

#include <memory>

#include "base/failure.h"
#include "host/bodies.h"
#include "host/context.h"
#include "host/device.h"
#include "host/elementwise.h"
#include "host/helpers.h"
#include "host/kept_copies.h"
#include "host/workspace.h"

namespace dlop::impl {

// What a resource needs of the call that it serves.
class ResourceOwner {
 public:
  virtual std::span<const Slot> slots() = 0;
  virtual void allocate_output(int32_t output, int64_t count, int32_t index_bits) = 0;
  virtual void call_op(const char* name, const DlopArguments& arguments, const DlopAttr* attrs,
                       int32_t num_attrs) = 0;

 protected:
  ~ResourceOwner() = default;
};

// The services of one bound call, as a kernel sees them (DlopOpResource) and as a back end does (Launch).
class Resource final : public Launch {
 public:
  // `owner` may be null if no kernel will get this.
  Resource(Context& context, ResourceOwner* owner);

  DlopOpResource& table() { return table_; }
  Backend& backend() { return *backend_; }
  Failure& failure() { return failure_; }
  HelperSite site() { return {*this, *backend_, context_.services(), table_}; }

  // Drops the plans of any other device.
  void set_device(DLDevice device);
  void drop_plans() {
    helpers_.reset();
    kept_.clear();
    elementwise_.drop_plan();
    body_.reset();
  }

  // Ends a run: workspace goes back, and a failure that the kernel got over is forgotten.
  void finish() noexcept {
    if (*leftovers_ != 0) clean_up();
  }
  // From now on `flag`, which must outlast this, is zero when `finish` has nothing to do.
  void note_leftovers_in(int32_t& flag) { leftovers_ = &flag; }

  DLDevice device() const override { return table_.device; }
  void* stream() const override { return table_.stream; }
  Settings settings() const override { return context_.settings(); }
  void* workspace(size_t bytes) override;
  DlopStatus parallel_ranges(int64_t count, int64_t grain, DlopRangeBody body, void* context) override;
  KeptCopy* kept_copy(const DLTensor& operand) override {
    return owner_ != nullptr ? kept_.find(owner_->slots(), operand) : nullptr;
  }

 private:
  struct Table : DlopOpResource {
    Resource* resource;
  };
  struct Functions;

  void clean_up() noexcept;
  PlannedHelpers& helpers();

  Table table_;
  int32_t own_leftovers_ = 0;
  int32_t* leftovers_ = &own_leftovers_;
  bool in_ranges_ = false;  // a kernel's parallel_for is running, so other threads may be here
  Failure failure_;
  Context& context_;
  ResourceOwner* owner_;
  Backend* backend_;
  Workspace workspace_;
  std::unique_ptr<PlannedHelpers> helpers_;
  KeptCopies kept_;
  ElementwiseRunner elementwise_;
  std::unique_ptr<BodyRunner> body_;
};

// One run's use of a resource on a stream. The resource's device is current while it lives.
class RunScope {
 public:
  RunScope(Resource& resource, void* stream)
      : resource_(resource), device_(resource.backend(), resource.device()) {
    resource.table().stream = stream;
  }
  RunScope(const RunScope&) = delete;
  RunScope& operator=(const RunScope&) = delete;
  ~RunScope() { resource_.finish(); }

 private:
  Resource& resource_;
  DeviceScope device_;
};

}  // namespace dlop::impl
