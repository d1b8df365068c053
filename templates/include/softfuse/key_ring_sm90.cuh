// Attention's mainloop on Hopper: tiles of keys and values pass through a ring of stages, and both
// products take their left side from registers.
//
// There is no producer warp, whose registers would cost a warpgroup its place on the SM. The last
// warp to leave a stage refills it. Where every tile has a stage, nothing is refilled, and the block
// can sweep the keys as often as it likes.
#pragma once

#include <cute/tensor.hpp>
#include <cute/atom/mma_atom.hpp>

#include "strip_buffer.cuh"

namespace softfuse {

template <class P>
struct KeyRing {
  using T = typename P::Operand;
  static constexpr int kStages = P::kStages, kColumns = P::kColumns, kDepth = P::kDepth;
  static constexpr int kBoxColumns = kDepth % 64 ? 32 : 64, kWarps = 4 * P::kGroups;
  static constexpr int kSweeps = P::kProbs.access == Access::kNone ? 1 : 2;  // The second has no values.

  // Swizzled boxes of kColumns keys by kBoxColumns of their depth.
  using Tile = T[kDepth / kBoxColumns][kColumns][kBoxColumns];

  struct Stages {
    Tile keys[kStages], values[kStages];
  };

  struct Signals {
    TransferBarrier keys[kStages], values[kStages];
    unsigned warps_left[kStages];

    SOFTFUSE_DEVICE void init() {
      for (int i = 0; i < kStages; ++i) keys[i].init(1), values[i].init(1), warps_left[i] = 0;
    }
  };

  const P& p;
  Stages& stages;
  Signals& signals;
  int batch, tiles;

  // A step is a tile's turn, counted through the sweeps.
  SOFTFUSE_DEVICE bool holds_all() const { return tiles <= kStages; }
  SOFTFUSE_DEVICE unsigned step(int sweep, int tile) const { return holds_all() ? tile : sweep * tiles + tile; }

  // Starts the steps in [begin, end) that have a stage.
  SOFTFUSE_DEVICE void start(int begin, int end) const {
    if (!cute::elect_one_sync()) return;
    for (int step = begin; step < min(end, kStages); ++step) load(step);
  }

  SOFTFUSE_DEVICE void score(unsigned step, Pair<T> (&query)[kDepth / 4], FragmentOf<P>& x) const {
    using namespace cute;
    using Atom = conditional_t<kBoxColumns == 64, GMMA::Layout_K_SW128_Atom<T>, GMMA::Layout_K_SW64_Atom<T>>;
    signals.keys[step % kStages].wait(step / kStages % 2);
    const auto layout = tile_to_shape(Atom{}, Shape<Int<kColumns>, Int<kDepth>>{});
    multiply<typename P::ScoreMma>(query, stages.keys, step % kStages, layout, x.value, false);
  }

  SOFTFUSE_DEVICE void await_values(unsigned step) const { signals.values[step % kStages].wait(step / kStages % 2); }

  // A weight of 0 does not hide a NaN, so values past the last visible key become zeros. The whole block calls this.
  SOFTFUSE_DEVICE void clear_values(unsigned step, int first_key) const {
    constexpr int kUnits = kBoxColumns / 8;
    for (auto& box : stages.values[step % kStages])
      for (int unit = first_key * kUnits + threadIdx.x; unit < kColumns * kUnits; unit += 32 * kWarps)
        reinterpret_cast<uint4*>(box)[unit] = {};
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
  }

  SOFTFUSE_DEVICE void mix(unsigned step, Pair<T> (&weights)[kColumns / 4], float (&output)[kDepth / 2],
                           bool adds) const {
    using namespace cute;
    using Atom = conditional_t<kBoxColumns == 64, GMMA::Layout_MN_SW128_Atom<T>, GMMA::Layout_MN_SW64_Atom<T>>;
    const auto layout = tile_to_shape(Atom{}, Shape<Int<kDepth>, Int<kColumns>>{}, Step<_2, _1>{});
    multiply<typename P::MixMma>(weights, stages.values, step % kStages, layout, output, adds);
  }

  SOFTFUSE_DEVICE void release(unsigned step) const {
    if (holds_all() || step + kStages >= kSweeps * tiles || !cute::elect_one_sync()) return;
    if (atomicAdd(&signals.warps_left[step % kStages], 1) % kWarps == kWarps - 1) load(step + kStages);
  }

 private:
  SOFTFUSE_DEVICE void load(unsigned step) const {
    const Batch place(p, batch);
    const bool first_sweep = kSweeps == 1 || step < tiles;
    const int stage = step % kStages, first_key = (first_sweep ? step : step - tiles) * kColumns;
    const auto copy = [&](const TensorMap& map, const View& view, TransferBarrier& arrived, Tile& tile) {
      arrived.arrive_and_expect_tx(sizeof(Tile));
      SOFTFUSE_UNROLL
      for (int box = 0; box < kDepth / kBoxColumns; ++box)
        load_box(map, arrived, tile[box], box * kBoxColumns, first_key, MapBatch(view, place));
    };
    copy(p.key_map, p.key, signals.keys[stage], stages.keys[stage]);
    if (first_sweep) copy(p.value_map, p.value, signals.values[stage], stages.values[stage]);
  }

  // Pairs in a Fragment's order are in the order that WGMMA wants for its left side.
  template <class Mma, class Layout>
  static SOFTFUSE_DEVICE void multiply(Pair<T>* left, Tile* right, int stage, Layout layout, float* result, bool adds) {
    using namespace cute;
    using Size = Shape<_64, Int<size<0>(Layout{})>, Int<size<1>(Layout{})>>;
    auto mma = make_tiled_mma(Mma{});
    auto a = make_tensor(make_rmem_ptr(reinterpret_cast<T*>(left)), partition_shape_A(mma, select<0, 2>(Size{})));
    auto c = make_tensor(make_rmem_ptr(result), partition_shape_C(mma, select<0, 1>(Size{})));
    const auto first = mma.get_slice(0).partition_fragment_B(make_tensor(make_smem_ptr(&right[0][0][0][0]), layout));
    const auto b = make_tensor(first.data() + stage * int(sizeof(Tile) / 16), first.layout());  // in units of 16 bytes
    mma.accumulate_ = adds ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
    warpgroup_arrive();
    SOFTFUSE_UNROLL
    for (int k = 0; k < size<2>(a); ++k) {
      gemm(mma, a(_, _, k), b(_, _, k), c);
      mma.accumulate_ = GMMA::ScaleOut::One;
    }
    warpgroup_commit_batch();
    warpgroup_wait<0>();
    warpgroup_fence_operand(c);
  }
};

}  // namespace softfuse
