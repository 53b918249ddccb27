// CUDA's built-in variables and functions for the host compiler. Included before every kernel.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>
#include <math.h>

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "threads.h"

#undef __shared__
#undef __launch_bounds__
#undef __maxnreg__
#undef __grid_constant__
// One copy serves the running cluster, so a kernel with clusters must use dynamic shared memory.
#define __shared__ static thread_local
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __grid_constant__
#define threadIdx (::glm::emulator::Here().thread_index)
#define blockIdx (::glm::emulator::Here().block_index)
#define blockDim (::glm::emulator::Here().block_size)
#define gridDim (::glm::emulator::Here().grid_size)
#define cudaMemsetAsync(to, byte, size, stream) (std::memset(to, byte, size), cudaSuccess)
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __sincosf sincosf

namespace glm::emulator {

template <typename To, typename From>
To BitCast(const From& from) {
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <typename T>
T Shuffle(unsigned mask, T value, unsigned source) {
  return BitCast<T>(Post(mask, &value, sizeof value)[source]);
}

template <typename T, typename Fold>
T FoldLanes(unsigned mask, T value, T result, Fold fold) {
  const unsigned lanes = mask & LiveLanes();
  const Posts posts = Post(mask, &value, sizeof value);
  for (unsigned lane = 0; lane < 32; ++lane) {
    if (lanes >> lane & 1) result = fold(result, BitCast<T>(posts[lane]), lane);
  }
  return result;
}

}  // namespace glm::emulator

inline void __syncthreads() { glm::emulator::SyncBlock(); }
inline int __syncthreads_count(int vote) { return glm::emulator::SyncBlock(vote); }
inline int __syncthreads_or(int vote) { return glm::emulator::SyncBlock(vote) != 0; }
inline int __syncthreads_and(int vote) { return glm::emulator::SyncBlock(!vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { glm::emulator::SyncWarp(mask); }
inline void __threadfence() {}
inline void __threadfence_block() {}

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  const unsigned lane = glm::emulator::Here().lane;
  return glm::emulator::Shuffle(mask, value, (lane & -width) | (source & (width - 1)));
}
template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int = 32) {
  return glm::emulator::Shuffle(mask, value, glm::emulator::Here().lane ^ bits);
}
template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const unsigned lane = glm::emulator::Here().lane;
  return glm::emulator::Shuffle(mask, value, lane % width >= delta ? lane - delta : lane);
}
template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const unsigned lane = glm::emulator::Here().lane;
  return glm::emulator::Shuffle(mask, value, lane % width + delta < width ? lane + delta : lane);
}
inline unsigned __match_any_sync(unsigned mask, unsigned value) {
  return glm::emulator::FoldLanes(mask, value, 0u, [=](unsigned all, unsigned other, int lane) {
    return all | unsigned(other == value) << lane;
  });
}
inline unsigned __ballot_sync(unsigned mask, int vote) {
  return glm::emulator::FoldLanes(
      mask, unsigned(vote != 0), 0u,
      [](unsigned all, unsigned one, int at) { return all | one << at; });
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

#define GLM_REDUCTION(name, start, expression)                                                     \
  template <typename T>                                                                            \
  T name(unsigned mask, T value) {                                                                 \
    return glm::emulator::FoldLanes(mask, value, start, [](T a, T b, int) { return expression; }); \
  }
GLM_REDUCTION(__reduce_add_sync, T(0), a + b)
GLM_REDUCTION(__reduce_or_sync, value, a | b)
GLM_REDUCTION(__reduce_and_sync, value, a& b)
GLM_REDUCTION(__reduce_max_sync, value, std::max(a, b))
GLM_REDUCTION(__reduce_min_sync, value, std::min(a, b))

#define GLM_ATOMIC(name, expression)    \
  template <typename T, typename Value> \
  T name(T* address, Value value) {     \
    const T a = *address, b = T(value); \
    *address = expression;              \
    return a;                           \
  }
GLM_ATOMIC(atomicAdd, a + b)
GLM_ATOMIC(atomicSub, a - b)
GLM_ATOMIC(atomicOr, a | b)
GLM_ATOMIC(atomicMax, std::max(a, b))
GLM_ATOMIC(atomicMin, std::min(a, b))
GLM_ATOMIC(atomicExch, b)
GLM_ATOMIC(atomicInc, a >= b ? 0 : a + 1)

template <typename A, typename B>
std::common_type_t<A, B> min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}
template <typename A, typename B>
std::common_type_t<A, B> max(A a, B b) {
  return std::max<std::common_type_t<A, B>>(a, b);
}
template <typename T>
T __ldg(const T* address) {
  return *address;
}
#define __ldcg __ldg
#define __ldcs __ldg

inline unsigned __float_as_uint(float x) { return glm::emulator::BitCast<unsigned>(x); }
inline int __float_as_int(float x) { return glm::emulator::BitCast<int>(x); }
inline float __uint_as_float(unsigned x) { return glm::emulator::BitCast<float>(x); }
inline float __int_as_float(int x) { return glm::emulator::BitCast<float>(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline void sincospif(float x, float* s, float* c) { *s = sin(M_PI * x), *c = cos(M_PI * x); }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) << (shift & 31) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) >> (shift & 31);
}
inline unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  const uint64_t bytes = uint64_t(b) << 32 | a;
  unsigned out = 0;
  for (int i = 0; i < 4; ++i) out |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return out;
}
inline __nv_bfloat162 __hfma2(__nv_bfloat162 a, __nv_bfloat162 b, __nv_bfloat162 c) {
  return __floats2bfloat162_rn(fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y));
}
