/* An extension of the plugin ABI for backward ops. It is C99, and lib_api.h's rules hold here too.
 *
 * An op lists a DlopOnlyFor to say that it reads an input's elements only to make one optional output, as a
 * linear layer's backward reads x only for the weight's gradient. While that output is unwanted, a pipeline
 * does not keep the input from the forward pass, and gives the op, or a fusion of it, uninitialised memory.
 */
#ifndef DLOP_PLUGIN_ONLY_FOR_H_
#define DLOP_PLUGIN_ONLY_FOR_H_

#include <lib_api.h>

#define DLOP_ONLY_FOR "dlop.only_for"
#define DLOP_ONLY_FOR_VERSION 1

/* All of it is the plugin's, and stays unchanged for as long as the process lives. */
typedef struct DlopOnlyFor {
  size_t struct_size;
  const char* input; /* names in the op's signature */
  const char* output;
} DlopOnlyFor;

#endif /* DLOP_PLUGIN_ONLY_FOR_H_ */
