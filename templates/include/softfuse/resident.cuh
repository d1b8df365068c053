// `resident`: a whole row fits one tile, so the softmax finishes in registers.
#pragma once

#include "matmul_softmax.cuh"

namespace softfuse {

template <class P>
struct Resident {
  struct Order : Runs<P> {
    SOFTFUSE_DEVICE Order(const P& p) : Runs<P>(p, blockIdx.x / P::kCluster, 0) {}
  };

  Warp<P, Order>& warp;

  template <class Strip>
  SOFTFUSE_DEVICE void take(int j, Strip& x) {
    float top[2] = {minus_infinity(), minus_infinity()};
    Stats own[2];
    x.raise_to_max(top);
    warp.exponentiate(x, top, own);
    const Corner strip = warp.strip(j);
    Normalizer<P::kLog> normalize[2];
    close_strip(warp.p, strip, own, normalize);
    warp.write(j, [&](int i) { return x.template pair<typename P::Out>(i, normalize); });
  }

  SOFTFUSE_DEVICE void finish(int) {}
};

}  // namespace softfuse
