/* The elementwise extension of the plugin ABI. It is C99, and lib_api.h's rules hold here too.
 *
 * An op lists a DlopElementwise among its extensions to say that each output element depends only on the
 * input elements at its position. All its tensors are then `T[...]` for one float dtype, and its attributes
 * are floats, ints or bools. The host checks this at load, and may run the loops or the graph in place of
 * the op's kernels. dlop/elementwise.hpp writes all of this from one function.
 */
#ifndef DLOP_PLUGIN_ELEMENTWISE_H_
#define DLOP_PLUGIN_ELEMENTWISE_H_

#include <lib_api.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Names both an op's extension, a DlopElementwise, and a resource's, a DlopElementwiseService. */
#define DLOP_ELEMENTWISE "dlop.elementwise"
#define DLOP_ELEMENTWISE_VERSION 1

#define DLOP_MAX_NODES 16384
#define DLOP_TILE_STEP 16

typedef int32_t DlopNodeType;
enum {
  DLOP_NODE_REAL = 0, /* f64 for f64 tensors, and otherwise f32 */
  DLOP_NODE_BOOL = 1
};

/* Each means what its namesake in C does, and rounds on its own. New ones are only ever appended. A host
 * that meets one it does not know still runs the op's loops, but not its graph. */
typedef int32_t DlopOpcode;
enum {
  /* No operands. */
  DLOP_OPCODE_INPUT = 0,
  DLOP_OPCODE_ATTR = 1,
  DLOP_OPCODE_CONSTANT = 2,
  /* A real from a bool and two reals. */
  DLOP_OPCODE_WHERE = 3,
  /* A bool from two reals. */
  DLOP_OPCODE_LESS = 4,
  DLOP_OPCODE_LESS_EQUAL = 5,
  DLOP_OPCODE_EQUAL = 6,
  /* A bool from bools. */
  DLOP_OPCODE_NOT = 7,
  DLOP_OPCODE_AND = 8,
  DLOP_OPCODE_OR = 9,
  /* A real from two reals. */
  DLOP_OPCODE_ADD = 10,
  DLOP_OPCODE_SUBTRACT = 11,
  DLOP_OPCODE_MULTIPLY = 12,
  DLOP_OPCODE_DIVIDE = 13,
  DLOP_OPCODE_FMOD = 14,
  DLOP_OPCODE_COPYSIGN = 15,
  DLOP_OPCODE_POW = 16,
  DLOP_OPCODE_ATAN2 = 17,
  DLOP_OPCODE_HYPOT = 18,
  /* A real from one real. */
  DLOP_OPCODE_NEGATE = 19,
  DLOP_OPCODE_FABS = 20,
  DLOP_OPCODE_RINT = 21, /* ties to even */
  DLOP_OPCODE_FLOOR = 22,
  DLOP_OPCODE_CEIL = 23,
  DLOP_OPCODE_TRUNC = 24,
  DLOP_OPCODE_SQRT = 25,
  DLOP_OPCODE_CBRT = 26,
  DLOP_OPCODE_EXP = 27,
  DLOP_OPCODE_EXP2 = 28,
  DLOP_OPCODE_EXPM1 = 29,
  DLOP_OPCODE_LOG = 30,
  DLOP_OPCODE_LOG2 = 31,
  DLOP_OPCODE_LOG10 = 32,
  DLOP_OPCODE_LOG1P = 33,
  DLOP_OPCODE_SIN = 34,
  DLOP_OPCODE_COS = 35,
  DLOP_OPCODE_TAN = 36,
  DLOP_OPCODE_ASIN = 37,
  DLOP_OPCODE_ACOS = 38,
  DLOP_OPCODE_ATAN = 39,
  DLOP_OPCODE_SINH = 40,
  DLOP_OPCODE_COSH = 41,
  DLOP_OPCODE_TANH = 42,
  DLOP_OPCODE_ASINH = 43,
  DLOP_OPCODE_ACOSH = 44,
  DLOP_OPCODE_ATANH = 45,
  DLOP_OPCODE_ERF = 46,
  DLOP_OPCODE_ERFC = 47
};

/* One step of an expression. */
typedef struct DlopNode {
  DlopOpcode opcode;
  DlopNodeType type;
  int32_t operands[3]; /* earlier nodes, and then -1 */
  int32_t index;       /* which input or attribute, for those two opcodes */
  double constant;     /* for DLOP_OPCODE_CONSTANT */
} DlopNode;

/* Computes `count` elements, a positive multiple of DLOP_TILE_STEP, on the CPU. Each input and output is
 * there, dense, and aligned to its element. An output may be the very array of an input, but overlaps
 * nothing else. A result does not depend on its position. Runs on any thread, and on many at once. */
typedef DlopStatus (*DlopTileLoop)(void* context, const void* const* inputs, void* const* outputs,
                                   const double* attrs, int64_t count);

/* One function, both compiled and as a graph. All of it is the plugin's, and stays unchanged for as long as
 * the process lives. Inputs, outputs and attributes count in the signature's order. */
typedef struct DlopElementwise {
  size_t struct_size;
  DlopTileLoop loop_f32; /* f16 and bf16 are widened for it */
  DlopTileLoop loop_f64;
  void* context; /* for the loops; may be null */
  const DlopNode* nodes;
  const int32_t* results; /* a real node for each output */
  int32_t num_nodes;      /* up to DLOP_MAX_NODES */
  int32_t num_inputs;     /* 1 to 64 */
  int32_t num_outputs;    /* 1 to 64 */
  int32_t num_attrs;      /* up to 64 */
} DlopElementwise;

typedef struct DlopElementwiseService {
  size_t struct_size;
  /* Does the whole of a kernel's work, on the call's device. The call's tensors have one shape, one float
   * dtype and any strides; absent outputs are skipped. DlopOpResource's rules on threads and failure hold. */
  DlopStatus (*run)(const DlopCall* call, const DlopElementwise* function);
} DlopElementwiseService;

#ifdef __cplusplus
}
#endif

#endif /* DLOP_PLUGIN_ELEMENTWISE_H_ */
