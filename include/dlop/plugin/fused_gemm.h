/* A service for fused layers: a GEMM that adds a residual from another tensor, and that can also store what
 * it passes to its activation. On the CPU both happen while each tile is in the cache. It is C99, and
 * lib_api.h's rules hold here too. */
#ifndef DLOP_PLUGIN_FUSED_GEMM_H_
#define DLOP_PLUGIN_FUSED_GEMM_H_

#include <lib_api.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Names a resource's extension, a DlopFusedGemmService. */
#define DLOP_FUSED_GEMM "dlop.fused_gemm"
#define DLOP_FUSED_GEMM_VERSION 1

typedef struct DlopFusedGemmService {
  size_t struct_size;
  /* As the resource's `gemm`, but it computes
   *   before = alpha * a @ b + beta * addend + bias
   *   c = activation(before)
   * `addend` and `before` have the shape of c and its dtype, which is a float. If `addend` is null, c takes
   * its place. If `before` is null, that value is not stored. The two written tensors share no memory with
   * each other or with those that are read, except that `addend` may be either of them. DlopOpResource's
   * rules on threads and failure hold. */
  DlopStatus (*run)(DlopOpResource* resource, const DlopGemm* gemm, const DLTensor* addend,
                    const DLTensor* before);
} DlopFusedGemmService;

#ifdef __cplusplus
}
#endif

#endif /* DLOP_PLUGIN_FUSED_GEMM_H_ */
