// How the warps of a GEMM kernel wait for each other. Hardware barriers cost a fraction of what
// barriers in shared memory do.
#pragma once

#include "number.cuh"

namespace softfuse {

// There is one of each for each warpgroup.
enum class Event { kBufferReady, kTileStaged, kTurnToMultiply, kTurnToExponentiate };

// Between a warpgroup and kThreads - 128 other threads. Awaiting it gives it too.
template <Event kEvent, int kThreads>
struct Signal {
  static constexpr int kMostGroups = 3;
  int group;

  SOFTFUSE_DEVICE int number() const { return 1 + int(kEvent) * kMostGroups + group; }  // 0 is __syncthreads's
  SOFTFUSE_DEVICE void give() const { asm volatile("bar.arrive %0, %1;" ::"r"(number()), "n"(kThreads) : "memory"); }
  SOFTFUSE_DEVICE void await() const { asm volatile("bar.sync %0, %1;" ::"r"(number()), "n"(kThreads) : "memory"); }
};

// Goes round kGroups warpgroups, once for each tile. With one group it does nothing.
template <Event kEvent, int kGroups>
struct Turn {
  using Own = Signal<kEvent, 256>;
  int group;

  SOFTFUSE_DEVICE Turn(int group) : group(group) {
    if (group == kGroups - 1) pass();
  }

  SOFTFUSE_DEVICE void await() const {
    if constexpr (kGroups > 1) Own{group}.await();
  }
  SOFTFUSE_DEVICE void pass() const {
    if constexpr (kGroups > 1) Own{group == kGroups - 1 ? 0 : group + 1}.give();
  }
};

}  // namespace softfuse
