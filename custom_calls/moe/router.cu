#include "moe/router.h"

#include "common/launch.cuh"
#include "linear/device.cuh"
#include "linear/tune.h"
#include "moe/formats.cuh"
#include "moe/select.cuh"

namespace glm::moe {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kBlockExperts = 8, kBlockTokens = 16;
// Steps of 32 columns whose loads are in flight together.
constexpr int kBatch = 6;

__device__ __forceinline__ void ClearCounters(int* scratch) {
  for (int i = threadIdx.x; i < kCounterWords / 4; i += kThreads) {
    reinterpret_cast<uint4*>(scratch)[i] = {};
  }
}

// `at` is the place in `problem.x` of these 8 values.
__device__ __forceinline__ void StoreScaled(const Problem& problem, int at, uint4 values,
                                            float scale) {
  auto scaled = [&](uint32_t bits) {
    return AsBits(__hmul2(AsPair(bits), __float2bfloat162_rn(scale)));
  };
  reinterpret_cast<uint4*>(problem.scratch + kCounterWords)[at / 8] = {
      scaled(values.x), scaled(values.y), scaled(values.z), scaled(values.w)};
}

// The bounds allow 96 registers, which lets the decode kernel start on the same SM.
__global__ __launch_bounds__(320, 2) void RouterKernel(const Problem problem,
                                                       const __nv_bfloat16* router,
                                                       const Selection selection,
                                                       float token_scale) {
  __shared__ float4 warp_sums[kWarps][32];
  LetNextKernelStart();
  const Sizes& sizes = problem.sizes;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, group = lane / 4, quad = lane % 4;
  const int first_expert = blockIdx.x * kBlockExperts, part = blockIdx.y % selection.parts;
  const int first_token = blockIdx.y / selection.parts * kBlockTokens;
  const __nv_bfloat16* w = router + min(first_expert + group, sizes.experts - 1) * sizes.hidden;

  // The block's share of K is one run, in which the warps take turns.
  const int run = CeilDiv(sizes.hidden / 32, selection.parts) * 32;
  const int start = part * run, end = min(start + run, sizes.hidden);
  constexpr int kStride = kWarps * 32, kBatchColumns = kBatch * kStride;
  if (warp == 0 && quad == 0 && start + kBatchColumns < end) {
    PrefetchL2Bulk(w + start + kBatchColumns, (end - start - kBatchColumns) * 2);
  }
  if (blockIdx.x == gridDim.x - 1 && blockIdx.y == 0) ClearCounters(problem.scratch);

  float sums[4] = {};
  const int token = first_token + group, below = 8 * sizes.hidden;
  const bool has_lower = token < sizes.tokens, has_upper = token + 8 < sizes.tokens;
  for (int first = start + warp * 32; first < end; first += kBatchColumns) {
    uint4 weights[kBatch] = {}, lower[kBatch] = {}, upper[kBatch] = {};
    const int at = token * sizes.hidden + first + quad * 8;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kStride >= end) continue;
      weights[i] = LoadStreaming(w + first + quad * 8 + i * kStride);
      if (has_lower) lower[i] = LoadStreaming(problem.x + at + i * kStride);
      if (has_upper) upper[i] = LoadStreaming(problem.x + at + i * kStride + below);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      MmaBf16(sums, {lower[i].x, upper[i].x, lower[i].y, upper[i].y}, weights[i].x, weights[i].y);
      MmaBf16(sums, {lower[i].z, upper[i].z, lower[i].w, upper[i].w}, weights[i].z, weights[i].w);
    }
    if (blockIdx.x != 0) continue;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kStride >= end) continue;
      if (has_lower) StoreScaled(problem, at + i * kStride, lower[i], token_scale);
      if (has_upper) StoreScaled(problem, at + i * kStride + below, upper[i], token_scale);
    }
  }
  warp_sums[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
  __syncthreads();

  if (warp >= 4) return;
  float logit = 0;
#pragma unroll
  for (int other = 0; other < kWarps; ++other) logit += (&warp_sums[other][lane].x)[warp];
  if (warp < 2 ? has_lower : has_upper) {
    const int row = part * sizes.tokens + token + warp / 2 * 8;
    selection.logits[row * kMaxExperts + first_expert + quad * 2 + warp % 2] = logit;
  }
}

__global__ void PrepareKernel(const Problem problem, float token_scale) {
  LetNextKernelStart();
  if (blockIdx.x == 0) ClearCounters(problem.scratch);
  const int at = (blockIdx.x * kThreads + threadIdx.x) * 8;
  if (at < problem.sizes.tokens * problem.sizes.hidden) {
    StoreScaled(problem, at, LoadStreaming(problem.x + at), token_scale);
  }
}

__global__ void SelectKernel(const Sizes sizes, const Selection selection, int* ids) {
  const int token = blockIdx.x * kWarps + threadIdx.x / 32;
  if (token >= sizes.tokens) return;
  const Picks picks = PickExperts(sizes, selection, {selection.bias, sizes.experts}, token);
  WriteRoutes(sizes, selection, picks, token, ids, [](int expert) { return expert; });
}

float TokenScale(Format format) {
  return ForFormat(format, [](auto type) { return decltype(type)::kTokenScale; });
}

}  // namespace

int LogitParts(const Sizes& sizes) {
  return Tune("MOE_PARTS", CeilDiv(kMaxLogitParts, CeilDiv(sizes.tokens, kBlockTokens)));
}

cudaError_t LaunchRouter(const Problem& problem, const __nv_bfloat16* router,
                         const Selection& selection, cudaStream_t stream) {
  const Sizes& sizes = problem.sizes;
  LaunchShape shape{dim3(CeilDiv(sizes.experts, kBlockExperts),
                         selection.parts * CeilDiv(sizes.tokens, kBlockTokens)),
                    kThreads};
  shape.leave_shared = true;
  return Launch(RouterKernel, shape, stream, problem, router, selection,
                TokenScale(problem.format));
}

cudaError_t LaunchPrepare(const Problem& problem, cudaStream_t stream) {
  const int values = problem.sizes.tokens * problem.sizes.hidden;
  LaunchShape shape{dim3(CeilDiv(values, 8 * kThreads)), kThreads};
  shape.leave_shared = true;
  return Launch(PrepareKernel, shape, stream, problem, TokenScale(problem.format));
}

cudaError_t LaunchSelect(const Sizes& sizes, const Selection& selection, int* ids,
                         cudaStream_t stream) {
  return Launch(SelectKernel, {dim3(CeilDiv(sizes.tokens, kWarps)), kThreads}, stream, sizes,
                selection, ids);
}

}  // namespace glm::moe
