// The part of a row that a thread holds at one time: P::kVectors vectors of P::kWidth elements.
#pragma once

#include "logits.cuh"
#include "row_line.cuh"

namespace softfuse {

// A row of the problem, from its number through all batches. Threads past the last row repeat it
// without writing, since their warps still shuffle.
template <class P>
struct RowPlace {
  bool real;
  int flat, flat_batch, row;
  Batch batch;

  SOFTFUSE_DEVICE RowPlace(const P& p, unsigned number)
      : real(number < p.rows),
        flat(min(number, p.rows - 1u)),
        flat_batch(P::kBatched ? p.batch_rows.quotient(flat) : 0),
        row(flat - flat_batch * p.m),
        batch(p, flat_batch) {}

  SOFTFUSE_DEVICE RowPlace(const P& p, int flat_batch, int row, bool real)
      : real(real), flat(flat_batch * p.m + row), flat_batch(flat_batch), row(row), batch(p, flat_batch) {}

  template <class T, Fit kFit>
  SOFTFUSE_DEVICE Line<T, P::kWidth, P::kVectors, kFit> line(const View& view, int first) const {
    const long long stride = kFit == Fit::kAny || P::kWidth == 1 ? view.column_stride : sizeof(Bits<T>);
    return {view.at(batch, row) + first * stride, stride, view.end()};
  }

  SOFTFUSE_DEVICE int end(const P& p) const { return !real ? 0 : P::kPerRow ? visible_end(p, batch, row) : p.n; }

  SOFTFUSE_DEVICE Stats close(const P& p, Stats whole, bool reports) const {
    return P::kPerRow ? close_row(p, flat_batch, row, whole, real && reports) : whole;
  }
};

template <class P>
struct RowChunk {
  using Out = typename P::Out;
  static constexpr int kWidth = P::kWidth, kVectors = P::kVectors;
  using Vector = Packed<Out, kWidth>;

  float value[kVectors * kWidth];

  // Loads the logits of the thread's vectors, which start at column `first`. Those out of reach are hidden.
  template <class Input>
  SOFTFUSE_DEVICE void load(const P& p, const Input& x, const RowPlace<P>& place, float scale, int first, Reach reach) {
    read(x, reach);
    SOFTFUSE_UNROLL
    for (float& score : value) score = scaled(score, scale);
    if constexpr (P::kModified) {
      const Position position(p, place.batch, place.row);
      SOFTFUSE_UNROLL
      for (int e = 0; e < kVectors * kWidth; ++e)
        value[e] = p.score_mod(value[e], position, first + e / kWidth * reach.step + e % kWidth);
    }
    if constexpr (P::kBiased)
      place.template line<typename P::Bias, Fit::kAny>(p.bias, first).read(reach, [&](int e, auto pair) {
        both(e, Number<typename P::Bias>::unpack(pair),
             [&](float score, float bias) { return add_bias(p, score, bias); });
      });
    if constexpr (P::kMasked)
      place.template line<bool, Fit::kAny>(p.mask, first).read(reach, [&](int e, Pair<bool> pair) {
        const uchar2 visible = {Number<bool>::part(pair, 0), Number<bool>::part(pair, 1)};
        both(e, visible, [](float logit, bool is_visible) { return hide_unless(is_visible, logit); });
      });
    fill_out_of_reach(reach, minus_infinity());
  }

  template <class Input>
  SOFTFUSE_DEVICE void read(const Input& x, Reach reach) {
    x.read(reach, [&](int e, Pair<typename P::In> pair) {
      both(e, Number<typename P::In>::unpack(pair), [](float, float element) { return element; });
    });
  }

  SOFTFUSE_DEVICE void fill_out_of_reach(Reach reach, float filler) {
    reach.end = opaque(reach.end);
    SOFTFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (kWidth > 2 && reach.covers(v, v * reach.step, kWidth)) continue;
      // Without lengths or causal, a whole vector is all in or all out.
      constexpr int kApart = !P::kWhole || P::kPerRow;
      SOFTFUSE_UNROLL
      for (int e = 0; e < kWidth; ++e)
        value[v * kWidth + e] = reach.touches(v, v * reach.step + e * kApart, 1) ? value[v * kWidth + e] : filler;
    }
  }

  // Makes the values provisional (see Normalizer) relative to their own max.
  SOFTFUSE_DEVICE Stats exponentiate() {
    Stats own = {value[0], 0.f};
    SOFTFUSE_UNROLL
    for (float x : value) own.max = fmaxf(own.max, x);
    own.max = fmaxf(own.max, minus_infinity());  // a lone NaN
    SOFTFUSE_UNROLL
    for (float& x : value) {
      const float exponential = exp_below(x, own.max);
      x = P::kLog ? x - origin(own.max) : exponential;
      own.sum += exponential;
    }
    return own;
  }

  template <class Finish>
  SOFTFUSE_DEVICE Vector vector(int v, Finish finish) const {
    Vector packed;
    SOFTFUSE_UNROLL
    for (int e = 0; e < kWidth; e += 2) {
      const float* const x = value + v * kWidth + e;
      packed.set(e / 2, Number<Out>::pack(finish(x[0]), kWidth > 1 ? finish(x[kWidth > 1]) : 0.f));
    }
    return packed;
  }

 private:
  template <class Two, class Step>
  SOFTFUSE_DEVICE void both(int e, Two operands, Step step) {
    value[e] = step(value[e], operands.x);
    if constexpr (kWidth > 1) value[e + 1] = step(value[e + 1], operands.y);
  }
};

}  // namespace softfuse
