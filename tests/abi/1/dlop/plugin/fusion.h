/* The fusion extension of the plugin ABI. It is C99, and lib_api.h's rules hold here too.
 *
 * An op lists a DlopFusion among its extensions for each chain of ops whose work it does. A pipeline that has
 * such a chain may then run the op in its place. A chain of backward ops fuses the backward pass.
 *
 * The op is wired to the chain by name. Each of its parameters is called as one of the chain's is, with the
 * suffix `_k` to mean that of the chain's op k, counted from 0. With no suffix, an input or an attribute is
 * the only one of that name that comes from outside the chain, and an output is the last of that name. An
 * input that the chain lacks is absent, and such an attribute has its default. An output may be any tensor
 * that the chain makes; declare it optional, and it is null unless something else needs it.
 *
 * A chain stays unfused unless the op takes all its inputs and attributes, and gives all that is needed.
 */
#ifndef DLOP_PLUGIN_FUSION_H_
#define DLOP_PLUGIN_FUSION_H_

#include <lib_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#define DLOP_FUSION "dlop.fusion"
#define DLOP_FUSION_VERSION 1

/* The call that a pipeline would make. It has no shapes, since one plan serves them all. */
typedef struct DlopFusionQuery {
  size_t struct_size;
  DLDevice device;
  const DLDataType* dtypes; /* of the op's inputs; `bits` is 0 for an absent one */
  const DlopAttr* attrs;    /* the op's, in the signature's order */
  int32_t num_inputs;
  int32_t num_attrs;
} DlopFusionQuery;

/* DLOP_OK to take the call, and anything else to leave the chain alone. The answer may depend only on the
 * query and the machine. Runs on any thread, and on many at once. */
typedef DlopStatus (*DlopFusionPredicate)(void* context, const DlopFusionQuery* query);

/* All of it is the plugin's, and stays unchanged for as long as the process lives. */
typedef struct DlopFusion {
  size_t struct_size;
  /* Two or more names, "library.op", in the order that they run and with spaces between them. One that ends
   * in `?` may be missing. */
  const char* chain;
  DlopFusionPredicate accepts; /* null to take every call that the signature and the kernels allow */
  void* context;               /* for `accepts`; may be null */
} DlopFusion;

#ifdef __cplusplus
}
#endif

#endif /* DLOP_PLUGIN_FUSION_H_ */
