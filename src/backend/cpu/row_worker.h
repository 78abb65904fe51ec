// One thread's work on a schedule: a row's scalars, and its passes, a tile at a time.
#pragma once

#include <cmath>
#include <cstring>
#include <optional>

#include "backend/cpu/interpreter.h"
#include "backend/cpu/memory.h"
#include "backend/cpu/row_moves.h"
#include "backend/rows.h"

namespace dlop::impl::cpu {

// What the threads of one run share. Rows are computed in `R`.
template <typename R>
struct RowJob {
  // Where a pass finds or puts a row. It lies `offset` bytes into the row of a tensor, or into the buffers or
  // the totals, which count as two more tensors.
  struct Operand {
    size_t tensor;
    int64_t offset;
    int64_t stride;
    int64_t bytes;  // of an element
    Codec<R> codec;
    bool is_in_place;  // whether the interpreter, or a loop for f32, can use it where it lies
    DlopUse use;       // the one row of a call is written, and not added
  };

  struct Pass {
    const expr::Pass& plan;
    const DlopElementwise* interpreted;  // null if it only moves rows
    DlopTileLoop compiled;               // may be null
    void* context;                       // for that
    bool is_direct;                      // whether that takes every operand where it lies
    int64_t length;
    size_t first;  // of its operands
  };

  struct Tensor {
    Codec<double> scalars;
    int64_t totals;  // where a summed output lies among the totals of a piece; otherwise -1
  };

  size_t buffers() const { return tensors.size(); }
  size_t totals() const { return tensors.size() + 1; }

  const expr::Schedule* schedule;
  const RowRequest* request;
  std::vector<Tensor> tensors;
  std::vector<Pass> passes;
  std::vector<Operand> operands;
  int64_t buffered;     // elements, in all the buffers
  int64_t most_arrays;  // that any pass has, or its attributes and its results
  int64_t tile;
};

inline bool is_reduction(const expr::Place& place) {
  return place.kind == expr::Place::Kind::kSum || place.kind == expr::Place::Kind::kMax;
}
// Whether its last bits depend on who computes it.
inline bool is_approximate(DlopOpcode opcode) {
  return detail::facts_of(opcode).cost > detail::facts_of(DLOP_OPCODE_SQRT).cost;
}
inline double identity_of(const expr::Place& place) {
  return place.kind == expr::Place::Kind::kSum ? 0 : -HUGE_VAL;
}
inline double combine(const expr::Place& place, double a, double b) {
  return place.kind == expr::Place::Kind::kSum ? a + b : b > a || std::isnan(b) ? b : a;
}

// Memory that lies on the stack if it is small, which spares a short call an
// allocation.
class Scratch {
 public:
  explicit Scratch(size_t bytes) : data_(bytes <= sizeof small_ ? small_ : large_.emplace(bytes).data()) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  char* data() const { return data_; }

 private:
  alignas(64) char small_[18432];
  std::optional<AlignedBytes> large_;
  char* data_;
};

template <typename R>
class RowWorker {
 public:
  using Pass = RowJob<R>::Pass;

  // With a `leader`, it only helps with that one's passes.
  explicit RowWorker(const RowJob<R>& job, const RowWorker* leader = nullptr)
      : job_(job),
        request_(*job.request),
        body_(job.schedule->body),
        rows_(job.most_arrays * job.tile + (leader ? 0 : job.buffered)),
        memory_(rows_ * sizeof(R) + (request_.values.size() + job.most_arrays) * sizeof(double) +
                (job.totals() + 1 + job.most_arrays) * sizeof(void*)) {
    const size_t num_values = request_.values.size(), num_starts = job.totals() + 1;
    values_ = reinterpret_cast<double*>(tile(0) + rows_);
    numbers_ = std::copy_n(leader ? leader->values_ : request_.values.data(), num_values, values_);
    starts_ = reinterpret_cast<char**>(numbers_ + job.most_arrays);
    arrays_ = reinterpret_cast<void**>(starts_ + num_starts);
    if (leader != nullptr) {
      std::copy_n(leader->starts_, num_starts, starts_);
      return;
    }
    std::fill_n(tile(job.most_arrays), job.buffered, 0);
    starts_[job.buffers()] = reinterpret_cast<char*>(tile(job.most_arrays));
  }

  // `run_pass(pass, reduced)` does what `run_part` does, for the whole row. Returns the first check that
  // fails.
  template <typename RunPass>
  RowFault run_row(int64_t row, R* totals, const RunPass& run_pass) {
    starts_[job_.totals()] = reinterpret_cast<char*>(totals);
    for (size_t i = 0; const RowTensor& tensor : request_.tensors) {
      if (tensor.dtype.bits != 0) {
        const int64_t offset =
            tensor.batch.depth() == 1 ? row * tensor.batch.inner().from : tensor.batch.offsets(row).from;
        starts_[i] = tensor.data + offset * element_bytes(tensor.dtype);
      }
      ++i;
    }
    const Pass* pass = job_.passes.data();
    for (const expr::Stage& stage : job_.schedule->stages) {
      for (const expr::Id scalar : stage.scalars) values_[scalar] = compute(body_.graph[scalar]);
      for (const expr::Pass& plan : stage.passes) {
        double* const reduced = numbers_ + plan.tile.attrs.size();
        run_pass(*pass++, reduced);
        for (size_t i = 0; i < plan.writes.size(); ++i) {
          if (is_reduction(plan.writes[i])) values_[plan.writes[i].index] = static_cast<R>(reduced[i]);
        }
      }
    }
    write_scalars(totals);
    for (double number = 1; const expr::Check& check : body_.checks) {
      if (values_[check.fails] != 0) return {number, values_[check.index], values_[check.length]};
      ++number;
    }
    return {};
  }

  // Runs elements [begin, end) of a pass. For each of its writes that is a reduction, it sets `reduced`.
  void run_part(const Pass& pass, int64_t begin, int64_t end, double* reduced) {
    const expr::Pass& plan = pass.plan;
    for (size_t i = 0; i < plan.tile.attrs.size(); ++i) numbers_[i] = values_[plan.tile.attrs[i]];
    for (size_t i = 0; i < plan.writes.size(); ++i) reduced[i] = identity_of(plan.writes[i]);
    for (int64_t at = begin, count = 0; at < end; at += count) {
      count = std::min(pass.is_direct ? kLongestSum : job_.tile, end - at);
      if (count >= DLOP_TILE_STEP) count -= count % DLOP_TILE_STEP;
      run_tile(pass, at, count, reduced);
    }
  }

 private:
  using Kind = expr::Place::Kind;
  using Operand = RowJob<R>::Operand;
  static constexpr int64_t kLongestSum = 1024;  // that is taken in `R`

  R* tile(size_t index) const { return reinterpret_cast<R*>(memory_.data()) + index * job_.tile; }
  char* address(const Operand& operand, int64_t at) const {
    return starts_[operand.tensor] + operand.offset + at * operand.stride * operand.bytes;
  }

  // `count` is a multiple of DLOP_TILE_STEP, or less than that.
  void run_tile(const Pass& pass, int64_t at, int64_t count, double* reduced) {
    const expr::Pass& plan = pass.plan;
    const size_t reads = plan.reads.size(), all = plan.uses.size();
    const Operand* const operands = &job_.operands[pass.first];
    const bool is_whole = count >= DLOP_TILE_STEP, is_compiled = is_whole && pass.compiled != nullptr;
    void** const arrays = arrays_;
    for (size_t i = 0; i < all; ++i) {
      const DlopUse use = operands[i].use;
      const bool lies_there = use == DLOP_USE_ADDED ? is_compiled
                                                    : is_whole && use < DLOP_USE_ADDED &&
                                                          (pass.is_direct || operands[i].is_in_place);
      arrays[i] = lies_there ? static_cast<void*>(address(operands[i], at)) : tile(i);
      if (!lies_there && i < reads) load(plan.reads[i], operands[i], at, count, tile(i));
    }
    if (const DlopElementwise* slow = pass.interpreted) {
      const DlopTileLoop loop = is_compiled      ? pass.compiled
                                : sizeof(R) == 4 ? slow->loop_f32
                                                 : slow->loop_f64;
      const DlopStatus status = loop(is_compiled ? pass.context : slow->context, arrays, arrays + reads,
                                     numbers_, is_whole ? count : DLOP_TILE_STEP);
      if (status != DLOP_OK) fail(status, "its loop failed");
    }
    for (size_t i = reads; i < all; ++i) {
      const auto* result =
          static_cast<const R*>(arrays[pass.interpreted != nullptr ? i : plan.tile.results[i - reads]]);
      if (operands[i].use >= DLOP_USE_SUM) {
        const double part = is_compiled
                                ? *result
                                : (operands[i].use == DLOP_USE_SUM ? moves_.sum : moves_.max)(result, count);
        reduced[i - reads] = combine(plan.writes[i - reads], reduced[i - reads], part);
      } else if (char* const to = address(operands[i], at); to != reinterpret_cast<const char*>(result)) {
        operands[i].use == DLOP_USE_ADDED ? moves_.add(result, count, reinterpret_cast<R*>(to))
                                          : operands[i].codec.store(result, count, to, operands[i].stride);
      }
    }
  }

  double element(int32_t input, int64_t position) const {
    const RowTensor& tensor = request_.tensors[input];
    double value = 0;
    job_.tensors[input].scalars.load(starts_[input] + position * tensor.stride * element_bytes(tensor.dtype),
                                     0, 1, &value);
    return value;
  }

  // A real scalar gets the bits that an element of a row would, since it may be one, and be compared with it.
  double compute(const expr::Node& node) const {
    const auto [a, b, c] = node.operands;
    if (node.opcode == DLOP_OPCODE_INPUT) return element(node.index, 0);
    if (node.opcode == expr::kTake) {
      const bool is_within = values_[b] >= 0 && values_[b] < values_[body_.graph[a].length];
      return is_within ? element(body_.graph[a].index, static_cast<int64_t>(values_[b])) : 0;
    }
    const auto rounded = [&](double number) {
      return node.level == expr::Level::kReal ? static_cast<R>(number) : number;
    };
    const auto operand = [&](expr::Id at) { return at == expr::kNone ? 0 : rounded(values_[at]); };
    if (node.level == expr::Level::kReal && is_approximate(node.opcode))
      return as_element<R>(node.opcode, static_cast<R>(operand(a)), static_cast<R>(operand(b)));
    return rounded(expr::evaluate(node, operand(a), operand(b), operand(c)));
  }

  void write_scalars(R* totals) {
    for (size_t i = body_.inputs.size(); const expr::Tensor& output : body_.outputs) {
      if (!output.is_row && output.node != expr::kNone) {
        const auto& how = job_.tensors[i];
        how.totals >= 0 ? void(totals[how.totals] += static_cast<R>(values_[output.node]))
                        : how.scalars.store(&values_[output.node], 1, starts_[i], 0);
      }
      ++i;
    }
  }

  void load(const expr::Place& place, const Operand& from, int64_t at, int64_t count, R* to) const {
    if (place.kind == Kind::kPosition) {
      moves_.count_up(values_[place.start] + static_cast<double>(at) * values_[place.step],
                      values_[place.step], count, to);
    } else {
      from.codec.load(address(from, at), from.stride, count, to);
    }
    // A real element, since a made-up one might send a function down its slow path.
    if (count < DLOP_TILE_STEP) std::fill(to + count, to + DLOP_TILE_STEP, to[0]);
  }

  const RowJob<R>& job_;
  const RowRequest& request_;
  const expr::Body& body_;
  const RowMoves<R>& moves_ = RowMoves<R>::best();
  const int64_t rows_;  // elements, in its tiles and its buffers
  Scratch memory_;      // those, and then these four
  double* values_;      // for each node that is a scalar
  double* numbers_;     // a pass's attributes, and then what it has reduced
  char** starts_;       // of each tensor's row, the buffers and the totals
  void** arrays_;
};

}  // namespace dlop::impl::cpu
