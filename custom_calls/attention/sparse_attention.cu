// Attention of 16 heads over a run of one token's selected rows, each gathered once.
//
// The heads are the 16 rows of an mma, so none is padding on a rank of four. A tile of 64 keys goes
// through three phases, each spread over all 16 warps, because in decode the time is that of the
// longest warp: a warp scores 16 keys on a quarter of the columns, then takes the softmax of one
// head, then sums 32 columns of the values. Four more warps fetch the tiles after the first.
// They, or a single one where a run is one tile, then pull the next kernels' weights into L2.

#include <algorithm>

#include "attention/device.cuh"

namespace glm::attention {
namespace {

constexpr int kHeadTile = 16;
constexpr int kWarps = kHeadTile;
constexpr int kThreads = kWarps * 32;
constexpr int kFetchWarps = 4;
constexpr int kTileKeys = 64;
constexpr int kMaxStages = 3;
constexpr int kQuarters = 4;
// A quarter is eight steps of 16 latent columns and one of rotary columns.
constexpr int kQuarterSteps = kKeyWidth / kQuarters / 16;
constexpr int kWarpColumns = kLatent / kWarps;
constexpr float kLog2E = 1.4426950408889634f;

// An odd number of 16-byte chunks keeps ldmatrix free of bank conflicts.
template <bool kFp8>
constexpr int kKeyStride = kLatentRowBytes<kFp8> | 16;
template <bool kFp8>
constexpr int kTileBytes = kTileKeys * kKeyStride<kFp8>;

// Followed by the run's cache rows, then the tiles.
struct Exchange {
  union {
    char queries[kHeadTile][kKeyStride<false>];
    float logits[kQuarters][kHeadTile][kTileKeys + 8];
  };
  uint32_t weights[kHeadTile][kTileKeys / 2 + 4];
  float key_scales[kTileKeys];
  float decays[kHeadTile], factors[kHeadTile];
  int warp_tiles[kWarps];
  uint64_t landed[kMaxStages], released[kMaxStages];
};

// A warp copies the numbers of four rows of each tile, -1 for any outside the cache,
// and notes how many tiles the warp has rows in.
__device__ __forceinline__ void LoadRun(const SparseAttentionParams& p, Exchange& exchange,
                                        int* rows, int run_tiles) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int* topk_indices = p.topk_indices + size_t(blockIdx.z) * p.topk;
  int tiles = 1;
#pragma unroll 1
  for (int tile = lane / 4; tile < run_tiles; tile += 8) {
    const int key = tile * kTileKeys + warp * 4 + lane % 4;
    const int at = blockIdx.x * run_tiles * kTileKeys + key;
    const int row = at < p.topk ? topk_indices[at] : -1;
    const bool real = unsigned(row) < unsigned(p.latents.rows);
    rows[key] = real ? row : -1;
    if (real) tiles = tile + 1;
  }
  tiles = __reduce_max_sync(kAllLanes, tiles);
  if (lane == 0) exchange.warp_tiles[warp] = tiles;
  __syncwarp();
}

// A warp copies four rows of the first tile, which arrives sooner so than by bulk copies.
template <bool kFp8>
__device__ __forceinline__ void GatherRows(char* tile, const char* cache, const int* rows,
                                           int first) {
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
}

// Stands in for an unselected row.
__device__ uint4 zero_row[kLatentRowBytes<false> / sizeof(uint4)];

// Issuing a copy stalls while memory is busy, which the warps that compute cannot afford.
template <bool kFp8>
__device__ __forceinline__ void FetchLaterTiles(Exchange& exchange, char* ring, const char* cache,
                                                const int* rows, int tiles, int stages) {
  constexpr int kRowBytes = kLatentRowBytes<kFp8>, kWarpRows = kTileKeys / kFetchWarps;
  const int lane = threadIdx.x % 32, first = (threadIdx.x / 32 - kWarps) * kWarpRows;
  // Measured: shorter runs make the step slower that way.
  const bool read_once = tiles > 8;
  // The first tile does not come this way, so its phase ends at once.
  if (lane == 0) Arrive(exchange.landed);

#pragma unroll 1
  for (int i = 1, stage = 1, lap = 0; i < tiles; ++i) {
    char* tile = ring + stage * kTileBytes<kFp8>;
    WaitForPhase(exchange.released + stage, lap ^ 1);

    if (lane == 0) ArriveExpecting(exchange.landed + stage, kWarpRows * kRowBytes);
    if (lane < kWarpRows) {
      const int row = rows[i * kTileKeys + first + lane];
      const void* from =
          row < 0 ? static_cast<const void*>(zero_row) : cache + size_t(row) * kRowBytes;
      CopyBulk(tile + (first + lane) * kKeyStride<kFp8>, from, kRowBytes, exchange.landed + stage,
               read_once);
    }
    __syncwarp();
    if (++stage == stages) stage = 0, lap ^= 1;
  }
}

// Goes at about memory's own pace, for about as long as attention takes, however few the blocks.
template <int kFetchers>
__device__ __forceinline__ void PrefetchUpcoming(const SparseAttentionParams& p) {
  constexpr int kTurns = 32, kCyclesATurn = 100;
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const unsigned next_pieces = p.next.runs * p.next.run_pieces;
  if (threadIdx.x % 32 != 0) return;
#pragma unroll 1
  for (int turn = threadIdx.x / 32 - kWarps; turn < kTurns; turn += kFetchers) {
    unsigned piece = turn * gridDim.x * gridDim.y * gridDim.z + block;
    const Upcoming weights = piece < next_pieces ? p.next : p.after_next;
    if (piece >= next_pieces) piece -= next_pieces;
    if (piece >= unsigned(weights.runs * weights.run_pieces)) return;
    const unsigned at = piece / weights.run_pieces * weights.stride + piece % weights.run_pieces;
    PrefetchL2Bulk(static_cast<const char*>(weights.data) + size_t(at) * Upcoming::kPiece,
                   Upcoming::kPiece);
    Pause(kCyclesATurn * kFetchers);
  }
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

// One quarter's share of the base-2 logits of 16 keys.
template <bool kFp8>
__device__ __forceinline__ void ScoreKeys(Exchange& exchange,
                                          const uint32_t (&query)[kQuarterSteps][4],
                                          const char* tile, float scale, int warp, int lane) {
  constexpr int kStride = kKeyStride<kFp8>;
  const int quarter = warp / 4, first_key = warp % 4 * 16;
  const char* row = tile + (first_key + lane / 16 * 8 + lane % 8) * kStride + lane / 8 % 2 * 16;
  float latent[2][4] = {}, rotary[2][4] = {};
  uint32_t b[4];
  LoadMatrices(b, row + kLatentRowBytes<kFp8> - 2 * kRotary + quarter * 32);
  MmaBf16(rotary[0], query[8], b[0], b[1]);
  MmaBf16(rotary[1], query[8], b[2], b[3]);
  constexpr int kParts = kFp8 ? 4 : 8;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    LoadMatrices(b, row + (quarter * kParts + part) * 32);
    if constexpr (kFp8) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t codes = b[i % 2 * 2 + i / 2];
        MmaF16(latent[i % 2], query[2 * part + i / 2], WidenLow(codes), WidenHigh(codes));
      }
    } else {
      MmaBf16(latent[0], query[part], b[0], b[1]);
      MmaBf16(latent[1], query[part], b[2], b[3]);
    }
  }
#pragma unroll
  for (int octet = 0; octet < 2; ++octet) {
    const int key = first_key + octet * 8 + lane % 4 * 2;
    float2 factor = {scale, scale};
    if constexpr (kFp8) {
      factor = {Load<float>(tile + key * kStride + kLatent),
                Load<float>(tile + (key + 1) * kStride + kLatent)};
      if (quarter == 0 && lane < 4) Store(exchange.key_scales + key, factor);
    }
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      Store(&exchange.logits[quarter][i * 4 + lane / 4][key],
            float2{latent[octet][i] * factor.x + rotary[octet][i] * scale,
                   latent[octet][i + 1] * factor.y + rotary[octet][i + 1] * scale});
    }
  }
}

// The running softmax of one head. A lane takes two keys of each tile and totals only those.
struct Softmax {
  static constexpr float kFloor = -1e9f;
  float peak = kFloor, total = 0;

  template <bool kFp8>
  __device__ __forceinline__ void Add(Exchange& exchange, const int* rows, int head, int lane) {
    const int2 row = Load<int2>(rows + 2 * lane);
    const float2 scales = kFp8 ? Load<float2>(exchange.key_scales + 2 * lane) : float2{1, 1};
    float2 logit = {row.x < 0 ? -INFINITY : 0, row.y < 0 ? -INFINITY : 0};
#pragma unroll
    for (const auto& quarter : exchange.logits) {
      const float2 share = Load<float2>(&quarter[head][2 * lane]);
      logit.x += share.x, logit.y += share.y;
    }
    // A key's scale goes into its weight, so the peak counts it too: half precision is narrow.
    auto exponent = [](float power) { return (__float_as_int(power) >> 23) - 127; };
    const float largest = fmaxf(logit.x + exponent(scales.x), logit.y + exponent(scales.y));
    const float old_peak = peak;
    peak = __reduce_max_sync(kAllLanes, int(ceilf(fmaxf(largest, peak))));
    const float2 weight = {exp2f(logit.x - peak), exp2f(logit.y - peak)};
    const float decay = exp2f(old_peak - peak);
    total = total * decay + weight.x + weight.y;
    exchange.weights[head][lane] = PackOperands<kFp8>(weight.x * scales.x, weight.y * scales.y);
    if (lane == 0) exchange.decays[head] = decay;
  }
};

// For FP8, output tiles 2 i and 2 i + 1 hold the even and the odd columns of the same 16.
template <bool kFp8>
__device__ __forceinline__ void AddValues(float (&output)[4][4], const Exchange& exchange,
                                          const char* tile, int warp, int lane) {
  const float decay[2] = {exchange.decays[lane / 4], exchange.decays[lane / 4 + 8]};
#pragma unroll
  for (int i = 0; i < 16; ++i) output[i / 4][i % 4] *= decay[i % 4 / 2];
  const char* values =
      tile + lane % 16 * kKeyStride<kFp8> + lane / 16 * 16 + warp * kWarpColumns * (kFp8 ? 1 : 2);
#pragma unroll
  for (int key = 0; key < kTileKeys; key += 16) {
    uint32_t weights[4], b[4];
    LoadMatrices(weights, &exchange.weights[lane % 16][key / 2 + lane / 16 * 4]);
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
__device__ __forceinline__ void StoreHead(Bf16* to, const float (&output)[4][4], int half,
                                          float factor, int lane) {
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

// Runs of one tile need fewer registers, which leaves room for the kernels before and after.
template <bool kFp8, bool kOneTile>
__global__ void __maxnreg__(kOneTile ? 64 : 96)
    SparseAttention(const SparseAttentionParams p, int run_tiles, int stages) {
  LetNextKernelStart();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first_head = blockIdx.y * kHeadTile, token = blockIdx.z, heads = p.partials.heads;
  Exchange& exchange = *SharedMemory<Exchange>();
  int* rows = reinterpret_cast<int*>(&exchange + 1);
  char* ring = reinterpret_cast<char*>(rows + run_tiles * kTileKeys);

  auto count_tiles = [&] {
    __syncthreads();
    return __reduce_max_sync(kAllLanes, exchange.warp_tiles[lane % kWarps]);
  };
  if (warp >= kWarps) {
    if (kOneTile) return PrefetchUpcoming<1>(p);
    if (warp == kWarps && lane < stages) {
      InitBarrier(exchange.landed + lane, kFetchWarps);
      InitBarrier(exchange.released + lane, kThreads);
    }
    FenceSharedForBulk();
    WaitForPreviousKernel();
    FetchLaterTiles<kFp8>(exchange, ring, p.latents.data, rows, count_tiles(), stages);
    return PrefetchUpcoming<kFetchWarps>(p);
  }

  if (p.indices_are_ready) LoadRun(p, exchange, rows, run_tiles);
  const Bf16* own_query =
      p.queries + (token * heads + min(first_head + warp, heads - 1)) * size_t(kKeyWidth);
  WaitForPreviousKernel();
  const HeadQuery loaded(own_query, lane);
  const float query_scale = p.query_scales ? p.query_scales[token] : 1.f;
  if (!p.indices_are_ready) LoadRun(p, exchange, rows, run_tiles);
  GatherRows<kFp8>(ring, p.latents.data, rows, warp * 4);
  CommitCopies();
  const int tiles = kOneTile ? 1 : count_tiles();

  auto sync = [] { NamedBarrierSync(1, kThreads); };
  const float scale = p.scale * kLog2E * query_scale;
  loaded.Stage<kFp8>(exchange.queries[warp], scale, lane);
  sync();
  uint32_t query[kQuarterSteps][4];
#pragma unroll
  for (int i = 0; i < kQuarterSteps; ++i) {
    const int step = i < 8 ? warp / 4 * 8 + i : kLatent / 16 + warp / 4;
    LoadMatrices(query[i], exchange.queries[lane % 16] + lane / 16 * 16 + step * 32);
  }
  WaitForCopies<0>();
  sync();

  auto run_of = [&](int head) { return (token * heads + head) * gridDim.x + blockIdx.x; };
  float output[4][4] = {};
  Softmax softmax;
#pragma unroll 1
  for (int i = 0, stage = 0, lap = 0; i < tiles; ++i) {
    const char* tile = ring + stage * kTileBytes<kFp8>;
    if (i > 0) WaitForPhase(exchange.landed + stage, lap);
    ScoreKeys<kFp8>(exchange, query, tile, scale, warp, lane);
    sync();
    softmax.Add<kFp8>(exchange, rows + i * kTileKeys, warp, lane);
    if (i == tiles - 1) {
      const float total = WarpSum(softmax.total);
      if (lane == 0 && first_head + warp < heads) {
        exchange.factors[warp] = total == 0 ? 0 : __fdividef(1, total);
        p.partials.log_sums[run_of(first_head + warp)] =
            total == 0 ? kLogZero : softmax.peak + __log2f(total);
      }
    }
    sync();
    AddValues<kFp8>(output, exchange, tile, warp, lane);
    if (i + stages < tiles) Arrive(exchange.released + stage);
    if (++stage == stages) stage = 0, lap ^= 1;
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int head = half * 8 + lane / 4;
    if (first_head + head >= heads) continue;
    Bf16* to = p.partials.outputs + size_t(run_of(first_head + head)) * kLatent;
    StoreHead<kFp8>(to + warp * kWarpColumns, output, half, exchange.factors[head], lane);
  }
}

template <bool kFp8>
cudaError_t LaunchFor(const SparseAttentionParams& p, bool overlap, cudaStream_t stream) {
  const int run_tiles = CeilDiv(CeilDiv(p.topk, kTileKeys), p.partials.splits);
  const int stages = std::min(run_tiles, kFp8 ? kMaxStages : 2);
  const size_t shared =
      sizeof(Exchange) + run_tiles * kTileKeys * sizeof(int) + stages * kTileBytes<kFp8>;
  const dim3 block(kThreads + (run_tiles > 1 ? kFetchWarps : 1) * 32);
  const dim3 grid(p.partials.splits, CeilDiv(p.partials.heads, kHeadTile), p.partials.tokens);
  const auto kernel = run_tiles > 1 ? SparseAttention<kFp8, false> : SparseAttention<kFp8, true>;
  return LaunchLink(kernel, {grid, block, shared, overlap}, stream, p, run_tiles, stages);
}

}  // namespace

cudaError_t LaunchSparseAttention(const SparseAttentionParams& p, bool overlap,
                                  cudaStream_t stream) {
  return p.latents.fp8 ? LaunchFor<true>(p, overlap, stream) : LaunchFor<false>(p, overlap, stream);
}

}  // namespace glm::attention
