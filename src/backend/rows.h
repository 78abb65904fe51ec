// A body's schedule on a type of device. As for elementwise functions, any but the CPU's is in a module.
#pragma once

#include "backend/backend.h"
#include "backend/cpu/loop_nest.h"
#include "expr/schedule.h"

namespace dlop::impl {

struct RowTensor {
  char* data;
  DLDataType dtype;     // with no bits if the tensor is absent
  int64_t stride;       // along its row
  cpu::LoopNest batch;  // whose `from` is the offset of a row
};

// A check that failed.
struct RowFault {
  double check;  // counted from 1
  double index;
  double length;
};

struct RowRequest {
  std::span<const RowTensor> tensors;  // inputs, then outputs
  std::span<const double> values;      // from find_sizes
  int64_t rows;
  int64_t longest;  // of all the body's rows
  bool is_f64;
  RowFault* fault;  // zeros in the device's memory, if any check may fail
};

// It serves every request for its schedule, which must outlast it.
using RowPlan = Plan<RowRequest>;
using RowPlanner = std::unique_ptr<RowPlan> (*)(const expr::Schedule& schedule,
                                                std::span<const DlopPass> compiled);

std::unique_ptr<RowPlan> plan_cpu_rows(const expr::Schedule& schedule, std::span<const DlopPass> compiled);

}  // namespace dlop::impl

extern "C" __attribute__((visibility("default"))) dlop::impl::RowPlanner dlop_row_planner();
