// Maps and reductions over rows. Each takes some rows of one length and then a generic lambda, which gets a
// vector for each row. The vectors hold doubles if any row does, and otherwise floats.
// IWYU pragma: private, include <dlop/simd.hpp>
#ifndef DLOP_PLUGIN_SIMD_ROWS_HPP_
#define DLOP_PLUGIN_SIMD_ROWS_HPP_

#include <dlop/plugin/elements.hpp>
#include <dlop/plugin/simd/exact.hpp>

namespace dlop::simd {

// Calls `body(V{})`, where V is this CPU's widest Vector of T, and returns what that does.
template <class T = float, class Body>
auto with_vectors(const Body& body) {
  return dlop::detail::with_width(dlop::detail::vector_bytes(), [&](auto width) {
    return body(Vector<Wide<T>, decltype(width)::value>());
  });
}

namespace detail {

template <class... Elements>
using LaneFor = std::conditional_t<(std::is_same_v<const Elements, const double> || ...), double, float>;

template <class First, class... Others>
int64_t length_of(const Row<First>& first, const Row<Others>&... others) {
  for (const int64_t size : {first.size(), others.size()...}) {
    if (size != first.size()) {
      fail(DLOP_FAILED, "the kernel combined rows of %lld and %lld elements",
           static_cast<long long>(first.size()), static_cast<long long>(size));
    }
  }
  if (first.size() > 1 && ((first.stride() != 1) || ... || (others.stride() != 1)))
    fail(DLOP_FAILED, "the kernel used vectors on a row that has gaps");
  return first.size();
}

// Calls `Job::run(function, rows...)`, given the rows and then the function.
template <class Job, class First, class... Rest>
auto last_first(const First& first, const Rest&... rest) {
  if constexpr (!dlop::detail::kIsRow<First>) {
    return Job::run(first, rest...);
  } else if constexpr ((dlop::detail::kIsRow<Rest> && ...)) {
    return Job::run([](const auto& x) { return x; }, first, rest...);
  } else {
    return last_first<Job>(rest..., first);
  }
}

// Calls `step(V{}, at, count)` for each vector of a row. It has a copy, which no store can change.
template <class Lane, class Step>
void each_vector(int64_t length, const Step& given) {
  with_vectors<Lane>([&given, length](const auto& zero) {
    constexpr int64_t kLanes = std::decay_t<decltype(zero)>::kLanes;
    const Step step = given;
    const int64_t whole = length / kLanes * kLanes, rest = length & (kLanes - 1);
    for (int64_t at = 0; at < whole; at += kLanes) step(zero, at, kLanes);
    if (rest > 0) step(zero, whole, rest);
  });
}

struct Map {
  template <class Function, class To, class... From>
  static void run(const Function& function, const Row<To>& to, const Row<From>&... from) {
    const auto with = [&](To* result, From*... sources) {
      each_vector<LaneFor<To, From...>>(length_of(to, from...), [=](auto zero, int64_t at, int64_t count) {
        using V = decltype(zero);
        V(function(V::load(sources + at, count)...)).store(result + at, count);
      });
    };
    with(to.data(), from.data()...);
  }
};

struct Update {
  template <class Function, class... Elements>
  static void run(const Function& function, const Row<Elements>&... rows) {
    const auto with = [&](Elements*... data) {
      each_vector<LaneFor<Elements...>>(length_of(rows...), [=](auto zero, int64_t at, int64_t count) {
        using V = decltype(zero);
        const auto apply = [&](Loaded<V, Elements>... vectors) {
          function(vectors...);
          (store(vectors, data + at, count), ...);
        };
        apply(V::load(data + at, count)...);
      });
    };
    with(rows.data()...);
  }

 private:
  template <class V, class Element>
  using Loaded = std::conditional_t<std::is_const_v<Element>, const V, V>&&;

  template <class V, class Element>
  static DLOP_INLINE_ void store(const V& x, [[maybe_unused]] Element* to, [[maybe_unused]] int64_t count) {
    if constexpr (!std::is_const_v<Element>) x.store(to, count);
  }
};

template <class Combine>
struct Reduce {
  template <class Function, class... Elements>
  static auto run(const Function& function, const Row<Elements>&... rows) {
    using Lane = LaneFor<Elements...>;
    const int64_t length = length_of(rows...);
    return with_vectors<Lane>([&](auto zero) {
      using V = decltype(zero);
      const auto term = [&](int64_t at, int64_t count) {
        return V(function(V::load(rows.data() + at, count)...));
      };
      return static_cast<Lane>(over<V>(length, term));
    });
  }

 private:
  // Four chains hide the latency. Blocks are combined in double, so that a sum's error does not grow.
  template <class V, class Term>
  static double over(int64_t length, const Term& term) {
    constexpr int64_t kLanes = V::kLanes, kBlock = 128 * kLanes;
    const Combine combine;
    const V identity = Combine::kIdentity;
    Vector<double, 16> total = Combine::kIdentity;
    for (int64_t at = 0; at < length;) {
      const int64_t end = length - at < kBlock ? length : at + kBlock;
      V a = identity, b = identity, c = identity, d = identity;
      for (; at + 4 * kLanes <= end; at += 4 * kLanes) {
        a = combine(a, term(at, kLanes));
        b = combine(b, term(at + kLanes, kLanes));
        c = combine(c, term(at + 2 * kLanes, kLanes));
        d = combine(d, term(at + 3 * kLanes, kLanes));
      }
      for (; at < end; at += kLanes)
        a = combine(a, where(V::lane_numbers() < end - at, term(at, end - at), identity));
      const Vector<double, 16> block = fold(combine(combine(a, b), combine(c, d)), combine);
      if (length <= kBlock) return block[0];
      total = combine(total, block);
    }
    return total[0];
  }
};

}  // namespace detail

// map(y, a, b, [&](auto a, auto b) { return ...; }) writes its first row, which may be one of the others too.
template <class T, class... Rest>
void map(const Row<T>& to, const Rest&... rows_and_function) {
  detail::last_first<detail::Map>(to, rows_and_function...);
}

// update(a, b, [&](auto& a, auto& b) { ... }) writes back every row whose elements are not const.
template <class T, class... Rest>
void update(const Row<T>& first, const Rest&... rows_and_function) {
  detail::last_first<detail::Update>(first, rows_and_function...);
}

// reduce_sum(a, b, [&](auto a, auto b) { return ...; }), or of one row alone. An empty row gives 0 or an
// infinity.
template <class T, class... Rest>
auto reduce_sum(const Row<T>& first, const Rest&... rows_and_function) {
  return detail::last_first<detail::Reduce<detail::Sum>>(first, rows_and_function...);
}
template <class T, class... Rest>
auto reduce_max(const Row<T>& first, const Rest&... rows_and_function) {
  return detail::last_first<detail::Reduce<detail::Max>>(first, rows_and_function...);
}
template <class T, class... Rest>
auto reduce_min(const Row<T>& first, const Rest&... rows_and_function) {
  return detail::last_first<detail::Reduce<detail::Min>>(first, rows_and_function...);
}

}  // namespace dlop::simd

#endif  // DLOP_PLUGIN_SIMD_ROWS_HPP_
