// What the logit arguments mean, for one element or one row. Every kernel applies them from here.
#pragma once

#include "score_mod.cuh"
#include "stats.cuh"
#include "view.cuh"

namespace softfuse {

// CAUSAL_CODES in problem.py.
enum Causal { kNotCausal, kTopLeft, kBottomRight, kCacheEnd };

template <class P>
SOFTFUSE_DEVICE float read_scale(const P& p) {
  return p.scale_tensor.data ? p.scale_tensor.read_float(p.scale_tensor.data) : p.scale;
}

// __fmul_rn keeps the product out of a later fma, where max - max would not be 0.
SOFTFUSE_DEVICE float scaled(float x, float scale) { return __fmul_rn(x, scale); }

// What a score_mod knows about a row. See POSITION_VIEWS in problem.py.
struct Position {
  int batch, head, row;

  template <class P>
  SOFTFUSE_DEVICE Position(const P& p, const Batch& place, int own_row) {
    const auto index = [&](const View& view) { return int(reinterpret_cast<long long>(view.at(place, own_row))); };
    batch = index(p.batch_index), head = index(p.head_index), row = index(p.row_index);
  }
};

template <class P>
SOFTFUSE_DEVICE float add_bias(const P& p, float score, float bias) {
  return fmaf(bias, p.bias_scale, score);
}

// Selects rather than adds, so that a hidden NaN goes away.
SOFTFUSE_DEVICE float hide_unless(bool visible, float logit) { return visible ? logit : minus_infinity(); }

template <class P>
SOFTFUSE_DEVICE bool rows_end_early(const P& p) {
  return p.causal != kNotCausal || p.lengths.data;
}

// The first column that N or `lengths` hides in a row.
template <class P>
SOFTFUSE_DEVICE int row_length(const P& p, const Batch& batch, int row) {
  return p.lengths.data ? max(0ll, min(p.lengths.read_integer(p.lengths.at(batch, row)), 0ll + p.n)) : p.n;
}

// The same with `causal` too, for a row of that length.
template <class P>
SOFTFUSE_DEVICE int visible_end(const P& p, int length, int row) {
  if (p.causal == kNotCausal) return length;
  const int rows_after = p.m - 1 - row;
  const int diagonal = p.causal == kTopLeft ? row + 1 : (p.causal == kCacheEnd ? length : p.n) - rows_after;
  return max(0, min(length, diagonal));
}

template <class P>
SOFTFUSE_DEVICE int visible_end(const P& p, const Batch& batch, int row) {
  return visible_end(p, row_length(p, batch, row), row);
}

template <class P>
SOFTFUSE_DEVICE bool has_row_arguments(const P& p) {
  return p.sink.data || p.lse.data;
}

// Completes a whole row's statistics with its sink. One thread of the row `reports` the logsumexp.
template <class P>
SOFTFUSE_DEVICE Stats close_row(const P& p, int flat_batch, int row, Stats stats, bool reports) {
  if (has_row_arguments(p) && row < p.m) {
    const Batch batch(p, flat_batch);
    if (p.sink.data) stats.merge(Stats{p.sink.read_float(p.sink.at(batch, row)), 1.f});
    if (p.lse.data && reports) as<float>(p.lse.at(batch, row)) = stats.logsumexp();
  }
  return stats;
}

}  // namespace softfuse
