// Writes a warp's strip of results to the output, at any alignment and strides.
#pragma once

#include "strip_buffer.cuh"

namespace softfuse {

template <class P>
struct StripStore {
  using T = typename P::Out;
  static constexpr int kPairs = FragmentOf<P>::kPairs, kSize = sizeof(Bits<T>);

  const P& p;
  char* buffer;

  // pair(i) gives the thread's pair i. The copy to global memory goes on behind the warp's back.
  template <class Pairs>
  SOFTFUSE_DEVICE void operator()(Corner strip, Pairs pair) const {
    if (strip.row >= p.m) return;
    if constexpr (P::kOut.access == Access::kBoxes) as_boxes(strip, pair);
    else if constexpr (P::kOut.access == Access::kSpans) as_spans(strip, pair);
    else as_elements(strip, pair);
  }

  // Waits until the last copy has left the buffer.
  SOFTFUSE_DEVICE void drain() const {
    cute::tma_store_wait<0>();
    __syncwarp();
  }

 private:
  SOFTFUSE_DEVICE void hand_to_copy_engine() const {
    cute::tma_store_fence();
    __syncwarp();
  }

  template <class Pairs>
  SOFTFUSE_DEVICE void as_boxes(Corner strip, Pairs pair) const {
    using Layout = Boxes<T, P::kColumns, P::kOut.box_bytes>;
    // A buffer smaller than the strip is filled and emptied several times.
    constexpr int kBoxes = P::kOut.strip_bytes / Layout::kPitch, kRoundPairs = kBoxes * Layout::kBoxColumns / 4;
    const MapBatch z(p.out, Batch(p, strip.batch));
    SOFTFUSE_UNROLL
    for (int first = 0; first < kPairs; first += kRoundPairs) {
      drain();
      SOFTFUSE_UNROLL
      for (int i = 0; i < kRoundPairs; i += kSize == 2 ? 4 : 1) {
        const int at = first + i;
        if (at >= kPairs) break;
        const int right = at + 2 < kPairs ? at + 2 : at;  // a tile may end halfway through a 16 x 16 matrix
        if constexpr (kSize == 2)
          cute::SM90_U32x4_STSM_N::copy(pair(at), pair(at + 1), pair(right), pair(right + 1),
                                        as<cute::uint128_t>(buffer + Layout::matrix_offset(i)));
        else as<Pair<T>>(buffer + Layout::pair_offset(i)) = pair(at);
      }
      hand_to_copy_engine();
      if (cute::elect_one_sync()) {
        SOFTFUSE_UNROLL
        for (int box = 0; box < kBoxes; ++box) {
          const int column = pair_column(first) + box * Layout::kBoxColumns;
          if (column < P::kColumns)
            cute::SM90_TMA_STORE_5D::copy(&p.out_map, buffer + box * Layout::kPitch, strip.column + column, strip.row,
                                          z.inner, z.middle, z.outer);
        }
        cute::tma_store_arrive();
      }
    }
  }

  template <class Pairs>
  SOFTFUSE_DEVICE void as_spans(Corner strip, Pairs pair) const {
    const Spans<T, P::kColumns> spans(p, p.out, strip);
    char* const rows[2] = {buffer + spans.own_offset(0), buffer + spans.own_offset(1)};
    const int end = spans.columns - first_own_column();
    drain();
    if (spans.pairs_aligned()) {
      // A last pair may reach past an odd row, into padding: a dense row is even here.
      SOFTFUSE_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const Pair<T> both = pair(i);
        if (pair_column(i) < end) as<Pair<T>>(rows[i % 2] + pair_column(i) * kSize) = both;
      }
    } else {
      put_elements(pair, end, end, rows, kSize);
    }
    hand_to_copy_engine();

    // A bulk copy moves the aligned middle of a span. Two lanes write its ragged head and tail.
    const int span = lane() % kStripRows;
    const bool takes_head = lane() < kStripRows;
    if (span >= spans.count) return;
    char* const to = spans.global(span);
    char* const from = buffer + spans.offset(span);
    const int head = min(-misalignment(to) & 15, spans.bytes), middle = (spans.bytes - head) & ~15;
    if (takes_head && middle) cute::SM90_BULK_COPY_S2G::copy(from + head, to + head, middle);
    cute::tma_store_arrive();
    const int begin = takes_head ? 0 : head + middle, ragged = takes_head ? head : spans.bytes - begin;
    SOFTFUSE_UNROLL
    for (int byte = 0; byte < 16 - kSize; byte += kSize)
      if (byte < ragged) as<Bits<T>>(to + begin + byte) = as<Bits<T>>(from + begin + byte);
  }

  template <class Pairs>
  SOFTFUSE_DEVICE void as_elements(Corner strip, Pairs pair) const {
    const int row = strip.row + row_in_strip(0), end = p.n - strip.column - first_own_column();
    char* const first = p.out.at(Batch(p, strip.batch), row, strip.column + first_own_column());
    put_elements(pair, row < p.m ? end : 0, row + 8 < p.m ? end : 0, {first, first + 8 * p.out.row_stride},
                 p.out.column_stride);
  }

  template <class Pairs, class Stride>
  static SOFTFUSE_DEVICE void put_elements(Pairs pair, int upper_end, int lower_end, char* const (&rows)[2],
                                           Stride stride) {
    SOFTFUSE_UNROLL
    for (int i = 0; i < kPairs; ++i) {
      const Pair<T> both = pair(i);
      SOFTFUSE_UNROLL
      for (int column = pair_column(i); column < pair_column(i) + 2; ++column)
        if (column < (i % 2 ? lower_end : upper_end))
          as<Bits<T>>(rows[i % 2] + column * stride) = Number<T>::part(both, column % 2);
    }
  }
};

}  // namespace softfuse
