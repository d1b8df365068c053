// `exchange`: a team of blocks computes a band's tiles side by side. Each warp publishes its rows'
// stats and collects its teammates', so the tile is written once. The launch is cooperative, so
// every teammate is running.
//
// Meanwhile the tile waits in registers, in the output's type, while the warpgroup computes its next.
// That hides the trip through L2.
#pragma once

#include "matmul_softmax.cuh"

namespace softfuse {

// The workspace is [team][block of the cluster][warpgroup][slot][column tile][quad] of Message, and
// starts zeroed. A warpgroup's rounds go through the slots in a ring. Two are enough: whoever
// publishes round i has seen every teammate's round i - 1, which they published after reading i - 2.
struct Mailbox {
  static constexpr int kSlots = 2, kQuads = 32;

  // The Stats of a quad's two rows. A sum's sign bit is free, so it tells this lap of the ring from
  // the one before. Each Stats moves as one 64-bit word, so it needs no fence.
  struct alignas(16) Message {
    unsigned long long rows[2];

    Message() = default;
    SOFTFUSE_DEVICE Message(const Stats (&stats)[2], unsigned lap_sign) {
      SOFTFUSE_UNROLL
      for (int r = 0; r < 2; ++r)
        rows[r] = 1ull * (__float_as_uint(stats[r].sum) & 0x7fffffff | lap_sign) << 32 | __float_as_uint(stats[r].max);
    }

    SOFTFUSE_DEVICE unsigned sum_bits(int r) const { return rows[r] >> 32; }
    SOFTFUSE_DEVICE Stats stats(int r) const { return {__uint_as_float(rows[r]), fabsf(__uint_as_float(sum_bits(r)))}; }
  };

  Message* messages;  // the quad's, for this round
  unsigned lap_sign;

  template <class P>
  SOFTFUSE_DEVICE Mailbox(const P& p, int team, int group, int quad, unsigned round) {
    const unsigned owner = (team * P::kCluster + blockIdx.x % P::kCluster) * P::kGroups + group;
    messages = static_cast<Message*>(p.workspace) + ((owner * kSlots + round % kSlots) * p.tiles.value * kQuads + quad);
    lap_sign = ~round / kSlots << 31;
  }

  SOFTFUSE_DEVICE void publish(int tile, const Stats (&own)[2]) const {
    const Message message(own, lap_sign);
    asm volatile("{.reg .pred leads; setp.ne.b32 leads, %3, 0; @leads st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};}" ::
                     "l"(messages + tile * kQuads), "l"(message.rows[0]), "l"(message.rows[1]), "r"(int(leads_quad())));
  }
};

// The messages of 4 * kSize tiles, spread over a quad's lanes.
template <int kSize>
struct Inbox {
  Mailbox::Message messages[kSize];

  SOFTFUSE_DEVICE void request(const Mailbox& mailbox, int first, int tiles) {
    SOFTFUSE_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const int tile = first + lane() % kQuad + i * kQuad;
      messages[i] = {{Stats::empty(), Stats::empty()}, mailbox.lap_sign};
      if (tile < tiles)
        asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
                     : "=l"(messages[i].rows[0]), "=l"(messages[i].rows[1])
                     : "l"(mailbox.messages + tile * Mailbox::kQuads));
    }
  }

  SOFTFUSE_DEVICE bool stale(const Mailbox& mailbox) const {
    unsigned differs = 0;
    SOFTFUSE_UNROLL
    for (int i = 0; i < 2 * kSize; ++i) differs |= messages[i / 2].sum_bits(i % 2) ^ mailbox.lap_sign;
    return __any_sync(kAllLanes, differs >> 31);
  }

  SOFTFUSE_DEVICE void merge(Stats (&whole)[2]) const {
    float top[2] = {minus_infinity(), minus_infinity()}, sum[2] = {0, 0};
    SOFTFUSE_UNROLL
    for (int i = 0; i < 2 * kSize; ++i) top[i % 2] = fmaxf(top[i % 2], messages[i / 2].stats(i % 2).max);
    max_across_quad(top);
    SOFTFUSE_UNROLL
    for (int i = 0; i < 2 * kSize; ++i) sum[i % 2] += messages[i / 2].stats(i % 2).sum_below(top[i % 2]);
    sum_across_quad(sum);
    whole[0] = {top[0], sum[0]}, whole[1] = {top[1], sum[1]};
  }

  // Afterwards it merges to just these.
  SOFTFUSE_DEVICE void hold(const Stats (&whole)[2]) {
    SOFTFUSE_UNROLL
    for (int i = 0; i < kSize; ++i) messages[i] = {{Stats::empty(), Stats::empty()}, 0};
    messages[0] = {whole, 0};
    if (!leads_quad()) messages[0] = {{Stats::empty(), Stats::empty()}, 0};
  }
};

template <class P>
struct Exchange : OptionalSteps {
  using Out = typename P::Out;
  static constexpr int kPairs = FragmentOf<P>::kPairs;

  struct Order : Runs<P> {
    SOFTFUSE_DEVICE Order(const P& p)
        : Runs<P>(p, p.tiles.quotient(blockIdx.x / P::kCluster), p.tiles.remainder(blockIdx.x / P::kCluster)) {}
  };

  Warp<P, Order>& warp;
  Pair<Out> waiting[kPairs];
  float waiting_max[2];
  Inbox<P::kInboxSize> inbox;

  // The warpgroup's first tile has none waiting, and asks for no messages.
  SOFTFUSE_DEVICE void anticipate(int j) {
    inbox.request(mailbox(j - P::kGroups), 0, j < P::kGroups ? 0 : warp.p.tiles.value);
  }

  template <class Strip>
  SOFTFUSE_DEVICE void take(int j, Strip& x) {
    Stats own[2];
    Normalizer<P::kLog> normalize[2];
    warp.exponentiate_alone(x, own, [&] { collect(j - P::kGroups, normalize); });
    mailbox(j).publish(warp.order.member, own);
    if (j >= P::kGroups) write_waiting(normalize);
    SOFTFUSE_UNROLL
    for (int i = 0; i < kPairs; ++i) waiting[i] = x.template pair<Out>(i);
    waiting_max[0] = own[0].max, waiting_max[1] = own[1].max;
  }

  SOFTFUSE_DEVICE void finish(int j) {
    Normalizer<P::kLog> normalize[2];
    anticipate(j);
    collect(j - P::kGroups, normalize);
    write_waiting(normalize);
  }

 private:
  SOFTFUSE_DEVICE Mailbox mailbox(int j) const {
    return {warp.p, warp.order.team, warp.group, warp.first_row / 2 + lane() / kQuad, unsigned(j) / P::kGroups};
  }

  // The usual case ends without a branch, so that its steps can hide among the next tile's exponentials.
  SOFTFUSE_DEVICE void collect(int j, Normalizer<P::kLog> (&normalize)[2]) {
    constexpr int kAtOnce = P::kInboxSize * kQuad;
    const P& p = warp.p;
    const Mailbox from = mailbox(j);
    Stats whole[2];
    if (rarely(inbox.stale(from) | (j >= 0 & (p.tiles.value > kAtOnce | has_row_arguments(p))))) {
      Stats some[2];
      whole[0] = whole[1] = Stats::empty();
      for (int first = 0;; inbox.request(from, first, p.tiles.value)) {
        if (inbox.stale(from)) continue;
        inbox.merge(some);
        whole[0].merge(some[0]), whole[1].merge(some[1]);
        if ((first += kAtOnce) >= p.tiles.value) break;
      }
      close_rows(p, warp.strip(j), whole);
      inbox.hold(whole);
    }
    inbox.merge(whole);
    SOFTFUSE_UNROLL
    for (int r = 0; r < 2; ++r) normalize[r] = {waiting_max[r], whole[r]};
  }

  SOFTFUSE_DEVICE void write_waiting(const Normalizer<P::kLog> (&normalize)[2]) const {
    warp.write(true, [&](int i) { return normalize[i % 2].template packed<Out>(waiting[i]); });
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
