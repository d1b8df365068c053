// `direct`: for matrices too small to fill a pipeline. Operands go from global memory straight to
// the MMA's registers, and results straight back, so a call costs one trip each way.
//
// A warp takes a strip of 16 rows by 32 columns. A block has p.block_strips strips of p.tiles warps.
// The order of an MMA's K steps is free, and so is that of B's columns. Both are chosen so that a
// thread loads 8 neighbours along K and ends with 8 neighbours in each of two rows: a row kernel's chunk.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "row_chunk.cuh"

namespace softfuse {

// A thread's share of 64 steps of K, in one row of A or one column of B.
template <class P>
struct OperandSlice {
  using T = typename P::Operand;
  static constexpr int kDepth = 64, kStep = 32;

  Pair<T> pairs[8];

  // `first` is the thread's first element, and `end` counts from there.
  SOFTFUSE_DEVICE void load(const View& view, char* first, int end) {
    const Line<T, 8, 2, P::kWholeOperands ? Fit::kWhole : Fit::kAny> line{first, view.column_stride, view.end()};
    line.read({kStep, 0, end}, [&](int e, Pair<T> pair) {
      const int left = end - e / 8 * kStep - e % 8;
      pairs[e / 2] = P::kWholeOperands || left > 1 ? pair : left == 1 ? Number<T>::part(pair, 0) : 0;
    });
  }
};

// One of the thread's rows of products, as the input of a RowChunk.
struct ProductRow {
  float2 pairs[4] = {};

  template <class Use>
  SOFTFUSE_DEVICE void read(Reach, Use use) const {
    SOFTFUSE_UNROLL
    for (int j = 0; j < 4; ++j) use(2 * j, pairs[j]);
  }
};

template <class P>
SOFTFUSE_DEVICE void multiply_strip(const P& p, const RowPlace<P> (&rows)[2], int column, ProductRow (&x)[2]) {
  const int quad = threadIdx.x % 32 / 4, own_k = threadIdx.x % 4 * 8;
  char *a_rows[2], *b_columns[4];
  SOFTFUSE_UNROLL
  for (int r = 0; r < 2; ++r) a_rows[r] = opaque(p.a.at(rows[0].batch, rows[r].row, own_k));
  SOFTFUSE_UNROLL
  for (int j = 0; j < 4; ++j)
    b_columns[j] = opaque(p.b.at(rows[0].batch, min(column + quad / 2 * 8 + 2 * j + quad % 2, p.n - 1), own_k));

  unsigned k = 0;
  do {
    // Outside the loop, the assembler would move this ahead of the address arithmetic.
    await_earlier_kernels();
    OperandSlice<P> a[2], b[4];
    SOFTFUSE_UNROLL
    for (int r = 0; r < 2; ++r) a[r].load(p.a, a_rows[r] + k * p.a.column_stride, p.k - k - own_k);
    SOFTFUSE_UNROLL
    for (int j = 0; j < 4; ++j) b[j].load(p.b, b_columns[j] + k * p.b.column_stride, p.k - k - own_k);
    __syncwarp();  // keeps all loads ahead of the first MMA
    SOFTFUSE_UNROLL
    for (int step = 0; step < 16; ++step) {
      const int i = step / 4 * 2, j = step % 4;
      float2 &top = x[0].pairs[j], &bottom = x[1].pairs[j];
      P::Mma::fma(top.x, top.y, bottom.x, bottom.y, a[0].pairs[i], a[1].pairs[i], a[0].pairs[i + 1], a[1].pairs[i + 1],
                  b[j].pairs[i], b[j].pairs[i + 1], top.x, top.y, bottom.x, bottom.y);
    }
  } while ((k += OperandSlice<P>::kDepth) < p.k);
}

template <class P>
SOFTFUSE_DEVICE void direct(const P& p) {
  using Out = typename P::Out;
  extern __shared__ Stats board[];  // [warp][row of the strip]
  const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const int tile = p.tiles.remainder(warp), first = tile * 32 + member * 8;
  const unsigned wanted = blockIdx.x * p.block_strips + p.tiles.quotient(warp);
  const int strip = min(wanted, p.strips - 1u), batch = p.strips_per_batch.quotient(strip);
  const auto place = [&](int r) {
    const int row = p.strips_per_batch.remainder(strip) * 16 + quad + 8 * r;
    return RowPlace<P>(p, batch, min(row, p.m - 1), row < p.m && wanted < p.strips);
  };
  const RowPlace<P> rows[2] = {place(0), place(1)};
  char* const outs[2] = {opaque(p.out.at(rows[0].batch, rows[0].row, first)),
                         opaque(p.out.at(rows[1].batch, rows[1].row, first))};

  ProductRow products[2];
  multiply_strip(p, rows, tile * 32, products);
  const float scale = read_scale(p);
  RowChunk<P> values[2];
  Stats own[2], whole[2];
  SOFTFUSE_UNROLL
  for (int r = 0; r < 2; ++r) values[r].load(p, products[r], rows[r], scale, first, {0, 0, rows[r].end(p) - first});
  SOFTFUSE_UNROLL
  for (int r = 0; r < 2; ++r) own[r] = values[r].exponentiate(), whole[r] = own[r].across(3);
  if (p.tiles.value > 1) {
    if (member < 2) board[warp * 16 + quad + 8 * member] = member ? whole[1] : whole[0];
    __syncthreads();
    SOFTFUSE_UNROLL
    for (int r = 0; r < 2; ++r) {
      whole[r] = Stats::empty();
      whole[r].merge_four(board + (warp - tile) * 16 + quad + 8 * r, member, 4, p.tiles.value, 16);
      whole[r] = whole[r].across(3);
    }
  }

  SOFTFUSE_UNROLL
  for (int r = 0; r < 2; ++r) {
    const Normalizer<P::kLog> normalize(own[r].max, rows[r].close(p, whole[r], first == 0));
    const auto vector = values[r].vector(0, normalize);
    const int end = rows[r].real ? p.n - first : 0;
    if constexpr (P::kWhole) {
      if (end > 0) as<Packed<Out, 8>>(outs[r]) = vector;
    } else {
      SOFTFUSE_UNROLL
      for (int e = 0; e < 8; ++e)
        if (e < end) as<Bits<Out>>(outs[r] + e * p.out.column_stride) = Number<Out>::part(vector.pair(e / 2), e % 2);
    }
  }
}

}  // namespace softfuse
