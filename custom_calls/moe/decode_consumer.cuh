// The decode kernel's consumer warps: they multiply the ring's weights by an item's
// tokens.
#pragma once

#include <type_traits>

#include "moe/decode_ring.cuh"

namespace glm::moe {

// A lane's four sums for each tile of weights and every 8 tokens, as an MMA leaves them.
template <typename F>
using Sums = float[kWarpTiles][Geometry<F>::kTokenTiles][4];

// For tiles of over four tokens, where scaling each weight is cheaper than four passes.
struct DequantizedNvfp4 : Nvfp4 {
  static __device__ void Unpack(const char* block, int tile, int half, int lane, Fragments& a) {
    Dequantize(block, tile, half, lane, a);
  }

  static __device__ float2 Scales(const char*, int, int) {
    constexpr float kScale = kDequantizedScale / kUnpackedScale / kTokenScale;
    return {kScale, kScale};
  }
};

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

  __device__ Accumulator(int first_tile, int rows) : first_tile_(first_tile), rows_(rows) {}

  // Where the lane's columns of its first token start.
  __device__ int TokenOffset() const { return lane_ / 4 % kPassRows * kStride + lane_ % 4 * 32; }

  // Calls that may overlap in time should differ in `turn`, which must be a constant.
  __device__ void Add(const char* block, const char* tokens, int turn) {
    float2 scales[kWarpTiles];
    Fragments a[kWarpTiles][2];
#pragma unroll
    for (int t = 0; t < kWarpTiles; ++t) {
      scales[t] = F::Scales(block, first_tile_ + t, lane_);
      F::Unpack(block, first_tile_ + t, 0, lane_, a[t][0]);
      F::Unpack(block, first_tile_ + t, 1, lane_, a[t][1]);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (!kByRun && pass > 0 && pass * kPassRows >= rows_) continue;
      // Slots past the last row hold old bytes, which reach only sums that are never stored.
      const uint4* token = reinterpret_cast<const uint4*>(tokens + pass * kPassRows * kStride);
      uint4(&x)[2] = x_[(turn * kPasses + pass) % kBuffers];
      if (!kByRun || lane_ % 4 == lane_ / 8) x[0] = token[0], x[1] = token[1];
      float unscaled[kWarpTiles][4] = {};
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const uint4& b = x[step / 2];
#pragma unroll
        for (int t = 0; t < kWarpTiles; ++t) {
          MmaBf16(unscaled[t], a[t][step / 2][step % 2], step % 2 ? b.z : b.x,
                  step % 2 ? b.w : b.y);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kWarpTiles; ++i) {
        float& sum = sums_[i / 4][pass][i % 4];
        sum = fmaf(unscaled[i / 4][i % 4], i % 4 < 2 ? scales[i / 4].x : scales[i / 4].y, sum);
      }
    }
  }

  __device__ void Finish(Sums<F>& out) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int i = 0; i < 4 * kWarpTiles; ++i) {
        float sum = sums_[i / 4][pass][i % 4];
        if constexpr (kByRun) {
          sum += __shfl_xor_sync(~0u, sum, 1);
          sum += __shfl_xor_sync(~0u, sum, 2);
          if (pass == 0 || lane_ % 4 == pass) out[i / 4][0][i % 4] = sum;
        } else {
          out[i / 4][pass][i % 4] = sum;
        }
      }
    }
  }

 private:
  static constexpr int kStride = Geometry<F>::kTokenStride, kBuffers = 2 * kWarpTiles;

  const int lane_ = threadIdx.x % 32, first_tile_, rows_;
  // A lane that loads no token keeps these zeros.
  uint4 x_[kBuffers][2] = {};
  float sums_[kWarpTiles][kPasses][4] = {};
};

template <typename Routed>
class Consumer {
 public:
  __device__ explicit Consumer(Shared& shared) : shared_(shared) {}

  __device__ void Run() {
    while (true) {
      WaitForPhase(&shared_.full[ring_.stage], ring_.parity);
      const Item item = shared_.items[ring_.stage];
      if (item.steps == 0) break;
      if (item.is_shared) {
        Consume<Bf16>(item);
      } else {
        Consume<Routed>(item);
      }
    }
    if (part_ == 0) ReportStored(-1);
  }

 private:
  template <typename F>
  __device__ void Consume(const Item& item) {
    Sums<F> sums;
    if constexpr (!std::is_same_v<F, Nvfp4>) {
      Multiply<F, Geometry<F>::kTokenTiles>(item, sums);
    } else if (item.rows <= 2) {
      Multiply<F, 1>(item, sums);
    } else if (item.rows <= 4) {
      Multiply<F, 2>(item, sums);
    } else {
      Multiply<DequantizedNvfp4, 1>(item, sums);
    }
    if (!item.is_down) AddParts<F>(sums);
    ReleaseStage();
    if (part_ >= item.parts) return;
    Store<F>(item, sums);
    if (!item.is_down) ReportStored(item.tile);
  }

  // Runs the warp's share of an item, and keeps the last stage.
  template <typename F, int kPasses>
  __device__ void Multiply(const Item& item, Sums<F>& sums) {
    using G = Geometry<F>;
    const int first_block = item.is_down ? 0 : part_ * G::kPartBlocks;
    const int step_blocks = item.is_down ? G::kPartBlocks : kParts * G::kPartBlocks;
    int blocks_left = item.is_down && part_ >= item.parts ? 0 : item.k_blocks - first_block;
    Accumulator<F, kPasses> accumulator(first_tile_, item.rows);
    const int token_offset = accumulator.TokenOffset() + first_block * kColumnBlockBytes;
    for (int steps_left = item.steps;; blocks_left -= step_blocks) {
      const Stage& stage = shared_.stages[ring_.stage];
      auto add = [&](int i, int turn) {
        accumulator.Add(stage.weights + part_ * G::kPartBytes + i * F::kBlockBytes,
                        stage.tokens + token_offset + i * kColumnBlockBytes, turn);
      };
      if (blocks_left >= G::kPartBlocks) {
#pragma unroll
        for (int i = 0; i < G::kPartBlocks; ++i) add(i, i);
      } else if constexpr (G::kPartBlocks > 1) {
#pragma unroll 1
        for (int i = 0; i < min(blocks_left, G::kPartBlocks); ++i) add(i, 0);
      }
      if (--steps_left == 0) break;
      ReleaseStage();
      WaitForPhase(&shared_.full[ring_.stage], ring_.parity);
    }
    accumulator.Finish(sums);
  }

  // Leaves the total in part 0. Each warp passes its sums through the weights it has just used.
  template <typename F>
  __device__ void AddParts(Sums<F>& sums) {
    constexpr int kTokenTiles = Geometry<F>::kTokenTiles;
    static_assert(kTokenTiles * 32 * sizeof(float4) <= F::kTileBytes);
    char* const weights = shared_.stages[ring_.stage].weights + first_tile_ * F::kTileBytes;
    auto slot = [&](int part, int i) -> float4& {
      return reinterpret_cast<float4*>(weights + part * Geometry<F>::kPartBytes)[i * 32 + lane_];
    };
    if (part_ > 0) {
#pragma unroll
      for (int i = 0; i < kWarpTiles * kTokenTiles; ++i) {
        const float (&mine)[4] = sums[i / kTokenTiles][i % kTokenTiles];
        slot(part_, i) = {mine[0], mine[1], mine[2], mine[3]};
      }
      FenceSharedForBulk();
    }
    NamedBarrierSync(kFirstSumBarrier + first_tile_, kParts * 32);
    if (part_ > 0) return;
#pragma unroll
    for (int i = 0; i < kWarpTiles * kTokenTiles; ++i) {
      float (&total)[4] = sums[i / kTokenTiles][i % kTokenTiles];
#pragma unroll
      for (int part = 1; part < kParts; ++part) {
        const float4 term = slot(part, i);
        total[0] += term.x, total[1] += term.y, total[2] += term.z, total[3] += term.w;
      }
    }
  }

  template <typename F>
  __device__ void Store(const Item& item, const Sums<F>& sums) {
    const int pair = lane_ / 4 * 4 + first_tile_;
#pragma unroll
    for (int i = 0; i < 2 * Geometry<F>::kTokenTiles; ++i) {
      const int row = i / 2 * 8 + lane_ % 4 * 2 + i % 2;
      if (row >= item.rows) continue;
      auto even = [&](int t) { return sums[t][i / 2][i % 2] * item.scales[0]; };
      auto odd = [&](int t) { return sums[t][i / 2][2 + i % 2] * item.scales[1]; };
      __nv_bfloat16* const out = item.out + row * item.out_stride;
      if (item.is_down) {
        Vector<__nv_bfloat162> values;
#pragma unroll
        for (int t = 0; t < kWarpTiles; ++t) values.at[t] = __floats2bfloat162_rn(even(t), odd(t));
        values.StoreTo(out + part_ * kBlock + 2 * pair);
      } else {
        Vector<__nv_bfloat16> values;
#pragma unroll
        for (int t = 0; t < kWarpTiles; ++t) {
          values.at[t] = __float2bfloat16(SwiGlu(even(t), odd(t)) * F::kTokenScale);
        }
        values.StoreTo(out + pair);
      }
    }
  }

  __device__ void ReleaseStage() {
    __syncwarp();
    if (lane_ == 0) Arrive(&shared_.empty[ring_.stage]);
    ring_.Advance();
  }

  __device__ void ReportStored(int tile) {
    if (threadIdx.x == 0) shared_.stored_tile[reports_++ % 2] = tile;
    NamedBarrierSync(kStoredBarrier, 32 * (kWarpsAPart + 1));
  }

  template <typename T>
  struct alignas(kWarpTiles * sizeof(T)) Vector {
    T at[kWarpTiles];
    __device__ void StoreTo(void* address) const { *static_cast<Vector*>(address) = *this; }
  };

  Shared& shared_;
  const int lane_ = threadIdx.x % 32, part_ = threadIdx.x / 32 / kWarpsAPart;
  const int first_tile_ = threadIdx.x / 32 % kWarpsAPart * kWarpTiles;
  Ring ring_;
  unsigned reports_ = 0;
};

// Tells other blocks of stored activations. The fence takes a microsecond, which no consumer has.
__device__ __forceinline__ void PublishStored(const Shared& shared, int* scratch) {
  for (unsigned reports = 0;; ++reports) {
    NamedBarrierSync(kStoredBarrier, 32 * (kWarpsAPart + 1));
    const int tile = shared.stored_tile[reports % 2];
    if (tile < 0) return;
    if (threadIdx.x % 32 == 0) IncrementRelease(scratch + kFirstTileCounter + tile);
    __syncwarp();
  }
}

}  // namespace glm::moe
