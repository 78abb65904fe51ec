#include "registry/library.h"

#include <fmt/ranges.h>

#include "base/error.h"
#include "base/failure.h"
#include "base/sized.h"

namespace dlop::impl {
namespace {

constexpr size_t kMaxOps = 65536;
constexpr size_t kOpsListed = 24;

}  // namespace

struct Library::Registrar : DlopRegistrar {
  Library& library;
  Failure failure;

  // The first failure stands, even if the plugin carries on.
  static DlopStatus do_fail(DlopRegistrar* self, DlopStatus status, const char* message) {
    Failure& failure = static_cast<Registrar&>(*self).failure;
    return failure.status() != DLOP_OK ? failure.status() : failure.record(status, message);
  }

  template <typename Definition>
  static DlopStatus do_define(DlopRegistrar* self, const Definition* definition) {
    auto& registrar = static_cast<Registrar&>(*self);
    if (registrar.failure.status() != DLOP_OK) return registrar.failure.status();
    return registrar.failure.guard([&] {
      if (definition == nullptr) refuse("its entry passed a null definition");
      registrar.library.define(read_sized(definition));
    });
  }
};

Library::Library(std::string file, PluginEntry* entry)
    : DlopLibrary{sizeof(DlopLibrary)}, path_(std::move(file)) {
  path = path_.c_str();
  Registrar registrar{{sizeof(DlopRegistrar), DLOP_ABI_VERSION, Registrar::do_fail,
                       Registrar::do_define<DlopLibraryDef>, Registrar::do_define<DlopOpDef>},
                      *this};
  DlopStatus status = entry(&registrar);
  if (registrar.failure.status() != DLOP_OK) status = registrar.failure.status();
  if (status != DLOP_OK) registrar.failure.raise(status, "its entry");
  if (name == nullptr) refuse("its entry defined no library");
  wire_all();
}

Library::Library(std::string own_name, std::span<const DerivedOp> twin)
    : DlopLibrary{sizeof(DlopLibrary)}, name_(std::move(own_name)) {
  path = "";
  name = name_.c_str();
  abi_needed = DLOP_ABI_VERSION;
  for (const DerivedOp& op : twin) add({.signature = op.signature.c_str()}, op.generated);
  forms_[0]->backward_name = forms_[1]->name;
  forms_[0]->tangent_name = forms_[2]->name;
  wire_all();
}

void Library::wire_all() {
  for (const auto& form : forms_) {
    const auto wire = [&](const std::string& other, Mode mode, const char* kind) {
      if (other.empty()) return;
      const auto found = by_name_.find(other);
      if (found == by_name_.end()) refuse("{}: its {} {:?} is not in the library", form->name, kind, other);
      form->wire(*found->second, mode);
    };
    wire(form->backward_name, Mode::Backward, "backward");
    wire(form->tangent_name, Mode::Tangent, "tangent op");
  }
  ops = ops_.data();
  num_ops = static_cast<int32_t>(ops_.size());
}

void Library::define(const DlopLibraryDef& definition) {
  if (definition.abi_needed > DLOP_ABI_VERSION) {
    refuse("it needs ABI version {}, but this dlop has version {}; install a newer dlop",
           definition.abi_needed, DLOP_ABI_VERSION);
  }
  if (name != nullptr) refuse("its entry defined a second library, after '{}'", name);
  if (definition.abi_needed == 0) refuse("its library must set struct_size, and an abi_needed of 1 or more");
  if (definition.name == nullptr || !is_identifier(definition.name)) {
    refuse("its library's name must be an ASCII identifier; got {:?}",
           definition.name ? definition.name : "");
  }
  abi_needed = definition.abi_needed;
  name_ = definition.name;
  name = name_.c_str();
}

void Library::define(const DlopOpDef& definition) {
  if (name == nullptr) refuse("its entry must define the library before any op");
  if (definition.signature == nullptr) refuse("op {} must set struct_size and a signature", forms_.size());
  Op& op = add(definition);
  if (!op.generated) return;
  if (definition.num_kernels > 0 || definition.backward != nullptr || !op.tangent_name.empty() ||
      op.draws > 0 || op.elementwise)
    refuse("{}: it has a body, so it cannot have kernels, derivatives or draws of its own", op.name);
  if (!has_derivatives(op.generated->body)) return;
  op.backward_name = fmt::format("{}_backward", op.name);
  const DerivedOp backward = backward_op(op);
  add({.signature = backward.signature.c_str()}, backward.generated);
}

Op& Library::add(const DlopOpDef& definition, std::shared_ptr<const Generated> derived) {
  if (forms_.size() == kMaxOps) refuse("a library may have {} ops at most", kMaxOps);
  Op& op = *forms_.emplace_back(std::make_unique<Op>(*this, definition, std::move(derived)));
  if (const auto [first, is_new] = by_name_.emplace(op.name, &op); is_new) {
    ops_.push_back(&op);
  } else {
    first->second->add_form(op);
  }
  return op;
}

const Op& Library::find(std::string_view op) const {
  if (const auto found = by_name_.find(op); found != by_name_.end()) return *found->second;
  std::vector<std::string_view> names;
  for (const DlopOp* known : std::span(ops_).first(std::min(ops_.size(), kOpsListed)))
    names.emplace_back(known->name);
  if (ops_.size() > kOpsListed) names.emplace_back("...");
  refuse("the library '{}' has no op {:?}; it has: {}", name, op, fmt::join(names, ", "));
}

}  // namespace dlop::impl
