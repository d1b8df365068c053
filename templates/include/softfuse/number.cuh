// Element types as raw bits, and their conversions to and from float.
//
// CUTLASS's types serve only as tags here. Their headers would triple a row kernel's compile time.
#pragma once

namespace cutlass {
struct half_t;
struct bfloat16_t;
}  // namespace cutlass

#define SOFTFUSE_DEVICE __device__ __forceinline__
#define SOFTFUSE_UNROLL _Pragma("unroll")

namespace softfuse {

constexpr unsigned kAllLanes = ~0u;
constexpr float kLog2E = 1.4426950408889634f;

// Moves what depends on it out of the usual path's way in the instruction cache.
SOFTFUSE_DEVICE bool rarely(bool condition) { return __builtin_expect(condition, false); }

SOFTFUSE_DEVICE float minus_infinity() { return __int_as_float(0xff800000); }

SOFTFUSE_DEVICE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

SOFTFUSE_DEVICE float reciprocal_fast(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Hides where a value came from. The compiler otherwise works each address and each bound out from
// scratch, or keeps dozens of them alive through a whole loop.
SOFTFUSE_DEVICE long long opaque(long long x) {
  asm volatile("" : "+l"(x));
  return x;
}

SOFTFUSE_DEVICE char* opaque(char* x) {
  asm volatile("" : "+l"(x));
  __builtin_assume(__isGlobal(x));
  return x;
}

SOFTFUSE_DEVICE int opaque(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

// `Bits` stores one element and `Pair` two neighbours.
template <class T>
struct Number;

template <>
struct Number<float> {
  using Bits = float;
  using Pair = float2;
  static SOFTFUSE_DEVICE Pair join(Bits low, Bits high) { return {low, high}; }
  static SOFTFUSE_DEVICE Bits part(Pair pair, int i) { return i ? pair.y : pair.x; }
  static SOFTFUSE_DEVICE Pair pack(float low, float high) { return {low, high}; }
  static SOFTFUSE_DEVICE float2 unpack(Pair pair) { return pair; }
};

template <class Element, class Both>
struct PackedBits {
  using Bits = Element;
  using Pair = Both;
  static SOFTFUSE_DEVICE Pair join(Bits low, Bits high) { return low | Pair(high) << 8 * sizeof(Bits); }
  static SOFTFUSE_DEVICE Bits part(Pair pair, int i) { return pair >> i * 8 * sizeof(Bits); }
};

template <>
struct Number<bool> : PackedBits<unsigned char, unsigned short> {};

template <>
struct Number<cutlass::half_t> : PackedBits<unsigned short, unsigned> {
  static SOFTFUSE_DEVICE Pair pack(float low, float high) {
    Pair pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static SOFTFUSE_DEVICE float2 unpack(Pair pair) {
    float2 x;
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(x.x), "=f"(x.y) : "r"(pair));
    return x;
  }
  static SOFTFUSE_DEVICE Pair fma(Pair a, Pair b, Pair c) {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
  }
};

template <>
struct Number<cutlass::bfloat16_t> : PackedBits<unsigned short, unsigned> {
  static SOFTFUSE_DEVICE Pair pack(float low, float high) {
    Pair pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static SOFTFUSE_DEVICE float2 unpack(Pair pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
  static SOFTFUSE_DEVICE Pair fma(Pair a, Pair b, Pair c) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
  }
};

template <class T>
using Bits = typename Number<T>::Bits;
template <class T>
using Pair = typename Number<T>::Pair;

template <class T>
SOFTFUSE_DEVICE float widen(Bits<T> bits) {
  return Number<T>::unpack(Number<T>::join(bits, 0)).x;
}

template <class T>
SOFTFUSE_DEVICE Bits<T> narrow(float x) {
  return Number<T>::part(Number<T>::pack(x, 0), 0);
}

// Neighbouring elements that move in accesses of up to 16 bytes.
template <class T, int kCount>
struct alignas(kCount * sizeof(Bits<T>) < 16 ? kCount * sizeof(Bits<T>) : 16) Packed {
  Pair<T> pairs[kCount / 2];

  SOFTFUSE_DEVICE Pair<T> pair(int i) const { return pairs[i]; }
  SOFTFUSE_DEVICE void set(int i, Pair<T> pair) { pairs[i] = pair; }
};

template <class T>
struct Packed<T, 1> {
  Bits<T> bits;

  SOFTFUSE_DEVICE Pair<T> pair(int) const { return Number<T>::join(bits, 0); }
  SOFTFUSE_DEVICE void set(int, Pair<T> pair) { bits = Number<T>::part(pair, 0); }
};

// Memory at a byte address, seen as a T.
template <class T>
SOFTFUSE_DEVICE T& as(void* address) {
  return *static_cast<T*>(address);
}

}  // namespace softfuse
