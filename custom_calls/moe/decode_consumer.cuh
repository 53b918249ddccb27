// The decode kernel's consumer warps: each multiplies one tile of 16 weight rows by an item's
// tokens.
#pragma once

#include <type_traits>

#include "moe/decode_ring.cuh"

namespace glm::moe {

// A lane's four sums for every 8 rows of a tile, as an MMA leaves them.
template <typename F>
using Sums = float[Geometry<F>::kTokenTiles][4];

// Adds up blocks of weights times tokens, in kPasses MMAs along the tokens.
//
// NVFP4 has a scale for every 16 columns, and multiplying each weight by it would cost a third of
// the kernel's instructions. But an expert seldom has more than two tokens, so the MMA's 8 columns
// take 2 tokens x 4 runs of 16, with zeros elsewhere. Each lane's sums then cover only the run
// whose scales it holds.
template <typename F, int kPasses>
class Accumulator {
 public:
  static constexpr bool kByRun = std::is_same_v<F, Nvfp4>;
  static constexpr int kPassRows = kByRun ? 2 : 8;

  __device__ Accumulator(int tile, int first_block, int rows) : tile_(tile), rows_(rows) {
    const int group = lane_ / 4, quad = lane_ % 4;
    reads_tokens_ = !kByRun || quad == group / 2;
    // The zeros are read from other banks than the tokens.
    offset_ = reads_tokens_
                  ? group % kPassRows * kStride + first_block * kColumnBlockBytes + quad * 32
                  : (group / 2 * 32 + 64) % 128;
  }

  __device__ void Start(const Shared& shared, const Stage& stage) {
    tokens_ = (reads_tokens_ ? stage.tokens : shared.zeros) + offset_;
  }

  __device__ void Add(const char* weights, int index) {
    const char* block = weights + index * F::kBlockBytes;
    const float2 scales = F::Scales(block, tile_, lane_);
    Fragments a[2];
    F::Unpack(block, tile_, 0, lane_, a[0]);
    F::Unpack(block, tile_, 1, lane_, a[1]);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (!kByRun && pass > 0 && pass * kPassRows >= rows_) continue;
      // Slots past the last row hold old bytes, which reach only sums that are never stored.
      const char* token =
          tokens_ + (reads_tokens_ ? pass * kPassRows * kStride : 0) + index * kColumnBlockBytes;
      float unscaled[4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 x = reinterpret_cast<const uint4*>(token)[half];
        MmaBf16(unscaled, a[half][0], x.x, x.y);
        MmaBf16(unscaled, a[half][1], x.z, x.w);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums_[pass][i] = fmaf(unscaled[i], i < 2 ? scales.x : scales.y, sums_[pass][i]);
      }
    }
  }

  __device__ void Finish(Sums<F>& out) const {
#pragma unroll
    for (int i = 0; i < 4 * kPasses; ++i) {
      float sum = sums_[i / 4][i % 4];
      if constexpr (kByRun) {
        sum += __shfl_xor_sync(~0u, sum, 1);
        sum += __shfl_xor_sync(~0u, sum, 2);
        if (i < 4 || lane_ % 4 == i / 4) out[0][i % 4] = sum;
      } else {
        out[i / 4][i % 4] = sum;
      }
    }
  }

 private:
  static constexpr int kStride = Geometry<F>::kTokenStride;

  const int lane_ = threadIdx.x % 32, tile_, rows_;
  bool reads_tokens_;
  int offset_;
  const char* tokens_;
  float sums_[kPasses][4] = {};
};

__device__ __forceinline__ void Release(Shared& shared, Ring& ring) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) Arrive(&shared.empty[ring.stage]);
  ring.Advance();
}

// Runs the warp's share of an item, and keeps the last stage.
template <typename F, int kPasses>
__device__ __forceinline__ void Multiply(const Item& item, Shared& shared, Ring& ring, int part,
                                         int tile, Sums<F>& sums) {
  using G = Geometry<F>;
  const int first_block = item.is_down ? 0 : part * G::kPartBlocks;
  const int step_blocks = item.is_down ? G::kPartBlocks : kParts * G::kPartBlocks;
  int blocks_left = item.is_down && part >= item.parts ? 0 : item.k_blocks - first_block;
  Accumulator<F, kPasses> accumulator(tile, first_block, item.rows);
  for (int steps_left = item.steps;; blocks_left -= step_blocks) {
    const Stage& stage = shared.stages[ring.stage];
    const char* weights = stage.weights + part * G::kPartBytes;
    accumulator.Start(shared, stage);
    // With many passes, unrolling would only crowd the registers.
    if (G::kPartBlocks * kPasses <= 8 && blocks_left >= G::kPartBlocks) {
#pragma unroll
      for (int i = 0; i < G::kPartBlocks; ++i) accumulator.Add(weights, i);
    } else {
#pragma unroll 1
      for (int i = 0; i < min(blocks_left, G::kPartBlocks); ++i) accumulator.Add(weights, i);
    }
    if (--steps_left == 0) break;
    Release(shared, ring);
    WaitForPhase(&shared.full[ring.stage], ring.parity);
  }
  accumulator.Finish(sums);
}

// Leaves the total in part 0. Each warp passes its sums through the weights that it has just used.
template <typename F>
__device__ __forceinline__ void AddParts(Stage& stage, int part, int tile, Sums<F>& sums) {
  constexpr int kTokenTiles = Geometry<F>::kTokenTiles;
  static_assert(kTokenTiles * 32 * sizeof(float4) <= F::kTileBytes);
  auto slot = [&](int of_part, int j) -> float4& {
    char* mine = stage.weights + of_part * Geometry<F>::kPartBytes + tile * F::kTileBytes;
    return reinterpret_cast<float4*>(mine)[j * 32 + threadIdx.x % 32];
  };
  if (part > 0) {
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j) {
      slot(part, j) = {sums[j][0], sums[j][1], sums[j][2], sums[j][3]};
    }
    FenceSharedForBulk();
  }
  SyncSome(1 + tile, kParts * 32);
  if (part > 0) return;
#pragma unroll
  for (int j = 0; j < kTokenTiles; ++j) {
#pragma unroll
    for (int other = 1; other < kParts; ++other) {
      const float4 term = slot(other, j);
      sums[j][0] += term.x, sums[j][1] += term.y, sums[j][2] += term.z, sums[j][3] += term.w;
    }
  }
}

template <typename F>
__device__ __forceinline__ void Consume(const Item& item, Shared& shared, Ring& ring,
                                        int* scratch) {
  constexpr int kTokenTiles = Geometry<F>::kTokenTiles;
  // The four warps of a part land on four different schedulers.
  const int part = threadIdx.x / 128, tile = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  Sums<F> sums;
  if constexpr (!std::is_same_v<F, Nvfp4>) {
    Multiply<F, kTokenTiles>(item, shared, ring, part, tile, sums);
  } else if (item.rows <= 2) {
    Multiply<F, 1>(item, shared, ring, part, tile, sums);
  } else if (item.rows <= 4) {
    Multiply<F, 2>(item, shared, ring, part, tile, sums);
  } else {
    Multiply<F, 4>(item, shared, ring, part, tile, sums);
  }
  if (!item.is_down) AddParts<F>(shared.stages[ring.stage], part, tile, sums);
  Release(shared, ring);

  if (part >= item.parts) return;
  const int pair = lane / 4 * 4 + tile;
#pragma unroll
  for (int i = 0; i < 2 * kTokenTiles; ++i) {
    const int row = i / 2 * 8 + lane % 4 * 2 + i % 2;
    if (row >= item.rows) continue;
    const float even = sums[i / 2][i % 2] * item.scales[0];
    const float odd = sums[i / 2][2 + i % 2] * item.scales[1];
    if (item.is_down) {
      reinterpret_cast<__nv_bfloat162*>(
          item.out)[(row * item.out_stride + part * kBlock) / 2u + pair] =
          __floats2bfloat162_rn(even, odd);
    } else {
      item.out[row * item.out_stride + pair] = __float2bfloat16(SwiGlu(even, odd) * F::kTokenScale);
    }
  }
  if (item.is_down) return;
  __syncwarp();
  if (lane == 0) IncrementRelease(scratch + kFirstTileCounter + item.tile);
}

}  // namespace glm::moe
