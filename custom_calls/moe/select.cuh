// One warp picks one token's experts; one block turns counts by expert into offsets.
#pragma once

#include "common/ptx.cuh"
#include "moe/moe.h"

namespace glm::moe {

inline constexpr int kExpertsPerLane = kMaxExperts / 32;

struct Route {
  int expert;
  float weight;
};

// Lane k gets the token's k-th best expert. Ties go to the lower id, and the ids are distinct and
// in range whatever the logits hold. `bias` is the selection's, in any memory space.
__device__ __forceinline__ Route SelectExperts(const Sizes& sizes, const Selection& selection,
                                               const float* bias, int token) {
  const int lane = threadIdx.x % 32;
  const bool valid = selection.valid[token];
  float terms[kMaxLogitParts][kExpertsPerLane];
#pragma unroll
  for (int part = 0; part < kMaxLogitParts; ++part) {
    const float* logits = selection.logits + (part * sizes.tokens + token) * sizes.experts + lane;
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i) {
      const bool inside = part < selection.parts && i * 32 + lane < sizes.experts;
      terms[part][i] = inside ? __ldcg(logits + i * 32) : 0.0f;
    }
  }

  // Keys order as the biased scores do. 0 is kept for experts that are absent or already taken.
  float scores[kExpertsPerLane];
  uint32_t keys[kExpertsPerLane];
#pragma unroll
  for (int i = 0; i < kExpertsPerLane; ++i) {
    const float logit = (terms[0][i] + terms[1][i]) + (terms[2][i] + terms[3][i]);
    scores[i] = __fdividef(1.0f, 1.0f + __expf(-logit));
    keys[i] = 0;
    if (i * 32 + lane < sizes.experts) {
      const uint32_t bits = __float_as_uint(scores[i] + bias[i * 32 + lane]);
      keys[i] = max(bits >> 31 ? ~bits : bits | 0x80000000u, 1u);
    }
  }

  Route route = {-1, 0.0f};
  float total = 0;
  for (int k = 0; k < sizes.top_k; ++k) {
    uint32_t best = keys[0];
#pragma unroll
    for (int i = 1; i < kExpertsPerLane; ++i) best = max(best, keys[i]);
    uint32_t candidate = 0;
    float score = 0;
#pragma unroll
    for (int i = kExpertsPerLane - 1; i >= 0; --i) {
      if (keys[i] == best) candidate = i * 32 + lane, score = scores[i];
    }
    const bool leads = best == __reduce_max_sync(~0u, best);
    const uint32_t winner = __reduce_min_sync(~0u, leads ? candidate : ~0u);
#pragma unroll
    for (int i = 0; i < kExpertsPerLane; ++i) {
      if (i * 32 + lane == winner) keys[i] = 0;
    }
    score = __shfl_sync(~0u, score, winner % 32);
    total += score;
    if (lane == k) route = {int(winner), score};
  }
  if (selection.normalize) route.weight /= total + 1e-20f;
  return valid ? route : Route{-1, 0.0f};
}

// The sum of `value` over the lower threads, for the first kMaxExperts threads. All of the block
// calls it. `warp_totals` is shared memory for one value for each 32 experts.
template <typename T>
__device__ __forceinline__ T SumOverLowerExperts(T value, T* warp_totals) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  T sum = value;
  if (threadIdx.x < kMaxExperts) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const T lower = __shfl_up_sync(~0u, sum, distance);
      if (lane >= distance) sum += lower;
    }
    if (lane == 31) warp_totals[warp] = sum;
  }
  __syncthreads();
#pragma unroll
  for (int other = 0; other < kMaxExperts / 32; ++other) {
    if (other < warp) sum += warp_totals[other];
  }
  return sum - value;
}

}  // namespace glm::moe
