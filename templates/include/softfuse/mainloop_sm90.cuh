// Hopper's mainloop: one thread feeds a ring of stages by TMA, and warpgroups take turns at WGMMA,
// a tile each, so that one's epilogue hides behind another's products.
//
// The tile, the ring and the shared-memory layouts are those of CUTLASS's collective, P::Collective.
// Its loads are not used: they need host code, and they fetch both operands for every tile.
//
// A stage is 128 bytes of K. With P::kHeldStages > 0, all of a tile's B stays in one of P::kBSlots
// slots for as long as the following tiles use it, and the ring carries only A. With
// P::kCluster == 2, two blocks on neighbouring rows each load half of B for both.
//
// With P::kAbreast == 2, the warpgroups do not take turns, but read the same stages, which hold an A
// for each. That leaves the epilogue exposed, and halves B's traffic, which pays when K is very deep.
#pragma once

// collective_builder.hpp would bring in every other architecture, and double the compile time.
#include <cutlass/gemm/collective/collective_mma_decl.hpp>
#include <cute/tensor.hpp>
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp>
#include <cutlass/gemm/collective/builders/sm90_gmma_builder.inl>

#include "signal.cuh"
#include "strip_buffer.cuh"

namespace softfuse {

template <class P>
struct Mainloop {
  using Collective = typename P::Collective;
  using Element = typename Collective::TiledMma::ValTypeA;
  using Position = typename Collective::PipelineState;
  using Barrier = cutlass::arch::ClusterBarrier;

  static constexpr int kStages = Position::Stages, kDepth = 128 / sizeof(Element), kSkipped = -1;
  static constexpr bool kHoldsB = P::kHeldStages > 0;

  struct Operands {
    Element a[kStages][P::kAbreast][kTileRows * kDepth];
    Element b[kHoldsB ? P::kBSlots * P::kHeldStages : kStages][P::kColumns * kDepth];
  };

  struct Signals {
    TransferBarrier full[kStages];
    Barrier empty[kStages];
    int b_slot[kStages];  // where a tile that starts in this stage finds its B, or kSkipped

    SOFTFUSE_DEVICE void init() {
      for (int i = 0; i < kStages; ++i) full[i].init(1), empty[i].init(4 * P::kAbreast * P::kCluster);
    }
  };

  static SOFTFUSE_DEVICE int stages_per_tile(const P& p) { return kHoldsB ? P::kHeldStages : p.k_stages; }

  struct Producer {
    const P& p;
    Operands& operands;
    Signals& signals;
    int rank;  // in the cluster
    Position head, tail;
    Corner held = {-1, 0, 0};
    int slot = 0;
    unsigned held_since = 0;

    // A tile that is `skipped` passes through the ring without data. `a_in_ring` says that the
    // stages it is about to use hold its A already.
    SOFTFUSE_DEVICE void load(Corner tile, bool skipped, bool a_in_ring) {
      const bool loads_a = !skipped && !a_in_ring;
      const bool loads_b = !skipped && (!kHoldsB || tile.batch != held.batch || tile.column != held.column);
      if (kHoldsB && loads_b) {
        // The slot is free once every tile before the ones that share the current B is done.
        const unsigned done = P::kBSlots == 2 ? held_since : head.count();
        _Pragma("unroll 1")
        while (int(done - tail.count()) > 0) reclaim_oldest();
        held = tile, held_since = head.count(), slot = (slot + 1) % P::kBSlots;
      }
      const Batch batch(p, tile.batch);
      const MapBatch a_batch(p.a, batch), b_batch(p.b, batch);
      _Pragma("unroll 1")
      for (int step = 0; step < stages_per_tile(p); ++step, ++head) {
        if constexpr (!kHoldsB) signals.empty[head.index()].wait(head.phase() ^ 1);
        else if (head.count() - tail.count() == kStages) reclaim_oldest();
        const int stage = head.index(), k = step * kDepth;
        TransferBarrier& full = signals.full[stage];
        if (step == 0) signals.b_slot[stage] = skipped ? kSkipped : slot;
        full.arrive_and_expect_tx(loads_a * sizeof(operands.a[0]) + loads_b * sizeof(operands.b[0]));
        SOFTFUSE_UNROLL
        for (int i = 0, row = tile.row; i < P::kAbreast; ++i, row += kTileRows)
          if (loads_a)
            load_box(p.a_map, full, operands.a[stage][i], P::kAKMajor ? k : row, P::kAKMajor ? row : k, a_batch);
        if (loads_b) load_b(full, operands.b[kHoldsB ? slot * P::kHeldStages + step : stage], k, tile.column, b_batch);
      }
    }

   private:
    SOFTFUSE_DEVICE void reclaim_oldest() {
      signals.empty[tail.index()].wait(tail.phase());
      ++tail;
    }

    SOFTFUSE_DEVICE void load_b(TransferBarrier& full, Element* to, int k, int column, MapBatch z) const {
      const auto copy = [&](Element* part, int x, int y) {
        if constexpr (P::kCluster == 1)
          load_box(p.b_map, full, part, x, y, z, p.b_read_once ? kEvictFirst : kEvictNormal);
        else
          cute::SM90_TMA_LOAD_MULTICAST_5D::copy(&p.b_map, raw(full), 0b11, kEvictNormal, part, x, y, z.inner, z.middle,
                                                 z.outer);
      };
      if constexpr (P::kBKMajor) {
        const int own = P::kCluster > 1 ? rank * P::kBoxRows : 0;
        SOFTFUSE_UNROLL
        for (int x = 0; x < P::kColumns / P::kCluster; x += P::kBoxRows)
          copy(to + (own + x) * kDepth, k, column + own + x);
      } else {
        constexpr int kWidth = cute::size<0>(typename Collective::SmemLayoutAtomB{});
        const int own = P::kCluster > 1 ? rank * kDepth / P::kCluster : 0;
        SOFTFUSE_UNROLL
        for (int x = 0; x < P::kColumns; x += kWidth) copy(to + x * kDepth + own * kWidth, column + x, k + own);
      }
    }
  };

  struct Consumer {
    const P& p;
    Operands& operands;
    Signals& signals;
    int group;
    Turn<Event::kTurnToMultiply, P::kGroups / P::kAbreast> turn{group};
    unsigned step = group / P::kAbreast * stages_per_tile(p) % (2 * kStages);  // its stage, in a ring of two phases
    int slot;

    // Waits for the warpgroup's next tile. Returns whether to multiply it: a skipped tile is over.
    SOFTFUSE_DEVICE bool begin_tile(int) {
      turn.await();
      await_stage();
      // Only the lane that will release the stage reads it.
      slot = __shfl_sync(kAllLanes, lane() == 0 ? signals.b_slot[step % kStages] : 0, 0);
      if (slot != kSkipped) return true;
      _Pragma("unroll 1")
      for (int i = 0; i < stages_per_tile(p); ++i, advance()) {
        await_stage();
        __syncwarp();
        release(step % kStages);
      }
      end_turn();
      return false;
    }

    // Calls `meanwhile` while the last products are under way.
    template <class Meanwhile>
    SOFTFUSE_DEVICE void multiply(FragmentOf<P>& x, Meanwhile meanwhile) {
      using namespace cute;
      auto mma = make_tiled_mma(typename P::Mma{});
      const auto thread = mma.get_slice(0);
      const auto shape = partition_shape_C(mma, take<0, 2>(typename Collective::TileShape{}));
      auto products = make_tensor(make_rmem_ptr(x.value), shape);
      const auto first_a = thread.partition_fragment_A(make_tensor(make_smem_ptr(operands.a[0][group % P::kAbreast]),
                                                                   take<0, 2>(typename Collective::SmemLayoutA{})));
      const auto first_b = thread.partition_fragment_B(
          make_tensor(make_smem_ptr(operands.b[0]), take<0, 2>(typename Collective::SmemLayoutB{})));
      const auto issue = [&](int i) {
        // Descriptors count in units of 16 bytes.
        const int stage = step % kStages, b_stage = kHoldsB ? slot * P::kHeldStages + i : stage;
        const auto a = make_tensor(first_a.data() + stage * int(sizeof(operands.a[0]) / 16), first_a.layout());
        const auto b = make_tensor(first_b.data() + b_stage * int(sizeof(operands.b[0]) / 16), first_b.layout());
        warpgroup_arrive();
        SOFTFUSE_UNROLL
        for (int k = 0; k < size<2>(a); ++k) {
          gemm(mma, a(_, _, k), b(_, _, k), products);
          mma.accumulate_ = GMMA::ScaleOut::One;
        }
        warpgroup_commit_batch();
        advance();
        return stage;
      };

      mma.accumulate_ = GMMA::ScaleOut::Zero;
      int previous = issue(0);
      _Pragma("unroll 1")
      for (int i = 1; i < stages_per_tile(p); ++i) {
        await_stage();
        const int stage = issue(i);
        warpgroup_wait<1>();
        release(previous);
        previous = stage;
      }
      end_turn();
      meanwhile();
      warpgroup_wait<0>();
      warpgroup_fence_operand(products);
      release(previous);
    }

   private:
    SOFTFUSE_DEVICE void await_stage() { signals.full[step % kStages].wait(step / kStages); }
    SOFTFUSE_DEVICE void advance() { step = step + 1 == 2 * kStages ? 0 : step + 1; }

    SOFTFUSE_DEVICE void release(int stage) {
      if constexpr (P::kCluster > 1) signals.empty[stage].arrive(lane(), lane() < P::kCluster);
      else if (lane() == 0) signals.empty[stage].arrive();
    }

    SOFTFUSE_DEVICE void end_turn() {
      if (P::kAbreast > 1) return;
      turn.pass();
      step = (step + (P::kGroups - 1) * stages_per_tile(p)) % (2 * kStages);
    }
  };
};

}  // namespace softfuse
