// Matrix products for every GPU from Ampere on: `cp.async` brings operands to shared memory, and
// each warp multiplies its strip of 16 rows with `mma.sync`.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "fragment.cuh"

namespace softfuse {

SOFTFUSE_DEVICE void await_block_copies() {
  await_async_copies();
  __syncthreads();
}

// kRows rows of an operand by kDepth steps of K. It lies in lines along whichever axis is contiguous
// in global memory. Their padding spreads a warp's reads over the banks.
template <class T, int kRows_, int kDepth_, bool kKMajor>
struct OperandTile {
  static constexpr int kRows = kRows_, kDepth = kDepth_, kSize = sizeof(Bits<T>);
  static constexpr int kLines = kKMajor ? kRows : kDepth, kUnits = (kKMajor ? kDepth : kRows) * kSize / 16;

  uint4 lines[kLines][kUnits + (kKMajor && kSize == 4 ? 2 : 1)];

  // Starts kThreads neighbouring threads copying. What lies past `rows` or `depth` becomes zeros.
  template <int kThreads>
  SOFTFUSE_DEVICE void fetch(const View& view, const char* corner, int rows, int depth) {
    fetch_lines<kThreads>(corner, kKMajor ? view.row_stride : view.column_stride, kKMajor ? rows : depth,
                          kKMajor ? depth : rows);
  }

  template <int kThreads>
  SOFTFUSE_DEVICE void fetch_lines(const char* corner, long long stride, int count, int length) {
    constexpr int kAcross = kUnits % 8 == 0 ? 8 : kUnits % 4 == 0 ? 4 : 2, kDown = kThreads / kAcross;
    const int line = threadIdx.x % kThreads / kAcross, unit = threadIdx.x % kAcross;
    const int bytes = min(length, kUnits * 16) * kSize - unit * 16;
    const char* from = corner + line * stride + unit * 16;
    SOFTFUSE_UNROLL
    for (int down = 0; down < kLines; down += kDown, from += kDown * stride) {
      if (down + kDown > kLines && line + down >= kLines) break;
      SOFTFUSE_UNROLL
      for (int across = 0; across < kUnits; across += kAcross)
        copy_unit_async(&lines[line + down][unit + across], from + across * 16,
                        line + down < count ? max(0, min(bytes - across * 16, 16)) : 0);
    }
  }

  // The thread's pairs of neighbours along K, from 16 rows by 16 steps. With kRowsFirst they come in
  // a Fragment's order, as an MMA's left side wants them. Otherwise each 8 rows' pairs are together.
  template <bool kRowsFirst>
  SOFTFUSE_DEVICE void read_square(int row, int k, Pair<T>* pairs) {
    const auto at = [&](int i, int down, int along) {
      const int own_row = row + 8 * (kRowsFirst ? i % 2 : i / 2), own_k = k + 8 * (kRowsFirst ? i / 2 : i % 2);
      const int line = (kKMajor ? own_row : own_k) + down, element = (kKMajor ? own_k : own_row) + along;
      return reinterpret_cast<Bits<T>*>(lines[line]) + element;
    };
    if constexpr (kSize == 2) {
      const auto& own = as<cute::uint128_t>(at(lane() / 8, lane() % 8, 0));
      if constexpr (kKMajor) cute::SM75_U32x4_LDSM_N::copy(own, pairs[0], pairs[1], pairs[2], pairs[3]);
      else cute::SM75_U16x8_LDSM_T::copy(own, pairs[0], pairs[1], pairs[2], pairs[3]);
    } else {
      const int own_row = row_in_strip(0), own_k = first_own_column();
      SOFTFUSE_UNROLL
      for (int i = 0; i < 4; ++i)
        pairs[i] =
            kKMajor ? as<float2>(at(i, own_row, own_k)) : float2{*at(i, own_k, own_row), *at(i, own_k + 1, own_row)};
    }
  }

  SOFTFUSE_DEVICE void read_strip(int row, Pair<T> (&pairs)[kDepth / 4]) {
    SOFTFUSE_UNROLL
    for (int k = 0; k < kDepth; k += 16) read_square<true>(row, k, pairs + k / 4);
  }
};

// A float32 pair as the sum of two TF32 ones. Tensor cores drop the last 13 bits, so adding half of that rounds.
struct Tf32Pair {
  uint2 high, low;

  Tf32Pair() = default;
  SOFTFUSE_DEVICE Tf32Pair(float2 x) { split(x.x, high.x, low.x), split(x.y, high.y, low.y); }

  static SOFTFUSE_DEVICE void split(float x, unsigned& high, unsigned& low) {
    constexpr unsigned kHalf = 0x1000, kKept = 0xffffe000;
    high = __float_as_uint(x) + (fabsf(x) < 0x1.ffcp127f ? kHalf : 0);  // never up to infinity
    low = __float_as_uint(x - __uint_as_float(high & kKept)) + kHalf;
  }
};

// The order of an MMA's K steps is free, so a pair of neighbours can stand for steps t and t + 4.
template <class P>
SOFTFUSE_DEVICE void add_tf32(uint2 top, uint2 bottom, uint2 right, float* x) {
  P::WarpMma::fma(x[0], x[1], x[2], x[3], top.x, bottom.x, top.y, bottom.y, right.x, right.y, x[0], x[1], x[2], x[3]);
}

// x += left * right, for 8 columns and 8 * kSteps steps of K.
template <class P, int kSteps>
SOFTFUSE_DEVICE void add_float_product(const Tf32Pair* left, const Tf32Pair* right, float* x) {
  float part[4] = {};
  if constexpr (!P::kTf32) {
    // Tensor cores truncate as they add. So the small terms go first, into a sum of their own.
    SOFTFUSE_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      add_tf32<P>(left[2 * i].low, left[2 * i + 1].low, right[i].high, part);
      add_tf32<P>(left[2 * i].high, left[2 * i + 1].high, right[i].low, part);
    }
    // Beside an infinite operand they are meaningless, and the large terms alone are right.
    SOFTFUSE_UNROLL
    for (int e = 0; e < 4; ++e) part[e] = fabsf(part[e]) < -minus_infinity() ? part[e] : 0;
  }
  SOFTFUSE_UNROLL
  for (int i = 0; i < kSteps; ++i)
    add_tf32<P>(left[2 * i].high, left[2 * i + 1].high, right[i].high, P::kTf32 ? x : part);
  SOFTFUSE_UNROLL
  for (int e = 0; e < 4 && !P::kTf32; ++e) x[e] += part[e];
}

// result += left * right. `left` and `result` are a thread's share of a strip, in a Fragment's order.
template <class P, class Tile>
SOFTFUSE_DEVICE void add_product(const Pair<typename P::Operand>* left, Tile& right, float* result) {
  constexpr int kChunk = Tile::kSize == 4 && Tile::kDepth % 32 == 0 ? 32 : 16, kSteps = kChunk / 8;
  SOFTFUSE_UNROLL
  for (int k = 0; k < Tile::kDepth; k += kChunk) {
    const auto* const a = left + k / 4;
    SOFTFUSE_UNROLL
    for (int column = 0; column < Tile::kRows; column += 16) {
      Pair<typename P::Operand> b[kChunk / 4];
      SOFTFUSE_UNROLL
      for (int i = 0; i < kChunk; i += 16) right.template read_square<false>(column, k + i, b + i / 4);
      SOFTFUSE_UNROLL
      for (int half = 0; half < 2; ++half) {
        float* const x = result + column / 2 + 4 * half;
        if constexpr (Tile::kSize == 2) {
          P::WarpMma::fma(x[0], x[1], x[2], x[3], a[0], a[1], a[2], a[3], b[2 * half], b[2 * half + 1], x[0], x[1],
                          x[2], x[3]);
        } else {
          Tf32Pair a_terms[2 * kSteps], b_terms[kSteps];
          SOFTFUSE_UNROLL
          for (int i = 0; i < kSteps; ++i)
            a_terms[2 * i] = a[2 * i], a_terms[2 * i + 1] = a[2 * i + 1], b_terms[i] = b[i / 2 * 4 + 2 * half + i % 2];
          add_float_product<P, kSteps>(a_terms, b_terms, x);
        }
      }
    }
  }
}

}  // namespace softfuse
