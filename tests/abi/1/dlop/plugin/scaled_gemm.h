/* A service for FP8: a GEMM whose operands have scales that lie in the device's memory, so that a kernel can
 * work them out there and need not wait. It is C99, and lib_api.h's rules hold here too. */
#ifndef DLOP_PLUGIN_SCALED_GEMM_H_
#define DLOP_PLUGIN_SCALED_GEMM_H_

#include <lib_api.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Names a resource's extension, a DlopScaledGemmService. */
#define DLOP_SCALED_GEMM "dlop.scaled_gemm"
#define DLOP_SCALED_GEMM_VERSION 1

typedef struct DlopScaledGemmService {
  size_t struct_size;
  /* As the resource's `gemm`, with alpha multiplied by *a_scale and *b_scale. `a` and `b` are FP8. The scales
   * are on the call's device, apart from `c`, and are read in the stream's order. A GPU is fastest if each is
   * aligned to 16 bytes. DlopOpResource's rules on threads and failure hold. */
  DlopStatus (*run)(DlopOpResource* resource, const DlopGemm* gemm, const float* a_scale,
                    const float* b_scale);
} DlopScaledGemmService;

#ifdef __cplusplus
}
#endif

#endif /* DLOP_PLUGIN_SCALED_GEMM_H_ */
