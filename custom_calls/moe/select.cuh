// One warp picks one token's experts.
#pragma once

#include <climits>

#include "common/ptx.cuh"
#include "moe/moe.h"

namespace glm::moe {

// Lane l looks after experts 8 l to 8 l + 7.
inline constexpr int kExpertsPerLane = kMaxExperts / 32;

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

  // Keys order as the biased scores do.
  Picks picks;
  int keys[kExpertsPerLane], sorted[kExpertsPerLane];
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i) {
    auto term = [&](int part) { return (&terms[part][i / 4].x)[i % 4]; };
    const float logit =
        ((term(0) + term(1)) + (term(2) + term(3))) + ((term(4) + term(5)) + (term(6) + term(7)));
    picks.scores[i] = __fdividef(1.0f, 1.0f + __expf(-logit));
    const int bits = __float_as_int(picks.scores[i] + bias.values[i]);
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

__device__ __forceinline__ void WriteRoutes(const Sizes& sizes, const Selection& selection,
                                            const Picks& picks, int token) {
  const int lane = threadIdx.x % 32;
  int route = token * sizes.top_k;
  if (!__any_sync(~0u, picks.mask) && lane < sizes.top_k) {
    selection.ids[route + lane] = -1, selection.weights[route + lane] = 0;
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
    selection.ids[route++] = lane * kExpertsPerLane + i;
  }
}

}  // namespace glm::moe
