// One stage of the projection kernel's ring, for each format of weights: how it is filled, and how
// it is multiplied. A stage is a step's columns of the block's rows of weights, then of the tokens.
#pragma once

#include "common/device.cuh"
#include "linear/linear.h"

namespace glm::linear {

// This many warps multiply, and as many more copy: issuing a copy stalls while memory is busy.
// A warp multiplies a quarter of the columns. Rows past the block's own give sums that no one
// reads.
inline constexpr int kWarps = 4;
inline constexpr int kStep = kLinearStep;
inline constexpr int kRowBytes = kStep * sizeof(__nv_bfloat16);
inline constexpr int kWarpPieces = kStep / 8 / kWarps;

// BF16 rows permute their 16-byte pieces, so that ldmatrix meets no bank twice.
__device__ __forceinline__ int PieceOffset(int row, int piece) {
  return row * kRowBytes + (piece ^ row % 8) * 16;
}

// Copies one step's columns of `rows` BF16 rows, and pads them with zeros to `space`, which is
// `kMostRows` or eight fewer. Each warp takes two rows of every eight. A branch for each copy would
// cost more than the copy.
template <int kMostRows, bool kReadOnce = false>
struct RowCopier {
  const __nv_bfloat16* first;
  int stride, depth, rows, space;

  __device__ __forceinline__ void Copy(char* stage, int column) const {
    const int warp = threadIdx.x / 32 % kWarps, lane = threadIdx.x % 32;
    const __nv_bfloat16* from = first + warp * stride + column + lane * 8;
    char* to[2] = {stage + PieceOffset(warp, lane), stage + PieceOffset(warp + kWarps, lane)};
    const int filled = column + lane * 8 < depth ? rows - warp : 0;
#pragma unroll
    for (int row = 0; row < kMostRows; row += 8) {
      if (row == kMostRows - 8 && row >= space) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        (kReadOnce ? StreamAsync16 : CopyAsync16)(to[i], from, row + i * kWarps < filled);
        to[i] += 8 * kRowBytes, from += kWarps * stride;
      }
    }
  }
};

// The 32 columns from `piece` of the warp's quarter on, for every eight tokens.
template <int kTokenTiles>
__device__ __forceinline__ void LoadTokens(uint32_t (&x)[kTokenTiles][4], const char* tokens,
                                           int piece) {
  const int lane = threadIdx.x % 32, first_piece = threadIdx.x / 32 * kWarpPieces;
#pragma unroll
  for (int j = 0; j < kTokenTiles; ++j) {
    LoadMatrices(
        x[j], tokens + j * 8 * kRowBytes + PieceOffset(lane % 8, first_piece + piece + lane / 8));
  }
}

template <int kMostRows>
struct Bf16Weights : RowCopier<kMostRows, true> {
  static constexpr int kRows = kMostRows;
  static constexpr float kSumScale = 1;

  __host__ __device__ static constexpr int Bytes(int block_rows) { return block_rows * kRowBytes; }

  __device__ __forceinline__ Bf16Weights(const LinearArgs& args, int first_row, int block_rows)
      : RowCopier<kRows, true>{
            static_cast<const __nv_bfloat16*>(args.w) + size_t(first_row) * args.k, args.k, args.k,
            min(block_rows, args.n - first_row), block_rows} {}

  template <int kTokenTiles>
  __device__ __forceinline__ static void Multiply(float (&sums)[kRows / 16][kTokenTiles][4],
                                                  const LinearArgs&, const char* weights,
                                                  const char* tokens) {
    const int lane = threadIdx.x % 32, first_piece = threadIdx.x / 32 * kWarpPieces;
#pragma unroll
    for (int piece = 0; piece < kWarpPieces; piece += 4) {
      uint32_t x[kTokenTiles][4];
      LoadTokens(x, tokens, piece);
#pragma unroll
      for (int half = 0; half < 4; half += 2) {
#pragma unroll
        for (int i = 0; i < kRows / 16; ++i) {
          uint32_t w[4];
          LoadMatrices(w, weights + i * 16 * kRowBytes +
                              PieceOffset(lane % 16, first_piece + piece + half + lane / 16));
#pragma unroll
          for (int j = 0; j < kTokenTiles; ++j) MmaBf16(sums[i][j], w, x[j][half], x[j][half + 1]);
        }
      }
    }
  }
};

// The rows lie as in memory, an odd number of pieces apart, and the columns' gains follow them.
//
// Moving a code's bits into BF16's places leaves 2^-120 of its value. So the tokens, which are
// fewer, are scaled up by 2^64, and the sums make up the rest.
template <int kMostRows>
struct Fp8Weights {
  static constexpr int kRows = kMostRows;
  static constexpr float kSumScale = 0x1p56f;
  static constexpr int kRowPieces = kFp8StepBytes / 16;

  const LinearArgs& args;
  int first_row, block_rows;

  __host__ __device__ static constexpr int Bytes(int block_rows) {
    return block_rows * kFp8StepBytes + kRowBytes;
  }

  __device__ __forceinline__ Fp8Weights(const LinearArgs& args, int first_row, int block_rows)
      : args(args), first_row(first_row), block_rows(block_rows) {}

  __device__ __forceinline__ void Copy(char* stage, int column) const {
    const int thread = threadIdx.x % (kWarps * 32);
    const char* from = static_cast<const char*>(args.w) +
                       (size_t(column / kStep) * args.fp8_rows + first_row) * kFp8StepBytes;
    const int filled = column < args.k ? (args.n - first_row) * kRowPieces : 0;
#pragma unroll
    for (int first = 0; first < kRows * kRowPieces; first += kWarps * 32) {
      const int piece = first + thread;
      if (first + kWarps * 32 <= (kRows - 8) * kRowPieces || piece < block_rows * kRowPieces)
        StreamAsync16(stage + piece * 16, from + piece * 16, piece < filled);
    }
    if (args.gains && thread < 32) {
      CopyAsync16(stage + block_rows * kFp8StepBytes + thread * 16,
                  args.gains + column + thread * 8, column + thread * 8 < args.k);
    }
  }

  template <int kTokenTiles>
  __device__ __forceinline__ static void Multiply(float (&sums)[kRows / 16][kTokenTiles][4],
                                                  const LinearArgs& args, const char* weights,
                                                  const char* tokens) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const char* gains = tokens - kRowBytes + warp * kWarpPieces * 16 + lane % 4 * 4;
    // With many tokens, the registers do not hold both halves of the warp's columns at once.
    constexpr int kUnrolled = kTokenTiles < 4 ? 2 : 1;
#pragma unroll kUnrolled
    for (int piece = 0; piece < kWarpPieces; piece += 4) {
      uint32_t x[kTokenTiles][4];
      LoadTokens(x, tokens, piece);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        __nv_bfloat162 factor = AsPair(PowerOfTwoPair(64));
        if (args.gains) factor = __hmul2(factor, Load<__nv_bfloat162>(gains + (piece + i) * 16));
#pragma unroll
        for (auto& token : x) token[i] = AsBits(__hmul2(AsPair(token[i]), factor));
      }
#pragma unroll
      for (int i = 0; i < kRows / 16; ++i) {
        const char* tile = weights + i * 16 * kFp8StepBytes;
        const char* scales = tile + lane / 4 * kFp8StepBytes + kStep + warp * sizeof(float);
        const float scale[2] = {Load<float>(scales), Load<float>(scales + 8 * kFp8StepBytes)};
        uint32_t codes[4], w[2][4];
        LoadMatrices(codes, tile + lane % 16 * kFp8StepBytes + (warp * kWarpPieces + piece) * 8 +
                                lane / 16 * 16);
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          w[k / 2][k % 2] = TinyEvenCodes(codes[k]);
          w[k / 2][2 + k % 2] = TinyOddCodes(codes[k]);
        }
#pragma unroll
        for (int j = 0; j < kTokenTiles; ++j) {
          float unscaled[4] = {};
          MmaBf16(unscaled, w[0], x[j][0], x[j][1]);
          MmaBf16(unscaled, w[1], x[j][2], x[j][3]);
#pragma unroll
          for (int k = 0; k < 4; ++k) sums[i][j][k] += unscaled[k] * scale[k / 2];
        }
      }
    }
  }
};

}  // namespace glm::linear
