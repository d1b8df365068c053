// The second of two passes: merges each row's partial stats and normalizes the output in place.
#pragma once

#include "logits.cuh"

namespace softfuse {

// The workspace is [batch][row][tile] of Stats, for tiles of P::kColumns.
template <class P>
SOFTFUSE_DEVICE Stats* row_partials(const P& p, int batch, int row) {
  return static_cast<Stats*>(p.workspace) + (static_cast<long long>(batch) * p.m + row) * p.tiles.value;
}

// One warp's view of one row of the output.
template <class P>
struct RowInPlace {
  using T = typename P::Out;
  static constexpr int kSize = sizeof(Bits<T>), kWidth = 16 / kSize, kInFlight = 4;
  using Vector = Packed<T, kWidth>;

  const P& p;
  const Stats* partials;
  Stats whole;
  char* data;

  SOFTFUSE_DEVICE Normalizer<P::kLog> normalizer(unsigned column) const {
    return {partials[column / P::kColumns].max, whole};
  }

  SOFTFUSE_DEVICE void elements(unsigned begin, unsigned end) const {
    for (unsigned column = begin + threadIdx.x % 32; column < end; column += 32) {
      auto& x = as<Bits<T>>(data + column * p.out.column_stride);
      x = narrow<T>(normalizer(column)(widen<T>(x)));
    }
  }

  // [begin, end) is whole aligned vectors. Where the row is not aligned, one can lie in two tiles.
  SOFTFUSE_DEVICE void vectors(unsigned begin, unsigned end) const {
    constexpr int kStep = 32 * kWidth;
    for (unsigned first = begin + threadIdx.x % 32 * kWidth; first < end; first += kInFlight * kStep) {
      Vector* const place = reinterpret_cast<Vector*>(data + 1ll * first * kSize);
      Vector x[kInFlight];
      SOFTFUSE_UNROLL
      for (int v = 0; v < kInFlight; ++v)
        if (first + v * kStep < end) x[v] = place[32 * v];
      SOFTFUSE_UNROLL
      for (int v = 0; v < kInFlight; ++v) {
        const unsigned column = first + v * kStep;
        if (column >= end) break;
        const auto left = normalizer(column), right = normalizer(column + kWidth - 1);
        const int in_left = P::kColumns - column % P::kColumns;
        SOFTFUSE_UNROLL
        for (int i = 0; i < kWidth / 2; ++i) {
          const float2 both = Number<T>::unpack(x[v].pairs[i]);
          x[v].pairs[i] = Number<T>::pack(2 * i < in_left ? left(both.x) : right(both.x),
                                          2 * i + 1 < in_left ? left(both.y) : right(both.y));
        }
        place[32 * v] = x[v];
      }
    }
  }
};

// A warp takes one segment of one row. The last rows go first, while they are still in L2.
template <class P>
SOFTFUSE_DEVICE void normalize(const P& p) {
  using Row = RowInPlace<P>;
  await_earlier_kernels();
  const int lane = threadIdx.x % 32;
  const int item = (gridDim.x - 1 - blockIdx.x) * (blockDim.x / 32) + threadIdx.x / 32;
  const int flat_row = p.segments.quotient(item), segment = p.segments.remainder(item);
  const int batch = p.batch_rows.quotient(flat_row), row = p.batch_rows.remainder(flat_row);
  if (batch >= p.batch) return;

  const Stats* const partials = row_partials(p, batch, row);
  const Stats stats = Stats::gather(partials, lane, 32, p.tiles.value).across(31);
  const Row out{p, partials, close_row(p, batch, row, stats, segment == 0 && lane == 0),
                p.out.at(Batch(p, batch), row)};

  // Segments meet on 16-byte boundaries, so that only a row's two ends are ragged.
  const unsigned n = p.n, head = min((-misalignment(out.data) & 15) / Row::kSize, p.n);
  const unsigned begin = min(head + segment * p.segment_columns, n), end = min(begin + p.segment_columns, n);
  const unsigned middle = p.out.column_stride == Row::kSize ? (end - begin) / Row::kWidth * Row::kWidth : 0;
  out.vectors(begin, begin + middle);
  out.elements(begin + middle, end);
  if (segment == 0) out.elements(0, head);
}

}  // namespace softfuse
