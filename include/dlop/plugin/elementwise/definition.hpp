// Defines an elementwise op and its backward, with full signatures written from a short one.
// IWYU pragma: private, include <dlop/elementwise.hpp>
#ifndef DLOP_PLUGIN_ELEMENTWISE_DEFINITION_HPP_
#define DLOP_PLUGIN_ELEMENTWISE_DEFINITION_HPP_

#include <dlop/plugin/elementwise.h>

#include <dlop/plugin/library.hpp>

namespace dlop::detail {

// The parts of "name(x, y, slope: float = 0.5) -> (a, b)". The host checks each, once it is in a signature.
class ShortSignature {
 public:
  __attribute__((cold)) ShortSignature(const char* text, const DlopElementwise& function)
      : function_(function) {
    const char* at = text;
    name_ = part(at);
    const int parameters = list(at, parameters_);
    at += std::strspn(at, kSpace);
    int outputs = 1;
    outputs_[0] = {"result", 6};
    if (std::strncmp(at, "->", 2) == 0) outputs = list(at += 2, outputs_);
    bool fits = parameters == function.num_inputs + function.num_attrs && outputs == function.num_outputs &&
                at[std::strspn(at, kSpace)] == '\0';
    for (int i = 0; fits && i < parameters; ++i) {
      fits = (std::memchr(parameters_[i].text, ':', parameters_[i].size) != nullptr) ==
             (i >= function.num_inputs);
    }
    if (fits) return;
    fail(DLOP_INVALID_ARGUMENT,
         "'%s' must name its function's %d input(s), %d attribute(s) and %d output(s), as in "
         "'f(x, y, scale: float = 1) -> (a, b)'",
         text, function.num_inputs, function.num_attrs, function.num_outputs);
  }

  // Each result lasts until the next is asked for.
  __attribute__((cold)) const char* forward() {
    size_ = 0;
    write("", name_, "(");
    for (int i = 0; i < function_.num_inputs; ++i) write(i ? ", " : "", parameters_[i], ": T[...]");
    attributes();
    for (int i = 0; i < function_.num_outputs; ++i) {
      write(i ? ", " : ") -> (", outputs_[i], ": T[...]");
      if (i < function_.num_inputs) write(" reuses ", parameters_[i], "");
    }
    return write(kEnding, {"", 0}, "");
  }

  __attribute__((cold)) const char* backward_name() {
    size_ = 0;
    return write("", name_, "_backward");
  }

  __attribute__((cold)) const char* backward() {
    backward_name();
    for (int i = 0; i < function_.num_inputs; ++i) write(i ? ", " : "(", parameters_[i], ": T[...]");
    for (int i = 0; i < function_.num_outputs; ++i) write(", grad_", outputs_[i], ": T[...]");
    attributes();
    for (int i = 0; i < function_.num_inputs; ++i) {
      write(i ? ", grad_" : ") -> (grad_", parameters_[i], ": T[...]?");
      if (i < function_.num_outputs) write(" reuses grad_", outputs_[i], "");
    }
    return write(kEnding, {"", 0}, "");
  }

 private:
  static constexpr int kMaxParts = 128;
  static constexpr const char* kSpace = " \t\r\n";
  static constexpr const char* kEnding = ") where T: f16 | bf16 | f32 | f64";

  struct Part {
    const char* text;
    int size;
  };

  __attribute__((cold, noinline)) static Part part(const char*& at) {
    const char* begin = at + std::strspn(at, kSpace);
    const char* end = at = begin + std::strcspn(begin, "(),");
    while (end > begin && std::strchr(kSpace, end[-1])) --end;
    return {begin, static_cast<int>(end - begin)};
  }

  // Reads "(a, b)", and returns how many parts it has, or -1 if it is not there.
  __attribute__((cold, noinline)) static int list(const char*& at, Part* parts) {
    at += std::strspn(at, kSpace);
    int count = 0;
    while (count < kMaxParts && *at == (count ? ',' : '(')) parts[count++] = part(++at);
    return *at == ')' ? (++at, count) : -1;
  }

  void attributes() {
    for (int i = 0; i < function_.num_attrs; ++i) write(", ", parameters_[function_.num_inputs + i], "");
  }

  __attribute__((cold, noinline)) const char* write(const char* before, Part middle, const char* after) {
    size_ += std::snprintf(text_ + size_, sizeof text_ - size_, "%s%.*s%s", before, middle.size, middle.text,
                           after);
    if (size_ >= sizeof text_)
      fail(DLOP_INVALID_ARGUMENT, "a signature has at most %zu bytes", sizeof text_ - 1);
    return text_;
  }

  const DlopElementwise& function_;
  Part name_;
  Part parameters_[kMaxParts];
  Part outputs_[kMaxParts];
  char text_[16385];
  size_t size_ = 0;
};

inline DlopStatus run_elementwise(const DlopCall* call) {
  DlopOpResource* resource = call->resource;
  const auto* service = static_cast<const DlopElementwiseService*>(
      resource->extension(resource, DLOP_ELEMENTWISE, DLOP_ELEMENTWISE_VERSION));
  if (!service) return resource->fail(resource, DLOP_UNSUPPORTED, "this host cannot run elementwise ops");
  return service->run(call, static_cast<const DlopElementwise*>(call->context));
}

__attribute__((cold, noinline)) inline OpDef& define_one(Library& library, const char* signature,
                                                         const DlopElementwise& function) {
  auto* context = const_cast<DlopElementwise*>(&function);
  return library.def(signature)
      .strided()
      .compute({sizeof(DlopKernel), DLOP_ANY_DEVICE, run_elementwise, context, nullptr, nullptr})
      .extension(DLOP_ELEMENTWISE, DLOP_ELEMENTWISE_VERSION, &function);
}

__attribute__((cold, noinline)) inline OpDef& define_elementwise(Library& library, const char* text,
                                                                 const DlopElementwise& forward,
                                                                 const DlopElementwise& backward) {
  ShortSignature signature(text, forward);
  OpDef& op = define_one(library, signature.forward(), forward);
  define_one(library, signature.backward(), backward);
  return op.backward(signature.backward_name());
}

}  // namespace dlop::detail

#endif  // DLOP_PLUGIN_ELEMENTWISE_DEFINITION_HPP_
