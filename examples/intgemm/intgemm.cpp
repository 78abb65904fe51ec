// A stateful op. Its kernel needs the weights packed, so it keeps those that the caller vouches for, by
// identity and version. An address proves nothing: without the caller's word, it packs on every call.
#include <dlop/plugin.hpp>
#include <unordered_map>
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

class PackedWeights {
 public:
  const int8_t* get(OpResource& res, Input w) {
    const int64_t k = w.size(0), n = w.size(1), size = intgemm::packed_size(k, n);
    const DlopTensor& tensor = w.raw();
    if (!(tensor.flags & DLOP_TENSOR_VOUCHED)) return pack(res, w, res.workspace<int8_t>(size));

    if (const auto found = kept_.find(tensor.identity); found != kept_.end()) {
      const Entry& entry = found->second;
      if (entry.version == tensor.version && entry.k == k && entry.n == n) return entry.packed.data();
      drop(found);
    }
    while (!kept_.empty() && (bytes_ + size > kMostBytes || kept_.size() >= kMostWeights))
      drop(kept_.begin());
    Entry entry{tensor.version, k, n, std::vector<int8_t>(size)};
    const int8_t* packed = pack(res, w, entry.packed.data());
    kept_.emplace(tensor.identity, std::move(entry));
    bytes_ += size;
    return packed;
  }

 private:
  struct Entry {
    uint64_t version;
    int64_t k, n;
    std::vector<int8_t> packed;
  };
  using Table = std::unordered_map<uint64_t, Entry>;
  static constexpr size_t kMostBytes = size_t{1} << 29, kMostWeights = 4096;

  void drop(Table::iterator entry) {
    bytes_ -= entry->second.packed.size();
    kept_.erase(entry);
  }

  Table kept_;
  size_t bytes_ = 0;
};

void product(OpResource& res, dlop::State<PackedWeights> weights, Input a, Input w, Output y) {
  const int64_t m = a.size(0), k = a.size(1);
  const int8_t* packed = weights->get(res, w);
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
