// One form of an op, with what it states for the checker through dlop/plugin/check.h.
#pragma once

#include <cmath>

#include "check/base/finding.h"
#include "check/calls/call.h"
#include "registry/op.h"

namespace dlop::impl::check {

// The values that an input may hold.
struct Range {
  double low = -INFINITY;  // both ends are in it
  double high = INFINITY;
  std::vector<double> excluded;
  bool sorted = false;
  bool distinct = false;

  bool holds(double value) const {
    return low <= value && value <= high && std::ranges::find(excluded, value) == excluded.end();
  }
};

// What follows from a valid call.
struct CallFacts {
  std::vector<std::optional<Shape>> outputs;  // a size that only the kernel knows is -1
  std::vector<Range> ranges;                  // for each input
};

class CheckedOp {
 public:
  // Throws a finding if a statement is malformed.
  explicit CheckedOp(const Op& form);

  // The op's signature, with the domain's clauses on sizes and attributes added.
  const Signature& signature() const { return narrowed_ ? *narrowed_ : *op.parsed; }
  bool has_domain() const { return narrowed_ != nullptr; }
  bool waives(Kind kind) const { return std::ranges::find(waivers, kind) != waivers.end(); }

  // Throws a std::runtime_error that says why a call is not valid.
  CallFacts facts_of(const Call& call) const;
  bool takes(const Call& call) const;

  const Op& op;
  std::vector<PartialCall> samples;
  std::vector<Kind> waivers;

 private:
  // input MARK limit, where the limit is a number, an expression or a float attribute.
  struct Bound {
    int input;
    std::string mark;  // a comparison, "sorted" or "distinct"
    double number = 0;
    int expr = -1;
    int attr = -1;
  };

  void read_domain(const std::string& domain);
  void add_bound(int input, std::string mark, std::string_view limit, std::vector<std::string>& exprs);
  void read_waiver(std::string_view name);

  std::unique_ptr<const Signature> narrowed_;
  std::vector<Bound> bounds_;
};

// Whether it has a kernel for the type of device, or needs none.
bool runs_on(const DlopOp& op, int32_t device_type);
// Whether any of its kernels has.
bool has_state(const Op& op);

}  // namespace dlop::impl::check
