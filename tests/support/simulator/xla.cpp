// Stands in for XLA's GPU runtime, so that the JAX bridge's own code runs a call on the simulated device.
#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "machine.h"
#include "xla/site.h"
#include "xla/small_copies.h"

struct XLA_FFI_Error {
  std::string message;
};

namespace {

using simulated::machine;

constexpr size_t kMostAlignment = 16;

// One call runs at a time.
void* call_stream;
size_t call_budget;
std::map<void*, size_t> lent;

XLA_FFI_Error* allocate(XLA_FFI_DeviceMemory_Allocate_Args* args) {
  if (args->alignment > kMostAlignment) return new XLA_FFI_Error{"no such alignment is supported"};
  if (args->size > call_budget) return new XLA_FFI_Error{"its pool is used up"};
  // As little aligned as may be.
  args->data =
      static_cast<char*>(machine().allocate(args->size + kMostAlignment, call_stream)) + kMostAlignment;
  lent[args->data] = args->size;
  return nullptr;
}

XLA_FFI_Error* release(XLA_FFI_DeviceMemory_Free_Args* args) {
  const auto loan = lent.extract(args->data);
  if (!loan || loan.mapped() != args->size) return new XLA_FFI_Error{"it lent no such block"};
  machine().release(static_cast<char*>(args->data) - kMostAlignment, call_stream);
  return nullptr;
}

template <typename Api>
Api make_api() {
  Api api{};
  const auto read = [](auto* args) { args->message = args->error->message.c_str(); };
  if constexpr (requires { api.XLA_FFI_Error_GetDetails; }) {
    api.XLA_FFI_Error_GetDetails = read;
  } else {
    api.XLA_FFI_Error_GetMessage = read;
  }
  api.XLA_FFI_Error_Destroy = [](auto* args) { delete args->error; };
  api.XLA_FFI_DeviceOrdinal_Get = [](auto* args) -> XLA_FFI_Error* {
    args->device_ordinal = machine().stream(call_stream).device;
    return nullptr;
  };
  api.XLA_FFI_Stream_Get = [](auto* args) -> XLA_FFI_Error* {
    args->stream = call_stream;
    return nullptr;
  };
  api.XLA_FFI_DeviceMemory_Allocate = allocate;
  api.XLA_FFI_DeviceMemory_Free = release;
  return api;
}

XLA_FFI_ByteSpan span_of(std::string_view text) { return {text.data(), text.size()}; }

}  // namespace

void dlop::bridge::xla::read_buffer(DLDevice /*device*/, void* stream, const void* from, void* to,
                                    size_t bytes) {
  machine().queue(stream, [=] { std::memcpy(to, from, bytes); });
  machine().wait(stream);
}

void dlop::bridge::xla::write_word(DLDevice /*device*/, void* stream, uint32_t word, void* to) {
  machine().queue(stream, [=] { std::memcpy(to, &word, sizeof word); });
}

// Runs an op from f32[count] to f32[count], with no block of memory larger than `budget`. `words` is null, or
// has the op's one attribute as a traced f32. Returns the error's message, which is empty for a success.
extern "C" DLOP_API const char* simulated_xla_call(const char* plugin, const char* name, void* x, void* y,
                                                   int64_t count, void* stream, size_t budget, void* words) {
  static const auto kApi = make_api<XLA_FFI_Api>();
  static std::string message;
  call_stream = stream;
  call_budget = budget;
  XLA_FFI_Buffer input{.dtype = XLA_FFI_DataType_F32, .data = x, .rank = 1, .dims = &count};
  XLA_FFI_Buffer output = input;
  output.data = y;
  XLA_FFI_Buffer traced{.data = words};
  void* buffers[] = {&input, &traced, &output};
  XLA_FFI_CallFrame frame{.api = &kApi};
  frame.args.size = words != nullptr ? 2 : 1;
  frame.rets.size = 1;
  frame.args.args = &buffers[0];
  frame.rets.rets = &buffers[2];
  XLA_FFI_ByteSpan texts[][2] = {{span_of("op"), span_of(name)},      {span_of("inputs"), span_of("1")},
                                 {span_of("outputs"), span_of("1")},  {span_of("kinds"), span_of("f")},
                                 {span_of("unwanted"), span_of("0")}, {span_of("first"), span_of("0")}};
  std::vector<XLA_FFI_AttrType> types(std::size(texts), XLA_FFI_AttrType_STRING);
  std::vector<XLA_FFI_ByteSpan*> names;
  std::vector<void*> values;
  for (auto& [key, value] : texts) {
    names.push_back(&key);
    values.push_back(&value);
  }
  frame.attrs = {
      .size = std::ssize(texts), .types = types.data(), .names = names.data(), .attrs = values.data()};
  try {
    dlop::bridge::xla::add_op(name, dlop::host::find_op(dlop::host::load(plugin), name));
    dlop::bridge::xla::Site(frame, kDLExtDev).run(frame);
    message.clear();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}
