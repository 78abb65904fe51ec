#include "pipeline.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "step.h"

namespace dlop::torch {
namespace {

template <typename Item, typename Convert>
nb::tuple tuple_of(const Item* items, int64_t count, Convert convert) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(count));
  if (!tuple.is_valid()) throw nb::python_error();
  for (int64_t i = 0; i < count; ++i) NB_TUPLE_SET_ITEM(tuple.ptr(), i, convert(items[i]).release().ptr());
  return tuple;
}

// What a step's plan and shapes follow from, which is all that a backward step needs but the saved tensors.
class Tape {
 public:
  // The name of its dtype, its shape, and whether its gradient is wanted.
  using Described = std::tuple<std::string, std::vector<int64_t>, bool>;

  explicit Tape(size_t inputs) {
    types_.reserve(inputs);
    list_.reserve(inputs);
    wanted_.reserve(inputs);
  }
  Tape(const std::vector<Described>& inputs, std::optional<int32_t> cuda_device) : Tape(inputs.size()) {
    const DLDevice device{cuda_device ? kDLCUDA : kDLCPU, cuda_device.value_or(0)};
    for (const auto& [dtype, shape, wanted] : inputs)
      add(device, dlop_dtype_from_name(dtype.c_str()), shape, wanted);
  }
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  void add(DLDevice device, DLDataType dtype, std::span<const int64_t> shape, bool wanted) {
    sizes_.insert(sizes_.end(), shape.begin(), shape.end());
    list_.push_back(
        &types_.emplace_back(host::tensor({nullptr, device, static_cast<int32_t>(shape.size()), dtype})));
    wanted_.push_back(wanted);
  }

  DlopStep step() {
    int64_t* shape = sizes_.data();
    for (DlopTensor& type : types_) type.dl.shape = std::exchange(shape, shape + type.dl.ndim);
    return {.struct_size = sizeof(DlopStep),
            .inputs = list_.data(),
            .wanted = wanted_.data(),
            .num_inputs = static_cast<int32_t>(list_.size())};
  }

  nb::tuple wanted() const {
    return tuple_of(wanted_.data(), std::ssize(wanted_), [](uint8_t each) { return nb::bool_(each != 0); });
  }

  std::vector<std::tuple<std::string, std::vector<int64_t>>> types() {
    std::vector<std::tuple<std::string, std::vector<int64_t>>> types;
    for (const DlopTensor* input : std::span(step().inputs, list_.size())) {
      const DLTensor& dl = input->dl;
      types.emplace_back(dlop_dtype_name(dl.dtype), std::vector(dl.shape, dl.shape + dl.ndim));
    }
    return types;
  }

 private:
  std::vector<int64_t> sizes_;
  std::vector<DlopTensor> types_;
  std::vector<const DlopTensor*> list_;
  std::vector<uint8_t> wanted_;
};

// A leaf takes a tensor that nothing else holds as its `grad`, and adds to it later. So gradients that share
// a buffer must be one tensor, which the engine then copies, or else be copied here.
nb::object gradients_apart(Stepper& stepper, const DlopStepResult& result) {
  std::vector<std::pair<const DLTensor*, nb::object>> first_in;  // for each buffer
  return tuple_of(result.outputs, result.num_outputs, [&](const DlopStepTensor& each) -> nb::object {
    if (each.tensor == nullptr) return nb::none();
    if (each.buffer >= std::ssize(first_in)) first_in.resize(each.buffer + 1);
    auto& [tensor, object] = first_in[each.buffer];
    if (tensor == nullptr) {
      tensor = each.tensor;
      object = stepper.result(each);
    }
    return tensor == each.tensor ? object : stepper.result(each).attr("clone")();
  });
}

bool are_ordinary(const nb::list& tensors) {
  for (const nb::handle tensor : tensors) {
    if (!is_tensor(tensor) || need_of(from_python(tensor).get()) == Need::kPython) return false;
  }
  return true;
}

// Threads that step at once each get a Stepper of their own. The GIL guards the idle ones. A pipeline that is
// made `like` another, from which only its attributes differ, shares those, with their plans and kernels'
// state.
class Pipeline {
 public:
  Pipeline(const std::vector<std::tuple<nb::capsule, uint64_t>>& stages, std::vector<int32_t> written,
           bool fuse, const Pipeline* like)
      : written_(std::move(written)),
        flags_(DLOP_PIPELINE_ANY_ORDER | (fuse ? 0 : DLOP_PIPELINE_UNFUSED)),
        idle_(like != nullptr ? like->idle_ : std::make_shared<std::vector<Idle>>()) {
    for (const auto& [capsule, absent] : stages) {
      capsules_.push_back(capsule);
      stages_.push_back(*static_cast<const DlopStage*>(capsule.data("DlopStage")));
      stages_.back().absent = absent;
    }
    const Lease checked(*this);
  }
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  nb::tuple forward(const nb::list& inputs, nb::handle key, nb::handle forced) {
    const Lease stepper(*this);
    for (const nb::handle input : inputs) stepper->give(from_python(input));
    const std::vector<const DlopTensor*>& views = stepper->view_given(written_);
    auto tape = std::make_unique<Tape>(views.size());
    bool records = false;
    for (size_t i = 0; i < views.size(); ++i) {
      const DLTensor& dl = views[i]->dl;
      const bool wanted = forced.is_none() ? stepper->wants_gradient(i) : nb::cast<bool>(forced[i]);
      tape->add(dl.device, dl.dtype, {dl.shape, static_cast<size_t>(dl.ndim)}, wanted);
      records |= wanted;
    }
    DlopStep step = tape->step();
    step.inputs = views.data();
    const DlopStepResult& result = stepper->run(step, /*forward=*/true, from_python(key).get());

    const auto convert = [&](const DlopStepTensor& each) { return stepper->result(each); };
    nb::object outputs = tuple_of(result.outputs, result.num_outputs, convert);
    nb::object saved = tuple_of(result.saved, result.num_saved, convert);
    return nb::make_tuple(outputs, saved,
                          records ? nb::cast(tape.release(), nb::rv_policy::take_ownership) : nb::none());
  }

  nb::object backward(Tape& tape, const nb::tuple& gradients, nb::handle key, nb::list& saved) {
    const Lease stepper(*this);
    for (const nb::handle gradient : gradients) stepper->give(from_python(gradient));
    for (const nb::handle tensor : saved) stepper->give(from_python(tensor));
    DlopStep step = tape.step();
    step.num_gradients = static_cast<int32_t>(gradients.size());
    step.num_saved = static_cast<int32_t>(saved.size());
    saved.clear();
    step.gradients = stepper->view_given().data();
    step.saved = step.gradients + step.num_gradients;
    return gradients_apart(*stepper, stepper->run(step, /*forward=*/false, from_python(key).get()));
  }

  nb::tuple plan(Tape* tape) {
    const Lease stepper(*this);
    const DlopStep step = tape != nullptr ? tape->step() : DlopStep{};
    const DlopPlan& plan = stepper->pipeline().plan(tape != nullptr ? &step : nullptr);
    nb::list saved;
    for (const DlopStepSource& source : std::span(plan.saved, plan.num_saved))
      saved.append(nb::make_tuple(source.stage, source.index));
    return nb::make_tuple(plan.text, saved, plan.serial);
  }

 private:
  struct Idle {
    std::unique_ptr<Stepper> stepper;
    uint64_t serial;  // of the pipeline whose attributes it has
  };

  class Lease {
   public:
    explicit Lease(Pipeline& owner) : owner_(owner) {
      std::vector<Idle>& idle = *owner.idle_;
      if (idle.empty())
        idle.push_back({std::make_unique<Stepper>(owner.stages_, owner.flags_), owner.serial_});
      if (idle.back().serial != owner.serial_) {
        idle.back().serial = 0;  // in case a stage is refused
        for (int32_t at = 0; const DlopStage& stage : owner.stages_)
          host::check(dlop_pipeline_rebind(idle.back().stepper->pipeline().get(), at++, stage.attrs,
                                           stage.num_attrs));
      }
      stepper_ = std::move(idle.back().stepper);
      idle.pop_back();
    }
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() {
      stepper_->clear();
      owner_.idle_->push_back({std::move(stepper_), owner_.serial_});
    }

    Stepper& operator*() const { return *stepper_; }
    Stepper* operator->() const { return stepper_.get(); }

   private:
    Pipeline& owner_;
    std::unique_ptr<Stepper> stepper_;
  };

  static inline uint64_t made = 0;
  const uint64_t serial_ = ++made;
  std::vector<nb::capsule> capsules_;  // they own the stages' attributes
  std::vector<DlopStage> stages_;
  std::vector<int32_t> written_;
  uint32_t flags_;
  std::shared_ptr<std::vector<Idle>> idle_;
};

}  // namespace

void define_pipeline(nb::module_& module) {
  module.def("is_watched", is_watched);
  module.def("are_ordinary", are_ordinary);
  nb::class_<Tape>(module, "Tape")
      .def(nb::init<const std::vector<Tape::Described>&, std::optional<int32_t>>(), nb::arg(),
           nb::arg().none())
      .def_prop_ro("wanted", &Tape::wanted)
      .def_prop_ro("types", &Tape::types);
  nb::class_<Pipeline>(module, "Pipeline")
      .def(nb::init<const std::vector<std::tuple<nb::capsule, uint64_t>>&, std::vector<int32_t>, bool,
                    const Pipeline*>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("forward", &Pipeline::forward, nb::arg(), nb::arg().none(), nb::arg().none())
      .def("backward", &Pipeline::backward, nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("plan", &Pipeline::plan, nb::arg().none());
}

}  // namespace dlop::torch
