/* The dlop plugin ABI. It is C99, and needs only DLPack.
 *
 * A plugin is a shared object that exports one function, dlop_plugin_entry. It links no library of dlop's.
 * The host, which is the runtime that loads it, passes every service in as a table of function pointers.
 *
 *   1. The host loads the plugin, and calls dlop_plugin_entry with a DlopRegistrar.
 *   2. The plugin names its library, or set of ops. It then defines each op, with a signature and kernels.
 *   3. For each call, the host checks the arguments against the signature, and provides the outputs.
 *   4. The host calls the kernel's `compute` with a DlopCall. That holds the tensors, the attributes, and a
 *      DlopOpResource, through which the kernel gets memory, threads, GEMM and other services.
 *
 * examples/basics/basics.c is a complete plugin, and docs/signatures.md defines the signature language.
 *
 * Compatibility
 *   - A struct that starts with `struct_size` is always passed by pointer, and grows only by appending.
 *     The code that fills one in sets `struct_size` to its own sizeof, and zeroes the fields that it does
 *     not use. The code that reads it treats fields past that size as zero, and ignores fields that it does
 *     not know. A DlopTensor or a DlopArguments must have at least the fields of ABI 1.
 *   - In an array of such structs, the first element's `struct_size` is the stride.
 *   - The other structs, and the values of all constants, never change.
 *   - In all of dlop's headers, a name that ends in an underscore is private.
 *   - A plugin states the oldest ABI that has everything it uses. Compiling it against a newer header
 *     therefore does not stop it from running on older hosts.
 *
 * Conventions, unless a comment says otherwise
 *   - A pointer is not null. It belongs to the code that passed it, and is valid only until the function
 *     that received it returns.
 *   - Text is UTF-8, and ends with a zero byte.
 *   - A function that returns a DlopStatus returns DLOP_OK on success.
 *   - No exception or longjmp may leave a callback.
 */
#ifndef DLOP_LIB_API_H_
#define DLOP_LIB_API_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The newest ABI that this header describes. */
#define DLOP_ABI_VERSION 1

/* The most dimensions that a tensor may have. */
#define DLOP_MAX_RANK 32

typedef int32_t DlopStatus;
enum {
  DLOP_OK = 0,
  DLOP_FAILED = 1,           /* the work itself went wrong */
  DLOP_INVALID_ARGUMENT = 2, /* the caller broke the contract */
  DLOP_UNSUPPORTED = 3,      /* the request is valid, but this device, dtype or host cannot serve it */
  DLOP_OUT_OF_MEMORY = 4,
  DLOP_LOAD_FAILED = 5 /* a plugin could not be loaded */
};

/* How a tensor is stored. `n` is the number of stored entries or rows. */
typedef int32_t DlopFormat;
enum {
  DLOP_FORMAT_DENSE = 0,
  DLOP_FORMAT_CSR = 1,       /* [M, K]: indptr [M + 1], indices (columns) [n], values [n] */
  DLOP_FORMAT_ROW_SPARSE = 2 /* [N, *D]: indices (rows) [n], values [n, *D] */
};

enum {
  /* The host must not let an op write this tensor. */
  DLOP_TENSOR_READ_ONLY = 1,
  /* The tensor is constant: the caller promises that all tensors with this `identity` and `version` hold
   * the same values. An op may then cache work on it, such as a packed copy of a weight. */
  DLOP_TENSOR_VOUCHED = 2,
  /* The sparse indices have been validated and have not changed since, so the host skips that check. */
  DLOP_TENSOR_VALIDATED = 4
};

/* A tensor argument of a call, dense or sparse.
 *
 * A kernel can rely on the following for every DLTensor that it receives:
 *   - `byte_offset` is 0, and `strides` is not null.
 *   - `data` is aligned to the element's size, but perhaps no further. It may be null if there are no
 *     elements.
 *   - The tensor is contiguous and row-major, unless the signature declares an `order` or the op has
 *     DLOP_OP_STRIDED. The parts of a sparse tensor are always contiguous and row-major.
 *   - Sparse indices are in range, but may be unsorted or repeated. Repeated entries add up. */
typedef struct DlopTensor {
  size_t struct_size;
  /* The tensor. For a sparse tensor, only its shape, dtype and device are meaningful. */
  DLTensor dl;
  DlopFormat format;
  uint32_t flags; /* DLOP_TENSOR_* */
  /* The parts of a sparse tensor. A part is null if the format does not have it. `indices` and `indptr`
   * are both i32 or both i64. */
  const DLTensor* values;
  const DLTensor* indices;
  const DLTensor* indptr;
  /* These two are meaningful only with DLOP_TENSOR_VOUCHED. Do not use an address as the identity, since
   * memory is reused. */
  uint64_t identity;
  uint64_t version;
} DlopTensor;

/* An attribute's type, with the member of DlopAttr that holds its value. */
typedef int32_t DlopAttrType;
enum {
  DLOP_ATTR_INT = 1,    /* as.i */
  DLOP_ATTR_FLOAT = 2,  /* as.f */
  DLOP_ATTR_BOOL = 3,   /* as.i, 0 or 1 */
  DLOP_ATTR_STRING = 4, /* as.string */
  DLOP_ATTR_DTYPE = 5,  /* as.dtype */
  DLOP_ATTR_INTS = 6,   /* as.ints */
  DLOP_ATTR_FLOATS = 7, /* as.floats */
  DLOP_ATTR_BOOLS = 8,  /* as.ints, each 0 or 1 */
  DLOP_ATTR_STRINGS = 9 /* as.strings */
};

/* The value of an attribute, which is an argument that is not a tensor. A `type` of 0 means None, which
 * only an optional attribute may be. */
typedef struct DlopAttr {
  /* If a caller leaves this null, the value is for the attribute at the same position in the signature. */
  const char* name;
  DlopAttrType type;
  int32_t count; /* the length of a list; if it is 0, the list's pointer may be null */
  union {
    int64_t i;
    double f;
    const char* string;
    DLDataType dtype;
    const int64_t* ints;
    const double* floats;
    const char* const* strings;
  } as;
} DlopAttr;

/* Determines the random numbers of one call. dlop/plugin/philox.h computes them, so a kernel need not.
 *
 * The generator is Philox4x32-10, with `seed` as its key. To get draw d of element i, let e = first + i.
 * Form a 128-bit counter whose low half is offset / 4 + d, and whose high half is e / 4. The result is word
 * e % 4 of that counter's block. In cuRAND's terms, the subsequence is e / 4. */
typedef struct DlopRandomKey {
  uint64_t seed;
  uint64_t offset; /* a multiple of 4 */
  uint64_t first;  /* if the call is one shard of a larger call, the index of its first element */
  /* Null, or two words in the memory of the call's device, which the kernel reads when it runs. The first
   * replaces `seed`, and the second is added to `offset`. That is how each replay of a captured graph gets
   * new numbers. */
  const uint64_t* on_device;
} DlopRandomKey;

typedef int32_t DlopActivation;
enum {
  DLOP_ACTIVATION_NONE = 0,
  DLOP_ACTIVATION_RELU = 1,
  DLOP_ACTIVATION_GELU = 2, /* the exact form, with erf */
  DLOP_ACTIVATION_GELU_TANH = 3,
  DLOP_ACTIVATION_SILU = 4,
  DLOP_ACTIVATION_SIGMOID = 5,
  DLOP_ACTIVATION_TANH = 6
};

/* A request for c = activation(alpha * a @ b + beta * c + bias).
 *
 * The operands may have any strides, so you transpose one by swapping its last two sizes and strides.
 * Leading dimensions broadcast, and the GEMM sums over those that c lacks. If beta is 0, it does not read c.
 *
 * These dtypes are supported:
 *   - a, b and c are all f32, all f64, all f16 or all bf16. If a and b have 16 bits, c may also be f32.
 *   - a is i8 or u8, b is i8, and c is i32 or f32.
 *   - a and b each have an FP8 type, and c is f32, f16 or bf16. */
typedef struct DlopGemm {
  size_t struct_size;
  const DLTensor* a;    /* [..., M, K] */
  const DLTensor* b;    /* [..., K, N] */
  const DLTensor* c;    /* [..., M, N]; the result */
  const DLTensor* bias; /* [N], with the dtype of c; or null */
  double alpha;         /* 1 for a plain product */
  double beta;
  DlopActivation activation;
} DlopGemm;

typedef int32_t DlopConvPass;
enum {
  /* Writes y = activation(conv(x, w) + bias). */
  DLOP_CONV_FORWARD = 0,
  /* Reads the output's gradient from y and the weight from w. Writes the input's gradient to x. */
  DLOP_CONV_GRAD_INPUT = 1,
  /* Reads the output's gradient from y and the input from x. Writes the other gradients to w and bias. */
  DLOP_CONV_GRAD_WEIGHT = 2
};

/* A request for a convolution over 1, 2 or 3 spatial dimensions, or for one of its gradients. The operands
 * all have the same float dtype, and may have any strides. */
typedef struct DlopConv {
  size_t struct_size;
  DlopConvPass pass;
  DlopActivation activation; /* for the forward pass only */
  const DLTensor* x;         /* [N, C, *spatial] */
  const DLTensor* w;         /* [O, C / groups, *kernel] */
  const DLTensor* y;         /* [N, O, *spatial] */
  const DLTensor* bias;      /* [O], or null */
  /* These three have one entry for each spatial dimension, outermost first. A stride or a dilation is at
   * least 1. Padding adds zeros on both sides. */
  int64_t stride[3];
  int64_t padding[3];
  int64_t dilation[3]; /* 1 means no dilation */
  int64_t groups;      /* at least 1 */
} DlopConv;

/* A request for y = activation(x). If `grad` is set, it is a request for y = grad * activation'(x). The
 * tensors all have the same shape and float dtype, and may have any strides. y may be x or grad. */
typedef struct DlopActivate {
  size_t struct_size;
  const DLTensor* x;
  const DLTensor* grad; /* or null */
  const DLTensor* y;    /* the result */
  DlopActivation activation;
} DlopActivate;

/* One buffer of an output: all of a dense tensor, or one part of a sparse tensor. */
typedef int32_t DlopPart;
enum { DLOP_PART_DENSE = 0, DLOP_PART_VALUES = 1, DLOP_PART_INDICES = 2, DLOP_PART_INDPTR = 3 };

/* The caller's allocator for outputs. The host calls it on the thread that called the op.
 *
 * `context` is the `allocate_context` of the DlopArguments. `output` is the output's index, counted as in
 * DlopArguments, and `part` says which of its buffers is needed. `tensor` holds that buffer's device, dtype
 * and shape. Set `tensor->data` to contiguous memory for it, aligned to the element's size. The caller of the
 * op owns that memory, even if the call then fails. */
typedef DlopStatus (*DlopAllocateOutput)(void* context, int32_t output, DlopPart part, DLTensor* tensor);

/* The arguments that a caller passes to an op. The inputs and the outputs are each in the signature's order,
 * and a list takes one entry for each of its tensors. */
typedef struct DlopArguments {
  size_t struct_size;
  /* To omit an optional input, pass null for it, or end the array before it. */
  const DlopTensor* const* inputs;
  /* To have `allocate` provide an output, pass null for it, or end the array before it. You must do so for
   * a sparse or data-dependent output. */
  const DlopTensor* const* outputs;
  int32_t num_inputs;
  int32_t num_outputs;
  /* Set bit i if the signature's output i is optional and you do not want it. */
  uint64_t unwanted;
  DlopAllocateOutput allocate; /* may be null if you pass every output */
  void* allocate_context;      /* the first argument of `allocate` */
  void* stream;                /* borrowed; null on the CPU, and for a device's default stream */
  const DlopRandomKey* random; /* null to take the next key from the host's generator */
} DlopArguments;

/* The body of a parallel_for. It processes the items from `begin` up to, but not including, `end`. `context`
 * is the pointer that was passed to parallel_for. It may run on any thread, while other ranges run too. */
typedef DlopStatus (*DlopRangeBody)(void* context, int64_t begin, int64_t end);

/* The host's services for a kernel. The struct belongs to the host, and lasts for one call.
 *
 * Call its functions only on the thread that runs the kernel, and not from a DlopRangeBody. The exception is
 * `fail`, which a DlopRangeBody may call too. A function that fails has already recorded its message, so the
 * kernel need only return the status. On a device, the functions queue their work on `stream`. */
typedef struct DlopOpResource DlopOpResource;
struct DlopOpResource {
  size_t struct_size;
  DLDevice device;             /* where all the call's tensors are; also the thread's current device */
  void* stream;                /* borrowed from the caller; may be null */
  const DlopRandomKey* random; /* null unless the op declares `draws` */

  /* Records `message` as the reason why the call of `self` fails. The host copies the text, and adds the
   * op's name. Returns `status`, which the kernel should return in turn. */
  DlopStatus (*fail)(DlopOpResource* self, DlopStatus status, const char* message);

  /* Sets `*memory` to `bytes` bytes of uninitialised scratch memory on the device of `self`, aligned to 64
   * bytes. Each request gets separate memory. The host takes it back once this call's work is done. */
  DlopStatus (*workspace)(DlopOpResource* self, size_t bytes, void** memory);

  /* Splits the items from 0 up to `count` into ranges, and calls `body` on each, with `context` as its first
   * argument. The ranges run on the CPU threads of `self`, and this function waits for them all.
   *
   * `grain` is the fewest items that are worth a range. There are at most count / grain ranges, but there is
   * at least one unless `count` is 0. If a range fails, this function returns that range's status. */
  DlopStatus (*parallel_for)(DlopOpResource* self, int64_t count, int64_t grain, DlopRangeBody body,
                             void* context);

  /* Allocates a sparse or data-dependent output for the call of `self`. A kernel must call this once for
   * each such output, and can then write it.
   *
   * `output` is its index in the DlopCall's `outputs`, where the host fills in the tensor. `count` is the
   * number of stored entries or rows, or the size of the data-dependent dimension. `index_bits` is the width
   * of a sparse output's indices, 32 or 64, and is ignored for a dense output. */
  DlopStatus (*allocate_output)(DlopOpResource* self, int32_t output, int64_t count, int32_t index_bits);

  /* Waits for the work that is queued on the stream of `self`. Then copies `bytes` bytes from the device
   * address `from` to the CPU address `to`. It fails while the stream is being captured in a graph. */
  DlopStatus (*read_back)(DlopOpResource* self, const void* from, void* to, size_t bytes);

  /* Copies the tensor `from` into the tensor `to`, and broadcasts it to that shape. Both are on the device
   * of `self`, have the same dtype, and may have any strides. */
  DlopStatus (*copy)(DlopOpResource* self, const DLTensor* from, const DLTensor* to);

  /* Sums the tensor `from` down to the shape of the tensor `to`, which reverses a broadcast. Both are on the
   * device of `self`, and have the same float dtype. */
  DlopStatus (*sum)(DlopOpResource* self, const DLTensor* from, const DLTensor* to);

  /* Runs the matrix multiplication that `gemm` describes, on the device of `self`. */
  DlopStatus (*gemm)(DlopOpResource* self, const DlopGemm* gemm);
  /* Runs the convolution, or the gradient, that `conv` describes, on the device of `self`. */
  DlopStatus (*conv)(DlopOpResource* self, const DlopConv* conv);
  /* Runs the activation, or the gradient, that `activate` describes, on the device of `self`. */
  DlopStatus (*activate)(DlopOpResource* self, const DlopActivate* activate);

  /* Runs another op. `op` is its name: "library.op", or just "op" for one in the kernel's own library.
   * `arguments` holds its tensors. `attrs` is an array of `num_attrs` attributes, and may be null if that is
   * 0.
   *
   * The op runs on the stream of `self`, whichever stream `arguments` names. If the op is random and
   * `arguments` has no key, it uses the calling op's key. Its draws come from the end of those that the
   * calling op declares, so count them in the calling op's `draws`. */
  DlopStatus (*call)(DlopOpResource* self, const char* op, const DlopArguments* arguments,
                     const DlopAttr* attrs, int32_t num_attrs);

  /* Returns the function table of the optional service with this `name` and `version`, or null if the host
   * does not have it. The table lasts as long as `self`. The service's header defines all three. */
  const void* (*extension)(DlopOpResource* self, const char* name, uint32_t version);
};

/* The argument of a kernel. Everything here belongs to the host, and lasts for one call.
 *
 * The host has checked the tensors and attributes against the signature, and has broadcast the `...` of each
 * input to their common shape. It does not run the kernel at all if every tensor that the op would write is
 * empty or unwanted. */
typedef struct DlopCall {
  size_t struct_size;
  void* context; /* the `context` of the DlopKernel */
  void* state;   /* from `create_state`, or null; no other call uses it during this one */
  DlopOpResource* resource;
  /* These two are in the signature's order, and a list takes one entry for each of its tensors. An optional
   * tensor that is absent is null. */
  const DlopTensor* const* inputs;
  const DlopTensor* const* outputs;
  const DlopAttr* attrs; /* in the signature's order, with the defaults filled in */
  int32_t num_inputs;
  int32_t num_outputs;
  int32_t num_attrs;
} DlopCall;

/* A dimension during shape inference: either a number, or a symbol whose value is not yet known. A number is
 * stored as itself, and lies within 2^62 of zero. To do arithmetic on a symbol, use `combine`. */
typedef int64_t DlopDim;
/* True if the DlopDim `dim` is a number, and false if it is a symbol. */
#define DLOP_DIM_IS_NUMBER(dim) ((dim) >= -(INT64_C(1) << 62))

/* An operation on two dimensions. */
typedef int32_t DlopDimOp;
enum {
  DLOP_DIM_ADD = 1,
  DLOP_DIM_SUBTRACT = 2,
  DLOP_DIM_MULTIPLY = 3,
  DLOP_DIM_DIVIDE = 4, /* rounds down */
  DLOP_DIM_MODULO = 5, /* has the divisor's sign */
  DLOP_DIM_MIN = 6,
  DLOP_DIM_MAX = 7,
  /* A comparison gives 0 or 1. */
  DLOP_DIM_EQUAL = 8,
  DLOP_DIM_NOT_EQUAL = 9,
  DLOP_DIM_LESS = 10,
  DLOP_DIM_LESS_EQUAL = 11
};

/* A tensor's shape and dtype during inference. */
typedef struct DlopShape {
  const DlopDim* dims; /* may be null if `ndim` is not positive */
  int32_t ndim;        /* -1 for an absent tensor */
  DLDataType dtype;
} DlopShape;

/* The argument of an inference callback, which runs after the inputs have passed the signature's own checks.
 * It belongs to the host. Use it only on the callback's thread, and only until the callback returns. */
typedef struct DlopInference DlopInference;
struct DlopInference {
  size_t struct_size;
  const DlopShape* inputs; /* as the caller passed them, before broadcasting */
  const DlopAttr* attrs;   /* as in DlopCall */
  int32_t num_inputs;
  int32_t num_attrs;

  /* Records `message` as the reason why the inference `self` fails. Returns `status`, which the callback
   * should return in turn. */
  DlopStatus (*fail)(DlopInference* self, DlopStatus status, const char* message);
  /* Applies the operation `op` to the dimensions `a` and `b`, and stores the outcome in `*result`. If that is
   * a symbol, it is meaningful only within the inference `self`. */
  DlopStatus (*combine)(DlopInference* self, DlopDimOp op, DlopDim a, DlopDim b, DlopDim* result);
  /* Makes the inference `self` fail with `message` if `condition` is 0. If the condition is a symbol, the
   * host checks it once its value is known. */
  DlopStatus (*require)(DlopInference* self, DlopDim condition, const char* message);
  /* Tells the inference `self` about the output with the index `output`. The host copies from `shape` what
   * the signature leaves as `?`, which is the dimensions, the dtype or both, and ignores the rest. */
  DlopStatus (*set_output)(DlopInference* self, int32_t output, const DlopShape* shape);
};

/* The `device_type` of a kernel that touches tensors only through DlopOpResource, and so runs anywhere. */
#define DLOP_ANY_DEVICE 0

/* An op's code for one type of device. The host runs its callbacks on the thread that called the op.
 * Different calls may run them on many threads at once. */
typedef struct DlopKernel {
  size_t struct_size;
  int32_t device_type; /* a DLDeviceType, or DLOP_ANY_DEVICE */
  /* Does the op's work: reads the inputs and attributes in `call`, and writes its outputs. To report an
   * error, return the result of the resource's `fail`. */
  DlopStatus (*compute)(const DlopCall* call);
  void* context; /* the plugin's own data, which must last as long as the process; may be null */
  /* Creates the kernel's state, and stores it in `*state`. `context` is the field above, and `resource` is
   * that of the first call that needs the state. Set both this and `destroy_state`, or neither.
   *
   * State is only a cache, so results must not depend on it. The host may drop it between any two calls, and
   * keeps it when shapes or attributes change. It is created on the first call's thread. Other threads may
   * then use it or destroy it, but only one at a time. */
  DlopStatus (*create_state)(void* context, DlopOpResource* resource, void** state);
  /* Frees a `state` that `create_state` made. `context` is the field above. */
  DlopStatus (*destroy_state)(void* context, void* state);
} DlopKernel;

enum {
  /* The kernels accept any strides, even negative and zero ones, so the host need not copy tensors. */
  DLOP_OP_STRIDED = 1,
  /* The kernels wait for the device, so a call cannot be captured in a graph. An op with a data-dependent
   * output need not set this flag. */
  DLOP_OP_SYNCHRONIZES = 2
};

/* Optional information about an op, such as its tangent op. The headers in dlop/plugin/ define the names,
 * versions and data. A host ignores an extension that it does not know. */
typedef struct DlopExtension {
  const char* name;
  uint32_t version;
  const void* data; /* belongs to the plugin, and must last as long as the process */
} DlopExtension;

/* The definition of an op. Several definitions may share a name if they differ in which inputs are sparse.
 * They are then the forms, or overloads, of one op. */
typedef struct DlopOpDef {
  size_t struct_size;
  const char* signature;
  const char* doc;           /* or null */
  const DlopKernel* kernels; /* may be null only if every output is a view */
  int32_t num_kernels;
  uint32_t flags;       /* DLOP_OP_* */
  const char* backward; /* the name of the op in this library that computes the gradients, or null */
  /* The inference callback. Leave it null unless the signature has a `?` shape or dtype, or the op makes
   * checks of its own. `context` is `infer_context`. The callback reads the inputs from `inference`, and
   * reports the outputs to it. Its result must depend only on those arguments. It may run on any thread, and
   * on many at once. */
  DlopStatus (*infer)(void* context, DlopInference* inference);
  void* infer_context; /* the plugin's own data, which must last as long as the process; may be null */
  int32_t draws;       /* the most 32-bit random numbers that one element uses; 0 if the op is not random */
  int32_t num_extensions;
  const DlopExtension* extensions; /* may be null if there are none */
} DlopOpDef;

typedef struct DlopLibraryDef {
  size_t struct_size;
  uint32_t abi_needed; /* the oldest ABI version that has everything that the plugin uses */
  const char* name;    /* an identifier, which must be unique in the process */
} DlopLibraryDef;

/* Receives a plugin's definitions, and copies them. It belongs to the host. Use it only on the thread that
 * runs dlop_plugin_entry, and only until that returns. If anything fails, the host registers nothing. */
typedef struct DlopRegistrar DlopRegistrar;
struct DlopRegistrar {
  size_t struct_size;
  uint32_t abi_version; /* the host's ABI version */
  /* Tells the registrar `self` that the load fails, with `message` as the reason. Returns `status`, which
   * the entry point should return in turn. */
  DlopStatus (*fail)(DlopRegistrar* self, DlopStatus status, const char* message);
  /* Gives the registrar `self` the name and the needed ABI version in `library`. Call this first, and only
   * once. If it fails, return its status at once, since the host may be too old for anything else. */
  DlopStatus (*define_library)(DlopRegistrar* self, const DlopLibraryDef* library);
  /* Adds the definition `op` to the library that the registrar `self` is loading. */
  DlopStatus (*define_op)(DlopRegistrar* self, const DlopOpDef* op);
};

/* The plugin's entry point, and its only export. It defines the library and its ops through `registrar`.
 *
 * It runs on the thread that loads the plugin. It may run more than once: once for each host in the process,
 * and again after a failed load. A plugin stays mapped until the process ends. */
__attribute__((visibility("default"))) DlopStatus dlop_plugin_entry(DlopRegistrar* registrar);

#ifdef __cplusplus
}
#endif

#endif /* DLOP_LIB_API_H_ */
