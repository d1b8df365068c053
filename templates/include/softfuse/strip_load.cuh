// Reads a warp's strip of a bias, a mask or the queries. The warp fetches its next strip while it works on this one.
#pragma once

#include "strip_buffer.cuh"

namespace softfuse {

template <class P, class T, Access kAccess, int kBoxBytes, int kColumns = P::kColumns>
struct StripLoad {
  static constexpr int kPairs = kColumns / 4, kSize = sizeof(Bits<T>);
  static constexpr bool kBuffered = kAccess != Access::kNone && kAccess != Access::kStrided;
  using RowSpans = Spans<T, kColumns>;

  const P& p;
  const View& view;
  const TensorMap* map;
  char* buffer;
  TransferBarrier* arrived;  // A portable kernel has none: its mainloop waits for every copy.
  int phase = 0;

  // Starts the copy into the buffer. Each fetch is followed by exactly one read.
  SOFTFUSE_DEVICE void fetch(Corner strip) {
    if constexpr (kBuffered) {
      if constexpr (!P::kPortable) cutlass::arch::fence_view_async_shared();
      __syncwarp();
      if constexpr (kAccess == Access::kBoxes) fetch_boxes(strip);
      else if constexpr (P::kPortable) fetch_units(strip);
      else fetch_spans(strip);
    }
  }

  // Calls use(i, pair) on the thread's pairs. Those outside the matrix hold anything.
  template <class Use>
  SOFTFUSE_DEVICE void read(Corner strip, Use use) {
    if constexpr (kBuffered && !P::kPortable) {
      arrived->wait(phase);
      phase ^= 1;
    }
    if constexpr (kAccess == Access::kBoxes) read_boxes(use);
    else if constexpr (kBuffered) read_spans(strip, use);
    else read_elements(strip, use);
  }

 private:
  SOFTFUSE_DEVICE RowSpans spans_of(Corner strip) const {
    return RowSpans(p, view, strip, kAccess == Access::kOneRow ? 1 : kStripRows);
  }

  SOFTFUSE_DEVICE void fetch_boxes(Corner strip) {
    using Layout = Boxes<T, kColumns, kBoxBytes>;
    const MapBatch z(view, Batch(p, strip.batch));
    if (!cute::elect_one_sync()) return;
    arrived->arrive_and_expect_tx(Layout::kCount * Layout::kPitch);
    SOFTFUSE_UNROLL
    for (int box = 0; box < Layout::kCount; ++box)
      load_box(*map, *arrived, buffer + box * Layout::kPitch, strip.column + box * Layout::kBoxColumns, strip.row, z);
  }

  // Each span is widened to whole 16-byte units. A unit that would pass the tensor's end goes byte by byte.
  SOFTFUSE_DEVICE void fetch_spans(Corner strip) {
    const RowSpans spans = spans_of(strip);
    const int lead = misalignment(spans.global(lane()));
    char* const from = spans.global(lane()) - lead;
    char* const to = buffer + spans.offset(lane()) - lead;
    int bytes = lane() < spans.count ? (lead + spans.bytes + 15) & ~15 : 0;
    if (bytes && from + bytes > view.end()) {
      bytes -= 16;
      copy_bytes(to + bytes, from + bytes, lead + spans.bytes - bytes);
    }
    const int total = __reduce_add_sync(kAllLanes, bytes);
    if (lane() == 0) arrived->arrive_and_expect_tx(total);
    __syncwarp();
    if (bytes) cute::SM90_BULK_COPY_G2S::copy(from, raw(*arrived), to, bytes);
  }

  // The same without bulk copies: the lanes share out the units.
  SOFTFUSE_DEVICE void fetch_units(Corner strip) {
    constexpr unsigned kUnits = RowSpans::kPitch / 16;
    const RowSpans spans = spans_of(strip);
    const unsigned units = spans.dense ? spans.bytes / 16 + 2 : spans.count * kUnits;
    for (unsigned unit = lane(); unit < units; unit += 32) {
      const int row = spans.dense ? 0 : unit / kUnits;
      const int at = 16 * (unit - row * kUnits) - misalignment(spans.global(row));
      if (at < spans.bytes) copy_unit_before(view.end(), buffer + spans.offset(row) + at, spans.global(row) + at);
    }
  }

  template <class Use>
  SOFTFUSE_DEVICE void read_boxes(Use use) const {
    Boxes<T, kColumns, kBoxBytes>::each_place(buffer, [&](int i, void* place) {
      if constexpr (kSize == 2) {
        unsigned pairs[4];
        cute::SM75_U32x4_LDSM_N::copy(as<cute::uint128_t>(place), pairs[0], pairs[1], pairs[2], pairs[3]);
        SOFTFUSE_UNROLL
        for (int j = 0; j < 4 && i + j < kPairs; ++j) use(i + j, pairs[j]);
      } else {
        use(i, as<Pair<T>>(place));
      }
    });
  }

  template <class Use>
  SOFTFUSE_DEVICE void read_spans(Corner strip, Use use) const {
    const RowSpans spans = spans_of(strip);
    const auto row = [&](int r) {
      return buffer + (kAccess == Access::kOneRow ? spans.offset(0) + first_own_column() * kSize : spans.own_offset(r));
    };
    char* const rows[2] = {row(0), row(1)};
    if (spans.pairs_aligned()) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < kPairs; ++i) use(i, as<Pair<T>>(rows[i % 2] + pair_column(i) * kSize));
    } else {
      take_elements(use, [&](int r, int column) { return as<Bits<T>>(rows[r] + column * kSize); });
    }
  }

  template <class Use>
  SOFTFUSE_DEVICE void read_elements(Corner strip, Use use) const {
    const Batch batch(p, strip.batch);
    const auto row = [&](int r) {
      return view.at(batch, min(strip.row + row_in_strip(r), p.m - 1), strip.column + first_own_column());
    };
    char* const rows[2] = {row(0), row(1)};
    const int end = p.n - strip.column - first_own_column();
    take_elements(use, [&](int r, int column) {
      return column < end ? as<Bits<T>>(rows[r] + column * view.column_stride) : Bits<T>();
    });
  }

  template <class Use, class Get>
  static SOFTFUSE_DEVICE void take_elements(Use use, Get get) {
    SOFTFUSE_UNROLL
    for (int i = 0; i < kPairs; ++i)
      use(i, Number<T>::join(get(i % 2, pair_column(i)), get(i % 2, pair_column(i) + 1)));
  }
};

}  // namespace softfuse
