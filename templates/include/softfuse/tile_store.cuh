// Takes a tile of results to the output, at any alignment and strides.
//
// The warpgroup that computed it only puts it in shared memory. A courier warp sends it on from
// there, so that no warp with arithmetic to do ever waits for memory or works out an address.
#pragma once

#include "strip_buffer.cuh"

namespace softfuse {

template <class P>
struct TileStore {
  using T = typename P::Out;
  static constexpr Access kAccess = P::kOut.access;
  static constexpr int kPairs = FragmentOf<P>::kPairs, kSize = sizeof(Bits<T>);
  // Access::kDense has no boxes: the buffer is an image of the tile's span of memory.
  using Layout = Boxes<T, P::kColumns, kAccess == Access::kDense ? 128 : P::kOut.box_bytes, kTileRows>;

  const P& p;
  char* buffer;

  // Worked out ahead, while the courier has nothing to wait for.
  struct Address {
    Corner tile;
    MapBatch z;
    char* corner;
  };

  SOFTFUSE_DEVICE Address address(Corner tile) const {
    const Batch batch(p, tile.batch);
    return {tile, MapBatch(p.out, batch), p.out.at(batch, tile.row, tile.column)};
  }

  // Puts a strip in the buffer. pair(i) gives the thread's pair i, and `lead` is the corner's misalignment.
  template <class Pairs>
  SOFTFUSE_DEVICE void stage(int first_row, int lead, Pairs pair) const {
    if constexpr (kAccess == Access::kDense) stage_dense(buffer + lead, first_row, pair);
    else stage_boxes(buffer + first_row * P::kOut.box_bytes, pair);
    if constexpr (kAccess == Access::kBoxes || kAccess == Access::kDense) cute::tma_store_fence();
  }

  SOFTFUSE_DEVICE void send(Address to) const {
    const Corner tile = to.tile;
    const int rows = min(kTileRows, p.m - tile.row), columns = min(P::kColumns, p.n - tile.column);
    if (rows <= 0) return;
    if constexpr (kAccess == Access::kBoxes) send_boxes(tile, to.z);
    else if constexpr (kAccess == Access::kDense) send_dense(to.corner, rows * columns * kSize);
    else if constexpr (kAccess == Access::kSpans) send_rows(to.corner, rows, columns * kSize);
    else send_elements(to.corner, rows, columns);
  }

  // Waits until the last tile sent has left the buffer.
  SOFTFUSE_DEVICE void drain() const {
    cute::tma_store_wait<0>();
    __syncwarp();
  }

 private:
  template <class Pairs>
  static SOFTFUSE_DEVICE void stage_boxes(char* strip, Pairs pair) {
    SOFTFUSE_UNROLL
    for (int i = 0; i < kPairs; i += kSize == 2 ? 4 : 1) {
      const int right = i + 2 < kPairs ? i + 2 : i;  // a tile may end halfway through a 16 x 16 matrix
      if constexpr (kSize == 2)
        cute::SM90_U32x4_STSM_N::copy(pair(i), pair(i + 1), pair(right), pair(right + 1),
                                      as<cute::uint128_t>(strip + Layout::matrix_offset(i)));
      else as<Pair<T>>(strip + Layout::pair_offset(i)) = pair(i);
    }
  }

  template <class Pairs>
  SOFTFUSE_DEVICE void stage_dense(char* image, int first_row, Pairs pair) const {
    constexpr int kSure = P::kColumns - P::kMostPadding;  // columns that every row has
    const auto row = [&](int r) { return image + ((first_row + row_in_strip(r)) * p.n + first_own_column()) * kSize; };
    char* const rows[2] = {row(0), row(1)};
    const int end = p.n - first_own_column();
    const auto in_row = [&](int column) { return column + 8 <= kSure || column < end; };
    if ((misalignment(image) | p.n * kSize) % (2 * kSize) == 0) {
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
      cute::SM90_TMA_STORE_5D::copy(&p.out_map, buffer + box * Layout::kPitch, tile.column + box * Layout::kBoxColumns,
                                    tile.row, z.inner, z.middle, z.outer);
    cute::tma_store_arrive();
  }

  // A run of bytes is a ragged head, whole 16-byte units, and a ragged tail.
  struct Run {
    int bytes, head, middle;

    SOFTFUSE_DEVICE Run(char* start, int bytes)
        : bytes(bytes), head(min(-misalignment(start) & 15, bytes)), middle((bytes - head) & ~15) {}

    // Of 16 lanes, half take an element of the head and half one of the tail. -1 if there is none.
    SOFTFUSE_DEVICE int ragged_byte() const {
      const bool in_head = lane() % 16 < 8;
      const int byte = lane() % 8 * kSize + (in_head ? 0 : head + middle);
      return byte < (in_head ? head : bytes) ? byte : -1;
    }
  };

  SOFTFUSE_DEVICE void send_dense(char* to, int bytes) const {
    char* const from = buffer + misalignment(to);
    const Run run(to, bytes);
    if (run.middle && cute::elect_one_sync()) cute::SM90_BULK_COPY_S2G::copy(from + run.head, to + run.head, run.middle);
    cute::tma_store_arrive();
    if (const int byte = run.ragged_byte(); byte >= 0 && lane() < 16) as<Bits<T>>(to + byte) = as<Bits<T>>(from + byte);
  }

  // Rows 8 apart share their misalignment and their swizzle, so each such class is worked out once.
  SOFTFUSE_DEVICE void send_rows(char* corner, int rows, int bytes) const {
    _Pragma("unroll 1")
    for (int first = 0; first < 8; ++first) {
      char* const to = corner + first * p.out.row_stride;
      const Run run(to, bytes);
      for (int byte = 16 * lane(); byte < run.middle; byte += 16 * 32) {
        // The lane's 16 bytes straddle two units of the buffer.
        char* const low = buffer + Layout::byte_offset(first, byte);
        char* const high = buffer + Layout::byte_offset(first, run.head ? byte + 16 : byte);
        const Shifted shifted{to + run.head + byte, 8 * p.out.row_stride, low, high, rows - first, run.head % 4 * 8};
        if (run.head < 8) run.head < 4 ? shifted.template copy<0>() : shifted.template copy<1>();
        else run.head < 12 ? shifted.template copy<2>() : shifted.template copy<3>();
      }
    }
    _Pragma("unroll 1")
    for (int first = lane() / 16; first < 8; first += 2) {
      char* to = corner + first * p.out.row_stride;
      const int byte = Run(to, bytes).ragged_byte();
      if (byte < 0) continue;
      char* const from = buffer + Layout::byte_offset(first, byte);
      Bits<T> elements[8];
      SOFTFUSE_UNROLL
      for (int i = 0; i < 8; ++i) elements[i] = as<Bits<T>>(from + 8 * i * P::kOut.box_bytes);
      to += byte;
      SOFTFUSE_UNROLL
      for (int i = 0; i < 8; ++i, to += 8 * p.out.row_stride)
        if (first + 8 * i < rows) as<Bits<T>>(to) = elements[i];
    }
  }

  struct Shifted {
    char* to;
    long long jump;
    char *low, *high;
    int rows, bits;

    template <int kWords>
    SOFTFUSE_DEVICE void copy() const {
      constexpr int kInFlight = 4;
      char* at = to;
      SOFTFUSE_UNROLL
      for (int base = 0; base < 8; base += kInFlight) {
        uint4 units[kInFlight][2];
        SOFTFUSE_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          units[i][0] = as<uint4>(low + 8 * (base + i) * P::kOut.box_bytes);
          units[i][1] = as<uint4>(high + 8 * (base + i) * P::kOut.box_bytes);
        }
        SOFTFUSE_UNROLL
        for (int i = 0; i < kInFlight; ++i, at += jump) {
          const uint4 a = units[i][0], b = units[i][1];
          const unsigned words[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
          const auto word = [&](int w) { return __funnelshift_r(words[kWords + w], words[kWords + w + 1], bits); };
          const uint4 unit = {word(0), word(1), word(2), word(3)};
          if (8 * (base + i) < rows) as<uint4>(at) = unit;
        }
      }
    }
  };

  // Lanes go along whichever axis has the nearer neighbours.
  SOFTFUSE_DEVICE void send_elements(char* corner, int rows, int columns) const {
    const bool down = p.out.row_stride < p.out.column_stride;
    for (int outer = 0; outer < (down ? columns : rows); ++outer)
      for (int inner = lane(); inner < (down ? rows : columns); inner += 32) {
        const int row = down ? inner : outer, column = down ? outer : inner;
        as<Bits<T>>(corner + row * p.out.row_stride + column * p.out.column_stride) =
            as<Bits<T>>(buffer + Layout::byte_offset(row, column * kSize));
      }
  }
};

}  // namespace softfuse
