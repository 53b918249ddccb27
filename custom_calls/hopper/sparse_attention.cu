// Prefill's attention with wgmma. Rows are decoded in registers while earlier products run.

#include "attention/prefill_attention.cuh"
#include "hopper/sparse_attention.h"
#include "hopper/wgmma.cuh"

namespace glm::hopper {
namespace {

using namespace attention::prefill;

// Groups of eight rows lie 1,024 bytes apart, whether they are heads or keys.
__device__ __forceinline__ uint64_t Describe(const Panel& panel) {
  return Descriptor(SharedAddress(&panel), 1024, 1024);
}

struct WarpgroupProducts {
  // The values are then summed during the next softmax, when the tensor cores would be idle.
  static constexpr int kPublishAt = 7;

  template <bool kFp8, typename Progress>
  __device__ __forceinline__ static void ScoreKeys(float (&logits)[32], const KeyReader<kFp8>& keys,
                                                   const Panel* queries, Progress progress) {
    const uint64_t first = Describe(queries[0]);
    auto stored = keys.Load(0);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      uint32_t a[4][4];
      if (!kFp8 && panel > 0) stored = keys.Load(panel);
      keys.Decode(a, stored, panel);
      // BF16 leaves no registers to load ahead.
      if (kFp8 && panel + 1 < kPanels) stored = keys.Load(panel + 1);
#pragma unroll
      for (auto& fragment : a) Pin(fragment);
      FenceProducts();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const uint64_t b = first + (panel * sizeof(Panel) + step * 32) / 16;
        if (kFp8 && panel < kPanels - 1) {
          WgmmaF16(logits, a[step], b, panel + step > 0);
        } else {
          WgmmaBf16(logits, a[step], b, panel + step > 0);
        }
      }
      CommitProducts();
      progress(panel + 1);
      WaitForProducts<1>();
    }
    WaitForProducts<0>();
    Pin(logits);
  }

  template <bool kFp8, typename Release>
  __device__ __forceinline__ static void AddValues(float (&sums)[4][32],
                                                   const ValueReader<kFp8>& values,
                                                   const Panel& weights, Release release) {
    constexpr int kParts = 8;
    // For the weights. The warps that wrote them have no time to spare.
    FenceSharedForBulk();
    const uint64_t first = Describe(weights);
    auto stored = values.Load(0);
#pragma unroll
    for (auto& fragment : sums) Pin(fragment);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      uint32_t a[2][4];
      values.Decode(a, stored);
      if (part + 1 < kParts) stored = values.Load(part + 1);
      const uint64_t b = first + part / 2 * 16 * sizeof(weights.chunks[0]) / 16;
      // With more than two products in flight, ptxas runs out of registers and serializes them all.
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        auto& fragment = sums[part % 2 * 2 + i];
        Pin(a[i]);
        FenceProducts();
        kFp8 ? WgmmaF16<1>(fragment, a[i], b) : WgmmaBf16<1>(fragment, a[i], b);
        CommitProducts();
        if (part % 2 && i) release(part / 2);
        WaitForProducts<1>();
      }
    }
    WaitForProducts<0>();
#pragma unroll
    for (auto& fragment : sums) Pin(fragment);
  }
};

}  // namespace

cudaError_t LaunchSparseAttention(const attention::PrefillAttentionParams& p, cudaStream_t stream) {
  return LaunchWith<WarpgroupProducts>(p, stream);
}

}  // namespace glm::hopper
