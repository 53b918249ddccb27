// One stage of the projection kernel's ring, for each format of weights: how it is filled, and how
// it is multiplied. A stage is a step's columns of the block's rows of weights, then of the tokens.
//
// A team of four warps multiplies a stage, a panel each. Rows past the block's own give sums that
// no one reads.
#pragma once

#include "common/device.cuh"
#include "common/tiles.cuh"
#include "linear/linear.h"

namespace glm::linear {

inline constexpr int kStep = kLinearStep, kStepPanels = kStep / kPanelColumns;
inline constexpr int kRowBytes = kStep * sizeof(__nv_bfloat16);

// One panel of a stage's tokens. The last token stands in for those that are missing.
template <int kTokenTiles>
class TokenPanel {
 public:
  __device__ __forceinline__ TokenPanel(int start, int tokens, int panel) {
    const int lane = threadIdx.x % 32, piece = panel * kPanelPieces + lane / 8;
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j)
      offsets_[j] = Opaque(start + PieceOffset(tokens, min(8 * j + lane % 8, tokens - 1), piece));
  }

  // The 32 columns from `piece` on, for every eight tokens.
  __device__ __forceinline__ void Load(uint32_t (&x)[kTokenTiles][4], const char* stage,
                                       int piece) const {
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j) LoadMatrices(x[j], stage + (offsets_[j] ^ piece * 16));
  }

 private:
  int offsets_[kTokenTiles];
};

template <int kMostRows, int kTiles>
class Bf16Stage {
 public:
  static constexpr int kRows = kMostRows, kTokenTiles = kTiles, kTeams = 1;
  // Few enough for a neighbour in the chain to fit beside a block.
  static constexpr int kRegisters = kRows <= 48 ? 112 : 128;
  // On their way at once, while the ring first fills.
  static constexpr int kEarlyBytes = 48 * 1024;
  // Rows past the block's own lie among the tokens.
  static constexpr int kLeastBytes = 0;
  static constexpr float kSumScale = 1;

  __host__ __device__ static constexpr int WeightBytes(int block_rows) {
    return block_rows * kRowBytes;
  }

  static cudaError_t Map(TileMap& map, const LinearArgs& args, int block_rows) {
    return MapTiles(map, args.w, args.n, args.k, args.k, block_rows, kStepPanels);
  }

  __device__ __forceinline__ static void CopyWeights(char* stage, const LinearArgs&,
                                                     const TileMap& map, int block_rows, int step,
                                                     uint64_t* landed) {
    ArriveExpecting(landed, WeightBytes(block_rows));
    CopyTile(stage, map, blockIdx.y * block_rows, step * kStepPanels, landed, /*read_once=*/true);
  }

  __device__ __forceinline__ Bf16Stage(const LinearArgs& args, int block_rows, int panel)
      : tokens_(WeightBytes(block_rows), args.tokens, panel),
        offset_(Opaque(PieceOffset(block_rows, threadIdx.x % 16,
                                   panel * kPanelPieces + threadIdx.x % 32 / 16))) {}

  __device__ __forceinline__ void Multiply(float (&sums)[kRows / 16][kTokenTiles][4],
                                           const char* stage) const {
#pragma unroll
    for (int piece = 0; piece < kPanelPieces; piece += 4) {
      uint32_t x[kTokenTiles][4];
      tokens_.Load(x, stage, piece);
#pragma unroll
      for (int half = 0; half < 4; half += 2) {
#pragma unroll
        for (int i = 0; i < kRows / 16; ++i) {
          uint32_t w[4];
          LoadMatrices(w, stage + (offset_ ^ (piece + half) * 16) + i * 16 * kPanelRowBytes);
#pragma unroll
          for (int j = 0; j < kTokenTiles; ++j) MmaBf16(sums[i][j], w, x[j][half], x[j][half + 1]);
        }
      }
    }
  }

 private:
  const TokenPanel<kTokenTiles> tokens_;
  const int offset_;
};

// The columns' gains come first. The rows follow as they lie in memory, an odd number of pieces
// apart.
//
// Moving a code's bits into BF16's places leaves 2^-120 of its value. So the tokens, which are
// fewer, are scaled up by 2^64, and the sums make up the rest.
template <int kMostRows, int kTiles>
class Fp8Stage {
 public:
  // Two teams take the stages in turn, since one warp alone cannot keep its scheduler busy. But the
  // sums of many tokens fill the registers.
  static constexpr int kRows = kMostRows, kTokenTiles = kTiles, kTeams = kTiles < 4 ? 2 : 1;
  static constexpr int kRegisters = kTeams > 1 ? (kRows <= 48 && kTiles == 1 ? 72 : 96) : 160;
  static constexpr int kEarlyBytes = 40 * 1024;
  // Warps read whole tiles of rows, and must stay within the stage.
  static constexpr int kLeastBytes = kRowBytes + kRows * kFp8StepBytes;
  static constexpr float kSumScale = 0x1p56f;

  __host__ __device__ static constexpr int WeightBytes(int block_rows) {
    return RoundUp(kRowBytes + block_rows * kFp8StepBytes, kTileAlignment);
  }

  // Only the gains go by a map, as one row whose panels stand where a tile's rows would.
  static cudaError_t Map(TileMap& map, const LinearArgs& args, int) {
    return args.gains ? MapTiles(map, args.gains, 1, args.k, args.k, 1, kStepPanels) : cudaSuccess;
  }

  __device__ __forceinline__ static void CopyWeights(char* stage, const LinearArgs& args,
                                                     const TileMap& map, int block_rows, int step,
                                                     uint64_t* landed) {
    const int first_row = blockIdx.y * block_rows;
    const int bytes = min(block_rows, args.n - first_row) * kFp8StepBytes;
    const size_t offset = (size_t(step) * args.fp8_rows + first_row) * kFp8StepBytes;
    ArriveExpecting(landed, bytes + (args.gains ? kRowBytes : 0));
    CopyBulk(stage + kRowBytes, static_cast<const char*>(args.w) + offset, bytes, landed,
             /*read_once=*/true);
    if (args.gains) CopyTile(stage, map, 0, step * kStepPanels, landed);
  }

  __device__ __forceinline__ Fp8Stage(const LinearArgs& args, int block_rows, int panel)
      : tokens_(WeightBytes(block_rows), args.tokens, panel), has_gains_(args.gains) {
    const int lane = threadIdx.x % 32;
    gains_ = Opaque(PieceOffset(0, panel, lane / 8));
    codes_ = Opaque(kRowBytes + lane % 16 * kFp8StepBytes + panel * kPanelColumns + lane / 16 * 16);
    scales_ = Opaque(kRowBytes + lane / 4 * kFp8StepBytes + kStep + panel * sizeof(float));
  }

  __device__ __forceinline__ void Multiply(float (&sums)[kRows / 16][kTokenTiles][4],
                                           const char* stage) const {
    uint32_t x[2][kTokenTiles][4];
    has_gains_ ? LoadTokens<true>(x, stage) : LoadTokens<false>(x, stage);
#pragma unroll
    for (int i = 0; i < kRows / 16; ++i) {
      const char* tile = stage + i * 16 * kFp8StepBytes;
      float unscaled[kTokenTiles][4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t codes[4];
        LoadMatrices(codes, tile + codes_ + half * 32);
#pragma unroll
        for (int k = 0; k < 4; k += 2) {
          const uint32_t w[4] = {TinyEvenCodes(codes[k]), TinyEvenCodes(codes[k + 1]),
                                 TinyOddCodes(codes[k]), TinyOddCodes(codes[k + 1])};
#pragma unroll
          for (int j = 0; j < kTokenTiles; ++j)
            MmaBf16(unscaled[j], w, x[half][j][k], x[half][j][k + 1]);
        }
      }
      const float scales[2] = {Load<float>(tile + scales_),
                               Load<float>(tile + scales_ + 8 * kFp8StepBytes)};
#pragma unroll
      for (int k = 0; k < 4 * kTokenTiles; ++k)
        sums[i][k / 4][k % 4] += unscaled[k / 4][k % 4] * scales[k % 4 / 2];
    }
  }

 private:
  template <bool kHasGains>
  __device__ __forceinline__ void LoadTokens(uint32_t (&x)[2][kTokenTiles][4],
                                             const char* stage) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t gains[4];
      tokens_.Load(x[half], stage, 4 * half);
      if constexpr (kHasGains) LoadMatrices(gains, stage + (gains_ ^ 4 * half * 16));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        __nv_bfloat162 factor = AsPair(PowerOfTwoPair(64));
        if constexpr (kHasGains) factor = __hmul2(factor, AsPair(gains[i]));
#pragma unroll
        for (auto& token : x[half]) token[i] = AsBits(__hmul2(AsPair(token[i]), factor));
      }
    }
  }

  const TokenPanel<kTokenTiles> tokens_;
  const bool has_gains_;
  int gains_, codes_, scales_;
};

}  // namespace glm::linear
