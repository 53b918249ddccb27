// Block t picks token t's experts, with a thread for each expert. The expert kernel waits for this,
// so the work is spread to keep each thread's chain of instructions short.
#pragma once

#include <climits>

#include "common/ptx.cuh"
#include "moe/moe.h"

namespace glm::moe {

inline constexpr int kSelectWarps = kMaxExperts / 32;
static_assert(kSelectWarps >= kMaxTopK);

struct SelectShared {
  // Of the picked experts, and 0 for the others.
  float4 scores[kMaxExperts / 4];
  int64_t candidates[kMaxExperts];
  int warp_best[kSelectWarps], warp_picks[kSelectWarps];
  int candidate_count;
};

// The sigmoid of the thread's logit.
__device__ __forceinline__ float Score(const Sizes& sizes, const Selection& selection, int token) {
  float terms[kMaxLogitParts] = {};
#pragma unroll
  for (int part = 0; part < kMaxLogitParts; ++part) {
    const size_t row = part * sizes.tokens + token;
    if (part < selection.parts)
      terms[part] = __ldcg(selection.logits + row * kMaxExperts + threadIdx.x);
  }
  const float logit = ((terms[0] + terms[1]) + (terms[2] + terms[3])) +
                      ((terms[4] + terms[5]) + (terms[6] + terms[7]));
  return __fdividef(1.0f, 1.0f + __expf(-logit));
}

// True in exactly top_k threads. Ties go to lower ids.
__device__ __forceinline__ bool IsAmongBest(int key, int top_k, SelectShared& shared) {
  const int best = __reduce_max_sync(~0u, key);
  if (threadIdx.x % 32 == 0) shared.warp_best[threadIdx.x / 32] = best;
  if (threadIdx.x == 0) shared.candidate_count = 0;
  __syncthreads();

  // Every warp has a key that reaches this bound, so no pick is below it. About 22 keys pass.
  int bound = INT_MAX;
#pragma unroll
  for (int warp = 0; warp < kSelectWarps; ++warp) bound = min(bound, shared.warp_best[warp]);
  const int64_t mine = key * (int64_t(1) << 32) + (kMaxExperts - 1 - threadIdx.x);
  if (key >= bound) shared.candidates[atomicAdd(&shared.candidate_count, 1)] = mine;
  __syncthreads();

  int better = 0;
#pragma unroll 8
  for (int i = 0; i < shared.candidate_count; ++i) better += shared.candidates[i] > mine;
  return better < top_k;
}

// Writes top_k distinct routes whatever the logits hold, or none for padding.
__device__ __forceinline__ void SelectExperts(const Sizes& sizes, const Selection& selection) {
  __shared__ SelectShared shared;
  const int token = blockIdx.x, expert = threadIdx.x, warp = expert / 32, lane = expert % 32;
  const float bias = expert < sizes.experts ? selection.bias[expert] : 0.0f;
  const bool valid = selection.valid[token];
  WaitForPreviousKernel();
  const float score = Score(sizes, selection, token);
  // Keys order as the biased scores do.
  const int bits = __float_as_int(score + bias);
  const int key = expert < sizes.experts ? bits ^ (bits >> 31 & 0x7fffffff) : INT_MIN;
  const bool picked = IsAmongBest(key, sizes.top_k, shared);
  const unsigned picks = __ballot_sync(~0u, picked);
  reinterpret_cast<float*>(shared.scores)[expert] = picked ? score : 0.0f;
  if (lane == 0) shared.warp_picks[warp] = __popc(picks);
  __syncthreads();

  const float4 low = shared.scores[2 * lane], high = shared.scores[2 * lane + 1];
  float total = low.x + low.y + low.z + low.w + high.x + high.y + high.z + high.w;
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) total += __shfl_xor_sync(~0u, total, bit);
  const float scale = selection.normalize ? 1.0f / (total + 1e-20f) : 1.0f;
  const int before = __reduce_add_sync(~0u, lane < warp ? shared.warp_picks[lane] : 0);
  if (!picked) return;
  const int route = token * sizes.top_k + before + __popc(picks & ((1u << lane) - 1));
  selection.ids[route] = valid ? expert : -1;
  selection.weights[route] = valid ? score * scale : 0.0f;
}

}  // namespace glm::moe
