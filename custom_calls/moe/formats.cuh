// Turns packed weights in shared memory into BF16 operands for the tensor cores.
//
// A block of 64 x 64 weights is four tiles of 16 rows. Lane 4 g + q holds, of tile t, the block's
// rows 8 g + 2 t and 8 g + 2 t + 1 at columns 16 q to 16 q + 15. Each format gives the first or the
// second 8 of those columns as two A fragments, which meet 16 contiguous bytes of a token:
//
// - `Unpack` only moves the codes' bits into BF16's places, which makes them tiny. Decode scales
//   its tokens up by kTokenScale to match, and applies `Scales` to each block's sums.
// - `Dequantize` also applies the scales. Prefill has too many sums to scale those instead.
//
// Times kUnpackedScale or kDequantizedScale, a sum is at its true size again.
#pragma once

#include "common/device.cuh"
#include "moe/moe.h"

namespace glm::moe {

using Fragments = uint32_t[2][4];

__device__ __forceinline__ uint4 LanePiece(const char* block, int piece, int lane) {
  return reinterpret_cast<const uint4*>(block)[piece * 32 + lane];
}

// The value for the row of fragment register `i`.
__device__ __forceinline__ __nv_bfloat162 ForRowOf(int i, __nv_bfloat162 rows) {
  return i % 2 ? __high2bfloat162(rows) : __low2bfloat162(rows);
}

// An unpacked E2M1 code is 2^-126 of its value, the subnormal one included.
struct Nvfp4 {
  static constexpr int kBlockBytes = int(Format::kNvfp4), kTileBytes = 512;
  static constexpr float kTokenScale = 0x1p64f, kUnpackedScale = 0x1p62f, kDequantizedScale = 128;

  static __device__ __forceinline__ void Unpack(const char* block, int tile, int half, int lane,
                                                Fragments& a) {
    constexpr uint32_t kPlaces = 0x81c081c0;
    const uint4 codes = LanePiece(block, tile, lane);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t word = half ? (row ? codes.w : codes.z) : (row ? codes.y : codes.x);
      // Masks and rotations share the busiest unit, while a left shift runs on the multiplier.
      const uint32_t rotated = __funnelshift_l(word, word, 6);
      a[0][row] = word & kPlaces;
      a[0][2 + row] = word << 3 & kPlaces;
      a[1][row] = rotated & kPlaces;
      // No one shift places the bits that are left, so a multiply makes three shifted copies.
      a[1][2 + row] = (rotated & 0x001b001b) * (1u << 3 | 1u << 8 | 1u << 14) & kPlaces;
    }
  }

  // Of the lane's two rows, at the lane's 16 columns.
  static __device__ __forceinline__ float2 Scales(const char* block, int tile, int lane) {
    return __half22float2(__nv_cvt_fp8x2_to_halfraw2(ScaleBytes(block, tile, lane), __NV_E4M3));
  }

  // Exact: a code times a scale has at most 6 significant bits. With `kStaysTiny` that still holds,
  // and the result is 2^7 times what `Unpack` and `Scales` give together.
  template <bool kStaysTiny = false>
  static __device__ __forceinline__ void Dequantize(const char* block, int tile, int half, int lane,
                                                    Fragments& a) {
    // A scale's bits, moved like a code's, are 2^-120 of it. Two steps leave it at 2^119.
    __nv_bfloat162 scales = AsPair(__byte_perm(ScaleBytes(block, tile, lane), 0, 0x4140) << 4);
    scales = __hmul2(scales, AsPair(PowerOfTwoPair(127)));
    if (!kStaysTiny) scales = __hmul2(scales, AsPair(PowerOfTwoPair(112)));
    Unpack(block, tile, half, lane, a);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      a[i / 4][i % 4] = AsBits(__hmul2(AsPair(a[i / 4][i % 4]), ForRowOf(i, scales)));
    }
  }

  static __device__ __forceinline__ uint16_t ScaleBytes(const char* block, int tile, int lane) {
    return reinterpret_cast<const uint16_t*>(block + 4 * kTileBytes)[tile * 32 + lane];
  }
};

// An unpacked E4M3 code is 2^-120 of its value.
struct Fp8 {
  static constexpr int kBlockBytes = int(Format::kFp8), kTileBytes = 1024;
  static constexpr float kTokenScale = 0x1p64f, kUnpackedScale = 0x1p56f, kDequantizedScale = 256;

  static __device__ __forceinline__ void Unpack(const char* block, int tile, int half, int lane,
                                                Fragments& a) {
    const uint4 codes = LanePiece(block, tile * 2 + half, lane);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = i / 2 ? (i % 2 ? codes.w : codes.z) : (i % 2 ? codes.y : codes.x);
      a[i / 2][i % 2] = TinyEvenCodes(word);
      a[i / 2][2 + i % 2] = TinyOddCodes(word);
    }
  }

  // Of the block's even and odd rows.
  static __device__ __forceinline__ float2 Scales(const char* block, int, int) {
    return *reinterpret_cast<const float2*>(block + 4 * kTileBytes);
  }

  // The scale is applied as two BF16 terms, so that each weight is rounded once and unbiased.
  static __device__ __forceinline__ void Dequantize(const char* block, int tile, int half, int lane,
                                                    Fragments& a) {
    const float2 scales = Scales(block, tile, lane);
    const float even = scales.x * 0x1p112f, odd = scales.y * 0x1p112f;
    const __nv_bfloat162 heads = __floats2bfloat162_rn(even, odd);
    const __nv_bfloat162 rests =
        __floats2bfloat162_rn(even - __low2float(heads), odd - __high2float(heads));
    Unpack(block, tile, half, lane, a);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const __nv_bfloat162 codes = AsPair(a[i / 4][i % 4]);
      a[i / 4][i % 4] =
          AsBits(__hfma2(codes, ForRowOf(i, heads), __hmul2(codes, ForRowOf(i, rests))));
    }
  }
};

struct Bf16 {
  static constexpr int kBlockBytes = int(Format::kBf16), kTileBytes = 2048;
  static constexpr float kTokenScale = 1, kUnpackedScale = 1, kDequantizedScale = 1;

  static __device__ __forceinline__ void Unpack(const char* block, int tile, int half, int lane,
                                                Fragments& a) {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const uint4 values = LanePiece(block, tile * 4 + half * 2 + step, lane);
      a[step][0] = values.x, a[step][1] = values.y, a[step][2] = values.z, a[step][3] = values.w;
    }
  }

  static __device__ __forceinline__ float2 Scales(const char*, int, int) { return {1, 1}; }

  static __device__ __forceinline__ void Dequantize(const char* block, int tile, int half, int lane,
                                                    Fragments& a) {
    Unpack(block, tile, half, lane, a);
  }
};

// Calls `function` with a value of the format's type.
template <typename Function>
auto ForFormat(Format format, Function function) {
  if (format == Format::kNvfp4) return function(Nvfp4{});
  if (format == Format::kFp8) return function(Fp8{});
  return function(Bf16{});
}

}  // namespace glm::moe
