// Attention's portable mainloop. The block's warps go in step, and all of them fetch.
// Each wait also completes the bias and the mask that were fetched before it.
#pragma once

#include "key_ring.cuh"
#include "warp_product.cuh"

namespace softfuse {

template <class P>
struct KeyRing : KeySteps<P> {
  using T = typename P::Operand;
  static constexpr int kStages = P::kStages, kWarpsInStep = P::kWarps, kThreads = 32 * P::kWarps;

  struct Stages {
    OperandTile<T, P::kColumns, P::kDepth, true> keys[kStages];
    OperandTile<T, P::kDepth, P::kColumns, false> values[kStages];
  };

  struct Signals {};

  // A warp's strip of them.
  struct Queries {
    using Tile = OperandTile<T, kStripRows, P::kDepth, true>;
    static_assert(sizeof(Tile) <= P::kQuery.buffer_bytes);

    const P& p;
    char* buffer;

    SOFTFUSE_DEVICE Queries(const P& p, char* buffer, void*) : p(p), buffer(buffer) {}

    SOFTFUSE_DEVICE void fetch(Corner strip) const {
      __syncwarp();
      as<Tile>(buffer).template fetch<32>(p.query, p.query.at(Batch(p, strip.batch), strip.row), p.m - strip.row, p.k);
    }

    SOFTFUSE_DEVICE void read(Corner, Pair<T> (&pairs)[P::kDepth / 4]) const {
      await_block_copies();
      as<Tile>(buffer).read_strip(0, pairs);
    }
  };

  Stages& stages;
  Signals& signals;

  // Starts the steps in [begin, end) that have a stage.
  SOFTFUSE_DEVICE void start(int, int begin, int end) const {
    for (int step = begin; step < min(end, kStages); ++step) load(step);
  }

  SOFTFUSE_DEVICE void score(unsigned step, Pair<T> (&query)[P::kDepth / 4], FragmentOf<P>& x) const {
    x.clear();
    add_product<P>(query, stages.keys[step % kStages], x.value);
  }

  SOFTFUSE_DEVICE void await_values(unsigned) const {}

  SOFTFUSE_DEVICE void clear_values(unsigned step, int first_key) const {
    await_block_copies();
    auto& lines = stages.values[step % kStages].lines;
    constexpr int kUnits = sizeof(lines[0]) / 16;
    for (int unit = first_key * kUnits + threadIdx.x; unit < P::kColumns * kUnits; unit += kThreads)
      reinterpret_cast<uint4*>(lines)[unit] = {};
    __syncthreads();
  }

  SOFTFUSE_DEVICE void mix(unsigned step, Pair<T> (&weights)[P::kColumns / 4], Fragment<P::kDepth, false>& output,
                           bool adds) const {
    if (!adds) output.clear();
    add_product<P>(weights, stages.values[step % kStages], output.value);
  }

  SOFTFUSE_DEVICE void release(unsigned step) const {
    if constexpr (kStages * KeySteps<P>::kSweeps > 1) await_block_copies();
    if (this->refills(step)) load(step + kStages);
  }

 private:
  SOFTFUSE_DEVICE void load(unsigned step) const {
    const P& p = this->p;
    const Batch place(p, this->batch);
    const int first = this->first_key(step), keys = p.n - first;
    stages.keys[step % kStages].template fetch<kThreads>(p.key, p.key.at(place, first), keys, p.k);
    if (this->has_values(step))
      stages.values[step % kStages].template fetch_lines<kThreads>(p.value.at(place, first), p.value.row_stride, keys,
                                                                   p.value_depth);
  }
};

}  // namespace softfuse
