// Takes a tile of results to global memory, at any alignment and strides.
//
// It goes in two steps, which different warps may take: `stage` puts it in shared memory, and `send`
// has it copied from there. Without TMA, what cannot go in runs of bytes goes straight from registers.
#pragma once

#include "strip_buffer.cuh"

namespace softfuse {

// With Access::kDense, the tile may be up to kMostPadding columns wider than the matrix.
template <class P, Access kAccess, int kBoxBytes, int kColumns, int kRows, int kMostPadding = 0>
struct TileStore {
  using T = typename P::Out;
  static constexpr int kPairs = kColumns / 4, kSize = sizeof(Bits<T>);
  // Unaligned rows lie in the buffer as far from a 16-byte boundary as they do in the output, so that
  // bulk copies can move them. The other accesses use boxes.
  static constexpr bool kShifted = kAccess == Access::kDense || kAccess == Access::kSpans;
  using Layout = Boxes<T, kColumns, kBoxBytes ? kBoxBytes : 128, kRows>;

  const P& p;
  const View& view;
  const TensorMap* map;
  int width;
  char* buffer;

  // Worked out ahead, while the courier has nothing to wait for.
  struct Address {
    Corner tile;
    MapBatch z;
    char* corner;
  };

  SOFTFUSE_DEVICE Address address(Corner tile) const {
    const Batch batch(p, tile.batch);
    return {tile, MapBatch(view, batch), view.at(batch, tile.row, tile.column)};
  }

  // Puts a strip in the buffer. pair(i) gives the thread's pair i, and `lead` is the corner's misalignment.
  template <class Pairs>
  SOFTFUSE_DEVICE void stage(int first_row, int lead, Pairs pair) const {
    if constexpr (kShifted) stage_shifted(buffer + lead, first_row, pair);
    else stage_boxes(buffer + first_row * kBoxBytes, pair);
  }

  // Comes between the two steps, in the warp that sends.
  SOFTFUSE_DEVICE void fence() const {
    if constexpr (kAccess != Access::kStrided && !P::kPortable) cute::tma_store_fence();
  }

  SOFTFUSE_DEVICE void send(Address to) const {
    const Corner tile = to.tile;
    const int rows = min(kRows, p.m - tile.row), columns = min(kColumns, width - tile.column);
    if (rows <= 0) return;
    if constexpr (kAccess == Access::kBoxes) send_boxes(tile, to.z);
    else if constexpr (kAccess == Access::kDense) send_runs(to.corner, 1, rows * columns * kSize);
    else if constexpr (kAccess == Access::kSpans) send_runs(to.corner, rows, columns * kSize);
    else send_elements(to.corner, rows, columns);
  }

  // Waits until the last tile sent has left the buffer.
  SOFTFUSE_DEVICE void drain() const {
    if constexpr (!P::kPortable) cute::tma_store_wait<0>();
    __syncwarp();
  }

  // Both steps, for a warp that stores its own strip.
  template <class Pairs>
  SOFTFUSE_DEVICE void write(Corner strip, Pairs pair) const {
    const Address to = address(strip);
    if constexpr (P::kPortable && !kShifted) {
      write_from_registers(to, pair);
    } else {
      drain();
      stage(0, misalignment(to.corner), pair);
      fence();
      __syncwarp();
      send(to);
    }
  }

 private:
  template <class Pairs>
  SOFTFUSE_DEVICE void write_from_registers(Address to, Pairs pair) const {
    char* const first = to.corner + row_in_strip(0) * view.row_stride + first_own_column() * view.column_stride;
    char* const rows[2] = {opaque(first), opaque(first + 8 * view.row_stride)};
    const auto row_end = [&](int r) {
      return row_in_strip(r) < p.m - to.tile.row ? width - to.tile.column - first_own_column() : 0;
    };
    const int end[2] = {row_end(0), row_end(1)};
    const auto each_pair = [&](auto store) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < kPairs; ++i) store(rows[i % 2], pair_column(i), end[i % 2], pair(i));
    };
    if (view.column_stride == kSize && (misalignment(to.corner) | view.row_stride | width * kSize) % (2 * kSize) == 0)
      return each_pair([](char* row, int column, int end, Pair<T> both) {
        if (column < end) as<Pair<T>>(row + column * kSize) = both;
      });
    each_pair([&](char* row, int column, int end, Pair<T> both) {
      SOFTFUSE_UNROLL
      for (int e = 0; e < 2; ++e)
        if (column + e < end) as<Bits<T>>(row + (column + e) * view.column_stride) = Number<T>::part(both, e);
    });
  }

  template <class Pairs>
  static SOFTFUSE_DEVICE void stage_boxes(char* strip, Pairs pair) {
    Layout::each_place(strip, [&](int i, void* place) {
      const int right = i + 2 < kPairs ? i + 2 : i;  // a tile may end halfway through a 16 x 16 matrix
      if constexpr (kSize == 2)
        cute::SM90_U32x4_STSM_N::copy(pair(i), pair(i + 1), pair(right), pair(right + 1), as<cute::uint128_t>(place));
      else as<Pair<T>>(place) = pair(i);
    });
  }

  // The 16 spare bytes spread a strip's rows over the banks.
  SOFTFUSE_DEVICE int pitch() const {
    return kAccess == Access::kDense ? width * kSize : kColumns * kSize + 16 + (view.row_stride & 15);
  }

  template <class Pairs>
  SOFTFUSE_DEVICE void stage_shifted(char* image, int first_row, Pairs pair) const {
    constexpr int kSure = kColumns - kMostPadding;  // columns that every row has
    const auto row = [&](int r) {
      return image + (first_row + row_in_strip(r)) * pitch() + first_own_column() * kSize;
    };
    char* const rows[2] = {row(0), row(1)};
    const int end = width - first_own_column();
    const auto in_row = [&](int column) { return column + 8 <= kSure || column < end; };
    if ((misalignment(image) | pitch()) % (2 * kSize) == 0) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const Pair<T> both = pair(i);
        if (in_row(pair_column(i))) as<Pair<T>>(rows[i % 2] + pair_column(i) * kSize) = both;
      }
      return;
    }
    SOFTFUSE_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const Pair<T> both = pair(i);
      SOFTFUSE_UNROLL
      for (int column = pair_column(i); column < pair_column(i) + 2; ++column)
        if (in_row(column)) as<Bits<T>>(rows[i % 2] + column * kSize) = Number<T>::part(both, column % 2);
    }
  }

  SOFTFUSE_DEVICE void send_boxes(Corner tile, MapBatch z) const {
    if (!cute::elect_one_sync()) return;
    SOFTFUSE_UNROLL
    for (int box = 0; box < Layout::kCount; ++box)
      cute::SM90_TMA_STORE_5D::copy(map, buffer + box * Layout::kPitch, tile.column + box * Layout::kBoxColumns,
                                    tile.row, z.inner, z.middle, z.outer);
    cute::tma_store_arrive();
  }

  // A run of bytes is a ragged head, whole 16-byte units, and a ragged tail.
  struct Run {
    int bytes, head, middle;

    SOFTFUSE_DEVICE Run(char* start, int bytes)
        : bytes(bytes), head(-misalignment(start) & 15), middle(max(bytes - head, 0) & ~15) {}

    // Each end is at most one piece of each size. All are read before the first is written.
    SOFTFUSE_DEVICE void copy_ends(char* from, char* to) const {
      const int tail = bytes - head - middle, past = head + middle;
      const auto each = [&](auto f) {
        const auto pieces = [&](auto type, int i) {
          constexpr int kBytes = sizeof(type);
          if (head & kBytes) f(type, 2 * i, head & (kBytes - 1));
          if (tail & kBytes) f(type, 2 * i + 1, past + (tail & -2 * kBytes));
        };
        pieces(0ull, 0), pieces(0u, 1);
        if constexpr (kSize == 2) pieces(Bits<T>(), 2);
      };
      unsigned long long held[6];
      each([&](auto type, int i, int at) { held[i] = as<decltype(type)>(from + at); });
      each([&](auto type, int i, int at) { as<decltype(type)>(to + at) = held[i]; });
    }
  };

  SOFTFUSE_DEVICE void send_runs(char* corner, int count, int bytes) const {
    char* const image = buffer + misalignment(corner);
    if constexpr (P::kPortable) copy_middles(image, corner, count, bytes);
    else if (cute::elect_one_sync()) start_bulk_copies(image, corner, count, bytes);
    _Pragma("unroll 1")
    for (int i = lane(); i < count; i += 32) {
      char *const from = image + i * pitch(), *const to = corner + i * view.row_stride;
      if (bytes >= 16) Run(opaque(to), bytes).copy_ends(from, to);
      else copy_short(from, to, bytes);
    }
  }

  SOFTFUSE_DEVICE void copy_middles(char* image, char* corner, int count, int bytes) const {
    constexpr unsigned kUnits = (kAccess == Access::kDense ? kRows : 1) * kColumns * kSize / 16;
    _Pragma("unroll 4")
    for (unsigned unit = lane(); unit < (kAccess == Access::kDense ? 1 : kRows) * kUnits; unit += 32) {
      const int i = unit / kUnits, at = unit % kUnits * 16;
      char* const to = corner + i * view.row_stride;
      const Run run(to, bytes);
      if (i < count && at < run.middle) as<uint4>(to + run.head + at) = as<uint4>(image + i * pitch() + run.head + at);
    }
  }

  // For one lane, since the copies take turns anyway. Runs 8 apart share their misalignment.
  SOFTFUSE_DEVICE void start_bulk_copies(char* image, char* corner, int count, int bytes) const {
    const int image_step = opaque(8 * pitch());
    const long long step = opaque(8 * view.row_stride);
    char *first_from = image, *first_to = corner;
    _Pragma("unroll 1")
    for (int first = 0; first < min(count, 8); ++first, first_from += pitch(), first_to += view.row_stride) {
      const Run run(first_to, bytes);
      if (!run.middle) continue;
      int from = __cvta_generic_to_shared(first_from) + run.head;
      char* to = first_to + run.head;
      const auto copy_next = [&] {
        cute::SM90_BULK_COPY_S2G::copy(__cvta_shared_to_generic(unsigned(from)), to, run.middle);
        from = opaque(from + image_step), to = opaque(to + step);
      };
      if (count == kRows) {
        SOFTFUSE_UNROLL
        for (int i = 0; i < kRows; i += 8) copy_next();
      } else {
        _Pragma("unroll 1")
        for (int i = first; i < count; i += 8) copy_next();
      }
    }
    cute::tma_store_arrive();
  }

  static SOFTFUSE_DEVICE void copy_short(char* from, char* to, int bytes) {
    _Pragma("unroll 1")
    for (int at = 0; at < bytes; at += kSize) as<Bits<T>>(to + at) = as<Bits<T>>(from + at);
  }

  // Lanes go along whichever axis has the nearer neighbours.
  SOFTFUSE_DEVICE void send_elements(char* corner, int rows, int columns) const {
    const bool down = view.row_stride < view.column_stride;
    for (int outer = 0; outer < (down ? columns : rows); ++outer)
      for (int inner = lane(); inner < (down ? rows : columns); inner += 32) {
        const int row = down ? inner : outer, column = down ? outer : inner;
        as<Bits<T>>(corner + row * view.row_stride + column * view.column_stride) =
            as<Bits<T>>(buffer + Layout::byte_offset(row, column * kSize));
      }
  }
};

}  // namespace softfuse
