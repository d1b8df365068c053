// `two_pass`: tiles store provisional values and their rows' stats, and normalize.cuh finishes.
#pragma once

#include "matmul_softmax.cuh"
#include "normalize.cuh"

namespace softfuse {

template <class P>
struct TwoPass {
  // Clusters take tiles in rotation, column by column through a panel of bands. The panel's A
  // stays in L2, and B is read from memory once per panel.
  struct Order : Schedule<P> {
    SOFTFUSE_DEVICE Order(const P& p) : Schedule<P>{p} {}

    SOFTFUSE_DEVICE int count() const {
      const P& p = this->p;
      return ((p.bands * p.tiles.value - 1 - this->cluster) / int(gridDim.x / P::kCluster) + 1) * P::kStacked;
    }

    SOFTFUSE_DEVICE Corner tile(int j) const {
      const P& p = this->p;
      const int item = this->cluster + j / P::kStacked * (gridDim.x / P::kCluster),
                within = p.panel_tiles.remainder(item);
      const int first = p.panel_tiles.quotient(item) * p.panel.value;
      const Divisor& height = p.bands - first >= p.panel.value ? p.panel : p.last_panel;
      return this->corner(j, first + height.remainder(within), height.quotient(within));
    }
  };

  Warp<P, Order>& warp;

  template <class Strip>
  SOFTFUSE_DEVICE void take(int j, Strip& x) {
    const P& p = warp.p;
    float top[2] = {minus_infinity(), minus_infinity()};
    Stats own[2];
    x.raise_to_max(top);
    warp.exponentiate(x, top, own);
    const Corner strip = warp.strip(j);
    SOFTFUSE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = strip.row + row_in_strip(r);
      if (leads_quad() && row < p.m) row_partials(p, strip.batch, row)[strip.column / P::kColumns] = own[r];
    }
    warp.write(j, [&](int i) { return x.template pair<typename P::Out>(i); });
  }

  SOFTFUSE_DEVICE void finish(int) {}
};

}  // namespace softfuse
