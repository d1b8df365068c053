// `exchange`: a team of blocks computes a band's tiles side by side. Each publishes its tile's
// stats, its courier collects the teammates', and the tile is written once. The launch is
// cooperative, so every teammate is running.
//
// Meanwhile the tile waits in registers, in the output's type, while the warpgroup computes its next.
// That hides the trip through L2.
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

  // Starts copying up to kRoom tiles' messages to `inbox`. Through shared memory, they all take one trip.
  template <int kRoom>
  SOFTFUSE_DEVICE void request(int first, Message* inbox) const {
    _Pragma("unroll 4")
    for (int i = 0; i < min(kRoom, tiles - first); ++i)
      copy_unit_async(inbox + i * kQuads, messages + (first + i) * kQuads);
  }

  // Waits for requested messages, and asks again until all are this round's. Finds their max.
  template <int kRoom>
  SOFTFUSE_DEVICE void receive(int first, int count, Message* inbox, float (&top)[2]) const {
    for (;; request<kRoom>(first, inbox)) {
      await_async_copies();
      unsigned stale = 0;
      top[0] = top[1] = minus_infinity();
      _Pragma("unroll 4")
      for (int i = 0; i < count; ++i) {
        const Message message = inbox[i * kQuads];
        SOFTFUSE_UNROLL
        for (int r = 0; r < 2; ++r) {
          stale |= __float_as_uint(message.rows[r].sum) ^ lap_sign;
          top[r] = fmaxf(top[r], message.rows[r].max);
        }
      }
      if (!__any_sync(kAllLanes, stale >> 31)) return;
    }
  }

  // The stats of the whole rows, and the max of tile `own`. The first tiles have been requested.
  template <int kRoom>
  SOFTFUSE_DEVICE void collect(Message* inbox, int own, Stats (&whole)[2], float (&own_max)[2]) const {
    whole[0] = whole[1] = Stats::empty();
    for (int first = 0; first < tiles; first += kRoom) {
      const int count = min(kRoom, tiles - first);
      float top[2];
      if (first > 0) request<kRoom>(first, inbox);
      receive<kRoom>(first, count, inbox, top);
      SOFTFUSE_UNROLL
      for (int r = 0; r < 2; ++r) {
        whole[r].raise(top[r]);
        if (own >= first && own < first + count) own_max[r] = inbox[(own - first) * kQuads].rows[r].max;
      }
      _Pragma("unroll 4")
      for (int i = 0; i < count; ++i) {
        const Message message = inbox[i * kQuads];
        SOFTFUSE_UNROLL
        for (int r = 0; r < 2; ++r) whole[r].sum += fabsf(message.rows[r].sum_below(whole[r].max));
      }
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
    // Either way the courier learns that tile j is published.
    if (j >= P::kGroups) write_waiting();
    else warp.signal();
    SOFTFUSE_UNROLL
    for (int i = 0; i < FragmentOf<P>::kPairs; ++i) waiting[i] = x.template pair<Out>(i);
  }

  SOFTFUSE_DEVICE void finish() { write_waiting(); }

  // Asks for tile j's messages ahead of the last tile's stores, which they would otherwise queue behind.
  static SOFTFUSE_DEVICE void anticipate(Courier<P>& courier, const Order& order, int j) {
    if constexpr (P::kInboxTiles > 0) request(courier, order, j);
  }

  // Each lane of the courier works out the normalizers of one quad.
  static SOFTFUSE_DEVICE void brief(Courier<P>& courier, const Order& order, int j) {
    const P& p = courier.store.p;
    if (j < P::kGroups) courier.await_signal(j);
    if (P::kInboxTiles == 0) courier.store.drain();
    if (P::kInboxTiles == 0 || j < P::kCouriers) request(courier, order, j);
    Stats whole[2];
    float own_max[2];
    Mailbox(p, order.team, j, lane()).template collect<kRoom>(inbox(courier), order.member, whole, own_max);
    if (has_row_arguments(p)) close_rows(p, order.tile(j), lane() / 8 * kStripRows + lane() % 8, whole, true);
    SOFTFUSE_UNROLL
    for (int r = 0; r < 2; ++r) courier.handover(j).normalize[lane()][r] = {own_max[r], whole[r]};
  }

 private:
  // A courier without an inbox uses its buffer, once that is empty.
  static constexpr int kRoom = P::kInboxTiles ? P::kInboxTiles : P::kOut.buffer_bytes / kTileMessageBytes;

  static SOFTFUSE_DEVICE Mailbox::Message* inbox(const Courier<P>& courier) {
    return reinterpret_cast<Mailbox::Message*>(P::kInboxTiles ? courier.inbox : courier.store.buffer) + lane();
  }

  static SOFTFUSE_DEVICE void request(const Courier<P>& courier, const Order& order, int j) {
    Mailbox(courier.store.p, order.team, j, lane()).template request<kRoom>(0, inbox(courier));
  }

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
