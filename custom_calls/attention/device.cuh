// Small device functions that the attention kernels share.
#pragma once

#include <cstring>

#include "attention/kernels.h"
#include "common/device.cuh"
#include "common/launch.cuh"

namespace glm::attention {

inline constexpr unsigned kAllLanes = 0xffffffffu;
// Stands for the logarithm of zero, and stays finite when subtracted from itself.
inline constexpr float kLogZero = -1e30f;

// Launches a kernel beside which the next one of the chain may start.
template <typename Kernel, typename... Args>
cudaError_t LaunchLink(Kernel kernel, LaunchShape shape, cudaStream_t stream, Args... args) {
  shape.leave_shared = true;
  return Launch(kernel, shape, stream, args...);
}

template <typename To, typename From>
__device__ __forceinline__ To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <typename T>
__device__ __forceinline__ void Store(void* address, T value) {
  *static_cast<T*>(address) = value;
}

__device__ __forceinline__ float2 UnpackBf16(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

__device__ __forceinline__ uint32_t PackBf16(float low, float high) {
  return BitCast<uint32_t>(__floats2bfloat162_rn(low, high));
}

// E4M3 widens to half precision in one instruction, so FP8 caches compute in it; others in BF16.
template <bool kFp8>
__device__ __forceinline__ uint32_t PackOperands(float low, float high) {
  return kFp8 ? BitCast<uint32_t>(__floats2half2_rn(low, high)) : PackBf16(low, high);
}

// Two of four E4M3 codes, in half precision. Unlike a shift, picking a half costs no instruction.
__device__ __forceinline__ uint32_t WidenCodes(__half two) {
  return BitCast<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(BitCast<uint16_t>(two), __NV_E4M3));
}
__device__ __forceinline__ uint32_t WidenLow(uint32_t codes) {
  return WidenCodes(__low2half(BitCast<__half2>(codes)));
}
__device__ __forceinline__ uint32_t WidenHigh(uint32_t codes) {
  return WidenCodes(__high2half(BitCast<__half2>(codes)));
}

// Sixteen rows times eight tokens over 32 columns. A lane gives eight adjacent columns of rows
// `lane / 4` and `lane / 4 + 8` and of token `lane / 4`: a sum does not mind their order.
__device__ __forceinline__ void MmaEightColumns(float (&sums)[4], uint4 upper, uint4 lower,
                                                uint4 x) {
  const uint32_t left[4] = {upper.x, lower.x, upper.y, lower.y};
  const uint32_t right[4] = {upper.z, lower.z, upper.w, lower.w};
  MmaBf16(sums, left, x.x, x.y);
  MmaBf16(sums, right, x.z, x.w);
}

__device__ __forceinline__ float WarpSum(float value) {
#pragma unroll
  for (int bit = 16; bit; bit >>= 1) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

__device__ __forceinline__ unsigned WarpPrefixSum(unsigned value) {
#pragma unroll
  for (unsigned distance = 1; distance < 32; distance *= 2) {
    const unsigned earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % 32 >= distance) value += earlier;
  }
  return value;
}

// A token's number of positions, itself included; 0 for padding.
__device__ __forceinline__ int LengthOf(const Tokens& tokens, int token) {
  return min(tokens.positions[token] + 1, tokens.table_pages * kPageSize);
}

__device__ __forceinline__ const int* PagesOf(const Tokens& tokens, int slot) {
  return tokens.page_table + size_t(slot) * tokens.table_pages;
}

// Where pair `pair` of an indexer query's head goes, so that scoring loads whole mma fragments.
// ldmatrix hands a lane four adjacent FP8 codes, but two BF16 pairs that lie eight apart.
template <bool kFp8>
__device__ __forceinline__ int IndexQueryWord(int head, int pair) {
  const int quad_lane = kFp8 ? pair % 8 / 2 : pair % 4;
  const int depth_half = kFp8 ? pair % 2 : pair % 8 / 4;
  const int fragment = head / 16 * 8 + pair / 8;
  return (fragment * 32 + head % 8 * 4 + quad_lane) * 4 + head / 8 % 2 + 2 * depth_half;
}

}  // namespace glm::attention
