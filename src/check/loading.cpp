#include "check/loading.h"

#include <filesystem>

#include "base/error.h"
#include "base/nvidia_driver.h"
#include "base/shared_library.h"
#include "check/base/text.h"
#include "check/running/case_maker.h"
#include "check/running/reference.h"
#include "check/running/services.h"

namespace dlop::impl::check {

namespace {

std::filesystem::path module_path(const std::string& name) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / "dlop" / name;
}

}  // namespace

const DlopLibrary& load_plugin(const Options& options) {
  for (const std::string& path : options.with) host::load(path);
  return host::load(options.plugin);
}

void load_fused_ops(const DlopLibrary& library) try {
  for (const Op* op : forms_of(library)) {
    for (const Fusion& fusion : op->fusions) {
      if (std::ranges::count(fusion.chain, "dlop", &Fusion::Link::library) > 0)
        host::load(module_path("ops.so"));
    }
  }
} catch (const host::Error&) {
  return;  // another file has that library, or none has, which the probe notes
}

std::vector<int> chosen_forms(const Options& options, const DlopLibrary& library) {
  const std::vector<const Op*> forms = forms_of(library);
  if (uses_reference() && std::ranges::none_of(forms, [](const Op* op) { return has_reference(op->name); }))
    refuse("the reference must have a function that is named after an op of {}; it has none", library.name);
  std::vector<const DlopOp*> ops;
  ops.reserve(options.ops.size());
  for (const std::string& name : options.ops) ops.push_back(&host::find_op(library, name));
  if (ops.empty()) ops.assign(library.ops, library.ops + library.num_ops);

  std::vector<int> chosen;
  for (const DlopOp* op : ops) {
    std::string complaint;
    const size_t before = chosen.size();
    for (auto* form = static_cast<const Op*>(op); form != nullptr; form = form->next()) {
      try {
        if (options.call)
          parse_call(CaseMaker(*form, ValueStyle::Smooth).source().signature(), *options.call);
        chosen.push_back(static_cast<int>(std::ranges::find(forms, form) - forms.begin()));
      } catch (const Error& error) {
        complaint = error.what();
      }
    }
    if (chosen.size() == before) refuse("{}", complaint);
  }
  return chosen;
}

std::string label_of(const Op& form) {
  if (host::find_op(*form.library, form.name).next_form == nullptr) return form.name;
  std::vector<std::string> formats;
  for (const TensorSpec& input : form.parsed->inputs) formats.emplace_back(format_name(input.format));
  return text("{}({})", form.name, join(formats));
}

Device& open_device(const std::string& name) try {
  if (name == "cuda") nvidia::require_driver();
  const auto path = module_path(text("check_{}.so", name));
  if (!is_identifier(name) || !std::filesystem::exists(path)) refuse("dlop was built without it");
  return *SharedLibrary(path).find<decltype(dlop_check_device_entry)>("dlop_check_device_entry")();
} catch (const Error& error) {
  fail(DLOP_UNSUPPORTED, "cannot use the device {}: {}", name, error.what());
}

}  // namespace dlop::impl::check
