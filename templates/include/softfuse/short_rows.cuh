// `packed`: softmax of short, dense rows. A block's rows are one span of memory, which moves in
// 16-byte units whatever N is. In shared memory, each lane takes neighbouring vectors of one row.
#pragma once

#include "row_chunk.cuh"
#include "row_team.cuh"

namespace softfuse {

// A span of global memory and its image in shared memory, equally far from a 16-byte boundary.
struct Span {
  char* global;
  char* shared;
  int bytes;

  SOFTFUSE_DEVICE Span(const View& view, int first_row, int row_bytes, int rows, char* buffer)
      : global(view.data + 1ll * first_row * row_bytes),
        shared(buffer + misalignment(global)),
        bytes(rows * row_bytes) {}

  // Calls f(offset) for the thread's share of the 16-byte units that start before `end`. Returns its next offset.
  template <class F>
  SOFTFUSE_DEVICE int each_unit(int end, F f) const {
    int offset = 16 * threadIdx.x - misalignment(global);
    for (; offset < end; offset += 16 * blockDim.x) f(offset);
    return offset;
  }

  // At most one unit passes the tensor's end. Testing each for that would slow the loop.
  template <class Wanted>
  SOFTFUSE_DEVICE void fetch(const View& view, Wanted wanted) const {
    const int rest = each_unit(min(view.end() - global - 15ll, 1ll * bytes), [&](int offset) {
      if (wanted(offset)) copy_unit_async(shared + offset, global + offset);
    });
    if (rarely(rest < bytes)) copy_bytes(shared + rest, global + rest, bytes - rest);
  }
};

// Whether any column from `element` to `last` of the block's span is visible.
template <class P>
SOFTFUSE_DEVICE bool any_visible(const P& p, int first_row, int element, int last) {
  const int row = p.row_length.quotient(element);
  if (p.row_length.quotient(last) != row) return true;
  const RowPlace<P> place(p, first_row + row);
  return element - row * p.n < place.end(p);
}

template <class P>
SOFTFUSE_DEVICE void packed_rows(const P& p) {
  using In = Line<typename P::In, P::kWidth, P::kVectors, Fit::kShared>;
  using Out = Line<typename P::Out, P::kWidth, P::kVectors, Fit::kShared>;
  extern __shared__ __align__(16) char memory[];
  await_earlier_kernels();
  const int first_row = blockIdx.x * p.span_rows, rows = min(p.span_rows, p.rows - first_row);
  const Span x(p.x, first_row, p.n * In::kSize, rows, memory);
  const Span out(p.out, first_row, p.n * Out::kSize, rows, memory + p.input_bytes);

  if (P::kPerRow && rows_end_early(p)) {
    x.fetch(p.x, [&](int offset) {
      return any_visible(p, first_row, max(offset, 0) / In::kSize, (offset + 15) / In::kSize);
    });
  } else {
    x.fetch(p.x, [](int) { return true; });
  }
  const float scale = read_scale(p);
  const RowTeam<P> team(p);
  const int first = team.lane * P::kVectors * P::kWidth;
  await_async_copies();
  __syncthreads();

  // Rows past the last may compute anything, as long as they stay in shared memory.
  constexpr bool kReadsGlobal = P::kPerRow || P::kBiased || P::kMasked;
  constexpr int kRowsInFlight = P::kWidth * P::kVectors < 4 ? 4 : 1;
  _Pragma("unroll kRowsInFlight")
  for (int base = 0; base < rows; base += p.block_rows.value) {
    const int row = base + team.row, element = row * p.n + first;
    const RowPlace<P> place(p, first_row + row);
    RowChunk<P> values;
    values.load(p, In{x.shared + element * In::kSize, P::kWidth * In::kSize}, place, scale, first,
                {P::kWidth, 0, (kReadsGlobal ? place.end(p) : p.n) - first});
    const Stats own = values.exponentiate();
    const Stats whole = place.close(p, team.merge_in_warp(own), team.lane == 0);
    const auto normalize = P::kAlone && !P::kPerRow ? Normalizer<P::kLog>(own) : Normalizer<P::kLog>(own.max, whole);
    const Out line{out.shared + element * Out::kSize, P::kWidth * Out::kSize};
    line.write({P::kWidth, 0, p.n - first}, [&](int v) { return values.vector(v, normalize); });
  }
  __syncthreads();

  constexpr int kUnit = 16 / Out::kSize;
  out.each_unit(out.bytes, [&](int offset) {
    const Line<typename P::Out, kUnit, 1, Fit::kAny> unit{out.global + offset, Out::kSize};
    const int element = offset / Out::kSize;
    unit.write({0, -element, rows * p.n - element},
               [&](int) { return as<Packed<typename P::Out, kUnit>>(out.shared + offset); });
  });
}

}  // namespace softfuse
