// The two ends of a tile's handover: the warps that compute it, and the courier warp that stores it.
#pragma once

#include "matmul_softmax.cuh"
#include "tile_store.cuh"

namespace softfuse {

template <class P>
using OutStore = TileStore<P, P::kOut.access, P::kOut.box_bytes, P::kColumns, kTileRows, P::kMostPadding>;

// A warpgroup and its courier meet twice for each tile, so each meeting is always the same phase of their barrier.
template <class P>
struct Handover {
  static constexpr int kThreads = 128 + 32;
  // racecheck cannot follow a hardware barrier among some of a block's warps. That matters where the
  // courier itself reads the buffer.
  static constexpr bool kInHardware = P::kOut.access == Access::kBoxes;

  cutlass::arch::ClusterBarrier barriers[P::kGroups];

  SOFTFUSE_DEVICE void init(int group) {
    if constexpr (!kInHardware) barriers[group].init(kThreads);
  }

  template <Event kEvent>
  SOFTFUSE_DEVICE void meet(int group) {
    if constexpr (kInHardware) Signal<kEvent, kThreads>{group}.await();
    else barriers[group].arrive(), barriers[group].wait(kEvent == Event::kTileStaged);
  }
};

template <class P>
struct Outlet {
  OutStore<P> store;
  Handover<P>& handover;
  int& lead;  // from the courier: the misalignment of the tile's corner

  template <class Own, class Pairs>
  SOFTFUSE_DEVICE void write(const Own& warp, Corner, bool has_rows, Pairs pair) const {
    handover.template meet<Event::kBufferReady>(warp.group);
    if (has_rows) store.stage(warp.first_row, lead, pair);
    handover.template meet<Event::kTileStaged>(warp.group);
  }
};

// There is a courier, with a buffer, for each warpgroup, or one for all.
template <class P, class Order>
SOFTFUSE_DEVICE void deliver(const Order& order, int first, const Outlet<P>& outlet) {
  const auto& [store, handover, lead] = outlet;
  for (int j = first; j < order.count(); j += P::kCouriers) {
    if (!order.writes(j)) continue;
    const int group = unsigned(j) % P::kGroups;
    const auto address = store.address(order.tile(j));
    if (store.kShifted && lane() == 0) lead = misalignment(address.corner);
    store.drain();
    handover.template meet<Event::kBufferReady>(group);
    handover.template meet<Event::kTileStaged>(group);
    store.fence();
    store.send(address);
  }
  store.drain();
}

}  // namespace softfuse
