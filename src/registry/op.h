#pragma once

#include <dlop/host.h>

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "registry/derivative.h"
#include "registry/elementwise.h"
#include "registry/extensions.h"
#include "registry/fusion.h"
#include "registry/generated.h"
#include "registry/signature.h"

namespace dlop::impl {

inline constexpr int32_t kMaxDraws = 65536;

// A copy of a plugin's list of extensions.
class Extensions {
 public:
  Extensions(const DlopExtension* given, int32_t count);
  std::span<const DlopExtension> all() const { return list_; }

 private:
  std::deque<std::string> names_;
  std::vector<DlopExtension> list_;
};

// One form of an op: a validated copy of a plugin's definition, and the description that embedders see.
// It does not change once its library is loaded.
class Op : public DlopOp {
 public:
  // `derived` is the body of an op that the host has written.
  Op(const DlopLibrary& owner, const DlopOpDef& definition, std::shared_ptr<const Generated> derived = {});
  Op(const Op&) = delete;
  Op& operator=(const Op&) = delete;

  // Appends `form` to this op's chain of forms, or refuses it.
  void add_form(Op& form);
  // Ties this op to its backward or its tangent op, or refuses one whose names do not fit.
  void wire(const Op& op, Mode mode);

  // Null if there is none for the device.
  const DlopKernel* kernel_for(int32_t device_type) const;
  template <typename Data>
  std::vector<const Data*> extensions_named(std::string_view extension, uint32_t version) const {
    return find_extensions<Data>(extensions_.all(), extension, version);
  }
  const Op* next() const { return static_cast<const Op*>(next_form); }

  const std::unique_ptr<const Signature> parsed;
  std::string backward_name;
  std::string tangent_name;
  const decltype(DlopOpDef::infer) infer;
  void* const infer_context;
  std::optional<DlopElementwise> elementwise;
  std::shared_ptr<const Generated> generated;
  std::vector<Fusion> fusions;

 private:
  void copy_kernels(const DlopOpDef& definition);
  void describe_params();

  std::string doc_;
  Extensions extensions_;
  std::vector<DlopKernel> kernels_;
  std::vector<int32_t> device_types_;
  std::deque<std::string> type_texts_;
  std::vector<DlopParam> params_;  // inputs, then outputs
  std::vector<const DlopParam*> param_list_;
  std::vector<DlopAttrParam> attr_params_;
  std::vector<const DlopAttrParam*> attr_list_;
  Wires backward_wires_;
  Wires tangent_wires_;
  std::vector<Op*> later_forms_;
};

}  // namespace dlop::impl
