// The portable GEMM + softmax block. Every warp loads operands, multiplies, and stores its own strips.
// Several blocks share an SM, so one's arithmetic hides another's waits.
#pragma once

#include "mainloop_sm80.cuh"
#include "matmul_softmax.cuh"
#include "tile_store.cuh"

namespace softfuse {

template <class P>
struct Outlet {
  TileStore<P, P::kOut.access, 0, P::kColumns, kStripRows, P::kMostPadding> store;

  template <class Own, class Pairs>
  SOFTFUSE_DEVICE void write(const Own&, Corner strip, bool has_rows, Pairs pair) const {
    if (has_rows) store.write(strip, pair);
  }
};

template <class Strategy, class P>
SOFTFUSE_DEVICE void matmul_softmax(const P& p) {
  using Order = typename Strategy::Order;
  using Loop = Mainloop<P, Order>;
  constexpr int kWarpBytes = P::kOut.buffer_bytes + P::kBias.buffer_bytes + P::kMask.buffer_bytes;
  static_assert(sizeof(typename Loop::Stages) + 4 * P::kGroups * kWarpBytes <= P::kSharedBytes,
                "PortableConfig.shared_bytes is out of step");
  extern __shared__ __align__(16) char memory[];
  const int index = warp_in_block();
  char* const out = memory + sizeof(typename Loop::Stages) + index * kWarpBytes;
  char* const bias = out + P::kOut.buffer_bytes;
  await_earlier_kernels();

  const Order order(p);
  Loop mainloop(p, order, as<typename Loop::Stages>(memory), index);
  Warp<P, Order> warp{p, order, {{p, p.out, nullptr, p.n, out}}, index};
  StripLogits<P> logits(p, bias, nullptr, bias + P::kBias.buffer_bytes, nullptr);
  compute_tiles<Strategy>(warp, mainloop, logits);
}

}  // namespace softfuse
