// Device helpers that the projection and the expert kernels share.
#pragma once

#include <cstddef>

#include "common/ptx.cuh"

namespace glm {

__host__ __device__ constexpr int CeilDiv(int a, int b) { return (a + b - 1) / b; }

__device__ __forceinline__ float SwiGlu(float gate, float up) {
  return __fdividef(gate, 1.0f + __expf(-gate)) * up;
}

// One warp of each block calls this; together they pull the whole range into L2.
__device__ __forceinline__ void PrefetchByGrid(const void* start, size_t bytes) {
  constexpr size_t kPiece = 4096;
  const size_t blocks = gridDim.x * gridDim.y, block = blockIdx.y * gridDim.x + blockIdx.x;
  for (size_t at = (threadIdx.x % 32 * blocks + block) * kPiece; at + 16 <= bytes;
       at += 32 * blocks * kPiece) {
    const size_t piece = bytes - at < kPiece ? (bytes - at) / 16 * 16 : kPiece;
    PrefetchL2Bulk(static_cast<const char*>(start) + at, piece);
  }
}

}  // namespace glm
