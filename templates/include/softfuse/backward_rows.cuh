// The gradient of the logits, from a softmax's result `x` and that result's `gradient`.
//
// With probabilities P and a row's D, it is P * (gradient + D), or for log-probabilities gradient + P * D.
// D is the logsumexp's gradient, which comes in `sink`, less the row's sum of the first terms. It leaves in `lse`.
// A thread keeps its last chunk, and reads the others again, from the cache where they fit.
// With P::kSpills, the blocks of a cluster share a row.
#pragma once

#include "long_rows.cuh"

namespace softfuse {

template <class P>
struct GradientChunk {
  RowChunk<P> probabilities, terms;

  // Returns the sum of the first terms. A hidden position has none, whatever its gradient holds.
  SOFTFUSE_DEVICE float load(const LongRow<P>& row, int chunk) {
    const P& p = row.p;
    const int first = row.first_column(chunk);
    const Reach reach = row.reach(first, row.end);
    probabilities.read(row.input(chunk), reach);
    terms.read(row.place.template line<typename P::In, Fit::kAny>(p.gradient, first), reach);
    const float hidden = P::kLog ? minus_infinity() : 0.f;
    probabilities.fill_out_of_reach(reach, hidden);
    float sum = 0;
    SOFTFUSE_UNROLL
    for (int e = 0; e < P::kVectors * P::kWidth; ++e) {
      float &x = probabilities.value[e], &term = terms.value[e];
      sum += term = x == hidden ? 0 : P::kLog ? term : term * x;
      if constexpr (P::kLog) x = exp_below(x, 0);
    }
    return sum;
  }
};

template <class P>
SOFTFUSE_DEVICE void backward_rows(const P& p) {
  await_earlier_kernels();
  const LongRow<P> row{p};
  if constexpr (P::kSpills) row.team.join_cluster();
  GradientChunk<P> values;
  float sum = 0;
  for (int chunk = 0; chunk < p.chunks; ++chunk) sum += values.load(row, chunk);

  // Stats of one max merge to a plain sum.
  Stats* const boards = reinterpret_cast<Stats*>(shared_memory());
  Stats whole = row.team.merge_in_block({0, sum}, boards);
  if constexpr (P::kSpills) whole = row.team.merge_in_cluster(whole, boards + p.block_board, row.part);
  float amount = -whole.sum;
  if constexpr (P::kPerRow) {
    const auto& place = row.place;
    if (p.sink.data) amount += p.sink.read_float(p.sink.at(place.batch, place.row));
    if (p.lse.data && place.real && row.part == 0 && row.team.lane == 0)
      as<float>(p.lse.at(place.batch, place.row)) = amount;
  }
  for (int chunk = p.chunks - 1;; values.load(row, --chunk)) {
    SOFTFUSE_UNROLL
    for (int e = 0; e < P::kVectors * P::kWidth; ++e) {
      const float probability = values.probabilities.value[e];
      values.terms.value[e] += probability == 0 ? 0 : probability * amount;
    }
    row.write(chunk, [&](int v) { return values.terms.vector(v, [&](float x) { return x * row.scale; }); });
    if (chunk == 0) break;
  }
}

}  // namespace softfuse
