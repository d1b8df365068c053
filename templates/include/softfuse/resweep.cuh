// `resweep`: the logits are computed twice. One sweep along the rows finds their max and sum, and
// the next writes the results. A band has a tile for each warpgroup, and they share B.
#pragma once

#include "matmul_softmax.cuh"

namespace softfuse {

template <class P>
struct Resweep {
  struct Order : Runs<P> {
    SOFTFUSE_DEVICE Order(const P& p) : Runs<P>(p, blockIdx.x, 0) {}

    SOFTFUSE_DEVICE int count() const { return this->bands * 2 * this->p.tiles.value * P::kGroups; }
    SOFTFUSE_DEVICE int sweep(int j) const { return this->p.tiles.quotient(j / P::kGroups); }
    SOFTFUSE_DEVICE bool writes(int j) const { return sweep(j) % 2; }

    SOFTFUSE_DEVICE Corner tile(int j) const {
      return this->corner(j, this->first_band + sweep(j) / 2, this->p.tiles.remainder(j / P::kGroups));
    }

    // In a ring of whole rotations, a stage meets the same warpgroup on every lap. Tiles are
    // skipped from the right, so one to the left in the same sweep has been loaded.
    SOFTFUSE_DEVICE bool a_in_ring(int j, int stages) const {
      constexpr int kRotation = P::kGroups * P::kHeldStages;
      return stages % kRotation == 0 && this->p.tiles.remainder(j / P::kGroups) >= stages / kRotation;
    }
  };

  Warp<P, Order>& warp;
  float top[2];
  Stats seen[2];
  Normalizer<P::kLog> normalize[2];

  template <class Strip>
  SOFTFUSE_DEVICE void take(int j, Strip& x) {
    const Corner strip = warp.strip(j);
    const bool writes = warp.order.writes(j);
    Stats own[2];
    if (strip.column == 0 && writes) close_strip(warp.p, strip, seen, normalize);
    if (strip.column == 0 && !writes) top[0] = top[1] = minus_infinity(), seen[0] = seen[1] = Stats::empty();
    if (writes) {
      warp.exponentiate(x, top, own);
      warp.write(j, [&](int i) { return x.template pair<typename P::Out>(i, normalize); });
    } else {
      x.raise_to_max(top);
      warp.exponentiate(x, top, own);
      SOFTFUSE_UNROLL
      for (int r = 0; r < 2; ++r) seen[r].merge(own[r]);
    }
  }

  SOFTFUSE_DEVICE void finish(int) {}
};

}  // namespace softfuse
