// Attention: the softmax epilogue with a second product behind it.
//
// A block takes a band of one head's queries, in p.passes passes of 16 for each warp. Apart
// from the keys and values, each warp fetches and stores its own strip. Blocks are small and
// several share an SM, so one's arithmetic hides another's waits.
#pragma once

#include "key_ring.cuh"
#include "strip_logits.cuh"
#include "tile_store.cuh"

namespace softfuse {

template <class P>
struct AttentionMemory {
  static constexpr int kWarps = P::kWarps;
  // Swizzled boxes need 1024-byte alignment, so each kind of buffer starts on such a boundary.
  static constexpr int after(int start, Staging staging) {
    return start + (kWarps * staging.buffer_bytes + 1023) / 1024 * 1024;
  }
  static constexpr int kProbsStart = after(0, P::kQuery), kBiasStart = after(kProbsStart, P::kProbs);
  static constexpr int kMaskStart = after(kBiasStart, P::kBias);

  typename KeyRing<P>::Stages stages;
  char buffers[after(kMaskStart, P::kMask)];
  typename KeyRing<P>::Signals signals;
  TransferBarrier query_arrived[kWarps], bias_arrived[kWarps], mask_arrived[kWarps];

  SOFTFUSE_DEVICE char* query(int warp) { return buffers + warp * P::kQuery.buffer_bytes; }
  SOFTFUSE_DEVICE char* probs(int warp) { return buffers + kProbsStart + warp * P::kProbs.buffer_bytes; }
  SOFTFUSE_DEVICE char* bias(int warp) { return buffers + kBiasStart + warp * P::kBias.buffer_bytes; }
  SOFTFUSE_DEVICE char* mask(int warp) { return buffers + kMaskStart + warp * P::kMask.buffer_bytes; }

  // Each warp sets up its own barriers, and some of the block's.
  SOFTFUSE_DEVICE void init(const P& p, int warp) {
    if (cute::elect_one_sync()) {
      query_arrived[warp].init(1);
      if constexpr (P::kBiased) bias_arrived[warp].init(1);
      if constexpr (P::kMasked) mask_arrived[warp].init(1);
      if (warp == 0) signals.init();
      if (warp == 1) prefetch(p.key_map), prefetch(p.query_map);
      if (warp == 2) prefetch(p.bias_map), prefetch(p.value_map);
      if (warp == 3) prefetch(p.out_map);
    }
    cutlass::arch::fence_barrier_init();
    __syncwarp();
  }

  // With a single pass, the output leaves through the queries' buffer.
  SOFTFUSE_DEVICE char* out(int warp, int passes) {
    static_assert(P::kOut.buffer_bytes <= P::kQuery.buffer_bytes);
    return passes == 1 ? query(warp) : reinterpret_cast<char*>(this) + P::kSharedBytes + warp * P::kOut.buffer_bytes;
  }
};

// The first key that is hidden from all of the rows [begin, end).
template <class P>
SOFTFUSE_DEVICE int visible_keys(const P& p, int flat_batch, int begin, int end) {
  if (!rows_end_early(p)) return p.n;
  const Batch batch(p, flat_batch);
  int most = 0;
  _Pragma("unroll 1")
  for (int row = p.lengths.row_stride ? begin + lane() : end - 1; row < end; row += 32)
    most = max(most, visible_end(p, batch, row));
  return __reduce_max_sync(kAllLanes, most);
}

// A weight of 0 does not hide a NaN, so the whole block makes zeros of a tile's values from key `first` on.
template <class P>
SOFTFUSE_DEVICE void clear_values(const KeyRing<P>& ring, int tile, int first) {
  if (const int kept = first - tile * P::kColumns; kept < P::kColumns) ring.clear_values(tile, max(kept, 0));
}

// One warp's pass: its strip of queries through every tile of keys.
template <class P>
struct Pass {
  using T = typename P::Operand;
  using Ring = KeyRing<P>;

  const P& p;
  const Ring& ring;
  StripLogits<P>& logits;
  Corner strip;
  int next_row;  // of the next pass, or -1
  Pair<T> query[P::kDepth / 4];
  float top[2] = {minus_infinity(), minus_infinity()};
  Stats seen[2] = {Stats::empty(), Stats::empty()};
  Fragment<P::kDepth, false> output;  // relative to seen.max
  Normalizer<false> normalize[2];

  SOFTFUSE_DEVICE void attend(int clear_from) {
    if constexpr (P::kStages > 1) output.clear();
    _Pragma("unroll 1")
    for (int tile = 0; tile < ring.tiles; ++tile) {
      Pair<T> weights[FragmentOf<P>::kPairs];
      const float before[2] = {seen[0].max, seen[1].max};
      with_logits(0, tile, [&](auto& x) {
        Stats own[2];
        x.raise_to_max(top);
        x.exponentiate(top, own);
        SOFTFUSE_UNROLL
        for (int r = 0; r < 2; ++r) P::kStages > 1 ? seen[r].merge(own[r]) : void(seen[r] = own[r]);
        SOFTFUSE_UNROLL
        for (int i = 0; i < FragmentOf<P>::kPairs; ++i) weights[i] = x.template pair<T>(i);
      });
      if (tile > 0 && __any_sync(kAllLanes, before[0] != seen[0].max || before[1] != seen[1].max)) {
        const float fade[2] = {exp_below(before[0], seen[0].max), exp_below(before[1], seen[1].max)};
        output.each([&](float& value, int r, int) { value *= fade[r]; });
      }
      if constexpr (P::kStages > 1) clear_values(ring, tile, clear_from);
      ring.await_values(tile);
      ring.mix(tile, weights, output, P::kStages > 1);
      ring.release(tile);
    }
    close_strip(p, strip, seen, normalize);
  }

  // Now that the rows' stats are known, a second sweep computes the logits again and writes each probability once.
  template <class Store>
  SOFTFUSE_DEVICE void write_probs(const Store& store) {
    _Pragma("unroll 1")
    for (int tile = 0; tile < ring.tiles; ++tile) {
      with_logits(1, tile, [&](auto& x) {
        Stats own[2];
        x.exponentiate(top, own);
        if (strip.row < p.m)
          store.write({strip.batch, strip.row, tile * P::kColumns},
                      [&](int i) { return x.template pair<T>(i, normalize); });
      });
      ring.release(ring.step(1, tile));
    }
  }

 private:
  template <class Use>
  SOFTFUSE_DEVICE void with_logits(int sweep, int tile, Use use) {
    FragmentOf<P> x;
    ring.score(ring.step(sweep, tile), query, x);
    const auto hand_over = [&](auto& values) {
      const int row = sweep + 1 == Ring::kSweeps ? next_row : strip.row;
      if (tile + 1 < ring.tiles) logits.prepare_right({strip.batch, strip.row, (tile + 1) * P::kColumns});
      else if (row >= 0) logits.prepare({strip.batch, row, 0});
      use(values);
    };
    if (logits.sight.blank()) {
      Blank<false> blank;
      hand_over(blank);
    } else {
      logits.apply({strip.batch, strip.row, tile * P::kColumns}, x);
      hand_over(x);
    }
  }
};

template <class P>
SOFTFUSE_DEVICE void attention(const P& p) {
  using T = typename P::Operand;
  using OutStore = TileStore<P, P::kOut.access, P::kOut.box_bytes, P::kDepth, kStripRows>;
  using ProbsStore = TileStore<P, P::kProbs.access, P::kProbs.box_bytes, P::kColumns, kStripRows>;
  constexpr int kPassRows = P::kWarps * kStripRows;
  constexpr bool kWritesProbs = KeyRing<P>::kSweeps == 2;
  static_assert(sizeof(AttentionMemory<P>) <= P::kSharedBytes, "AttentionConfig.shared_bytes is out of step");
  extern __shared__ __align__(1024) char memory[];
  auto& shared = as<AttentionMemory<P>>(memory);
  const int warp = warp_in_block();
  if constexpr (!P::kPortable) shared.init(p, warp);

  // Under `causal` the last bands are the longest, so they go first.
  const int batch = p.bands_per_batch.quotient(blockIdx.x);
  const int begin = (p.bands_per_batch.value - 1 - p.bands_per_batch.remainder(blockIdx.x)) * p.passes * kPassRows;
  const int end = opaque(min(p.m, begin + p.passes * kPassRows));
  Corner strip = {batch, begin + warp * kStripRows, 0};
  typename KeyRing<P>::Queries queries(p, shared.query(warp), &shared.query_arrived[warp]);
  KeyRing<P> ring{{p, batch, 1}, shared.stages, shared.signals};
  await_earlier_kernels();

  // A block's life is short, so its first loads wait for nothing, not even for `lengths`.
  ring.start(warp, 0, 1);
  queries.fetch(strip);
  StripLogits<P> logits(p, shared.bias(warp), &shared.bias_arrived[warp], shared.mask(warp),
                        &shared.mask_arrived[warp]);
  logits.prepare(strip);
  const int keys = visible_keys(p, batch, begin, end);
  if constexpr (P::kStages > 1) ring.tiles = (max(kWritesProbs ? p.n : keys, 1) - 1) / P::kColumns + 1;
  ring.start(warp, 1, ring.tiles);
  __syncthreads();
  const OutStore out{p, p.out, map_address(p.out_map), p.value_depth, shared.out(warp, p.passes)};

  constexpr int kNever = 0x7fffffff;
  int clear_from = p.lengths.data && keys < p.n ? keys : kNever;
  if constexpr (P::kStages == 1) clear_values(ring, 0, clear_from);
  for (; strip.row >= 0; clear_from = kNever) {
    const int first_in_step = strip.row & -(KeyRing<P>::kWarpsInStep * kStripRows);  // a power of two
    const int next_row = first_in_step + kPassRows < end ? strip.row + kPassRows : -1;
    Pass<P> pass{p, ring, logits, strip, next_row};
    queries.read(strip, pass.query);
    if (next_row >= 0) queries.fetch({batch, next_row, 0});
    pass.attend(clear_from);
    if constexpr (kWritesProbs)
      pass.write_probs(ProbsStore{p, p.probs, map_address(p.probs_map), p.n, shared.probs(warp)});
    // Last, since `out` may be the bias.
    if (strip.row < p.m) out.write(strip, [&](int i) { return pass.output.template pair<T>(i, pass.normalize); });
    strip.row = next_row;
  }
  out.drain();
}

}  // namespace softfuse
