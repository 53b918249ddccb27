// Turns counts by expert into offsets.
#pragma once

#include "common/ptx.cuh"
#include "moe/moe.h"

namespace glm::moe {

inline constexpr int kScanBarrier = 1;

// The sum of `value` over the lower threads. The block's first kMaxExperts threads call it, with
// shared memory for one total a warp.
__device__ __forceinline__ int SumOverLowerExperts(int value, int* warp_totals) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int lower = __shfl_up_sync(~0u, sum, distance);
    if (lane >= distance) sum += lower;
  }
  if (lane == 31) warp_totals[warp] = sum;
  NamedBarrierSync(kScanBarrier, kMaxExperts);
#pragma unroll
  for (int other = 0; other < kMaxExperts / 32; ++other) {
    if (other < warp) sum += warp_totals[other];
  }
  return sum - value;
}

}  // namespace glm::moe
