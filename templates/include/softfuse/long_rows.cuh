// Softmax of rows read straight from global memory, by anything from one thread to the whole GPU.
//
// A row is cut into p.parts parts, a block each, and a part into p.chunks chunks. Vectors are
// aligned to the output, so a row's first one may start before the row.
#pragma once

#include "row_chunk.cuh"
#include "row_team.cuh"

namespace softfuse {

template <class P>
struct LongRow {
  using Out = typename P::Out;
  using Chunk = RowChunk<P>;
  using Vector = typename Chunk::Vector;

  const P& p;
  RowTeam<P> team{p};
  int part = p.parts.remainder(blockIdx.x);
  RowPlace<P> place{p, unsigned(p.parts.quotient(blockIdx.x)) * p.block_rows.value + team.row};
  Line<typename P::In, P::kWidth, false> x{p.x.at(place.batch, place.row), p.x.column_stride};
  Line<Out, P::kWidth, false> out{p.out.at(place.batch, place.row), p.out.column_stride};
  int step = p.lanes.value * P::kWidth;
  int end = place.real ? visible_end(p, place.batch, place.row) : 0;
  float scale = read_scale(p);

  SOFTFUSE_DEVICE int first_column(int chunk) const {
    const int lead = misalignment(out.data) / out.kSize % P::kWidth;
    return (part * p.chunks + chunk) * P::kVectors * step + team.lane * P::kWidth - lead;
  }

  SOFTFUSE_DEVICE Stats measure(int chunk, Chunk& values) const {
    values.load(p, x, place.batch, place.row, scale, first_column(chunk), step, end);
    return values.exponentiate();
  }

  SOFTFUSE_DEVICE Stats close(Stats whole) const {
    return close_row(p, place.flat_batch, place.row, whole, place.real && part == 0 && team.lane == 0);
  }

  template <class Vectors>
  SOFTFUSE_DEVICE void write(int chunk, Vectors vector) const {
    if (!place.real) return;
    SOFTFUSE_UNROLL
    for (int v = 0; v < P::kVectors; ++v) out.write(first_column(chunk) + v * step, p.n, vector(v));
  }

  SOFTFUSE_DEVICE void write(int chunk, const Chunk& values, float own_max, Stats whole) const {
    const Normalizer<P::kLog> normalize(own_max, whole);
    write(chunk, [&](int v) { return values.vector(v, normalize); });
  }

  // The workspace is [row][part] of Stats.
  SOFTFUSE_DEVICE Stats* partials() const { return static_cast<Stats*>(p.workspace) + 1ll * place.flat * p.parts.value; }
};

SOFTFUSE_DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

// `held`: the parts are a cluster, and the row is read once. A thread keeps its last chunk in
// registers. The others wait in shared memory, which holds the block's and the cluster's boards,
// then [chunk][vector][thread] of provisional values, then [chunk][thread] of their max.
template <class P>
SOFTFUSE_DEVICE void held_rows(const P& p) {
  using Row = LongRow<P>;
  using Vector = typename Row::Vector;
  await_earlier_kernels();
  const Row row{p};
  const int waiting = P::kSpills ? p.chunks - 1 : 0;
  Stats* const boards = reinterpret_cast<Stats*>(shared_memory());
  Vector* const vectors = reinterpret_cast<Vector*>(shared_memory() + p.board_bytes) + threadIdx.x;
  float* const maxima = reinterpret_cast<float*>(vectors - threadIdx.x + waiting * P::kVectors * blockDim.x) + threadIdx.x;
  if constexpr (P::kSpills) row.team.join_cluster();

  typename Row::Chunk values;
  Stats own = row.measure(0, values), stats = own;
  for (int chunk = 0; chunk < waiting; ++chunk) {
    maxima[chunk * blockDim.x] = own.max;
    SOFTFUSE_UNROLL
    for (int v = 0; v < P::kVectors; ++v)
      vectors[(chunk * P::kVectors + v) * blockDim.x] = values.vector(v, [](float x) { return x; });
    own = row.measure(chunk + 1, values);
    stats.merge(own);
  }

  stats = row.team.merge_in_block(stats, boards);
  if constexpr (P::kSpills) stats = row.team.merge_in_cluster(stats, boards + p.block_board, row.part);
  stats = row.close(stats);

  row.write(waiting, values, own.max, stats);
  for (int chunk = 0; chunk < waiting; ++chunk) {
    const Normalizer<P::kLog> normalize(maxima[chunk * blockDim.x], stats);
    row.write(chunk, [&](int v) {
      Vector vector = vectors[(chunk * P::kVectors + v) * blockDim.x];
      SOFTFUSE_UNROLL
      for (int i = 0; i < (P::kWidth + 1) / 2; ++i) vector.set(i, normalize.template packed<typename P::Out>(vector.pair(i)));
      return vector;
    });
  }
}

// `split`, first launch: each part leaves its stats in the workspace.
template <class P>
SOFTFUSE_DEVICE void measure_parts(const P& p) {
  await_earlier_kernels();
  const LongRow<P> row{p};
  RowChunk<P> values;
  Stats stats = Stats::empty();
  for (int chunk = 0; chunk < p.chunks; ++chunk) stats.merge(row.measure(chunk, values));
  stats = row.team.merge_in_block(stats, reinterpret_cast<Stats*>(shared_memory()));
  if (row.place.real && row.team.lane == 0) row.partials()[row.part] = stats;
}

// `split`, second launch: reads the row again, from L2 where it fits.
template <class P>
SOFTFUSE_DEVICE void write_parts(const P& p) {
  await_earlier_kernels();
  const LongRow<P> row{p};
  const Stats whole = row.close(row.team.gather(row.partials(), p.parts.value, 1));
  RowChunk<P> values;
  for (int chunk = p.chunks - 1; chunk >= 0; --chunk) {
    const Stats own = row.measure(chunk, values);
    row.write(chunk, values, own.max, whole);
  }
}

}  // namespace softfuse
