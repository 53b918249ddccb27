// Merges the runs of sparse attention and applies Wv, one cluster of blocks to a head.
//
// Each block merges an eighth of the latent's columns and multiplies them by its columns of Wv. The
// cluster then adds up the eight products. So partials and weights are both read once.

#include <algorithm>
#include <type_traits>

#include "attention/device.cuh"

namespace glm::attention {
namespace {

constexpr int kCluster = 8;
constexpr int kTokenTile = 32;
constexpr int kSlice = kLatent / kCluster;
// A block ends up with this many values of every token.
constexpr int kBlockValues = kMaxHeadWidth / kCluster;

// A warp takes `kTiles` tiles of 16 rows of Wv, and a lane merges four columns for each.
template <int kTiles>
constexpr int kThreads = kMaxHeadWidth / (16 * kTiles) * 32;
template <int kTiles>
using Columns = std::conditional_t<kTiles == 1, uint2, uint4>;
template <int kTiles>
struct Words {
  uint32_t at[2 * kTiles];
};

// The padding of rows keeps a warp's accesses in different banks.
template <int kTokens>
struct Shared {
  Bf16 merged[kTokens][kSlice + 32];
  float2 inbox[kCluster][kTokens / 2][kBlockValues + 4];  // For each pair of tokens.
  uint64_t received;
};

// Adjacent columns of one head of one token, merged over all runs, as BF16.
//
// `kSharers` adjacent lanes divide the runs, and all get the result. The pointers are to the lane's
// first run.
template <int kSharers, int kTiles>
__device__ __forceinline__ Columns<kTiles> MergeRuns(const Bf16* outputs, const float* log_sums,
                                                     int splits) {
  constexpr int kBatch = kSharers == 2 ? 6 : 4;
  float peak = kLogZero, total = 0, sums[4 * kTiles] = {};
  auto add = [&](int batch) {
    const int left = splits - batch - threadIdx.x % kSharers;
    Columns<kTiles> pieces[kBatch];
    float logs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool exists = i * kSharers < left;
      logs[i] = exists ? __ldcg(log_sums + batch + i * kSharers) : kLogZero;
      const Bf16* piece = outputs + batch * kLatent + i * kSharers * kLatent;
      pieces[i] =
          exists ? __ldcg(reinterpret_cast<const Columns<kTiles>*>(piece)) : Columns<kTiles>{};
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
      total += weight;
#pragma unroll
      for (int j = 0; j < 2 * kTiles; ++j) {
        const float2 pair = UnpackBf16(BitCast<Words<kTiles>>(pieces[i]).at[j]);
        sums[2 * j] += weight * pair.x, sums[2 * j + 1] += weight * pair.y;
      }
    }
  };
  // One batch is usual. Apart from the loop, its loads need not share the registers with the sums.
  add(0);
#pragma unroll 1
  for (int batch = kBatch * kSharers; __builtin_expect(batch < splits, false);
       batch += kBatch * kSharers)
    add(batch);
#pragma unroll
  for (int bit = 1; bit < kSharers; bit *= 2) {
    total += __shfl_xor_sync(kAllLanes, total, bit);
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, bit);
  }
  const float factor = __fdividef(1, total);
  Words<kTiles> merged;
#pragma unroll
  for (int j = 0; j < 2 * kTiles; ++j)
    merged.at[j] = PackBf16(sums[2 * j] * factor, sums[2 * j + 1] * factor);
  return BitCast<Columns<kTiles>>(merged);
}

// Some Hopper chips have room for only 15 clusters at a block a multiprocessor, and the 16th would
// start late. So for a few tokens, the registers of two blocks fit beside short_attention.cu's.
template <int kSharers>
constexpr int kRegisters = kSharers == 1   ? 56
                           : kSharers == 4 ? 64
                                           : 72;

// Takes up to `kTokenTile / kSharers` tokens.
template <int kSharers, int kTiles>
__global__ void __maxnreg__(kRegisters<kSharers>) ProjectValues(const ValueParams p) {
  constexpr int kTokens = RoundUp(kTokenTile / kSharers, 8);
  LetNextKernelStart();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int head = blockIdx.y, heads = p.partials.heads, width = p.value_width;
  const int first = blockIdx.z * kTokenTile, tokens = min(kTokenTile, p.partials.tokens - first);
  Shared<kTokens>& shared = *SharedMemory<Shared<kTokens>>();
  const int pairs = CeilDiv(tokens, 2);
  if (threadIdx.x == 0) InitBarrier(&shared.received, 1);
  ClusterArriveRelaxed();

  // A lane takes eight adjacent columns of both operands.
  const unsigned first_row = warp * 16 * kTiles + lane / 4;
  uint4 weights[2][2 * kTiles];
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) {
    const int row = min(int(first_row) + i / 2 * 8, width - 1);
    const int column = blockIdx.x * kSlice + i % 2 * 32 + lane % 4 * 8;
    weights[i % 2][i / 2] =
        LoadStreaming(p.kv_up + (head * (p.nope + width) + p.nope + row) * kLatent + column);
  }
  const int own = threadIdx.x / kSharers * 4 * kTiles;
  const int own_token = own / kSlice, own_column = own % kSlice;
  const int run = ((first + min(own_token, tokens - 1)) * heads + head) * p.partials.splits +
                  threadIdx.x % kSharers;
  const Bf16* outputs =
      OpaqueGlobal(p.partials.outputs + run * kLatent + blockIdx.x * kSlice + own_column);
  const float* log_sums = OpaqueGlobal(p.partials.log_sums + run);
  ClusterWaitRelaxed();
  if (threadIdx.x == 0)
    ArriveExpecting(&shared.received, kCluster * pairs * kBlockValues * sizeof(float2));
  WaitForPreviousKernel();

  const auto piece = MergeRuns<kSharers, kTiles>(outputs, log_sums, p.partials.splits);
  if (threadIdx.x % kSharers == 0) Store(&shared.merged[own_token][own_column], piece);
  __syncthreads();

#pragma unroll
  for (int token = 0; token < kTokens; token += 8) {
    float sums[kTiles][4] = {};
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const uint4 x = Load<uint4>(&shared.merged[token + lane / 4][part * 32 + lane % 4 * 8]);
#pragma unroll
      for (int i = 0; i < kTiles; ++i)
        MmaEightColumns(sums[i], weights[part][2 * i], weights[part][2 * i + 1], x);
    }
    const int pair = token / 2 + lane % 4;
    if (pair >= pairs) continue;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      SendPair(&shared.inbox[blockIdx.x][pair][first_row % kBlockValues + i * 8],
               {sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]}, &shared.received,
               first_row / kBlockValues);
    }
  }
  static_assert(kTokens / 2 <= kThreads<kTiles> / 32);
  if (warp >= pairs) return;
  const int value = blockIdx.x * kBlockValues + lane;
  Bf16* to = p.values + size_t((first + 2 * warp) * heads + head) * width + value;
  WaitForPhase(&shared.received, 0);
  float2 sum = {};
#pragma unroll
  for (const auto& sent : shared.inbox) sum.x += sent[warp][lane].x, sum.y += sent[warp][lane].y;
  if (value >= width) return;
  to[0] = __float2bfloat16(sum.x);
  if (2 * warp + 1 < tokens) to[heads * width] = __float2bfloat16(sum.y);
}

// A block to one head of one token.
__global__ void __launch_bounds__(kThreads<1>)
    MergeAttention(const Partials partials, Bf16* merged) {
  constexpr int kSharers = kThreads<1> * 4 / kLatent;
  const int column = threadIdx.x / kSharers * 4;
  const size_t run = size_t(blockIdx.x) * partials.splits + threadIdx.x % kSharers;
  WaitForPreviousKernel();
  const uint2 piece = MergeRuns<kSharers, 1>(partials.outputs + run * kLatent + column,
                                             partials.log_sums + run, partials.splits);
  if (threadIdx.x % kSharers == 0) Store(merged + size_t(blockIdx.x) * kLatent + column, piece);
}

template <int kSharers, int kTiles>
cudaError_t LaunchFor(const ValueParams& p, bool overlap, cudaStream_t stream) {
  const size_t shared = sizeof(Shared<RoundUp(kTokenTile / kSharers, 8)>);
  const dim3 grid(kCluster, p.partials.heads, CeilDiv(p.partials.tokens, kTokenTile));
  return LaunchLink(ProjectValues<kSharers, kTiles>,
                    {grid, dim3(kThreads<kTiles>), shared, overlap, kCluster}, stream, p);
}

}  // namespace

cudaError_t LaunchMerge(const Partials& partials, Bf16* merged, cudaStream_t stream) {
  return LaunchLink(MergeAttention,
                    {dim3(partials.tokens * partials.heads), dim3(kThreads<1>), 0, true}, stream,
                    partials, merged);
}

cudaError_t LaunchValues(const ValueParams& p, bool overlap, cudaStream_t stream) {
  static_assert(kBlockValues == 32);
  if (p.partials.tokens <= 4) return LaunchFor<8, 2>(p, overlap, stream);
  if (p.partials.tokens <= 8) return LaunchFor<4, 2>(p, overlap, stream);
  if (p.partials.tokens <= 16) return LaunchFor<2, 2>(p, overlap, stream);
  if (p.partials.splits == 1) return LaunchWholeValues(p, overlap, stream);
  return LaunchFor<1, 1>(p, overlap, stream);
}

}  // namespace glm::attention
