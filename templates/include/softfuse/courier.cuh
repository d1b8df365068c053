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

template <class P>
using OutStore = TileStore<P, P::kOut.access, P::kOut.box_bytes, P::kColumns, kTileRows, P::kMostPadding>;

template <class P>
SOFTFUSE_DEVICE OutStore<P> out_store(const P& p, char* buffer) {
  return {p, p.out, map_address(p.out_map), p.n, buffer};
}

// What a strategy knows about the warp it runs in.
template <class P, class Order>
struct Warp {
  const P& p;
  const Order& order;
  int first_row;  // in the tile
  Handover<P>& handover;
  OutStore<P> store;
  int phase = 0;

  SOFTFUSE_DEVICE Corner strip(int j) const {
    Corner corner = order.tile(j);
    corner.row += first_row;
    return corner;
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
  OutStore<P> store;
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
      store.fence();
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
