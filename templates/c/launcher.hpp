// Picks one of a library's kernels for a call, and carries out its plan. The Python twin is launch.py.
#pragma once

#include <cuda.h>
#include <pthread.h>

#include <atomic>

#include "values.hpp"

namespace {

constexpr int kMostLaunches = 2, kMostArgumentBytes = 4096;

struct Launch {
  const char* entry;
  Int blocks, threads, shared_bytes, cluster;
  bool cooperative;
};

// What a plan works out for one call. The arguments are packed only when it is about to run.
struct Work {
  bool packs;
  Int workspace_bytes;
  Launch launches[kMostLaunches];
  CUresult error;
  int packed;
  alignas(64) char arguments[kMostArgumentBytes];

  template <class... T>
  void pack(T... members) {
    ((packed = round_up(packed, sizeof(T)), std::memcpy(arguments + packed, &members, sizeof(T)), packed += sizeof(T)),
     ...);
  }

  void pack_map(Int address, int element_bytes, const Int (&sizes)[5], const Int (&strides)[4],
                const cuuint32_t (&box)[5]) {
    const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
    cuuint64_t axes[9];
    std::copy(strides, strides + 4, std::copy(sizes, sizes + 5, axes));
    // Both enumerations count up by doubling sizes.
    const auto type = CUtensorMapDataType(CU_TENSOR_MAP_DATA_TYPE_UINT8 + ceil_log2(element_bytes));
    const auto swizzle = CUtensorMapSwizzle(CU_TENSOR_MAP_SWIZZLE_NONE + ceil_log2(box[0] * element_bytes / 16));
    const CUresult result = cuTensorMapEncodeTiled(reinterpret_cast<CUtensorMap*>(arguments + packed), type, 5,
                                                   reinterpret_cast<void*>(address), axes, axes + 5, box, steps,
                                                   CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                                   CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    packed += sizeof(CUtensorMap);
    if (result) error = result;
  }
};

struct Spec {
  Int op, dtype, out_dtype, bias_dtype;  // -1 without a bias
  bool masked, log, probs, tf32;
  Int score_mod, captures, numbers;

  bool matches(const Values& v) const {
    return op == v.given.op && dtype == v.first().type && out_dtype == v.out.type &&
           bias_dtype == (v.bias.present ? v.bias.type : -1) && masked == v.mask.present && log == v.given.log &&
           probs == v.probs.present && score_mod == v.given.score_mod &&
           tf32 == (v.given.tf32 && dtype == SOFTFUSE_FLOAT32 && op != SOFTFUSE_SOFTMAX);
  }

  bool has_its_inputs(const softfuse_arguments& given) const {
    if ((captures && !given.captures) || (numbers && !given.numbers)) return false;
    return std::all_of(given.captures, given.captures + captures, [](auto& capture) { return capture.data; });
  }
};

struct Kernel {
  Spec spec;
  int capability, largest_cluster;
  bool as_ptx;
  const char* code;
  bool (*chosen_for)(const Values&);
  bool (*plan)(const Values&, Work&);  // false if it cannot serve the call

  // Code is loaded on first use, and stays loaded.
  CUlibrary library;
  CUkernel functions[kMostLaunches];
  std::atomic<unsigned long long> ready_devices;

  CUresult load(CUdevice device, const Values& v, const Work& work) {
    const unsigned long long bit = device < 64 ? 1ull << device : 0;
    if (ready_devices & bit) return CUDA_SUCCESS;
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    CUresult error =
        library ? CUDA_SUCCESS : cuLibraryLoadData(&library, code, nullptr, nullptr, 0, nullptr, nullptr, 0);
    for (int i = 0; i < kMostLaunches && work.launches[i].entry && !error; ++i) {
      if (!functions[i]) error = cuLibraryGetKernel(&functions[i], library, work.launches[i].entry);
      if (!error)
        error =
            cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, v.shared_bytes, functions[i], device);
      if (!error && largest_cluster > 8)
        error = cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1, functions[i], device);
    }
    if (!error) ready_devices |= bit;
    pthread_mutex_unlock(&lock);
    return error;
  }
};

struct LaunchConfig : CUlaunchConfig {
  CUlaunchAttribute list[3];

  LaunchConfig(const Launch& launch, CUstream stream)
      : CUlaunchConfig{unsigned(launch.blocks),       1,      1,   unsigned(launch.threads), 1, 1,
                       unsigned(launch.shared_bytes), stream, list} {
    if (launch.cluster > 1) add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {unsigned(launch.cluster), 1, 1};
  }

  CUlaunchAttributeValue& add(CUlaunchAttributeID id) {
    list[numAttrs].id = id;
    return list[numAttrs++].value;
  }
};

class Call {
 public:
  Values v{};
  Work work;

  // Chooses the first kernel that suits the sizes, or else the first that can serve them.
  template <size_t kCount>
  softfuse_status choose(Kernel (&kernels)[kCount], const softfuse_arguments* arguments) {
    if (const softfuse_status status = v.read(arguments)) return status;
    if (cuCtxGetDevice(&device)) return SOFTFUSE_NO_CONTEXT;
    const int capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                           attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    const int sms = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    v.shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    softfuse_status refusal = SOFTFUSE_NO_KERNEL;
    for (const bool picky : {true, false})
      for (Kernel& each : kernels) {
        if (!each.spec.matches(v) || (each.as_ptx ? capability < each.capability : capability != each.capability))
          continue;
        if (!each.spec.has_its_inputs(v.given)) return SOFTFUSE_BAD_SCORE_MOD;
        refusal = SOFTFUSE_CANNOT_SERVE, kernel = &each;
        if (picky && !each.chosen_for(v)) continue;
        for (v.sms = sms, v.largest_cluster = each.largest_cluster; v.sms && plan(false);) {
          if (each.load(device, v, work)) return SOFTFUSE_DRIVER_ERROR;
          if (fits_or_tighten()) return work.error ? SOFTFUSE_DRIVER_ERROR : SOFTFUSE_OK;
        }
      }
    return refusal;
  }

  softfuse_status run(void* workspace, size_t bytes, CUstream stream) {
    if (work.workspace_bytes && (!workspace || Int(workspace) % 16 || bytes < size_t(work.workspace_bytes)))
      return SOFTFUSE_BAD_WORKSPACE;
    v.workspace.address = Int(workspace);
    plan(true);
    void* arguments = work.arguments;
    for (int i = 0; i < kMostLaunches && work.launches[i].entry && !work.error; ++i) {
      LaunchConfig config(work.launches[i], stream);
      if (work.launches[i].cooperative) config.add(CU_LAUNCH_ATTRIBUTE_COOPERATIVE).cooperative = 1;
      if (kernel->capability >= 90)
        config.add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION).programmaticStreamSerializationAllowed = 1;
      work.error = cuLaunchKernelEx(&config, CUfunction(kernel->functions[i]), &arguments, nullptr);
    }
    return work.error ? SOFTFUSE_DRIVER_ERROR : SOFTFUSE_OK;
  }

 private:
  CUdevice device;
  Kernel* kernel;

  int attribute(CUdevice_attribute which) const {
    int value = 0;
    cuDeviceGetAttribute(&value, which, device);
    return value;
  }

  bool plan(bool packs) {
    work.packs = packs, work.packed = 0, work.error = CUDA_SUCCESS, work.launches[1].entry = nullptr;
    return kernel->plan(v, work);
  }

  // Blocks that wait for each other must all run at once. If they cannot, lowers the limits to plan with.
  bool fits_or_tighten() {
    const int last = work.launches[1].entry ? 1 : 0;
    const Launch& launch = work.launches[last];
    if (!launch.cooperative && launch.cluster <= 2) return true;
    const Int at_once = blocks_at_once(CUfunction(kernel->functions[last]), launch);
    if (work.error || at_once >= (launch.cooperative ? launch.blocks : 1)) return true;
    if (launch.cooperative) v.sms = min(v.sms - 1, at_once);
    else v.largest_cluster = launch.cluster / 2;
    return false;
  }

  // To keep this query off a warm call, each thread remembers its last answer.
  Int blocks_at_once(CUfunction function, const Launch& launch) {
    static thread_local Int asked[5];
    static thread_local int count;
    const Int question[5] = {Int(function), device, launch.threads, launch.shared_bytes, launch.cluster};
    if (!std::equal(question, question + 5, asked)) {
      const LaunchConfig config(launch, nullptr);
      work.error = launch.cluster > 1 ? cuOccupancyMaxActiveClusters(&count, function, &config)
                                      : cuOccupancyMaxActiveBlocksPerMultiprocessor(&count, function, launch.threads,
                                                                                    launch.shared_bytes);
      std::copy(question, question + 5, asked);
      if (work.error) asked[0] = 0;
    }
    return count * (launch.cluster > 1 ? launch.cluster : v.sms);
  }
};

const char* status_message(softfuse_status status) {
  switch (status) {
    case SOFTFUSE_OK: return "success";
    case SOFTFUSE_BAD_STRUCT:
      return "a pointer is null, or `size` is not that of softfuse_arguments. Start from SOFTFUSE_ARGUMENTS";
    case SOFTFUSE_BAD_SIZE:
      return "sizes must be 1 or more, key_heads must divide heads, and n, k and batch * heads * m must be below 2**31";
    case SOFTFUSE_BAD_OPTION:
      return "op, causal, log or tf32 is out of range, a scale is not finite, or lengths needs SOFTFUSE_CACHE_END";
    case SOFTFUSE_BAD_TENSOR:
      return "a tensor is missing or misaligned, or has a wrong dtype, a negative stride, or as a result a stride of 0";
    case SOFTFUSE_BAD_SCORE_MOD: return "the score_mod lacks its captures or its numbers";
    case SOFTFUSE_BAD_WORKSPACE: return "the workspace is too small, or not aligned to 16 bytes";
    case SOFTFUSE_NO_KERNEL:
      return "the library has no kernel for this operation, these dtypes and options, and this GPU";
    case SOFTFUSE_CANNOT_SERVE:
      return "no kernel in the library can serve these sizes and strides. Its header lists what each needs";
    case SOFTFUSE_NO_CONTEXT: return "no CUDA context is current in this thread";
    case SOFTFUSE_DRIVER_ERROR: return "the CUDA driver could not load or launch the kernel";
  }
  return "unknown status";
}

}  // namespace
