#include "xla/site.h"

#include <atomic>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>

#include "shared/dtype_map.h"
#include "xla/small_copies.h"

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
  std::atomic<void (*)(const char*)> on_unknown = nullptr;
};

// Never destroyed, since XLA's threads may still be running ops while the process exits.
KnownOps& known_ops() {
  static auto* const ops = new KnownOps;
  return *ops;
}

constexpr size_t kKeyWords = 4;

std::string_view view(const void* span) {
  const auto* bytes = static_cast<const XLA_FFI_ByteSpan*>(span);
  return {bytes->ptr, bytes->len};
}

std::optional<std::string_view> find_text(const XLA_FFI_CallFrame& frame, std::string_view name) {
  for (int64_t i = 0; i < frame.attrs.size; ++i) {
    if (view(frame.attrs.names[i]) == name && frame.attrs.types[i] == XLA_FFI_AttrType_STRING)
      return view(frame.attrs.attrs[i]);
  }
  return std::nullopt;
}

std::string_view text_of(const XLA_FFI_CallFrame& frame, std::string_view name) {
  if (const auto text = find_text(frame, name)) return *text;
  throw std::invalid_argument(fmt::format("dlop: the custom call lacks the text attribute '{}'", name));
}

const DlopOp* find_op(std::string_view name) {
  const std::scoped_lock lock(known_ops().mutex);
  const auto found = known_ops().by_name.find(name);
  return found != known_ops().by_name.end() ? found->second : nullptr;
}

const DlopOp& op_of(const XLA_FFI_CallFrame& frame) {
  const std::string name(text_of(frame, "op"));
  if (const auto hook = known_ops().on_unknown.load(); hook && !find_op(name)) hook(name.c_str());
  if (const DlopOp* op = find_op(name)) return *op;
  throw std::invalid_argument(fmt::format("{}: give its library to dlop.jax.register first", name));
}

DlopAttr traced(char kind, const uint32_t* words) {
  const uint64_t both = words[0] | uint64_t{words[1]} << 32;
  if (kind == 'f') return host::attr(nullptr, double{std::bit_cast<float>(words[0])});
  if (kind == 'd') return host::attr(nullptr, std::bit_cast<double>(both));
  return host::attr(nullptr,
                    kind == 'i' ? int64_t{std::bit_cast<int32_t>(words[0])} : std::bit_cast<int64_t>(both));
}

// Makes a tensor for each mark in `present` but 0, and lists them with a null for each 0.
std::vector<const DlopTensor*> spread(std::string_view present, std::vector<DlopTensor>& tensors) {
  tensors.assign(present.size() - std::ranges::count(present, '0'), host::tensor({}));
  std::vector<const DlopTensor*> list;
  const DlopTensor* next = tensors.data();
  for (const char mark : present) list.push_back(mark != '0' ? next++ : nullptr);
  return list;
}

host::Context context_with(const DlopServices& services) { return host::Context(&services); }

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

void on_unknown_op(void (*hook)(const char* name)) { known_ops().on_unknown = hook; }

Site::Site(const XLA_FFI_CallFrame& frame, DLDeviceType platform)
    : op_(op_of(frame)),
      platform_(platform),
      context_(context_with(services_.table(platform))),
      given_(op_),
      kinds_(find_text(frame, "kinds").value_or("")),
      inputs_(spread(text_of(frame, "inputs"), operands_)),
      outputs_(spread(text_of(frame, "outputs"), results_)),
      key_{.first = std::stoull(std::string(text_of(frame, "first")))},
      arguments_{.struct_size = sizeof arguments_,
                 .inputs = inputs_.data(),
                 .outputs = outputs_.data(),
                 .num_inputs = static_cast<int32_t>(inputs_.size()),
                 .num_outputs = static_cast<int32_t>(outputs_.size()),
                 .unwanted = std::stoull(std::string(text_of(frame, "unwanted"))),
                 .allocate = allocate,
                 .allocate_context = this,
                 .random = op_.draws > 0 ? &key_ : nullptr} {
  kinds_.resize(op_.num_attrs, '-');
  attrs_.resize(op_.num_attrs);
  for (int i = 0; i < op_.num_attrs; ++i) {
    if (kinds_[i] == '-') {
      given_.add_text(*op_.attrs[i], text_of(frame, fmt::format("attr_{}", op_.attrs[i]->name)));
      attrs_[i] = given_.all().back();
    } else if (kinds_[i] != 'n') {
      words_.resize(words_.size() + 2);
    }
  }
  for (int64_t i = 0; i < frame.attrs.size; ++i) {
    constexpr std::string_view kPrefix = "constant_";
    const std::string name(view(frame.attrs.names[i]));
    if (!name.starts_with(kPrefix)) continue;
    DlopTensor& tensor = operands_.at(inputs_.at(std::stoul(name.substr(kPrefix.size()))) - operands_.data());
    tensor.flags |= DLOP_TENSOR_VOUCHED;
    tensor.identity = std::stoull(std::string(text_of(frame, name)));
  }
  std::istringstream padded(std::string(find_text(frame, "padded").value_or("")));
  const size_t first_size = words_.size();
  char side = 0;
  int dimension = 0;
  for (size_t at = 0, index = 0; padded >> side >> at >> dimension >> index;) {
    std::vector<DlopTensor>& tensors = side == 'i' ? operands_ : results_;
    DlopTensor& tensor = tensors.at((side == 'i' ? inputs_ : outputs_).at(at) - tensors.data());
    padded_.push_back({&tensor, dimension, first_size + index, {}});
    words_.resize(std::max(words_.size(), first_size + index + 1));
  }
  const std::string_view marks = text_of(frame, "outputs");
  for (int32_t at = 0; at < std::ssize(marks); ++at) {
    if (marks[at] >= 'A') open_.push_back({at, marks[at] - 'A', std::exchange(outputs_[at], nullptr)});
  }
}

void Site::bind(const uint32_t* words) {
  for (int i = 0; i < op_.num_attrs; ++i) {
    if (kinds_[i] == '-' || kinds_[i] == 'n') continue;
    attrs_[i] = traced(kinds_[i], words);
    words += 2;
  }
  call_ ? call_->rebind(attrs_) : void(call_.emplace(context_, op_, attrs_));
}

DlopStatus Site::allocate(void* self, int32_t output, DlopPart /*part*/, DLTensor* tensor) {
  std::vector<Open>& open = static_cast<Site*>(self)->open_;
  const auto found = std::ranges::find(open, output, &Open::position);
  if (found == open.end()) return DLOP_FAILED;
  found->size = tensor->shape[found->dimension];
  tensor->data = found->buffer->dl.data;
  return DLOP_OK;
}

void Site::run(const XLA_FFI_CallFrame& frame) {
  const bool random = arguments_.random != nullptr;
  if (frame.args.size != std::ssize(operands_) + (random || !words_.empty()) ||
      frame.rets.size < std::ssize(results_) + std::ssize(open_)) {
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
  const auto buffer = [](void* given) { return static_cast<const XLA_FFI_Buffer*>(given)->data; };
  const void* words =
      frame.args.size > std::ssize(operands_) ? buffer(frame.args.args[operands_.size()]) : nullptr;
  if (random && platform_ == kDLCPU) std::memcpy(&key_, words, 2 * sizeof(uint64_t));
  if (random && platform_ != kDLCPU) key_.on_device = static_cast<const uint64_t*>(words);
  if (!words_.empty()) {
    read_buffer(device, arguments_.stream, static_cast<const uint32_t*>(words) + random * kKeyWords,
                words_.data(), words_.size() * sizeof(uint32_t));
  }
  for (auto& [tensor, dimension, word, shape] : padded_) {
    shape.assign(tensor->dl.shape, tensor->dl.shape + tensor->dl.ndim);
    shape.at(dimension) = std::min<int64_t>(shape.at(dimension), words_[word]);
    tensor->dl.shape = shape.data();
  }
  if (!call_ || !words_.empty()) bind(words_.data());
  try {
    call_->run(arguments_);
  } catch (const host::Error& error) {
    services_.rethrow_explained(error);
  }
  void* const* sizes = frame.rets.rets + frame.rets.size - open_.size();
  for (const Open& open : open_)
    write_word(device, arguments_.stream, static_cast<uint32_t>(open.size), buffer(*sizes++));
}

}  // namespace dlop::bridge::xla
