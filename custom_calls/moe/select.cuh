// One warp picks one token's experts; one block turns counts by expert into offsets.
#pragma once

#include <climits>

#include "common/ptx.cuh"
#include "moe/moe.h"

namespace glm::moe {

inline constexpr int kExpertsPerLane = kMaxExperts / 32;
inline constexpr int kScanBarrier = 6;

// Lane l looks after experts 8 l to 8 l + 7.
struct LaneBias {
  float values[kExpertsPerLane];

  __device__ LaneBias(const float* bias, int experts) {
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i) {
      const int expert = threadIdx.x % 32 * kExpertsPerLane + i;
      values[i] = expert < experts ? bias[expert] : 0.0f;
    }
  }
};

struct Picks {
  // Bit i is the lane's i-th expert.
  unsigned mask;
  float scores[kExpertsPerLane];
};

// Sorts in descending order, by Batcher's network.
__device__ __forceinline__ void SortEight(int (&keys)[8]) {
  constexpr int kPairs[19][2] = {{0, 1}, {2, 3}, {4, 5}, {6, 7}, {0, 2}, {1, 3}, {4, 6},
                                 {5, 7}, {1, 2}, {5, 6}, {0, 4}, {1, 5}, {2, 6}, {3, 7},
                                 {2, 4}, {3, 5}, {1, 2}, {3, 4}, {5, 6}};
#pragma unroll
  for (int i = 0; i < 19; ++i) {
    const int first = keys[kPairs[i][0]], second = keys[kPairs[i][1]];
    keys[kPairs[i][0]] = max(first, second), keys[kPairs[i][1]] = min(first, second);
  }
}

// Picks exactly top_k experts whatever the logits hold, or none for padding. Ties go to lower ids.
__device__ __forceinline__ Picks PickExperts(const Sizes& sizes, const Selection& selection,
                                             const LaneBias& bias, int token) {
  const int lane = threadIdx.x % 32;
  const bool valid = selection.valid[token];
  float4 terms[kMaxLogitParts][2] = {};
#pragma unroll
  for (int part = 0; part < kMaxLogitParts; ++part) {
    if (part >= selection.parts) continue;
    const float4* logits = reinterpret_cast<const float4*>(
        selection.logits + (part * sizes.tokens + token) * kMaxExperts);
    terms[part][0] = __ldcg(logits + 2 * lane), terms[part][1] = __ldcg(logits + 2 * lane + 1);
  }

  // Keys order as the biased scores do. Every caller must get the same ones, so nothing may fuse.
  Picks picks;
  int keys[kExpertsPerLane], sorted[kExpertsPerLane];
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i) {
    auto term = [&](int part) { return (&terms[part][i / 4].x)[i % 4]; };
    const float logit = (term(0) + term(1)) + (term(2) + term(3));
    picks.scores[i] = __fdividef(1.0f, __fadd_rn(1.0f, __expf(-logit)));
    const int bits = __float_as_int(__fadd_rn(picks.scores[i], bias.values[i]));
    const bool exists = lane * kExpertsPerLane + i < sizes.experts;
    sorted[i] = keys[i] = exists ? bits ^ (bits >> 31 & 0x7fffffff) : INT_MIN;
  }
  SortEight(sorted);

  // Each round takes the best key that is left, from the first lane that has it.
  int last = 0, wins = 0;
#pragma unroll 1
  for (int k = 0; k < sizes.top_k; ++k) {
    last = __reduce_max_sync(~0u, sorted[0]);
    const unsigned leaders = __ballot_sync(~0u, sorted[0] == last);
    const bool mine = leaders << (31 - lane) == 1u << 31;
    wins += mine;
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i) {
      if (mine) sorted[i] = i + 1 < kExpertsPerLane ? sorted[i + 1] : INT_MIN;
    }
  }
  unsigned above = 0, equal = 0;
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i) {
    if (keys[i] > last) above |= 1 << i;
    if (keys[i] == last) equal |= 1 << i;
  }
  unsigned losers = equal;
  for (int ties = wins - __popc(above); ties > 0; --ties) losers &= losers - 1;
  picks.mask = valid ? above | (equal ^ losers) : 0;
  return picks;
}

// Writes a token's routes in order of id: their weights, and `name(expert)` or -1 to `names`.
template <typename Name>
__device__ __forceinline__ void WriteRoutes(const Sizes& sizes, const Selection& selection,
                                            const Picks& picks, int token, int* names, Name name) {
  const int lane = threadIdx.x % 32;
  int route = token * sizes.top_k;
  if (!__any_sync(~0u, picks.mask) && lane < sizes.top_k) {
    names[route + lane] = -1, selection.weights[route + lane] = 0;
  }
  float total = 0;
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i) {
    if (picks.mask >> i & 1) total += picks.scores[i];
    route += __popc(__ballot_sync(~0u, picks.mask >> i & 1) & ((1u << lane) - 1));
  }
  for (int bit = 1; bit < 32; bit *= 2) total += __shfl_xor_sync(~0u, total, bit);
  const float scale = selection.normalize ? 1.0f / (total + 1e-20f) : 1.0f;
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i) {
    if (!(picks.mask >> i & 1)) continue;
    selection.weights[route] = picks.scores[i] * scale;
    names[route++] = name(lane * kExpertsPerLane + i);
  }
}

// The sum of `value` over the lower threads. The block's first kMaxExperts threads call it, with
// shared memory for one total a warp.
__device__ __forceinline__ int SumOverLowerExperts(int value, int* warp_totals) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int lower = __shfl_up_sync(~0u, sum, distance);
    if (lane >= distance) sum += lower;
  }
  if (lane == 31) warp_totals[warp] = sum;
  SyncSome(kScanBarrier, kMaxExperts);
#pragma unroll
  for (int other = 0; other < kMaxExperts / 32; ++other) {
    if (other < warp) sum += warp_totals[other];
  }
  return sum - value;
}

}  // namespace glm::moe
