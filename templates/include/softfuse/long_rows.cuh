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
  static constexpr Fit kFit = P::kWhole ? Fit::kWhole : Fit::kAny;
  static constexpr bool kLong = P::kSpills || P::kSplit;

  const P& p;
  RowTeam<P> team{p};
  int part = kLong ? p.parts.remainder(blockIdx.x) : 0;
  RowPlace<P> place{p, (kLong ? p.parts.quotient(blockIdx.x) : blockIdx.x) * p.block_rows.value + team.row};
  int step = p.lanes.value * P::kWidth;
  // Long rows align whole warps to cache lines.
  int lead = P::kWhole ? 0 : misalignment(p.out.at(place.batch, place.row), kLong ? 128 : 16) / sizeof(Bits<Out>);
  int end = place.end(p);
  float scale = read_scale(p);

  // Capped, since the last blocks of a huge row can lie past 2**31. A capped thread has nothing in reach.
  SOFTFUSE_DEVICE int first_column(unsigned chunk) const {
    const unsigned first = (part * p.chunks + chunk) * P::kVectors * step + team.lane * P::kWidth;
    return kLong ? min(1ll * first - lead, 1ll * p.n) : first - lead;
  }

  SOFTFUSE_DEVICE Reach reach(int first, int row_end) const {
    return {step, P::kWhole ? 0 : -first, kLong ? int(min(1ll * row_end - first, 1ll << 30)) : row_end - first};
  }

  template <class Input>
  SOFTFUSE_DEVICE Stats measure(int chunk, Chunk& values, const Input& x) const {
    const int first = first_column(chunk);
    values.load(p, x, place, scale, first, reach(first, end));
    return values.exponentiate();
  }

  SOFTFUSE_DEVICE auto input(int chunk) const {
    return place.template line<typename P::In, kFit>(p.x, first_column(chunk));
  }
  SOFTFUSE_DEVICE Stats measure(int chunk, Chunk& values) const { return measure(chunk, values, input(chunk)); }

  SOFTFUSE_DEVICE Stats close(Stats whole) const { return place.close(p, whole, part == 0 && team.lane == 0); }

  template <class Vectors>
  SOFTFUSE_DEVICE void write(int chunk, Vectors vector) const {
    const int first = first_column(chunk);
    if (place.real) place.template line<Out, kFit>(p.out, first).write(reach(first, p.n), vector);
  }

  SOFTFUSE_DEVICE void write(int chunk, const Chunk& values, float own_max, Stats whole) const {
    const Normalizer<P::kLog> normalize(own_max, whole);
    write(chunk, [&](int v) { return values.vector(v, normalize); });
  }

  // The workspace is [row][part] of Stats.
  SOFTFUSE_DEVICE Stats* partials() const {
    return static_cast<Stats*>(p.workspace) + 1ll * place.flat * p.parts.value;
  }
};

SOFTFUSE_DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

// Where a thread's chunks wait. Shared memory holds the block's and the cluster's boards,
// then [slot][vector][thread] of provisional values, then [chunk][thread] of their max.
template <class P>
struct Slots {
  using Vector = typename RowChunk<P>::Vector;
  const P& p;

  SOFTFUSE_DEVICE Vector* base() const { return reinterpret_cast<Vector*>(shared_memory() + p.board_bytes); }
  SOFTFUSE_DEVICE Vector* first(int chunk) const { return base() + chunk * P::kVectors * blockDim.x + threadIdx.x; }
  SOFTFUSE_DEVICE Vector& vector(int chunk, int v) const { return first(chunk)[v * blockDim.x]; }

  SOFTFUSE_DEVICE float& max(int chunk) const {
    return reinterpret_cast<float*>(base() + p.slots * P::kVectors * blockDim.x)[chunk * blockDim.x + threadIdx.x];
  }

  SOFTFUSE_DEVICE void fetch(const LongRow<P>& row, int chunk) const {
    row.input(chunk).fetch(row.reach(row.first_column(chunk), row.end), first(chunk), blockDim.x);
  }

  SOFTFUSE_DEVICE Line<typename P::In, P::kWidth, P::kVectors, Fit::kShared> fetched(int chunk) const {
    return {reinterpret_cast<char*>(first(chunk)), blockDim.x * 16};
  }
};

// `held`: the parts are a cluster, and the row is read once. A thread keeps its last chunk in registers,
// and the others wait in their slots. With P::kFetches the input arrives in those slots too, all at once.
template <class P>
SOFTFUSE_DEVICE void held_rows(const P& p) {
  await_earlier_kernels();
  const LongRow<P> row{p};
  const Slots<P> slots{p};
  const int waiting = P::kSpills ? p.chunks - 1 : 0;
  if constexpr (P::kSpills) row.team.join_cluster();
  if constexpr (P::kFetches) {
    for (int chunk = 0; chunk < p.chunks; ++chunk) slots.fetch(row, chunk);
    await_async_copies();
  }

  RowChunk<P> values;
  Stats own, stats = Stats::empty();
  for (int chunk = 0;; ++chunk) {
    if constexpr (P::kFetches) own = row.measure(chunk, values, slots.fetched(chunk));
    else own = row.measure(chunk, values);
    if constexpr (P::kSpills) stats.merge(own);
    else stats = own;
    if (chunk == waiting) break;
    slots.max(chunk) = own.max;
    SOFTFUSE_UNROLL
    for (int v = 0; v < P::kVectors; ++v) slots.vector(chunk, v) = values.vector(v, [](float x) { return x; });
  }

  Stats* const boards = reinterpret_cast<Stats*>(shared_memory());
  stats = row.team.merge_in_block(stats, boards);
  if constexpr (P::kSpills) stats = row.team.merge_in_cluster(stats, boards + p.block_board, row.part);
  stats = row.close(stats);

  row.write(waiting, values, own.max, stats);
  for (int chunk = 0; chunk < waiting; ++chunk) {
    const Normalizer<P::kLog> normalize(slots.max(chunk), stats);
    row.write(chunk, [&](int v) {
      auto vector = slots.vector(chunk, v);
      SOFTFUSE_UNROLL
      for (int i = 0; i < (P::kWidth + 1) / 2; ++i)
        vector.set(i, normalize.template packed<typename P::Out>(vector.pair(i)));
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
