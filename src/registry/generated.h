// Ops that give a body in place of kernels, and the derivatives that the host makes for them.
#pragma once

#include "expr/sizes.h"
#include "registry/signature.h"

namespace dlop::impl {

// A resource's extension that only the host's own kernel asks for. It is a `DlopStatus (*)(const DlopCall*)`,
// for a call whose context is a Generated.
inline constexpr const char* kBodyService = "dlop.host_body";

struct Generated {
  expr::Body body;
  std::vector<DlopPass> passes;  // as in DlopBody

  DlopKernel kernel() const;
  uint32_t flags() const;
};

// A signature's tensors as a body's. Refuses what no body can take or give.
struct BodyTensors {
  explicit BodyTensors(const Signature& signature);

  std::vector<expr::Tensor> inputs;
  std::vector<expr::Tensor> outputs;
};

// What is wrong with the body's lengths, if it disagrees with the signature at each size that is tried.
std::optional<expr::Misfit> find_disagreement(const Signature& signature, const expr::Body& body);

// Null if the op has no DLOP_BODY.
std::shared_ptr<const Generated> find_generated(const Signature& signature,
                                                std::span<const DlopExtension> extensions);

}  // namespace dlop::impl
