// The decode kernel's first phase. Every block works out the same routes and groups them by
// expert for itself, which is quicker than one more kernel that would do it for all.
#pragma once

#include "linear/device.cuh"
#include "moe/select.cuh"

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
  // Either `ids` is given, or the kernel selects experts and also runs the shared one.
  const int* ids;
  Selection selection;
  ExpertSet shared;
  // Items for each tile, in the gate-and-up phases and in the down phases.
  Divisor shared_groups{}, routed_groups{}, down_groups{};
  int mode, claim_ahead;
  long long* trace;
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
  Tile tiles[kMaxDecodeTiles];
  uint8_t row_token[kMaxDecodeRoutes];
  int tile_count;
};

struct PlanScratch {
  static constexpr int kMaskWords = kMaxDecodeTokens / 32;
  uint32_t token_masks[kMaskWords][kMaxExperts];
  float bias[kMaxExperts];
  int first_row[kMaxExperts];
  int ids[kMaxDecodeRoutes];
  int warp_totals[kMaxExperts / 32];
};

// Needs nothing from the router, so it runs before the wait.
__device__ __forceinline__ void PreparePlan(const DecodeArgs& args, PlanScratch& scratch) {
  if (threadIdx.x >= args.problem.sizes.experts) return;
  for (auto& masks : scratch.token_masks) masks[threadIdx.x] = 0;
  if (!args.ids) scratch.bias[threadIdx.x] = args.selection.bias[threadIdx.x];
}

// The first `warps` warps select. Block 0 also writes the route weights and the route map.
__device__ __forceinline__ void MakePlan(const DecodeArgs& args, int tile_rows, int warps,
                                         PlanScratch& scratch, Plan& plan) {
  const Sizes& sizes = args.problem.sizes;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  for (int token = warp; token < sizes.tokens && warp < warps; token += warps) {
    const int route = token * sizes.top_k + lane;
    int expert = -1;
    if (!args.ids) {
      const Route picked = SelectExperts(sizes, args.selection, scratch.bias, token);
      if (blockIdx.x == 0 && lane < sizes.top_k) args.selection.weights[route] = picked.weight;
      expert = picked.expert;
    } else if (lane < sizes.top_k && unsigned(args.ids[route]) < sizes.experts) {
      expert = args.ids[route];
    }
    if (lane < sizes.top_k) scratch.ids[route] = expert;
    if (expert >= 0) atomicOr(&scratch.token_masks[token / 32][expert], 1u << token % 32);
  }
  __syncthreads();

  const int expert = threadIdx.x;
  int rows = 0;
  if (expert < sizes.experts) {
    for (auto& masks : scratch.token_masks) rows += __popc(masks[expert]);
  }
  // One scan serves both counts: tiles in the high half, rows in the low.
  const int before =
      SumOverLowerExperts(CeilDiv(rows, tile_rows) << 16 | rows, scratch.warp_totals);
  if (expert < sizes.experts) {
    const int first_row = before & 0xffff;
    int tile = before >> 16, row = first_row;
    scratch.first_row[expert] = first_row;
    for (int done = 0; done < rows; done += tile_rows) {
      plan.tiles[tile++] = {uint16_t(first_row + done), uint8_t(expert),
                            uint8_t(min(rows - done, tile_rows))};
    }
    if (expert == sizes.experts - 1) plan.tile_count = tile;
    for (int word = 0; word < PlanScratch::kMaskWords; ++word) {
      for (uint32_t mask = scratch.token_masks[word][expert]; mask; mask &= mask - 1) {
        plan.row_token[row++] = word * 32 + __ffs(mask) - 1;
      }
    }
  }
  if (blockIdx.x != 0) return;

  __syncthreads();
  for (int route = threadIdx.x; route < sizes.tokens * sizes.top_k; route += blockDim.x) {
    const int token = route / sizes.top_k, id = scratch.ids[route];
    int row = -1;
    if (id >= 0) {
      row = scratch.first_row[id];
      for (int word = 0; word < token / 32; ++word) row += __popc(scratch.token_masks[word][id]);
      row += __popc(scratch.token_masks[token / 32][id] & ((1u << token % 32) - 1));
    }
    args.problem.route_map[route] = row;
  }
}

}  // namespace glm::moe
