#pragma once

#include <dlop/host.h>

#include <memory>

#include "backend/backend.h"

namespace dlop::impl {

// Where a helper runs.
struct HelperSite {
  // The embedder's code for a helper on this device, or null.
  template <typename Service>
  Service replacement(Service DlopServices::* service) const {
    const bool passed_over =
        (services.flags & DLOP_SERVICES_NOT_FOR_CPU) != 0 && launch.device().device_type == kDLCPU;
    return service == nullptr || passed_over ? nullptr : services.*service;
  }

  Launch& launch;
  Backend& backend;
  const DlopServices& services;  // the embedder's replacements
  DlopOpResource& resource;      // what those are handed
};

// Thrown when a replacement fails. It has recorded its own message through the resource, if it had one.
struct ServiceFailure {
  DlopStatus status;
  const char* service;
};

// The helpers of DlopOpResource. Each checks a request as a kernel made it, brings it into the form that
// back ends take, and runs it. Failures throw Error, with a message that starts with the helper's name.
void copy_helper(const HelperSite& site, const DLTensor* from, const DLTensor* to);
void sum_helper(const HelperSite& site, const DLTensor* from, const DLTensor* to);

// Those that need plans, and a bounded cache of them. It belongs to one bound call.
class PlannedHelpers {
 public:
  PlannedHelpers();
  ~PlannedHelpers();

  void gemm(const HelperSite& site, const DlopGemm* request);
  void scaled_gemm(const HelperSite& site, const DlopGemm* request, GemmScales scales);
  void fused_gemm(const HelperSite& site, const DlopGemm* request, const DLTensor* addend,
                  const DLTensor* before);
  void conv(const HelperSite& site, const DlopConv* request);
  void activate(const HelperSite& site, const DlopActivate* request);

 private:
  struct Plans;
  std::unique_ptr<Plans> plans_;
};

}  // namespace dlop::impl
