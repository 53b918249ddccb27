// Divides a prefill step's indexer scores evenly among the blocks, whatever requests it mixes.
//
// A run is a few consecutive tokens of one request, which share each page of keys. The pages of all
// runs form one list, and each block takes a stretch of equal cost.
#pragma once

#include "attention/device.cuh"

namespace glm::attention {

// An addition issues twice as fast as a maximum.
__device__ __forceinline__ float TwiceRelu(float x) { return x + fabsf(x); }

// The part of a run that falls to this block.
struct ScoreRun {
  int first_token, tokens, slot, first_page, end_page;

  // Past the end of the run, its last token stands in.
  __device__ __forceinline__ int Token(int member) const {
    return first_token + min(member, tokens - 1);
  }
};

// Lives in shared memory. `Shape` has the longest run, kRunTokens, and PageCost(tokens of a run).
template <typename Shape>
class ScoreRuns {
 public:
  // Called by the whole block. Ends with a barrier.
  __device__ __forceinline__ void Plan(const IndexScoreParams& p) {
    for (int token = threadIdx.x; token < kMaxScoredTokens; token += blockDim.x) {
      const bool real = token < p.tokens.count;
      const int length = real ? LengthOf(p.tokens, token) : 0;
      const int slot = real ? p.tokens.slots[token] : 0;
      pages_[token] = length > p.topk ? CeilDiv(length, kPageSize) : 0;
      slots_[token] = length > p.topk ? slot : -1;
    }
    __syncthreads();
    for (int token = threadIdx.x; token < kMaxScoredTokens; token += blockDim.x) {
      int tokens = 0, pages = 0;
      if (token % Shape::kRunTokens == 0 || slots_[token - 1] != slots_[token]) {
        const int limit = min(RoundUp(token + 1, Shape::kRunTokens), kMaxScoredTokens) - token;
        for (; tokens < limit && slots_[token + tokens] == slots_[token]; ++tokens) {
          pages = max(pages, pages_[token + tokens]);
        }
      }
      tokens_[token] = tokens;
      ends_[token] = pages * Shape::PageCost(tokens);
    }
    __syncthreads();
    if (threadIdx.x < 32) {
      constexpr int kEach = kMaxScoredTokens / 32;
      int sums[kEach], sum = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) sums[i] = sum += ends_[threadIdx.x * kEach + i];
      const int before = WarpPrefixSum(sum) - sum;
#pragma unroll
      for (int i = 0; i < kEach; ++i) ends_[threadIdx.x * kEach + i] = before + sums[i];
    }
    __syncthreads();
  }

  // Calls `visit` with each of this block's runs.
  template <typename Visit>
  __device__ __forceinline__ void ForEach(Visit visit) const {
    const int share = CeilDiv(ends_[kMaxScoredTokens - 1], gridDim.x);
    const int end = min(int(blockIdx.x + 1) * share, ends_[kMaxScoredTokens - 1]);
    for (int at = blockIdx.x * share; at < end;) {
      int token = 0;
#pragma unroll
      for (int step = kMaxScoredTokens / 2; step; step /= 2) {
        if (ends_[token + step - 1] <= at) token += step;
      }
      const int start = token ? ends_[token - 1] : 0, cost = Shape::PageCost(tokens_[token]);
      const int first_page = CeilDiv(at - start, cost);
      at = min(ends_[token], end);
      const int end_page = CeilDiv(at - start, cost);
      if (first_page < end_page) {
        visit(ScoreRun{token, tokens_[token], slots_[token], first_page, end_page});
      }
    }
  }

  // The pages that member `member` of a run needs scores for.
  __device__ __forceinline__ int PagesOf(const ScoreRun& run, int member) const {
    return member < run.tokens ? pages_[run.first_token + member] : 0;
  }

 private:
  int pages_[kMaxScoredTokens], slots_[kMaxScoredTokens];
  // Of the run that starts at each token: its tokens, and the cost of all runs up to its end.
  int tokens_[kMaxScoredTokens], ends_[kMaxScoredTokens];
};

}  // namespace glm::attention
