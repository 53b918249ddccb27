// Everything between the query projection and attention, in one launch. Some blocks absorb Wk into
// the queries. The others take a token each, with a warp to each small job, so that none waits.

#include <algorithm>

#include "attention/device.cuh"

namespace glm::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kSliceColumns = 64;
constexpr int kSlices = kLatent / kSliceColumns;
constexpr int kSliceStride = kSliceColumns + 8;
// A block's tokens at a time, if a warp takes `kOctets` x 8 of them by `kOctets` x 32 columns.
template <int kOctets>
constexpr int kTokenTile = 32 * kOctets * kOctets;
constexpr int kMaxTokenGroups = 8;

// Turns the pair that a lane holds.
struct Rotation {
  float sine, cosine;

  __device__ Rotation(const PrepareParams& p, int token, int lane) {
    // In float32 this product would be off by up to 0.03 radians at position 1,000,000.
    const double turns = p.turns[lane] * p.tokens.positions[token];
    sincospif(2 * float(turns - rint(turns)), &sine, &cosine);
  }
  __device__ float2 operator()(float2 v) const {
    return {v.x * cosine - v.y * sine, v.y * cosine + v.x * sine};
  }
};

// The least power of two that brings the warp's largest magnitude within `limit`.
template <int kPairs>
__device__ float WarpScale(const float2 (&pairs)[kPairs], float limit) {
  float largest = 0x1p-40f;
#pragma unroll
  for (const float2& pair : pairs) largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
  largest = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest)));
  return __uint_as_float((__float_as_uint(largest * (1 / limit)) + 0x007fffffu) & 0x7f800000u);
}

__device__ float InversePowerOfTwo(float power) {
  return __uint_as_float(0x7f000000u - __float_as_uint(power));
}

// Here and below, a lane holds pairs `lane`, `lane + 32`, ... of a vector.
template <int kPairs>
__device__ void LoadPairs(float2 (&pairs)[kPairs], const Bf16* vector, int lane) {
#pragma unroll
  for (int i = 0; i < kPairs; ++i)
    pairs[i] = UnpackBf16(LoadFresh<uint32_t>(vector + i * 64 + lane * 2));
}

template <int kPairs>
__device__ void LoadPairs(float2 (&pairs)[kPairs], const float* vector, int lane) {
#pragma unroll
  for (int i = 0; i < kPairs; ++i) pairs[i] = Load<float2>(vector + i * 64 + lane * 2);
}

template <int kPairs>
__device__ float InverseRms(const float2 (&pairs)[kPairs], float eps) {
  float squares = 0;
#pragma unroll
  for (const float2& pair : pairs) squares += pair.x * pair.x + pair.y * pair.y;
  return rsqrtf(WarpSum(squares) / (kPairs * 64) + eps);
}

template <bool kFp8, int kPairs>
__device__ void StoreCacheRow(char* row, const float2 (&pairs)[kPairs], int lane) {
  if constexpr (kFp8) {
    const float scale = WarpScale(pairs, 448.f), inverse = InversePowerOfTwo(scale);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 scaled = {pairs[i].x * inverse, pairs[i].y * inverse};
      Store(row + i * 64 + lane * 2, __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3));
    }
    if (lane == 0) Store(row + kPairs * 64, make_float4(scale, 0, 0, 0));
  } else {
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      Store(row + i * 128 + lane * 4, PackBf16(pairs[i].x, pairs[i].y));
  }
}

template <bool kFp8>
__device__ void CacheLatent(const PrepareParams& p, const Bf16* down, int row, Rotation rotate,
                            int lane) {
  float2 latent[kLatent / 64], gain[kLatent / 64], rotary[1];
  LoadPairs(gain, p.norms, lane);
  LoadPairs(latent, down, lane);
  LoadPairs(rotary, down + kLatent, lane);
  const float factor = InverseRms(latent, p.eps);
#pragma unroll
  for (int i = 0; i < kLatent / 64; ++i) {
    latent[i] = {latent[i].x * factor * gain[i].x, latent[i].y * factor * gain[i].y};
  }
  char* stored = p.latents.data + size_t(row) * kLatentRowBytes<kFp8>;
  StoreCacheRow<kFp8>(stored, latent, lane);
  rotary[0] = rotate(rotary[0]);
  StoreCacheRow<false>(stored + kLatentRowBytes<kFp8> - 2 * kRotary, rotary, lane);
}

template <bool kFp8>
__device__ void CacheIndexKey(const PrepareParams& p, const Bf16* down, int row, Rotation rotate,
                              int lane) {
  float2 key[2], gain[2], bias[2];
  LoadPairs(gain, p.norms + kLatent, lane);
  LoadPairs(bias, p.norms + kLatent + kIndexWidth, lane);
  LoadPairs(key, down, lane);
  const float mean = WarpSum(key[0].x + key[0].y + key[1].x + key[1].y) / kIndexWidth;
#pragma unroll
  for (float2& pair : key) pair = {pair.x - mean, pair.y - mean};
  const float factor = InverseRms(key, p.index_eps);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    key[i] = {key[i].x * factor * gain[i].x + bias[i].x, key[i].y * factor * gain[i].y + bias[i].y};
  }
  key[0] = rotate(key[0]);
  StoreCacheRow<kFp8>(p.index_keys + size_t(row) * kIndexRowBytes<kFp8>, key, lane);
}

__device__ void MeasureQueryNorm(const PrepareParams& p, const Bf16* down, int token, int lane) {
  constexpr int kBatch = 8;
  float squares = 0;
  for (int first = lane * 8; first < p.query_rank; first += kBatch * 256) {
    uint4 chunks[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * 256 < p.query_rank) chunks[i] = LoadFresh<uint4>(down + first + i * 256);
    }
#pragma unroll
    for (const uint4& chunk : chunks) {
      const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
      for (uint32_t word : words) {
        const float2 pair = UnpackBf16(word);
        squares += pair.x * pair.x + pair.y * pair.y;
      }
    }
  }
  squares = WarpSum(squares);
  if (lane == 0) p.query_scales[token] = rsqrtf(squares / p.query_rank + p.eps);
}

__device__ void RotateQueries(const PrepareParams& p, int token, int quarter, Rotation rotate,
                              int lane) {
  constexpr int kBatch = 4;
  const Bf16* from = p.queries + size_t(token) * p.query_stride + p.nope + lane * 2;
  Bf16* to = p.absorbed + size_t(token) * p.heads * kKeyWidth + kLatent + lane * 2;
  WaitForPreviousKernel();
#pragma unroll 1
  for (int first = quarter * kBatch; first < p.heads; first += 4 * kBatch) {
    uint32_t pairs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      pairs[i] = Load<uint32_t>(from + min(first + i, p.heads - 1) * (p.nope + kRotary));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float2 turned = rotate(UnpackBf16(pairs[i]));
      if (first + i < p.heads) Store(to + (first + i) * kKeyWidth, PackBf16(turned.x, turned.y));
    }
  }
}

// Takes four heads. The query norm's factor is left out: it changes no token's ranking.
template <bool kFp8>
__device__ void RotateIndexQueries(const PrepareParams& p, const Bf16* head_weights, int token,
                                   int first_head, Rotation rotate, int lane) {
  const Bf16* from = p.queries + size_t(token) * p.query_stride + p.heads * (p.nope + kRotary);
  uint32_t* to = p.index_queries + size_t(token) * (kIndexHeads * kIndexWidth / 2);
  float weight = UnpackBf16(LoadFresh<uint16_t>(head_weights + first_head + lane % 4)).x;
  WaitForPreviousKernel();
  float2 heads[4][2];
#pragma unroll
  for (int i = 0; i < 4; ++i) LoadPairs(heads[i], from + (first_head + i) * kIndexWidth, lane);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    heads[i][0] = rotate(heads[i][0]);
    // Moving a head's size into its weight keeps the query within half precision's range.
    const float scale = WarpScale(heads[i], 1.f), inverse = InversePowerOfTwo(scale);
    if (lane == i) weight *= scale;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      to[IndexQueryWord<kFp8>(first_head + i, j * 32 + lane)] =
          PackOperands<kFp8>(heads[i][j].x * inverse, heads[i][j].y * inverse);
    }
  }
  if (lane < 4) p.head_weights[token * kIndexHeads + first_head + lane] = weight;
}

template <bool kFp8>
__device__ void PrepareToken(const PrepareParams& p, int token, bool index_queries) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Bf16* down = p.down + size_t(token) * p.down_stride;
  const Bf16* index_inputs = down + p.query_rank + kKeyWidth;
  const Rotation rotate(p, token, lane);
  const int row = p.tokens.slot_mapping[token];
  const bool writes = row >= 0 && row < p.latents.rows;
  if (index_queries) {
    RotateIndexQueries<kFp8>(p, index_inputs + kIndexWidth, token, warp * 4, rotate, lane);
  } else if (warp < 4) {
    RotateQueries(p, token, warp, rotate, lane);
  } else if (warp == 4) {
    MeasureQueryNorm(p, down, token, lane);
  } else if (warp == 5 && writes) {
    CacheLatent<kFp8>(p, down + p.query_rank, row, rotate, lane);
  } else if (warp == 6 && writes && p.index_keys) {
    CacheIndexKey<kFp8>(p, index_inputs, row, rotate, lane);
  }
}

// A block multiplies by 64 columns of one head's Wk.
template <int kOctets>
__device__ void AbsorbKeyWeights(const PrepareParams& p, int block, int token_groups) {
  constexpr int kMaxParts = kMaxHeadWidth / 32, kTiles = 2 * kOctets, kSharers = 2 / kOctets;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int column = block % kSlices * kSliceColumns, head = block / kSlices % p.heads;
  Bf16* weights = SharedMemory<Bf16>();

  // Each 32 rows are reordered, so that a lane's eight adjacent query values meet the right ones.
  const int row = threadIdx.x / 8, offset = threadIdx.x % 8 * 8;
  const int place = row % 8 / 2 * 8 + row / 8 * 2 + row % 2;
  const Bf16* key_up = p.kv_up + head * (p.nope + p.value_width) * kLatent + column + offset;
  for (int k = 0; k < p.nope; k += 32) {
    StreamAsync16(weights + (k + place) * kSliceStride + offset,
                  key_up + min(k + row, p.nope - 1) * kLatent, k + row < p.nope);
  }
  CommitCopies();

  const int own_column = warp % kSharers * kTiles * 16;
  const Bf16* fragments =
      weights + (lane / 16 * 8 + lane % 8) * kSliceStride + own_column + lane / 8 % 2 * 8;
  const Bf16* queries = p.queries + head * (p.nope + kRotary) + lane % 4 * 8;
  Bf16* to = p.absorbed + head * kKeyWidth + column + own_column + lane % 4 * 2;
  int first = block / (kSlices * p.heads) * kTokenTile<kOctets>;
  WaitForPreviousKernel();
#pragma unroll 1
  for (; first < p.tokens.count; first += token_groups * kTokenTile<kOctets>) {
    const int own_first = first + warp / kSharers * 8 * kOctets;
    const size_t token = own_first + lane / 4;
    uint4 x[kMaxParts][kOctets] = {};
#pragma unroll
    for (int i = 0; i < kMaxParts * kOctets; ++i) {
      const int part = i / kOctets, octet = i % kOctets;
      if (token + 8 * octet < p.tokens.count && part * 32 + lane % 4 * 8 < p.nope)
        x[part][octet] = Load<uint4>(queries + (token + 8 * octet) * p.query_stride + part * 32);
    }
    // Only now, so that a block that starts late makes one trip to memory for both.
    WaitForCopies<0>();
    __syncthreads();
    if (own_first >= p.tokens.count) continue;
    float sums[kOctets][kTiles][4] = {};
#pragma unroll
    for (int part = 0; part < kMaxParts; ++part) {
      if (part * 32 >= p.nope) break;
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const int half = i / kTiles, tile = i % kTiles;
        uint32_t a[4];
        LoadMatricesTransposed(a, fragments + (part * 32 + half * 16) * kSliceStride + tile * 16);
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          const uint4& b = x[part][octet];
          MmaBf16(sums[octet][tile], a, half ? b.z : b.x, half ? b.w : b.y);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kOctets * 2 * kTiles; ++i) {
      const int octet = i / (2 * kTiles), eighth = i % (2 * kTiles);
      const float* sum = sums[octet][eighth / 2] + eighth % 2 * 2;
      const uint32_t pair = TransposeMatrix(PackBf16(sum[0], sum[1]));
      if (token + 8 * octet < p.tokens.count)
        Store(to + (token + 8 * octet) * p.heads * kKeyWidth + eighth * 8, pair);
    }
  }
}

template <bool kFp8, int kOctets>
__global__ void __launch_bounds__(kThreads, 4 / kOctets)
    PrepareAttention(const __grid_constant__ PrepareParams p, int token_blocks, int token_groups) {
  LetNextKernelStart();
  // Where not all blocks fit at once, the long ones go first.
  const int block = kOctets > 1 ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  if (block < token_blocks) {
    PrepareToken<kFp8>(p, block % p.tokens.count, block >= p.tokens.count);
  } else {
    AbsorbKeyWeights<kOctets>(p, block - token_blocks, token_groups);
  }
}

template <int kOctets>
cudaError_t LaunchFor(const PrepareParams& p, bool overlap, cudaStream_t stream) {
  const int token_blocks = p.tokens.count * (p.index_keys ? 2 : 1);
  const int token_groups = std::min(CeilDiv(p.tokens.count, kTokenTile<kOctets>), kMaxTokenGroups);
  const size_t shared = RoundUp(p.nope, 32) * kSliceStride * sizeof(Bf16);
  const dim3 grid(token_blocks + token_groups * p.heads * kSlices);
  return LaunchLink(
      p.latents.fp8 ? PrepareAttention<true, kOctets> : PrepareAttention<false, kOctets>,
      {grid, dim3(kThreads), shared, overlap}, stream, p, token_blocks, token_groups);
}

}  // namespace

cudaError_t LaunchPrepare(const PrepareParams& p, bool overlap, cudaStream_t stream) {
  // Larger blocks bring a full decode batch into one wave. Prefill needs more blocks in flight.
  const bool is_full_batch = p.tokens.count > kTokenTile<2> / 2 && p.tokens.count <= kTokenTile<2>;
  return (is_full_batch ? LaunchFor<2> : LaunchFor<1>)(p, overlap, stream);
}

}  // namespace glm::attention
