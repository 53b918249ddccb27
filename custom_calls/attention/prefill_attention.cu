// Prefill's attention with mma.sync, and the merge of the selections that it cuts into runs.

#include "attention/prefill_attention.cuh"

namespace glm::attention {
namespace prefill {
namespace {

// Adds A times 16 heads' B to the eight accumulators from `first` on.
template <bool kHalf>
__device__ __forceinline__ void Mma(float (&sums)[32], int first, const uint32_t (&a)[4],
                                    const uint32_t (&b)[4]) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    auto& four = reinterpret_cast<float (&)[4]>(sums[first + 4 * i]);
    kHalf ? MmaF16(four, a, b[2 * i], b[2 * i + 1]) : MmaBf16(four, a, b[2 * i], b[2 * i + 1]);
  }
}

struct WarpProducts {
  static constexpr int kPublishAt = 0;

  template <bool kFp8, typename Progress>
  __device__ __forceinline__ static void ScoreKeys(float (&logits)[32], const KeyReader<kFp8>& keys,
                                                   const Panel* queries, Progress progress) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (float& logit : logits) logit = 0;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      uint32_t a[4][4];
      keys.Decode(a, keys.Load(panel), panel);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int step = i / 4, first_head = i % 4 * 16;
        uint32_t b[4];
        LoadMatrices(b, queries[panel].At(lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2) +
                            first_head * 8);
        kFp8&& panel < kPanels - 1 ? Mma<true>(logits, first_head / 2, a[step], b)
                                   : Mma<false>(logits, first_head / 2, a[step], b);
      }
      progress(panel + 1);
    }
  }

  template <bool kFp8, typename Release>
  __device__ __forceinline__ static void AddValues(float (&sums)[4][32],
                                                   const ValueReader<kFp8>& values,
                                                   const Panel& weights, Release release) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint32_t a[2][2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) values.Decode(a[half], values.Load(2 * step + half));
      // The loads must have ended before a bulk copy refills their rows.
      FenceSharedForBulk();
      release(step);
#pragma unroll
      for (int first_head = 0; first_head < kUnitHeads; first_head += 16) {
        uint32_t b[4];
        LoadMatricesTransposed(b,
                               weights.At(lane % 16, first_head / 8 + lane / 16) + step * 16 * 8);
#pragma unroll
        for (int i = 0; i < 4; ++i) Mma<kFp8>(sums[i], first_head / 2, a[i / 2][i % 2], b);
      }
    }
  }
};

constexpr int kMergeHeads = 2;

// A thread takes four columns of one head.
__global__ void MergeRuns(const PrefillAttentionParams p) {
  const int head = blockIdx.y * kMergeHeads + threadIdx.x / (kLatent / 4);
  const int column = threadIdx.x % (kLatent / 4) * 4, splits = p.partials.splits;
  const int row = HeadRow(p, WholeUnits(p) + blockIdx.x, head);
  const int first = (blockIdx.x * kUnitHeads + head) * splits;
  WaitForPreviousKernel();
  if (row < 0) return;
  float peak = kLogZero, total = 0;
  float4 sum = {};
#pragma unroll 4
  for (int run = first; run < first + splits; ++run) {
    const float log_sum = __ldcg(p.partials.log_sums + run), old_peak = peak;
    const uint2 piece =
        __ldcg(reinterpret_cast<const uint2*>(p.partials.outputs + size_t(run) * kLatent + column));
    peak = fmaxf(peak, log_sum);
    const float decay = Exp2(old_peak - peak), weight = Exp2(log_sum - peak);
    const float2 low = UnpackBf16(piece.x), high = UnpackBf16(piece.y);
    total = total * decay + weight;
    sum = {sum.x * decay + low.x * weight, sum.y * decay + low.y * weight,
           sum.z * decay + high.x * weight, sum.w * decay + high.y * weight};
  }
  const float factor = __fdividef(1, total);
  Store(p.outputs + size_t(row) * kLatent + column,
        uint2{PackBf16(sum.x * factor, sum.y * factor), PackBf16(sum.z * factor, sum.w * factor)});
}

}  // namespace
}  // namespace prefill

cudaError_t LaunchPrefillAttention(const PrefillAttentionParams& p, cudaStream_t stream) {
  return prefill::LaunchWith<prefill::WarpProducts>(p, stream);
}

cudaError_t LaunchPrefillMerge(const PrefillAttentionParams& p, cudaStream_t stream) {
  const dim3 grid(p.partials.tokens, kUnitHeads / prefill::kMergeHeads);
  return Launch(prefill::MergeRuns, {grid, prefill::kMergeHeads * kLatent / 4, 0, true}, stream, p);
}

}  // namespace glm::attention
