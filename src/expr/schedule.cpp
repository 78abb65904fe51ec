#include "expr/schedule.h"

#include <algorithm>
#include <set>

namespace dlop::impl::expr {
namespace {

using Kind = Place::Kind;
constexpr int kWorthKeeping = 16;  // a cost
constexpr int64_t kWholeInF32 = 1 << 24;

bool is_reduction(const Node& node) {
  return node.opcode == DLOP_OPCODE_SUM || node.opcode == DLOP_OPCODE_MAX;
}
bool is_assembled(const Node& node) { return node.opcode == DLOP_OPCODE_CONCAT || node.opcode == kPlace; }

class Scheduler {
 public:
  explicit Scheduler(Schedule& schedule) : schedule_(schedule), graph_(schedule.body.graph) {}

  void run(bool keeps_rows) {
    std::vector<Id> roots = schedule_.body.roots();
    roots.erase(roots.begin(), roots.begin() + std::ssize(schedule_.body.inputs));
    const std::vector<bool> needed = graph_.needed_by(roots);
    const auto size = static_cast<Id>(needed.size());
    ready_.resize(size);
    int last = 0;
    for (Id at = 0; at < size; ++at) {
      if (needed[at]) last = std::max(last, ready_[at] = plan(at));
    }
    schedule_.stages.resize(last + 1);
    for (Id at = 0; at < size; ++at) {
      const Node& node = graph_[at];
      if (needed[at] && !node.is_row() && node.level != Level::kUniform && !is_reduction(node))
        schedule_.stages[ready_[at]].scalars.push_back(at);
    }
    for (int32_t i = 0; const Tensor& output : schedule_.body.outputs) {
      if (output.is_row && output.node != kNone) write_pieces(output.node, {Kind::kOutput, i}, last);
      ++i;
    }
    if (keeps_rows) find_first_uses();
    // From the last, since a pass asks an earlier one to keep what it needs.
    for (auto job = jobs_.end(); job != jobs_.begin();) {
      --job;
      add_pass(job->first, job->second);
    }
  }

 private:
  using Key = std::pair<int, Id>;  // a stage, and a class of lengths
  struct Job {
    std::vector<Id> values;
    std::vector<Place> places;
  };

  // Arranges for what must be done before the node can be read, and returns the first stage that can.
  int plan(Id at) {
    const Node node = graph_[at];
    const Id a = node.operands[0];
    int stage = 0;
    for (const Id operand : node.operands) stage = std::max(stage, operand == kNone ? 0 : ready_[operand]);
    if (is_reduction(node)) {
      write(a, {node.opcode == DLOP_OPCODE_SUM ? Kind::kSum : Kind::kMax, at}, stage);
      return stage + 1;
    }
    const bool needs_buffer =
        node.opcode == DLOP_OPCODE_SLICE && graph_[a].opcode != DLOP_OPCODE_INPUT && !is_assembled(graph_[a]);
    if (needs_buffer) sliced_.insert(a);
    return is_assembled(node) || needs_buffer ? stage + 1 : stage;
  }

  void write(Id value, Place place, int stage) {
    Job& job = jobs_[{stage, graph_.class_of(graph_[value].length)}];
    job.values.push_back(value);
    job.places.push_back(place);
  }

  void write_pieces(Id value, Place place, int stage) {
    for (std::vector<std::pair<Id, Id>> waiting{{value, kNone}}; !waiting.empty();) {
      const auto [piece, start] = waiting.back();
      waiting.pop_back();
      const Node node = graph_[piece];
      if (node.opcode != DLOP_OPCODE_CONCAT) {
        write(piece, {place.kind, place.index, start}, stage);
        continue;
      }
      const Id first = graph_[node.operands[0]].length;
      waiting.emplace_back(node.operands[1],
                           start == kNone ? first : graph_.make(DLOP_OPCODE_ADD, start, first));
      waiting.emplace_back(node.operands[0], start);
    }
  }

  // The buffer that holds a row, which an earlier stage then writes.
  int32_t buffer_of(Id row, int stage) {
    const auto [found, is_new] = buffers_.try_emplace(row, static_cast<int32_t>(schedule_.buffers.size()));
    if (!is_new) return found->second;
    const Node node = graph_[row];
    schedule_.buffers.push_back(node.length);
    const Place whole{Kind::kBuffer, found->second};
    if (node.opcode == kPlace) {
      write(node.operands[0], within(whole, node.operands[1]), stage);
    } else {
      write_pieces(row, whole, stage);
    }
    return found->second;
  }

  Place within(Place whole, Id range) const {
    return {whole.kind, whole.index, graph_[range].operands[0], graph_[range].operands[1]};
  }

  Place place_of(Id row) {
    const Node node = graph_[row];
    if (node.opcode == DLOP_OPCODE_INPUT) return {Kind::kInput, node.index};
    if (node.opcode == DLOP_OPCODE_SLICE) return within(place_of_whole(node.operands[0]), node.operands[1]);
    if (node.opcode != DLOP_OPCODE_RANGE) return place_of_whole(row);
    schedule_.uses_positions = true;
    return within({Kind::kPosition, 0}, row);
  }

  Place place_of_whole(Id row) {
    if (graph_[row].opcode == DLOP_OPCODE_INPUT) return place_of(row);
    return {Kind::kBuffer, buffer_of(row, ready_[row] - (is_assembled(graph_[row]) ? 1 : 0))};
  }

  // A slice reads the same buffer, and may do so before any pass has used the whole row.
  Place place_of_kept(Id row) {
    return sliced_.contains(row) ? place_of_whole(row)
                                 : Place{Kind::kBuffer, buffer_of(row, first_use_.at(row))};
  }

  Tile::Role role_of(Id at) const {
    const Node& node = graph_[at];
    if (!node.is_row()) return Tile::Role::kAttribute;
    return find_opcode(node.opcode) == nullptr || node.opcode == DLOP_OPCODE_INPUT ? Tile::Role::kInput
                                                                                   : Tile::Role::kStep;
  }

  void find_first_uses() {
    for (const auto& [key, job] : jobs_) {
      const Tile all(graph_, job.values, [&, stage = key.first](Id at) {
        const Tile::Role role = role_of(at);
        if (role == Tile::Role::kStep && find_opcode(graph_[at].opcode)->cost >= kWorthKeeping)
          first_use_.try_emplace(at, stage);
        return role;
      });
    }
  }

  void add_pass(const Key& key, const Job& job) {
    const auto is_kept = [&](Id at) { return first_use_.contains(at) && first_use_.at(at) < key.first; };
    Tile tile(graph_, job.values, [&](Id at) { return is_kept(at) ? Tile::Role::kInput : role_of(at); });
    std::vector<Place> reads;
    reads.reserve(tile.inputs.size());
    for (const Id row : tile.inputs) reads.push_back(is_kept(row) ? place_of_kept(row) : place_of(row));
    std::vector<DlopUse> uses;
    for (const auto& places : {reads, job.places}) {
      for (const Place& place : places) uses.push_back(use_of(place));
    }
    schedule_.stages[key.first].passes.push_back(
        {key.second, std::move(reads), job.places, std::move(tile), std::move(uses)});
  }

  DlopUse use_of(const Place& place) const {
    if (place.kind == Kind::kSum || place.kind == Kind::kMax)
      return place.kind == Kind::kSum ? DLOP_USE_SUM : DLOP_USE_MAX;
    if (place.kind != Kind::kInput && place.kind != Kind::kOutput) return DLOP_USE_F32;
    const Tensor& tensor =
        (place.kind == Kind::kInput ? schedule_.body.inputs : schedule_.body.outputs)[place.index];
    return tensor.is_summed ? DLOP_USE_ADDED : tensor.is_float ? DLOP_USE_TENSOR : DLOP_USE_F32;
  }

  Schedule& schedule_;
  Graph& graph_;
  std::vector<int> ready_;
  std::map<Key, Job> jobs_;
  std::map<Id, int32_t> buffers_;
  std::map<Id, int> first_use_;
  std::set<Id> sliced_;
};

}  // namespace

Body specialised(const Body& whole, const Variant& variant) {
  Body body = whole;
  for (size_t i = 0; i < body.outputs.size(); ++i) {
    if ((variant.unwanted >> i & 1) != 0) body.outputs[i].node = kNone;
  }
  const Graph& from = whole.graph;
  const std::vector<bool> needed = from.needed_by(body.roots());
  return body.copied([&](Graph& graph, std::vector<Id>& copies) {
    for (Id at = 0; at < from.size(); ++at) {
      const Node& node = from[at];
      if (!needed[at]) continue;
      const Id length = node.is_row() ? copies[node.length] : kNone;
      const bool passes_through =
          node.opcode == kChecked || (node.opcode >= DLOP_OPCODE_TIE && node.opcode <= DLOP_OPCODE_PULL);
      if (passes_through) {
        copies[at] = graph.stretched(copies[node.operands[0]], length);
      } else if (node.opcode == DLOP_OPCODE_INPUT && (variant.absent >> node.index & 1) != 0) {
        copies[at] = graph.stretched(graph.constant(0), length);
      } else {
        copies[at] = graph.copy_one(node, copies);
      }
    }
  });
}

Schedule::Schedule(const Body& whole, const Variant& variant) : body(specialised(whole, variant)) {
  Scheduler(*this).run(variant.keeps_rows);
}

bool Schedule::needs_f64(std::span<const DLDataType> dtypes, int64_t longest) const {
  bool has_floats = false;
  for (size_t i = 0; i < dtypes.size(); ++i) {
    if (dtypes[i].bits == 0) continue;
    const Tensor& role = body.tensor(i);
    const bool is_exact = !role.is_row && i < body.inputs.size();
    if (role.is_float ? dtypes[i].bits == 64 : !is_exact && dtypes[i].bits > 16) return true;
    has_floats |= role.is_float;
  }
  return !has_floats || (uses_positions && longest > kWholeInF32);
}

}  // namespace dlop::impl::expr
