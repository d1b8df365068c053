// Checks a call's arguments, and gives them the names that plans use. See Problem.values in problem.py.
#pragma once

#include <softfuse.h>

#include <algorithm>
#include <cmath>
#include <cstring>

namespace {

using Int = long long;

// Plans never divide a negative number. They may divide by 0 for sizes that their conditions then refuse.
constexpr Int floor_div(Int a, Int b) { return b ? a / b : 0; }
constexpr Int modulo(Int a, Int b) { return b ? a % b : 0; }
constexpr Int ceil_div(Int a, Int b) { return floor_div(a + b - 1, b); }
constexpr Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }
constexpr Int ceil_log2(Int a) { return a > 1 ? 64 - __builtin_clzll(a - 1) : 0; }
constexpr Int ceil_pow2(Int a) { return Int(1) << ceil_log2(a); }
template <class... T>
constexpr Int min(T... x) { return std::min({Int(x)...}); }
template <class... T>
constexpr Int max(T... x) { return std::max({Int(x)...}); }

// Strides are in bytes. Heads take two axes: the keys' heads, and the query heads of each.
struct Tensor {
  Int present, address, batch0, batch1, batch2, row, column, type, bytes;
};

struct Capture {
  Int address, stride0, stride1, stride2, stride3, size0, size1, size2, size3;
};

struct Values {
  softfuse_arguments given;
  Int batch0, batch1, batch2, batch, m, n, k, value_depth, causal;
  Int sms, shared_bytes, largest_cluster;
  Tensor a, b, x, query, key, value, out, bias, mask, probs, lengths, sink, lse, scale_tensor, workspace;
  Tensor batch_index, head_index, row_index;
  float scale, bias_scale;

  const Tensor& first() const { return a.present ? a : x.present ? x : query; }

  Capture capture(int slot) const {
    const auto& [data, size, stride] = given.captures[slot];
    return {Int(data), stride[0], stride[1], stride[2], stride[3], size[0], size[1], size[2], size[3]};
  }

  softfuse_status read(const softfuse_arguments* arguments) {
    if (!arguments || arguments->size != sizeof given) return SOFTFUSE_BAD_STRUCT;
    given = *arguments;
    const bool multiplies = given.op == SOFTFUSE_MATMUL_SOFTMAX, attends = given.op == SOFTFUSE_ATTENTION;
    scale = given.scale, bias_scale = given.bias_scale, causal = given.causal;
    m = given.m, n = given.n, k = multiplies || attends ? given.k : 0;
    value_depth = !attends ? 0 : given.value_depth ? given.value_depth : k;
    batch0 = given.batch, batch1 = attends && given.key_heads ? given.key_heads : given.heads;
    batch2 = floor_div(given.heads, batch1);
    if (min(batch0, batch1, batch2, m, n) < 1 || (multiplies && k < 1) || (attends && min(k, value_depth) < 1) ||
        batch1 * batch2 != given.heads || max(n, k, value_depth) >> 31 || 1.0 * batch0 * given.heads * m >= 0x1p31)
      return SOFTFUSE_BAD_SIZE;
    batch = batch0 * given.heads;
    if (given.op < 0 || given.op > SOFTFUSE_ATTENTION || causal < 0 || causal > SOFTFUSE_CACHE_END ||
        (given.log | given.tf32) & ~1 || !std::isfinite(scale) || !std::isfinite(bias_scale) ||
        (causal == SOFTFUSE_BOTTOM_RIGHT && given.lengths.data && m != n))
      return SOFTFUSE_BAD_OPTION;

    constexpr unsigned kFloats = 0b111, kScalars = 0b1111, kIntegers = 0b110000;
    if (bias_scale == 0) given.bias.data = nullptr;
    std::swap(given.b.row_stride, given.b.column_stride);  // seen as [n, k]
    bool fine = true;
    const auto take = [&](Tensor& to, const softfuse_tensor& from, bool needed, unsigned types, Int rows, Int columns) {
      if (needed || from.data) fine &= convert(to, from, types, rows, columns);
    };
    if (multiplies) take(a, given.a, true, kFloats, m, k), take(b, given.b, true, 1 << a.type, n, k);
    else if (!attends) take(x, given.x, true, kFloats, m, n);
    else {
      take(query, given.query, true, kFloats, m, k);
      take(key, given.key, true, 1 << query.type, n, k);
      take(value, given.value, true, 1 << query.type, n, value_depth);
      take(probs, given.probs, false, 1 << query.type, m, n);
    }
    take(out, given.out, true, kFloats, m, attends ? value_depth : n);
    take(bias, given.bias, false, kFloats, m, n);
    take(mask, given.mask, false, 1 << SOFTFUSE_BOOL, m, n);
    take(lengths, given.lengths, false, kIntegers, m, 1);
    take(sink, given.sink, false, kScalars, m, 1);
    take(lse, given.lse, false, 1 << SOFTFUSE_FLOAT32, m, 1);
    take(scale_tensor, given.scale_tensor, false, kScalars, 1, 1);
    batch_index.batch0 = row_index.row = head_index.batch2 = 1, head_index.batch1 = batch2;
    return fine ? SOFTFUSE_OK : SOFTFUSE_BAD_TENSOR;
  }

 private:
  bool convert(Tensor& to, const softfuse_tensor& from, unsigned types, Int rows, Int columns) const {
    constexpr Int kSizes[] = {2, 2, 4, 8, 4, 8, 1};
    if (!from.data || from.dtype < 0 || from.dtype > SOFTFUSE_BOOL || !(types >> from.dtype & 1)) return false;
    const Int size = kSizes[from.dtype];
    const bool grouped = &to == &key || &to == &value, written = &to == &out || &to == &probs || &to == &lse;
    const Int counts[] = {batch0, batch1, batch2, rows, columns};
    Int strides[] = {from.batch_stride, from.head_stride * (grouped ? 1 : batch2), grouped ? 0 : from.head_stride,
                     from.row_stride, columns > 1 ? from.column_stride : 1};
    Int bytes = size;
    for (int axis = 0; axis < 5; ++axis) {
      strides[axis] *= counts[axis] > 1 || axis == 4 ? size : 0;
      if (strides[axis] < 0 || (written && counts[axis] > 1 && !strides[axis])) return false;
      bytes += (counts[axis] - 1) * strides[axis];
    }
    to = {1, Int(from.data), strides[0], strides[1], strides[2], strides[3], strides[4], from.dtype, bytes};
    return to.address % size == 0;
  }
};

}  // namespace
