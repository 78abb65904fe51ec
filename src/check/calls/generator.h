// Makes up calls that a signature accepts, by choosing a value for each of its names.
#pragma once

#include "check/calls/checked_op.h"
#include "check/calls/random.h"
#include "registry/bindings.h"

namespace dlop::impl::check {

// What sort of call to make. It gives way to the signature, and to what a partial call gives.
struct CallStyle {
  enum class Sizes {
    Small,   // 2 to 5
    Even,    // powers of two, up to 16
    Mixed,   // around vector widths, with a product of up to `amount`
    Spread,  // with a product of about `amount`
    All,     // each is `amount`
    One,     // size number `which` is `amount`, and the others are small
    Last,    // each input's last size is `amount`, and the others are small
  };
  Sizes sizes = Sizes::Small;
  int64_t amount = 0;
  int which = 0;
  int rank = -1;       // of `...` and each group; -1 for any
  int64_t types = -1;  // which combination of dtypes; -1 for any
  bool plain = false;  // with default attributes and every optional input
  bool broadcast = false;
  int items = -1;  // in each list; -1 for a few
};

// A value for each name in a signature.
struct Assignment {
  std::vector<Attr> attrs;
  std::vector<DLDataType> types;
  std::vector<Dims> sizes;  // for each variable, then for `...`, then for the `_`s
  std::vector<Dims> ranks;  // for each variable: if it is `each`, how many of its sizes each entry has
  std::vector<bool> present;
  int64_t items = 1;       // in each list among the inputs
  uint64_t broadcast = 0;  // seeds the choice of which sizes of `...` each input lacks; 0 for none
  std::vector<bool> fixed_attrs;
  std::vector<bool> fixed_sizes;
};

inline bool is_per_entry(const Variable& variable) {
  return variable.kind == Variable::Kind::Each || variable.kind == Variable::Kind::EachGroup;
}

// How many combinations of dtypes a signature has, or `most` if that is fewer.
int64_t count_types(const Signature& signature, int64_t most);

class CallGenerator {
 public:
  CallGenerator(const CheckedOp& checked, PartialCall partial)
      : checked_(checked), signature_(checked.signature()), partial_(std::move(partial)) {}

  std::optional<Assignment> generate(const CallStyle& style, uint64_t seed);
  // The call of an assignment, if it is valid.
  std::optional<Call> call_of(const Assignment& assignment);
  // Assignments that are one step simpler, the boldest first. Not all are valid.
  std::vector<Assignment> simpler(const Assignment& assignment) const;

  // Why the last call was not valid.
  const std::string& refusal() const { return refusal_; }

 private:
  static constexpr int kAttempts = 240;

  struct OpenSize {
    int64_t* size;
    int64_t entry;  // of the lists, or -1 if all share it
  };

  Assignment choose(const CallStyle& style, int attempt, Random& random) const;
  void choose_types(Assignment& assignment, const CallStyle& style, Random& random) const;
  std::vector<OpenSize> open_sizes(Assignment& assignment, const CallStyle& style, int attempt,
                                   Random& random) const;
  void choose_sizes(Assignment& assignment, const CallStyle& style, int attempt, Random& random) const;
  void bind_given_inputs(Assignment& assignment) const;
  void align_axes(Assignment& assignment) const;
  Call given_call(const Assignment& assignment) const;
  Call build(const Assignment& assignment) const;

  const CheckedOp& checked_;
  const Signature& signature_;
  PartialCall partial_;
  std::string refusal_;
  bool writes_ = false;  // whether the last valid call has an output with elements, or none at all
};

// A made-up value. Refuses a string that has no default and no choices.
Attr choose_attr(const Signature& signature, int index, bool plain, Random& random);

// Gives each of the signature's names its assigned value.
void bind_assignment(Bindings& bindings, const Signature& signature, const Assignment& assignment,
                     const AttrList& attrs);

// Changes what is not fixed in an assignment until the `where` clauses hold, or gives up.
void satisfy_constraints(const Signature& signature, Assignment& assignment, Random& random);

}  // namespace dlop::impl::check
