// `exchange`: a team of blocks computes a band's tiles side by side. Each warp publishes its strip's
// stats, reads its teammates', and writes the strip once. The launch is cooperative, so every
// teammate is running.
//
// A warp collects a strip's stats only after it has published the next strip's. Meanwhile the
// strip waits in registers, in the output's type. That slack hides the trip through L2.
#pragma once

#include "matmul_softmax.cuh"

namespace softfuse {

// The workspace is [team][block of the cluster][warp][slot][column tile][quad] of Message, and
// starts zeroed. A warp's rounds go through the slots in a ring. Four are enough: whoever publishes
// round i has seen every teammate's round i - 2, which they published after reading round i - 4.
struct Mailbox {
  static constexpr int kSlots = 4, kQuads = 8;

  // The stats of a thread's two rows. A sum's sign bit is free, so it tells this lap of the ring
  // from the one before. Each Stats moves as one 64-bit word, so it needs no fence.
  struct alignas(16) Message {
    Stats rows[2];
  };

  Message* slots;
  int tiles;

  static SOFTFUSE_DEVICE float lap_sign(int round) { return round / kSlots % 2 ? 1.f : -1.f; }
  SOFTFUSE_DEVICE Message* at(int round, int tile) const { return slots + (round % kSlots * tiles + tile) * kQuads; }

  SOFTFUSE_DEVICE void publish(int round, int tile, const Stats (&own)[2]) const {
    const auto word = [&](Stats stats) {
      const unsigned sum = __float_as_uint(stats.sum) & 0x7fffffff | __float_as_uint(lap_sign(round)) & 0x80000000;
      return static_cast<unsigned long long>(sum) << 32 | __float_as_uint(stats.max);
    };
    if (leads_quad())
      asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(at(round, tile)), "l"(word(own[0])), "l"(word(own[1])));
  }

  // The lanes of a quad share the tiles out, and keep kBatch loads each in flight.
  SOFTFUSE_DEVICE void collect(int round, Stats (&whole)[2]) const {
    constexpr int kBatch = 4;
    whole[0] = whole[1] = Stats::empty();
    for (int base = 0; base < tiles; base += kBatch * kQuad) {
      const int first = base + lane() % kQuad;
      Stats parts[2][kBatch];
      unsigned stale;
      do {
        stale = 0;
        SOFTFUSE_UNROLL
        for (int i = 0; i < kBatch; ++i) read(at(round, min(first + i * kQuad, tiles - 1)), parts[0][i], parts[1][i]);
        SOFTFUSE_UNROLL
        for (int i = 0; i < 2 * kBatch; ++i) stale |= __float_as_uint(parts[i % 2][i / 2].sum) ^ __float_as_uint(lap_sign(round));
      } while (__any_sync(kAllLanes, stale >> 31));
      SOFTFUSE_UNROLL
      for (int r = 0; r < 2; ++r) {
        SOFTFUSE_UNROLL
        for (int i = 0; i < kBatch; ++i) parts[r][i].sum = first + i * kQuad < tiles ? fabsf(parts[r][i].sum) : 0.f;
        whole[r].merge(parts[r]);
      }
    }
    SOFTFUSE_UNROLL
    for (int r = 0; r < 2; ++r) whole[r] = whole[r].across(kQuadPeers);
  }

 private:
  static SOFTFUSE_DEVICE void read(const Message* message, Stats& upper, Stats& lower) {
    asm volatile("{.reg .b64 u, l; ld.relaxed.gpu.global.v2.b64 {u, l}, [%4]; mov.b64 {%0, %1}, u; mov.b64 {%2, %3}, l;}"
                 : "=f"(upper.max), "=f"(upper.sum), "=f"(lower.max), "=f"(lower.sum) : "l"(message));
  }
};

template <class P>
struct Exchange {
  using Out = typename P::Out;

  struct Order : Runs<P> {
    SOFTFUSE_DEVICE Order(const P& p)
        : Runs<P>(p, p.tiles.quotient(blockIdx.x / P::kCluster), p.tiles.remainder(blockIdx.x / P::kCluster)) {}
  };

  const Warp<P, Order>& warp;
  Pair<Out> waiting[FragmentOf<P>::kPairs];
  float waiting_max[2];

  template <class Strip>
  SOFTFUSE_DEVICE void take(int j, Strip& x) {
    Stats own[2];
    x.exponentiate(own);
    mailbox().publish(j / P::kGroups, warp.order.member, own);
    if (j >= P::kGroups) finish(j - P::kGroups);
    SOFTFUSE_UNROLL
    for (int i = 0; i < FragmentOf<P>::kPairs; ++i) waiting[i] = x.template pair<Out>(i);
    waiting_max[0] = own[0].max, waiting_max[1] = own[1].max;
  }

  // Writes the waiting strip, which is tile j's.
  SOFTFUSE_DEVICE void finish(int j) {
    Stats whole[2];
    mailbox().collect(j / P::kGroups, whole);
    const Corner strip = warp.strip(j);
    Normalizer<P::kLog> normalize[2];
    SOFTFUSE_UNROLL
    for (int r = 0; r < 2; ++r) normalize[r] = {waiting_max[r], warp.close(strip, r, whole[r])};
    warp.store(strip, [&](int i) { return normalize[i % 2].template packed<Out>(waiting[i]); });
  }

 private:
  SOFTFUSE_DEVICE Mailbox mailbox() const {
    const int tiles = warp.p.tiles.value;
    const int owner = (warp.order.team * P::kCluster + blockIdx.x % P::kCluster) * 4 * P::kGroups + warp.index;
    const int first = owner * Mailbox::kSlots * tiles * Mailbox::kQuads + lane() / kQuad;
    return {static_cast<Mailbox::Message*>(warp.p.workspace) + first, tiles};
  }
};

}  // namespace softfuse
