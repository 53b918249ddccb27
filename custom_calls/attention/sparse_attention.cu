// Attention of 16 heads over a run of one token's selected rows, each gathered once.
//
// The heads are the 16 rows of an mma, so none is padding on a rank of four. For the scores each
// warp takes a quarter of a tile's keys, and for the output a quarter of the latent's columns.

#include <algorithm>

#include "attention/device.cuh"

namespace glm::attention {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * 32;
constexpr int kHeadTile = 16;
constexpr int kQueryStride = 2 * kKeyWidth + 16;
constexpr int kQueryBytes = kHeadTile * kQueryStride;
constexpr int kQuerySteps = kKeyWidth / 16;
constexpr int kLatentSteps = kLatent / 16;
constexpr int kWarpColumns = kLatent / kWarps;
constexpr float kLog2E = 1.4426950408889634f;

template <bool kFp8>
struct Tile {
  static constexpr int kWarpOctets = kFp8 ? 2 : 1;
  static constexpr int kWarpKeys = 8 * kWarpOctets;
  static constexpr int kKeys = kWarps * kWarpKeys;
  // An odd number of 16-byte chunks keeps ldmatrix free of bank conflicts.
  static constexpr int kStride = kLatentRowBytes<kFp8> | 16;
  static constexpr int kBytes = kKeys * kStride;
};

// Followed by the run's cache rows, then two tiles. The queries pass through the second.
struct Exchange {
  uint2 weights[2 * kWarps][32];  // For each eight keys, half an mma fragment.
  float2 peaks[kWarps][8];
  float2 totals[kWarps][8];
  int4 ends;
};

template <bool kFp8>
__device__ __forceinline__ void GatherTile(char* tile, const char* cache, const int* rows) {
  constexpr int kRowBytes = kLatentRowBytes<kFp8>;
  const int first = threadIdx.x / 32 * Tile<kFp8>::kWarpKeys, offset = threadIdx.x % 32 * 16;
#pragma unroll
  for (int key = 0; key < Tile<kFp8>::kWarpKeys; key += 4) {
    const int4 four = Load<int4>(rows + first + key);
    const int row[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // An unselected row becomes zeros, since a zero weight would not remove a NaN.
      const char* from = cache + size_t(unsigned(max(row[i], 0))) * kRowBytes + offset;
      char* to = tile + (first + key + i) * Tile<kFp8>::kStride + offset;
#pragma unroll
      for (int at = 0; at < kRowBytes; at += 512) {
        if (at + 512 <= kRowBytes || at + offset < kRowBytes) {
          CopyAsync16(to + at, from + at, row[i] >= 0);
        }
      }
    }
  }
  CommitCopies();
}

// For FP8 the latent part is scaled, put in half precision and ordered as ldmatrix orders codes.
template <bool kFp8>
__device__ __forceinline__ void StageQueries(char* staged, const uint4 (&chunks)[9], float scale) {
  const int part = threadIdx.x % 8;
  char* row = staged + threadIdx.x / 8 * kQueryStride;
#pragma unroll
  for (int i = 0; i < 9; ++i) {
    if (kFp8 && i < 8) {
      auto convert = [&](uint32_t word) {
        const float2 pair = UnpackBf16(word);
        return Operands<true>::Pack(pair.x * scale, pair.y * scale);
      };
      char* step = row + i * 128 + part / 2 * 32 + part % 2 * 8;
      Store(step, uint2{convert(chunks[i].x), convert(chunks[i].z)});
      Store(step + 16, uint2{convert(chunks[i].y), convert(chunks[i].w)});
    } else {
      Store(row + i * 128 + part * 16, chunks[i]);
    }
  }
}

// Base-2 logits of eight keys, as an mma result, and the scales of the lane's two keys.
template <bool kFp8>
__device__ __forceinline__ void ScoreOctet(float (&logits)[4], float (&key_scales)[2],
                                           const uint32_t (&query)[kQuerySteps][4],
                                           const char* keys, float scale, int lane) {
  constexpr int kStride = Tile<kFp8>::kStride;
  const char* row = keys + lane % 8 * kStride + lane / 8 * 16;
  float even[4] = {}, odd[4] = {};
  uint32_t b[4];
  key_scales[0] = key_scales[1] = 1;
  if constexpr (kFp8) {
#pragma unroll
    for (int step = 0; step < kLatentSteps; step += 4) {
      LoadMatrices(b, row + step * 16);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        MmaF16(i % 2 ? odd : even, query[step + i], WidenE4m3(b[i]), WidenE4m3(b[i] >> 16));
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i)
      key_scales[i] = Load<float>(keys + (lane % 4 * 2 + i) * kStride + kLatent);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      logits[i] = (even[i] + odd[i]) * key_scales[i % 2], even[i] = odd[i] = 0;
    row += kLatent + kScaleField - 2 * kLatent;
  }
#pragma unroll
  for (int step = kFp8 ? kLatentSteps : 0; step < kQuerySteps; step += 2) {
    LoadMatrices(b, row + step * 32);
    MmaBf16(even, query[step], b[0], b[1]);
    MmaBf16(odd, query[step + 1], b[2], b[3]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) logits[i] = (even[i] + odd[i]) * scale + (kFp8 ? logits[i] : 0);
}

// Adds 16 keys' values, from the warp's first column on. For FP8, output tiles 2 i and 2 i + 1 hold
// the even and the odd columns of the same 16.
template <bool kFp8>
__device__ __forceinline__ void AddValues(float (&output)[kWarpColumns / 8][4],
                                          const uint32_t (&weights)[4], const char* values,
                                          int lane) {
  const char* row = values + lane % 16 * Tile<kFp8>::kStride + lane / 16 * 16;
#pragma unroll
  for (int part = 0; part < (kFp8 ? 4 : 8); ++part) {
    uint32_t b[4];
    LoadMatricesTransposed(b, row + part * 32);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (kFp8) {
        // Each word holds two columns of two keys. This groups its bytes by column.
        const uint32_t low = __byte_perm(b[2 * i], 0, 0x3120);
        const uint32_t high = __byte_perm(b[2 * i + 1], 0, 0x3120);
        MmaF16(output[4 * part + 2 * i], weights, WidenE4m3(low), WidenE4m3(high));
        MmaF16(output[4 * part + 2 * i + 1], weights, WidenE4m3(low >> 16), WidenE4m3(high >> 16));
      } else {
        MmaBf16(output[2 * part + i], weights, b[2 * i], b[2 * i + 1]);
      }
    }
  }
}

// Copies the run's rows, -1 for any outside the cache, and returns one past the last real one.
__device__ __forceinline__ int LoadRun(const SparseAttentionParams& p, Exchange& exchange,
                                       int* rows, int run_length) {
  const int* selection = p.selection + size_t(blockIdx.z) * p.topk;
  int end = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < run_length; i += kThreads) {
    const int at = blockIdx.x * run_length + i, row = at < p.topk ? selection[at] : -1;
    const bool real = row >= 0 && row < p.latents.rows;
    rows[i] = real ? row : -1;
    if (real) end = i + 1;
  }
  end = __reduce_max_sync(kAllLanes, end);
  if (threadIdx.x % 32 == 0) reinterpret_cast<int*>(&exchange.ends)[threadIdx.x / 32] = end;
  __syncthreads();
  return max(max(exchange.ends.x, exchange.ends.y), max(exchange.ends.z, exchange.ends.w));
}

template <bool kFp8>
__global__ void __launch_bounds__(kThreads, 2)
    SparseAttention(const SparseAttentionParams p, int run_length) {
  using T = Tile<kFp8>;
  using Ops = Operands<kFp8>;
  LetNextKernelStart();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first_head = blockIdx.y * kHeadTile, token = blockIdx.z, heads = p.partials.heads;
  Exchange& exchange = *SharedMemory<Exchange>();
  int* rows = reinterpret_cast<int*>(&exchange + 1);
  char* tiles = reinterpret_cast<char*>(rows + run_length);

  int end = 0;
  if (p.selection_is_ready) {
    end = LoadRun(p, exchange, rows, run_length);
    // This step's rows are not cached yet, but L2 stays coherent when they land.
    for (int i = threadIdx.x; i < end && gridDim.x > 1 && p.early; i += kThreads) {
      constexpr int kRowBytes = kLatentRowBytes<kFp8>;
      if (rows[i] >= 0) PrefetchL2Bulk(p.latents.data + size_t(rows[i]) * kRowBytes, kRowBytes);
    }
  }
  WaitForPreviousKernel();

  const int own_head = min(first_head + int(threadIdx.x) / 8, heads - 1);
  const Bf16* own_query = p.queries + (size_t(token) * heads + own_head) * kKeyWidth;
  uint4 chunks[9];
#pragma unroll
  for (int i = 0; i < 9; ++i) chunks[i] = Load<uint4>(own_query + i * 64 + threadIdx.x % 8 * 8);
  const float scale = p.scale * kLog2E * (p.query_scales ? p.query_scales[token] : 1.f);
  if (!p.selection_is_ready) end = LoadRun(p, exchange, rows, run_length);
  if (end > 0) GatherTile<kFp8>(tiles, p.latents.data, rows);
  StartPrefetch(p.prefetch);

  StageQueries<kFp8>(tiles + T::kBytes, chunks, scale);
  __syncthreads();
  uint32_t query[kQuerySteps][4];
#pragma unroll
  for (int step = 0; step < kQuerySteps; ++step) {
    LoadMatrices(query[step],
                 tiles + T::kBytes + lane % 16 * kQueryStride + lane / 16 * 16 + step * 32);
  }

  // A lane serves heads `lane / 4` and `lane / 4 + 8`. `total` covers only its own keys.
  float output[kWarpColumns / 8][4] = {};
  float peak[2] = {kLogZero, kLogZero}, total[2] = {};
  for (int first = 0, stage = 0; first < end; first += T::kKeys, stage ^= 1) {
    WaitForCopies<0>();
    __syncthreads();
    if (first + T::kKeys < end) {
      GatherTile<kFp8>(tiles + (stage ^ 1) * T::kBytes, p.latents.data, rows + first + T::kKeys);
    }
    const char* tile = tiles + stage * T::kBytes;

    // A key's scale goes into its weight, so the peak counts it too: half precision is narrow.
    float logits[T::kWarpOctets][4], key_scales[T::kWarpOctets][2];
    float own_peak[2] = {kLogZero, kLogZero}, own_total[2] = {};
#pragma unroll
    for (int octet = 0; octet < T::kWarpOctets; ++octet) {
      const int key = warp * T::kWarpKeys + octet * 8;
      ScoreOctet<kFp8>(logits[octet], key_scales[octet], query, tile + key * T::kStride, scale,
                       lane);
      const int2 pair = Load<int2>(rows + first + key + lane % 4 * 2);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if ((i % 2 ? pair.y : pair.x) < 0) logits[octet][i] = -INFINITY;
        const int exponent = (__float_as_int(key_scales[octet][i % 2]) >> 23) - 127;
        own_peak[i / 2] = fmaxf(own_peak[i / 2], logits[octet][i] + exponent);
      }
    }
    // Whole peaks differ by exact powers of two, so rescaling a weight does not round it again.
#pragma unroll
    for (float& value : own_peak) {
      value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
      value = ceilf(fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2)));
    }
#pragma unroll
    for (int octet = 0; octet < T::kWarpOctets; ++octet) {
      float w[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        w[i] = exp2f(logits[octet][i] - own_peak[i / 2]);
        own_total[i / 2] += w[i];
        w[i] *= key_scales[octet][i % 2];
      }
      exchange.weights[warp * T::kWarpOctets + octet][lane] = {Ops::Pack(w[0], w[1]),
                                                               Ops::Pack(w[2], w[3])};
    }
    if (lane % 4 == 0) exchange.peaks[warp][lane / 4] = {own_peak[0], own_peak[1]};
    __syncthreads();

    float new_peak[2] = {peak[0], peak[1]};
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      const float2 theirs = exchange.peaks[other][lane / 4];
      new_peak[0] = fmaxf(new_peak[0], theirs.x), new_peak[1] = fmaxf(new_peak[1], theirs.y);
    }
    if (first > 0 && (new_peak[0] != peak[0] || new_peak[1] != peak[1])) {
      const float decay[2] = {exp2f(peak[0] - new_peak[0]), exp2f(peak[1] - new_peak[1])};
#pragma unroll
      for (int i = 0; i < kWarpColumns / 2; ++i) output[i / 4][i % 4] *= decay[i % 4 / 2];
      total[0] *= decay[0], total[1] *= decay[1];
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      peak[i] = new_peak[i];
      total[i] += own_total[i] * exp2f(own_peak[i] - peak[i]);
    }
#pragma unroll
    for (int step = 0; step < T::kKeys / 16; ++step) {
      uint32_t weights[4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int octet = 2 * step + half;
        const float2 theirs = exchange.peaks[octet / T::kWarpOctets][lane / 4];
        const float low = exp2f(theirs.x - peak[0]), high = exp2f(theirs.y - peak[1]);
        const uint2 given = exchange.weights[octet][lane];
        weights[2 * half] = Ops::Multiply(given.x, Ops::Pack(low, low));
        weights[2 * half + 1] = Ops::Multiply(given.y, Ops::Pack(high, high));
      }
      const char* values = tile + step * 16 * T::kStride + warp * kWarpColumns * (kFp8 ? 1 : 2);
      AddValues<kFp8>(output, weights, values, lane);
    }
  }

#pragma unroll
  for (float& value : total) {
    value += __shfl_xor_sync(kAllLanes, value, 1);
    value += __shfl_xor_sync(kAllLanes, value, 2);
  }
  if (lane % 4 == 0) exchange.totals[warp][lane / 4] = {total[0], total[1]};
  __syncthreads();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = first_head + half * 8 + lane / 4, i = 2 * half;
    if (head >= heads) continue;
    float sum = 0;
#pragma unroll
    for (const auto& theirs : exchange.totals)
      sum += half ? theirs[lane / 4].y : theirs[lane / 4].x;
    const float factor = sum == 0 ? 0 : __fdividef(1, sum);
    const size_t run = (size_t(token) * heads + head) * gridDim.x + blockIdx.x;
    if (warp == 0 && lane % 4 == 0) {
      p.partials.log_sums[run] = sum == 0 ? kLogZero : peak[half] + log2f(sum);
    }
    Bf16* to = p.partials.outputs + run * kLatent + warp * kWarpColumns;
#pragma unroll
    for (int n = 0; n < kWarpColumns / 8; n += 2) {
      const float a = output[n][i] * factor, b = output[n][i + 1] * factor;
      const float c = output[n + 1][i] * factor, d = output[n + 1][i + 1] * factor;
      if constexpr (kFp8) {
        Store(to + n * 8 + lane % 4 * 4, uint2{PackBf16(a, c), PackBf16(b, d)});
      } else {
        Store(to + n * 8 + lane % 4 * 2, PackBf16(a, b));
        Store(to + n * 8 + 8 + lane % 4 * 2, PackBf16(c, d));
      }
    }
  }
}

template <bool kFp8>
cudaError_t LaunchFor(const SparseAttentionParams& p, bool overlap, cudaStream_t stream) {
  using T = Tile<kFp8>;
  const int run_length = RoundUp(CeilDiv(p.topk, p.partials.splits), T::kKeys);
  const int second_tile = run_length > T::kKeys ? T::kBytes : kQueryBytes;
  static_assert(kQueryBytes <= T::kBytes);
  const size_t shared = sizeof(Exchange) + run_length * sizeof(int) + T::kBytes + second_tile;
  const dim3 grid(p.partials.splits, CeilDiv(p.partials.heads, kHeadTile), p.partials.tokens);
  return LaunchLink(SparseAttention<kFp8>, {grid, dim3(kThreads), shared, overlap}, stream, p,
                    run_length);
}

}  // namespace

cudaError_t LaunchSparseAttention(const SparseAttentionParams& p, bool overlap,
                                  cudaStream_t stream) {
  return p.latents.fp8 ? LaunchFor<true>(p, overlap, stream) : LaunchFor<false>(p, overlap, stream);
}

}  // namespace glm::attention
