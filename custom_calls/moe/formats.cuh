// Turns packed weights in shared memory into BF16 operands for the tensor cores.
//
// A block of 64 x 64 weights is four tiles of 16 rows. Lane 4 g + q holds, of tile t, the block's
// rows 8 g + 2 t and 8 g + 2 t + 1 at columns 16 q to 16 q + 15. `Decode` gives the first or the
// second 8 of those columns as two A fragments, which meet 16 contiguous bytes of a token.
#pragma once

#include "common/ptx.cuh"
#include "moe/moe.h"

namespace glm::moe {

using Fragments = uint32_t[2][4];

__device__ __forceinline__ __nv_bfloat162 AsPair(uint32_t bits) {
  return *reinterpret_cast<const __nv_bfloat162*>(&bits);
}

__device__ __forceinline__ uint32_t AsBits(__nv_bfloat162 pair) {
  return *reinterpret_cast<const uint32_t*>(&pair);
}

// Two BF16 copies of 2^exponent.
constexpr uint32_t PowerOfTwoPair(int exponent) { return 0x00800080u * (127 + exponent); }

__device__ __forceinline__ uint4 LanePiece(const char* block, int piece, int lane) {
  return reinterpret_cast<const uint4*>(block)[piece * 32 + lane];
}

// Moving E2M1's bits into a BF16 gives its value times 2^-126, subnormal included. One multiply by
// the block scale then gives the weight exactly: the product has at most 6 significant bits.
struct Nvfp4 {
  static constexpr int kBlockBytes = int(Format::kNvfp4);
  static constexpr int kTileBytes = 512;
  // Undoes the power of two that is left in the decoded weights.
  static constexpr float kOutputScale = 128;

  static __device__ __forceinline__ void Decode(const char* block, int tile, int half, int lane,
                                                Fragments& a) {
    constexpr uint32_t kSign = 0x80008000, kMagnitude = 0x01c001c0;
    const uint4 codes = LanePiece(block, tile, lane);
    const uint32_t bytes =
        reinterpret_cast<const uint16_t*>(block + 4 * kTileBytes)[tile * 32 + lane];
    // An E4M3 scale moved the same way is 2^-120 of itself. Two steps leave it at 2^119.
    const __nv_bfloat162 tiny = AsPair(__byte_perm(bytes, 0, 0x4140) << 4);
    const __nv_bfloat162 scales =
        __hmul2(__hmul2(tiny, AsPair(PowerOfTwoPair(120))), AsPair(PowerOfTwoPair(119)));
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t word = half ? (row ? codes.w : codes.z) : (row ? codes.y : codes.x);
      const __nv_bfloat162 scale = row ? __high2bfloat162(scales) : __low2bfloat162(scales);
      auto scaled = [&](uint32_t bits) { return AsBits(__hmul2(AsPair(bits), scale)); };
      a[0][row] = scaled(word & (kSign | kMagnitude));
      a[0][2 + row] = scaled(word << 3 & (kSign | kMagnitude));
      a[1][row] = scaled((word << 2 & kSign) | (word << 6 & kMagnitude));
      a[1][2 + row] = scaled((word << 1 & kSign) | (word >> 3 & kMagnitude));
    }
  }
};

// The float32 scale is applied as two BF16 terms, so each weight is rounded once and unbiased.
struct Fp8 {
  static constexpr int kBlockBytes = int(Format::kFp8);
  static constexpr int kTileBytes = 1024;
  static constexpr float kOutputScale = 256;

  static __device__ __forceinline__ void Decode(const char* block, int tile, int half, int lane,
                                                Fragments& a) {
    constexpr uint32_t kSign = 0x80008000, kMagnitude = 0x07f007f0;
    const uint4 codes = LanePiece(block, tile * 2 + half, lane);
    const float2 stored = *reinterpret_cast<const float2*>(block + 4 * kTileBytes);
    // The moved bits are 2^-120 of the value.
    const float even = stored.x * 0x1p112f, odd = stored.y * 0x1p112f;
    const __nv_bfloat162 heads = __floats2bfloat162_rn(even, odd);
    const __nv_bfloat162 rests =
        __floats2bfloat162_rn(even - __low2float(heads), odd - __high2float(heads));
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const __nv_bfloat162 head = row ? __high2bfloat162(heads) : __low2bfloat162(heads);
      const __nv_bfloat162 rest = row ? __high2bfloat162(rests) : __low2bfloat162(rests);
      auto scaled = [&](uint32_t bits) {
        return AsBits(__hfma2(AsPair(bits), head, __hmul2(AsPair(bits), rest)));
      };
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const uint32_t word = step ? (row ? codes.w : codes.z) : (row ? codes.y : codes.x);
        a[step][row] = scaled((word << 8 & kSign) | (word << 4 & kMagnitude));
        a[step][2 + row] = scaled((word & kSign) | (word >> 4 & kMagnitude));
      }
    }
  }
};

struct Bf16 {
  static constexpr int kBlockBytes = int(Format::kBf16);
  static constexpr int kTileBytes = 2048;
  static constexpr float kOutputScale = 1;

  static __device__ __forceinline__ void Decode(const char* block, int tile, int half, int lane,
                                                Fragments& a) {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const uint4 values = LanePiece(block, tile * 4 + half * 2 + step, lane);
      a[step][0] = values.x, a[step][1] = values.y, a[step][2] = values.z, a[step][3] = values.w;
    }
  }
};

// Calls `function` with a value of the format's type.
template <typename Function>
cudaError_t ForFormat(Format format, Function function) {
  if (format == Format::kNvfp4) return function(Nvfp4{});
  if (format == Format::kFp8) return function(Fp8{});
  return function(Bf16{});
}

}  // namespace glm::moe
