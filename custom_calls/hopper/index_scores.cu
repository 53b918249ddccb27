// Indexer scores on wgmma. A product is a page of 64 keys, from registers, times the 128
// query heads of four tokens, from shared memory. The heads are ordered so that a thread gets all
// 32 of one token, and sums them without a shuffle.
//
// One warpgroup fetches pages, and the tensor cores work for one of three others while two sum. In
// prefill each of those scores every page for its own tokens. In decode they take pages in turn.

#include "attention/key_pages.cuh"
#include "attention/score_runs.cuh"
#include "common/panels.cuh"
#include "hopper/index_scores.h"
#include "hopper/wgmma.cuh"

namespace glm::hopper {
namespace {

using namespace attention;

constexpr int kConsumers = 3;
constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
constexpr int kTileTokens = 4;
// A panel has a row for each of a tile's heads.
constexpr int kPanelBytes = kTileTokens * kIndexHeads * kPanelRowBytes;
// A head's largest magnitude arrives between 1/2 and 1. This moves it to the top of E4M3's range.
constexpr float kQueryGain = 256;

template <bool kFp8Keys, bool kSmallStep>
struct ScoreMode {
  static constexpr bool kFp8 = kFp8Keys, kDecode = kSmallStep;
  // Decode is bound by memory, so it widens FP8 keys and leaves the queries in half precision.
  static constexpr bool kRounds = kFp8 && !kDecode;
  // Of a consumer. Wider keys leave registers for only one tile's weights.
  static constexpr int kTiles = kRounds ? 2 : 1;
  static constexpr int kPanels = kRounds ? 1 : 2;
  static constexpr int kSteps = 4 * kPanels;
  // In decode a stage always goes to the same consumer, which so sees each of its phases.
  static constexpr int kStages = kDecode ? (kFp8 ? 3 : 2) * kConsumers : kFp8 ? 8 : 4;
  // The consumers that score each page.
  static constexpr int kReaders = kDecode ? 1 : kConsumers;
  static constexpr int kRunTokens = kReaders * kTiles * kTileTokens;
  // Readers take a run's tiles in turn, and the busiest sets the pace.
  __device__ static int PageCost(int tokens) { return CeilDiv(tokens, kReaders * kTileTokens); }
};

template <typename Mode>
struct Shared {
  char queries[Mode::kReaders][Mode::kTiles][Mode::kPanels][kPanelBytes];
  KeyRing<Mode::kFp8, Mode::kStages> ring;
  ScoreRuns<Mode> runs;
};

template <typename Mode>
__device__ __forceinline__ void FetchKeys(Shared<Mode>& shared, const IndexScoreParams& p) {
  const int thread = threadIdx.x % kWarpgroup;
  if (Mode::kFp8 && thread >= 32) return;
  unsigned fetched = 0;
  shared.runs.ForEach([&](const ScoreRun& run) {
    const int* table = PagesOf(p.tokens, run.slot);
    for (int first = run.first_page; first < run.end_page; first += 32) {
      const int entries = table[min(first + thread % 32, run.end_page - 1)];
#pragma unroll 1
      for (int i = 0; i < min(run.end_page - first, 32); ++i) {
        const char* page = KeyPage<Mode::kFp8>(p.keys, __shfl_sync(kAllLanes, entries, i));
        shared.ring.template Fetch<kWarpgroup>(fetched++, page, thread);
      }
    }
  });
  if constexpr (!Mode::kFp8) CommitCopies(), WaitForCopies<0>();
}

__device__ __forceinline__ uint32_t RoundToE4m3(uint32_t halves) {
  const __half2 scaled = BitCast<__half2>(halves) * __float2half2_rn(kQueryGain);
  return __nv_cvt_halfraw2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3);
}

// Warp w of a consumer writes head h of token w to row 8 (h / 2) + 2 w + h % 2 of a tile.
// IndexQueryWord has the order in which the heads arrive.
template <typename Mode>
__device__ __forceinline__ void StageQuery(char* tile, const uint32_t* query) {
  const int lane = Opaque(threadIdx.x % 32), row = threadIdx.x / 32 % 4 * 2 + lane / 4 % 2;
  const auto store = [&](int head, int chunk, uint32_t word) {
    char* to = tile + chunk / 8 * kPanelBytes + (head / 2 * 8 + row) * kPanelRowBytes;
    Store(to + (chunk % 8 ^ row) * 16 + lane % 4 * 4, word);
  };
  // Lanes take the fragments in different orders, which spreads their stores over the banks.
  const int twist = Mode::kRounds ? lane / 8 * 2 : lane / 8;
  uint4 fragments[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) fragments[i] = Load<uint4>(query + (i ^ twist) * 128 + lane * 4);
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const uint4& fragment = fragments[i / 2];
    const int head = i / 16 * 16 + i % 2 * 8 + lane / 4, step = i / 2 % 8 ^ twist;
    const uint32_t low = i % 2 ? fragment.y : fragment.x, high = i % 2 ? fragment.w : fragment.z;
    if constexpr (Mode::kRounds) {
      store(head, step, RoundToE4m3(low) | RoundToE4m3(high) << 16);
    } else {
      store(head, 2 * step, low), store(head, 2 * step + 1, high);
    }
  }
}

template <typename Mode>
__device__ __forceinline__ void LoadWeights(float (&weights)[kIndexHeads], const float* from) {
  constexpr float kFactor = Mode::kRounds ? 0.5f / kQueryGain : 0.5f;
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

template <typename Mode>
__device__ __forceinline__ void LoadKeys(uint32_t (&keys)[Mode::kSteps][4], const char* row) {
  constexpr bool kWidens = Mode::kFp8 && !Mode::kRounds;
#pragma unroll
  for (int part = 0; part < (Mode::kFp8 ? 4 : 8); ++part) {
    if constexpr (kWidens) {
      uint32_t codes[4];
      LoadMatrices(codes, row + part * 32);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        keys[2 * part + i / 2][i % 2] = WidenLow(codes[i]);
        keys[2 * part + i / 2][2 + i % 2] = WidenHigh(codes[i]);
      }
    } else {
      LoadMatrices(keys[part], row + part * 32);
    }
  }
  if constexpr (kWidens) {
#pragma unroll
    for (auto& step : keys) Pin(step);
  }
}

template <typename Mode>
__device__ __forceinline__ void StartProduct(float (&products)[64],
                                             const uint32_t (&keys)[Mode::kSteps][4],
                                             uint64_t queries) {
  FenceProducts();
#pragma unroll
  for (int step = 0; step < Mode::kSteps; ++step) {
    const uint64_t heads = queries + (step / 4 * kPanelBytes + step % 4 * 32) / 16;
    if constexpr (Mode::kRounds) {
      WgmmaE4m3(products, keys[step], heads, step > 0);
    } else if constexpr (Mode::kFp8) {
      WgmmaF16(products, keys[step], heads, step > 0);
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

template <typename Mode>
__device__ __forceinline__ void ScoreKeys(Shared<Mode>& shared, const IndexScoreParams& p,
                                          int consumer) {
  constexpr int kTiles = Mode::kTiles, kTileStride = Mode::kReaders * kTileTokens;
  const int reader = Mode::kDecode ? 0 : consumer;
  // Of the consumers that share queries.
  auto sync = [&] { NamedBarrierSync(1 + reader, kConsumers / Mode::kReaders * kWarpgroup); };
  const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  const int first_key = warp * 16 + lane / 4 * 2, first_member = reader * kTileTokens;
  const int fragment_offset =
      Opaque((warp * 16 + KeyOfRow(lane % 16)) * kKeyStride<Mode::kFp8> + lane / 16 * 16);
  const int scale_offset = Opaque(first_key * kKeyStride<Mode::kFp8> + kIndexWidth);
  const uint64_t queries = Descriptor(SharedAddress(shared.queries[reader]), 0, 8 * kPanelRowBytes);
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
    sync();
#pragma unroll 1
    for (int tile = 0; tile < tiles && reader == consumer; ++tile) {
      const size_t token = run.Token(first_member + tile * kTileStride + warp);
      StageQuery<Mode>(shared.queries[consumer][tile][0],
                       p.queries + token * (kIndexHeads * kIndexWidth / 2));
    }
    FenceSharedForBulk();
    float weights[kTiles][kIndexHeads];
    int own_ends[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int member = first_member + tile * kTileStride + lane % 4;
      LoadWeights<Mode>(weights[tile], p.head_weights + run.Token(member) * kIndexHeads);
      own_ends[tile] = shared.runs.PagesOf(run, member);
    }
    sync();

    float* scores = p.scores + run.Token(first_member + lane % 4) * row_size + first_key;
#pragma unroll 1
    for (int page = run.first_page; page < run.end_page; ++page, ++turn) {
      if (Mode::kDecode && turn % kConsumers != consumer) continue;
      const char* rows = shared.ring.Wait(turn);
      uint32_t keys[Mode::kSteps][4];
      LoadKeys<Mode>(keys, rows + fragment_offset);
      float2 scales = {1, 1};
      if constexpr (Mode::kFp8) {
        scales.x = Load<float>(rows + scale_offset);
        scales.y = Load<float>(rows + scale_offset + kKeyStride<Mode::kFp8>);
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        if (tile > 0 && tile >= tiles) break;
        float products[64];
        StartProduct<Mode>(products, keys, queries + tile * sizeof shared.queries[0][0] / 16);
        if (tile == 0) shared.ring.Release(turn);
        const float2 sums = SumHeads(products, weights[tile], lane);
        // A streaming store leaves L2 to the keys, which other blocks read too.
        float* to = scores + tile * kTileStride * row_size + page * kPageSize;
        const float2 pair = {sums.x * scales.x, sums.y * scales.y};
        if (page >= own_ends[tile]) continue;
        Mode::kDecode ? Store(to, pair) : __stcs(reinterpret_cast<float2*>(to), pair);
      }
    }
  });
}

template <typename Mode>
__global__ void __launch_bounds__(kThreads, 1) IndexScoresWgmma(const IndexScoreParams p) {
  LetNextKernelStart();
  auto& shared = *SharedMemory<Shared<Mode>>();
  shared.ring.Init(kWarpgroup, Mode::kReaders * kWarpgroup);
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

template <typename Mode>
cudaError_t LaunchFor(const IndexScoreParams& p, bool overlap, cudaStream_t stream) {
  if (p.tokens.count > kMaxScoredTokens) return cudaErrorInvalidValue;
  const size_t shared = sizeof(Shared<Mode>);
  return LaunchLink(IndexScoresWgmma<Mode>, {dim3(SmCount()), dim3(kThreads), shared, overlap},
                    stream, p);
}

cudaError_t LaunchDecodeScores(const IndexScoreParams& p, bool overlap, cudaStream_t stream) {
  return p.keys.fp8 ? LaunchFor<ScoreMode<true, true>>(p, overlap, stream)
                    : LaunchFor<ScoreMode<false, true>>(p, overlap, stream);
}

const bool registered = (hopper_decode_scores = LaunchDecodeScores);

}  // namespace

cudaError_t LaunchIndexScores(const IndexScoreParams& p, bool overlap, cudaStream_t stream) {
  return p.keys.fp8 ? LaunchFor<ScoreMode<true, false>>(p, overlap, stream)
                    : LaunchFor<ScoreMode<false, false>>(p, overlap, stream);
}

}  // namespace glm::hopper
