#include "host/resource.h"

#include <dlop/plugin/fused_gemm.h>
#include <dlop/plugin/scaled_gemm.h>
#include <fmt/format.h>

#include <atomic>

#include "host/arguments.h"

namespace dlop::impl {

// The C functions of the table. None lets an exception into the plugin.
struct Resource::Functions {
  static Resource& of(DlopOpResource* self) { return *static_cast<Table*>(self)->resource; }

  // A failure stays recorded until the run ends. Several threads may fail at once.
  static DlopStatus noted(DlopOpResource* self, DlopStatus status) {
    if (status != DLOP_OK) std::atomic_ref(*of(self).leftovers_).store(1, std::memory_order_relaxed);
    return status;
  }

  template <typename Body>
  static DlopStatus serve(DlopOpResource* self, Body body) noexcept {
    Resource& resource = of(self);
    const DlopStatus status = resource.failure_.guard([&] {
      if (resource.in_ranges_) {
        impl::fail(DLOP_FAILED,
                   "its kernel used its resource in the body of a parallel_for; take workspace and call "
                   "helpers before or after the loop");
      }
      try {
        body(resource);
      } catch (const ServiceFailure& failed) {
        resource.failure_.raise(failed.status, fmt::format("the context's {}", failed.service));
      }
    });
    return noted(self, status);
  }

  // A helper's workspace goes back when it returns, so a kernel may call one in a loop.
  template <typename Body>
  static DlopStatus serve_helper(DlopOpResource* self, Body body) noexcept {
    const Workspace::Mark mark = of(self).workspace_.mark();
    const DlopStatus status = serve(self, body);
    if (!of(self).in_ranges_) of(self).workspace_.rewind(mark);
    return status;
  }

  static DlopStatus fail(DlopOpResource* self, DlopStatus status, const char* message) {
    return noted(self, of(self).failure_.record(status, message));
  }

  static DlopStatus workspace(DlopOpResource* self, size_t bytes, void** memory) {
    return serve(self, [&](Resource& resource) { *memory = resource.workspace(bytes); });
  }

  static DlopStatus parallel_for(DlopOpResource* self, int64_t count, int64_t grain, DlopRangeBody body,
                                 void* context) {
    Resource& resource = of(self);
    const bool nested = resource.in_ranges_;
    if (!nested) resource.in_ranges_ = true;
    DlopStatus result = DLOP_OK;
    const DlopStatus status = resource.failure_.guard([&] {
      if (count < 0) refuse("parallel_for: the count must not be negative; got {}", count);
      result = resource.parallel_ranges(count, nested ? count : grain, body, context);
    });
    if (!nested) resource.in_ranges_ = false;
    return status != DLOP_OK ? noted(self, status) : result;
  }

  static DlopStatus allocate_output(DlopOpResource* self, int32_t output, int64_t count, int32_t index_bits) {
    return serve(self,
                 [&](Resource& resource) { resource.owner_->allocate_output(output, count, index_bits); });
  }

  static DlopStatus read_back(DlopOpResource* self, const void* from, void* to, size_t bytes) {
    return serve(self, [&](Resource& resource) {
      if (resource.backend_->capturing(resource.stream())) {
        impl::fail(DLOP_UNSUPPORTED,
                   "it cannot be captured in a graph, since its kernel waits for the device");
      }
      if (bytes > 0) resource.backend_->read_back(resource, from, to, bytes);
    });
  }

  static DlopStatus copy(DlopOpResource* self, const DLTensor* from, const DLTensor* to) {
    return serve_helper(self, [&](Resource& resource) { copy_helper(resource.site(), from, to); });
  }

  static DlopStatus sum(DlopOpResource* self, const DLTensor* from, const DLTensor* to) {
    return serve_helper(self, [&](Resource& resource) { sum_helper(resource.site(), from, to); });
  }

  static DlopStatus gemm(DlopOpResource* self, const DlopGemm* request) {
    return serve_helper(self, [&](Resource& resource) { resource.helpers().gemm(resource.site(), request); });
  }

  static DlopStatus scaled_gemm(DlopOpResource* self, const DlopGemm* request, const float* a_scale,
                                const float* b_scale) {
    return serve_helper(self, [&](Resource& resource) {
      resource.helpers().scaled_gemm(resource.site(), request, {a_scale, b_scale});
    });
  }

  static DlopStatus fused_gemm(DlopOpResource* self, const DlopGemm* request, const DLTensor* addend,
                               const DLTensor* before) {
    return serve_helper(self, [&](Resource& resource) {
      resource.helpers().fused_gemm(resource.site(), request, addend, before);
    });
  }

  static DlopStatus conv(DlopOpResource* self, const DlopConv* request) {
    return serve_helper(self, [&](Resource& resource) { resource.helpers().conv(resource.site(), request); });
  }

  static DlopStatus activate(DlopOpResource* self, const DlopActivate* request) {
    return serve_helper(self,
                        [&](Resource& resource) { resource.helpers().activate(resource.site(), request); });
  }

  static DlopStatus call(DlopOpResource* self, const char* op, const DlopArguments* arguments,
                         const DlopAttr* attrs, int32_t num_attrs) {
    return serve(self, [&](Resource& resource) {
      if (op == nullptr || arguments == nullptr)
        refuse("call: the op's name and its arguments must not be null");
      check_arguments(*arguments);
      DlopArguments on_stream = *arguments;
      on_stream.struct_size = sizeof on_stream;
      on_stream.stream = resource.stream();
      if (const DlopServices& services = resource.context_.services(); services.call != nullptr) {
        const DlopStatus status = services.call(services.user, self, op, &on_stream, attrs, num_attrs);
        if (status == DLOP_OK) return;
        if (status != DLOP_UNSUPPORTED) throw ServiceFailure{status, "call"};
      }
      resource.owner_->call_op(op, on_stream, attrs, num_attrs);
    });
  }

  static DlopStatus run_elementwise(const DlopCall* call, const DlopElementwise* function) {
    return serve(call->resource,
                 [&](Resource& resource) { resource.elementwise_.run(resource, *call, function); });
  }

  static DlopStatus run_body(const DlopCall* call) {
    return serve(call->resource, [&](Resource& resource) {
      if (resource.backend_->capturing(resource.stream()) &&
          static_cast<const Generated*>(call->context)->body.checks_data())
        impl::fail(DLOP_UNSUPPORTED,
                   "it cannot be captured in a graph, since it waits for the device to check an index");
      if (!resource.body_) resource.body_ = std::make_unique<BodyRunner>();
      resource.body_->run(resource, *resource.backend_, *call);
    });
  }

  static const void* extension(DlopOpResource* self, const char* name, uint32_t version) {
    if (name == nullptr) return nullptr;
    static constexpr auto kRunBody = run_body;
    if (std::string_view(name) == kBodyService) return static_cast<const void*>(&kRunBody);
    if (const DlopServices& services = of(self).context_.services(); services.extension != nullptr) {
      if (const void* replaced = services.extension(services.user, name, version)) return replaced;
    }
    static constexpr DlopScaledGemmService kScaledGemm{sizeof kScaledGemm, scaled_gemm};
    if (std::string_view(name) == DLOP_SCALED_GEMM && version == DLOP_SCALED_GEMM_VERSION)
      return &kScaledGemm;
    static constexpr DlopFusedGemmService kFusedGemm{sizeof kFusedGemm, fused_gemm};
    if (std::string_view(name) == DLOP_FUSED_GEMM && version == DLOP_FUSED_GEMM_VERSION) return &kFusedGemm;
    static constexpr DlopElementwiseService kElementwise{sizeof kElementwise, run_elementwise};
    const bool ours = std::string_view(name) == DLOP_ELEMENTWISE && version == DLOP_ELEMENTWISE_VERSION;
    return ours ? &kElementwise : nullptr;
  }
};

Resource::Resource(Context& context, ResourceOwner* owner)
    : table_{{
                 .struct_size = sizeof(DlopOpResource),
                 .device = kCpu,
                 .fail = Functions::fail,
                 .workspace = Functions::workspace,
                 .parallel_for = Functions::parallel_for,
                 .allocate_output = Functions::allocate_output,
                 .read_back = Functions::read_back,
                 .copy = Functions::copy,
                 .sum = Functions::sum,
                 .gemm = Functions::gemm,
                 .conv = Functions::conv,
                 .activate = Functions::activate,
                 .call = Functions::call,
                 .extension = Functions::extension,
             },
             this},
      context_(context),
      owner_(owner),
      backend_(&cpu_backend()),
      workspace_(context) {}

void Resource::set_device(DLDevice device) {
  if (device == table_.device) return;
  backend_ = &backend_for(device);
  table_.device = device;
  drop_plans();
}

PlannedHelpers& Resource::helpers() {
  if (!helpers_) helpers_ = std::make_unique<PlannedHelpers>();
  return *helpers_;
}

void* Resource::workspace(size_t bytes) {
  *leftovers_ = 1;
  return workspace_.take(*backend_, table_.device, table_.stream, bytes);
}

DlopStatus Resource::parallel_ranges(int64_t count, int64_t grain, DlopRangeBody body, void* context) {
  grain = std::max<int64_t>(grain, 1);
  if (count / 2 < grain) return count > 0 ? body(context, 0, count) : DLOP_OK;
  if (const DlopServices& services = context_.services(); services.parallel_for != nullptr) {
    const DlopStatus status = services.parallel_for(services.user, count, grain, body, context);
    // With a recorded failure, the status is a range's own, and the work must not run again.
    if (status != DLOP_UNSUPPORTED || failure_.status() == DLOP_UNSUPPORTED) return status;
  }
  return cpu_parallel_for(context_.settings().threads, count, grain, body, context);
}

void Resource::clean_up() noexcept {
  workspace_.reset();
  *leftovers_ = 0;
  failure_.clear();
}

}  // namespace dlop::impl
