// Merges the runs of sparse attention and applies Wv, one cluster of blocks to a head.
//
// Each block merges an eighth of the latent's columns and multiplies them by its columns of Wv. The
// cluster then adds up the eight products. So partials and weights are both read once.

#include <algorithm>

#include "attention/device.cuh"

namespace glm::attention {
namespace {

constexpr int kThreads = 512;
constexpr int kCluster = 8;
constexpr int kTokenTile = 32;
constexpr int kSlice = kLatent / kCluster;
// A block ends up with this many values of every token.
constexpr int kBlockValues = kMaxHeadWidth / kCluster;

// The padding of rows keeps a warp's accesses in different banks.
template <int kTokens>
struct Shared {
  Bf16 merged[kTokens][kSlice + 32];
  float2 inbox[kCluster][kTokens / 2][kBlockValues + 4];  // For each pair of tokens.
  uint64_t received;
};

// Four columns of one head of one token, merged over all runs, as BF16.
//
// `kSharers` adjacent lanes divide the runs, and all get the result. The pointers are to run 0.
template <int kSharers>
__device__ __forceinline__ uint2 MergeRuns(const Bf16* outputs, const float* log_sums, int splits) {
  constexpr int kBatch = kSharers == 2 ? 6 : 4;
  float peak = kLogZero, total = 0, sums[4] = {};
#pragma unroll 1
  for (int batch = 0; batch < splits; batch += kBatch * kSharers) {
    const int first = batch + threadIdx.x % kSharers;
    uint2 pieces[kBatch];
    float logs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool exists = first + i * kSharers < splits;
      logs[i] = exists ? __ldcg(log_sums + first + i * kSharers) : kLogZero;
      const Bf16* piece = outputs + first * kLatent + i * kSharers * kLatent;
      pieces[i] = exists ? __ldcg(reinterpret_cast<const uint2*>(piece)) : uint2{};
    }
    const float old_peak = peak;
#pragma unroll
    for (float log : logs) peak = fmaxf(peak, log);
#pragma unroll
    for (int bit = 1; bit < kSharers; bit *= 2)
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, bit));
    const float decay = exp2f(old_peak - peak);
    total *= decay;
#pragma unroll
    for (float& sum : sums) sum *= decay;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = exp2f(logs[i] - peak);
      const float2 low = UnpackBf16(pieces[i].x), high = UnpackBf16(pieces[i].y);
      total += weight;
      sums[0] += weight * low.x, sums[1] += weight * low.y;
      sums[2] += weight * high.x, sums[3] += weight * high.y;
    }
  }
#pragma unroll
  for (int bit = 1; bit < kSharers; bit *= 2) {
    total += __shfl_xor_sync(kAllLanes, total, bit);
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, bit);
  }
  const float factor = __fdividef(1, total);
  return {PackBf16(sums[0] * factor, sums[1] * factor),
          PackBf16(sums[2] * factor, sums[3] * factor)};
}

// Takes up to `kTokenTile / kSharers` tokens.
template <int kSharers>
__global__ void __launch_bounds__(kThreads, 2) ProjectValues(const ValueParams p) {
  constexpr int kTokens = RoundUp(kTokenTile / kSharers, 8);
  LetNextKernelStart();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int head = blockIdx.y, heads = p.partials.heads, width = p.value_width;
  const int first = blockIdx.z * kTokenTile, tokens = min(kTokenTile, p.partials.tokens - first);
  Shared<kTokens>& shared = *SharedMemory<Shared<kTokens>>();
  const int pairs = CeilDiv(tokens, 2);
  if (threadIdx.x == 0) {
    InitBarrier(&shared.received, 1);
    ArriveExpecting(&shared.received, kCluster * pairs * kBlockValues * sizeof(float2));
  }
  AnnounceStart();

  // A warp holds 16 rows of Wv. A lane takes eight adjacent columns of both operands.
  uint4 weights[2][2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = min(warp * 16 + i % 2 * 8 + lane / 4, width - 1);
    const int column = blockIdx.x * kSlice + i / 2 * 32 + lane % 4 * 8;
    weights[i / 2][i % 2] = __ldg(reinterpret_cast<const uint4*>(
        p.kv_up + (head * (p.nope + width) + p.nope + row) * kLatent + column));
  }
  const int own_token = threadIdx.x / (16 * kSharers), own_column = threadIdx.x / kSharers % 16 * 4;
  const size_t run =
      size_t((first + min(own_token, tokens - 1)) * heads + head) * p.partials.splits;
  const Bf16* outputs = p.partials.outputs + run * kLatent + blockIdx.x * kSlice + own_column;
  const float* log_sums = p.partials.log_sums + run;
  const int value = blockIdx.x * kBlockValues + lane;
  Bf16* to = p.values + size_t((first + 2 * warp) * heads + head) * width + value;
  WaitForClusterStart();
  WaitForPreviousKernel();

  const uint2 piece = MergeRuns<kSharers>(outputs, log_sums, p.partials.splits);
  if (threadIdx.x % kSharers == 0) Store(&shared.merged[own_token][own_column], piece);
  __syncthreads();

#pragma unroll
  for (int token = 0; token < kTokens; token += 8) {
    float sums[4] = {};
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const uint4 x = Load<uint4>(&shared.merged[token + lane / 4][part * 32 + lane % 4 * 8]);
      MmaEightColumns(sums, weights[part][0], weights[part][1], x);
    }
    const int pair = token / 2 + lane % 4;
    if (pair >= pairs) continue;
    float2* inbox = &shared.inbox[blockIdx.x][pair][warp % 2 * 16 + lane / 4];
    SendPair(inbox, {sums[0], sums[1]}, &shared.received, warp / 2);
    SendPair(inbox + 8, {sums[2], sums[3]}, &shared.received, warp / 2);
  }
  if (warp >= pairs) return;
  WaitForPhase(&shared.received, 0);
  float2 sum = {};
#pragma unroll
  for (const auto& sent : shared.inbox) sum.x += sent[warp][lane].x, sum.y += sent[warp][lane].y;
  if (value >= width) return;
  to[0] = __float2bfloat16(sum.x);
  if (2 * warp + 1 < tokens) to[heads * width] = __float2bfloat16(sum.y);
}

// A block to one head of one token.
__global__ void __launch_bounds__(kThreads) MergeAttention(const Partials partials, Bf16* merged) {
  constexpr int kSharers = kThreads * 4 / kLatent;
  const int column = threadIdx.x / kSharers * 4;
  const size_t run = size_t(blockIdx.x) * partials.splits;
  WaitForPreviousKernel();
  const uint2 piece = MergeRuns<kSharers>(partials.outputs + run * kLatent + column,
                                          partials.log_sums + run, partials.splits);
  if (threadIdx.x % kSharers == 0) Store(merged + size_t(blockIdx.x) * kLatent + column, piece);
}

template <int kSharers>
cudaError_t LaunchFor(const ValueParams& p, bool overlap, cudaStream_t stream) {
  const size_t shared = sizeof(Shared<RoundUp(kTokenTile / kSharers, 8)>);
  const dim3 grid(kCluster, p.partials.heads, CeilDiv(p.partials.tokens, kTokenTile));
  return LaunchLink(ProjectValues<kSharers>, {grid, dim3(kThreads), shared, overlap, kCluster},
                    stream, p);
}

}  // namespace

cudaError_t LaunchMerge(const Partials& partials, Bf16* merged, cudaStream_t stream) {
  return LaunchLink(MergeAttention,
                    {dim3(partials.tokens * partials.heads), dim3(kThreads), 0, true}, stream,
                    partials, merged);
}

cudaError_t LaunchValues(const ValueParams& p, bool overlap, cudaStream_t stream) {
  static_assert(kThreads / 32 * 16 == kMaxHeadWidth && kBlockValues == 32);
  if (p.partials.tokens <= 4) return LaunchFor<8>(p, overlap, stream);
  if (p.partials.tokens <= 8) return LaunchFor<4>(p, overlap, stream);
  if (p.partials.tokens <= 16) return LaunchFor<2>(p, overlap, stream);
  return LaunchFor<1>(p, overlap, stream);
}

}  // namespace glm::attention
