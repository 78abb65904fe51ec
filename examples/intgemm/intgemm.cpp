// A stateful op. Its kernel needs the weight packed, so it keeps the last one that the caller vouched for, by
// identity and version. An address proves nothing: without the caller's word, it packs on every call.
#include <dlop/plugin.hpp>
#include <optional>
#include <tuple>
#include <vector>

#include "kernel.hpp"

using dlop::Input, dlop::OpResource, dlop::Output;

template <class T, class Tensor>
auto matrix(Tensor t) {
  return intgemm::Matrix<T>{t.template data<T>(), t.size(0), t.size(1), t.stride(0), t.stride(1)};
}

// How many panels are worth a thread, if each takes this much work.
int64_t grain(int64_t work) { return 1 + (1 << 13) / (work + 1); }

const int8_t* pack(OpResource& res, Input w, int8_t* to) {
  res.parallel_for(intgemm::panels(w.size(1)), grain(w.size(0) * 4), [&](int64_t begin, int64_t end) {
    intgemm::pack(matrix<const int8_t>(w), begin, end, to);
  });
  return to;
}

class PackedWeight {
 public:
  const int8_t* get(OpResource& res, Input w) {
    const int64_t size = intgemm::packed_size(w.size(0), w.size(1));
    if (!w.is_vouched()) return pack(res, w, res.workspace<int8_t>(size));
    const Name name{w.identity(), w.version(), w.size(0), w.size(1)};
    if (name != name_) {
      name_.reset();  // in case packing fails half way
      packed_.resize(size);
      pack(res, w, packed_.data());
      name_ = name;
    }
    return packed_.data();
  }

 private:
  using Name = std::tuple<uint64_t, uint64_t, int64_t, int64_t>;
  std::optional<Name> name_;
  std::vector<int8_t> packed_;
};

void product(OpResource& res, dlop::State<PackedWeight> weight, Input a, Input w, Output y) {
  const int64_t m = a.size(0), k = a.size(1);
  const int8_t* packed = weight->get(res, w);
  int16_t* wide = res.workspace<int16_t>(m * intgemm::even(k));
  intgemm::widen(matrix<const int8_t>(a), wide);
  const auto result = matrix<int32_t>(y);
  res.parallel_for(intgemm::panels(result.columns), grain(m * k), [&](int64_t begin, int64_t end) {
    intgemm::multiply(wide, packed, k, begin, end, result);
  });
}

DLOP_LIBRARY(intgemm, lib) {
  // The bound on K keeps every sum within i32. Without strided(), the host would copy a transposed weight on
  // every call, packed or not.
  lib.def("intgemm(a: i8[M, K], w: i8[K, N]) -> (y: i32[M, N]) where K <= 131071")
      .doc("a @ w, exactly. A weight that the caller vouches for is packed only once.")
      .compute<product>()
      .strided();
}
