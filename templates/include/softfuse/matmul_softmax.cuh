// What a warp does in a GEMM + softmax kernel, whichever mainloop and strategy it has.
//
// Blocks are persistent. Each of P::kGroups warpgroups multiplies a tile, makes logits of it and hands
// it to the strategy, warp by warp. A strategy has:
//   Order         its schedule
//   take(j, x)    what to do with the logits of the block's tile j
//   finish(j)     what is left to do where the warp has no tile j
// kernel_sm90.cuh and kernel_sm80.cuh each bring a mainloop, an Outlet and the block around them.
#pragma once

#include "schedule.cuh"
#include "signal.cuh"
#include "strip_logits.cuh"

namespace softfuse {

// Where a warp's results go.
template <class P>
struct Outlet;

// What a strategy knows about the warp it runs in.
template <class P, class Order>
struct Warp {
  const P& p;
  const Order& order;
  Outlet<P> outlet;
  int index;  // in the block
  int group = index / 4, first_row = index % 4 * kStripRows;
  // Left alone, two warpgroups fall into step: both want the exponential unit at once, and then neither does.
  Turn<Event::kTurnToExponentiate, P::kGroups == 2 && !P::kPortable ? 2 : 1> turn{group};

  SOFTFUSE_DEVICE Corner strip(int j) const {
    Corner corner = order.tile(j);
    corner.row += first_row;
    return corner;
  }

  // Once for each tile. See Fragment::exponentiate.
  template <class Strip>
  SOFTFUSE_DEVICE void exponentiate(Strip& x, const float (&top)[2], Stats (&own)[2]) const {
    turn.await();
    x.exponentiate(top, own);
    turn.pass();
  }

  // pair(i) gives the thread's pair i. With `always`, it is asked even where the strip has no rows.
  template <class Pairs>
  SOFTFUSE_DEVICE void write(int j, Pairs pair, bool always = false) const {
    outlet.write(*this, strip(j), always || strip(j).row < p.m, pair);
  }
};

// The mainloop's `begin_tile(j)` says whether tile j is to be multiplied, which a wholly hidden one is not.
template <class Strategy, class P, class Order, class Mainloop>
SOFTFUSE_DEVICE void compute_tiles(Warp<P, Order>& warp, Mainloop& mainloop, StripLogits<P>& logits) {
  const int count = warp.order.count();
  int j = warp.group;
  if (j >= count) return;
  Strategy strategy{warp};
  logits.prepare(warp.strip(j));
  for (; j < count; j += P::kGroups) {
    Corner next_strip;
    Sight next;
    const auto look_ahead = [&] {
      next_strip = warp.strip(j + P::kGroups < count ? j + P::kGroups : j);
      next = logits.look(next_strip).blank_if(j + P::kGroups >= count);
    };
    const auto hand_over = [&](auto& x) {
      logits.prepare(next_strip, next);
      strategy.take(j, x);
    };
    if (mainloop.begin_tile(j)) {
      FragmentOf<P> x;
      mainloop.multiply(x, look_ahead);
      if (!logits.sight.blank()) {
        logits.apply(warp.strip(j), x);
        hand_over(x);
        continue;
      }
    } else {
      look_ahead();
    }
    Blank<P::kLog> blank;
    hand_over(blank);
  }
  strategy.finish(j);
}

}  // namespace softfuse
