// What attention's two mainloops have in common: tiles of keys and values pass through a ring of stages.
// Where every tile has a stage, nothing is refilled, and the block can sweep the keys as often as it likes.
#pragma once

#include "view.cuh"

namespace softfuse {

// A step is a tile's turn, counted through the sweeps.
template <class P>
struct KeySteps {
  static constexpr int kSweeps = P::kProbs.access == Access::kNone ? 1 : 2;  // The second has no values.

  const P& p;
  int batch, tiles;

  SOFTFUSE_DEVICE bool holds_all() const { return tiles <= P::kStages; }
  SOFTFUSE_DEVICE unsigned step(int sweep, int tile) const { return holds_all() ? tile : sweep * tiles + tile; }
  SOFTFUSE_DEVICE bool has_values(unsigned step) const { return kSweeps == 1 || step < tiles; }
  SOFTFUSE_DEVICE int first_key(unsigned step) const { return (has_values(step) ? step : step - tiles) * P::kColumns; }
  SOFTFUSE_DEVICE bool refills(unsigned step) const { return !holds_all() && step + P::kStages < kSweeps * tiles; }
};

// key_ring_sm90.cuh and key_ring_sm80.cuh each bring one.
template <class P>
struct KeyRing;

}  // namespace softfuse
