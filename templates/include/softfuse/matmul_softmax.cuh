// The GEMM + softmax kernel that every strategy shares.
//
// Blocks are persistent. The last warpgroup loads, and each of the others multiplies a tile, makes
// logits of it and hands it to the strategy, warp by warp. A strategy has:
//   Order         its schedule
//   take(j, x)    what to do with the logits of the block's tile j
//   finish(j)     what is left to do after the warp's last tile, j
#pragma once

#include "mainloop_sm90.cuh"

#include <cutlass/arch/reg_reconfig.h>

#include "schedule.cuh"
#include "strip_logits.cuh"
#include "strip_store.cuh"

namespace softfuse {

// How the output, the bias or the mask travels: Staging in config.py.
struct Staging {
  Access access;
  int box_bytes, strip_bytes;
};

// What a strategy knows about the warp it runs in.
template <class P, class Order>
struct Warp {
  const P& p;
  const Order& order;
  int index;
  StripStore<P> store;

  SOFTFUSE_DEVICE Corner strip(int j) const {
    Corner corner = order.tile(j);
    corner.row += index % 4 * kStripRows;
    return corner;
  }

  SOFTFUSE_DEVICE Stats close(Corner strip, int r, Stats whole) const {
    return close_row(p, strip.batch, strip.row + row_in_strip(r), whole, strip.column == 0 && leads_quad());
  }
};

template <class P>
struct SharedMemory {
  static constexpr int kWarps = 4 * P::kGroups;

  // Each warp has a strip for the output, the bias and the mask. Swizzled boxes need 1024-byte
  // alignment, so each kind starts on such a boundary.
  static constexpr int kBiasStart = (kWarps * P::kOut.strip_bytes + 1023) / 1024 * 1024;
  static constexpr int kMaskStart = (kBiasStart + kWarps * P::kBias.strip_bytes + 1023) / 1024 * 1024;

  typename Mainloop<P>::Operands operands;
  char strips[kMaskStart + kWarps * P::kMask.strip_bytes + 16];
  typename Mainloop<P>::Signals signals;
  TransferBarrier bias_arrived[kWarps], mask_arrived[kWarps];
};

// Whether `causal` or `lengths` hides a whole tile. Both blocks of a cluster give the same answer.
template <class P>
SOFTFUSE_DEVICE bool wholly_hidden(const P& p, Corner tile) {
  if (p.lengths.row_stride || !rows_end_early(p)) return false;
  const int last_row = min(tile.row | (P::kCluster * kTileRows - 1), p.m - 1);
  return visible_end(p, Batch(p, tile.batch), last_row) <= tile.column;
}

template <class P, class Order>
SOFTFUSE_DEVICE void produce(const P& p, SharedMemory<P>& shared, const Order& order) {
  typename Mainloop<P>::Producer producer{p, shared.operands, shared.signals, int(blockIdx.x % P::kCluster)};
  for (int j = 0; j < order.count(); ++j) {
    const Corner tile = order.tile(j);
    producer.load(tile, wholly_hidden(p, tile), order.a_in_ring(j, Mainloop<P>::kStages));
  }
}

template <class Strategy, class P, class Order>
SOFTFUSE_DEVICE void consume(const P& p, SharedMemory<P>& shared, const Order& order, int index) {
  const int group = index / 4, count = order.count();
  if (group >= count) return;
  const auto strip_buffer = [&](int start, int bytes) { return shared.strips + start + index * bytes; };
  const Warp<P, Order> warp{p, order, index, {p, strip_buffer(0, P::kOut.strip_bytes)}};
  typename Mainloop<P>::Consumer consumer{p, shared.operands, shared.signals, group};
  StripLogits<P> logits{p,
                        {p, p.bias, strip_buffer(shared.kBiasStart, P::kBias.strip_bytes), shared.bias_arrived[index]},
                        {p, p.mask, strip_buffer(shared.kMaskStart, P::kMask.strip_bytes), shared.mask_arrived[index]}};
  Strategy strategy{warp};

  logits.prepare(warp.strip(group));
  for (int j = group; j < count; j += P::kGroups) {
    const auto hand_over = [&](auto& x) {
      if (j + P::kGroups < count) logits.prepare(warp.strip(j + P::kGroups));
      strategy.take(j, x);
    };
    if (consumer.begin_tile()) {
      FragmentOf<P> x;
      consumer.multiply(x);
      if (!logits.blank) {
        logits.apply(warp.strip(j), x);
        hand_over(x);
        continue;
      }
    }
    Blank<P::kLog> blank;
    hand_over(blank);
  }
  strategy.finish(count - 1 - (count - 1 - group) % P::kGroups);
  warp.store.drain();
}

template <class P>
SOFTFUSE_DEVICE void sync_cluster() {
  if constexpr (P::kCluster > 1) cute::cluster_sync();
  else __syncthreads();
}

template <class Strategy, class P>
SOFTFUSE_DEVICE void matmul_softmax(const P& p) {
  static_assert(sizeof(SharedMemory<P>) <= P::kSharedBytes, "Config.shared_bytes is out of step");
  extern __shared__ __align__(1024) char memory[];
  auto& shared = as<SharedMemory<P>>(memory);
  // The shuffle tells the compiler that the whole warp agrees.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);

  if (warp == shared.kWarps && lane() == 0) {
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&p.a_map));
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&p.b_map));
    shared.signals.init();
  } else if (warp < shared.kWarps && lane() == 0) {
    if constexpr (P::kOut.access == Access::kBoxes)
      cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&p.out_map));
    shared.bias_arrived[warp].init(1);
    shared.mask_arrived[warp].init(1);
  }
  cutlass::arch::fence_barrier_init();
  sync_cluster<P>();
  await_earlier_kernels();

  const typename Strategy::Order order(p);
  if (warp >= shared.kWarps) {
    cutlass::arch::warpgroup_reg_dealloc<P::kProducerRegisters>();
    if (warp == shared.kWarps && cute::elect_one_sync()) produce(p, shared, order);
  } else {
    cutlass::arch::warpgroup_reg_alloc<P::kConsumerRegisters>();
    consume<Strategy>(p, shared, order, warp);
  }
  // A block must outlive its neighbour's last signal to it.
  if constexpr (P::kCluster > 1) {
    __syncwarp();
    cute::cluster_sync();
  }
}

}  // namespace softfuse
