// Attention of 64 heads over each token's selected rows. `Products` supplies the matrix products.
//
// Both products are transposed: cache rows are the A operand and the heads are N. So rows stay in
// shared memory as the cache stores them, and FP8 is widened in registers. A block stays on its
// multiprocessor, and passes tiles of 64 keys through three roles: four warps fetch rows, four
// score 16 keys each and turn the logits into weights, and eight sum 64 columns of the values each.
//
// `Products` has ScoreKeys(), AddValues() and kPublishAt. With FP8, a tile's weights are held back
// for that many panels of the next tile's logits.
#pragma once

#include <algorithm>

#include "attention/prefill_softmax.cuh"

namespace glm::attention::prefill {

inline constexpr int kThreads = (kFetchWarps + kScoreWarps + kValueWarps) * 32;
// Stands in for padding, since a zero weight would not remove a NaN.
static __device__ uint4 zero_row[kLatentRowBytes<false> / sizeof(uint4)];

template <bool kFp8>
__device__ __forceinline__ void FetchRows(const PrefillAttentionParams& p, Shared<kFp8>& shared,
                                          int warp, int lane) {
  constexpr int kRowBytes = kLatentRowBytes<kFp8>, kWarpRows = kTileKeys / kFetchWarps;
  const int key = warp * kWarpRows + lane % kWarpRows;
  RingPlace<Shared<kFp8>::kStages> stage;
#pragma unroll 1
  for (int index = blockIdx.x; index < CountRuns(p); index += gridDim.x) {
    const Run run(p, index);
    if (const int row = HeadRow(p, run.unit, key); row >= 0 && run.tiles && lane < kWarpRows) {
      PrefetchL2Bulk(p.queries + size_t(row) * kKeyWidth, kKeyWidth * sizeof(Bf16));
    }
    int row = run.Row(p, key);
#pragma unroll 1
    for (int tile = 0; tile < run.tiles; ++tile, stage.Advance()) {
      const void* from = unsigned(row) < unsigned(p.latents.rows)
                             ? p.latents.data + size_t(row) * kRowBytes
                             : static_cast<const void*>(zero_row);
      row = run.Row(p, (tile + 1) * kTileKeys + key);
      WaitForPhase(&shared.released[stage.at][warp % shared.kParts], stage.lap ^ 1);
      if (lane == 0) ArriveExpecting(shared.landed + stage.at, kWarpRows * kRowBytes);
      __syncwarp();
      if (lane < kWarpRows) {
        CopyBulk(shared.tiles[stage.at][key], from, kRowBytes, shared.landed + stage.at);
      }
      __syncwarp();
    }
  }
}

__device__ __forceinline__ void Rescale(float (&sums)[4][32], const float* factors, int lane) {
#pragma unroll
  for (int i = 0; i < 32; i += 4) {
    const float2 factor = PairOf(factors, i, lane);
#pragma unroll
    for (int j = 0; j < 16; ++j) sums[j / 4][i + j % 4] *= j % 2 ? factor.y : factor.x;
  }
}

// Transposes and exchanges leave a lane eight adjacent columns of head `lane / 4` of every eight.
template <bool kFp8>
__device__ __forceinline__ void StoreSums(const float (&sums)[4][32], Bf16* const* targets,
                                          int first_column, int lane) {
  // Of a pair of lanes, the first ends with both `low` in (low, high), the other with both `high`.
  auto exchange = [&](uint32_t& low, uint32_t& high, int distance) {
    const uint32_t got = __shfl_xor_sync(kAllLanes, lane & distance ? low : high, distance);
    low = lane & distance ? got : low, high = lane & distance ? high : got;
  };
#pragma unroll
  for (int i = 0; i < 32; i += 4) {
    Bf16* target = targets[i * 2 + lane / 4];
#pragma unroll
    for (int first = 0; first < 4; first += 2) {
      // Four adjacent columns of each of two fragments.
      uint32_t words[2][2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float* four = sums[first + j] + i;
        const uint32_t upper = TransposeMatrix(PackBf16(four[0], four[1]));
        const uint32_t lower = TransposeMatrix(PackBf16(four[2], four[3]));
        words[j][0] = kFp8 ? __byte_perm(upper, lower, 0x5410) : upper;
        words[j][1] = kFp8 ? __byte_perm(upper, lower, 0x7632) : lower;
        if (!kFp8) exchange(words[j][0], words[j][1], 1);
      }
      constexpr int kDistance = kFp8 ? 1 : 2;
#pragma unroll
      for (int j = 0; j < 2; ++j) exchange(words[0][j], words[1][j], kDistance);
      const int column = first * 16 + (kFp8 ? lane % 2 * 16 + lane / 2 % 2 * 8 : lane % 4 * 8);
      if (target) Store(target + first_column + column, BitCast<uint4>(words));
    }
  }
}

template <bool kFp8, typename Products>
__device__ __forceinline__ void SumValues(const PrefillAttentionParams& p, Shared<kFp8>& shared,
                                          int warp, int lane) {
  constexpr int kColumns = kLatent / kValueWarps;
  RingPlace<Shared<kFp8>::kStages> stage;
  RingPlace<Shared<kFp8>::kSlots> slot;
#pragma unroll 1
  for (int index = blockIdx.x; index < CountRuns(p); index += gridDim.x) {
    int tiles = Run(p, index).tiles;
    float sums[4][32] = {};
#pragma unroll 1
    for (; tiles > 0; --tiles, stage.Advance(), slot.Advance()) {
      WaitForPhase(shared.landed + stage.at, stage.lap);
      WaitForPhase(shared.published + slot.at, slot.lap);
      if (shared.rescales[slot.at]) Rescale(sums, shared.factors[slot.at], lane);
      const ValueReader<kFp8> reader = {shared.tiles[stage.at][lane % 16] + lane / 16 * 16 +
                                        warp * kColumns * (kFp8 ? 1 : 2)};
      Products::AddValues(sums, reader, shared.messages[slot.at].weights, [&](int step) {
        if (!kFp8 || step == 3) Arrive(&shared.released[stage.at][step % shared.kParts]);
      });
      Arrive(shared.consumed + slot.at);
    }
    WaitForPhase(shared.published + slot.at, slot.lap);
    Rescale(sums, shared.factors[slot.at], lane);
    StoreSums<kFp8>(sums, shared.messages[slot.at].heads.targets, warp * kColumns, lane);
    Arrive(shared.consumed + slot.at);
    slot.Advance();
  }
}

template <bool kFp8, typename Products>
__global__ void __launch_bounds__(kThreads, 1) PrefillAttention(const PrefillAttentionParams p) {
  LetNextKernelStart();
  // The panels need 1,024-byte alignment, which shared memory has if none of it is static.
  auto& shared = *SharedMemory<Shared<kFp8>>();
  // The shuffle tells the compiler that a warp's lanes agree.
  const int warp = __shfl_sync(kAllLanes, int(threadIdx.x / 32), 0), lane = threadIdx.x % 32;
  if (threadIdx.x < shared.kStages) {
    InitBarrier(shared.landed + lane, kFetchWarps);
    for (uint64_t& barrier : shared.released[lane]) InitBarrier(&barrier, kValueWarps * 32);
  }
  if (threadIdx.x < shared.kSlots) {
    InitBarrier(shared.published + lane, kScoreWarps * 32);
    InitBarrier(shared.consumed + lane, kValueWarps * 32);
  }
  FenceSharedForBulk();
  __syncthreads();

  // The roles' registers add up to what the block was launched with.
  constexpr int kLaunched = 65536 / kThreads;
  if (warp < kValueWarps) {
    ResizeRegisters<kLaunched, 176>();
    SumValues<kFp8, Products>(p, shared, warp, lane);
  } else if (warp < kValueWarps + kScoreWarps) {
    ResizeRegisters<kLaunched, 136>();
    Scorer<kFp8, Products>(p, shared, warp - kValueWarps, lane).AttendAll();
  } else {
    ResizeRegisters<kLaunched, 24>();
    FetchRows(p, shared, warp - kValueWarps - kScoreWarps, lane);
  }
}

template <typename Products>
cudaError_t LaunchWith(const PrefillAttentionParams& p, cudaStream_t stream) {
  const dim3 grid(std::min(CountRuns(p), SmCount()));
  const cudaError_t status = p.latents.fp8
                                 ? Launch(PrefillAttention<true, Products>,
                                          {grid, kThreads, sizeof(Shared<true>)}, stream, p)
                                 : Launch(PrefillAttention<false, Products>,
                                          {grid, kThreads, sizeof(Shared<false>)}, stream, p);
  return status == cudaSuccess && p.partials.tokens ? LaunchPrefillMerge(p, stream) : status;
}

}  // namespace glm::attention::prefill
