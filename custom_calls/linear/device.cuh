// Device helpers that the projection and the expert kernels share.
#pragma once

#include "common/ptx.cuh"

namespace glm {

__host__ __device__ constexpr int CeilDiv(int a, int b) { return (a + b - 1) / b; }

__device__ __forceinline__ float SwiGlu(float gate, float up) {
  return __fdividef(gate, 1.0f + __expf(-gate)) * up;
}

}  // namespace glm
