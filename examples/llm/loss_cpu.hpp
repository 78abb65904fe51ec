// The CPU's steps between the products of loss.hpp. Threads share the tokens, and vectors run along a row.
#pragma once

#include <dlop/simd.hpp>

#include "loss.hpp"

namespace loss {

struct Cpu {
  static constexpr int kLanes = 1;  // how many sums each token has
  static constexpr int64_t kCachedLogits = 1 << 21;

  template <class Body>
  static void each(OpResource& res, int64_t count, const Body& body) {
    res.parallel_for(count, 1 << 14, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) body(i);
    });
  }

  static void check_labels(Row<const int64_t> label, int64_t words, int64_t ignore) {
    for (int64_t token = 0; token < label.size(); ++token) {
      if (label[token] == ignore || (label[token] >= 0 && label[token] < words)) continue;
      dlop::fail(DLOP_INVALID_ARGUMENT, "'label' must be from 0 to %lld, or %lld to be ignored; got %lld",
                 static_cast<long long>(words - 1), static_cast<long long>(ignore),
                 static_cast<long long>(label[token]));
    }
  }

  // Adds a block to the tokens' sums, and picks the logits of the labels that are in it.
  template <class W>
  static void fold(OpResource& res, const Block<W>& block, ExpSum<W>* sums, Row<W> picked) {
    res.parallel_for(picked.size(), 8, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        const auto row = block.logits[token];
        ExpSum<W> sum = block.first == 0 ? ExpSum<W>{} : sums[token];
        sum.raise(dlop::simd::reduce_max(row));
        sum.total += dlop::simd::reduce_sum(row, [top = sum.top](auto z) { return exp(z - top); });
        sums[token] = sum;
        if (const int64_t column = block.column(token); column >= 0) picked[token] = row[column];
      }
    });
  }

  // grad = grad_loss * (softmax - one-hot label). It may lie where the logits do.
  template <class T, class W>
  static void differentiate(OpResource& res, const Block<W>& block, Row<const W> grad_loss, Row<const W> top,
                            Row<const W> log_total, Elements<T, 2> grad) {
    res.parallel_for(grad.size(), 8, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        const auto row = block.logits[token];
        if (block.label[token] == block.ignore) {
          std::fill_n(grad[token].data(), row.size(), T{});
          continue;
        }
        const auto log_softmax = [a = top[token], b = log_total[token]](auto z) { return z - a - b; };
        const W scale = grad_loss[token];
        const int64_t column = block.column(token);
        const W at_label = column >= 0 ? scale * std::expm1(log_softmax(row[column])) : 0;
        dlop::simd::map(grad[token], row, [=](auto z) { return scale * exp(log_softmax(z)); });
        if (column >= 0) grad(token, column) = static_cast<T>(at_label);
      }
    });
  }
};

}  // namespace loss
