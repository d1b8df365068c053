// Turns a warp's strip of products into logits: scale, bias, then the masks.
#pragma once

#include "logits.cuh"
#include "strip_load.cuh"

namespace softfuse {

template <class P>
struct StripLogits {
  using Bias = typename P::Bias;

  const P& p;
  StripLoad<P, Bias, P::kBias.access, P::kBias.box_bytes> bias;
  StripLoad<P, bool, P::kMask.access, P::kMask.box_bytes> mask;
  float scale = read_scale(p);
  int end[2];  // of the thread's rows' visible columns, counted from the strip's first
  bool blank;  // The whole strip is hidden. It is not fetched, and must not be applied.

  SOFTFUSE_DEVICE StripLogits(const P& p, char* bias_buffer, TransferBarrier& bias_arrived, char* mask_buffer,
                              TransferBarrier& mask_arrived)
      : p(p),
        bias{p, p.bias, map_address(p.bias_map), bias_buffer, bias_arrived},
        mask{p, p.mask, map_address(p.mask_map), mask_buffer, mask_arrived} {}

  // Readies the next strip: finds what is visible and starts fetching its bias and mask.
  SOFTFUSE_DEVICE void prepare(Corner strip) {
    end[0] = end[1] = p.n - strip.column;
    if (rows_end_early(p)) {
      const Batch batch(p, strip.batch);
      int length;
      SOFTFUSE_UNROLL
      for (int r = 0; r < 2; ++r) {
        const int row = min(strip.row + row_in_strip(r), p.m - 1);
        if (r == 0 || p.lengths.row_stride) length = row_length(p, batch, row);
        end[r] = visible_end(p, length, row) - strip.column;
      }
    }
    fetch(strip);
  }

  // The same for a strip just to the right of the last.
  SOFTFUSE_DEVICE void prepare_right(Corner strip) {
    end[0] -= P::kColumns, end[1] -= P::kColumns;
    fetch(strip);
  }

  SOFTFUSE_DEVICE void apply(Corner strip, FragmentOf<P>& x) {
    // The scale can stay pending if it keeps the order of the values and cannot overflow them.
    const bool pending = !P::kBiased && scale > 0x1p-30f && scale < 0x1p30f;
    x.unit = pending ? scale : 1.f;
    if (!pending) x.each([&](float& value, int, int) { value = scaled(value, scale); });
    if constexpr (P::kBiased)
      bias.read(strip, [&](int i, Pair<Bias> pair) {
        const float2 terms = Number<Bias>::unpack(pair);
        x.value[2 * i] = add_bias(p, x.value[2 * i], terms.x);
        x.value[2 * i + 1] = add_bias(p, x.value[2 * i + 1], terms.y);
      });
    if constexpr (P::kMasked)
      mask.read(strip, [&](int i, Pair<bool> pair) {
        x.value[2 * i] = hide_unless(Number<bool>::part(pair, 0), x.value[2 * i]);
        x.value[2 * i + 1] = hide_unless(Number<bool>::part(pair, 1), x.value[2 * i + 1]);
      });
    hide_past_end(x);
  }

 private:
  SOFTFUSE_DEVICE void fetch(Corner strip) {
    blank = strip.row >= p.m || (rows_end_early(p) && __all_sync(kAllLanes, max(end[0], end[1]) <= 0));
    if (blank) return;
    bias.fetch(strip);
    mask.fetch(strip);
  }

  // Works from the right in chunks, and stops at the first that every row sees whole.
  SOFTFUSE_DEVICE void hide_past_end(FragmentOf<P>& x) const {
    constexpr int kChunk = 32;
    const int all_see = __reduce_min_sync(kAllLanes, min(end[0], end[1]));
    const int own_end[2] = {end[0] - first_own_column(), end[1] - first_own_column()};
    SOFTFUSE_UNROLL
    for (int right = P::kColumns; right > 0; right -= kChunk) {
      if (all_see >= right) break;
      x.each([&](float& value, int r, int column) { value = hide_unless(column < own_end[r], value); },
             right - kChunk, right);
    }
  }
};

}  // namespace softfuse
