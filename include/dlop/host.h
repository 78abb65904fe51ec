/* The embedding API, in C99. Use it to load plugins and run their ops. Link with libdlop.
 *
 *   1. dlop_load loads a plugin, and dlop_find_op finds one of its ops.
 *   2. dlop_context_create makes a context, which holds your services and settings.
 *   3. dlop_bind pairs the op with values for its attributes. Keep the resulting bound call.
 *   4. dlop_run checks the tensors and runs the op, as often as you like.
 *
 * examples/embed/embed.c is a complete program, and docs/embedding.md is the guide.
 *
 * The rules in lib_api.h on structs and pointers apply here too. You may call these functions from any
 * thread, and from many at once. Only one thread at a time may use a given DlopBoundCall or DlopPipeline.
 */
#ifndef DLOP_HOST_H_
#define DLOP_HOST_H_

#include <lib_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#define DLOP_API __attribute__((visibility("default")))

/* A function that can fail returns null on success. On failure it returns an error, which you must free. If
 * it has a parameter through which it returns a pointer, it then sets that pointer to null. */
typedef struct DlopError DlopError;
/* Returns the status code of `error`, or DLOP_OK if `error` is null. */
DLOP_API DlopStatus dlop_error_status(const DlopError* error);
/* Returns the message of `error`, which lasts until you free the error. For null, it is empty. */
DLOP_API const char* dlop_error_message(const DlopError* error);
/* Frees `error`, which may be null. */
DLOP_API void dlop_error_free(DlopError* error);

/* Returns the version of libdlop, such as "1.2.3". */
DLOP_API const char* dlop_version(void);

/* Returns the name that signatures use for `dtype`, such as "bf16", or null if dlop has no such dtype. */
DLOP_API const char* dlop_dtype_name(DLDataType dtype);
/* Returns the dtype that signatures call `name`. If the name is unknown, the result's `bits` is 0. */
DLOP_API DLDataType dlop_dtype_from_name(const char* name);

/* Libraries, ops and everything that they point to belong to libdlop, and last as long as the process. */
typedef struct DlopLibrary DlopLibrary;
typedef struct DlopOp DlopOp;

/* A loaded plugin. */
struct DlopLibrary {
  size_t struct_size;
  const char* name;
  const char* path;
  const DlopOp* const* ops; /* the first form (overload) of each op, in order of definition */
  int32_t num_ops;
  uint32_t abi_needed; /* as in DlopLibraryDef */
};

enum {
  DLOP_PARAM_OPTIONAL = 1,
  DLOP_PARAM_VARIADIC = 2,        /* a list of tensors */
  DLOP_PARAM_MUT = 4,             /* an input that the op writes */
  DLOP_PARAM_BATCHED = 8,         /* its shape starts with the batch dimensions `...` */
  DLOP_PARAM_SUMMED = 16,         /* an output that is a sum over `...` */
  DLOP_PARAM_SAVED = 32,          /* an output for the backward, which a framework should hide from users */
  DLOP_PARAM_DATA_DEPENDENT = 64, /* an output with a size that only the kernel knows */
  DLOP_PARAM_REUSES = 128,        /* an output that may be placed in the buffer of the input `alias` */
  DLOP_PARAM_VIEWS = 256,         /* an output that is a view of the input `alias` */
  DLOP_PARAM_MAY_BE_EMPTY = 512,  /* a list that may have no tensors */
  DLOP_PARAM_COUNTED = 1024       /* an output list whose length comes from attributes, not from inputs */
};

/* An input or an output, as the signature declares it.
 *
 * All input lists of a call have the same length, and so do all output lists. If a list is not the op's last
 * input, a call must have an entry for every input, with null for each absent one. */
typedef struct DlopParam {
  size_t struct_size;
  const char* name;
  const char* type; /* as written in the signature, such as "T[..., M, K]" */
  DlopFormat format;
  uint32_t flags;        /* DLOP_PARAM_* */
  int32_t alias;         /* the index of the input that it reuses or views, or -1 */
  int32_t rank;          /* the number of dimensions, not counting `...`; -1 if that number varies */
  int32_t type_variable; /* equal for params that must share a dtype; -1 if the dtype is not a variable */
  int32_t num_dtypes;
  const DLDataType* dtypes; /* the dtypes that it may have */
  /* For a saved output that only some gradients need, bit i is set if the gradient of input i needs it. For
   * any other param, this is 0. */
  uint64_t wanted_for;
} DlopParam;

enum {
  /* The attribute may be None, which is a DlopAttr whose `type` is 0. */
  DLOP_ATTR_PARAM_OPTIONAL = 1,
  /* The size of a tensor depends on the attribute. */
  DLOP_ATTR_PARAM_SIZE = 2,
  /* A rank, a dtype, the number of outputs or an inference callback depends on the attribute. */
  DLOP_ATTR_PARAM_FIXED = 4
};

/* An attribute, as the signature declares it. */
typedef struct DlopAttrParam {
  size_t struct_size;
  const char* name;
  DlopAttrType type;
  const DlopAttr* default_value; /* null if the attribute is required */
  uint32_t flags;                /* DLOP_ATTR_PARAM_* */
} DlopAttrParam;

typedef int32_t DlopWireRole;
enum { DLOP_WIRE_INPUT = 0, DLOP_WIRE_OUTPUT = 1, DLOP_WIRE_OUTPUT_GRAD = 2, DLOP_WIRE_INPUT_TANGENT = 3 };

/* Says what to pass as one input of a backward or a tangent op: an input or an output of the forward, the
 * gradient of an output, or the tangent of an input. `index` counts the forward's inputs or its outputs,
 * according to `role`. The new value of the `mut` input i counts as the output `num_outputs + i`. */
typedef struct DlopWire {
  DlopWireRole role;
  int32_t index;
} DlopWire;

/* One form of an op. An op has several forms, or overloads, if it accepts several sparse formats. */
struct DlopOp {
  size_t struct_size;
  const char* name;
  const char* signature;
  const char* doc; /* empty if there is none */
  const DlopLibrary* library;
  const DlopParam* const* inputs;
  const DlopParam* const* outputs;
  const DlopAttrParam* const* attrs;
  const int32_t* device_types; /* those of its kernels; includes DLOP_ANY_DEVICE if it runs anywhere */
  const DlopExtension* extensions;
  int32_t num_inputs;
  int32_t num_outputs;
  int32_t num_attrs;
  int32_t num_device_types;
  int32_t num_extensions;
  int32_t draws;  /* as in DlopOpDef */
  uint32_t flags; /* DLOP_OP_* */
  /* The op's next form, or null. The parameters of all forms have the same names. */
  const DlopOp* next_form;
  /* These three are null if the op has no backward. The backward's attributes are a subset of this op's. */
  const DlopOp* backward;
  const DlopWire* backward_inputs; /* for each input of the backward, what to pass */
  const int32_t* backward_outputs; /* for each output of the backward, the input whose gradient it is */
  /* The same three for the tangent op, which a plugin names through dlop/plugin/tangent.h. */
  const DlopOp* tangent;
  const DlopWire* tangent_inputs;
  const int32_t* tangent_outputs; /* for each output of the tangent op, the output whose tangent it is */
};

enum {
  /* If another file already has the library's name, take the name over. That file's ops keep working. */
  DLOP_LOAD_REPLACE = 1
};

/* Loads the plugin in the file `path`, which runs its code, and sets `*library` to its library. `flags` is 0
 * or DLOP_LOAD_REPLACE.
 *
 * Loading the same file again gives the same library. A new file at the same path replaces the old library.
 * A load that fails registers nothing. */
DLOP_API DlopError* dlop_load(const char* path, uint32_t flags, const DlopLibrary** library);

/* Sets `*op` to the op that is called `name`. A name of the form "library.op" finds an op in any loaded
 * library, and `library` may then be null. A plain "op" finds one in `library`. */
DLOP_API DlopError* dlop_find_op(const DlopLibrary* library, const char* name, const DlopOp** op);

/* Your replacements for dlop's own services. Leave null those that you do not replace.
 *
 * Each callback runs on the thread of the call that needs it, so it runs on many threads at once if they
 * share the context. To decline one request and have dlop's own service handle it, return DLOP_UNSUPPORTED.
 * A callback that gets a DlopOpResource may use it as a kernel would, for workspace, threads, the stream and
 * `fail`. */
typedef struct DlopServices {
  size_t struct_size;
  void* user; /* your data, passed to each callback; it must outlive the context and its bound calls */

  /* Sets `*memory` to `bytes` bytes on `device`, aligned to 64 bytes. dlop uses them for workspace and for
   * temporary copies, in work that it queues on `stream`. `user` is the field above. Set both this and
   * `release`, or neither. */
  DlopStatus (*allocate)(void* user, DLDevice device, void* stream, size_t bytes, void** memory);
  /* Takes back `memory`, which `allocate` gave for the same `device` and `stream`. Work that is already
   * queued on that stream may still use it, so free it in stream order. `user` is the field above. */
  DlopStatus (*release)(void* user, DLDevice device, void* stream, void* memory);

  /* Splits the items from 0 up to `count` into at most count / grain ranges. Calls `body` on each, with
   * `context` as its first argument, and waits for them all. Returns the status of a range that failed, if
   * any did. `count` is always at least twice `grain`. `user` is the field above. */
  DlopStatus (*parallel_for)(void* user, int64_t count, int64_t grain, DlopRangeBody body, void* context);

  /* Runs the request `gemm` for the kernel whose resource is `resource`. `user` is the field above.
   *
   * For this and the next two callbacks, dlop has checked the operands. None is empty, each `byte_offset` is
   * 0, and each `strides` is set. Here a, b and c have three dimensions and the same batch size. The rows of
   * c are contiguous, and so are either the rows or the columns of a and of b. */
  DlopStatus (*gemm)(void* user, DlopOpResource* resource, const DlopGemm* gemm);
  /* Runs the request `conv`, whose operands are contiguous. `user` and `resource` are as for `gemm`. */
  DlopStatus (*conv)(void* user, DlopOpResource* resource, const DlopConv* conv);
  /* Runs the request `activate`, whose operands are contiguous. `user` and `resource` are as for `gemm`. */
  DlopStatus (*activate)(void* user, DlopOpResource* resource, const DlopActivate* activate);

  /* Runs an op that a kernel calls. `op` is the name as the kernel wrote it, even if no loaded library has
   * such an op. `arguments` holds the tensors and the calling kernel's stream. `attrs` is an array of
   * `num_attrs` attributes. `user` and `resource` are as for `gemm`. */
  DlopStatus (*call)(void* user, DlopOpResource* resource, const char* op, const DlopArguments* arguments,
                     const DlopAttr* attrs, int32_t num_attrs);

  /* Returns your function table for the optional service with this `name` and `version`, when a kernel asks
   * its resource for it. Return null to let dlop answer. `user` is the field above. */
  const void* (*extension)(void* user, const char* name, uint32_t version);

  uint64_t flags; /* DLOP_SERVICES_* */
} DlopServices;

enum {
  /* Do not call `gemm`, `conv` or `activate` for tensors on the CPU. dlop's own code then gets each such
   * request whole, so it can fuse more, and need not copy a channels-last tensor. */
  DLOP_SERVICES_NOT_FOR_CPU = 1
};

/* Holds services, settings and a random generator. Any number of threads and bound calls may share one. */
typedef struct DlopContext DlopContext;

/* Sets `*context` to a new context, whose generator starts at seed 0. dlop copies `services`. Pass null to
 * use only dlop's own. */
DLOP_API DlopError* dlop_context_create(const DlopServices* services, DlopContext** context);
/* Frees `context`, which may be null. Calls that are bound to it keep working until you free them too. */
DLOP_API void dlop_context_free(DlopContext* context);

typedef int32_t DlopSetting;
enum {
  DLOP_SETTING_THREADS = 0,       /* the most threads for a call; 0, the default, follows OpenMP's setting */
  DLOP_SETTING_ALLOW_TF32 = 1,    /* 1 lets gemm and conv round f32 operands to TF32 */
  DLOP_SETTING_DETERMINISTIC = 2, /* 1 makes helpers, such as `conv`, repeat their results bit for bit */
  DLOP_SETTING_TRACE = 3          /* 1 marks each call for the device's profiler, with NVTX on CUDA */
};
/* Changes `setting` to `value` for every call that is bound to `context`. Each setting starts at 0. */
DLOP_API DlopError* dlop_context_set(DlopContext* context, DlopSetting setting, int64_t value);

/* Sets the whole state of the generator of `context`, which is a `seed` and an `offset`. The offset must be
 * a multiple of 4. */
DLOP_API DlopError* dlop_context_set_random_state(DlopContext* context, uint64_t seed, uint64_t offset);
/* Returns the state of the generator of `context` as a key. Then advances the generator past `draws` random
 * numbers for each element. Pass 0 to read the state without changing it. */
DLOP_API DlopRandomKey dlop_context_next_key(DlopContext* context, uint32_t draws);

/* An op with values for its attributes. It also holds all that lasts between runs: the kernel's state, the
 * plans that helpers such as `gemm` have made, and workspace. */
typedef struct DlopBoundCall DlopBoundCall;

/* Binds `op` to attribute values, and sets `*call` to the new bound call. It will run with the services and
 * settings of `context`. Each run picks the form of the op that matches its inputs.
 *
 * `attrs` is an array of `num_attrs` values, which dlop copies. It may be null if `num_attrs` is 0. An
 * attribute that you omit takes its default. You may pass an int for a float. */
DLOP_API DlopError* dlop_bind(DlopContext* context, const DlopOp* op, const DlopAttr* attrs,
                              int32_t num_attrs, DlopBoundCall** call);
/* Replaces all the attributes of `call`. `attrs` and `num_attrs` are as for dlop_bind. This is cheap if the
 * values have not changed. If it fails, the call keeps its old attributes. */
DLOP_API DlopError* dlop_rebind(DlopBoundCall* call, const DlopAttr* attrs, int32_t num_attrs);
/* Frees `call`, which may be null, together with its state, plans and workspace. */
DLOP_API void dlop_bound_call_free(DlopBoundCall* call);

/* Chooses the memory order of the outputs that `call` allocates. If `allowed` is 0, which is the default,
 * they are row-major. If it is 1, they keep the memory order of the inputs, as docs/signatures.md describes.
 * Your allocator must then honour the `strides` that dlop asks for, which never leave gaps. */
DLOP_API DlopError* dlop_allow_any_order(DlopBoundCall* call, int32_t allowed);

/* Checks `arguments` against the signature, and runs the op of `call` on them. If a check fails, nothing is
 * written. Tensors may have any strides and may overlap, but no two elements that the op writes may share
 * memory.
 *
 * If you capture a random op in a graph without giving it a key, each replay takes the context's next key.
 *
 * If you pass no tensor for a `views` output, the output is its input's buffer if that is contiguous, and is
 * otherwise a copy. */
DLOP_API DlopError* dlop_run(DlopBoundCall* call, const DlopArguments* arguments);

/* Repeats the last run of `call` on other memory, without any checks. That run must have succeeded. This
 * function fails for an op with sparse or data-dependent tensors.
 *
 * `data` holds the address of the first element of each input, and then of each output. It has an entry for
 * each absent tensor too. `stream` is as in DlopArguments.
 *
 * You promise that these tensors have the same dtypes, shapes, strides and device as the last ones. They must
 * be aligned to their elements, and must not overlap in any way that the last ones did not. */
DLOP_API DlopError* dlop_run_again(DlopBoundCall* call, void* const* data, void* stream);

/* Lets you do the work of dlop_run_again inline, as host.hpp does, and so save a function call.
 *
 *   1. If `num_tensors` is not the length of your `data`, call dlop_run_again instead.
 *   2. Set the `dl.data` of each of `tensors` to the matching entry of `data`.
 *   3. Call `compute(call)`.
 *   4. If its status or `unfinished` is not zero, return the result of `finish`.
 *
 * Any use of the bound call may change any field, so read the fields again for each run. */
typedef struct DlopShortcut {
  size_t struct_size;
  int32_t num_tensors;    /* -1 while there is no shortcut; a host need never offer one */
  int32_t unfinished;     /* not zero if the run has left the host something to clean up */
  DlopTensor* tensors[6]; /* the inputs, and then the outputs; a call with more has no shortcut */
  /* The op's kernel. Pass it the field `call`. */
  DlopStatus (*compute)(const DlopCall* call);
  const DlopCall* call;
  /* Completes a run. `bound_call` is the call that this shortcut belongs to, and `status` is what `compute`
   * returned. Returns what dlop_run_again would have returned. */
  DlopError* (*finish)(DlopBoundCall* bound_call, DlopStatus status);
} DlopShortcut;
/* Returns the shortcut of `call`, which lasts as long as the call. */
DLOP_API const DlopShortcut* dlop_shortcut(DlopBoundCall* call);

/* The outcome of a run. If the run failed, it has no outputs. */
typedef struct DlopResult {
  size_t struct_size;
  const DlopOp* form;               /* the form of the op that the run picked */
  const DlopTensor* const* outputs; /* an absent output is null */
  int32_t num_outputs;
  DlopRandomKey random; /* the key that a random op used, which its backward needs */
  int32_t partial;      /* 1 if dlop_run or dlop_run_again failed, and may already have written something */
} DlopResult;
/* Returns the outcome of the last run of `call`. It belongs to the call, and lasts until you next use it. */
DLOP_API const DlopResult* dlop_result(DlopBoundCall* call);

/* Runs the backward of the op of `call`, to compute the gradients of that op's inputs.
 *
 * `forward` holds the inputs, the outputs and the random key of the forward run. Only the tensors that the
 * backward names need their data, and you may omit the outputs that it does not name. Pass a `mut` input as
 * it was before the write. Its new value counts as an extra output, after the others, both here and in
 * `gradients`.
 *
 * `gradients` holds the arguments of the backward run:
 *   - Its inputs are the gradients of the forward's outputs. Null stands for zeros.
 *   - Its outputs are the gradients of the forward's inputs. So `unwanted` and `allocate` number them as the
 *     forward numbers its inputs.
 *   - Its stream is the one on which the backward runs.
 *
 * If an input was broadcast, dlop sums its gradient to the input's shape. Afterwards dlop_result lists the
 * gradients, with null for each one that was unwanted or that the backward does not compute. */
DLOP_API DlopError* dlop_run_backward(DlopBoundCall* call, const DlopArguments* forward,
                                      const DlopArguments* gradients);

/* Validates the indices of the sparse `tensor`, and sets DLOP_TENSOR_VALIDATED in its flags, so that runs can
 * skip that check. It uses the services of `context`. On a device it works on `stream` and waits for it, so
 * it fails while that stream is being captured in a graph. */
DLOP_API DlopError* dlop_validate_sparse(DlopContext* context, DlopTensor* tensor, void* stream);

/* Waits for the work that is queued on `stream`, which belongs to `device`. Use it if your program does not
 * link the device's runtime. It fails while the stream is being captured in a graph. */
DLOP_API DlopError* dlop_wait(DLDevice device, void* stream);

/* Returns the DlopDim for the symbol with this `number`. Your own symbols are numbered first, from 0. The
 * nodes that inference creates follow them. */
#define DLOP_DIM_SYMBOL(number) (INT64_MIN + (number))
/* Returns the number of the symbol `dim`. */
#define DLOP_DIM_SYMBOL_NUMBER(dim) ((dim) - INT64_MIN)

/* The `op` of a node for a size that only the kernel knows. That size lies between 0 and the node's `a`. */
#define DLOP_DIM_DATA_DEPENDENT 0

/* A symbolic size that inference has computed, by applying `op` to `a` and `b`. */
typedef struct DlopDimNode {
  DlopDimOp op;
  DlopDim a; /* each operand is a number, one of your symbols, or an earlier node */
  DlopDim b;
} DlopDimNode;

/* The result of dlop_infer. It belongs to the bound call, and lasts until you next use that call. */
typedef struct DlopInferred {
  size_t struct_size;
  const DlopShape* outputs;
  const DlopDimNode* nodes;  /* node i is DLOP_DIM_SYMBOL(num_symbols + i) */
  const DlopDim* conditions; /* the outputs are valid only if none of these is 0 */
  int32_t num_outputs;
  int32_t num_nodes;
  int32_t num_conditions;
} DlopInferred;

/* Infers the shapes and dtypes of the outputs of `call` without running it, and sets `*inferred` to them. It
 * uses the form of the op that you passed to dlop_bind.
 *
 * `inputs` is an array of `num_inputs` shapes, in the same order as the inputs of DlopArguments. Each of
 * their dimensions is a number, or DLOP_DIM_SYMBOL(i) for some i below `num_symbols`. When shapes broadcast,
 * dlop assumes that a symbol is not 1. */
DLOP_API DlopError* dlop_infer(DlopBoundCall* call, const DlopShape* inputs, int32_t num_inputs,
                               int32_t num_symbols, const DlopInferred** inferred);

/* A pipeline is a chain of ops that runs as one step forward and one step backward. dlop fuses its ops where
 * dlop/plugin/fusion.h or the elementwise extension allows. Only one thread at a time may use it.
 *
 * An op's main output is its first output that is not `saved`. It becomes the next op's first input.
 *
 * The pipeline's inputs are the first op's first input, followed by the other inputs of each op in turn. Its
 * outputs are the last op's main output, followed by the other outputs of each op that are not `saved`. */
typedef struct DlopPipeline DlopPipeline;

/* One op of a pipeline. The op must have no sparse tensor, no list and no data-dependent output, and its
 * first input must not be `mut`. */
typedef struct DlopStage {
  size_t struct_size;
  const DlopOp* op;
  const DlopAttr* attrs; /* as for dlop_bind */
  int32_t num_attrs;
  uint64_t absent; /* set bit i to omit the optional input i, which is then not an input of the pipeline */
} DlopStage;

enum {
  /* Run each op separately. */
  DLOP_PIPELINE_UNFUSED = 1,
  /* The same as dlop_allow_any_order. A step's `allocate` must then honour the strides that it is given. */
  DLOP_PIPELINE_ANY_ORDER = 2
};

/* Sets `*pipeline` to a new pipeline, which will run with the services and settings of `context`. `stages` is
 * an array of `num_stages` ops, which dlop copies. `flags` is 0, or a combination of DLOP_PIPELINE_*.
 *
 * The pipeline uses the fusions of the libraries that are loaded at this moment. */
DLOP_API DlopError* dlop_pipeline_create(DlopContext* context, const DlopStage* stages, int32_t num_stages,
                                         uint32_t flags, DlopPipeline** pipeline);
/* Frees `pipeline`, which may be null. */
DLOP_API void dlop_pipeline_free(DlopPipeline* pipeline);

/* Replaces all the attributes of one op of `pipeline`. `stage` is that op's index, counted from 0. `attrs`
 * and `num_attrs` are as for dlop_bind.
 *
 * The pipeline keeps its plans and its kernels' state, unless a dtype changes, an attribute changes to or
 * from None, or a fusion no longer applies. A backward step must run with the attributes that its forward
 * step had. */
DLOP_API DlopError* dlop_pipeline_rebind(DlopPipeline* pipeline, int32_t stage, const DlopAttr* attrs,
                                         int32_t num_attrs);

/* The arguments of one forward or backward step.
 *
 * All of a step's memory belongs to you, and dlop refers to each buffer by a number. The buffers of the
 * tensors that you pass are numbered first: `inputs` in a forward step, or `gradients` and then `saved` in a
 * backward step. The buffers that the step allocates follow them. */
typedef struct DlopStep {
  size_t struct_size;
  const DlopTensor* const* inputs; /* a backward step reads only their shapes, dtypes and devices */
  const uint8_t* wanted;           /* for each input, 1 if you need its gradient; null if you need none */

  /* These three are for a backward step. Its `inputs`, `wanted` and `random` must match the forward's. */
  const DlopTensor* const* gradients; /* the gradient of each output; a null entry stands for zeros */
  const uint8_t* donated;             /* for each gradient, 1 if the step may overwrite it; null for none */
  const DlopTensor* const* saved;     /* as the forward step gave them; a contiguous one may be reshaped */

  int32_t num_inputs;
  int32_t num_gradients;
  int32_t num_saved;

  /* Allocates the buffer with the number `buffer`. `tensor` holds its device, dtype and shape. Set
   * `tensor->data` to new contiguous memory, which you own even if the step then fails. `context` is
   * `allocate_context`. */
  DlopStatus (*allocate)(void* context, int32_t buffer, DLTensor* tensor);
  /* Tells you that the step will queue no more work that uses `buffer`, which is the number of a buffer that
   * you passed or allocated. `context` is `allocate_context`. This callback may be null. */
  void (*release)(void* context, int32_t buffer);
  void* allocate_context;

  void* stream;                /* as in DlopArguments */
  const DlopRandomKey* random; /* as in DlopArguments */
} DlopStep;

/* A tensor that a step returns, and the number of the buffer that holds it. Several tensors may share one
 * buffer. `tensor` is null if the tensor is absent. */
typedef struct DlopStepTensor {
  const DLTensor* tensor;
  int32_t buffer;
} DlopStepTensor;

/* The outcome of a step. It belongs to the pipeline, and lasts until you next use that pipeline. */
typedef struct DlopStepResult {
  size_t struct_size;
  const DlopStepTensor* outputs; /* the pipeline's outputs, or the inputs' gradients, absent if unwanted */
  const DlopStepTensor* saved;   /* the tensors that you must keep unchanged for the backward step */
  int32_t num_outputs;
  int32_t num_saved;
  DlopRandomKey random; /* the key that the step's random ops shared */
} DlopStepResult;

/* Runs `pipeline` forward on the arguments in `step`, and sets `*result` to its outputs and saved tensors.
 *
 * Of the tensors that you pass, the step writes only the `mut` inputs. If another input overlaps one of
 * those, the step reads the values that it had before the step. If a check fails, nothing is written. */
DLOP_API DlopError* dlop_pipeline_forward(DlopPipeline* pipeline, const DlopStep* step,
                                          const DlopStepResult** result);
/* Runs `pipeline` backward on the arguments in `step`, and sets `*result` to the gradients of its inputs.
 *
 * Of the tensors that you pass, the step writes only the donated gradients. If a check fails, nothing is
 * written. */
DLOP_API DlopError* dlop_pipeline_backward(DlopPipeline* pipeline, const DlopStep* step,
                                           const DlopStepResult** result);

/* Where a tensor of a forward step comes from. It is the output `index` of the op `stage`. If `stage` is -1,
 * it is the pipeline's input `index`. */
typedef struct DlopStepSource {
  int32_t stage;
  int32_t index;
} DlopStepSource;

/* Describes how a pipeline runs a step. It belongs to the pipeline, and lasts until you next use that. */
typedef struct DlopPlan {
  size_t struct_size;
  const char* text;            /* the calls in each direction, for people to read */
  const DlopStepSource* saved; /* where each saved tensor comes from */
  int32_t num_saved;
  int64_t serial; /* how many plans the pipeline made before this one; use it to notice replanning */
} DlopPlan;

/* Sets `*plan` to the plan by which `pipeline` would run `step`, and makes that plan if it does not yet
 * exist. It reads only the step's `wanted`, and the dtypes and devices of its inputs. If `step` is null, it
 * gives the plan of the latest step. */
DLOP_API DlopError* dlop_pipeline_plan(DlopPipeline* pipeline, const DlopStep* step, const DlopPlan** plan);

#ifdef __cplusplus
}
#endif

#endif /* DLOP_HOST_H_ */
