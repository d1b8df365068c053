// Hopper's GEMM + softmax block. One more warpgroup serves those that compute: its first warp loads
// operands, and the others are couriers, which store results.
#pragma once

#include "mainloop_sm90.cuh"

#include <cutlass/arch/reg_reconfig.h>

#include "courier.cuh"

namespace softfuse {

template <class P>
struct SharedMemory {
  static constexpr int kWarps = 4 * P::kGroups;

  // Each courier has a buffer for the output, and each warp one for the bias and one for the mask.
  // Swizzled boxes need 1024-byte alignment, so each kind starts on such a boundary.
  static constexpr int kBiasStart = (P::kCouriers * P::kOut.buffer_bytes + 1023) / 1024 * 1024;
  static constexpr int kMaskStart = (kBiasStart + kWarps * P::kBias.buffer_bytes + 1023) / 1024 * 1024;

  typename Mainloop<P>::Operands operands;
  char buffers[kMaskStart + kWarps * P::kMask.buffer_bytes];
  typename Mainloop<P>::Signals signals;
  TransferBarrier bias_arrived[kWarps], mask_arrived[kWarps];
  Handover<P> handover;
  int leads[P::kCouriers];

  SOFTFUSE_DEVICE Outlet<P> outlet(const P& p, int courier) {
    char* const buffer = buffers + courier * P::kOut.buffer_bytes;
    return {{p, p.out, map_address(p.out_map), p.n, buffer}, handover, leads[courier]};
  }
  SOFTFUSE_DEVICE char* bias_buffer(int warp) { return buffers + kBiasStart + warp * P::kBias.buffer_bytes; }
  SOFTFUSE_DEVICE char* mask_buffer(int warp) { return buffers + kMaskStart + warp * P::kMask.buffer_bytes; }
};

template <class P, class Order>
SOFTFUSE_DEVICE void produce(const P& p, SharedMemory<P>& shared, const Order& order) {
  typename Mainloop<P>::Producer producer{p, shared.operands, shared.signals, int(blockIdx.x % P::kCluster)};
  // Counting tiles instead of loads would take a register more than this warp has.
  for (int load = 0; load < order.count() / P::kAbreast; ++load) {
    const int j = load * P::kAbreast;
    const Corner tile = order.tile(j);
    producer.load(tile, wholly_hidden(p, tile), order.a_in_ring(j, Mainloop<P>::kStages));
  }
}

template <class Strategy, class P, class Order>
SOFTFUSE_DEVICE void consume(const P& p, SharedMemory<P>& shared, const Order& order, int index) {
  Warp<P, Order> warp{p, order, shared.outlet(p, index / 4 % P::kCouriers), index};
  typename Mainloop<P>::Consumer consumer{p, shared.operands, shared.signals, warp.group};
  StripLogits<P> logits(p, shared.bias_buffer(index), &shared.bias_arrived[index], shared.mask_buffer(index),
                        &shared.mask_arrived[index]);
  compute_tiles<Strategy>(warp, consumer, logits);
}

// Only barriers are shared, and they have a fence of their own.
SOFTFUSE_DEVICE void sync_cluster() {
  __syncwarp();
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

template <class Strategy, class P>
SOFTFUSE_DEVICE void matmul_softmax(const P& p) {
  static_assert(sizeof(SharedMemory<P>) <= P::kSharedBytes, "Config.shared_bytes is out of step");
  extern __shared__ __align__(1024) char memory[];
  auto& shared = as<SharedMemory<P>>(memory);
  const int warp = warp_in_block();

  if (warp == shared.kWarps && lane() == 0) {
    prefetch(p.a_map), prefetch(p.b_map);
    shared.signals.init();
  } else if (warp < shared.kWarps && lane() == 0) {
    if (warp == 0) prefetch(p.bias_map), prefetch(p.out_map);
    if (warp < P::kGroups) shared.handover.init(warp);
    shared.bias_arrived[warp].init(1);
    shared.mask_arrived[warp].init(1);
  }
  cutlass::arch::fence_barrier_init();
  __syncthreads();
  if constexpr (P::kCluster > 1) sync_cluster();
  await_earlier_kernels();

  const typename Strategy::Order order(p);
  if (warp >= shared.kWarps) {
    cutlass::arch::warpgroup_reg_dealloc<P::kServiceRegisters>();
    const int courier = warp - shared.kWarps - 1;
    if (courier < 0) {
      if (cute::elect_one_sync()) produce(p, shared, order);
    } else if (courier < P::kCouriers) {
      deliver<P>(order, courier, shared.outlet(p, courier));
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<P::kConsumerRegisters>();
    consume<Strategy>(p, shared, order, warp);
  }
  // A block must outlive its neighbour's last signal to it.
  if constexpr (P::kCluster > 1) sync_cluster();
}

}  // namespace softfuse
