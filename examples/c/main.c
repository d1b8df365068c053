/* Runs and times all three operations without Python. docs/shipping.md says how to build it.
   Each line of output has a checksum of the result's bits. */
#include <cuda.h>
#include <kernels.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static void require(int failed, const char* what) {
  if (failed) fprintf(stderr, "%s\n", what), exit(1);
}

static void* allocate(size_t bytes) {
  CUdeviceptr address;
  require(cuMemAlloc(&address, bytes ? bytes : 1), "out of GPU memory");
  return (void*)address;
}

/* Dense float16 matrices. Their values lie between -2 and 2, and depend only on the index and the seed. */
static softfuse_tensor tensor(const softfuse_arguments* call, int64_t rows, int64_t columns, uint32_t seed) {
  const size_t count = call->batch * call->heads * rows * columns;
  uint16_t* bits = malloc(2 * count);
  require(!bits, "out of memory");
  for (size_t i = 0; i < count; ++i) bits[i] = ((uint32_t)i * seed >> 16 & 0x8fff) | 0x3000;
  void* data = allocate(2 * count);
  require(cuMemcpyHtoD((CUdeviceptr)data, bits, 2 * count), "the copy to the GPU failed");
  free(bits);
  return (softfuse_tensor){data, SOFTFUSE_FLOAT16, call->heads * rows * columns, rows * columns, columns, 1};
}

static double microseconds(void) {
  struct timespec now;
  timespec_get(&now, TIME_UTC);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static void run(const char* name, softfuse_arguments* call, int64_t out_columns) {
  enum { kCalls = 20 };
  call->out = tensor(call, call->m, out_columns, 0);
  size_t bytes;
  softfuse_status status = kernels_workspace_size(call, &bytes);
  require(status, kernels_status_message(status));
  void* workspace = allocate(bytes);

  double host, total;
  for (int round = 0; round < 2; ++round) { /* the first warms up */
    const double start = microseconds();
    for (int i = 0; i < kCalls && !status; ++i) status = kernels_run(call, workspace, bytes, NULL);
    host = microseconds() - start;
    require(status, kernels_status_message(status));
    require(cuStreamSynchronize(NULL), "the kernel failed");
    total = microseconds() - start;
  }

  const size_t count = call->batch * call->out.batch_stride;
  uint16_t* bits = malloc(2 * count);
  require(!bits || cuMemcpyDtoH(bits, (CUdeviceptr)call->out.data, 2 * count), "the copy from the GPU failed");
  unsigned long long checksum = 0;
  for (size_t i = 0; i < count; ++i) checksum += bits[i] * (i % 251 + 1);
  free(bits);
  printf("%s: checksum %llu, %.1f us a call, of which the host takes %.1f\n", name, checksum, total / kCalls,
         host / kCalls);
}

int main(void) {
  CUdevice device;
  CUcontext context;
  require(
      cuInit(0) || cuDeviceGet(&device, 0) || cuDevicePrimaryCtxRetain(&context, device) || cuCtxSetCurrent(context),
      "no GPU was found");

  softfuse_arguments maps = SOFTFUSE_ARGUMENTS(SOFTFUSE_MATMUL_SOFTMAX);
  maps.batch = 16, maps.m = maps.n = 4096, maps.k = 64, maps.scale = 0.125f;
  maps.a = tensor(&maps, maps.m, maps.k, 2654435761u);
  maps.b = tensor(&maps, maps.n, maps.k, 2246822519u);
  maps.b.row_stride = 1, maps.b.column_stride = maps.k; /* the transpose */
  run("matmul_softmax", &maps, maps.n);

  softfuse_arguments vocabulary = SOFTFUSE_ARGUMENTS(SOFTFUSE_SOFTMAX);
  vocabulary.m = 4096, vocabulary.n = 50257;
  vocabulary.x = tensor(&vocabulary, vocabulary.m, vocabulary.n, 2654435761u);
  run("softmax", &vocabulary, vocabulary.n);

  softfuse_arguments chess = SOFTFUSE_ARGUMENTS(SOFTFUSE_ATTENTION);
  chess.batch = 128, chess.heads = 12, chess.m = chess.n = chess.k = 64, chess.scale = 0.125f;
  chess.query = tensor(&chess, 64, 64, 2654435761u);
  chess.key = tensor(&chess, 64, 64, 2246822519u);
  chess.value = tensor(&chess, 64, 64, 3266489917u);
  chess.bias = tensor(&chess, 64, 64, 668265263u);
  run("attention", &chess, chess.k);
  return 0;
}
