// The threads that share a row, and how they merge their stats: by shuffles within a warp, through
// shared memory within a block, and through distributed shared memory within a cluster.
//
// A block has p.block_rows rows of p.lanes threads. Neighbouring threads are in the same row, or
// with P::kSideways in neighbouring rows, whichever are neighbours in memory.
#pragma once

#include "stats.cuh"

namespace softfuse {

template <class P>
struct RowTeam {
  const P& p;
  int row;   // in the block
  int lane;  // in the row

  SOFTFUSE_DEVICE RowTeam(const P& p)
      : p(p),
        row(P::kSideways ? p.block_rows.remainder(threadIdx.x) : p.lanes.quotient(threadIdx.x)),
        lane(P::kSideways ? p.block_rows.quotient(threadIdx.x) : p.lanes.remainder(threadIdx.x)) {}

  SOFTFUSE_DEVICE Stats merge_in_warp(Stats own) const { return !P::kAlone && p.peers ? own.across(p.peers) : own; }

  // Merges `count` parts of the row, each warp for itself.
  SOFTFUSE_DEVICE Stats gather(const Stats* parts, int count, int stride) const {
    return merge_in_warp(Stats::gather(parts, p.warp_lanes.remainder(lane), p.warp_lanes.value, count, stride));
  }

  // `board` is [warp of the row][row].
  SOFTFUSE_DEVICE Stats merge_in_block(Stats own, Stats* board) const {
    own = merge_in_warp(own);
    if (p.lanes.value == p.warp_lanes.value) return own;
    if (p.warp_lanes.remainder(lane) == 0) board[p.warp_lanes.quotient(lane) * p.block_rows.value + row] = own;
    __syncthreads();
    return gather(board + row, p.warp_lanes.quotient(p.lanes.value), p.block_rows.value);
  }

#if __CUDA_ARCH__ >= 900
  // No block may be written to before it runs, so each says when it has started.
  SOFTFUSE_DEVICE void join_cluster() const {
    if (p.parts.value > 1) asm volatile("barrier.cluster.arrive.relaxed;");
  }

  // `board` is [block of the cluster][row]. Each block writes its stats on every block's board.
  SOFTFUSE_DEVICE Stats merge_in_cluster(Stats own, Stats* board, int rank) const {
    if (p.parts.value == 1) return own;
    asm volatile("barrier.cluster.wait;");
    if (lane < p.parts.value) {
      Stats* place = board + rank * p.block_rows.value + row;
      asm("mapa.u64 %0, %0, %1;" : "+l"(place) : "r"(lane));
      *place = own;
    }
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    return gather(board + row, p.parts.value, p.block_rows.value);
  }
#else
  SOFTFUSE_DEVICE void join_cluster() const {}
  SOFTFUSE_DEVICE Stats merge_in_cluster(Stats own, Stats*, int) const { return own; }
#endif
};

}  // namespace softfuse
