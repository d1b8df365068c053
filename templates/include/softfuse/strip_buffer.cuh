// How a strip or a tile lies in shared memory on its way to or from a matrix in global memory.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cutlass/arch/barrier.h>

#include "fragment.cuh"
#include "view.cuh"

namespace softfuse {

using TransferBarrier = cutlass::arch::ClusterTransactionBarrier;

SOFTFUSE_DEVICE uint64_t* raw(TransferBarrier& barrier) { return reinterpret_cast<uint64_t*>(&barrier); }

// A tensor map's batch coordinates, innermost first. An axis that broadcasts has size 1 there.
struct MapBatch {
  int inner, middle, outer;

  SOFTFUSE_DEVICE MapBatch(const View& view, const Batch& batch)
      : inner(view.batch_stride[2] ? batch.index[2] : 0),
        middle(view.batch_stride[1] ? batch.index[1] : 0),
        outer(view.batch_stride[0] ? batch.index[0] : 0) {}
};

constexpr auto kEvictNormal = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
constexpr auto kEvictFirst = uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST);

SOFTFUSE_DEVICE void prefetch(NoMap) {}
SOFTFUSE_DEVICE void prefetch(const TensorMap& map) {
  cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&map));
}

SOFTFUSE_DEVICE void load_box(const TensorMap& map, TransferBarrier& barrier, void* to, int x, int y, MapBatch z,
                              uint64_t hint = kEvictNormal) {
  cute::SM90_TMA_LOAD_5D::copy(&map, raw(barrier), hint, to, x, y, z.inner, z.middle, z.outer);
}

// Access::kBoxes: swizzled boxes of kRows by kBoxBytes, side by side, one TMA transfer each.
template <class T, int kColumns, int kBoxBytes, int kRows = kStripRows>
struct Boxes {
  static constexpr int kSize = sizeof(Bits<T>), kBoxColumns = kBoxBytes / kSize;
  static constexpr int kCount = (kColumns + kBoxColumns - 1) / kBoxColumns, kPitch = kRows * kBoxBytes;

  static SOFTFUSE_DEVICE int byte_offset(int row, unsigned byte) {
    const int plain = row * kBoxBytes + byte % kBoxBytes;
    return (plain ^ (plain >> 3 & (kBoxBytes - 16))) + byte / kBoxBytes * kPitch;
  }

  // A lane's place in a strip. Moving right by a constant costs one XOR for each distinct place in a box.
  struct Place {
    int address;

    SOFTFUSE_DEVICE Place(char* strip, int row, int column)
        : address(opaque(int(__cvta_generic_to_shared(strip)) + byte_offset(row, column * kSize))) {}

    // The lane's own column stays below the last bit of `columns`.
    SOFTFUSE_DEVICE void* moved(int columns, int rows = 0) const {
      const int swizzled = address ^ columns % kBoxColumns * kSize;
      return __cvta_shared_to_generic(unsigned(swizzled + columns / kBoxColumns * kPitch + rows * kBoxBytes));
    }
  };

  // Calls f(i, address) for the thread's pairs. For 16-bit types it is the address for an ldmatrix
  // or stmatrix of pairs i to i + 3.
  template <class F>
  static SOFTFUSE_DEVICE void each_place(char* strip, F f) {
    const Place place = kSize == 2 ? Place(strip, lane() % 16, lane() / 16 * 8)
                                   : Place(strip, row_in_strip(0), first_own_column());
    SOFTFUSE_UNROLL
    for (int i = 0; i < kColumns / 4; i += kSize == 2 ? 4 : 1) f(i, place.moved(pair_column(i), i % 2 * 8));
  }
};

// A bias or a mask as Access::kSpans: runs of neighbouring bytes, each as far from a 16-byte boundary as it is in
// global memory, so that a bulk copy can move it. A span is a row, or the whole strip where the
// rows are dense.
template <class T, int kColumns>
struct Spans {
  static constexpr int kSize = sizeof(Bits<T>), kPitch = (kColumns * kSize + 15) / 16 * 16 + 16;

  char* first;  // the strip's corner in global memory
  long long row_stride;
  int columns, count, bytes;
  bool dense;

  template <class P>
  SOFTFUSE_DEVICE Spans(const P& p, const View& view, Corner strip, int most_rows = kStripRows)
      : first(view.at(Batch(p, strip.batch), strip.row, strip.column)),
        row_stride(view.row_stride),
        columns(min(kColumns, p.n - strip.column)),
        dense(row_stride == columns * kSize) {
    const int rows = min(most_rows, p.m - strip.row);
    count = dense ? 1 : rows;
    bytes = columns * kSize * (dense ? rows : 1);
  }

  SOFTFUSE_DEVICE char* global(int row) const { return first + row * row_stride; }

  SOFTFUSE_DEVICE int offset(int row) const {
    return dense ? misalignment(first) + row * int(row_stride) : row * kPitch + misalignment(global(row));
  }

  SOFTFUSE_DEVICE int own_offset(int r) const { return offset(row_in_strip(r)) + first_own_column() * kSize; }

  // Whether every row starts on a pair's boundary, so that pairs can move whole.
  SOFTFUSE_DEVICE bool pairs_aligned() const { return (misalignment(first) | int(row_stride)) % (2 * kSize) == 0; }
};

}  // namespace softfuse
