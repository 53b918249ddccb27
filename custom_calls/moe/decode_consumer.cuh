// The decode kernel's consumer warps: they multiply the ring's weights by an item's tokens.
#pragma once

#include <type_traits>

#include "moe/decode_ring.cuh"

namespace glm::moe {

// A lane's four sums for every 8 tokens, as an MMA leaves them.
template <typename F>
using Sums = float[Geometry<F>::kTokenTiles][4];

// For tiles of over two tokens, where scaling each weight is cheaper than more MMAs.
struct DequantizedNvfp4 : Nvfp4 {
  static __device__ void Unpack(const char* block, int tile, int half, int lane, Fragments& a) {
    Dequantize</*kStaysTiny=*/true>(block, tile, half, lane, a);
  }
};

// Adds up blocks of weights times tokens.
//
// NVFP4 has a scale for every 16 columns, and multiplying each weight by it would cost a third of
// the kernel's instructions. But an expert seldom has more than two tokens, so the MMA's 8 columns
// take 2 tokens x 4 runs of 16, with zeros elsewhere. Each lane's sums then cover only the run
// whose scales it holds.
template <typename F>
class Accumulator {
 public:
  __device__ Accumulator(int tile, int rows) : tile_(tile), rows_(rows) {}

  // Where the lane's columns of its first token start.
  __device__ int TokenOffset() const { return token_ * kStride + lane_ % 4 * 32; }

  // Calls that may overlap in time should differ in `turn`, which must be a constant.
  __device__ void Add(const char* block, const char* tokens, int turn) {
    const float2 scales = F::Scales(block, tile_, lane_);
    Fragments a[2];
    F::Unpack(block, tile_, 0, lane_, a[0]);
    F::Unpack(block, tile_, 1, lane_, a[1]);
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j) {
      if (j > 0 && 8 * j >= rows_) continue;
      const uint4* token = reinterpret_cast<const uint4*>(tokens + 8 * j * kStride);
      uint4(&x)[2] = x_[(turn * kTokenTiles + j) % kBuffers];
      // Slots past the last row reach only sums that are never stored. Zeros there save power,
      // where the test for them is free.
      if (kByRun ? lane_ % 4 == lane_ / 8 : !kDequantizes || token_ < rows_)
        x[0] = token[0], x[1] = token[1];
      float unscaled[4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float (&sums)[4] = kDequantizes ? sums_[half] : unscaled;
        MmaBf16(sums, a[half][0], x[half].x, x[half].y);
        MmaBf16(sums, a[half][1], x[half].z, x[half].w);
      }
#pragma unroll
      for (int i = 0; i < 4 && !kDequantizes; ++i) {
        sums_[j][i] = fmaf(unscaled[i], i < 2 ? scales.x : scales.y, sums_[j][i]);
      }
    }
  }

  __device__ void Finish(Sums<F>& out) const {
#pragma unroll
    for (int i = 0; i < 4 * kTokenTiles; ++i) {
      float sum = sums_[i / 4][i % 4];
      if constexpr (kByRun) {
        sum += __shfl_xor_sync(~0u, sum, 1);
        sum += __shfl_xor_sync(~0u, sum, 2);
      } else if constexpr (kDequantizes) {
        sum = (sum + sums_[1][i]) * 0x1p-7f;
      }
      out[i / 4][i % 4] = sum;
    }
  }

 private:
  static constexpr bool kByRun = std::is_same_v<F, Nvfp4>;
  static constexpr bool kDequantizes = std::is_same_v<F, DequantizedNvfp4>;
  static constexpr int kTokenTiles = Geometry<F>::kTokenTiles;
  static constexpr int kStride = Geometry<F>::kTokenStride, kBuffers = 2;

  const int lane_ = threadIdx.x % 32, token_ = lane_ / 4 % (kByRun ? 2 : 8), tile_, rows_;
  // A lane that loads no token keeps these zeros.
  uint4 x_[kBuffers][2] = {};
  // Sums that need no scaling stay in the MMAs, as two chains.
  float sums_[kDequantizes ? 2 : kTokenTiles][4] = {};
};

template <typename Layer>
class Consumer {
 public:
  __device__ Consumer(Shared& shared, int warp)
      : shared_(shared), part_(warp / kBlockTiles), tile_(warp % kBlockTiles) {}

  __device__ void Run() {
    ForEachItem<Layer>(shared_, [&](const Item& item, auto format) {
      using F = decltype(format);
      Sums<F> sums;
      using ForMore = std::conditional_t<std::is_same_v<F, Nvfp4>, DequantizedNvfp4, F>;
      if (std::is_same_v<F, ForMore> || item.tile.rows <= 2) {
        Multiply<F>(item, sums);
      } else {
        Multiply<ForMore>(item, sums);
      }
      HandOver<F>(item.tile.rows, sums);
    });
  }

 private:
  // Runs the warp's share of an item.
  template <typename F>
  __device__ void Multiply(const Item& item, Sums<F>& sums) {
    using G = Geometry<F>;
    const int first_block = item.is_tall ? 0 : part_ * G::kPartBlocks;
    const int step_blocks = G::StepBlocks(item.is_tall);
    int blocks_left = item.is_tall && part_ >= item.parts ? 0 : item.k_blocks - first_block;
    Accumulator<F> accumulator(tile_, item.tile.rows);
    const int tokens = G::kTokenStart + accumulator.TokenOffset() + first_block * kColumnBlockBytes;
    auto add = [&](int i, int turn) {
      const char* stage = shared_.stages[stages_.slot];
      accumulator.Add(stage + part_ * G::kPartBytes + i * F::kBlockBytes,
                      stage + tokens + i * kColumnBlockBytes, turn);
    };
    int steps_left = item.steps;
#pragma unroll 1
    for (; blocks_left >= G::kPartBlocks; blocks_left -= step_blocks, --steps_left) {
      WaitForStage();
#pragma unroll
      for (int i = 0; i < G::kPartBlocks; ++i) add(i, i);
      ReleaseStage();
    }
    // Stages in which the warp's part is short or empty.
#pragma unroll 1
    for (; steps_left > 0; blocks_left = 0, --steps_left) {
      WaitForStage();
#pragma unroll 1
      for (int i = 0; G::kPartBlocks > 1 && i < blocks_left; ++i) add(i, 0);
      ReleaseStage();
    }
    accumulator.Finish(sums);
  }

  __device__ void WaitForStage() { WaitForPhase(&shared_.full[stages_.slot], stages_.parity); }

  __device__ void ReleaseStage() {
    ReleaseToBulk(&shared_.empty[stages_.slot]);
    stages_.Advance();
  }

  // Passes the sums to the finisher, 8 tokens at a time.
  template <typename F>
  __device__ void HandOver(int rows, const Sums<F>& sums) {
    float4* const to = &shared_.sums.token_pairs[lane_ % 4].parts[part_][lane_ / 4 * 4 + tile_];
#pragma unroll
    for (int j = 0; j < Geometry<F>::kTokenTiles; ++j) {
      if (j > 0 && j * 8 >= rows) break;
      WaitForPhase(&shared_.sums_empty, handed_.parity ^ 1);
      *to = {sums[j][0], sums[j][1], sums[j][2], sums[j][3]};
      Arrive(&shared_.sums_full);
      handed_.Advance();
    }
  }

  Shared& shared_;
  const int lane_ = threadIdx.x % 32, part_, tile_;
  Ring<kStages> stages_;
  Ring<1> handed_;
};

}  // namespace glm::moe
