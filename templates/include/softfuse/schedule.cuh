// Which tiles a block computes, and in what order. Its warpgroups take them in rotation.
//
// A band is the rows that a cluster works on together. Bands are numbered through all batches.
#pragma once

#include "fragment.cuh"

namespace softfuse {

// Whether `causal` or `lengths` hides a whole tile. Tiles that share stages give the same answer.
template <class P>
SOFTFUSE_DEVICE bool wholly_hidden(const P& p, Corner tile) {
  if (p.lengths.row_stride || !rows_end_early(p)) return false;
  const int last_row = min(tile.row | (P::kCluster * P::kAbreast * kTileRows - 1), p.m - 1);
  return visible_end(p, Batch(p, tile.batch), last_row) <= tile.column;
}

template <class P>
struct Schedule {
  const P& p;
  int cluster = blockIdx.x / P::kCluster;

  // Tile j's share of a band. The block has P::kStacked tiles of it, which follow each other.
  SOFTFUSE_DEVICE Corner corner(int j, int band, int column_tile) const {
    const int place = blockIdx.x % P::kCluster * P::kStacked + unsigned(j) % P::kStacked;
    const int row = (p.bands_per_batch.remainder(band) * P::kCluster * P::kStacked + place) * kTileRows;
    return {p.bands_per_batch.quotient(band), row, column_tile * P::kColumns};
  }

  SOFTFUSE_DEVICE bool writes(int) const { return true; }

  // Whether tile j finds its A in the ring, left there by an earlier tile.
  SOFTFUSE_DEVICE bool a_in_ring(int, int) const { return false; }
};

// Teams of `width` clusters share the bands out in runs, so that consecutive tiles use the same B.
template <class P>
struct Runs : Schedule<P> {
  int team, member, first_band, bands;

  SOFTFUSE_DEVICE Runs(const P& p, int team, int member) : Schedule<P>{p}, team(team), member(member) {
    first_band = team * p.run_length + min(team, p.longer_runs);
    bands = p.run_length + (team < p.longer_runs);
  }

  SOFTFUSE_DEVICE int count() const { return bands * P::kStacked; }
  SOFTFUSE_DEVICE Corner tile(int j) const { return this->corner(j, first_band + unsigned(j) / P::kStacked, member); }
};

}  // namespace softfuse
