#include "bodies.h"
#include "describe.h"
#include "op.h"
#include "operand.h"
#include "rules.h"

namespace dlop::python {
namespace {

nb::dict load(const nb::bytes& path, bool replace) {
  const DlopLibrary* library = nullptr;
  check(dlop_load(path.c_str(), replace ? DLOP_LOAD_REPLACE : 0, &library));
  return describe(*library);
}

void define(nb::module_& module) {
  // Other libraries keep users' objects alive past the interpreter's end, which is no leak of ours.
  nb::set_leak_warnings(false);
  import_numpy();

  module.attr("Op") = make_op_type();
  module.def("called_natively", called_natively);
  nb::class_<Constant>(module, "Constant")
      .def(nb::init<nb::handle>())
      .def("_memory", [](const Constant& self) {
        const DLTensor& dl = self.operand.tensor.dl;
        return nb::make_tuple(reinterpret_cast<uintptr_t>(dl.data) + dl.byte_offset,
                              self.operand.is_sparse() ? 0 : size_in_bytes(dl));
      });

  module.def("version", dlop_version);
  module.def("load", load);
  module.def("describe", [](nb::handle op) { return describe(from_handle(op)); });
  define_rules(module);
  define_bodies(module);
  module.def("stage",
             [](nb::handle op, const nb::dict& attributes) { return stage(from_handle(op), attributes); });
  module.def("set_num_threads",
             [](int64_t count) { check(dlop_context_set(context(), DLOP_SETTING_THREADS, count)); });
  module.def("set_switch",
             [](DlopSetting setting, bool on) { check(dlop_context_set(context(), setting, on)); });
  module.def("set_random_state", [](uint64_t seed, uint64_t offset) {
    check(dlop_context_set_random_state(context(), seed, offset));
  });
  module.def("next_key", [](uint32_t draws) {
    const DlopRandomKey key = dlop_context_next_key(context(), draws);
    return nb::make_tuple(key.seed, key.offset);
  });
}

}  // namespace
}  // namespace dlop::python

NB_MODULE(_native, module) { dlop::python::define(module); }
