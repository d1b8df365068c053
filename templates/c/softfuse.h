/* The types of every C library that softfuse generates. */
#ifndef SOFTFUSE_H
#define SOFTFUSE_H

#include <stddef.h>
#include <stdint.h>

typedef enum { SOFTFUSE_MATMUL_SOFTMAX, SOFTFUSE_SOFTMAX, SOFTFUSE_ATTENTION } softfuse_op;

typedef enum {
  SOFTFUSE_FLOAT16,
  SOFTFUSE_BFLOAT16,
  SOFTFUSE_FLOAT32,
  SOFTFUSE_FLOAT64,
  SOFTFUSE_INT32,
  SOFTFUSE_INT64,
  SOFTFUSE_BOOL
} softfuse_dtype;

typedef enum { SOFTFUSE_NOT_CAUSAL, SOFTFUSE_TOP_LEFT, SOFTFUSE_BOTTOM_RIGHT, SOFTFUSE_CACHE_END } softfuse_causal;

typedef enum {
  SOFTFUSE_OK,
  SOFTFUSE_BAD_STRUCT,
  SOFTFUSE_BAD_SIZE,
  SOFTFUSE_BAD_OPTION,
  SOFTFUSE_BAD_TENSOR,
  SOFTFUSE_BAD_SCORE_MOD,
  SOFTFUSE_BAD_WORKSPACE,
  SOFTFUSE_NO_KERNEL,
  SOFTFUSE_CANNOT_SERVE,
  SOFTFUSE_NO_CONTEXT,
  SOFTFUSE_DRIVER_ERROR
} softfuse_status;

/* A batch of matrices on the device. Strides count elements, and are 0 along an axis that broadcasts.
   A tensor that is left out has no data. */
typedef struct {
  const void* data;
  int64_t dtype; /* a softfuse_dtype */
  int64_t batch_stride, head_stride, row_stride, column_stride;
} softfuse_tensor;

/* A tensor that a score_mod reads, in the dtype and with the axes that it was traced with. Strides count bytes. */
typedef struct {
  const void* data;
  int64_t size[4], stride[4];
} softfuse_capture;

/* Start from SOFTFUSE_ARGUMENTS. Later releases add fields at the end, whose defaults are 0. */
typedef struct {
  size_t size; /* of this struct */
  int64_t op;  /* a softfuse_op */
  float scale, bias_scale;
  int64_t batch, heads;

  int64_t key_heads;   /* attention's keys and values. 0 means `heads` */
  int64_t m, n, k;     /* The logits are [batch, heads, m, n]. k is the depth, and softmax has none */
  int64_t value_depth; /* attention's. 0 means `k` */

  softfuse_tensor a, b;              /* matmul_softmax: [m, k] and [k, n] */
  softfuse_tensor x;                 /* softmax: [m, n] */
  softfuse_tensor query, key, value; /* attention: [m, k], [n, k] and [n, value_depth] */
  softfuse_tensor out; /* [m, n], or attention's [m, value_depth]. It may be x or bias, and must overlap no other */

  softfuse_tensor bias, mask, probs; /* optional, [m, n] */
  softfuse_tensor lengths, sink, lse; /* optional, [m, 1] */
  softfuse_tensor scale_tensor;       /* optional, one element that stands in for `scale` */
  int64_t causal;                     /* a softfuse_causal */
  int64_t log, tf32;                  /* 0 or 1 */

  int64_t score_mod; /* 0, or its number in the library's header, which says how many of these it takes */
  const softfuse_capture* captures;
  const double* numbers;
} softfuse_arguments;

#define SOFTFUSE_ARGUMENTS(op) {sizeof(softfuse_arguments), op, 1, 1, 1, 1}

#endif
