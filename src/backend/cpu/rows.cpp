// Shares a schedule's rows among threads. Every sum is split by shapes alone, so no result depends on them.
#include "backend/rows.h"

#include <deque>
#include <mutex>
#include <utility>

#include "backend/cpu/interpreter.h"
#include "backend/cpu/operations.h"
#include "backend/cpu/row_worker.h"
#include "base/failure.h"
#include "expr/elementwise.h"

namespace dlop::impl {
namespace {

using cpu::divide_up;
using cpu::kLongestTile;
using cpu::kWorkPerThread;

// All the tiles of one thread, which leave room in its first-level cache for the rows that it reads again.
constexpr int64_t kScratchBytes = 16384;
constexpr int64_t kCostOfPass = 256;
constexpr int64_t kChunk = 16384;  // of a long row
constexpr int64_t kMostPieces = 128;
// So many rows are added in the type of the rows, and then those sums in f64.
constexpr int64_t kRowsPerSum = 128;

int64_t padded(double length) {
  return divide_up(static_cast<int64_t>(length), DLOP_TILE_STEP) * DLOP_TILE_STEP;
}

// Unlike Launch::parallel_for, it lets `body` throw.
template <typename Body>
void share(Launch& launch, int64_t count, int64_t grain, const Body& body) {
  Failure failure;
  launch.parallel_for(count, grain,
                      [&](int64_t begin, int64_t end) { failure.guard([&] { body(begin, end); }); });
  if (failure.status() != DLOP_OK) failure.raise(failure.status(), "its rows");
}

class CpuRows final : public RowPlan {
 public:
  CpuRows(const expr::Schedule& schedule, std::span<const DlopPass> compiled) : schedule_(schedule) {
    for (const expr::Stage& stage : schedule.stages) {
      for (const expr::Pass& pass : stage.passes) {
        const expr::Tile& tile = pass.tile;
        const bool only_moves = tile.nodes.size() == tile.inputs.size();
        const auto fast = std::ranges::find_if(compiled, [&](const DlopPass& each) {
          return tile.is(*each.function) &&
                 std::ranges::equal(
                     pass.uses, std::span(each.uses, each.function->num_inputs + each.function->num_outputs));
        });
        passes_.push_back({pass, only_moves ? nullptr : &interpreted_.emplace_back(tile.described()),
                           fast != compiled.end() && !only_moves ? &*fast : nullptr,
                           expr::cost_of(tile.described())});
        tiles_ = std::max(tiles_, std::ssize(pass.reads) + std::ssize(pass.writes));
        operands_ = std::max({operands_, tiles_, std::ssize(tile.attrs) + std::ssize(pass.writes)});
      }
    }
  }

  void run(Launch& launch, const RowRequest& request) override {
    request.is_f64 ? Run(*this, job_f64_, launch, request).all()
                   : Run(*this, job_f32_, launch, request).all();
  }

 private:
  struct Planned {
    const expr::Pass& plan;
    const DlopElementwise* interpreted;
    const DlopPass* compiled;
    int64_t cost;  // for an element
  };

  template <typename R>
  class Run {
   public:
    Run(CpuRows& plan, cpu::RowJob<R>& job, Launch& launch, const RowRequest& request)
        : plan_(plan), job_(job), launch_(launch), request_(request) {
      job.schedule = &plan.schedule_;
      job.request = &request;
      job.tensors.clear();
      for (const RowTensor& tensor : request.tensors) {
        const expr::Tensor& role = plan.schedule_.body.tensor(job.tensors.size());
        auto& how = job.tensors.emplace_back(Tensor{.totals = -1});
        if (tensor.dtype.bits == 0) continue;
        how.scalars = cpu::RowMoves<double>::codec(tensor.dtype);
        if (role.is_summed && request.rows != 1)
          how.totals = std::exchange(apart_, apart_ + padded(length_of(role)));
      }
      job.buffered = 0;
      plan.buffers_.clear();
      for (const expr::Id length : plan.schedule_.buffers)
        plan.buffers_.push_back(std::exchange(job.buffered, job.buffered + padded(request.values[length])));
      job.most_arrays = plan.operands_;
      const auto fits =
          std::bit_floor<uint64_t>(std::max<int64_t>(kScratchBytes / int64_t{sizeof(R)} / plan.tiles_, 64));
      job.tile = std::clamp(static_cast<int64_t>(std::min(fits, std::bit_ceil<uint64_t>(request.longest))),
                            int64_t{DLOP_TILE_STEP}, kLongestTile);
      job.passes.clear();
      job.operands.clear();
      for (const Planned& pass : plan.passes_) add_pass(pass);
    }

    void all() {
      int64_t work = kCostOfPass;
      for (const Planned& pass : plan_.passes_) work += whole(pass.plan.length) * pass.cost + kCostOfPass;
      const int64_t grain = divide_up(kWorkPerThread, work);
      const bool is_long = request_.longest > expr::kLongRow;
      if (apart_ > 0) make_totals(is_long ? 1 : request_.rows / grain);

      const auto run_pieces = [&](int64_t begin, int64_t end) {
        cpu::RowWorker<R> worker(job_);
        const auto run_pass = [&](const Pass& pass, double* reduced) {
          is_long ? run_in_chunks(worker, pass, reduced) : worker.run_part(pass, 0, pass.length, reduced);
        };
        if (apart_ == 0) return run_rows(worker, begin, end, nullptr, run_pass);
        for (int64_t piece = begin; piece < end; ++piece) run_summed(worker, piece, run_pass);
      };
      const int64_t count = apart_ > 0 ? pieces_ : request_.rows;
      is_long ? run_pieces(0, count) : share(launch_, count, apart_ > 0 ? 1 : grain, run_pieces);
      if (apart_ > 0) add_up();
    }

   private:
    using Tensor = cpu::RowJob<R>::Tensor;
    using Pass = cpu::RowJob<R>::Pass;
    using Operand = cpu::RowJob<R>::Operand;
    static constexpr DLDataType kOwnType = sizeof(R) == 4 ? kF32 : kF64;

    int64_t whole(expr::Id size) const { return static_cast<int64_t>(request_.values[size]); }

    // Adds it to the job, and returns its dtype.
    DLDataType add_operand(const expr::Place& place) {
      using Kind = expr::Place::Kind;
      Operand& found = job_.operands.emplace_back(Operand{job_.buffers(), 0, 1});
      if (place.kind == Kind::kPosition || cpu::is_reduction(place)) return kOwnType;
      DLDataType dtype = kOwnType;
      const size_t index =
          place.index + (place.kind == Kind::kOutput ? plan_.schedule_.body.inputs.size() : 0);
      if (place.kind == Kind::kBuffer) {
        found.offset = plan_.buffers_[index];
      } else if (job_.tensors[index].totals >= 0) {
        found = {job_.totals(), job_.tensors[index].totals, 1};
      } else {
        found = {index, 0, request_.tensors[index].stride};
        dtype = request_.tensors[index].dtype;
      }
      if (place.start != expr::kNone) found.offset += whole(place.start) * found.stride;
      if (place.step != expr::kNone) found.stride *= whole(place.step);
      found.bytes = element_bytes(dtype);
      found.offset *= found.bytes;
      found.codec = cpu::RowMoves<R>::codec(dtype);
      found.is_in_place = dtype == kOwnType && found.stride == 1;
      return dtype;
    }

    void add_pass(const Planned& planned) {
      const expr::Pass& plan = planned.plan;
      Pass& pass = job_.passes.emplace_back(
          Pass{plan, planned.interpreted, nullptr, nullptr, false, whole(plan.length), job_.operands.size()});
      bool is_f32 = true, is_bf16 = true, fits = sizeof(R) == 4 && planned.compiled != nullptr;
      for (size_t i = 0; i < plan.uses.size(); ++i) {
        const DLDataType dtype =
            add_operand(i < plan.reads.size() ? plan.reads[i] : plan.writes[i - plan.reads.size()]);
        Operand& operand = job_.operands.back();
        operand.use = plan.uses[i];
        if (operand.use == DLOP_USE_ADDED && operand.tensor != job_.totals())
          operand.use = DLOP_USE_TENSOR, fits = false;
        if (operand.use >= DLOP_USE_ADDED) continue;
        is_f32 &= operand.is_in_place;
        is_bf16 &=
            operand.use == DLOP_USE_TENSOR ? dtype == kBf16 && operand.stride == 1 : operand.is_in_place;
      }
      if (!fits) return;
      pass.compiled = is_bf16 ? planned.compiled->loop_bf16 : planned.compiled->function->loop_f32;
      pass.context = planned.compiled->function->context;
      pass.is_direct = is_f32 || is_bf16;
    }

    double length_of(const expr::Tensor& tensor) const {
      return tensor.is_row ? request_.values[plan_.schedule_.body.graph[tensor.node].length] : 1;
    }

    // Few pieces, so that their totals are small beside the inputs.
    void make_totals(int64_t worth_threads) {
      const auto root = static_cast<uint64_t>(std::sqrt(request_.rows / 2));
      pieces_ = static_cast<int64_t>(
          std::bit_floor(std::clamp<uint64_t>(std::min<uint64_t>(root, worth_threads), 1, kMostPieces)));
      totals_ = static_cast<R*>(launch_.workspace(pieces_ * apart_ * sizeof(R)));
      if (divide_up(request_.rows, pieces_) > kRowsPerSum)
        wide_totals_ = static_cast<double*>(launch_.workspace(pieces_ * apart_ * sizeof(double)));
    }

    template <typename RunPass>
    void run_rows(cpu::RowWorker<R>& worker, int64_t begin, int64_t end, R* totals, const RunPass& run_pass) {
      for (int64_t row = begin; row < end; ++row) {
        const RowFault fault = worker.run_row(row, totals, run_pass);
        if (fault.check == 0) continue;
        const std::scoped_lock lock(mutex_);
        if (row < failed_row_) failed_row_ = row, *request_.fault = fault;
        return;
      }
    }

    template <typename RunPass>
    void run_summed(cpu::RowWorker<R>& worker, int64_t piece, const RunPass& run_pass) {
      R* const totals = totals_ + piece * apart_;
      double* const wide = wide_totals_ != nullptr ? wide_totals_ + piece * apart_ : nullptr;
      std::fill_n(totals, apart_, 0);
      std::fill_n(wide, wide != nullptr ? apart_ : 0, 0);
      const int64_t end = request_.rows * (piece + 1) / pieces_;
      for (int64_t row = request_.rows * piece / pieces_; row < end; row += kRowsPerSum) {
        run_rows(worker, row, std::min(row + kRowsPerSum, end), totals, run_pass);
        for (int64_t i = 0; wide != nullptr && i < apart_; ++i) wide[i] += std::exchange(totals[i], 0);
      }
    }

    void run_in_chunks(const cpu::RowWorker<R>& leader, const Pass& pass, double* reduced) {
      const int64_t length = pass.length, chunks = divide_up(length, kChunk),
                    writes = std::ssize(pass.plan.writes);
      std::vector<double> parts(chunks * writes);
      share(launch_, chunks, 1, [&](int64_t begin, int64_t end) {
        cpu::RowWorker<R> helper(job_, &leader);
        for (int64_t i = begin; i < end; ++i)
          helper.run_part(pass, i * kChunk, std::min((i + 1) * kChunk, length), &parts[i * writes]);
      });
      for (int64_t i = 0; i < writes; ++i) {
        reduced[i] = cpu::identity_of(pass.plan.writes[i]);
        for (int64_t chunk = 0; chunk < chunks; ++chunk)
          reduced[i] = cpu::combine(pass.plan.writes[i], reduced[i], parts[chunk * writes + i]);
      }
    }

    void add_up() {
      constexpr int64_t kColumns = 256;
      for (size_t i = 0; i < request_.tensors.size(); ++i) {
        const auto& how = job_.tensors[i];
        if (how.totals < 0) continue;
        const RowTensor& output = request_.tensors[i];
        const auto length = static_cast<int64_t>(length_of(plan_.schedule_.body.tensor(i)));
        const int64_t grain = divide_up(kWorkPerThread / 4, pieces_ * kColumns);
        launch_.parallel_for(divide_up(length, kColumns), grain, [&](int64_t begin, int64_t end) {
          for (int64_t at = begin * kColumns; at < std::min(end * kColumns, length); at += kColumns) {
            const int64_t count = std::min(kColumns, length - at);
            double sums[kColumns] = {};
            for (int64_t from = how.totals + at; from < pieces_ * apart_; from += apart_) {
              for (int64_t k = 0; k < count; ++k)
                sums[k] += wide_totals_ != nullptr ? wide_totals_[from + k] : totals_[from + k];
            }
            how.scalars.store(sums, count, output.data + at * output.stride * element_bytes(output.dtype),
                              output.stride);
          }
        });
      }
    }

    CpuRows& plan_;
    cpu::RowJob<R>& job_;
    Launch& launch_;
    const RowRequest& request_;
    // Each piece of the rows has totals of its own for the summed outputs, `apart_` from the next piece's.
    int64_t pieces_ = 1;
    int64_t apart_ = 0;
    R* totals_ = nullptr;
    double* wide_totals_ = nullptr;
    std::mutex mutex_;
    int64_t failed_row_ = INT64_MAX;
  };

  const expr::Schedule& schedule_;
  std::deque<cpu::Interpreted> interpreted_;
  std::vector<Planned> passes_;
  int64_t tiles_ = 1;
  int64_t operands_ = 1;
  // Of the run in progress.
  std::vector<int64_t> buffers_;  // their offsets
  cpu::RowJob<float> job_f32_;
  cpu::RowJob<double> job_f64_;
};

}  // namespace

std::unique_ptr<RowPlan> plan_cpu_rows(const expr::Schedule& schedule, std::span<const DlopPass> compiled) {
  return std::make_unique<CpuRows>(schedule, compiled);
}

}  // namespace dlop::impl
