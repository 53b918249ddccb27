// What decode's two attention kernels share. A block takes 16 heads over a run of one token's
// selected rows, and gathers each row once.
//
// The heads are the 16 rows of an mma, so none is padding on a rank of four. Tiles of 64 keys go
// through three phases, each spread over all 16 warps, because in decode the time is that of the
// longest warp: a warp scores 16 keys on a quarter of the columns, then takes the softmax of one
// head, then sums 32 columns of the values.
#pragma once

#include "attention/device.cuh"

namespace glm::attention::decode {

inline constexpr int kHeadTile = 16;
inline constexpr int kWarps = kHeadTile;
inline constexpr int kThreads = kWarps * 32;
inline constexpr int kTileKeys = 64;
inline constexpr int kQuarters = 4;
// A quarter is eight steps of 16 latent columns, then one of rotary columns.
inline constexpr int kLatentSteps = kLatent / kQuarters / 16;
inline constexpr int kWarpColumns = kLatent / kWarps;
inline constexpr float kLog2E = 1.4426950408889634f;

// An odd number of 16-byte chunks keeps ldmatrix free of bank conflicts.
template <bool kFp8>
inline constexpr int kKeyStride = kLatentRowBytes<kFp8> | 16;
template <bool kFp8>
inline constexpr int kTileBytes = kTileKeys * kKeyStride<kFp8>;

using Fragment = uint32_t[4];
using KeyWeights = uint32_t[kHeadTile][kTileKeys / 2 + 4];

// What the phases pass on in shared memory, for the tiles that go through them together.
template <int kTiles>
struct Exchange {
  union {
    char queries[kHeadTile][kKeyStride<false>];
    float logits[kTiles][kQuarters][kHeadTile][kTileKeys + 8];
  };
  KeyWeights weights[kTiles];
  float key_scales[kTiles][kTileKeys];
  float factors[kHeadTile];
};

inline dim3 GridFor(const Partials& partials) {
  return dim3(partials.splits, CeilDiv(partials.heads, kHeadTile), partials.tokens);
}

// Where the block's head `head` has its results among the partials, or -1 past the last head.
__device__ __forceinline__ int RunOf(const Partials& partials, int head) {
  head += blockIdx.y * kHeadTile;
  return head < partials.heads ? int((blockIdx.z * partials.heads + head) * gridDim.x + blockIdx.x)
                               : -1;
}

// The cache row of the block's key `key`, or -1.
__device__ __forceinline__ int SelectedRow(const SparseAttentionParams& p, int run_tiles, int key) {
  const int at = blockIdx.x * run_tiles * kTileKeys + key;
  const int row =
      at < p.topk ? LoadFresh<int>(p.topk_indices + size_t(blockIdx.z) * p.topk + at) : -1;
  return unsigned(row) < unsigned(p.latents.rows) ? row : -1;
}

// A warp copies four rows of a tile, which arrives sooner so than by bulk copies.
template <bool kFp8>
__device__ __forceinline__ void GatherRows(char* tile, const char* cache, const int* rows) {
  const int first = threadIdx.x / 32 * 4;
  constexpr int kRowBytes = kLatentRowBytes<kFp8>;
  const int offset = threadIdx.x % 32 * 16;
  const int4 four = Load<int4>(rows + first);
  const int row[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    // An unselected row becomes zeros, since a zero weight would not remove a NaN.
    const char* from = cache + offset + size_t(unsigned(max(row[i], 0))) * kRowBytes;
    char* to = tile + (first + i) * kKeyStride<kFp8> + offset;
#pragma unroll
    for (int at = 0; at < kRowBytes; at += 512) {
      if (at + 512 <= kRowBytes || at + offset < kRowBytes)
        StreamAsync16(to + at, from + at, row[i] >= 0);
    }
  }
  CommitCopies();
}

__device__ __forceinline__ const Bf16* QueryOfWarp(const SparseAttentionParams& p) {
  const int heads = p.partials.heads, head = blockIdx.y * kHeadTile + threadIdx.x / 32;
  return p.queries + (blockIdx.z * heads + min(head, heads - 1)) * size_t(kKeyWidth);
}

// For base-2 logits.
__device__ __forceinline__ float LogitScale(const SparseAttentionParams& p) {
  return p.scale * kLog2E * (p.query_scales ? p.query_scales[blockIdx.z] : 1.f);
}

// One head's query, as a warp holds it on its way to shared memory.
struct HeadQuery {
  uint4 latent[2];
  uint32_t rotary;

  __device__ __forceinline__ HeadQuery(const Bf16* query, int lane)
      : latent{Load<uint4>(query + lane * 16), Load<uint4>(query + lane * 16 + 8)},
        rotary(Load<uint32_t>(query + kLatent + lane * 2)) {}

  // For FP8 the latent part is scaled, put in half precision and ordered as ldmatrix orders codes.
  template <bool kFp8>
  __device__ __forceinline__ void Stage(char* row, float scale, int lane) const {
    auto half = [&](uint32_t word) {
      const float2 pair = UnpackBf16(word);
      return PackOperands<true>(pair.x * scale, pair.y * scale);
    };
    const uint4 a = latent[0], b = latent[1];
    Store(row + lane * 32, kFp8 ? uint4{half(a.x), half(a.z), half(b.x), half(b.z)} : a);
    Store(row + lane * 32 + 16, kFp8 ? uint4{half(a.y), half(a.w), half(b.y), half(b.w)} : b);
    Store(row + 2 * kLatent + lane * 4, rotary);
  }
};

// Step `step` of the warp's quarter of the staged queries.
template <int kTiles>
__device__ __forceinline__ void LoadQuery(Fragment& query, const Exchange<kTiles>& exchange,
                                          int step) {
  const int quarter = threadIdx.x / 128, lane = threadIdx.x % 32;
  const int at = step < kLatentSteps ? quarter * kLatentSteps + step : kLatent / 16 + quarter;
  LoadMatrices(query, exchange.queries[lane % 16] + lane / 16 * 16 + at * 32);
}

// One quarter's share of the logits of 16 keys of each tile.
template <bool kFp8, int kTiles>
class Scores {
 public:
  __device__ __forceinline__ explicit Scores(const char* tiles) : tiles_(tiles) {}

  // Steps `step`, which is even, and the next.
  __device__ __forceinline__ void AddLatent(int step, const Fragment& even, const Fragment& odd) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const char* columns = Row(tile) + (quarter_ * kLatentSteps + step) * (kFp8 ? 16 : 32);
      Fragment b;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (!kFp8 || i == 0) LoadMatrices(b, columns + i * 32);
#pragma unroll
        for (int octet = 0; octet < 2; ++octet) {
          if constexpr (kFp8) {
            const uint32_t codes = b[2 * octet + i];
            MmaF16(latent_[tile][octet], i ? odd : even, WidenLow(codes), WidenHigh(codes));
          } else {
            MmaBf16(latent_[tile][octet], i ? odd : even, b[2 * octet], b[2 * octet + 1]);
          }
        }
      }
    }
  }

  // Adds the rotary columns. The logits take the place of the staged queries.
  __device__ __forceinline__ void Publish(Exchange<kTiles>& exchange, const Fragment& query,
                                          float scale) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      Fragment b;
      LoadMatrices(b, Row(tile) + kLatentRowBytes<kFp8> - 2 * kRotary + quarter_ * 32);
#pragma unroll
      for (int octet = 0; octet < 2; ++octet) {
        float rotary[4] = {};
        MmaBf16(rotary, query, b[2 * octet], b[2 * octet + 1]);
        const int key = first_key_ + octet * 8 + lane_ % 4 * 2;
        float2 factor = {scale, scale};
        if constexpr (kFp8) {
          const char* scales = tiles_ + (tile * kTileKeys + key) * kKeyStride<kFp8> + kLatent;
          factor = {Load<float>(scales), Load<float>(scales + kKeyStride<kFp8>)};
          if (quarter_ == 0 && lane_ < 4) Store(exchange.key_scales[tile] + key, factor);
        }
        const float (&latent)[4] = latent_[tile][octet];
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          Store(&exchange.logits[tile][quarter_][i * 4 + lane_ / 4][key],
                float2{latent[i] * factor.x + rotary[i] * scale,
                       latent[i + 1] * factor.y + rotary[i + 1] * scale});
        }
      }
    }
  }

 private:
  __device__ __forceinline__ const char* Row(int tile) const {
    const int key = tile * kTileKeys + first_key_ + lane_ / 16 * 8 + lane_ % 8;
    return tiles_ + key * kKeyStride<kFp8> + lane_ / 8 % 2 * 16;
  }

  const char* const tiles_;
  const int lane_ = threadIdx.x % 32, quarter_ = threadIdx.x / 128;
  const int first_key_ = threadIdx.x / 32 % 4 * 16;
  float latent_[kTiles][2][4] = {};
};

// The running softmax of the warp's head. A lane takes two keys of each tile and totals only those.
class Softmax {
 public:
  // Publishes the keys' weights, and returns the factor by which earlier ones have shrunk.
  template <bool kFp8, int kTiles>
  __device__ __forceinline__ float Add(Exchange<kTiles>& exchange, const int* rows) {
    const int head = threadIdx.x / 32, lane = threadIdx.x % 32;
    float2 logits[kTiles], scales[kTiles];
    float largest = peak_;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int2 row = Load<int2>(rows + tile * kTileKeys + 2 * lane);
      float2 logit = {row.x < 0 ? -INFINITY : 0, row.y < 0 ? -INFINITY : 0};
#pragma unroll
      for (const auto& quarter : exchange.logits[tile]) {
        const float2 share = Load<float2>(&quarter[head][2 * lane]);
        logit.x += share.x, logit.y += share.y;
      }
      const float2 scale = kFp8 ? Load<float2>(exchange.key_scales[tile] + 2 * lane) : float2{1, 1};
      // A key's scale goes into its weight, so the peak counts it too: half precision is narrow.
      auto exponent = [](float power) { return (__float_as_int(power) >> 23) - 127; };
      largest = fmaxf(largest, fmaxf(logit.x + exponent(scale.x), logit.y + exponent(scale.y)));
      logits[tile] = logit, scales[tile] = scale;
    }
    const float old_peak = peak_;
    peak_ = __reduce_max_sync(kAllLanes, int(ceilf(largest)));
    const float decay = Exp2(old_peak - peak_);
    total_ *= decay;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float2 weight = {Exp2(logits[tile].x - peak_), Exp2(logits[tile].y - peak_)};
      total_ += weight.x + weight.y;
      exchange.weights[tile][head][lane] =
          PackOperands<kFp8>(weight.x * scales[tile].x, weight.y * scales[tile].y);
    }
    return decay;
  }

  // Stores the run's log-sum, and publishes what normalizes its output.
  __device__ __forceinline__ void Finish(const Partials& partials, float* factors) const {
    const float total = WarpSum(total_);
    const int head = threadIdx.x / 32, run = RunOf(partials, head);
    if (threadIdx.x % 32 != 0 || run < 0) return;
    factors[head] = total == 0 ? 0 : __fdividef(1, total);
    partials.log_sums[run] = total == 0 ? kLogZero : peak_ + __log2f(total);
  }

 private:
  float peak_ = -1e9f, total_ = 0;
};

// For FP8, output tiles 2 i and 2 i + 1 hold the even and the odd columns of the same 16.
template <bool kFp8>
__device__ __forceinline__ void AddValues(float (&output)[4][4], const KeyWeights& key_weights,
                                          const char* tile) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const char* values =
      tile + lane % 16 * kKeyStride<kFp8> + lane / 16 * 16 + warp * kWarpColumns * (kFp8 ? 1 : 2);
#pragma unroll
  for (int key = 0; key < kTileKeys; key += 16) {
    uint32_t weights[4], b[4];
    LoadMatrices(weights, &key_weights[lane % 16][key / 2 + lane / 16 * 4]);
#pragma unroll
    for (int part = 0; part < (kFp8 ? 1 : 2); ++part) {
      LoadMatricesTransposed(b, values + key * kKeyStride<kFp8> + part * 32);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (kFp8) {
          // Each word holds two columns of two keys. This groups its bytes by column.
          const uint32_t low = __byte_perm(b[2 * i], 0, 0x3120);
          const uint32_t high = __byte_perm(b[2 * i + 1], 0, 0x3120);
          MmaF16(output[2 * i], weights, WidenLow(low), WidenLow(high));
          MmaF16(output[2 * i + 1], weights, WidenHigh(low), WidenHigh(high));
        } else {
          MmaBf16(output[2 * part + i], weights, b[2 * i], b[2 * i + 1]);
        }
      }
    }
  }
}

template <bool kFp8>
__device__ __forceinline__ void StoreOutput(const Partials& partials, const float (&output)[4][4],
                                            const float* factors) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = half * 8 + lane / 4, run = RunOf(partials, head);
    if (run < 0) continue;
    Bf16* to = partials.outputs + size_t(run) * kLatent + threadIdx.x / 32 * kWarpColumns;
    const float factor = factors[head];
#pragma unroll
    for (int n = 0; n < 4; n += 2) {
      const float a = output[n][2 * half] * factor, b = output[n][2 * half + 1] * factor;
      const float c = output[n + 1][2 * half] * factor, d = output[n + 1][2 * half + 1] * factor;
      if constexpr (kFp8) {
        Store(to + n * 8 + lane % 4 * 4, uint2{PackBf16(a, c), PackBf16(b, d)});
      } else {
        Store(to + n * 8 + lane % 4 * 2, PackBf16(a, b));
        Store(to + n * 8 + 8 + lane % 4 * 2, PackBf16(c, d));
      }
    }
  }
}

// Whether a run is short enough for short_attention.cu.
constexpr bool FitsAtOnce(int run_tiles, bool fp8) { return run_tiles <= (fp8 ? 3 : 2); }
cudaError_t LaunchShortAttention(const SparseAttentionParams& params, int run_tiles, bool overlap,
                                 cudaStream_t stream);

}  // namespace glm::attention::decode
