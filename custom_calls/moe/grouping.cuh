// Sorts routes by expert into the rows of a grouped GEMM, and cuts the rows into tiles.
#pragma once

#include "common/device.cuh"
#include "moe/scan.cuh"

namespace glm::moe {

inline constexpr int kGroupThreads = 1024;

struct Tile {
  int expert, first_row, rows;
};

struct Grouping {
  int* tile_count;
  int* row_token;
  Tile* tiles;
};

__host__ __device__ constexpr int MaxTiles(const Sizes& sizes, int tile_rows) {
  return sizes.tokens * sizes.top_k / tile_rows + sizes.experts;
}

// Each of these blocks counts all routes, and places its own share of them.
__host__ __device__ constexpr int GroupBlocks(const Sizes& sizes) {
  const int wanted = CeilDiv(sizes.tokens * sizes.top_k, 2 * kGroupThreads);
  return wanted < 32 ? wanted : 32;
}

// An expert gets the fewest tiles of at most kTileRows, about equal and in steps of kRowStep.
// The order of its rows varies from run to run. No row's values depend on its place.
template <int kTileRows, int kRowStep>
__device__ __forceinline__ void GroupRoutes(const Sizes& sizes, const int* ids, int* route_map,
                                            const Grouping& grouping) {
  static_assert(kTileRows % kRowStep == 0);
  __shared__ int earlier[kMaxExperts], later[kMaxExperts], cursors[kMaxExperts];
  __shared__ int row_totals[kMaxExperts / 32], tile_totals[kMaxExperts / 32];
  const int routes = sizes.tokens * sizes.top_k, expert = threadIdx.x;
  const int share = CeilDiv(routes, GroupBlocks(sizes)), first_route = blockIdx.x * share;
  if (expert < kMaxExperts) earlier[expert] = later[expert] = 0;
  __syncthreads();
  constexpr int kBatch = 8;
  for (int first = threadIdx.x; first < routes; first += kBatch * kGroupThreads) {
    unsigned batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int route = first + i * kGroupThreads;
      batch[i] = route < routes ? __ldg(ids + route) : -1;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      int* counts = first + i * kGroupThreads < first_route ? earlier : later;
      if (batch[i] < sizes.experts) atomicAdd(&counts[batch[i]], 1);
    }
  }
  __syncthreads();

  if (expert < kMaxExperts) {
    const int rows = earlier[expert] + later[expert];
    const int first_row = SumOverLowerExperts(rows, row_totals);
    cursors[expert] = first_row + earlier[expert];
    if (blockIdx.x == 0) {
      int left = CeilDiv(rows, kTileRows), tile = SumOverLowerExperts(left, tile_totals);
      for (int done = 0; left > 0; --left) {
        const int taken = min(RoundUp(CeilDiv(rows - done, left), kRowStep), rows - done);
        grouping.tiles[tile++] = {expert, first_row + done, taken};
        done += taken;
      }
      if (expert == kMaxExperts - 1) *grouping.tile_count = tile;
    }
  }
  __syncthreads();

  const int end = min(first_route + share, routes);
  for (int route = first_route + threadIdx.x; route < end; route += kGroupThreads) {
    const unsigned id = __ldg(ids + route);
    const int row = id < sizes.experts ? atomicAdd(&cursors[id], 1) : -1;
    route_map[route] = row;
    if (row >= 0) grouping.row_token[row] = route / sizes.top_k;
  }
}

}  // namespace glm::moe
