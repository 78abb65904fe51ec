#pragma once

#include <algorithm>
#include <vector>

#include "host/helpers.h"

namespace dlop::impl {

// All that a plan depends on.
class PlanKey {
 public:
  explicit PlanKey(const Launch& launch) {
    const Settings settings = launch.settings();
    add(std::bit_cast<int64_t>(launch.device()));
    add(int64_t{settings.threads} * 4 + (settings.allow_tf32 ? 2 : 0) + (settings.deterministic ? 1 : 0));
  }

  void add(int64_t word) {
    words_[size_++] = word;
    hash_ = hash_ * 31 + static_cast<uint64_t>(word);
  }
  void add(DLDataType dtype) { add(int64_t{std::bit_cast<uint32_t>(dtype)}); }
  void add(std::span<const int64_t> words) {
    for (const int64_t word : words) add(word);
  }

  bool operator==(const PlanKey& other) const {
    return hash_ == other.hash_ && size_ == other.size_ &&
           std::equal(words_.begin(), words_.begin() + size_, other.words_.begin());
  }

 private:
  uint64_t hash_ = 0;
  int size_ = 0;
  std::array<int64_t, 32> words_;
};

// Gives requests to the embedder's replacement, or else to a plan. It keeps the plans used most lately.
template <typename Request>
class Dispatcher {
 public:
  using Service = DlopStatus (*DlopServices::*)(void*, DlopOpResource*, const Request*);

  // `service` is null if the embedder cannot replace it.
  Dispatcher(Service service, const char* name) : service_(service), name_(name) {}

  // `request` is in the form that DlopServices describes.
  void run(const HelperSite& site, const PlanKey& key, const Request& request) {
    if (const auto replacement = site.replacement(service_)) {
      const DlopStatus status = replacement(site.services.user, &site.resource, &request);
      if (status == DLOP_OK) return;
      // NOLINTNEXTLINE(bugprone-std-exception-baseclass): it has no message, and only the host catches it
      if (status != DLOP_UNSUPPORTED) throw ServiceFailure{status, name_};
    }
    find_plan(site, key, request).run(site.launch, request);
  }

 private:
  static constexpr size_t kCapacity = 64;

  struct Entry {
    uint64_t last_use;
    std::unique_ptr<Plan<Request>> plan;
    PlanKey key;
  };

  static std::unique_ptr<Plan<Request>> make_plan(const HelperSite& site, const Request& request) {
    if constexpr (std::is_same_v<Request, ScaledGemm>) {
      return site.backend.plan_scaled(site.launch);
    } else {
      return site.backend.plan(site.launch, request);
    }
  }

  Plan<Request>& find_plan(const HelperSite& site, const PlanKey& key, const Request& request) {
    auto entry = std::ranges::find(entries_, key, &Entry::key);
    if (entry == entries_.end()) {
      Entry made{0, make_plan(site, request), key};
      if (entries_.size() < kCapacity) {
        entry = entries_.insert(entry, std::move(made));
      } else {
        entry = std::ranges::min_element(entries_, {}, &Entry::last_use);
        *entry = std::move(made);
      }
    }
    entry->last_use = ++uses_;
    return *entry->plan;
  }

  Service service_;
  const char* name_;
  std::vector<Entry> entries_;
  uint64_t uses_ = 0;
};

struct Dispatchers {
  Dispatcher<DlopGemm> gemm{&DlopServices::gemm, "gemm"};
  Dispatcher<ScaledGemm> scaled_gemm{nullptr, "gemm"};
  Dispatcher<DlopConv> conv{&DlopServices::conv, "conv"};
  Dispatcher<DlopActivate> activate{&DlopServices::activate, "activate"};
};

// Each checks a request as a kernel made it, and runs it.
void run_gemm(const HelperSite& site, Dispatchers& dispatchers, const DlopGemm& request,
              GemmScales scales = {}, GemmOffsets offsets = {});
void run_fused_gemm(const HelperSite& site, Dispatchers& dispatchers, const DlopGemm& request,
                    const DLTensor* addend, const DLTensor* before);
void run_conv(const HelperSite& site, Dispatchers& dispatchers, const DlopConv& request);
void run_activate(const HelperSite& site, Dispatchers& dispatchers, const DlopActivate& request);

}  // namespace dlop::impl
