// Device helpers that several families of kernels share.
#pragma once

#include "common/ptx.cuh"

namespace glm {

__host__ __device__ constexpr int CeilDiv(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ constexpr int RoundUp(int a, int b) { return CeilDiv(a, b) * b; }

template <typename T>
__device__ __forceinline__ T Load(const void* address) {
  return *static_cast<const T*>(address);
}

__device__ __forceinline__ float SwiGlu(float gate, float up) {
  return __fdividef(gate, 1.0f + __expf(-gate)) * up;
}

}  // namespace glm
