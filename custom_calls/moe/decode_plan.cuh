// The decode kernel's first phase. Every block groups the routes by expert for itself, which is
// quicker than one more kernel that would do it for all.
#pragma once

#include "common/device.cuh"
#include "common/upcoming.h"
#include "moe/scan.cuh"

namespace glm::moe {

// Division by one multiply, exact while dividend times divisor stays below 2^31.
struct Divisor {
  int value;
  uint32_t inverse;

  explicit Divisor(int value = 0) : value(value), inverse(value ? (1u << 31) / value + 1 : 0) {}
  __device__ int Divide(unsigned dividend) const { return uint64_t(dividend) * inverse >> 31; }
};

struct DecodeArgs {
  Problem problem;
  const int* ids;
  // Absent if its width is 0.
  ExpertSet shared;
  Upcoming upcoming;
  Divisor top_k{};
  // Claims for each tile, in the scheduler's phases.
  Divisor shared_groups{}, tall_groups{}, routed_groups{}, down_groups{}, down_bundles{};
  int shared_tiles = 0;
  // The last routed tiles, which go in small claims.
  int late_gate_up_tiles = 0, late_down_tiles = 0;
};

// Consecutive rows that go through one expert together.
struct alignas(4) Tile {
  uint16_t first_row;
  uint8_t expert, rows;
};

inline constexpr int kMaxDecodeRoutes = kMaxDecodeTokens * kMaxTopK;
inline constexpr int kMaxDecodeTiles = kMaxExperts + kMaxDecodeRoutes / 8;

// Rows are ordered by expert, then by token.
struct Plan {
  static constexpr int kMaskWords = kMaxDecodeTokens / 32;
  // Bit t of an expert's mask says that token t goes to it.
  uint32_t token_masks[kMaskWords][kMaxExperts];
  int warp_totals[kMaxExperts / 32];
  Tile tiles[kMaxDecodeTiles];
  int tile_count;
  uint16_t first_row[kMaxExperts];
  uint8_t row_token[kMaxDecodeRoutes];

  __device__ void Clear() {
    if (threadIdx.x >= kMaxExperts) return;
    for (auto& masks : token_masks) masks[threadIdx.x] = 0;
  }

  __device__ void Add(int token, int expert) {
    atomicOr(&token_masks[token / 32][expert], 1u << token % 32);
  }

  __device__ int RowOf(int token, int expert) const {
    int row = first_row[expert];
#pragma unroll 1
    for (int word = 0; word < token / 32; ++word) row += __popc(token_masks[word][expert]);
    return row + __popc(token_masks[token / 32][expert] & ((1u << token % 32) - 1));
  }
};

// The block's first kMaxExperts threads cut the entered routes into tiles.
template <int kTileRows>
__device__ __forceinline__ void MakeTiles(Plan& plan) {
  const int expert = threadIdx.x;
  uint32_t masks[Plan::kMaskWords];
  int rows = 0;
#pragma unroll
  for (int word = 0; word < Plan::kMaskWords; ++word) {
    rows += __popc(masks[word] = plan.token_masks[word][expert]);
  }
  // One scan serves both counts: tiles in the high half, rows in the low.
  const int before = SumOverLowerExperts(CeilDiv(rows, kTileRows) << 16 | rows, plan.warp_totals);
  int tile = before >> 16, row = before & 0xffff;
  plan.first_row[expert] = row;
#pragma unroll 1
  for (int done = 0; done < rows; done += kTileRows) {
    plan.tiles[tile++] = {uint16_t(row + done), uint8_t(expert),
                          uint8_t(min(rows - done, kTileRows))};
  }
  if (expert == kMaxExperts - 1) plan.tile_count = tile;
#pragma unroll
  for (int word = 0; word < Plan::kMaskWords; ++word) {
    for (uint32_t mask = masks[word]; mask; mask &= mask - 1) {
      plan.row_token[row++] = word * 32 + __ffs(mask) - 1;
    }
  }
}

}  // namespace glm::moe
