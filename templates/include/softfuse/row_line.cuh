// Moves a thread's vectors of one row of one tensor.
#pragma once

#include "view.cuh"

namespace softfuse {

// A thread's vectors, `step` columns apart, and the part of the row that counts. Columns are counted
// from the thread's first, which is up to a vector before the row's start.
struct Reach {
  int step, begin, end;

  // For `width` columns from `column` on, in vector v. Only vector 0 can start before the row.
  SOFTFUSE_DEVICE bool touches(int v, int column, int width) const {
    return column < end && (v > 0 || column + width > begin);
  }
  SOFTFUSE_DEVICE bool covers(int v, int column, int width) const {
    return column + width <= end && (v > 0 || column >= begin);
  }
};

// How far a row's vectors can be trusted to be aligned and whole.
enum class Fit {
  kAny,
  kWhole,   // Every vector is aligned, and wholly in or out of the row.
  kShared,  // The same, and there is memory to read past the row's end.
};

template <class T, int kWidth, int kVectors, Fit kFit>
struct Line {
  static constexpr int kSize = sizeof(Bits<T>), kPiece = kWidth * kSize > 16 ? 16 / kSize : kWidth;
  using Piece = Packed<T, kPiece>;

  char* first;  // the thread's first element
  long long stride;  // between elements, or with Fit::kShared between vectors
  char* tensor_end = nullptr;

  // Calls use(e, pair) for the thread's elements e and e + 1. All loads are issued before the first
  // use. Elements out of reach hold anything, and a 16-byte unit wholly out of reach is not touched.
  template <class Use>
  SOFTFUSE_DEVICE void read(Reach reach, Use use) const {
    constexpr int kPieces = kWidth / kPiece;
    Piece pieces[kVectors][kPieces] = {};
    if (kFit != Fit::kAny || kWidth == 1 || can_read_wide(reach)) {
      each_vector(reach, kWidth == 1 ? stride : kSize, [&](int v, int column, char* at) {
        SOFTFUSE_UNROLL
        for (int i = 0; i < kPieces; ++i)
          if (kFit == Fit::kShared || reach.touches(v, column + i * kPiece, kPiece))
            pieces[v][i] = reinterpret_cast<Piece*>(at)[i];
      });
    } else {
      each_vector(reach, stride, [&](int v, int column, char* at) {
        const auto element = [&](int e) {
          return reach.touches(v, column + e, 1) ? as<Bits<T>>(at + e * stride) : Bits<T>();
        };
        SOFTFUSE_UNROLL
        for (int e = 0; e < kWidth; e += 2)
          pieces[v][e / kPiece].set(e % kPiece / 2, Number<T>::join(element(e), element(e + 1)));
      });
    }
    SOFTFUSE_UNROLL
    for (int e = 0; e < kVectors * kWidth; e += kWidth > 1 ? 2 : 1)
      use(e, pieces[e / kWidth][e % kWidth / kPiece].pair(e % kPiece / 2));
  }

  // Starts copying aligned vectors of 16 bytes to shared memory.
  SOFTFUSE_DEVICE void fetch(Reach reach, Packed<T, kWidth>* to, int apart) const {
    const auto each = [&](auto copy) {
      each_vector(reach, kSize, [&](int v, int column, char* at) {
        if (reach.touches(v, column, kWidth)) copy(to + v * apart, at);
      });
    };
    if (kFit == Fit::kAny && rarely(passes_end(reach)))
      each([&](void* unit, char* at) { copy_unit_before(tensor_end, unit, at); });
    else each([](void* unit, char* at) { copy_unit_async(unit, at); });
  }

  // Writes what is in reach of vector(0), vector(1), ... The caller has aligned them.
  template <class Vectors>
  SOFTFUSE_DEVICE void write(Reach reach, Vectors vector) const {
    reach.end = opaque(reach.end);
    each_vector(reach, kWidth == 1 ? stride : kSize, [&](int v, int column, char* at) {
      const Packed<T, kWidth> packed = vector(v);
      if (!reach.touches(v, column, kWidth)) return;
      if (kFit != Fit::kAny || kWidth == 1 || reach.covers(v, column, kWidth)) {
        as<Packed<T, kWidth>>(at) = packed;
        return;
      }
      SOFTFUSE_UNROLL
      for (int e = 0; e < kWidth; ++e)
        if (reach.touches(v, column + e, 1)) as<Bits<T>>(at + e * kSize) = Number<T>::part(packed.pair(e / 2), e % 2);
    });
  }

 private:
  // A wide load may take in the next row's first elements, but must not pass the tensor's end.
  SOFTFUSE_DEVICE bool passes_end(Reach reach) const {
    const int columns = min((kVectors - 1) * reach.step, reach.end - 1) + kWidth;
    return first + 1ll * columns * kSize > tensor_end;
  }

  SOFTFUSE_DEVICE bool can_read_wide(Reach reach) const {
    return stride == kSize && misalignment(first) % sizeof(Piece) == 0 && !passes_end(reach);
  }

  template <class F>
  SOFTFUSE_DEVICE void each_vector(Reach reach, long long element_stride, F f) const {
    const long long jump = kFit == Fit::kShared ? stride : opaque(reach.step * element_stride);
    char* at = first;
    SOFTFUSE_UNROLL
    for (int v = 0; v < kVectors; ++v, at += jump) f(v, v * reach.step, at);
  }
};

}  // namespace softfuse
