// Merges the runs of sparse attention and applies Wv, one cluster of blocks to a head.
//
// Each block merges an eighth of the latent's columns and hands them to the whole cluster, then
// makes an eighth of the head's values. So partials and weights are both read once.

#include <algorithm>

#include "attention/head_product.cuh"

namespace glm::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kCluster = 8;
constexpr int kStride = kLatent + kRowPadding;
constexpr int kMaxTokenGroups = 8;

// Eight columns of one head of one token, merged over all runs, as BF16.
//
// `sharers` lanes that lie eight apart divide the runs, and all get the result.
__device__ __forceinline__ uint4 MergeRuns(const Partials& partials, size_t token_head, int column,
                                           int sharers) {
  constexpr int kBatch = 8;
  const Bf16* outputs = partials.outputs + token_head * partials.splits * kLatent + column;
  const float* log_sums = partials.log_sums + token_head * partials.splits;
  if (partials.splits == 1) return Load<uint4>(outputs);

  float peak = kLogZero, total = 0, sums[8] = {};
  auto raise_peak = [&](float new_peak) {
    const float decay = exp2f(peak - new_peak);
    peak = new_peak;
    total *= decay;
#pragma unroll
    for (float& sum : sums) sum *= decay;
  };
  for (int first = threadIdx.x / 8 % sharers; first < partials.splits; first += kBatch * sharers) {
    uint4 chunks[kBatch];
    float logs[kBatch], new_peak = peak;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int run = first + i * sharers;
      chunks[i] = run < partials.splits ? Load<uint4>(outputs + run * kLatent) : uint4{};
      logs[i] = run < partials.splits ? log_sums[run] : kLogZero;
    }
#pragma unroll
    for (float log : logs) new_peak = fmaxf(new_peak, log);
    raise_peak(new_peak);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = exp2f(logs[i] - peak);
      const uint32_t words[] = {chunks[i].x, chunks[i].y, chunks[i].z, chunks[i].w};
      total += weight;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = UnpackBf16(words[j]);
        sums[2 * j] += weight * pair.x, sums[2 * j + 1] += weight * pair.y;
      }
    }
  }
  for (int bit = 8; bit < 8 * sharers; bit *= 2) {
    raise_peak(fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, bit)));
    total += __shfl_xor_sync(kAllLanes, total, bit);
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, bit);
  }
  const float factor = __fdividef(1, total);
  auto pack = [&](int i) { return PackBf16(sums[i] * factor, sums[i + 1] * factor); };
  return {pack(0), pack(2), pack(4), pack(6)};
}

__global__ void __launch_bounds__(kThreads, 3)
    ProjectValues(const ValueParams p, int block_columns, int sharers) {
  LetNextKernelStart();
  const int head = blockIdx.y, heads = p.partials.heads, first_column = blockIdx.x * block_columns;
  const int columns = max(min(block_columns, p.value_width - first_column), 0);
  Bf16* weights = SharedMemory<Bf16>();
  Bf16* x = weights + block_columns * kStride;

  const Bf16* value_up =
      p.kv_up + (size_t(head) * (p.nope + p.value_width) + p.nope + first_column) * kLatent;
  for (int at = threadIdx.x * 8; at < columns * kLatent; at += kThreads * 8) {
    CopyAsync16(weights + at / kLatent * kStride + at % kLatent, value_up + at);
  }
  CommitCopies();

  const int row = threadIdx.x / (8 * sharers), column = blockIdx.x * 64 + threadIdx.x % 8 * 8;
  for (int first = blockIdx.z * kHeadTokenTile; first < p.partials.tokens;
       first += gridDim.z * kHeadTokenTile) {
    // Every block has started, or is done with the last tile, before any writes to it.
    ClusterSync();
    WaitForPreviousKernel();
    const int tokens = min(kHeadTokenTile, p.partials.tokens - first);
    if (threadIdx.x / 32 * 4 / sharers < tokens) {
      const size_t token_head = size_t(first + min(row, tokens - 1)) * heads + head;
      const uint4 merged = MergeRuns(p.partials, token_head, column, sharers);
      for (int block = threadIdx.x / 8 % sharers; block < kCluster; block += sharers) {
        Store(InClusterBlock(x + row * kStride + column, block), merged);
      }
    }
    StartPrefetch(p.prefetch);
    WaitForCopies<0>();
    ClusterSync();
    Bf16* to = p.values + (size_t(first) * heads + head) * p.value_width + first_column;
    HeadProduct<false>(x, kStride, tokens, weights, kStride, columns, kLatent,
                       [&](int token, int at, uint32_t pair) {
                         Store(to + token * heads * p.value_width + at, pair);
                       });
  }
}

// A warp to 64 columns of one head of one token.
__global__ void __launch_bounds__(kThreads) MergeAttention(const Partials partials, Bf16* merged) {
  WaitForPreviousKernel();
  const int column = threadIdx.x / 32 * 64 + threadIdx.x % 8 * 8;
  const uint4 chunk = MergeRuns(partials, blockIdx.x, column, 4);
  if (threadIdx.x % 32 < 8) Store(merged + size_t(blockIdx.x) * kLatent + column, chunk);
}

}  // namespace

cudaError_t LaunchMerge(const Partials& partials, Bf16* merged, cudaStream_t stream) {
  return LaunchLink(MergeAttention,
                    {dim3(partials.tokens * partials.heads), dim3(kThreads), 0, true}, stream,
                    partials, merged);
}

cudaError_t LaunchValues(const ValueParams& p, bool overlap, cudaStream_t stream) {
  const int tokens = p.partials.tokens;
  const int block_columns = RoundUp(CeilDiv(p.value_width, kCluster), 8);
  const int sharers = tokens <= 8 ? 4 : tokens <= 16 ? 2 : 1;
  const int x_rows = std::min(kHeadTokenTile, RoundUp(tokens, 16));
  const size_t shared = (block_columns + x_rows) * kStride * sizeof(Bf16);
  const dim3 grid(kCluster, p.partials.heads,
                  std::min(CeilDiv(tokens, kHeadTokenTile), kMaxTokenGroups));
  return LaunchLink(ProjectValues, {grid, dim3(kThreads), shared, overlap, kCluster}, stream, p,
                    block_columns, sharers);
}

}  // namespace glm::attention
