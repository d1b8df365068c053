// The two ends of a tile's handover: the warps that compute it, and the courier warp that stores it.
//
// They alternate strictly. The courier says `ready` when its buffer is free for a warpgroup's next
// tile, and the warpgroup says `staged` when the tile is in it.
#pragma once

#include "tile_store.cuh"

namespace softfuse {

constexpr int kTileMessageBytes = kTileRows * sizeof(Stats);

// One for each warpgroup.
template <class P>
struct Handover {
  cutlass::arch::ClusterBarrier ready, staged;
  Normalizer<P::kLog> normalize[32][2];  // from `exchange`, for each quad's two rows
  int lead;

  SOFTFUSE_DEVICE void init() { ready.init(1), staged.init(4); }
};

// close_row for `row` of a tile and the one 8 below. The first column tile reports the logsumexp.
template <class P>
SOFTFUSE_DEVICE void close_rows(const P& p, Corner tile, int row, Stats (&whole)[2], bool reports) {
  SOFTFUSE_UNROLL
  for (int r = 0; r < 2; ++r)
    whole[r] = close_row(p, tile.batch, tile.row + row + 8 * r, whole[r], reports && tile.column == 0);
}

// What a strategy knows about the warp it runs in.
template <class P, class Order>
struct Warp {
  const P& p;
  const Order& order;
  int first_row;  // in the tile
  Handover<P>& handover;
  TileStore<P> store;
  int phase = 0;

  SOFTFUSE_DEVICE Corner strip(int j) const {
    Corner corner = order.tile(j);
    corner.row += first_row;
    return corner;
  }

  // The normalizers of the thread's rows, whose values are relative to the whole row's max.
  SOFTFUSE_DEVICE void close(Corner strip, const Stats (&own)[2], Normalizer<P::kLog> (&normalize)[2]) const {
    Stats whole[2] = {own[0], own[1]};
    if (has_row_arguments(p)) close_rows(p, strip, row_in_strip(0), whole, leads_quad());
    SOFTFUSE_UNROLL
    for (int r = 0; r < 2; ++r) normalize[r] = {own[r].max, whole[r]};
  }

  SOFTFUSE_DEVICE void await_buffer() {
    handover.ready.wait(phase);
    phase ^= 1;
  }

  SOFTFUSE_DEVICE void signal() const {
    __syncwarp();
    if (lane() == 0) handover.staged.arrive();
  }

  template <class Pairs>
  SOFTFUSE_DEVICE void stage(bool has_rows, Pairs pair) const {
    if (has_rows) store.stage(first_row, handover.lead, pair);
    signal();
  }

  // pair(i) gives the thread's pair i.
  template <class Pairs>
  SOFTFUSE_DEVICE void write(Corner strip, Pairs pair) {
    await_buffer();
    stage(strip.row < p.m, pair);
  }
};

// There is a courier, with a buffer, for each warpgroup, or one for all.
template <class P>
struct Courier {
  Handover<P>* handovers;
  TileStore<P> store;
  char* inbox;  // for `exchange`
  unsigned phases = 0;

  SOFTFUSE_DEVICE Handover<P>& handover(unsigned j) const { return handovers[j % P::kGroups]; }

  SOFTFUSE_DEVICE void await_signal(unsigned j) {
    handover(j).staged.wait(phases >> j % P::kGroups & 1);
    phases ^= 1 << j % P::kGroups;
  }

  template <class Strategy, class Order>
  SOFTFUSE_DEVICE void deliver(const Order& order, int first) {
    for (int j = first; j < order.count(); j += P::kCouriers) {
      if (!order.writes(j)) continue;
      const auto address = store.address(order.tile(j));
      if (store.kShifted && lane() == 0) handover(j).lead = misalignment(address.corner);
      Strategy::brief(*this, order, j);
      store.drain();
      if (lane() == 0) handover(j).ready.arrive();
      await_signal(j);
      if (j + P::kCouriers < order.count()) Strategy::anticipate(*this, order, j + P::kCouriers);
      store.send(address);
    }
    store.drain();
  }
};

// The steps that only some strategies have. See matmul_softmax.cuh.
struct OptionalSteps {
  template <class... Ignored>
  static SOFTFUSE_DEVICE void brief(const Ignored&...) {}
  template <class... Ignored>
  static SOFTFUSE_DEVICE void anticipate(const Ignored&...) {}
  SOFTFUSE_DEVICE void finish() {}
};

}  // namespace softfuse
