// The row and column view of a tensor-core accumulator.
//
// A warpgroup computes a tile of 64 rows, and each of its warps a strip of 16. A thread holds two
// rows of the strip, lane / 4 and 8 below it. In every 8 columns it holds one pair of neighbours,
// at 2 * (lane % 4), so a row is spread over a quad of lanes. Pair i is in the thread's row i % 2.
#pragma once

#include "logits.cuh"

namespace softfuse {

constexpr int kTileRows = 64, kStripRows = 16, kQuad = 4;

// The shuffle tells the compiler that the whole warp agrees.
SOFTFUSE_DEVICE int warp_in_block() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }
SOFTFUSE_DEVICE int lane() { return threadIdx.x % 32; }
// What follows from this one is worked out again, where the compiler would keep it in a register.
SOFTFUSE_DEVICE int fresh_lane() { return unsigned(opaque(int(threadIdx.x))) % 32; }
SOFTFUSE_DEVICE int row_in_strip(int r) { return lane() / kQuad + 8 * r; }
SOFTFUSE_DEVICE int first_own_column(int own_lane = lane()) { return own_lane % kQuad * 2; }
SOFTFUSE_DEVICE bool leads_quad() { return lane() % kQuad == 0; }

// Counted from the thread's first column.
SOFTFUSE_DEVICE constexpr int pair_column(int i) { return i / 2 * 8; }

// Reductions along the thread's two rows. Shuffles keep their order, so the rows go step by step together.
template <class Op>
SOFTFUSE_DEVICE void reduce_across_quad(float (&x)[2], Op op) {
  SOFTFUSE_UNROLL
  for (int i = 0; i < 4; ++i) x[i % 2] = reduce_across(x[i % 2], 1 << i / 2, op);
}

SOFTFUSE_DEVICE void max_across_quad(float (&x)[2]) { reduce_across_quad(x, Larger{}); }
SOFTFUSE_DEVICE void sum_across_quad(float (&x)[2]) { reduce_across_quad(x, Plus{}); }

// Where a tile or a strip starts.
struct Corner {
  int batch, row, column;
};

template <int kColumns, bool kLog>
struct Fragment {
  static constexpr int kPairs = kColumns / 4;

  float value[2 * kPairs];
  float unit;  // A logit is value * unit. Left pending, a positive scale rides on log2(e) for free.

  // Calls f(value, r, column) on the thread's elements in the strip's columns [begin, end).
  template <class F>
  SOFTFUSE_DEVICE void each(F f, int begin = 0, int end = kColumns) {
    SOFTFUSE_UNROLL
    for (int e = 0; e < 2 * kPairs; ++e)
      if (e >= begin / 2 && e < end / 2) f(value[e], e / 2 % 2, pair_column(e / 2) + e % 2);
  }

  SOFTFUSE_DEVICE void clear() {
    each([](float& x, int, int) { x = 0; });
  }

  // Raises `top` to each row's largest value. Four chains per row hide the instruction's latency.
  SOFTFUSE_DEVICE void raise_to_max(float (&top)[2]) {
    float chain[2][4];
    each([&](float x, int r, int column) {
      float& most = chain[r][column / 8 % 2 * 2 + column % 2];
      most = column < 16 ? x : fmaxf(most, x);
    });
    SOFTFUSE_UNROLL
    for (int r = 0; r < 2; ++r)
      top[r] = fmaxf(top[r], fmaxf(fmaxf(chain[r][0], chain[r][1]), fmaxf(chain[r][2], chain[r][3])));
    max_across_quad(top);
  }

  // Makes the values provisional (see Normalizer) relative to `top`, and returns the rows' stats.
  SOFTFUSE_DEVICE void exponentiate(const float (&top)[2], Stats (&stats)[2]) {
    float sum[2] = {0, 0};
    if constexpr (kLog) {
      each([&](float& x, int r, int) {
        x = (x - origin(top[r])) * unit;
        sum[r] += exp2_fast(x * kLog2E);
      });
    } else {
      // fma(x, rate, -top * rate) saves an instruction, but the product's rounding stays in the
      // exponent. That is harmless for a modest top. Other rows subtract first.
      const float rate = unit * kLog2E;
      float offset[2], first[2];
      SOFTFUSE_UNROLL
      for (int r = 0; r < 2; ++r) {
        const float product = origin(top[r]) * rate;
        const bool modest = fabsf(product) < 128;
        offset[r] = modest ? -product : 0;
        first[r] = modest ? 0 : top[r];
      }
      if (rarely(__any_sync(kAllLanes, first[0] != 0 || first[1] != 0)))
        each([&](float& x, int r, int) { x -= first[r]; });
      each([&](float& x, int r, int) { sum[r] += x = exp2_fast(fmaf(x, rate, offset[r])); });
    }
    sum_across_quad(sum);
    SOFTFUSE_UNROLL
    for (int r = 0; r < 2; ++r) stats[r] = {scaled(top[r], unit), sum[r]};
  }

  template <class T>
  SOFTFUSE_DEVICE Pair<T> pair(int i) const {
    return Number<T>::pack(value[2 * i], value[2 * i + 1]);
  }

  template <class T>
  SOFTFUSE_DEVICE Pair<T> pair(int i, const Normalizer<kLog> (&normalize)[2]) const {
    return Number<T>::pack(normalize[i % 2](value[2 * i]), normalize[i % 2](value[2 * i + 1]));
  }
};

// Stands in for the Fragment of a strip that is wholly hidden. A type of its own keeps the two
// paths apart: where they meet, the compiler copies and spills the whole accumulator.
template <bool kLog>
struct Blank {
  SOFTFUSE_DEVICE void raise_to_max(float (&)[2]) {}
  SOFTFUSE_DEVICE void exponentiate(const float (&)[2], Stats (&stats)[2]) { stats[0] = stats[1] = Stats::empty(); }

  template <class T, class... Ignored>
  SOFTFUSE_DEVICE Pair<T> pair(int, const Ignored&...) const {
    const float nothing = kLog ? minus_infinity() : 0.f;
    return Number<T>::pack(nothing, nothing);
  }
};

// close_row for the thread's rows. The first column tile reports the logsumexp.
template <class P>
SOFTFUSE_DEVICE void close_rows(const P& p, Corner strip, Stats (&whole)[2]) {
  if (!rarely(has_row_arguments(p))) return;
  SOFTFUSE_UNROLL
  for (int r = 0; r < 2; ++r)
    whole[r] = close_row(p, strip.batch, strip.row + row_in_strip(r), whole[r], leads_quad() && strip.column == 0);
}

// The normalizers of the thread's rows, whose values are relative to the whole row's max.
template <class P>
SOFTFUSE_DEVICE void close_strip(const P& p, Corner strip, const Stats (&own)[2], Normalizer<P::kLog> (&normalize)[2]) {
  if (rarely(has_row_arguments(p))) {
    Stats whole[2] = {own[0], own[1]};
    close_rows(p, strip, whole);
    normalize[0] = {own[0].max, whole[0]}, normalize[1] = {own[1].max, whole[1]};
  } else {
    normalize[0] = Normalizer<P::kLog>(own[0]), normalize[1] = Normalizer<P::kLog>(own[1]);
  }
}

template <class P>
using FragmentOf = Fragment<P::kColumns, P::kLog>;

}  // namespace softfuse
