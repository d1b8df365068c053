// `resident`: a whole row fits one tile, so the softmax finishes in registers.
#pragma once

#include "matmul_softmax.cuh"

namespace softfuse {

template <class P>
struct Resident : OptionalSteps {
  struct Order : Runs<P> {
    SOFTFUSE_DEVICE Order(const P& p) : Runs<P>(p, blockIdx.x / P::kCluster, 0) {}
  };

  Warp<P, Order>& warp;

  template <class Strip>
  SOFTFUSE_DEVICE void take(int j, Strip& x) {
    Stats own[2];
    warp.exponentiate_alone(x, own);
    const Corner strip = warp.strip(j);
    Normalizer<P::kLog> normalize[2];
    close_strip(warp.p, strip, own, normalize);
    warp.write(strip.row < warp.p.m, [&](int i) { return x.template pair<typename P::Out>(i, normalize); });
  }
};

}  // namespace softfuse
