/* The dlop plugin ABI. It is C99 and needs only DLPack.
 *
 * A plugin exports one function, dlop_plugin_entry, and links nothing of dlop's: every service
 * reaches it as a table of function pointers.
 *
 * Compatibility
 *   - A struct that starts with `struct_size` travels by pointer and grows only by appending.
 *     Whoever fills one in sets `struct_size` to its own sizeof and zeroes what it does not use.
 *     The reader takes fields past that size as zero, and ignores fields that it does not know.
 *     DlopTensor and DlopArguments must have at least the fields of ABI 1.
 *   - An array of such structs has its first element's `struct_size` as its stride.
 *   - The other structs, and the values of all constants, never change.
 *   - A name that ends in an underscore, in any of dlop's headers, is private.
 *   - A plugin states the oldest ABI that has all it uses, so a newer header costs it no host.
 *
 * Unless its comment says otherwise, a pointer is not null, belongs to whoever passed it, and is
 * valid until the function that received it returns. Text is UTF-8 and ends with a zero byte. No
 * exception or longjmp may leave a callback.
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
  DLOP_UNSUPPORTED = 3,      /* a sound request that this device, dtype or host cannot serve */
  DLOP_OUT_OF_MEMORY = 4,
  DLOP_LOAD_FAILED = 5
};

typedef int32_t DlopFormat;
enum {
  DLOP_FORMAT_DENSE = 0,
  DLOP_FORMAT_CSR = 1,       /* [M, K]: indptr [M + 1], indices (columns) [n], values [n] */
  DLOP_FORMAT_ROW_SPARSE = 2 /* [N, *D]: indices (rows) [n], values [n, *D] */
};

enum {
  /* The host must not let an op write this tensor. */
  DLOP_TENSOR_READ_ONLY = 1,
  /* The caller vouches that all tensors with this `identity` and `version` hold the same values. */
  DLOP_TENSOR_VOUCHED = 2,
  /* The sparse indices have been validated and have not changed since. */
  DLOP_TENSOR_VALIDATED = 4
};

/* An argument of a call, dense or sparse.
 *
 * In every DLTensor that a kernel receives, `byte_offset` is 0, `strides` is set, and `data` is
 * aligned to the element and no further. `data` may be null if there are no elements. The layout is
 * row-major and dense, but for a declared `order` and DLOP_OP_STRIDED; a sparse tensor's parts always are.
 * Sparse indices are in range, but may be unsorted or repeated: repeated entries add up. */
typedef struct DlopTensor {
  size_t struct_size;
  /* The tensor. If it is sparse, only its shape, dtype and device. */
  DLTensor dl;
  DlopFormat format;
  uint32_t flags; /* DLOP_TENSOR_* */
  /* The parts of a sparse tensor; null where the format has none. `indices` and `indptr` are both
   * i32 or both i64. */
  const DLTensor* values;
  const DLTensor* indices;
  const DLTensor* indptr;
  /* Meaningful only with DLOP_TENSOR_VOUCHED. An address is no identity, since it can be reused. */
  uint64_t identity;
  uint64_t version;
} DlopTensor;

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

/* An attribute's value. A `type` of 0 is None, which an optional attribute may be. */
typedef struct DlopAttr {
  /* A caller may leave this null to mean the attribute at the same position in the signature. */
  const char* name;
  DlopAttrType type;
  int32_t count; /* the length of a list, whose pointer may be null if this is 0 */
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

/* Names a call's random numbers, which are Philox4x32-10 under the key `seed`. With e = first + i,
 * draw d of element i is word e % 4 of the block whose 128-bit counter has offset / 4 + d as its
 * low half and e / 4 as its high half: cuRAND's subsequence e / 4. dlop/plugin/philox.h does this. */
typedef struct DlopRandomKey {
  uint64_t seed;
  uint64_t offset; /* a multiple of 4 */
  uint64_t first;  /* the index of the call's first element, when it is a shard of a larger one */
  /* Null, or two words in the call's device memory, read when the kernel runs: the first replaces
   * `seed`, and the second is added to `offset`. A captured graph gets new numbers this way. */
  const uint64_t* on_device;
} DlopRandomKey;

typedef int32_t DlopActivation;
enum {
  DLOP_ACTIVATION_NONE = 0,
  DLOP_ACTIVATION_RELU = 1,
  DLOP_ACTIVATION_GELU = 2, /* by erf */
  DLOP_ACTIVATION_GELU_TANH = 3,
  DLOP_ACTIVATION_SILU = 4,
  DLOP_ACTIVATION_SIGMOID = 5,
  DLOP_ACTIVATION_TANH = 6
};

/* c = activation(alpha * a @ b + beta * c + bias)
 *
 * Operands may have any strides; transpose one by swapping its last two sizes and strides. Leading
 * dimensions broadcast, and those that c lacks are summed over. With beta 0, c is not read.
 *
 * a and b are both f32, f64, f16 or bf16, and c is the same, or f32 for the 16-bit types. Or b is
 * i8, a is i8 or u8, and c is i32 or f32. Or each is an FP8 type, and c is f32, f16 or bf16. */
typedef struct DlopGemm {
  size_t struct_size;
  const DLTensor* a;    /* [..., M, K] */
  const DLTensor* b;    /* [..., K, N] */
  const DLTensor* c;    /* [..., M, N]; written */
  const DLTensor* bias; /* [N] of c's dtype, or null */
  double alpha;
  double beta;
  DlopActivation activation;
} DlopGemm;

typedef int32_t DlopConvPass;
enum {
  DLOP_CONV_FORWARD = 0,    /* writes y = activation(conv(x, w) + bias) */
  DLOP_CONV_GRAD_INPUT = 1, /* reads y's gradient from y, and w; writes x's gradient to x */
  DLOP_CONV_GRAD_WEIGHT = 2 /* reads y's gradient from y, and x; writes gradients to w and bias */
};

/* A convolution over 1, 2 or 3 spatial dimensions. Operands have one float dtype and any strides. */
typedef struct DlopConv {
  size_t struct_size;
  DlopConvPass pass;
  DlopActivation activation; /* forward only */
  const DLTensor* x;         /* [N, C, *spatial] */
  const DLTensor* w;         /* [O, C / groups, *kernel] */
  const DLTensor* y;         /* [N, O, *spatial] */
  const DLTensor* bias;      /* [O], or null */
  /* One entry for each spatial dimension, outermost first. Padding is zeros, on both sides. */
  int64_t stride[3];
  int64_t padding[3];
  int64_t dilation[3]; /* 1 leaves no gaps */
  int64_t groups;
} DlopConv;

/* y = activation(x), or with `grad`, y = grad * activation'(x). All have one shape and one float
 * dtype, and any strides. y may be x or grad. */
typedef struct DlopActivate {
  size_t struct_size;
  const DLTensor* x;
  const DLTensor* grad; /* or null */
  const DLTensor* y;    /* written */
  DlopActivation activation;
} DlopActivate;

typedef int32_t DlopPart;
enum { DLOP_PART_DENSE = 0, DLOP_PART_VALUES = 1, DLOP_PART_INDICES = 2, DLOP_PART_INDPTR = 3 };

/* Gives memory to one part of an output: sets `tensor->data` to a dense buffer for the device, dtype
 * and shape in `tensor`. The caller of the op owns that buffer, even if the call then fails. Runs on
 * the calling thread. */
typedef DlopStatus (*DlopAllocateOutput)(void* context, int32_t output, DlopPart part, DLTensor* tensor);

/* What a caller passes to an op. Tensors are in the signature's order, variadic ones spread out. */
typedef struct DlopArguments {
  size_t struct_size;
  /* A null entry, or one past `num_inputs`, is an optional input left out. */
  const DlopTensor* const* inputs;
  /* A null entry, or one past `num_outputs`, is an output for `allocate` to provide. Sparse and
   * data-dependent outputs can only be had that way. */
  const DlopTensor* const* outputs;
  int32_t num_inputs;
  int32_t num_outputs;
  /* Bit i is set if the signature's output i is optional and not wanted. */
  uint64_t unwanted;
  DlopAllocateOutput allocate; /* may be null if every output is given */
  void* allocate_context;
  void* stream;                /* borrowed; null on the CPU, and for a device's default stream */
  const DlopRandomKey* random; /* null to take the next key from the host's generator */
} DlopArguments;

/* Does items [begin, end) of a parallel_for. Runs on any thread, beside other ranges. */
typedef DlopStatus (*DlopRangeBody)(void* context, int64_t begin, int64_t end);

/* All that a kernel needs. It belongs to the host and lasts for one call.
 *
 * Call its functions only on the thread that runs the kernel, and not from a DlopRangeBody; `fail`
 * alone may be called from either. One that fails has recorded its message, so the kernel need only
 * return the status. On a device, work is queued on `stream`. */
typedef struct DlopOpResource DlopOpResource;
struct DlopOpResource {
  size_t struct_size;
  DLDevice device;             /* of all the call's tensors; it is the thread's current device */
  void* stream;                /* borrowed from the caller; may be null */
  const DlopRandomKey* random; /* null unless the op declares draws */

  /* Records why the call fails, and returns `status`. The host adds the op's name. */
  DlopStatus (*fail)(DlopOpResource* self, DlopStatus status, const char* message);

  /* Gives uninitialised memory on `device`, aligned to 64 bytes, that lasts until the work of this
   * call is done. Each request gets its own. */
  DlopStatus (*workspace)(DlopOpResource* self, size_t bytes, void** memory);

  /* Covers [0, count) with ranges on the CPU's threads, and waits for them. It makes no more than
   * count / grain ranges, but at least one unless count is 0. Returns a failed range's status. */
  DlopStatus (*parallel_for)(DlopOpResource* self, int64_t count, int64_t grain, DlopRangeBody body,
                             void* context);

  /* Allocates a sparse or data-dependent output, and fills in the call's `outputs[output]`. A kernel
   * must do so once for each such output. `count` is the number of stored entries or rows, or the
   * size of the data-dependent dimension. `index_bits` is 32 or 64, and only sparse outputs use it. */
  DlopStatus (*allocate_output)(DlopOpResource* self, int32_t output, int64_t count, int32_t index_bits);

  /* Waits for the work queued so far, then copies from the device to the CPU. */
  DlopStatus (*read_back)(DlopOpResource* self, const void* from, void* to, size_t bytes);

  /* Copies between tensors of one dtype and any strides. `from` broadcasts to the shape of `to`. */
  DlopStatus (*copy)(DlopOpResource* self, const DLTensor* from, const DLTensor* to);

  /* The reverse of a broadcast: sums `from` down to the shape of `to`. For one float dtype. */
  DlopStatus (*sum)(DlopOpResource* self, const DLTensor* from, const DLTensor* to);

  DlopStatus (*gemm)(DlopOpResource* self, const DlopGemm* gemm);
  DlopStatus (*conv)(DlopOpResource* self, const DlopConv* conv);
  DlopStatus (*activate)(DlopOpResource* self, const DlopActivate* activate);

  /* Runs a registered op, named "library.op", or "op" within the kernel's own library. It runs on
   * this call's stream, whatever `arguments` says. A random op that is given no key takes its draws
   * from the last of this op's. `attrs` may be null if `num_attrs` is 0. */
  DlopStatus (*call)(DlopOpResource* self, const char* op, const DlopArguments* arguments,
                     const DlopAttr* attrs, int32_t num_attrs);

  /* An optional service's table, which lasts as long as `self`; null if the host lacks it. */
  const void* (*extension)(DlopOpResource* self, const char* name, uint32_t version);
};

/* What a kernel gets. The host has checked all of it against the signature, and has broadcast each
 * `...` to the common shape. It skips the kernel if all that the op would write is empty or unwanted.
 * Everything here belongs to the host and lasts for one call. */
typedef struct DlopCall {
  size_t struct_size;
  void* context; /* the kernel's own, from DlopKernel */
  void* state;   /* from `create_state`, or null; no other call uses it meanwhile */
  DlopOpResource* resource;
  /* In the signature's order, variadic ones spread out. An absent optional one is null. */
  const DlopTensor* const* inputs;
  const DlopTensor* const* outputs;
  const DlopAttr* attrs; /* in the signature's order, with defaults filled in */
  int32_t num_inputs;
  int32_t num_outputs;
  int32_t num_attrs;
} DlopCall;

/* A dimension during inference: a number, or a symbol whose value is not known yet. Numbers stand for
 * themselves and lie within 2^62 of zero; do arithmetic on the rest only through `combine`. */
typedef int64_t DlopDim;
#define DLOP_DIM_IS_NUMBER(dim) ((dim) >= -(INT64_C(1) << 62))

typedef int32_t DlopDimOp;
enum {
  DLOP_DIM_ADD = 1,
  DLOP_DIM_SUBTRACT = 2,
  DLOP_DIM_MULTIPLY = 3,
  DLOP_DIM_DIVIDE = 4, /* rounds down */
  DLOP_DIM_MODULO = 5, /* has the divisor's sign */
  DLOP_DIM_MIN = 6,
  DLOP_DIM_MAX = 7,
  /* Comparisons give 0 or 1. */
  DLOP_DIM_EQUAL = 8,
  DLOP_DIM_NOT_EQUAL = 9,
  DLOP_DIM_LESS = 10,
  DLOP_DIM_LESS_EQUAL = 11
};

/* A tensor as inference sees it. */
typedef struct DlopShape {
  const DlopDim* dims; /* may be null if `ndim` is not positive */
  int32_t ndim;        /* -1 for an absent tensor */
  DLDataType dtype;
} DlopShape;

/* What an inference callback gets, once the inputs have passed the signature's own checks. It belongs
 * to the host; use it only on the callback's thread, and only until the callback returns. */
typedef struct DlopInference DlopInference;
struct DlopInference {
  size_t struct_size;
  const DlopShape* inputs; /* as the caller gave them, before broadcasting */
  const DlopAttr* attrs;
  int32_t num_inputs;
  int32_t num_attrs;

  DlopStatus (*fail)(DlopInference* self, DlopStatus status, const char* message);
  DlopStatus (*combine)(DlopInference* self, DlopDimOp op, DlopDim a, DlopDim b, DlopDim* result);
  /* Refuses the call with `message` if `condition` is 0. A symbolic one is checked when it is known. */
  DlopStatus (*require)(DlopInference* self, DlopDim condition, const char* message);
  /* Gives what the signature leaves as `?` in an output; the rest of `shape` is ignored. */
  DlopStatus (*set_output)(DlopInference* self, int32_t output, const DlopShape* shape);
};

/* The `device_type` of a kernel that touches tensors only through DlopOpResource. */
#define DLOP_ANY_DEVICE 0

/* An op's code for one type of device. Its callbacks run on the caller's thread, and on many threads
 * at once for different calls. */
typedef struct DlopKernel {
  size_t struct_size;
  int32_t device_type; /* a DLDeviceType, or DLOP_ANY_DEVICE */
  DlopStatus (*compute)(const DlopCall* call);
  void* context; /* the plugin's, for as long as the process lives; may be null */
  /* Both null, or both set. State is a cache that the host may drop between any two calls, and that
   * it keeps across changes of shape and attributes, so results must not depend on it. It is made on
   * the first call's thread, and may be used and destroyed on others, by one at a time. */
  DlopStatus (*create_state)(void* context, DlopOpResource* resource, void** state);
  DlopStatus (*destroy_state)(void* context, void* state);
} DlopKernel;

enum {
  /* The kernels take any strides, negative and zero ones too, so the host need not copy. */
  DLOP_OP_STRIDED = 1,
  /* The kernels wait for the device, so a call cannot be captured in a graph. An op with a
   * data-dependent output need not say so. */
  DLOP_OP_SYNCHRONIZES = 2
};

/* More that an op says of itself. A host ignores those that it does not know. */
typedef struct DlopExtension {
  const char* name;
  uint32_t version;
  const void* data; /* the plugin's, for as long as the process lives */
} DlopExtension;

/* An op. Several may share a name if they differ in which inputs are sparse. */
typedef struct DlopOpDef {
  size_t struct_size;
  const char* signature;
  const char* doc;           /* or null */
  const DlopKernel* kernels; /* null only if every output is a view */
  int32_t num_kernels;
  uint32_t flags;       /* DLOP_OP_* */
  const char* backward; /* the name of an op in the same library, or null */
  /* Null unless the signature has a `?` shape or dtype, or the op has checks of its own. Its result
   * may depend only on what it is given. Runs on any thread, and on many at once. */
  DlopStatus (*infer)(void* context, DlopInference* inference);
  void* infer_context; /* the plugin's, for as long as the process lives; may be null */
  int32_t draws;       /* how many 32-bit random numbers an element takes at most; 0 for none */
  int32_t num_extensions;
  const DlopExtension* extensions; /* may be null if there are none */
} DlopOpDef;

typedef struct DlopLibraryDef {
  size_t struct_size;
  uint32_t abi_needed; /* the oldest ABI that has all that the plugin uses */
  const char* name;    /* an identifier, unique in the process */
} DlopLibraryDef;

/* Takes a plugin's definitions, and copies them. It belongs to the host; use it only on the entry's
 * thread, and only until the entry returns. After any failure nothing is registered. */
typedef struct DlopRegistrar DlopRegistrar;
struct DlopRegistrar {
  size_t struct_size;
  uint32_t abi_version; /* the host's */
  DlopStatus (*fail)(DlopRegistrar* self, DlopStatus status, const char* message);
  /* Call this first, once. If it fails, the host may be too old for anything else: return at once. */
  DlopStatus (*define_library)(DlopRegistrar* self, const DlopLibraryDef* library);
  DlopStatus (*define_op)(DlopRegistrar* self, const DlopOpDef* op);
};

/* A plugin's one export. It runs on the loading thread, and may run again: once for each host in the
 * process, and after a failed load. A plugin stays mapped until the process ends. */
__attribute__((visibility("default"))) DlopStatus dlop_plugin_entry(DlopRegistrar* registrar);

#ifdef __cplusplus
}
#endif

#endif /* DLOP_LIB_API_H_ */
