#include "moe/router.h"

#include "common/launch.cuh"
#include "linear/device.cuh"
#include "linear/tune.h"
#include "moe/select.cuh"

namespace glm::moe {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kBlockExperts = 8, kBlockTokens = 16;
// Steps of 32 columns whose loads are in flight together.
constexpr int kBatch = 6;

__device__ __forceinline__ void ClearScratch(int* scratch) {
  for (int i = threadIdx.x; i < kScratchWords; i += kThreads) scratch[i] = 0;
}

// The bounds allow 96 registers, which lets the decode kernel start on the same SM.
__global__ __launch_bounds__(320, 2) void RouterKernel(const Problem problem,
                                                       const __nv_bfloat16* router,
                                                       const Selection selection,
                                                       const ExpertSet shared, int mode) {
  __shared__ float4 warp_sums[kWarps][32];
  LetNextKernelStart();
  const Sizes& sizes = problem.sizes;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, group = lane / 4, quad = lane % 4;
  const int first_expert = blockIdx.x * kBlockExperts, part = blockIdx.y % selection.parts;
  const int first_token = blockIdx.y / selection.parts * kBlockTokens;
  const __nv_bfloat16* w = router + min(first_expert + group, sizes.experts - 1) * sizes.hidden;

  float sums[4] = {};
  const int stride = selection.parts * kWarps * 32;
  const bool has_upper = first_token + 8 + group < sizes.tokens;
  const __nv_bfloat16* x = problem.x + min(first_token + group, sizes.tokens - 1) * sizes.hidden;
  for (int first = (part * kWarps + warp) * 32; first < sizes.hidden; first += kBatch * stride) {
    uint4 weights[kBatch] = {}, lower[kBatch] = {}, upper[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int column = first + i * stride + quad * 8;
      if (column >= sizes.hidden) continue;
      weights[i] = LoadStreaming(w + column);
      lower[i] = LoadStreaming(x + column);
      if (has_upper) upper[i] = LoadStreaming(x + 8 * sizes.hidden + column);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      MmaBf16(sums, {lower[i].x, upper[i].x, lower[i].y, upper[i].y}, weights[i].x, weights[i].y);
      MmaBf16(sums, {lower[i].z, upper[i].z, lower[i].w, upper[i].w}, weights[i].z, weights[i].w);
    }
  }
  warp_sums[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
  if (blockIdx.x == 0 && blockIdx.y == 0) ClearScratch(problem.scratch);
  __syncthreads();

  if (warp < 4) {
    const int token = first_token + warp / 2 * 8 + group;
    const int expert = first_expert + quad * 2 + warp % 2;
    float logit = 0;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) logit += (&warp_sums[other][lane].x)[warp];
    if (token < sizes.tokens && expert < sizes.experts) {
      selection.logits[(part * sizes.tokens + token) * sizes.experts + expert] = logit;
    }
  } else if (warp == 4) {
    const size_t down_bytes = size_t(sizes.hidden) * shared.width * sizeof(__nv_bfloat16);
    if (mode & 1) PrefetchByGrid(shared.gate_up, 2 * down_bytes);
    if (mode & 2) PrefetchByGrid(shared.down, down_bytes);
  }
}

__global__ void ClearScratchKernel(int* scratch) {
  LetNextKernelStart();
  ClearScratch(scratch);
}

__global__ void SelectKernel(const Sizes sizes, const Selection selection, int* ids) {
  const int token = blockIdx.x * kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (token >= sizes.tokens) return;
  const Route route = SelectExperts(sizes, selection, selection.bias, token);
  if (lane >= sizes.top_k) return;
  ids[token * sizes.top_k + lane] = route.expert;
  selection.weights[token * sizes.top_k + lane] = route.weight;
}

}  // namespace

int LogitParts(const Sizes& sizes) {
  return Tune("MOE_PARTS", CeilDiv(kMaxLogitParts, CeilDiv(sizes.tokens, kBlockTokens)));
}

cudaError_t LaunchRouter(const Problem& problem, const __nv_bfloat16* router,
                         const Selection& selection, const ExpertSet& shared, cudaStream_t stream) {
  const Sizes& sizes = problem.sizes;
  LaunchShape shape{dim3(CeilDiv(sizes.experts, kBlockExperts),
                         selection.parts * CeilDiv(sizes.tokens, kBlockTokens)),
                    kThreads};
  shape.leave_shared = Tune("MOE_CARVE", 1);
  return Launch(RouterKernel, shape, stream, problem, router, selection, shared,
                Tune("MOE_PREFETCH", 12));
}

cudaError_t LaunchClearScratch(int* scratch, cudaStream_t stream) {
  LaunchShape shape{1, kThreads};
  shape.leave_shared = true;
  return Launch(ClearScratchKernel, shape, stream, scratch);
}

cudaError_t LaunchSelect(const Sizes& sizes, const Selection& selection, int* ids,
                         cudaStream_t stream) {
  return Launch(SelectKernel, {dim3(CeilDiv(sizes.tokens, kWarps)), kThreads}, stream, sizes,
                selection, ids);
}

}  // namespace glm::moe
