// Turns a warp's strip of products into logits: scale, score_mod, bias, then the masks.
#pragma once

#include "logits.cuh"
#include "strip_load.cuh"

namespace softfuse {

// What is visible of a strip. Columns are counted from its first.
struct Sight {
  int end[2];   // of the thread's rows
  int all_see;  // the least end of any row, or kBlank

  // The whole strip is hidden. It is not fetched, and must not be applied.
  static constexpr int kBlank = -0x7fffffff - 1;
  SOFTFUSE_DEVICE bool blank() const { return all_see == kBlank; }
  SOFTFUSE_DEVICE Sight blank_if(bool hidden) const { return {{end[0], end[1]}, hidden ? kBlank : all_see}; }
};

template <class P>
struct StripLogits {
  using Bias = typename P::Bias;

  const P& p;
  StripLoad<P, Bias, P::kBias.access, P::kBias.box_bytes> bias;
  StripLoad<P, bool, P::kMask.access, P::kMask.box_bytes> mask;
  Sight sight;  // of the strip that was prepared last

  SOFTFUSE_DEVICE StripLogits(const P& p, char* bias_buffer, TransferBarrier* bias_arrived, char* mask_buffer,
                              TransferBarrier* mask_arrived)
      : p(p),
        bias{p, p.bias, map_address(p.bias_map), bias_buffer, bias_arrived},
        mask{p, p.mask, map_address(p.mask_map), mask_buffer, mask_arrived} {}

  SOFTFUSE_DEVICE Sight look(Corner strip) const {
    const int width = p.n - strip.column;
    if (!rows_end_early(p)) return Sight{{width, width}, width}.blank_if(strip.row >= p.m);
    const Batch batch(p, strip.batch);
    int length, end[2];
    SOFTFUSE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int row = min(strip.row + row_in_strip(r), p.m - 1);
      if (r == 0 || p.lengths.row_stride) length = row_length(p, batch, row);
      end[r] = visible_end(p, length, row) - strip.column;
    }
    const int all_see = __reduce_min_sync(kAllLanes, min(end[0], end[1]));
    return Sight{{end[0], end[1]}, all_see}.blank_if(strip.row >= p.m || none_sees(end));
  }

  // Readies the next strip, and starts fetching its bias and mask.
  SOFTFUSE_DEVICE void prepare(Corner strip, Sight next) {
    sight = next;
    if (sight.blank()) return;
    bias.fetch(strip);
    mask.fetch(strip);
  }

  SOFTFUSE_DEVICE void prepare(Corner strip) { prepare(strip, look(strip)); }

  // The same for a strip just to the right of the last.
  SOFTFUSE_DEVICE void prepare_right(Corner strip) {
    const int end[2] = {sight.end[0] - P::kColumns, sight.end[1] - P::kColumns};
    const bool blank = sight.blank() || (rows_end_early(p) && none_sees(end));
    prepare(strip, {{end[0], end[1]}, blank ? Sight::kBlank : sight.all_see - P::kColumns});
  }

  SOFTFUSE_DEVICE void apply(Corner strip, FragmentOf<P>& x) {
    const float scale = read_scale(p);  // for each strip, since the widest tiles have no register to keep it in
    // The scale can stay pending if it keeps the order of the values and cannot overflow them.
    const bool pending = !P::kBiased && !P::kModified && scale > 0x1p-30f && scale < 0x1p30f;
    x.unit = pending ? scale : 1.f;
    if (P::kBiased || P::kModified || rarely(!pending))
      x.each([&](float& value, int, int) { value = scaled(value, scale); });
    if constexpr (P::kModified) {
      const Batch batch(p, strip.batch);
      const Position rows[2] = {{p, batch, strip.row + row_in_strip(0)}, {p, batch, strip.row + row_in_strip(1)}};
      const int first = strip.column + first_own_column();
      x.each([&](float& value, int r, int column) { value = p.score_mod(value, rows[r], first + column); });
    }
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
  static SOFTFUSE_DEVICE bool none_sees(const int (&end)[2]) { return __all_sync(kAllLanes, max(end[0], end[1]) <= 0); }

  // Works from the right in chunks, and stops at the first that every row sees whole. Often a few columns will do.
  SOFTFUSE_DEVICE void hide_past_end(FragmentOf<P>& x) const {
    const auto chunk = [](int right) { return right == P::kColumns ? 8 : 32; };
    const int first = first_own_column(fresh_lane());
    const int own_end[2] = {sight.end[0] - first, sight.end[1] - first};
    SOFTFUSE_UNROLL
    for (int right = P::kColumns; right > 0; right -= chunk(right)) {
      if (sight.all_see >= right) break;
      x.each([&](float& value, int r, int column) { value = hide_unless(column < own_end[r], value); },
             right - chunk(right), right);
    }
  }
};

}  // namespace softfuse
