// A few tokens times a slice of one head's Wk or Wv, both in shared memory.
#pragma once

#include "attention/device.cuh"

namespace glm::attention {

inline constexpr int kHeadTokenTile = 32;
// Added to a row of shared memory, so that the eight rows of an ldmatrix use different banks.
inline constexpr int kRowPadding = 8;

// Calls `store(token, column, pair)` with the BF16 results of two adjacent columns.
//
// `x` is [tokens, depth], with room for a multiple of 16 rows. `weights` is [columns, depth], or
// [depth, columns] if kDepthMajor. `depth` is a multiple of 32 and `columns` of 8.
template <bool kDepthMajor, typename StorePair>
__device__ __forceinline__ void HeadProduct(const Bf16* x, int x_stride, int tokens,
                                            const Bf16* weights, int weight_stride, int columns,
                                            int depth, StorePair store) {
  const int lane = threadIdx.x % 32, column_tiles = columns / 8;
  for (int job = threadIdx.x / 32; job < CeilDiv(tokens, 16) * column_tiles;
       job += blockDim.x / 32) {
    const int token = job / column_tiles * 16, column = job % column_tiles * 8;
    const Bf16* x_row = x + (token + lane % 16) * x_stride + lane / 16 * 8;
    const Bf16* weight_row = kDepthMajor
                                 ? weights + lane * weight_stride + column
                                 : weights + (column + lane % 8) * weight_stride + lane / 8 * 8;
    float even[4] = {}, odd[4] = {};
#pragma unroll 4
    for (int k = 0; k < depth; k += 32) {
      uint32_t first[4], second[4], b[4];
      LoadMatrices(first, x_row + k);
      LoadMatrices(second, x_row + k + 16);
      if constexpr (kDepthMajor) {
        LoadMatricesTransposed(b, weight_row + k * weight_stride);
      } else {
        LoadMatrices(b, weight_row + k);
      }
      MmaBf16(even, first, b[0], b[1]);
      MmaBf16(odd, second, b[2], b[3]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = token + half * 8 + lane / 4, i = 2 * half;
      const uint32_t pair = PackBf16(even[i] + odd[i], even[i + 1] + odd[i + 1]);
      if (row < tokens) store(row, column + lane % 4 * 2, pair);
    }
  }
}

}  // namespace glm::attention
