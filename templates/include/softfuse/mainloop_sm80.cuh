// The portable mainloop: the whole block fetches one stage while it multiplies the other.
//
// The warpgroups' tiles lie one above the other, and share B. Where a tile takes one or two stages,
// B stays in them for as long as the following tiles use it.
#pragma once

#include "schedule.cuh"
#include "warp_product.cuh"

namespace softfuse {

template <class P, class Order>
struct Mainloop {
  using T = typename P::Operand;
  static constexpr int kDepth = 128 / sizeof(Bits<T>), kThreads = 128 * P::kGroups;

  struct Stages {
    OperandTile<T, P::kGroups * kTileRows, kDepth, P::kAKMajor> a[2];
    OperandTile<T, P::kColumns, kDepth, P::kBKMajor> b[2];
  };

  SOFTFUSE_DEVICE Mainloop(const P& p, const Order& order, Stages& stages, int warp)
      : p(p), order(order), stages(stages), warp(warp) {
    if (seek(0)) fetch(0);
  }

  SOFTFUSE_DEVICE bool begin_tile(int j) const { return j - warp / 4 == fetched; }

  // Its waits also complete the bias and the mask that were fetched before it.
  template <class Meanwhile>
  SOFTFUSE_DEVICE void multiply(FragmentOf<P>& x, Meanwhile meanwhile) {
    x.clear();
    _Pragma("unroll 1")
    for (int step = 1; step <= p.k_stages; ++step) {
      await_block_copies();
      const int full = stage;
      stage ^= 1;
      if (step < p.k_stages || seek(fetched + P::kGroups)) fetch(step < p.k_stages ? step : 0);
      Pair<T> left[kDepth / 4];
      stages.a[full].read_strip(warp * kStripRows, left);
      add_product<P>(left, stages.b[full], x.value);
    }
    meanwhile();
  }

 private:
  const P& p;
  const Order& order;
  Stages& stages;
  int warp;
  int fetched, stage = 0;  // the tile that is being fetched, and where to
  Corner tile = {-1, 0, 0};
  int stages_with_b;

  // Moves on to the first tile from j on that is not wholly hidden. Returns whether there is one.
  SOFTFUSE_DEVICE bool seek(int j) {
    for (fetched = j; fetched < order.count(); fetched += P::kGroups) {
      const Corner next = order.tile(fetched);
      if (wholly_hidden(p, next)) continue;
      if (next.batch != tile.batch || next.column != tile.column) stages_with_b = 0;
      tile = next;
      return true;
    }
    return false;
  }

  SOFTFUSE_DEVICE void fetch(int step) {
    const Batch batch(p, tile.batch);
    const int k = step * kDepth;
    stages.a[stage].template fetch<kThreads>(p.a, p.a.at(batch, tile.row, k), p.m - tile.row, p.k - k);
    if (stages_with_b == 2) return;
    stages.b[stage].template fetch<kThreads>(p.b, p.b.at(batch, tile.column, k), p.n - tile.column, p.k - k);
    stages_with_b += p.k_stages <= 2;
  }
};

}  // namespace softfuse
