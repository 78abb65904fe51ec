#include "xla/site.h"

#include <cstring>
#include <map>
#include <mutex>

#include "shared/attribute_list.h"
#include "shared/dtype_map.h"

namespace dlop::bridge::xla {
namespace {

constexpr DtypeMap<XLA_FFI_DataType> kDtypes{
    {XLA_FFI_DataType_PRED, kDLBool, 8},          {XLA_FFI_DataType_S8, kDLInt, 8},
    {XLA_FFI_DataType_S16, kDLInt, 16},           {XLA_FFI_DataType_S32, kDLInt, 32},
    {XLA_FFI_DataType_S64, kDLInt, 64},           {XLA_FFI_DataType_U8, kDLUInt, 8},
    {XLA_FFI_DataType_U16, kDLUInt, 16},          {XLA_FFI_DataType_U32, kDLUInt, 32},
    {XLA_FFI_DataType_U64, kDLUInt, 64},          {XLA_FFI_DataType_F16, kDLFloat, 16},
    {XLA_FFI_DataType_F32, kDLFloat, 32},         {XLA_FFI_DataType_F64, kDLFloat, 64},
    {XLA_FFI_DataType_BF16, kDLBfloat, 16},       {XLA_FFI_DataType_C64, kDLComplex, 64},
    {XLA_FFI_DataType_C128, kDLComplex, 128},     {XLA_FFI_DataType_F8E4M3FN, kDLFloat8_e4m3fn, 8},
    {XLA_FFI_DataType_F8E5M2, kDLFloat8_e5m2, 8},
};

struct KnownOps {
  std::mutex mutex;
  std::map<std::string, const DlopOp*, std::less<>> by_name;
};

// Never destroyed, since XLA's threads may still be running ops while the process exits.
KnownOps& known_ops() {
  static auto* const ops = new KnownOps;
  return *ops;
}

std::string_view text_of(const XLA_FFI_CallFrame& frame, std::string_view name) {
  const auto view = [](const XLA_FFI_ByteSpan* span) { return std::string_view(span->ptr, span->len); };
  for (int64_t i = 0; i < frame.attrs.size; ++i) {
    if (view(frame.attrs.names[i]) == name && frame.attrs.types[i] == XLA_FFI_AttrType_STRING) {
      return view(static_cast<const XLA_FFI_ByteSpan*>(frame.attrs.attrs[i]));
    }
  }
  throw std::invalid_argument(fmt::format("dlop: the custom call lacks the text attribute '{}'", name));
}

const DlopOp& op_of(const XLA_FFI_CallFrame& frame) {
  const std::string_view name = text_of(frame, "op");
  const std::scoped_lock lock(known_ops().mutex);
  const auto found = known_ops().by_name.find(name);
  if (found != known_ops().by_name.end()) return *found->second;
  throw std::invalid_argument(fmt::format("{}: give its library to dlop.jax.register first", name));
}

host::BoundCall bind(const XLA_FFI_CallFrame& frame, const DlopOp& op, const DlopServices& services) {
  AttributeList attrs(op);
  for (int i = 0; i < op.num_attrs; ++i) {
    attrs.add_text(*op.attrs[i], text_of(frame, fmt::format("attr_{}", op.attrs[i]->name)));
  }
  return {host::Context(&services), op, attrs.all()};
}

// Makes a tensor for each 1 in `present`, and lists them with a null for each 0.
std::vector<const DlopTensor*> spread(std::string_view present, std::vector<DlopTensor>& tensors) {
  tensors.assign(std::ranges::count(present, '1'), host::tensor({}));
  std::vector<const DlopTensor*> list;
  const DlopTensor* next = tensors.data();
  for (const char mark : present) list.push_back(mark == '1' ? next++ : nullptr);
  return list;
}

void point(std::vector<DlopTensor>& tensors, void* const* buffers, DLDevice device) {
  for (DlopTensor& tensor : tensors) {
    const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(*buffers++);
    tensor.dl.data = buffer.data;
    tensor.dl.device = device;
    tensor.dl.ndim = static_cast<int32_t>(buffer.rank);
    tensor.dl.dtype = kDtypes.dtype(buffer.dtype);
    tensor.dl.shape = buffer.dims;
  }
}

}  // namespace

void add_op(std::string name, const DlopOp& op) {
  const std::scoped_lock lock(known_ops().mutex);
  known_ops().by_name[std::move(name)] = &op;
}

Site::Site(const XLA_FFI_CallFrame& frame, DLDeviceType platform)
    : op_(op_of(frame)),
      platform_(platform),
      call_(bind(frame, op_, services_.table(platform))),
      inputs_(spread(text_of(frame, "inputs"), operands_)),
      outputs_(spread(text_of(frame, "outputs"), results_)),
      key_{.first = std::stoull(std::string(text_of(frame, "first")))},
      arguments_{.struct_size = sizeof arguments_,
                 .inputs = inputs_.data(),
                 .outputs = outputs_.data(),
                 .num_inputs = static_cast<int32_t>(inputs_.size()),
                 .num_outputs = static_cast<int32_t>(outputs_.size()),
                 .unwanted = std::stoull(std::string(text_of(frame, "unwanted"))),
                 .random = op_.draws > 0 ? &key_ : nullptr} {}

void Site::run(const XLA_FFI_CallFrame& frame) {
  const bool random = arguments_.random != nullptr;
  if (frame.args.size != std::ssize(operands_) + random || frame.rets.size < std::ssize(results_)) {
    refuse(op_, "its custom call has {} operands and {} results, unlike its attributes say", frame.args.size,
           frame.rets.size);
  }
  services_.enter(frame);
  DLDevice device{platform_, 0};
  if (platform_ != kDLCPU) {
    device.device_id = device_ordinal(frame);
    arguments_.stream = services_.stream();
  }
  point(operands_, frame.args.args, device);
  point(results_, frame.rets.rets, device);
  if (random) {
    const auto* words = static_cast<const XLA_FFI_Buffer*>(frame.args.args[operands_.size()])->data;
    if (platform_ == kDLCPU) {
      std::memcpy(&key_, words, 2 * sizeof(uint64_t));
    } else {
      key_.on_device = static_cast<const uint64_t*>(words);
    }
  }
  try {
    call_.run(arguments_);
  } catch (const host::Error& error) {
    services_.rethrow_explained(error);
  }
}

}  // namespace dlop::bridge::xla
