/* The embedding API, in C99: load plugins, bind their ops, and run them. Link with libdlop.
 *
 * lib_api.h's rules on structs and pointers hold here too. Functions may be called from any thread,
 * and from many at once, but a DlopBoundCall serves one thread at a time.
 */
#ifndef DLOP_HOST_H_
#define DLOP_HOST_H_

#include <lib_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#define DLOP_API __attribute__((visibility("default")))

/* A function that can fail returns null, or an error that its caller must free. */
typedef struct DlopError DlopError;
DLOP_API DlopStatus dlop_error_status(const DlopError* error);
DLOP_API const char* dlop_error_message(const DlopError* error); /* lasts as long as `error` */
DLOP_API void dlop_error_free(DlopError* error);                 /* takes null too */

/* This library's version, such as "1.2.3". */
DLOP_API const char* dlop_version(void);

/* A dtype's name in signatures, such as "bf16"; null if dlop has no such dtype. */
DLOP_API const char* dlop_dtype_name(DLDataType dtype);
/* The reverse; `bits` is 0 if the name is unknown. */
DLOP_API DLDataType dlop_dtype_from_name(const char* name);

/* Libraries, ops and all that describes them belong to the registry, and last as long as the process. */
typedef struct DlopLibrary DlopLibrary;
typedef struct DlopOp DlopOp;

struct DlopLibrary {
  size_t struct_size;
  const char* name;
  const char* path;
  const DlopOp* const* ops; /* the first form of each, in the order of definition */
  int32_t num_ops;
  uint32_t abi_needed;
};

enum {
  DLOP_PARAM_OPTIONAL = 1,
  DLOP_PARAM_VARIADIC = 2,
  DLOP_PARAM_MUT = 4,
  DLOP_PARAM_BATCHED = 8,         /* its shape starts with `...` */
  DLOP_PARAM_SUMMED = 16,         /* an output that is a sum over `...` */
  DLOP_PARAM_SAVED = 32,          /* an output meant for the backward, which bridges hide from users */
  DLOP_PARAM_DATA_DEPENDENT = 64, /* an output with a size that only the kernel knows */
  DLOP_PARAM_REUSES = 128,        /* an output that may be given the buffer of input `alias` */
  DLOP_PARAM_VIEWS = 256,         /* an output that is the buffer of input `alias` */
  DLOP_PARAM_MAY_BE_EMPTY = 512,  /* a list that may have no tensor */
  DLOP_PARAM_COUNTED = 1024       /* a list of outputs whose length the attributes give, and not the inputs */
};

/* An input or an output, as the signature declares it. A variadic one is a list. All lists among a call's
 * inputs have one length, and so have all among its outputs. If a list is not the last input, a call must
 * have a place for every input, absent ones included. */
typedef struct DlopParam {
  size_t struct_size;
  const char* name;
  const char* type; /* as written, such as "T[..., M, K]" */
  DlopFormat format;
  uint32_t flags;        /* DLOP_PARAM_* */
  int32_t alias;         /* an input's index, or -1 */
  int32_t rank;          /* not counting `...`; -1 if that varies */
  int32_t type_variable; /* equal for params that must have one dtype; -1 if the dtype is not a variable */
  int32_t num_dtypes;
  const DLDataType* dtypes; /* those that it may have */
  /* For a saved output that only some gradients need: bit i is set for that of input i. Otherwise 0. */
  uint64_t wanted_for;
} DlopParam;

enum {
  DLOP_ATTR_PARAM_OPTIONAL = 1, /* it may be None: a DlopAttr whose type is 0 */
  DLOP_ATTR_PARAM_SIZE = 2,     /* a tensor's size depends on it */
  DLOP_ATTR_PARAM_FIXED = 4     /* a rank, a dtype, the number of outputs or an inference callback does */
};

typedef struct DlopAttrParam {
  size_t struct_size;
  const char* name;
  DlopAttrType type;
  const DlopAttr* default_value; /* null if it is required */
  uint32_t flags;                /* DLOP_ATTR_PARAM_* */
} DlopAttrParam;

typedef int32_t DlopWireRole;
enum { DLOP_WIRE_INPUT = 0, DLOP_WIRE_OUTPUT = 1, DLOP_WIRE_OUTPUT_GRAD = 2, DLOP_WIRE_INPUT_TANGENT = 3 };

/* Where an input of a backward or a tangent op comes from. `index` counts the forward's inputs or outputs.
 * The new value of the `mut` input i counts as the output `num_outputs + i`. */
typedef struct DlopWire {
  DlopWireRole role;
  int32_t index;
} DlopWire;

struct DlopOp {
  size_t struct_size;
  const char* name;
  const char* signature;
  const char* doc; /* empty if there is none */
  const DlopLibrary* library;
  const DlopParam* const* inputs;
  const DlopParam* const* outputs;
  const DlopAttrParam* const* attrs;
  const int32_t* device_types; /* of its kernels; DLOP_ANY_DEVICE among them if it runs anywhere */
  const DlopExtension* extensions;
  int32_t num_inputs;
  int32_t num_outputs;
  int32_t num_attrs;
  int32_t num_device_types;
  int32_t num_extensions;
  int32_t draws;
  uint32_t flags; /* DLOP_OP_* */
  /* The same op for other formats of input, or null. All forms have the same parameters by name. */
  const DlopOp* next_form;
  /* These three are null if the op has no backward. The backward's attributes are among the forward's. */
  const DlopOp* backward;
  const DlopWire* backward_inputs; /* for each input of the backward */
  const int32_t* backward_outputs; /* for each output of the backward: the input whose gradient it is */
  /* The same for the op that dlop/plugin/tangent.h names. Its outputs are the tangents of outputs. */
  const DlopOp* tangent;
  const DlopWire* tangent_inputs;
  const int32_t* tangent_outputs;
};

enum {
  /* Take over the library's name if another file has it. The other's ops go on working. */
  DLOP_LOAD_REPLACE = 1
};

/* Loads a plugin, which runs its code. Loading the same file again gives the same library, and a new
 * file at the same path replaces the old one. A failed load registers nothing. */
DLOP_API DlopError* dlop_load(const char* path, uint32_t flags, const DlopLibrary** library);

/* Finds an op by "library.op"; or, given `library`, by "op" within it. `library` may be null. */
DLOP_API DlopError* dlop_find_op(const DlopLibrary* library, const char* name, const DlopOp** op);

/* Replacements for dlop's own services. Leave null those that you do not replace. Each runs on the
 * thread of the call that needs it, so on many at once if the context is shared. To pass one request on
 * to dlop's own service, return DLOP_UNSUPPORTED. Those that get a resource may use it as a kernel
 * would, for workspace, threads, the stream and `fail`. */
typedef struct DlopServices {
  size_t struct_size;
  void* user; /* the first argument of each; it must outlive the context and its bound calls */

  /* Workspace and staged copies, aligned to 64 bytes, in the order of `stream`. Set both or neither. */
  DlopStatus (*allocate)(void* user, DLDevice device, void* stream, size_t bytes, void** memory);
  DlopStatus (*release)(void* user, DLDevice device, void* stream, void* memory);

  /* As in DlopOpResource, but `count` is at least twice `grain`. */
  DlopStatus (*parallel_for)(void* user, int64_t count, int64_t grain, DlopRangeBody body, void* context);

  /* Operands are checked and not empty, with `byte_offset` 0 and `strides` set. For gemm, a, b and c
   * have three dimensions and one batch size; the rows of c are dense, as are the rows or the columns
   * of a and b. Those of conv and activate are dense. */
  DlopStatus (*gemm)(void* user, DlopOpResource* resource, const DlopGemm* gemm);
  DlopStatus (*conv)(void* user, DlopOpResource* resource, const DlopConv* conv);
  DlopStatus (*activate)(void* user, DlopOpResource* resource, const DlopActivate* activate);

  /* A kernel's call of another op, with the name as the kernel gave it, registered or not. */
  DlopStatus (*call)(void* user, DlopOpResource* resource, const char* op, const DlopArguments* arguments,
                     const DlopAttr* attrs, int32_t num_attrs);

  /* Answers DlopOpResource's `extension`. */
  const void* (*extension)(void* user, const char* name, uint32_t version);

  uint64_t flags; /* DLOP_SERVICES_* */
} DlopServices;

enum {
  /* `gemm`, `conv` and `activate` are not asked about tensors on the CPU. dlop's own code then serves those
   * whole, so it can fuse more, and need not copy a tensor whose channels are last. */
  DLOP_SERVICES_NOT_FOR_CPU = 1
};

/* Services, settings and a random generator. Any number of threads and bound calls may share one. */
typedef struct DlopContext DlopContext;

/* `services` is copied, and may be null. The generator starts at seed 0. */
DLOP_API DlopError* dlop_context_create(const DlopServices* services, DlopContext** context);
/* Takes null too. Calls that are bound to the context keep it alive. */
DLOP_API void dlop_context_free(DlopContext* context);

typedef int32_t DlopSetting;
enum {
  DLOP_SETTING_THREADS = 0,       /* at most this many; 0, the default, follows OpenMP's setting */
  DLOP_SETTING_ALLOW_TF32 = 1,    /* 1 lets gemm and conv round f32 operands to TF32 */
  DLOP_SETTING_DETERMINISTIC = 2, /* 1 keeps helpers to algorithms that repeat bit for bit */
  DLOP_SETTING_TRACE = 3          /* 1 marks each call for the device's profiler: NVTX on CUDA */
};
DLOP_API DlopError* dlop_context_set(DlopContext* context, DlopSetting setting, int64_t value);

/* The generator's whole state is a seed and an offset, which is a multiple of 4. */
DLOP_API DlopError* dlop_context_set_random_state(DlopContext* context, uint64_t seed, uint64_t offset);
/* Returns the state as a key, and moves past `draws` draws for each element; 0 only reads it. */
DLOP_API DlopRandomKey dlop_context_next_key(DlopContext* context, uint32_t draws);

/* An op with its attributes, and all that it keeps between runs: state, plans and workspace. */
typedef struct DlopBoundCall DlopBoundCall;

/* `attrs` is copied, and may be null if `num_attrs` is 0. Those left out take their defaults. An int
 * serves as a float. Each run picks the form of `op` that suits its inputs. */
DLOP_API DlopError* dlop_bind(DlopContext* context, const DlopOp* op, const DlopAttr* attrs,
                              int32_t num_attrs, DlopBoundCall** call);
/* Replaces all the attributes, cheaply if they are the same. On failure the old ones stay. */
DLOP_API DlopError* dlop_rebind(DlopBoundCall* call, const DlopAttr* attrs, int32_t num_attrs);
DLOP_API void dlop_bound_call_free(DlopBoundCall* call); /* takes null too */

/* With 1, new outputs keep the memory order of the inputs, as docs/signatures.md describes. The allocator
 * must then give each the `strides` that it is asked for, which leave no gaps. By default they are row-major.
 */
DLOP_API DlopError* dlop_allow_any_order(DlopBoundCall* call, int32_t allowed);

/* Checks the arguments, and runs the op. A refused call writes nothing. Tensors may have any strides
 * and may overlap, but no two elements that the op writes may share memory.
 *
 * A random op that is captured in a graph with no key takes the context's next key at each replay.
 *
 * A view that is not given a tensor is its input's buffer if that is dense, and otherwise a copy. */
DLOP_API DlopError* dlop_run(DlopBoundCall* call, const DlopArguments* arguments);

/* Repeats the last run, which must have succeeded, on other memory and with no checks. `data` has the
 * address of the first element of each input and then each output, absent ones included. You vouch
 * that these tensors are as the last ones were in dtype, shape, strides and device, that they are
 * aligned to their elements, and that they overlap no more than those did. Refused for an op with
 * sparse or data-dependent tensors. */
DLOP_API DlopError* dlop_run_again(DlopBoundCall* call, void* const* data, void* stream);

/* Lets a caller do dlop_run_again inline, as host.hpp does, and save a call. If `num_tensors` is the length
 * of `data`: set each tensor's `dl.data`, get the status of `compute(call)`, and if that or `unfinished` is
 * not zero, return `finish(bound_call, status)`. Otherwise call dlop_run_again. Any use of the bound call may
 * change any field. */
typedef struct DlopShortcut {
  size_t struct_size;
  int32_t num_tensors; /* -1 while there is no shortcut, which any host may leave it at */
  int32_t unfinished;
  DlopTensor* tensors[6];
  DlopStatus (*compute)(const DlopCall* call);
  const DlopCall* call;
  DlopError* (*finish)(DlopBoundCall* bound_call, DlopStatus status);
} DlopShortcut;
DLOP_API const DlopShortcut* dlop_shortcut(DlopBoundCall* call); /* lasts as long as `call` */

/* What the last run gave, which is no outputs if it failed. It belongs to the bound call, and lasts until
 * that is next used. */
typedef struct DlopResult {
  size_t struct_size;
  const DlopOp* form;
  const DlopTensor* const* outputs; /* null where one is absent */
  int32_t num_outputs;
  DlopRandomKey random; /* the key that a random op used, which its backward needs */
  int32_t partial;      /* 1 if dlop_run or dlop_run_again failed once it may have begun to write */
} DlopResult;
DLOP_API const DlopResult* dlop_result(DlopBoundCall* call);

/* Runs the backward of a bound op, to get the gradients of its inputs.
 *
 * `forward` holds the inputs, outputs and random key of the forward run. Only the tensors that the
 * backward names need their data; outputs that it does not name may be left out. A `mut` input is as it
 * was before the write, and its new value counts as an output, after the others, here and in `gradients`.
 *
 * In `gradients`, the inputs are the gradients of the forward's outputs, null standing for zeros. The
 * outputs, `unwanted` and `allocate` count the forward's inputs, and the stream is the one used. The
 * gradient of an input that was broadcast is summed to its shape. dlop_result then lists the
 * gradients, with null for those that are unwanted or that the backward does not give. */
DLOP_API DlopError* dlop_run_backward(DlopBoundCall* call, const DlopArguments* forward,
                                      const DlopArguments* gradients);

/* Validates a sparse tensor's indices and sets DLOP_TENSOR_VALIDATED, so that runs need not. */
DLOP_API DlopError* dlop_validate_sparse(DlopContext* context, DlopTensor* tensor, void* stream);

/* Waits for the work queued on a stream, for an embedder that has no way of its own to order that work. */
DLOP_API DlopError* dlop_wait(DLDevice device, void* stream);

/* Symbolic dimensions are numbered: first the caller's symbols, then the nodes that inference makes. */
#define DLOP_DIM_SYMBOL(number) (INT64_MIN + (number))
#define DLOP_DIM_SYMBOL_NUMBER(dim) ((dim) - INT64_MIN)

/* A node's `op` for a size that only the kernel knows: from 0 to `a`. */
#define DLOP_DIM_DATA_DEPENDENT 0

typedef struct DlopDimNode {
  DlopDimOp op;
  DlopDim a; /* numbers, symbols or earlier nodes */
  DlopDim b;
} DlopDimNode;

/* It belongs to the bound call, and lasts until that is next used. */
typedef struct DlopInferred {
  size_t struct_size;
  const DlopShape* outputs;
  const DlopDimNode* nodes;  /* node i is DLOP_DIM_SYMBOL(num_symbols + i) */
  const DlopDim* conditions; /* each must not be 0 for the outputs to hold */
  int32_t num_outputs;
  int32_t num_nodes;
  int32_t num_conditions;
} DlopInferred;

/* Gives the outputs' shapes and dtypes without running anything, for the form of the op that was
 * bound. Dimensions of `inputs` are numbers, or DLOP_DIM_SYMBOL(i) for i below `num_symbols`. In
 * broadcasting, a symbol is taken not to be 1. */
DLOP_API DlopError* dlop_infer(DlopBoundCall* call, const DlopShape* inputs, int32_t num_inputs,
                               int32_t num_symbols, const DlopInferred** inferred);

/* A pipeline is a chain of ops that runs as one step in each direction, fused where dlop/plugin/fusion.h or
 * the elementwise extension allows. Each op's first input is the last op's first output that is not saved.
 *
 * A pipeline's inputs are its first op's first, and then every op's other inputs, in order. Its outputs are
 * its last op's first, and then every op's other outputs that are not saved. It serves one thread at a time.
 */
typedef struct DlopPipeline DlopPipeline;

/* An op with no sparse, variadic or data-dependent tensor, and whose first input is not `mut`. */
typedef struct DlopStage {
  size_t struct_size;
  const DlopOp* op;
  const DlopAttr* attrs; /* as for dlop_bind */
  int32_t num_attrs;
  uint64_t absent; /* bit i is set if the optional input i is left out, and so is no input of the pipeline */
} DlopStage;

enum {
  DLOP_PIPELINE_UNFUSED = 1,
  /* As dlop_allow_any_order: a step's `allocate` must then heed the strides that it is given. */
  DLOP_PIPELINE_ANY_ORDER = 2
};

/* `stages` is copied. The fusions are those of the libraries that are loaded now. */
DLOP_API DlopError* dlop_pipeline_create(DlopContext* context, const DlopStage* stages, int32_t num_stages,
                                         uint32_t flags, DlopPipeline** pipeline);
DLOP_API void dlop_pipeline_free(DlopPipeline* pipeline); /* takes null too */

/* As dlop_rebind, for one stage. Plans and kernels' state are kept, unless a dtype changes, an attribute
 * becomes or ceases to be None, or a fusion no longer applies. A backward step must have the attributes that
 * its forward step had. */
DLOP_API DlopError* dlop_pipeline_rebind(DlopPipeline* pipeline, int32_t stage, const DlopAttr* attrs,
                                         int32_t num_attrs);

/* The argument of a step. Its memory is the caller's, and is known by number: the buffers of the tensors that
 * were given come first (forward: `inputs`; backward: `gradients`, then `saved`), and then the new ones. */
typedef struct DlopStep {
  size_t struct_size;
  const DlopTensor* const* inputs; /* a backward step reads only their shapes, dtypes and devices */
  const uint8_t* wanted;           /* for each input, 1 if its gradient is; null for none */

  /* For a backward step, whose `inputs`, `wanted` and `random` are as they were in the forward step. */
  const DlopTensor* const* gradients; /* for each output; a null one stands for zeros */
  const uint8_t* donated;             /* for each gradient, 1 if the step may overwrite it; null for none */
  const DlopTensor* const* saved;     /* as the forward step gave them; a dense one may have any shape */

  int32_t num_inputs;
  int32_t num_gradients;
  int32_t num_saved;

  /* Sets `tensor->data` to a new dense buffer, which the caller owns even if the step then fails. */
  DlopStatus (*allocate)(void* context, int32_t buffer, DLTensor* tensor);
  /* Says that the work queued so far is the last to use a buffer, given or new. May be null. */
  void (*release)(void* context, int32_t buffer);
  void* allocate_context;

  void* stream;                /* as in DlopArguments */
  const DlopRandomKey* random; /* likewise */
} DlopStep;

/* A tensor, and the buffer that it lies in. Several may share one. `tensor` is null if it is absent. */
typedef struct DlopStepTensor {
  const DLTensor* tensor;
  int32_t buffer;
} DlopStepTensor;

/* It belongs to the pipeline, and lasts until that is next used. */
typedef struct DlopStepResult {
  size_t struct_size;
  const DlopStepTensor* outputs; /* of a backward step: the gradient of each input, absent unless wanted */
  const DlopStepTensor* saved;   /* what the backward step needs unchanged */
  int32_t num_outputs;
  int32_t num_saved;
  DlopRandomKey random; /* the key that the random ops shared */
} DlopStepResult;

/* A step writes no given tensor but `mut` inputs and donated gradients, and a refused one writes nothing.
 * Inputs that overlap a `mut` one are read as they were before the step. */
DLOP_API DlopError* dlop_pipeline_forward(DlopPipeline* pipeline, const DlopStep* step,
                                          const DlopStepResult** result);
DLOP_API DlopError* dlop_pipeline_backward(DlopPipeline* pipeline, const DlopStep* step,
                                           const DlopStepResult** result);

/* Where a tensor of a forward step comes from: an output of a stage, or with stage -1 an input. */
typedef struct DlopStepSource {
  int32_t stage;
  int32_t index;
} DlopStepSource;

/* It belongs to the pipeline, and lasts until that is next used. */
typedef struct DlopPlan {
  size_t struct_size;
  const char* text; /* the calls of each direction, for people to read */
  const DlopStepSource* saved;
  int32_t num_saved;
  int64_t serial; /* how many plans the pipeline had made before this one, which shows replanning */
} DlopPlan;

/* Gives the plan for a step, and makes it if need be, as the step itself would. It reads only `wanted`, and
 * the inputs' dtypes and devices. A null `step` means the latest one. */
DLOP_API DlopError* dlop_pipeline_plan(DlopPipeline* pipeline, const DlopStep* step, const DlopPlan** plan);

#ifdef __cplusplus
}
#endif

#endif /* DLOP_HOST_H_ */
