// The part of a row that a thread holds at one time: P::kVectors vectors of P::kWidth elements.
#pragma once

#include "logits.cuh"

namespace softfuse {

// One row of a tensor, in global or shared memory.
template <class T, int kWidth, bool kAlwaysWide>
struct Line {
  static constexpr int kSize = sizeof(Bits<T>), kPiece = kWidth * kSize > 16 ? 16 / kSize : kWidth;

  char* data;
  long long stride;

  // Whether the vector at `column`, and so each after it, can move in wide accesses.
  SOFTFUSE_DEVICE bool wide(int column) const {
    if (kAlwaysWide || kWidth == 1) return true;
    return stride == kSize && misalignment(data + column * kSize) % (kPiece * kSize) == 0;
  }

  SOFTFUSE_DEVICE char* at(int column) const { return data + column * stride; }
  SOFTFUSE_DEVICE char* wide_at(int column) const { return kWidth == 1 ? at(column) : data + 1ll * column * kSize; }

  // Calls use(e, pair) for every even element e of the vectors at first, first + step, ...
  // All loads are issued before the first use. Elements outside [0, end) hold anything, and no
  // 16-byte unit that is wholly outside the row is touched.
  template <int kVectors, class Use>
  SOFTFUSE_DEVICE void read(int first, int step, int end, Use use) const {
    constexpr int kPieces = kVectors * kWidth / kPiece, kPairs = (kPiece + 1) / 2;
    const auto start = [&](int piece) { return first + piece * kPiece / kWidth * step + piece * kPiece % kWidth; };
    Packed<T, kPiece> pieces[kPieces] = {};
    if (wide(first)) {
      SOFTFUSE_UNROLL
      for (int i = 0; i < kPieces; ++i)
        if (start(i) < end && (kPiece == kWidth || start(i) > -kPiece)) pieces[i] = as<Packed<T, kPiece>>(wide_at(start(i)));
    } else {
      const auto element = [&](int column) { return unsigned(column) < end ? as<Bits<T>>(at(column)) : Bits<T>(); };
      SOFTFUSE_UNROLL
      for (int i = 0; i < kPieces * kPairs; ++i) {
        const int column = start(i / kPairs) + i % kPairs * 2;
        pieces[i / kPairs].set(i % kPairs, Number<T>::join(element(column), element(column + 1)));
      }
    }
    SOFTFUSE_UNROLL
    for (int i = 0; i < kPieces * kPairs; ++i) use(i / kPairs * kPiece + i % kPairs * 2, pieces[i / kPairs].pair(i % kPairs));
  }

  // Writes the part of a vector that lies in [0, end). The caller has aligned it.
  SOFTFUSE_DEVICE void write(int column, int end, Packed<T, kWidth> vector) const {
    if (column >= end) return;
    if (kAlwaysWide || kWidth == 1 || (column >= 0 && column <= end - kWidth)) {
      as<Packed<T, kWidth>>(wide_at(column)) = vector;
      return;
    }
    SOFTFUSE_UNROLL
    for (int e = 0; e < kWidth; ++e)
      if (unsigned(column + e) < end) as<Bits<T>>(wide_at(column) + e * kSize) = Number<T>::part(vector.pair(e / 2), e % 2);
  }
};

template <class P>
struct RowChunk {
  using Out = typename P::Out;
  static constexpr int kWidth = P::kWidth, kVectors = P::kVectors;
  using Vector = Packed<Out, kWidth>;

  float value[kVectors * kWidth];

  // Loads the logits of the vectors at first, first + step, ... Columns outside [0, end) are hidden.
  template <class Input>
  SOFTFUSE_DEVICE void load(const P& p, const Input& x, const Batch& batch, int row, float scale, int first, int step,
                            int end) {
    x.template read<kVectors>(first, step, end, [&](int e, Pair<typename P::In> pair) {
      both(e, Number<typename P::In>::unpack(pair), [&](float, float score) { return scaled(score, scale); });
    });
    if constexpr (P::kBiased)
      line<typename P::Bias>(p.bias, batch, row).template read<kVectors>(first, step, end, [&](int e, auto pair) {
        both(e, Number<typename P::Bias>::unpack(pair), [&](float score, float bias) { return add_bias(p, score, bias); });
      });
    if constexpr (P::kMasked)
      line<bool>(p.mask, batch, row).template read<kVectors>(first, step, end, [&](int e, Pair<bool> pair) {
        const uchar2 visible = {Number<bool>::part(pair, 0), Number<bool>::part(pair, 1)};
        both(e, visible, [](float logit, bool is_visible) { return hide_unless(is_visible, logit); });
      });
    SOFTFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int column = first + v * step;
      if (kWidth > 2 && column >= 0 && column <= end - kWidth) continue;
      SOFTFUSE_UNROLL
      for (int e = 0; e < kWidth; ++e)
        value[v * kWidth + e] = hide_unless(unsigned(column + e) < end, value[v * kWidth + e]);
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
  template <class T>
  static SOFTFUSE_DEVICE Line<T, kWidth, false> line(const View& view, const Batch& batch, int row) {
    return {view.at(batch, row), view.column_stride};
  }

  template <class Two, class Step>
  SOFTFUSE_DEVICE void both(int e, Two operands, Step step) {
    value[e] = step(value[e], operands.x);
    if constexpr (kWidth > 1) value[e + 1] = step(value[e + 1], operands.y);
  }
};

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
};

}  // namespace softfuse
