/* Stands in for libcuda.so.1 as an H100 that launches nothing, and keeps what it was asked. */
#include <cuda.h>
#include <string.h>

int capability = 90, blocks_per_sm = 1, launches;
struct { char entry[64]; unsigned blocks, threads, shared_bytes; char arguments[4096]; } launched[2];

CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR   ? capability / 10
           : which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? capability % 10
           : which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT     ? 132
                                                                   : 227 * 1024;
  return 0;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option* a, void** b, unsigned c,
                           CUlibraryOption* d, void** e, unsigned f) {
  *library = (CUlibrary)code;
  return memcmp(code, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : 0;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  return *kernel = (CUkernel)name, 0;
}
CUresult cuKernelSetAttribute(CUfunction_attribute which, int value, CUkernel kernel, CUdevice device) { return 0; }
CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction function, const CUlaunchConfig* config) {
  return *count = 66, 0;
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* count, CUfunction function, int threads, size_t bytes) {
  return *count = blocks_per_sm, 0;
}

/* The map's sizes, strides and box, plainly. */
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave a, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion b, CUtensorMapFloatOOBfill c) {
  const cuuint64_t words[16] = {(cuuint64_t)address, sizes[0],     sizes[1],   sizes[2],   sizes[3], sizes[4],
                                strides[0],          strides[1],   strides[2], strides[3], box[0],   box[1],
                                1 << type,           16 << swizzle};
  memcpy(map, words, sizeof words);
  return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  const int i = launches++ % 2;
  strcpy(launched[i].entry, (const char*)function);
  launched[i].blocks = config->gridDimX, launched[i].threads = config->blockDimX,
  launched[i].shared_bytes = config->sharedMemBytes;
  memcpy(launched[i].arguments, *arguments, sizeof launched[i].arguments);
  return 0;
}
