// The steps that a generated score_mod is made of. Each does what PyTorch's function of that name does.
#pragma once

#include "view.cuh"

namespace softfuse::mod {

// `known` is false for what depends on an index out of range or a division by 0. The compiler drops it elsewhere.
template <class T>
struct Value {
  T x;
  bool known = true;
};

SOFTFUSE_DEVICE float logit(Value<float> a) { return a.known ? a.x : __int_as_float(0x7fffffff); }

// A tensor that the function indexes. Strides are in bytes.
struct Capture {
  char* data;
  long long stride[4];
  int size[4];
};

template <class T, class Element>
SOFTFUSE_DEVICE T element(Element* at) { return *at; }
template <class T>
SOFTFUSE_DEVICE T element(cutlass::half_t* at) { return widen<cutlass::half_t>(as<unsigned short>(at)); }
template <class T>
SOFTFUSE_DEVICE T element(cutlass::bfloat16_t* at) { return widen<cutlass::bfloat16_t>(as<unsigned short>(at)); }

// An index out of range becomes 0, so that there is no branch, and repeated reads can be merged.
template <class T, class Element, class... Index>
SOFTFUSE_DEVICE Value<T> read(const Capture& tensor, Value<Index>... indices) {
  char* at = tensor.data;
  bool known = true;
  int axis = 0;
  const auto step = [&](auto index) {
    const int size = tensor.size[axis];
    const auto place = index.x < 0 ? index.x + size : index.x;
    const bool inside = index.known & (place >= 0) & (place < size);
    at += unsigned(inside ? place : 0) * tensor.stride[axis++];
    known &= inside;
  };
  (step(indices), ...);
  return {element<T>(reinterpret_cast<Element*>(at)), known};
}

template <class T>
SOFTFUSE_DEVICE Value<T> where(Value<bool> condition, Value<T> a, Value<T> b) {
  return {condition.x ? a.x : b.x, bool(condition.known & (condition.x ? a.known : b.known))};
}

// Integers wrap around. Products are rounded on their own, for the reason that `scaled` gives.
SOFTFUSE_DEVICE unsigned wrapping(int x) { return x; }
SOFTFUSE_DEVICE unsigned long long wrapping(long long x) { return x; }
SOFTFUSE_DEVICE float wrapping(float x) { return x; }
SOFTFUSE_DEVICE float product(float x, float y) { return __fmul_rn(x, y); }
template <class T>
SOFTFUSE_DEVICE auto product(T x, T y) { return wrapping(x) * wrapping(y); }

SOFTFUSE_DEVICE float magnitude(float x) { return fabsf(x); }
template <class T>
SOFTFUSE_DEVICE auto magnitude(T x) { return x < 0 ? 0 - wrapping(x) : wrapping(x); }

#define SOFTFUSE_UNARY(name, result)                \
  template <class T, class A>                       \
  SOFTFUSE_DEVICE Value<T> name(Value<A> operand) { \
    const A a = operand.x;                          \
    return {T(result), operand.known};              \
  }

#define SOFTFUSE_BINARY(name, result)                            \
  template <class T, class A>                                    \
  SOFTFUSE_DEVICE Value<T> name(Value<A> left, Value<A> right) { \
    const A a = left.x, b = right.x;                             \
    return {T(result), bool(left.known & right.known)};          \
  }

SOFTFUSE_UNARY(cast, a)
SOFTFUSE_UNARY(half, widen<cutlass::half_t>(narrow<cutlass::half_t>(a)))
SOFTFUSE_UNARY(bfloat16, widen<cutlass::bfloat16_t>(narrow<cutlass::bfloat16_t>(a)))
SOFTFUSE_UNARY(neg, -wrapping(a))
SOFTFUSE_UNARY(abs, magnitude(a))
SOFTFUSE_UNARY(logical_not, !a)
SOFTFUSE_UNARY(bitwise_not, ~a)
SOFTFUSE_UNARY(floor, floorf(a))
SOFTFUSE_UNARY(tanh, tanhf(a))
SOFTFUSE_UNARY(exp, expf(a))
SOFTFUSE_UNARY(exp2, exp2f(a))
SOFTFUSE_UNARY(log, logf(a))
SOFTFUSE_UNARY(log2, log2f(a))
SOFTFUSE_UNARY(sqrt, sqrtf(a))
SOFTFUSE_UNARY(sigmoid, 1 / (1 + expf(-a)))

SOFTFUSE_BINARY(add, wrapping(a) + wrapping(b))
SOFTFUSE_BINARY(sub, wrapping(a) - wrapping(b))
SOFTFUSE_BINARY(mul, product(a, b))
SOFTFUSE_BINARY(div, a / b)
SOFTFUSE_BINARY(pow, powf(a, b))
SOFTFUSE_BINARY(minimum, a != a || a < b ? a : b)
SOFTFUSE_BINARY(maximum, a != a || a > b ? a : b)
SOFTFUSE_BINARY(bitwise_and, a & b)
SOFTFUSE_BINARY(bitwise_or, a | b)
SOFTFUSE_BINARY(bitwise_xor, a ^ b)
SOFTFUSE_BINARY(eq, a == b)
SOFTFUSE_BINARY(ne, a != b)
SOFTFUSE_BINARY(lt, a < b)
SOFTFUSE_BINARY(le, a <= b)
SOFTFUSE_BINARY(gt, a > b)
SOFTFUSE_BINARY(ge, a >= b)

#undef SOFTFUSE_UNARY
#undef SOFTFUSE_BINARY

// Both round down, as Python's do.
template <class T>
SOFTFUSE_DEVICE Value<T> floor_divide(Value<T> a, Value<T> b) {
  const T divisor = b.x ? b.x : 1, quotient = a.x / divisor, rest = a.x - quotient * divisor;
  return {quotient - (rest != 0 && (rest ^ divisor) < 0), bool(a.known & b.known & (b.x != 0))};
}

template <class T>
SOFTFUSE_DEVICE Value<T> remainder(Value<T> a, Value<T> b) {
  return sub<T>(a, mul<T>(floor_divide(a, b), b));
}

}  // namespace softfuse::mod
