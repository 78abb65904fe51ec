// Runs the chain that an op says it fuses, one op after another. dlop/plugin/fusion.h has the rules by which
// the op's names stand for the chain's. src/fuser goes from a chain to the op, and this goes the other way.
#include <map>

#include "check/base/text.h"
#include "check/base/worker.h"
#include "check/judging/probes.h"
#include "rules/axes.h"

namespace dlop::impl::check {
namespace {

constexpr int kFromChain = -2;
constexpr int kLacking = -1;

// One of the chain's ops. Each input and attribute has the index of the fused op's, or one of the above.
struct Link {
  const CheckedOp* checked;
  size_t number;
  std::vector<int> inputs;
  std::vector<int> attrs;

  template <typename Specs>
  int find(const Specs& specs, const std::string& name) const {
    const int numbered = index_of(specs, text("{}_{}", name, number));
    return numbered >= 0 ? numbered : index_of(specs, name);
  }
};

// Null if its library is not loaded. It lasts as long as the process, as the runners that refer to it do.
const CheckedOp* op_of(const Fusion::Link& link) try {
  static auto& known = *new std::map<const DlopOp*, CheckedOp>;
  const DlopOp& op = host::find_op(text("{}.{}", link.library, link.op));
  return &known.try_emplace(&op, static_cast<const Op&>(op)).first->second;
} catch (const host::Error&) {
  return nullptr;
}

// The input and the output by which an op joins a chain. A backward's are the gradients of its forward's.
std::pair<int, int> joints_of(const Op& op) {
  const auto first_seen = [](const Signature& signature) {
    const auto& specs = signature.outputs;
    return std::ranges::find_if(specs, [](auto& y) { return !y.has(DLOP_PARAM_SAVED); }) - specs.begin();
  };
  for (const Op* forward : forms_of(*op.library)) {
    const Signature& its = *forward->parsed;
    if (forward->backward != &op || its.inputs.empty() || first_seen(its) == std::ssize(its.outputs))
      continue;
    const int input = index_of(op.parsed->inputs, "grad_" + its.outputs[first_seen(its)].name);
    const int output = index_of(op.parsed->outputs, "grad_" + its.inputs[0].name);
    if (input >= 0 && output >= 0) return {input, output};
  }
  return {0, first_seen(*op.parsed)};
}

// Nothing unless `links` take all that the call gives, and get all that they need.
std::optional<std::vector<Link>> wired(const Case& test, std::vector<Link> links) {
  const Signature& fused = test.signature();
  std::vector<bool> taken(test.inputs.size());
  for (const bool optional : {false, true}) {
    for (Link& link : links) {
      const auto& specs = link.checked->signature().inputs;
      link.inputs.resize(specs.size(), kLacking);
      if (&link != &links[0] && !specs.empty()) link.inputs[joints_of(link.checked->op).first] = kFromChain;
      for (size_t i = 0; i < specs.size(); ++i) {
        if (link.inputs[i] != kLacking || specs[i].has(DLOP_PARAM_OPTIONAL) != optional) continue;
        const int given = link.find(fused.inputs, specs[i].name);
        if (given >= 0 && test.inputs[given] && !taken[given]) {
          taken[link.inputs[i] = given] = true;
        } else if (!optional) {
          return {};
        }
      }
    }
  }
  for (size_t i = 0; i < taken.size(); ++i) {
    if (test.inputs[i] && !taken[i]) return {};
  }
  taken.assign(fused.attrs.size(), false);
  for (Link& link : links) {
    for (const AttrSpec& spec : link.checked->signature().attrs) {
      const int given = link.attrs.emplace_back(link.find(fused.attrs, spec.name));
      if (given < 0 || taken[given] || fused.attrs[given].type != spec.type) return {};
      taken[given] = true;
    }
  }
  for (size_t i = 0; i < taken.size(); ++i) {
    const auto& usual = fused.attrs[i].default_value;
    if (!taken[i] && !(usual && Attr::from(usual->get()) == test.call.attrs[i])) return {};
  }
  return links;
}

// Results as the fused op has them. Nothing if the chain refuses the call.
std::optional<Tensors> run_chain(const Case& test, const std::vector<Link>& links, const Tensors& given) try {
  const Tensors inputs = in_dtypes_of(test.inputs, given);
  const auto& fused = test.signature().outputs;
  Tensors results(test.outputs.size() + inputs.size());
  std::optional<Tensor> passed;
  for (const Link& link : links) {
    const Signature& signature = link.checked->signature();
    Case step{{}, link.checked, {}, {}, test.seed, test.key};
    for (const int attr : link.attrs) step.call.attrs.push_back(test.call.attrs[attr]);
    Tensors own;
    for (const int input : link.inputs)
      own.push_back(input == kFromChain ? passed : input >= 0 ? inputs[input] : std::nullopt);
    step = step.with(std::move(own));
    const Circumstance in_chain(text("in {}, which it fuses", signature.name));
    const std::optional<Tensors> made = run_on(step, step.inputs);
    if (!made || step.outputs.size() != signature.outputs.size() || step.outputs.empty()) return {};
    for (size_t i = 0; i < link.inputs.size(); ++i) {
      if (link.inputs[i] >= 0)
        results[test.outputs.size() + link.inputs[i]] = (*made)[step.outputs.size() + i];
      const int shown = index_of(fused, text("{}_{}", signature.inputs[i].name, link.number));
      if (link.inputs[i] == kFromChain && shown >= 0) results[shown] = passed;
    }
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      for (const std::string& name :
           {signature.outputs[i].name, text("{}_{}", signature.outputs[i].name, link.number)}) {
        if (const int shown = index_of(fused, name); shown >= 0 && (*made)[i]) results[shown] = (*made)[i];
      }
    }
    passed = (*made)[joints_of(link.checked->op).second];
  }
  for (size_t i = 0; i < test.outputs.size(); ++i) {
    if (results[i] && test.outputs[i] && results[i]->shape != test.outputs[i]->dims) return {};
  }
  return results;
} catch (const std::runtime_error&) {
  return {};
}

bool accepts(const Fusion& fusion, const Case& test) {
  if (fusion.accepts == nullptr) return true;
  std::vector<DLDataType> dtypes;
  for (const auto& input : test.inputs) dtypes.push_back(input ? input->dtype : DLDataType{});
  const AttrList attrs(test.signature(), test.call.attrs);
  const DlopFusionQuery query{sizeof query,
                              {kDLCPU, 0},
                              dtypes.data(),
                              attrs.get().data(),
                              test.checked->op.num_inputs,
                              test.checked->op.num_attrs};
  return fusion.accepts(fusion.context, &query) == DLOP_OK;
}

// A pipeline leaves such a call unfused.
bool broadcasts(const Case& test) {
  const AttrList attrs(test.signature(), test.call.attrs);
  const std::vector<int> depths =
      rules::axes_of(test.checked->op, attrs.get().data(), test.call.shapes(), 0).depths;
  std::optional<Dims> batch;
  for (size_t i = 0; i < depths.size(); ++i) {
    if (depths[i] < 0) continue;
    const Dims own(test.inputs[i]->shape.begin(), test.inputs[i]->shape.begin() + depths[i]);
    if (std::exchange(batch, own).value_or(own) != own) return true;
  }
  return false;
}

void try_fusion(const Baseline& test, const Fusion& fusion) {
  std::vector<Link> all;
  uint64_t optional = 0;
  for (const Fusion::Link& link : fusion.chain) {
    const CheckedOp* checked = op_of(link);
    if (checked == nullptr && !link.optional)
      return note("chain",
                  text("its chain was not run, since {}.{} is not loaded; name its plugin with --with",
                       link.library, link.op));
    if (checked == nullptr || checked->signature().variadic() || all.size() == 64) continue;
    optional |= uint64_t{link.optional} << all.size();
    all.push_back({checked, static_cast<size_t>(&link - fusion.chain.data())});
  }
  // Each subset of the optional links, from none to all.
  for (uint64_t missing = 0, tried = 0; tried == 0 || (missing != 0 && tried < 256); ++tried) {
    std::vector<Link> present;
    std::vector<std::string> names;
    for (size_t i = 0; i < all.size(); ++i) {
      if ((missing >> i & 1) != 0) continue;
      present.push_back(all[i]);
      names.emplace_back(all[i].checked->op.name);
    }
    missing = (missing - optional) & optional;
    const auto links = present.size() >= 2 ? wired(test, present) : std::nullopt;
    if (!links) continue;
    const Oracle chain = [&](const Tensors& inputs) { return run_chain(test, *links, inputs); };
    if (const auto differs = disagreement(test, test.results, chain))
      found(Kind::FalseFusion, differs->words("the chain " + join(names, ", ")));
  }
}

}  // namespace

void probe_fusions(const Baseline& test) {
  const Op& op = test.checked->op;
  if (op.fusions.empty() || op.parsed->variadic() || test.outputs.size() != op.parsed->outputs.size()) return;
  if (broadcasts(test)) return;
  for (const Fusion& fusion : op.fusions) {
    if (!accepts(fusion, test)) continue;
    try_fusion(test, fusion);
    // An activation may differ from the chain's only further out.
    const Extreme wider{.scale = 4};
    const Circumstance scaled(wider.words(test.signature()));
    if (const auto far = test.made_up && test.elements() < 1000 ? try_at(test, wider) : std::nullopt)
      try_fusion(*far, fusion);
  }
}

}  // namespace dlop::impl::check
