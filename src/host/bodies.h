#pragma once

#include <map>

#include "backend/elementwise.h"
#include "backend/rows.h"
#include "registry/generated.h"

namespace dlop::impl {

// Runs the body of one bound call on one device, and keeps a plan for each variant that it has met.
class BodyRunner {
 public:
  void run(Launch& launch, Backend& backend, const DlopCall& call);

 private:
  struct Planned {
    explicit Planned(const expr::Body& body, const expr::Variant& variant) : schedule(body, variant) {}

    expr::Schedule schedule;
    std::unique_ptr<RowPlan> rows;
    std::optional<expr::Tile> tile;  // of all its outputs, if it runs as an elementwise function
    std::unique_ptr<ElementwisePlan> elements;
  };

  void read(const DlopCall& call);
  void plan(DLDevice device);
  void find_sizes(const expr::Body& body);
  bool runs_as_elementwise() const;
  void run_elements(Launch& launch, Planned& planned);
  void run_rows(Launch& launch, Backend& backend, Planned& planned);

  const Generated* generated_ = nullptr;
  bool is_elementwise_ = false;
  std::map<expr::Variant, Planned> plans_;
  // Of the call in progress. The plan and the sizes stand until a length, an attribute or the variant
  // changes.
  Planned* planned_ = nullptr;
  int64_t longest_ = 0;
  expr::Variant variant_;
  std::vector<const DLTensor*> given_;
  std::vector<DLDataType> dtypes_;
  std::vector<int64_t> lengths_;
  std::vector<double> attrs_;
  std::vector<double> values_;
  std::vector<RowTensor> tensors_;
};

}  // namespace dlop::impl
