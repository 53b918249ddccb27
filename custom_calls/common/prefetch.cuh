// Prefetches at about memory's own pace. A burst would queue ahead of the loads that the running
// kernels wait for.
#pragma once

#include "common/ptx.cuh"
#include "common/upcoming.h"

namespace glm {

// One thread of every block calls it, and takes a piece a turn.
__device__ __forceinline__ void PrefetchInTurns(const Upcoming& weights, int turns,
                                                int cycles_a_turn) {
  const unsigned pieces = weights.runs * weights.run_pieces;
  unsigned piece = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
#pragma unroll 1
  for (; piece < pieces && turns > 0; piece += gridDim.x * gridDim.y * gridDim.z, --turns) {
    const unsigned start = Cycles();
    const unsigned at = piece / weights.run_pieces * weights.stride + piece % weights.run_pieces;
    PrefetchL2Bulk(static_cast<const char*>(weights.data) + size_t(at) * Upcoming::kPiece,
                   Upcoming::kPiece);
    PauseUntil(start + cycles_a_turn);
  }
}

}  // namespace glm
