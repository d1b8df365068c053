// The (max, sum) of part of a row: how to get it, merge it and normalize by it.
//
// Max and sum stay apart to the end, because `max + log(sum)` loses the sum beside a huge max.
// fmaxf drops NaN, so a NaN logit travels in the sum. So does +inf, as exp(inf - inf).
#pragma once

#include "number.cuh"

namespace softfuse {

// What to subtract from logits whose max is `max`. With nothing visible that is 0, since
// -inf - -inf is NaN.
SOFTFUSE_DEVICE float origin(float max) { return max == minus_infinity() ? 0.f : max; }

// exp(x - max). Subtracting comes first: finfo.min * log2(e) is -inf.
SOFTFUSE_DEVICE float exp_below(float x, float max) { return exp2_fast((x - origin(max)) * kLog2E); }

// Reductions over the lanes whose numbers differ only in the bits of `peers`. All get the same bits.
template <class Op>
SOFTFUSE_DEVICE float reduce_across(float x, int peers, Op op) {
  SOFTFUSE_UNROLL
  for (int bit = 1; bit < 32; bit *= 2)
    if (peers & bit) x = op(x, __shfl_xor_sync(kAllLanes, x, bit));
  return x;
}

struct Larger {
  SOFTFUSE_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

struct Plus {
  SOFTFUSE_DEVICE float operator()(float a, float b) const { return a + b; }
};

struct alignas(8) Stats {
  float max;
  float sum;  // of exp(logit - max)

  static SOFTFUSE_DEVICE Stats empty() { return {minus_infinity(), 0.f}; }

  SOFTFUSE_DEVICE float sum_below(float top) const { return sum * exp_below(max, top); }

  // The same stats, relative to a max of at least `top`.
  SOFTFUSE_DEVICE void raise(float top) {
    top = fmaxf(top, max);
    *this = {top, sum_below(top)};
  }

  template <int kParts>
  SOFTFUSE_DEVICE void merge(const Stats (&parts)[kParts]) {
    float top = parts[0].max;
    SOFTFUSE_UNROLL
    for (const Stats& part : parts) top = fmaxf(top, part.max);
    raise(top);
    SOFTFUSE_UNROLL
    for (const Stats& part : parts) sum += part.sum_below(max);
  }

  SOFTFUSE_DEVICE void merge(Stats part) { merge<1>({part}); }

  SOFTFUSE_DEVICE Stats across(int peers) const {
    const float top = reduce_across(max, peers, Larger{});
    return {top, reduce_across(sum_below(top), peers, Plus{})};
  }

  // Merges up to four of the parts first, first + step, ... below `count`, which lie `stride` apart in memory.
  SOFTFUSE_DEVICE void merge_four(const Stats* parts, int first, int step, int count, int stride) {
    Stats some[4];
    SOFTFUSE_UNROLL
    for (int j = 0; j < 4; ++j) some[j] = first + j * step < count ? parts[(first + j * step) * stride] : empty();
    merge(some);
  }

  // The same for any number of them.
  static SOFTFUSE_DEVICE Stats gather(const Stats* parts, int first, int step, int count, int stride = 1) {
    Stats stats = first < count ? parts[first * stride] : empty();
    _Pragma("unroll 1")
    for (int i = first + step; i < count; i += 4 * step) stats.merge_four(parts, i, step, count, stride);
    return stats;
  }

  SOFTFUSE_DEVICE float logsumexp() const { return max + __logf(sum); }
};

// Turns provisional values into results. A provisional value is exp(logit - own max), or with kLog
// `logit - own max`, where "own" is the part of the row that the value was computed with. It can
// wait in the output's type, which a raw logit cannot.
template <bool kLog>
struct Normalizer {
  float amount;

  Normalizer() = default;
  SOFTFUSE_DEVICE Normalizer(float own_max, Stats row) {
    if constexpr (kLog) amount = own_max - origin(row.max) - __logf(row.sum);
    else amount = exp_below(own_max, row.max) * reciprocal_fast(row.sum);
    if (row.sum == 0) amount = 0;
  }

  // Where "own" is the whole row.
  SOFTFUSE_DEVICE explicit Normalizer(Stats row) : amount(kLog ? -__logf(row.sum) : reciprocal_fast(row.sum)) {
    if (row.sum == 0) amount = 0;
  }

  SOFTFUSE_DEVICE float operator()(float x) const { return kLog ? x + amount : x * amount; }

  template <class T>
  SOFTFUSE_DEVICE Pair<T> packed(Pair<T> pair) const {
    using N = Number<T>;
    if constexpr (kLog || sizeof(Bits<T>) == 4) {
      const float2 x = N::unpack(pair);
      return N::pack((*this)(x.x), (*this)(x.y));
    } else {
      // Split in two 16-bit terms, the factor adds no rounding of its own, and a pair costs two
      // instructions where unpacking costs five.
      const Pair<T> high = N::pack(amount, amount);
      const float rest = amount - N::unpack(high).x;
      return N::fma(pair, high, N::fma(pair, N::pack(rest, rest), 0));
    }
  }
};

}  // namespace softfuse
