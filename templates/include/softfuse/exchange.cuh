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
// starts zeroed. A warpgroup's rounds go through the slots in a ring. Four are enough: whoever
// publishes round i has seen every teammate's round i - 2, which they published after reading i - 4.
struct Mailbox {
  static constexpr int kSlots = 4, kQuads = 32, kTileBytes = kQuads * 16;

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

  char* messages;  // The quad's, for this round. Each lane starts at a tile of its own.
  unsigned lap_sign;

  template <class P>
  SOFTFUSE_DEVICE Mailbox(const P& p, int team, int group, int first_row, unsigned round) {
    const unsigned owner = (team * P::kCluster + blockIdx.x % P::kCluster) * P::kGroups + group;
    const unsigned slot = (owner * kSlots + round % kSlots) * p.tiles.value * kQuads + first_row / 2;
    const unsigned own = fresh_lane();
    messages = opaque(static_cast<char*>(p.workspace) + (slot + own % kQuad * kQuads + own / kQuad) * 16);
    lap_sign = ~round / kSlots << 31;
  }

  SOFTFUSE_DEVICE void publish(int tile, const Stats (&own)[2]) const {
    const Message message(own, lap_sign);
    asm volatile("{.reg .pred leads; setp.ne.b32 leads, %3, 0; @leads st.relaxed.gpu.global.v2.b64 [%0], {%1, %2};}"
                 :: "l"(messages + tile * kTileBytes), "l"(message.rows[0]), "l"(message.rows[1]),
                    "r"(int(leads_quad())));
  }
};

// The messages of 4 * kSize tiles, spread over a quad's lanes.
template <int kSize>
struct Inbox {
  Mailbox::Message messages[kSize];

  SOFTFUSE_DEVICE void request(const Mailbox& mailbox, int first, int tiles) {
    const int left = tiles - first - fresh_lane() % kQuad;
    char* const own = mailbox.messages + first * Mailbox::kTileBytes;
    SOFTFUSE_UNROLL
    for (int i = 0; i < kSize; ++i) {
      messages[i] = {{Stats::empty(), Stats::empty()}, mailbox.lap_sign};
      if (i * kQuad < left)
        asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
                     : "=l"(messages[i].rows[0]), "=l"(messages[i].rows[1])
                     : "l"(own + i * kQuad * Mailbox::kTileBytes));
    }
  }

  SOFTFUSE_DEVICE bool stale(const Mailbox& mailbox) const {
    unsigned differs = 0;
    SOFTFUSE_UNROLL
    for (int i = 0; i < 2 * kSize; ++i) differs |= messages[i / 2].sum_bits(i % 2) ^ mailbox.lap_sign;
    return __any_sync(kAllLanes, differs >> 31);
  }

  SOFTFUSE_DEVICE void merge_into(Stats (&whole)[2]) const {
    float top[2] = {whole[0].max, whole[1].max}, sum[2] = {0, 0};
    SOFTFUSE_UNROLL
    for (int i = 0; i < 2 * kSize; ++i) top[i % 2] = fmaxf(top[i % 2], messages[i / 2].stats(i % 2).max);
    max_across_quad(top);
    SOFTFUSE_UNROLL
    for (int i = 0; i < 2 * kSize; ++i) sum[i % 2] += messages[i / 2].stats(i % 2).sum_below(top[i % 2]);
    sum_across_quad(sum);
    SOFTFUSE_UNROLL
    for (int r = 0; r < 2; ++r) whole[r] = {top[r], whole[r].sum_below(top[r]) + sum[r]};
  }
};

template <class P>
struct Exchange {
  using Out = typename P::Out;
  static constexpr int kPairs = FragmentOf<P>::kPairs;

  struct Order : Runs<P> {
    SOFTFUSE_DEVICE Order(const P& p)
        : Runs<P>(p, p.tiles.quotient(blockIdx.x / P::kCluster), p.tiles.remainder(blockIdx.x / P::kCluster)) {}

    // Under `causal` the left members would do most of the work. So every other round takes its
    // bands from the bottom, and its columns from the right. A member's visible tiles still share B.
    SOFTFUSE_DEVICE Corner tile(int j) const {
      const P& p = this->p;
      if (!p.mirrored) return Runs<P>::tile(j);
      constexpr unsigned kRound = P::kGroups / P::kStacked;
      const int band = this->first_band + unsigned(j) / P::kStacked, place = p.bands_per_batch.remainder(band);
      const int depth = place / (2 * kRound) * kRound + place % kRound;
      const bool mirror = place / kRound % 2;
      return this->corner(j, band - place + (mirror ? p.bands_per_batch.value - 1 - depth : depth),
                          mirror ? p.tiles.value - 1 - this->member : this->member);
    }
  };

  Warp<P, Order>& warp;
  Pair<Out> waiting[kPairs];
  float waiting_max[2];

  template <class Strip>
  SOFTFUSE_DEVICE void take(int j, Strip& x) {
    float top[2] = {minus_infinity(), minus_infinity()};
    Stats own[2];
    x.raise_to_max(top);
    auto inbox = request(j - P::kGroups);
    warp.exponentiate(x, top, own);
    // Packed now, the tile leaves registers for the merge.
    Pair<Out> fresh[kPairs];
    SOFTFUSE_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      fresh[i] = x.template pair<Out>(i);
      if constexpr (sizeof(Pair<Out>) == 4) fresh[i] = opaque(int(fresh[i]));
    }
    mailbox(j).publish(warp.order.member, own);
    const auto replace = [&](int i) { waiting[i] = fresh[i]; };
    if (j >= P::kGroups) {
      write_waiting(j - P::kGroups, inbox, replace);
    } else {
      SOFTFUSE_UNROLL
      for (int i = 0; i < kPairs; ++i) replace(i);
    }
    waiting_max[0] = own[0].max, waiting_max[1] = own[1].max;
  }

  SOFTFUSE_DEVICE void finish(int j) {
    auto inbox = request(j - P::kGroups);
    write_waiting(j - P::kGroups, inbox, [](int) {});
  }

 private:
  SOFTFUSE_DEVICE Mailbox mailbox(int j) const {
    return {warp.p, warp.order.team, warp.group, warp.first_row, unsigned(j) / P::kGroups};
  }

  SOFTFUSE_DEVICE Inbox<P::kInboxSize> request(int j) const {
    Inbox<P::kInboxSize> inbox;
    inbox.request(mailbox(j), 0, j < 0 ? 0 : warp.p.tiles.value);
    return inbox;
  }

  // Asks again for messages that were not there yet, and for those that the inbox had no room for.
  SOFTFUSE_DEVICE void collect(int j, Inbox<P::kInboxSize>& inbox, Stats (&whole)[2]) const {
    const int tiles = warp.p.tiles.value;
    whole[0] = whole[1] = Stats::empty();
    for (int first = 0;; inbox.request(mailbox(j), first, tiles)) {
      if (rarely(inbox.stale(mailbox(j)))) continue;
      inbox.merge_into(whole);
      if (!rarely((first += P::kInboxSize * kQuad) < tiles)) break;
    }
    close_rows(warp.p, warp.strip(j), whole);
  }

  // Calls vacated(i) as soon as waiting[i] is free. Moving the next tile in then overlaps with scaling this one.
  template <class Vacated>
  SOFTFUSE_DEVICE void write_waiting(int j, Inbox<P::kInboxSize>& inbox, Vacated vacated) {
    static_assert(P::kColumns % 16 == 0, "a store asks for each pair once only in whole 16 x 16 matrices");
    Stats whole[2];
    collect(j, inbox, whole);
    const Normalizer<P::kLog> normalize[2] = {{waiting_max[0], whole[0]}, {waiting_max[1], whole[1]}};
    const auto pair = [&](int i) {
      const Pair<Out> result = normalize[i % 2].template packed<Out>(waiting[i]);
      vacated(i);
      return result;
    };
    warp.write(j, pair, true);
  }
};

// Launched before the exchange, which may start at once: it waits for this kernel itself.
template <class P>
SOFTFUSE_DEVICE void clear_mailboxes(const P& p) {
  allow_next_kernel();
  await_earlier_kernels();
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < p.messages; i += gridDim.x * blockDim.x)
    static_cast<Mailbox::Message*>(p.workspace)[i] = {};
}

}  // namespace softfuse
