// The two ends of a tile's handover: the warps that compute it, and the courier warp that stores it.
//
// They meet twice for each tile: when the courier's buffer is ready for it, and when it is staged there.
// Both sides wait at both meetings, since racecheck sees no order behind a warp that only arrives and exits.
#pragma once

#include "matmul_softmax.cuh"
#include "tile_store.cuh"

namespace softfuse {

template <class P>
using OutStore = TileStore<P, P::kOut.access, P::kOut.box_bytes, P::kColumns, kTileRows, P::kMostPadding>;

template <class P>
SOFTFUSE_DEVICE OutStore<P> out_store(const P& p, char* buffer) {
  return {p, p.out, map_address(p.out_map), p.n, buffer};
}

template <class P>
struct Outlet {
  OutStore<P> store;
  const int& lead;  // from the courier: the misalignment of the tile's corner

  template <class Own, class Pairs>
  SOFTFUSE_DEVICE void write(const Own& warp, Corner, bool has_rows, Pairs pair) const {
    BufferReady{warp.group}.await();
    if (has_rows) store.stage(warp.first_row, lead, pair);
    TileStaged{warp.group}.await();
  }
};

// There is a courier, with a buffer, for each warpgroup, or one for all.
template <class P, class Order>
SOFTFUSE_DEVICE void deliver(const Order& order, int first, const OutStore<P>& store, int& lead) {
  for (int j = first; j < order.count(); j += P::kCouriers) {
    if (!order.writes(j)) continue;
    const int group = unsigned(j) % P::kGroups;
    const auto address = store.address(order.tile(j));
    if (store.kShifted && lane() == 0) lead = misalignment(address.corner);
    store.drain();
    BufferReady{group}.await();
    TileStaged{group}.await();
    store.fence();
    store.send(address);
  }
  store.drain();
}

}  // namespace softfuse
