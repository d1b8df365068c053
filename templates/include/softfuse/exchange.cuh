// `exchange`: a team of blocks computes a band's tiles side by side. Each publishes its tile's
// stats, its courier collects the teammates', and the tile is written once. The launch is
// cooperative, so every teammate is running.
//
// Meanwhile the tile waits in registers, in the output's type. Where K is small, it waits through
// the warpgroup's next tile, which hides the trip through L2. A deep K hides it anyway.
#pragma once

#include "matmul_softmax.cuh"

namespace softfuse {

// The workspace is [team][block of the cluster][warpgroup][slot][column tile][quad] of Message, and
// starts zeroed. A warpgroup's rounds go through the slots in a ring. Four are enough: whoever
// publishes round i has seen every teammate's round i - 2, which they published after reading i - 4.
struct Mailbox {
  static constexpr int kSlots = 4, kQuads = 32;

  // The stats of a quad's two rows. A sum's sign bit is free, so it tells this lap of the ring from
  // the one before. Each Stats moves as one 64-bit word, so it needs no fence.
  struct alignas(16) Message {
    Stats rows[2];
  };

  Message* messages;  // the quad's, for this round
  int tiles;
  unsigned lap_sign;

  template <class P>
  SOFTFUSE_DEVICE Mailbox(const P& p, int team, int j, int quad) : tiles(p.tiles.value) {
    const unsigned round = unsigned(j) / P::kGroups, group = unsigned(j) % P::kGroups;
    const unsigned owner = (team * P::kCluster + blockIdx.x % P::kCluster) * P::kGroups + group;
    messages = static_cast<Message*>(p.workspace) + (owner * kSlots + round % kSlots) * tiles * kQuads + quad;
    lap_sign = ~round / kSlots << 31;
  }

  SOFTFUSE_DEVICE void publish(int tile, const Stats (&own)[2]) const {
    const auto word = [&](Stats stats) {
      const unsigned sum = __float_as_uint(stats.sum) & 0x7fffffff | lap_sign;
      return static_cast<unsigned long long>(sum) << 32 | __float_as_uint(stats.max);
    };
    if (leads_quad())
      asm volatile("st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};" ::"l"(messages + tile * kQuads), "l"(word(own[0])),
                   "l"(word(own[1])));
  }

  // Waits for kCount tiles' messages, from `first` on. Tiles past the last repeat it, with no weight.
  template <int kCount>
  SOFTFUSE_DEVICE void read(int first, Stats (&parts)[2][kCount]) const {
    for (;; __nanosleep(64)) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < kCount; ++i)
        asm volatile("{.reg .b64 u, l; ld.relaxed.gpu.global.v2.b64 {u, l}, [%4]; mov.b64 {%0, %1}, u; mov.b64 {%2, %3}, l;}"
                     : "=f"(parts[0][i].max), "=f"(parts[0][i].sum), "=f"(parts[1][i].max), "=f"(parts[1][i].sum)
                     : "l"(messages + min(first + i, tiles - 1) * kQuads));
      unsigned stale = 0;
      SOFTFUSE_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) stale |= __float_as_uint(parts[i % 2][i / 2].sum) ^ lap_sign;
      if (!__any_sync(kAllLanes, stale >> 31)) break;
    }
    SOFTFUSE_UNROLL
    for (int i = 0; i < 2 * kCount; ++i) {
      float& sum = parts[i % 2][i / 2].sum;
      sum = first + i / 2 < tiles ? fabsf(sum) : 0.f;
    }
  }
};

template <class P>
struct Exchange : OptionalSteps {
  using Out = typename P::Out;

  struct Order : Runs<P> {
    SOFTFUSE_DEVICE Order(const P& p)
        : Runs<P>(p, p.tiles.quotient(blockIdx.x / P::kCluster), p.tiles.remainder(blockIdx.x / P::kCluster)) {}
  };

  Warp<P, Order>& warp;
  Pair<Out> waiting[FragmentOf<P>::kPairs];

  template <class Strip>
  SOFTFUSE_DEVICE void take(int j, Strip& x) {
    Stats own[2];
    x.exponentiate(own);
    Mailbox(warp.p, warp.order.team, j, quad()).publish(warp.order.member, own);
    if (P::kDefers && j >= P::kGroups) write_waiting();
    SOFTFUSE_UNROLL
    for (int i = 0; i < FragmentOf<P>::kPairs; ++i) waiting[i] = x.template pair<Out>(i);
    if (!P::kDefers) write_waiting();
  }

  SOFTFUSE_DEVICE void finish() {
    if (P::kDefers) write_waiting();
  }

  // Each lane of the courier works out the normalizers of one quad.
  static SOFTFUSE_DEVICE void brief(const P& p, const Order& order, int j, Handover<P>& handover) {
    const Mailbox mailbox(p, order.team, j, lane());
    Stats own[2][1], whole[2] = {Stats::empty(), Stats::empty()};
    mailbox.read(order.member, own);
    for (int first = 0; first < mailbox.tiles; first += P::kMessages) {
      Stats parts[2][P::kMessages];
      mailbox.read(first, parts);
      whole[0].merge(parts[0]), whole[1].merge(parts[1]);
    }
    const Corner tile = order.tile(j);
    close_rows(p, tile, lane() / 8 * kStripRows + lane() % 8, whole, true);
    SOFTFUSE_UNROLL
    for (int r = 0; r < 2; ++r) handover.normalize[lane()][r] = {own[r][0].max, whole[r]};
  }

 private:
  SOFTFUSE_DEVICE int quad() const { return warp.first_row / 2 + lane() / kQuad; }

  SOFTFUSE_DEVICE void write_waiting() {
    warp.await_buffer();
    const Normalizer<P::kLog> normalize[2] = {warp.handover.normalize[quad()][0], warp.handover.normalize[quad()][1]};
    warp.stage(true, [&](int i) { return normalize[i % 2].template packed<Out>(waiting[i]); });
  }
};

// Launched before the exchange, which may start at once: it waits for this kernel itself.
template <class P>
SOFTFUSE_DEVICE void clear_mailboxes(const P& p) {
  asm volatile("griddepcontrol.launch_dependents;");
  await_earlier_kernels();
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < p.messages; i += gridDim.x * blockDim.x)
    static_cast<Mailbox::Message*>(p.workspace)[i] = {};
}

}  // namespace softfuse
