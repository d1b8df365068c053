// The types that kernel arguments are made of. FIELD_FORMATS in plan.py packs them.
//
// Every kernel takes one generated struct, `P` in these headers. Its static members are what the
// generator decided, and its fields are the call's run-time values.
#pragma once

#include "number.cuh"

namespace softfuse {

// Divides a non-negative int by multiplying.
struct Divisor {
  int value;
  unsigned multiplier;
  int shift;

  SOFTFUSE_DEVICE int quotient(int x) const {
    return static_cast<unsigned long long>(unsigned(x)) * multiplier >> shift;
  }
  SOFTFUSE_DEVICE int remainder(int x) const { return x - quotient(x) * value; }
};

// A position along the three batch axes, outermost first.
struct Batch {
  int index[3];

  template <class P>
  SOFTFUSE_DEVICE Batch(const P& p, int flat) {
    const int outer = p.batch2.quotient(flat);
    index[0] = p.batch1.quotient(outer);
    index[1] = p.batch1.remainder(outer);
    index[2] = p.batch2.remainder(flat);
  }
};

// A batch of matrices. Strides are in bytes, and 0 along an axis that broadcasts. An argument that
// the caller left out has no data.
struct View {
  enum Type : long long { kFloat16, kBfloat16, kFloat32, kFloat64, kInt32, kInt64, kBool };

  char* data;
  long long batch_stride[3], row_stride, column_stride;
  Type type;
  long long bytes;  // from the first element to the end of the last

  SOFTFUSE_DEVICE char* end() const { return data + bytes; }

  SOFTFUSE_DEVICE char* at(const Batch& batch, int row, int column = 0) const {
    long long offset = row * row_stride + column * column_stride;
    SOFTFUSE_UNROLL
    for (int axis = 0; axis < 3; ++axis) offset += batch.index[axis] * batch_stride[axis];
    return data + offset;
  }

  // For arguments read once per row, whose type is not worth a kernel of its own.
  SOFTFUSE_DEVICE float read_float(char* address) const {
    if (type == kFloat32) return as<float>(address);
    if (type == kFloat64) return as<double>(address);
    const auto bits = as<unsigned short>(address);
    return type == kFloat16 ? widen<cutlass::half_t>(bits) : widen<cutlass::bfloat16_t>(bits);
  }
  SOFTFUSE_DEVICE long long read_integer(char* address) const {
    return type == kInt32 ? as<int>(address) : as<long long>(address);
  }
};

struct alignas(64) TensorMap {
  char opaque[128];
};

using NoMap = decltype(nullptr);

SOFTFUSE_DEVICE const TensorMap* map_address(const TensorMap& map) { return &map; }
SOFTFUSE_DEVICE const TensorMap* map_address(NoMap) { return nullptr; }

// How a matrix travels through shared memory. staging.py describes each way.
enum class Access { kNone, kOneRow, kBoxes, kDense, kSpans, kStrided };

struct Staging {
  Access access;
  int box_bytes, buffer_bytes;
};

// Bytes from the last boundary.
SOFTFUSE_DEVICE int misalignment(const void* address, int boundary = 16) {
  return reinterpret_cast<unsigned long long>(address) & (boundary - 1);
}

// Copies 16 aligned bytes from global to shared memory, past L1 and without a register.
// Those from `bytes` on become zeros.
SOFTFUSE_DEVICE void copy_unit_async(void* to, const void* from, int bytes = 16) {
  const unsigned shared = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(from), "r"(bytes) : "memory");
}

SOFTFUSE_DEVICE void copy_bytes(char* to, const char* from, int bytes) {
  _Pragma("unroll 1")
  for (int i = 0; i < bytes; ++i) to[i] = from[i];
}

// For a unit that may pass its tensor's end. A shortened copy would be safe, but memcheck counts it as 16 bytes.
SOFTFUSE_DEVICE void copy_unit_before(const char* end, void* to, const char* from) {
  if (rarely(from > end - 16)) copy_bytes(static_cast<char*>(to), from, end - from);
  else copy_unit_async(to, from);
}

SOFTFUSE_DEVICE void await_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Lets the next kernel in the stream start while this one is still running.
SOFTFUSE_DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// So each kernel calls this before it touches global memory.
SOFTFUSE_DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  allow_next_kernel();
}

}  // namespace softfuse
