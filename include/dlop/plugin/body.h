/* The extension of the plugin ABI by which an op gives its formula in place of kernels. It is C99, and
 * lib_api.h's rules hold here too.
 *
 * A body computes one entry of `...`. Each tensor is a row, such as T[..., D] or T[D], or a scalar, such as
 * T[...] or T[]. Attributes are floats, ints or bools. Define the op with no kernel and no backward: the host
 * runs the body on every device, and adds the op NAME_backward. dlop/rowwise.hpp writes all of this from one
 * function.
 */
#ifndef DLOP_PLUGIN_BODY_H_
#define DLOP_PLUGIN_BODY_H_

#include <dlop/plugin/elementwise.h>

#ifdef __cplusplus
extern "C" {
#endif

#define DLOP_BODY "dlop.body"
#define DLOP_BODY_VERSION 1

/* A body has these besides the elementwise opcodes, which work on rows of one length and on scalars. All are
 * real, and so are their operands. A size is a scalar that depends only on lengths and attributes. */
enum {
  DLOP_OPCODE_LENGTH = 64, /* (row) */
  DLOP_OPCODE_SUM = 65,    /* (row) */
  DLOP_OPCODE_MAX = 66,    /* (row); NaN if any element is */
  DLOP_OPCODE_FILL = 67,   /* (scalar, size): a row of that length */
  DLOP_OPCODE_RANGE = 68,  /* (start, step, length), all sizes: the row of start + i * step */
  DLOP_OPCODE_SLICE = 69,  /* (row, range): its elements at those positions, which must lie within it */
  DLOP_OPCODE_CONCAT = 70, /* (row, row) */
  /* (row, scalar): an element, counted from the end if negative. One out of range fails the call, unless
   * DLOP_OPCODE_WHERE, AND or OR on scalars keeps it from the results. */
  DLOP_OPCODE_INDEX = 71,
  DLOP_OPCODE_TIE = 72, /* (a, b), which are equal: a, whose gradient the two share */
  /* (value, seed, pull): `value`, with a derivative of the author's. `seed` is a SEED of the value, and
   * stands for its gradient. `pull` is a chain of PULL (argument, its gradient, the next or any other node).
   */
  DLOP_OPCODE_OWN_VJP = 73,
  DLOP_OPCODE_SEED = 74,
  DLOP_OPCODE_PULL = 75
};

/* What a compiled pass does with one of its arrays. */
typedef int32_t DlopUse;
enum {
  DLOP_USE_F32 = 0,    /* it reads or writes f32 elements */
  DLOP_USE_TENSOR = 1, /* the same, in the type that the loop is for */
  DLOP_USE_ADDED = 2,  /* it adds its results to f32 elements */
  DLOP_USE_SUM = 3,    /* it writes one f32, the sum of its results */
  DLOP_USE_MAX = 4     /* it writes one f32, the greatest of them, or NaN */
};

/* The host cuts a body into elementwise passes, which it interprets. If one has the very graph and uses of a
 * DlopPass, it runs that one's loops instead. */
typedef struct DlopPass {
  size_t struct_size;
  const DlopElementwise* function; /* its `loop_f32` keeps to `uses`, and its `loop_f64` is never run */
  DlopTileLoop loop_bf16;
  const DlopUse* uses; /* for each input, and then each output */
} DlopPass;

/* All of it is the plugin's, and stays unchanged for as long as the process lives. */
typedef struct DlopBody {
  size_t struct_size;
  const DlopNode* nodes;
  const int32_t* results; /* a real node for each output */
  int32_t num_nodes;      /* up to DLOP_MAX_NODES */
  int32_t num_inputs;
  int32_t num_outputs;
  int32_t num_attrs;
  const DlopPass* const* passes; /* may be null if there are none */
  int32_t num_passes;
} DlopBody;

#ifdef __cplusplus
}
#endif

#endif /* DLOP_PLUGIN_BODY_H_ */
