// Makes up attributes, and bends them and the sizes to a signature's `where` clauses.
#include "base/error.h"
#include "check/calls/generator.h"

namespace dlop::impl::check {
namespace {

constexpr double kMostWork = 1 << 22;  // of a call, unless its clauses leave no choice

double literal(const Expr& expr) { return expr.real.value_or(static_cast<double>(expr.number)); }

// The two sides of a clause on a float: the attribute's index, and the number.
std::pair<int, double> float_sides(const Signature& signature, const Constraint& constraint) {
  const Expr& left = signature.exprs[constraint.left];
  const Expr& right = signature.exprs[constraint.right];
  if (left.kind == Expr::Kind::Name) return {left.reference.index, literal(right)};
  return {right.reference.index, literal(left)};
}

// The product of the attributes in an expression, where a list counts as its largest item.
double stretch(const Signature& signature, const Assignment& assignment, int index) {
  const Expr& expr = signature.exprs[index];
  if (expr.kind == Expr::Kind::Binary)
    return stretch(signature, assignment, expr.left) * stretch(signature, assignment, expr.right);
  double largest = 1;
  if (!expr.reference.is_attr) return largest;
  for (const int64_t value : assignment.attrs[expr.reference.index].ints)
    largest = std::max(largest, std::abs(static_cast<double>(value)));
  return largest;
}

int64_t total_volume(const Dims& sizes, const Dims& ranks) {
  int64_t total = 0;
  auto first = sizes.begin();
  for (const int64_t rank : ranks) {
    total += std::min(product({first, first + rank}), INT64_MAX / kMostInList);
    first += rank;
  }
  return total;
}

// About how many steps a kernel takes if it loops over every size within every other, as a GEMM or a
// convolution does. An attribute counts for each dimension that it can stretch, as a padding does.
double work_of(const Signature& signature, const Assignment& assignment) {
  double work = 1;
  const auto loop_over = [&](const Dims& sizes) {
    for (const int64_t size : sizes) work *= std::max(static_cast<double>(size), 1.0);
  };
  for (size_t i = 0; i < assignment.sizes.size(); ++i) {
    // The entries of a list come one after another.
    const bool per_entry = i < assignment.ranks.size() && !assignment.ranks[i].empty();
    loop_over(per_entry ? Dims{total_volume(assignment.sizes[i], assignment.ranks[i])} : assignment.sizes[i]);
  }
  for (const auto* specs : {&signature.inputs, &signature.outputs}) {
    for (const TensorSpec& spec : *specs) {
      for (const DimSpec& dim : spec.dims) {
        if (dim.kind == DimSpec::Kind::Computed) work *= stretch(signature, assignment, dim.expr);
        if (dim.reference.is_attr) loop_over(assignment.attrs[dim.reference.index].ints);
      }
    }
  }
  return work;
}

// A local search: it mends one broken clause at a time, by the one change that breaks the fewest others, and
// of those by one that keeps the call's work within bounds.
class ClauseSolver {
 public:
  ClauseSolver(const Signature& signature, Assignment& assignment, Random& random)
      : signature_(signature), assignment_(assignment), random_(random) {}

  void run() {
    for (size_t round = 0; round < 2 * signature_.constraints.size(); ++round) {
      broken_ = broken();
      if (broken_.empty()) return;
      target_ = random_.pick(broken_);
      best_.reset();
      allowed_work_ = std::max(kMostWork, work_of(signature_, assignment_));
      try_changes();
      if (!best_) return;
      assignment_ = *best_;
    }
  }

 private:
  using Cost = std::pair<size_t, double>;  // broken clauses, and then work

  std::vector<const Constraint*> broken() {
    const AttrList attrs(signature_, assignment_.attrs);
    bind_assignment(bindings_, signature_, assignment_, attrs);
    std::vector<const Constraint*> all;
    for (const Constraint& constraint : signature_.constraints) {
      if (!holds(constraint)) all.push_back(&constraint);
    }
    return all;
  }

  bool holds(const Constraint& constraint) try {
    // A clause on an attribute that is None is skipped.
    if (constraint.on_float ? assignment_.attrs[float_sides(signature_, constraint).first].none
                            : bindings_.evaluate(constraint.left) == kUnbound ||
                                  bindings_.evaluate(constraint.right) == kUnbound) {
      return true;
    }
    const auto value = [&](int index) {
      const Expr& expr = signature_.exprs[index];
      if (!constraint.on_float) return static_cast<double>(bindings_.evaluate(index));
      return expr.kind == Expr::Kind::Name ? assignment_.attrs[expr.reference.index].floats[0]
                                           : literal(expr);
    };
    const double left = value(constraint.left);
    const double right = value(constraint.right);
    if (&constraint == target_ && !constraint.on_float) gap_ = std::llround(left - right);
    if (left == right) return constraint.op == DLOP_DIM_EQUAL || constraint.op == DLOP_DIM_LESS_EQUAL;
    return constraint.op == DLOP_DIM_NOT_EQUAL || (constraint.op != DLOP_DIM_EQUAL && left < right);
  } catch (const Error&) {
    return false;  // a division by zero, or an item that a list lacks
  }

  // Tries `value` in `place`, which is a part of the assignment. Returns whether fewer clauses are then
  // broken.
  template <typename Value>
  bool improves(Value& place, Value value) {
    std::swap(place, value);
    const auto after = broken();
    const bool mends = std::ranges::find(after, target_) == after.end();
    // To mend several clauses at once is no reason for more work.
    const Cost cost{std::max(after.size(), broken_.size() - 1),
                    std::max(allowed_work_, work_of(signature_, assignment_))};
    if (mends && (!best_ || cost < best_cost_)) {
      best_ = assignment_;
      best_cost_ = cost;
    }
    std::swap(place, value);
    return mends && after.size() < broken_.size();
  }

  void collect_names(int index, std::vector<const Expr*>& names) const {
    const Expr& expr = signature_.exprs[index];
    if (expr.kind == Expr::Kind::Binary) {
      collect_names(expr.left, names);
      collect_names(expr.right, names);
    } else if (expr.kind != Expr::Kind::Number) {
      const Reference& name = expr.reference;
      if (!(name.is_attr ? assignment_.fixed_attrs : assignment_.fixed_sizes)[name.index])
        names.push_back(&expr);
    }
  }

  void try_changes() {
    std::vector<const Expr*> names;
    collect_names(target_->left, names);
    collect_names(target_->right, names);
    random_.shuffle(names);
    for (const Expr* expr : names) {
      const Reference& name = expr->reference;
      if (target_->on_float) return try_floats();
      Dims& list = name.is_attr ? assignment_.attrs[name.index].ints : assignment_.sizes[name.index];
      if (expr->kind != Expr::Kind::Name && try_lengths(name)) return;
      if (list.empty() || expr->kind == Expr::Kind::Length) continue;
      const int64_t count = std::ssize(list);
      const int64_t at =
          expr->kind == Expr::Kind::Item ? expr->number % count : random_.between(0, count - 1);
      const bool is_bool = name.is_attr && signature_.attrs[name.index].type == DLOP_ATTR_BOOL;
      int64_t& place = list[(at + count) % count];
      const bool improved = is_bool ? improves(place, 1 - place) : try_integers(place, name.is_attr);
      if (improved && best_cost_.second <= allowed_work_) return;
    }
  }

  void try_floats() {
    const auto [attr, limit] = float_sides(signature_, *target_);
    const double step = static_cast<double>(random_.between(1, 7)) / 8;
    for (const double scale : {1.0, std::abs(limit), 1.0 / 64, 0.0}) {
      for (const double sign : {1, -1}) {
        if (improves(assignment_.attrs[attr].floats[0], limit + sign * step * scale)) return;
      }
    }
  }

  bool try_lengths(const Reference& name) {
    if (!name.is_attr && signature_.variables[name.index].kind == Variable::Kind::Each) return false;
    const DlopAttrType type = name.is_attr ? signature_.attrs[name.index].type : DLOP_ATTR_INTS;
    const auto resized = [&](auto& list, size_t length, auto filler) {
      auto other = list;
      other.resize(length, list.empty() ? filler : list.back());
      return improves(list, other);
    };
    for (const size_t length : {1, 2, 3, 4, 5, 6, 7, 8, 0}) {
      if (type == DLOP_ATTR_STRINGS) return false;
      if (type == DLOP_ATTR_FLOATS
              ? resized(assignment_.attrs[name.index].floats, length, 0.5)
              : resized(name.is_attr ? assignment_.attrs[name.index].ints : assignment_.sizes[name.index],
                        length, int64_t{1})) {
        return true;
      }
    }
    return false;
  }

  // Near values come first, and 0 and less come last.
  bool try_integers(int64_t& place, bool may_be_negative) {
    broken();  // which measures the gap
    const int64_t now = place;
    Dims values;
    for (int64_t step = 1; step <= 64; ++step) values.insert(values.end(), {now + step, now - step});
    for (int64_t more = -1; more <= 1; ++more)
      values.insert(values.end(), {now + gap_ + more, now - gap_ + more});
    for (const Expr& expr : signature_.exprs) {
      if (expr.kind == Expr::Kind::Number && !expr.real) values.push_back(expr.number);
    }
    std::ranges::stable_partition(values, [](int64_t value) { return value > 0; });
    return std::ranges::any_of(
        values, [&](int64_t value) { return (value >= 0 || may_be_negative) && improves(place, value); });
  }

  const Signature& signature_;
  Assignment& assignment_;
  Random& random_;
  Bindings bindings_;
  std::vector<const Constraint*> broken_;
  const Constraint* target_ = nullptr;
  int64_t gap_ = 0;  // between the sides of the target
  std::optional<Assignment> best_;
  Cost best_cost_;
  double allowed_work_ = 0;
};

// Near the usual value, and as the case may be on a limit that a clause gives.
double choose_float(const Signature& signature, int index, double usual, Random& random) {
  for (const Constraint& constraint : signature.constraints) {
    if (!constraint.on_float) continue;
    if (const auto [attr, limit] = float_sides(signature, constraint); attr == index && random.one_in(6))
      return limit;
  }
  // A kernel that forgets a small one, such as an epsilon, is wrong by no more than rounding.
  if (usual > 0 && usual < 0.05 && random.one_in(3)) return 0.125;
  return usual != 0 ? usual * random.pick(std::array{0.25, 0.5, 1.5})
                    : static_cast<double>(random.between(1, 9)) / 10;
}

}  // namespace

// 0 and less come only where the signature has a say, since a kernel may never have meant to take them.
Attr choose_attr(const Signature& signature, int index, bool plain, Random& random) {
  const AttrSpec& spec = signature.attrs[index];
  Attr attr = spec.default_value ? Attr::from(spec.default_value->get()) : Attr{};
  if (spec.default_value && (plain || random.one_in(3))) return attr;
  if (spec.has(DLOP_ATTR_PARAM_OPTIONAL) && !attr.none && random.one_in(3)) return {.none = true};
  if (!spec.choices.empty()) return {.strings = {random.pick(spec.choices)}};
  if (spec.type == DLOP_ATTR_STRING || spec.type == DLOP_ATTR_STRINGS) {
    if (spec.default_value) return attr;
    refuse("the attribute '{}' has no default and no choices", spec.name);
  }
  const bool has_usual = spec.default_value && !attr.none;
  attr.none = false;
  if (spec.type == DLOP_ATTR_DTYPE) return attr;

  const bool is_real = spec.type == DLOP_ATTR_FLOAT || spec.type == DLOP_ATTR_FLOATS;
  const bool is_bool = spec.type == DLOP_ATTR_BOOL || spec.type == DLOP_ATTR_BOOLS;
  const auto is_this = [&](const Expr& expr) {
    return expr.reference.is_attr && expr.reference.index == index;
  };
  const bool is_named = std::ranges::any_of(signature.exprs, is_this);
  const bool is_axis = std::ranges::any_of(signature.inputs, [&](const TensorSpec& input) {
    return std::ranges::any_of(
        input.dims, [&](auto& dim) { return dim.axis >= 0 && is_this(signature.exprs[dim.axis]); });
  });
  if (!has_usual) {
    const size_t count = spec.type < DLOP_ATTR_INTS ? 1 : random.between(1, 3);
    is_real ? attr.floats.resize(count) : attr.ints.resize(count, 1);
  }
  // A list that only a callback judges may be of axes.
  const bool may_be_zero = is_named || (spec.type == DLOP_ATTR_INTS && signature.needs_callback());
  for (double& value : attr.floats) value = choose_float(signature, index, value, random);
  for (int64_t& value : attr.ints) {
    const int64_t least = is_axis ? -3 : value <= 0 || (may_be_zero && random.one_in(2)) ? 0 : 1;
    value = is_bool ? random.between(0, 1) : random.between(least, 3);
  }
  return attr;
}

void satisfy_constraints(const Signature& signature, Assignment& assignment, Random& random) {
  ClauseSolver(signature, assignment, random).run();
}

}  // namespace dlop::impl::check
