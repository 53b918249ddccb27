// Prefill's indexer scores on wgmma. A product is a page of 64 keys, from registers, times the 128
// query heads of four tokens, from shared memory. The heads are ordered so that a thread gets all
// 32 of one token, and sums them without a shuffle.
//
// One warpgroup fetches pages. Three others each score every page for their own tokens, so that the
// tensor cores work for one while the other two sum.

#include "attention/key_pages.cuh"
#include "attention/score_runs.cuh"
#include "hopper/index_scores.h"
#include "hopper/wgmma.cuh"

namespace glm::hopper {
namespace {

using namespace attention;

constexpr int kConsumers = 3;
constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
constexpr int kTileTokens = 4;
// A panel is 128 bytes of each of a tile's heads, swizzled.
constexpr int kPanelRow = 128;
constexpr int kPanelBytes = kTileTokens * kIndexHeads * kPanelRow;
constexpr int kPanelAlignment = 8 * kPanelRow;
// A head's largest magnitude arrives between 1/2 and 1. This moves it to the top of E4M3's range.
constexpr float kQueryGain = 256;

template <bool kFp8>
struct Shape {
  // Of a consumer. A BF16 page leaves registers for only one tile's weights.
  static constexpr int kTiles = kFp8 ? 2 : 1;
  static constexpr int kPanels = kFp8 ? 1 : 2;
  static constexpr int kSteps = 4 * kPanels;
  static constexpr int kStages = kFp8 ? 8 : 4;
  static constexpr int kRunTokens = kConsumers * kTiles * kTileTokens;
  // Consumers take a run's tiles in turn, and the busiest sets the pace.
  __device__ static int PageCost(int tokens) { return CeilDiv(tokens, kConsumers * kTileTokens); }
};

template <bool kFp8>
struct Shared {
  char queries[kConsumers][Shape<kFp8>::kTiles][Shape<kFp8>::kPanels][kPanelBytes];
  KeyRing<kFp8, Shape<kFp8>::kStages> ring;
  ScoreRuns<Shape<kFp8>> runs;
};

template <bool kFp8>
__device__ __forceinline__ void FetchKeys(Shared<kFp8>& shared, const IndexScoreParams& p) {
  const int thread = threadIdx.x % kWarpgroup;
  if (kFp8 && thread >= 32) return;
  unsigned fetched = 0;
  shared.runs.ForEach([&](const ScoreRun& run) {
    const int* table = PagesOf(p.tokens, run.slot);
    for (int first = run.first_page; first < run.end_page; first += 32) {
      const int entries = table[min(first + thread % 32, run.end_page - 1)];
#pragma unroll 1
      for (int i = 0; i < min(run.end_page - first, 32); ++i) {
        const char* page = KeyPage<kFp8>(p.keys, __shfl_sync(kAllLanes, entries, i));
        shared.ring.template Fetch<kWarpgroup>(fetched++, page, thread);
      }
    }
  });
  if constexpr (!kFp8) CommitCopies(), WaitForCopies<0>();
}

// Hides where a value came from. The compiler would derive it again at every page, or keep all
// that follows from it in registers between runs.
__device__ __forceinline__ int Opaque(int value) {
  return __shfl_sync(kAllLanes, value, threadIdx.x % 32);
}

__device__ __forceinline__ uint32_t RoundToE4m3(uint32_t halves) {
  const __half2 scaled = BitCast<__half2>(halves) * __float2half2_rn(kQueryGain);
  return __nv_cvt_halfraw2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3);
}

// Warp w of a consumer writes head h of token w to row 8 (h / 2) + 2 w + h % 2 of a tile.
// IndexQueryWord has the order in which the heads arrive.
template <bool kFp8>
__device__ __forceinline__ void StageQuery(char* tile, const uint32_t* query) {
  const int lane = Opaque(threadIdx.x % 32), row = threadIdx.x / 32 % 4 * 2 + lane / 4 % 2;
  const auto store = [&](int head, int chunk, uint32_t word) {
    char* to = tile + chunk / 8 * kPanelBytes + (head / 2 * 8 + row) * kPanelRow;
    Store(to + (chunk % 8 ^ row) * 16 + lane % 4 * 4, word);
  };
  // Lanes take the fragments in different orders, which spreads their stores over the banks.
  const int twist = kFp8 ? lane / 8 * 2 : lane / 8;
  uint4 fragments[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) fragments[i] = Load<uint4>(query + (i ^ twist) * 128 + lane * 4);
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const uint4& fragment = fragments[i / 2];
    const int head = i / 16 * 16 + i % 2 * 8 + lane / 4, step = i / 2 % 8 ^ twist;
    const uint32_t low = i % 2 ? fragment.y : fragment.x, high = i % 2 ? fragment.w : fragment.z;
    if constexpr (kFp8) {
      store(head, step, RoundToE4m3(low) | RoundToE4m3(high) << 16);
    } else {
      store(head, 2 * step, low), store(head, 2 * step + 1, high);
    }
  }
}

template <bool kFp8>
__device__ __forceinline__ void LoadWeights(float (&weights)[kIndexHeads], const float* from) {
  constexpr float kFactor = kFp8 ? 0.5f / kQueryGain : 0.5f;
#pragma unroll
  for (int i = 0; i < kIndexHeads; i += 4) {
    const float4 four = Load<float4>(from + i);
    weights[i] = four.x * kFactor, weights[i + 1] = four.y * kFactor;
    weights[i + 2] = four.z * kFactor, weights[i + 3] = four.w * kFactor;
  }
  Pin(weights);
}

// A thread's two rows of a product, eight apart, are adjacent keys, so it stores them at once.
// In the upper half of a warp they trade places, which keeps ldmatrix free of bank conflicts.
__device__ __forceinline__ int KeyOfRow(int row) { return row % 8 * 2 + (row / 8 ^ row / 4 % 2); }

template <bool kFp8>
__device__ __forceinline__ void StartProduct(float (&products)[64],
                                             const uint32_t (&keys)[Shape<kFp8>::kSteps][4],
                                             uint64_t queries) {
  FenceProducts();
#pragma unroll
  for (int step = 0; step < Shape<kFp8>::kSteps; ++step) {
    const uint64_t heads = queries + (step / 4 * kPanelBytes + step % 4 * 32) / 16;
    if constexpr (kFp8) {
      WgmmaE4m3(products, keys[step], heads, step > 0);
    } else {
      WgmmaBf16(products, keys[step], heads, step > 0);
    }
  }
  CommitProducts();
}

// The scores of a thread's two keys, in order of position, but for their scales.
__device__ __forceinline__ float2 SumHeads(float (&products)[64],
                                           const float (&weights)[kIndexHeads], int lane) {
  WaitForProducts<0>();
  Pin(products);
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < 64; ++i) sums[i % 4] += weights[i / 4 * 2 + i % 2] * TwiceRelu(products[i]);
  const float upper = sums[0] + sums[1], lower = sums[2] + sums[3];
  return lane < 16 ? float2{upper, lower} : float2{lower, upper};
}

template <bool kFp8>
__device__ __forceinline__ void ScoreKeys(Shared<kFp8>& shared, const IndexScoreParams& p,
                                          int consumer) {
  constexpr int kTiles = Shape<kFp8>::kTiles, kTileStride = kConsumers * kTileTokens;
  const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  const int first_key = warp * 16 + lane / 4 * 2, first_member = consumer * kTileTokens;
  const int fragment_offset =
      Opaque((warp * 16 + KeyOfRow(lane % 16)) * kKeyStride<kFp8> + lane / 16 * 16);
  const int scale_offset = Opaque(first_key * kKeyStride<kFp8> + kIndexWidth);
  const uint64_t queries = Descriptor(SharedAddress(shared.queries[consumer]), 0, 8 * kPanelRow);
  const size_t row_size = size_t(p.tokens.table_pages) * kPageSize;
  unsigned turn = 0;
  shared.runs.ForEach([&](const ScoreRun& run) {
    const int tiles = CeilDiv(run.tokens - first_member, kTileStride);
    if (tiles == 0) {
      for (int page = run.first_page; page < run.end_page; ++page, ++turn) {
        shared.ring.Wait(turn);
        shared.ring.Release(turn);
      }
      return;
    }

    // The other warps' products may still be reading the last run's queries.
    NamedBarrierSync(1 + consumer, kWarpgroup);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      const size_t token = run.Token(first_member + tile * kTileStride + warp);
      StageQuery<kFp8>(shared.queries[consumer][tile][0],
                       p.queries + token * (kIndexHeads * kIndexWidth / 2));
    }
    FenceSharedForBulk();
    float weights[kTiles][kIndexHeads];
    int own_ends[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int member = first_member + tile * kTileStride + lane % 4;
      LoadWeights<kFp8>(weights[tile], p.head_weights + run.Token(member) * kIndexHeads);
      own_ends[tile] = shared.runs.PagesOf(run, member);
    }
    NamedBarrierSync(1 + consumer, kWarpgroup);

    float* scores = p.scores + run.Token(first_member + lane % 4) * row_size + first_key;
#pragma unroll 1
    for (int page = run.first_page; page < run.end_page; ++page, ++turn) {
      const char* rows = shared.ring.Wait(turn);
      uint32_t keys[Shape<kFp8>::kSteps][4];
#pragma unroll
      for (int step = 0; step < Shape<kFp8>::kSteps; ++step) {
        LoadMatrices(keys[step], rows + fragment_offset + step * 32);
      }
      float2 scales = {1, 1};
      if constexpr (kFp8) {
        scales.x = Load<float>(rows + scale_offset);
        scales.y = Load<float>(rows + scale_offset + kKeyStride<kFp8>);
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        if (tile > 0 && tile >= tiles) break;
        float products[64];
        StartProduct<kFp8>(products, keys, queries + tile * sizeof shared.queries[0][0] / 16);
        if (tile == 0) shared.ring.Release(turn);
        const float2 sums = SumHeads(products, weights[tile], lane);
        // A streaming store leaves L2 to the keys, which other blocks read too.
        float* to = scores + tile * kTileStride * row_size + page * kPageSize;
        if (page < own_ends[tile]) {
          __stcs(reinterpret_cast<float2*>(to), {sums.x * scales.x, sums.y * scales.y});
        }
      }
    }
  });
}

template <bool kFp8>
__global__ void __launch_bounds__(kThreads, 1) IndexScoresWgmma(const IndexScoreParams p) {
  LetNextKernelStart();
  char* base = SharedMemory();
  auto& shared = *reinterpret_cast<Shared<kFp8>*>(base + -SharedAddress(base) % kPanelAlignment);
  shared.ring.Init(kWarpgroup, kConsumers * 4);
  shared.runs.Plan(p);
  WaitForPreviousKernel();
  // The shuffle tells the compiler that a warp takes one branch.
  const int warpgroup = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == kConsumers) {
    ShrinkRegisters<32>();
    FetchKeys(shared, p);
  } else {
    GrowRegisters<160>();
    ScoreKeys(shared, p, warpgroup);
  }
}

template <bool kFp8>
cudaError_t LaunchFor(const IndexScoreParams& p, bool overlap, cudaStream_t stream) {
  const size_t shared = sizeof(Shared<kFp8>) + kPanelAlignment;
  return LaunchLink(IndexScoresWgmma<kFp8>, {dim3(SmCount()), dim3(kThreads), shared, overlap},
                    stream, p);
}

}  // namespace

cudaError_t LaunchIndexScores(const IndexScoreParams& p, bool overlap, cudaStream_t stream) {
  if (p.tokens.count > kMaxScoredTokens) return cudaErrorInvalidValue;
  return (p.keys.fp8 ? LaunchFor<true> : LaunchFor<false>)(p, overlap, stream);
}

}  // namespace glm::hopper
