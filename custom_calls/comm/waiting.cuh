// Loads and stores that other GPUs observe, and the bound on every wait for them.
#pragma once

#include <cuda_runtime.h>

#include "comm/peers.h"

namespace glm::exchange {

// Relaxed, at system scope: each 32-bit word is atomic, and nothing is ordered.

__device__ __forceinline__ void Receive(uint32_t& value, const uint32_t* address) {
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
}

__device__ __forceinline__ void Receive(uint4& value, const uint4* address) {
  asm volatile("ld.relaxed.sys.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address)
               : "memory");
}

__device__ __forceinline__ void Send(uint32_t* address, uint32_t value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

__device__ __forceinline__ void Send(uint4* address, uint4 value) {
  asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(address), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

__device__ __forceinline__ uint64_t Nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// One thread's wait. A short wait costs only a counter.
class BoundedWait {
 public:
  // Call after each poll that fails. `missing_ranks()` gives a bit for each rank that it lacked.
  template <typename MissingRanks>
  __device__ __forceinline__ bool ShouldGiveUp(const Peers& peers, MissingRanks missing_ranks) {
    if (__builtin_expect(++polls_ % kPollsPerCheck != 0, true)) return false;
    uint32_t failure;
    Receive(failure, &peers.control->failure);
    if (failure) return true;
    // A peer that gave up sends nothing more. Adopting its report keeps the blame where it belongs.
#pragma unroll 1
    for (int link = 1; link < peers.ranks && !failure; ++link) {
      Receive(failure, &peers.links[link].from->alarm);
    }
    if (!failure) {
      const uint64_t now = Nanoseconds();
      if (start_ == 0) start_ = now;
      const uint32_t missing = missing_ranks();
      const float factor = __popc(missing) > 1 ? kTimeoutFactorForSeveral : 1.0f;
      if (!missing || float(int64_t(now - start_)) < factor * peers.timeout_ns) return false;
      failure = missing | peers.rank << kWaitingRankShift;
    }
    if (atomicCAS(&peers.control->failure, 0, failure) == 0) {
      Send(peers.reported_failure, failure);
#pragma unroll 1
      for (int link = 1; link < peers.ranks; ++link) Send(&peers.links[link].to->alarm, failure);
    }
    return true;
  }

 private:
  static constexpr uint32_t kPollsPerCheck = 256;

  uint32_t polls_ = 0;
  uint64_t start_ = 0;
};

}  // namespace glm::exchange
