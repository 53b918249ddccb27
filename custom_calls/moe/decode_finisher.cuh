// The decode kernel's finisher warp: it turns the consumers' sums into activations and results.
// Whole rows are stored at once, and no consumer waits for another or for a fence.
#pragma once

#include "moe/decode_ring.cuh"

namespace glm::moe {

// Lane p has rows 2 p and 2 p + 1 of each part's weights: for gate and up, both inputs of a SwiGLU.
template <typename F>
__device__ __forceinline__ void StoreRow(const Item& item, const float2 (&sums)[kParts],
                                         float2 scales, __nv_bfloat16* out) {
  const int lane = threadIdx.x % 32;
  auto activation = [&](float2 sum) {
    return __float2bfloat16(SwiGlu(sum.x * scales.x, sum.y * scales.y) * F::kTokenScale);
  };
  if (item.is_down) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part >= item.parts) continue;
      reinterpret_cast<__nv_bfloat162*>(out + part * kBlock)[lane] =
          __floats2bfloat162_rn(sums[part].x * scales.x, sums[part].y * scales.y);
    }
  } else if (item.is_tall) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part < item.parts) out[part * kBlock / 2 + lane] = activation(sums[part]);
    }
  } else {
    float2 total = sums[0];
#pragma unroll
    for (int part = 1; part < kParts; ++part) total.x += sums[part].x, total.y += sums[part].y;
    out[lane] = activation(total);
  }
}

template <typename Layer>
__device__ __forceinline__ void FinishItems(const DecodeArgs& args, Shared& shared) {
  const int lane = threadIdx.x % 32;
  Ring<1> ring;
  ForEachItem<Layer>(shared, [&](const Item& item, auto format) {
    using F = decltype(format);
    const ExpertSet& set = item.is_shared ? args.shared : args.problem.routed;
    float2 global = {1, 1};
    if (!item.is_shared) {
      const float* scales = set.scales + item.tile.expert * 3;
      global = {__ldg(scales + (item.is_down ? 2 : 0)), __ldg(scales + (item.is_down ? 2 : 1))};
    }
    const int stride = item.is_down ? args.problem.sizes.hidden : set.width;
    __nv_bfloat16* out = item.is_down ? set.out + item.first_n_block * kBlock
                                      : set.activations + item.first_n_block * (kBlock / 2);
    out += item.tile.first_row * stride;
#pragma unroll 1
    for (int rows = item.tile.rows; rows > 0; rows -= 8, ring.Advance()) {
      WaitForPhase(&shared.sums_full, ring.parity);
      const float2 scales = {global.x * F::kUnpackedScale, global.y * F::kUnpackedScale};
#pragma unroll 1
      for (int row = 0; row < min(rows, 8); row += 2, out += 2 * stride) {
        float2 first[kParts], second[kParts];
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          const float4 sums = shared.sums.token_pairs[row / 2].parts[part][lane];
          first[part] = {sums.x, sums.z}, second[part] = {sums.y, sums.w};
        }
        StoreRow<F>(item, first, scales, out);
        if (row + 1 < rows) StoreRow<F>(item, second, scales, out + stride);
      }
      Arrive(&shared.sums_empty);
    }
    // The release covers every lane's stores.
    __syncwarp();
    if (!item.is_down && lane == 0) {
      AddRelease(args.problem.scratch + kFirstTileCounter + item.counter, item.parts);
    }
    __syncwarp();
  });
}

}  // namespace glm::moe
