#include "host/bodies.h"

#include <bit>
#include <utility>

#include "expr/elementwise.h"
#include "host/elementwise.h"
#include "registry/elementwise.h"

namespace dlop::impl {
namespace {

constexpr size_t kMostPlans = 64;

[[noreturn]] void refuse_index(const expr::Body& body, const expr::Check& check, double index,
                               double length) {
  const expr::Node& source = body.graph[check.index];
  const std::string what =
      source.opcode == DLOP_OPCODE_INPUT ? fmt::format("'{}'", body.inputs[source.index].name) : "an index";
  if (length == 0) refuse("{} is out of range, since the row is empty; got {}", what, index);
  refuse("{} is out of range: a row of {} elements takes {} to {}; got {}", what, length, -length, length - 1,
         index);
}

}  // namespace

void BodyRunner::run(Launch& launch, Backend& backend, const DlopCall& call) {
  read(call);
  if (planned_ == nullptr) plan(launch.device());
  runs_as_elementwise() ? run_elements(launch, *planned_) : run_rows(launch, backend, *planned_);
}

void BodyRunner::read(const DlopCall& call) {
  if (generated_ != call.context) {
    planned_ = nullptr;
    plans_.clear();
    generated_ = static_cast<const Generated*>(call.context);
    is_elementwise_ = generated_->body.is_elementwise();
  }
  const size_t count = call.num_inputs + call.num_outputs;
  given_.resize(count);
  dtypes_.resize(count);
  lengths_.resize(count);
  attrs_.resize(call.num_attrs);
  const auto note = [&]<typename T>(T& kept, T value) {
    if (std::bit_cast<uint64_t>(std::exchange(kept, value)) != std::bit_cast<uint64_t>(value))
      planned_ = nullptr;
  };
  expr::Variant variant;
  for (int i = 0; i < call.num_inputs + call.num_outputs; ++i) {
    const int output = i - call.num_inputs;
    const DlopTensor* tensor = output < 0 ? call.inputs[i] : call.outputs[output];
    given_[i] = tensor != nullptr ? &tensor->dl : nullptr;
    dtypes_[i] = tensor != nullptr ? tensor->dl.dtype : DLDataType{};
    const bool has_row = tensor != nullptr && generated_->body.tensor(i).is_row;
    note(lengths_[i], has_row ? shape_of(tensor->dl).back() : int64_t{-1});
    if (tensor == nullptr)
      (output < 0 ? variant.absent : variant.unwanted) |= uint64_t{1} << (output < 0 ? i : output);
  }
  note(variant_.absent, variant.absent);
  note(variant_.unwanted, variant.unwanted);
  for (int i = 0; i < call.num_attrs; ++i) note(attrs_[i], number_of(call.attrs[i]));
}

void BodyRunner::plan(DLDevice device) {
  const expr::Body& whole = generated_->body;
  find_sizes(whole);
  longest_ = expr::longest_row(whole, values_);
  variant_.keeps_rows = device.device_type == kDLCPU && longest_ <= expr::kLongRow;
  if (plans_.size() == kMostPlans) plans_.clear();
  Planned& planned = plans_.try_emplace(variant_, whole, variant_).first->second;
  find_sizes(planned.schedule.body);
  planned_ = &planned;
}

void BodyRunner::find_sizes(const expr::Body& body) {
  if (const auto misfit = expr::find_sizes(body, lengths_, attrs_, values_)) refuse("{}", misfit->why);
  for (const expr::Check& check : body.checks) {
    if (body.graph[check.fails].level == expr::Level::kUniform && values_[check.fails] != 0)
      refuse_index(body, check, values_[check.index], values_[check.length]);
  }
}

bool BodyRunner::runs_as_elementwise() const {
  return is_elementwise_ && std::ranges::all_of(given_, [&](const DLTensor* each) {
           return each == nullptr || each->dtype == given_[0]->dtype;
         });
}

void BodyRunner::run_elements(Launch& launch, Planned& planned) {
  const expr::Body& body = planned.schedule.body;
  if (!planned.elements) {
    std::vector<expr::Id> wanted;
    for (const expr::Tensor& output : body.outputs) {
      if (output.node != expr::kNone) wanted.push_back(output.node);
    }
    planned.tile.emplace(body.graph, wanted, [&](expr::Id at) {
      using Role = expr::Tile::Role;
      const DlopOpcode opcode = body.graph[at].opcode;
      return opcode == DLOP_OPCODE_INPUT  ? Role::kInput
             : opcode == DLOP_OPCODE_ATTR ? Role::kAttribute
                                          : Role::kStep;
    });
    planned.elements = elementwise_planner(launch.device())(planned.tile->described());
  }
  const DLTensor* tensors[2 * expr::kMaxOperands];
  double attrs[expr::kMaxOperands];
  size_t count = 0;
  for (const expr::Id input : planned.tile->inputs) tensors[count++] = given_[body.graph[input].index];
  for (const DLTensor* output : std::span(given_).subspan(body.inputs.size())) {
    if (output != nullptr) tensors[count++] = output;
  }
  std::ranges::transform(planned.tile->attrs, attrs, [&](expr::Id at) { return values_[at]; });
  planned.elements->run(launch, {{tensors, count}, tensors[count - 1], attrs});
}

void BodyRunner::run_rows(Launch& launch, Backend& backend, Planned& planned) {
  const expr::Body& body = planned.schedule.body;
  RowRequest request{.values = values_, .rows = 1, .longest = longest_};
  request.is_f64 = planned.schedule.needs_f64(dtypes_, longest_);
  tensors_.resize(given_.size());
  for (size_t i = 0; i < given_.size(); ++i) {
    RowTensor& tensor = tensors_[i];
    tensor.dtype = dtypes_[i];
    if (given_[i] == nullptr) continue;
    const DLTensor& given = *given_[i];
    const expr::Tensor& role = body.tensor(i);
    tensor.data = static_cast<char*>(given.data);
    // An empty tensor may have null data, so its rows all start at `data`.
    const auto stride = [&, has_elements = element_count(given) > 0](int dim) {
      return has_elements ? given.strides[dim] : 0;
    };
    tensor.stride = role.is_row ? stride(given.ndim - 1) : 0;
    new (&tensor.batch) cpu::LoopNest;
    int64_t inside = 1;
    for (int dim = given.ndim - (role.is_row ? 2 : 1); dim >= 0 && inside > 0; inside *= given.shape[dim--]) {
      if (given.shape[dim] > 0) tensor.batch.add({given.shape[dim], stride(dim), inside});
    }
    if (tensor.batch.depth() == 0) tensor.batch.add({2, 0, 1});
    tensor.batch.simplify(&cpu::Loop::to);
    if (role.is_batched) request.rows = inside;
  }
  request.tensors = tensors_;

  if (body.checks_data()) {
    request.fault = static_cast<RowFault*>(launch.workspace(sizeof(RowFault)));
    backend.zero(launch, request.fault, sizeof(RowFault));
  }
  if (!planned.rows) {
    const RowPlanner planner =
        launch.device().device_type == kDLCPU
            ? plan_cpu_rows
            : generator_for(launch.device()).find<decltype(dlop_row_planner)>("dlop_row_planner")();
    planned.rows = planner(planned.schedule, generated_->passes);
  }
  planned.rows->run(launch, request);
  if (request.fault == nullptr) return;
  RowFault fault{};
  backend.read_back(launch, request.fault, &fault, sizeof fault);
  if (fault.check != 0)
    refuse_index(body, body.checks[static_cast<size_t>(fault.check) - 1], fault.index, fault.length);
}

}  // namespace dlop::impl
