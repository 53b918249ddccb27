// What the warps of the expert kernel share: its parameters, its tasks and its ring of stages.
#pragma once

#include "hopper/wgmma.cuh"
#include "moe/formats.cuh"
#include "moe/grouping.cuh"

namespace glm::hopper::experts {

using moe::kBlock;

inline constexpr int kConsumers = 4, kGatherThreads = 64;
// A routed tile's products are as wide as its rows, rounded up to the step.
inline constexpr int kTileRows = 152, kRowStep = 8, kSharedTileRows = 128;
inline constexpr int kStages = 4, kStageBytes = 56 * 1024;
// A token's part of one block of columns: a row of the 128-byte swizzle.
inline constexpr int kRowBytes = kBlock * sizeof(__nv_bfloat16);
// The scheduler is at most kStages + 2 tasks ahead of a consumer, so it never waits for a slot.
inline constexpr int kTaskSlots = 8;
// Named barriers. Each consumer has its own.
inline constexpr int kProducerBarrier = 1, kFirstConsumerBarrier = 2;

struct Params {
  moe::Sizes sizes;
  // With reordered columns.
  const __nv_bfloat16* x;
  moe::ExpertSet routed, shared;
  int shared_tiles;
  moe::Grouping grouping;
  int* next_claim;
  // For each tile, the shared ones first: the warps that have stored their activations.
  int* stored;
};

// A tile of tokens times kConsumers blocks of one matrix's rows. No rows means the end.
struct Task {
  const char* weights;
  // The tile's own. They lie as stages hold them: [block of columns, row], and swizzled.
  __nv_bfloat16* activations;
  // At the tile's first row.
  __nv_bfloat16* out;
  int* stored;
  int first_row, rows, first_n_block, k_blocks, hidden;
  bool is_down, is_shared, is_fp8;
  // Of the even and the odd weight rows.
  float2 scales;
};

struct Ring {
  char stages[kStages][kStageBytes];
  uint64_t full[kStages], empty[kStages], posted[kTaskSlots], finished[kTaskSlots];
  Task tasks[kTaskSlots];
  // The tokens of the tile that is being gathered, at [row % 8][row / 8].
  alignas(16) const char* sources[8][RoundUp(kTileRows / 8, 4)];
};

__device__ __forceinline__ Ring& GetRing() {
  extern __shared__ __align__(1024) char aligned_shared[];
  return *reinterpret_cast<Ring*>(aligned_shared);
}

// A stage holds `depth` blocks of columns: [depth, this many rows] of tokens, and at its end
// [consumer, depth] of weights.
template <typename F>
__host__ __device__ constexpr int StageRows(int depth) {
  return (kStageBytes / depth - kConsumers * F::kBlockBytes) / (kRowStep * kRowBytes) * kRowStep;
}

// Narrow tiles pass quickly, so they need more weights in flight.
template <typename F>
__host__ __device__ constexpr int StageDepth(int rows) {
  return rows <= StageRows<F>(4) ? 4 : rows <= StageRows<F>(2) ? 2 : 1;
}

// A warp's place in the ring.
struct Cursor {
  unsigned step = 0;

  __device__ char* Stage() const { return GetRing().stages[step % kStages]; }
  template <typename F, int kDepth>
  __device__ char* Weights(int consumer) const {
    return Stage() + kStageBytes - (kConsumers - consumer) * kDepth * F::kBlockBytes;
  }
  __device__ uint64_t* Full() const { return &GetRing().full[step % kStages]; }
  __device__ uint64_t* Empty() const { return &GetRing().empty[step % kStages]; }
  __device__ void WaitUntilFull() const { WaitForPhase(Full(), step / kStages % 2); }
  __device__ void WaitUntilEmpty() const { WaitForPhase(Empty(), (step / kStages + 1) % 2); }
  __device__ void Release() {
    Arrive(Empty());
    ++step;
  }
};

// Lane 0's value. The compiler then knows that all lanes hold the same.
template <typename T>
__device__ __forceinline__ T Uniform(T value) {
  return __shfl_sync(~0u, value, 0);
}

// A lane's weights are 16 neighbouring columns, but wgmma pairs them with every fourth word of a
// token. So tokens and activations are stored with each block's 4 x 8 words transposed.
__device__ __forceinline__ unsigned ReorderedColumn(unsigned column) {
  return column / kBlock * kBlock + column % 16 / 2 * 8 + column % kBlock / 16 * 2 + column % 2;
}

}  // namespace glm::hopper::experts
