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

// Called by the whole block, whose barrier must follow. A warp makes one barrier in about 60
// cycles, however many of its lanes try, so the warps share the work.
__device__ __forceinline__ void InitBarriers(uint64_t* barriers, int count, unsigned arrivals) {
  // The shuffle tells the compiler that a warp's lanes agree.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
#pragma unroll 1
  for (int i = warp; i < count; i += blockDim.x / 32) {
    if (threadIdx.x % 32 == 0) InitBarrier(barriers + i, arrivals);
  }
}

// Bypasses L1. Until a kernel has waited for the previous one, L1 may hold what an earlier layer
// left in the same buffer.
template <typename T>
__device__ __forceinline__ T LoadFresh(const void* address) {
  return __ldcg(static_cast<const T*>(address));
}

__device__ __forceinline__ __nv_bfloat162 AsPair(uint32_t bits) {
  return *reinterpret_cast<const __nv_bfloat162*>(&bits);
}

__device__ __forceinline__ uint32_t AsBits(__nv_bfloat162 pair) {
  return *reinterpret_cast<const uint32_t*>(&pair);
}

// Two BF16 copies of 2^exponent.
constexpr uint32_t PowerOfTwoPair(int exponent) { return 0x00800080u * (127 + exponent); }

// Two of four E4M3 codes with their bits in BF16's places, which is 2^-120 of their value.
__device__ __forceinline__ uint32_t TinyEvenCodes(uint32_t codes) {
  return ExtendBytes<0>(codes) << 4 & 0x87f087f0;
}
__device__ __forceinline__ uint32_t TinyOddCodes(uint32_t codes) {
  return ExtendBytes<1>(codes) << 4 & 0x87f087f0;
}

__device__ __forceinline__ float SwiGlu(float gate, float up) {
  return __fdividef(gate, 1.0f + __expf(-gate)) * up;
}

}  // namespace glm
