// Attention's mainloop on Hopper. Both products take their left side from registers.
//
// There is no producer warp, whose registers would cost a warpgroup its place on the SM. The last
// warp to leave a stage refills it.
#pragma once

#include <cute/tensor.hpp>
#include <cute/atom/mma_atom.hpp>

#include "key_ring.cuh"
#include "strip_load.cuh"

namespace softfuse {

template <class P>
struct KeyRing : KeySteps<P> {
  using T = typename P::Operand;
  static constexpr int kStages = P::kStages, kColumns = P::kColumns, kDepth = P::kDepth;
  static constexpr int kBoxColumns = kDepth % 64 ? 32 : 64, kWarps = P::kWarps, kWarpsInStep = 4;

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

  // A warp's strip of them.
  struct Queries : StripLoad<P, T, Access::kBoxes, P::kQuery.box_bytes, kDepth> {
    SOFTFUSE_DEVICE Queries(const P& p, char* buffer, TransferBarrier* arrived)
        : Queries::StripLoad{p, p.query, &p.query_map, buffer, arrived} {}

    SOFTFUSE_DEVICE void read(Corner strip, Pair<T> (&pairs)[kDepth / 4]) {
      Queries::StripLoad::read(strip, [&](int i, Pair<T> pair) { pairs[i] = pair; });
    }
  };

  Stages& stages;
  Signals& signals;

  // Starts the steps in [begin, end) that have a stage.
  SOFTFUSE_DEVICE void start(int warp, int begin, int end) const {
    if (warp != 0 || !cute::elect_one_sync()) return;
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

  SOFTFUSE_DEVICE void clear_values(unsigned step, int first_key) const {
    constexpr int kUnits = kBoxColumns / 8;
    await_values(step);
    for (auto& box : stages.values[step % kStages])
      for (int unit = first_key * kUnits + threadIdx.x; unit < kColumns * kUnits; unit += 32 * kWarps)
        reinterpret_cast<uint4*>(box)[unit] = {};
    cutlass::arch::fence_view_async_shared();
    __syncthreads();
  }

  SOFTFUSE_DEVICE void mix(unsigned step, Pair<T> (&weights)[kColumns / 4], Fragment<kDepth, false>& output,
                           bool adds) const {
    using namespace cute;
    using Atom = conditional_t<kBoxColumns == 64, GMMA::Layout_MN_SW128_Atom<T>, GMMA::Layout_MN_SW64_Atom<T>>;
    const auto layout = tile_to_shape(Atom{}, Shape<Int<kDepth>, Int<kColumns>>{}, Step<_2, _1>{});
    multiply<typename P::MixMma>(weights, stages.values, step % kStages, layout, output.value, adds);
  }

  SOFTFUSE_DEVICE void release(unsigned step) const {
    if (!this->refills(step) || !cute::elect_one_sync()) return;
    if (atomicAdd(&signals.warps_left[step % kStages], 1) % kWarps == kWarps - 1) load(step + kStages);
  }

 private:
  SOFTFUSE_DEVICE void load(unsigned step) const {
    const P& p = this->p;
    const Batch place(p, this->batch);
    const int stage = step % kStages, first_key = this->first_key(step);
    const auto copy = [&](const TensorMap& map, const View& view, TransferBarrier& arrived, Tile& tile) {
      arrived.arrive_and_expect_tx(sizeof(Tile));
      SOFTFUSE_UNROLL
      for (int box = 0; box < kDepth / kBoxColumns; ++box)
        load_box(map, arrived, tile[box], box * kBoxColumns, first_key, MapBatch(view, place));
    };
    copy(p.key_map, p.key, signals.keys[stage], stages.keys[stage]);
    if (this->has_values(step)) copy(p.value_map, p.value, signals.values[stage], stages.values[stage]);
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
