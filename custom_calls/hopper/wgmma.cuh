// Hopper's warpgroup matrix products, behind names. Only sm_90a has them.
//
// Four consecutive warps multiply A [64, K] by B [N, K] into float accumulators. K is 32 bytes.
// Thread t of the group holds row 16 (t / 32) + t % 32 / 4 and columns 8 j + 2 (t % 4) and the next
// in d[4 j] and d[4 j + 1], and the same of the row 8 below in d[4 j + 2] and d[4 j + 3].
#pragma once

#include <type_traits>

#include "common/ptx.cuh"

namespace glm::hopper {

inline constexpr int kWarpgroup = 128;

enum class Swizzle : uint64_t { kNone = 0, k128 = 1, k64 = 2, k32 = 3 };

// Names a tile in shared memory. Adding 1 moves its start by 16 bytes. Where K runs along a
// swizzled row, `stride_bytes` lie between groups of 8 rows and `leading_bytes` is unused.
__device__ __forceinline__ uint64_t Descriptor(uint32_t shared_address, uint32_t leading_bytes,
                                               uint32_t stride_bytes,
                                               Swizzle swizzle = Swizzle::k128) {
  return uint64_t((shared_address & 0x3ffff) >> 4) | uint64_t(leading_bytes >> 4) << 16 |
         uint64_t(stride_bytes >> 4) << 32 | uint64_t(swizzle) << 62;
}

// Orders earlier accesses to accumulators and to A's registers before later products.
__device__ __forceinline__ void FenceProducts() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void WaitForProducts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of these registers across a fence or a wait.
template <typename T, int kCount>
__device__ __forceinline__ void Pin(T (&registers)[kCount]) {
#pragma unroll
  for (T& value : registers) {
    if constexpr (std::is_same_v<T, float>) {
      asm volatile("" : "+f"(value)::"memory");
    } else {
      asm volatile("" : "+r"(value)::"memory");
    }
  }
}

// Moves registers between the warpgroups of a block. Counts are multiples of 8.
template <int kCount>
__device__ __forceinline__ void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// F of the first of a number of accumulators, then G of each of the others.
// clang-format off
#define GLM_EACH_4(F, G) F(0) G(1) G(2) G(3)
#define GLM_EACH_8(F, G) GLM_EACH_4(F, G) G(4) G(5) G(6) G(7)
#define GLM_EACH_12(F, G) GLM_EACH_8(F, G) G(8) G(9) G(10) G(11)
#define GLM_EACH_16(F, G) GLM_EACH_12(F, G) G(12) G(13) G(14) G(15)
#define GLM_EACH_20(F, G) GLM_EACH_16(F, G) G(16) G(17) G(18) G(19)
#define GLM_EACH_24(F, G) GLM_EACH_20(F, G) G(20) G(21) G(22) G(23)
#define GLM_EACH_28(F, G) GLM_EACH_24(F, G) G(24) G(25) G(26) G(27)
#define GLM_EACH_32(F, G) GLM_EACH_28(F, G) G(28) G(29) G(30) G(31)
#define GLM_EACH_36(F, G) GLM_EACH_32(F, G) G(32) G(33) G(34) G(35)
#define GLM_EACH_40(F, G) GLM_EACH_36(F, G) G(36) G(37) G(38) G(39)
#define GLM_EACH_44(F, G) GLM_EACH_40(F, G) G(40) G(41) G(42) G(43)
#define GLM_EACH_48(F, G) GLM_EACH_44(F, G) G(44) G(45) G(46) G(47)
#define GLM_EACH_52(F, G) GLM_EACH_48(F, G) G(48) G(49) G(50) G(51)
#define GLM_EACH_56(F, G) GLM_EACH_52(F, G) G(52) G(53) G(54) G(55)
#define GLM_EACH_60(F, G) GLM_EACH_56(F, G) G(56) G(57) G(58) G(59)
#define GLM_EACH_64(F, G) GLM_EACH_60(F, G) G(60) G(61) G(62) G(63)
#define GLM_EACH_68(F, G) GLM_EACH_64(F, G) G(64) G(65) G(66) G(67)
#define GLM_EACH_72(F, G) GLM_EACH_68(F, G) G(68) G(69) G(70) G(71)
#define GLM_EACH_76(F, G) GLM_EACH_72(F, G) G(72) G(73) G(74) G(75)
#define GLM_EACH_80(F, G) GLM_EACH_76(F, G) G(76) G(77) G(78) G(79)
#define GLM_EACH_84(F, G) GLM_EACH_80(F, G) G(80) G(81) G(82) G(83)
#define GLM_EACH_88(F, G) GLM_EACH_84(F, G) G(84) G(85) G(86) G(87)
#define GLM_EACH_92(F, G) GLM_EACH_88(F, G) G(88) G(89) G(90) G(91)
#define GLM_EACH_96(F, G) GLM_EACH_92(F, G) G(92) G(93) G(94) G(95)
#define GLM_EACH_100(F, G) GLM_EACH_96(F, G) G(96) G(97) G(98) G(99)
#define GLM_EACH_104(F, G) GLM_EACH_100(F, G) G(100) G(101) G(102) G(103)
#define GLM_EACH_108(F, G) GLM_EACH_104(F, G) G(104) G(105) G(106) G(107)
#define GLM_EACH_112(F, G) GLM_EACH_108(F, G) G(108) G(109) G(110) G(111)
#define GLM_EACH_116(F, G) GLM_EACH_112(F, G) G(112) G(113) G(114) G(115)
#define GLM_EACH_120(F, G) GLM_EACH_116(F, G) G(116) G(117) G(118) G(119)
#define GLM_EACH_124(F, G) GLM_EACH_120(F, G) G(120) G(121) G(122) G(123)
#define GLM_EACH_128(F, G) GLM_EACH_124(F, G) G(124) G(125) G(126) G(127)
// clang-format on
#define GLM_NAME(i) "%" #i
#define GLM_NEXT_NAME(i) ", %" #i
#define GLM_VALUE(i) "+f"(d[i])
#define GLM_NEXT_VALUE(i) , "+f"(d[i])

// d = A B^T, plus d if `add`. N is twice the size of `d`. A is a descriptor, or four registers laid
// out as for mma.sync. With kTransposeB, a 16-bit B lies in shared memory as [K, N].
#define GLM_WGMMA(Name, shape, shared_options, register_options, count, o0, o1, o2, o3, o4, o5,  \
                  o6)                                                                            \
  template <int kTransposeB = 0>                                                                 \
  __device__ __forceinline__ void Name(float (&d)[count], uint64_t a, uint64_t b,                \
                                       bool add = true) {                                        \
    asm volatile(                                                                                \
        "{ .reg .pred p; setp.ne.b32 p, %" #o2 ", 0; wgmma.mma_async.sync.aligned." shape        \
        " {" GLM_EACH_##count(GLM_NAME, GLM_NEXT_NAME) "}, %" #o0 ", %" #o1                      \
                                                       ", p, 1, 1" shared_options(o3) "; }"      \
        : GLM_EACH_##count(GLM_VALUE, GLM_NEXT_VALUE)                                            \
        : "l"(a), "l"(b), "r"(int(add)), "n"(kTransposeB));                                      \
  }                                                                                              \
  template <int kTransposeB = 0>                                                                 \
  __device__ __forceinline__ void Name(float (&d)[count], const uint32_t (&a)[4], uint64_t b,    \
                                       bool add = true) {                                        \
    asm volatile(                                                                                \
        "{ .reg .pred p; setp.ne.b32 p, %" #o5 ", 0; wgmma.mma_async.sync.aligned." shape        \
        " {" GLM_EACH_##count(GLM_NAME, GLM_NEXT_NAME) "}, {%" #o0 ", %" #o1 ", %" #o2 ", %" #o3 \
                                                       "}, %" #o4                                \
                                                       ", p, 1, 1" register_options(o6) "; }"    \
        : GLM_EACH_##count(GLM_VALUE, GLM_NEXT_VALUE)                                            \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)), "n"(kTransposeB));  \
  }
#define GLM_TRANSPOSES(i) ", 0, %" #i
#define GLM_TRANSPOSE(i) ", %" #i
#define GLM_NO_OPTION(i) ""
#define GLM_WGMMAS(n, count, ...)                                                                  \
  GLM_WGMMA(WgmmaBf16, "m64n" #n "k16.f32.bf16.bf16", GLM_TRANSPOSES, GLM_TRANSPOSE, count, count, \
            __VA_ARGS__)                                                                           \
  GLM_WGMMA(WgmmaF16, "m64n" #n "k16.f32.f16.f16", GLM_TRANSPOSES, GLM_TRANSPOSE, count, count,    \
            __VA_ARGS__)                                                                           \
  GLM_WGMMA(WgmmaE4m3, "m64n" #n "k32.f32.e4m3.e4m3", GLM_NO_OPTION, GLM_NO_OPTION, count, count,  \
            __VA_ARGS__)

// N, the accumulators of a thread, and the numbers that follow that one.
GLM_WGMMAS(8, 4, 5, 6, 7, 8, 9, 10)
GLM_WGMMAS(16, 8, 9, 10, 11, 12, 13, 14)
GLM_WGMMAS(24, 12, 13, 14, 15, 16, 17, 18)
GLM_WGMMAS(32, 16, 17, 18, 19, 20, 21, 22)
GLM_WGMMAS(40, 20, 21, 22, 23, 24, 25, 26)
GLM_WGMMAS(48, 24, 25, 26, 27, 28, 29, 30)
GLM_WGMMAS(56, 28, 29, 30, 31, 32, 33, 34)
GLM_WGMMAS(64, 32, 33, 34, 35, 36, 37, 38)
GLM_WGMMAS(72, 36, 37, 38, 39, 40, 41, 42)
GLM_WGMMAS(80, 40, 41, 42, 43, 44, 45, 46)
GLM_WGMMAS(88, 44, 45, 46, 47, 48, 49, 50)
GLM_WGMMAS(96, 48, 49, 50, 51, 52, 53, 54)
GLM_WGMMAS(104, 52, 53, 54, 55, 56, 57, 58)
GLM_WGMMAS(112, 56, 57, 58, 59, 60, 61, 62)
GLM_WGMMAS(120, 60, 61, 62, 63, 64, 65, 66)
GLM_WGMMAS(128, 64, 65, 66, 67, 68, 69, 70)
GLM_WGMMAS(144, 72, 73, 74, 75, 76, 77, 78)
GLM_WGMMAS(160, 80, 81, 82, 83, 84, 85, 86)
GLM_WGMMAS(176, 88, 89, 90, 91, 92, 93, 94)
GLM_WGMMAS(192, 96, 97, 98, 99, 100, 101, 102)
GLM_WGMMAS(208, 104, 105, 106, 107, 108, 109, 110)
GLM_WGMMAS(224, 112, 113, 114, 115, 116, 117, 118)
GLM_WGMMAS(240, 120, 121, 122, 123, 124, 125, 126)
GLM_WGMMAS(256, 128, 129, 130, 131, 132, 133, 134)

}  // namespace glm::hopper
