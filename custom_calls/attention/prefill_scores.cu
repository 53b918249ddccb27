// Indexer scores for prefill, on mma.sync. A warp keeps two tokens' queries in registers, so that
// each key that it loads and widens serves 64 heads. The warps of a block share the pages of a run.

#include "attention/key_pages.cuh"
#include "attention/score_runs.cuh"

namespace glm::attention {
namespace {

constexpr int kWarps = 8;
constexpr int kSteps = kIndexWidth / 16;
constexpr int kTileKeys = 16;
constexpr int kTiles = kPageSize / kTileKeys;
// A product has eight columns: four heads of each token.
constexpr int kProducts = kIndexHeads / 4;
constexpr int kStages = 8;
// Less than the ring holds, so that no warp waits for a slower one to release a stage.
constexpr int kPagesAhead = 4;

struct Shape {
  static constexpr int kRunTokens = 2 * kWarps;
  // In a short run, this many warps share a pair of tokens and divide the tiles of a page.
  __device__ static int WarpsPerPair(int tokens) { return tokens <= 4 ? 4 : tokens <= 8 ? 2 : 1; }
  __device__ static int PageCost(int tokens) { return kTiles / WarpsPerPair(tokens); }
};

template <bool kFp8>
struct Shared {
  KeyRing<kFp8, kStages> ring;
  ScoreRuns<Shape> runs;
};

// Of each four lanes, two get the sums of the first token and two those of the second.
struct Queries {
  uint32_t fragments[kProducts][kSteps][2];
  float weights[kProducts][2];
};

// Word by word, or the two registers of a fragment would not be adjacent.
__device__ __forceinline__ void LoadQueries(Queries& queries, const IndexScoreParams& p, int first,
                                            int second, int lane) {
  const uint32_t* words = p.queries + IndexQueryWord<false>(lane / 4 % 4, lane % 4) +
                          size_t(lane < 16 ? first : second) * (kIndexHeads * kIndexWidth / 2);
  const float* weights =
      p.head_weights + (lane % 4 < 2 ? first : second) * kIndexHeads + lane % 2 * 2;
#pragma unroll
  for (int i = 0; i < kProducts; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * kSteps; ++j) {
      queries.fragments[i][j / 2][j % 2] = words[IndexQueryWord<false>(4 * i, 4 * j)];
    }
    queries.weights[i][0] = weights[4 * i] / 2, queries.weights[i][1] = weights[4 * i + 1] / 2;
  }
}

__device__ __forceinline__ int KeyOfLane(int lane) { return lane / 4 + lane % 2 * 8; }

// Scores 16 keys, and returns the score of key `KeyOfLane(lane)` for the lane's token.
template <bool kFp8>
__device__ __forceinline__ float ScoreTile(const Queries& queries, const char* tile, int lane) {
  const char* row = tile + lane % 16 * kKeyStride<kFp8> + lane / 16 * 16;
  float products[kProducts][4] = {};
#pragma unroll
  for (int part = 0; part < (kFp8 ? kSteps / 2 : kSteps); ++part) {
    uint32_t keys[4];
    LoadMatrices(keys, row + part * 32);
    if constexpr (kFp8) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t upper = keys[2 * half], lower = keys[2 * half + 1];
        const uint32_t wide[4] = {WidenLow(upper), WidenLow(lower), WidenHigh(upper),
                                  WidenHigh(lower)};
#pragma unroll
        for (int i = 0; i < kProducts; ++i) {
          const uint32_t* heads = queries.fragments[i][2 * part + half];
          MmaF16(products[i], wide, heads[0], heads[1]);
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < kProducts; ++i) {
        MmaBf16(products[i], keys, queries.fragments[i][part][0], queries.fragments[i][part][1]);
      }
    }
  }
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < kProducts; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[j] += queries.weights[i][j % 2] * TwiceRelu(products[i][j]);
  }
  const float upper = sums[0] + sums[1], lower = sums[2] + sums[3];
  const float score =
      (lane % 2 ? lower : upper) + __shfl_xor_sync(kAllLanes, lane % 2 ? upper : lower, 1);
  if (!kFp8) return score;
  return score * Load<float>(tile + KeyOfLane(lane) * kKeyStride<kFp8> + kIndexWidth);
}

// Scores `kCount` tiles in a row. With no branch between them, one's sums overlap the next's
// products.
template <bool kFp8, int kCount>
__device__ __forceinline__ void ScoreTiles(const Queries& queries, const char* rows, float* to,
                                           bool stores, int lane) {
  float scores[kCount];
#pragma unroll
  for (int tile = 0; tile < kCount; ++tile) {
    scores[tile] = ScoreTile<kFp8>(queries, rows + tile * kTileKeys * kKeyStride<kFp8>, lane);
  }
  if (!stores) return;
#pragma unroll
  for (int tile = 0; tile < kCount; ++tile) to[tile * kTileKeys] = scores[tile];
}

template <bool kFp8>
__global__ void __launch_bounds__(kWarps * 32, 1) PrefillIndexScores(const IndexScoreParams p) {
  LetNextKernelStart();
  Shared<kFp8>& shared = *SharedMemory<Shared<kFp8>>();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  shared.ring.Init(kWarps * 32, kWarps * 32);
  shared.runs.Plan(p);
  WaitForPreviousKernel();

  unsigned fetched = 0, scored = 0;
  shared.runs.ForEach([&](const ScoreRun& run) {
    const int* table = PagesOf(p.tokens, run.slot);
    int next = run.first_page, next_entry = table[next];
    const auto fetch = [&] {
      if (next == run.end_page) return;
      shared.ring.template Fetch<kWarps * 32>(fetched++, KeyPage<kFp8>(p.keys, next_entry),
                                              threadIdx.x);
      next_entry = table[min(++next, run.end_page - 1)];
    };
#pragma unroll 1
    for (int i = 0; i < kPagesAhead; ++i) fetch();

    const int sharing = Shape::WarpsPerPair(run.tokens), pair = warp / sharing * 2;
    const int first_tile = pair < run.tokens ? warp % sharing : kTiles;
    Queries queries;
    LoadQueries(queries, p, run.Token(pair), run.Token(pair + 1), lane);
    const int member = pair + lane % 4 / 2, own_end = shared.runs.PagesOf(run, member);
    float* scores =
        p.scores + size_t(run.Token(member)) * p.tokens.table_pages * kPageSize + KeyOfLane(lane);
    for (int page = run.first_page; page < run.end_page; ++page, ++scored) {
      const char* rows = shared.ring.Wait(scored);
      float* to = scores + page * kPageSize;
      if (sharing == 1 && first_tile == 0) {
        ScoreTiles<kFp8, kTiles>(queries, rows, to, page < own_end, lane);
      } else {
#pragma unroll 1
        for (int tile = first_tile; tile < kTiles; tile += sharing) {
          ScoreTiles<kFp8, 1>(queries, rows + tile * kTileKeys * kKeyStride<kFp8>,
                              to + tile * kTileKeys, page < own_end, lane);
        }
      }
      shared.ring.Release(scored);
      fetch();
    }
  });
}

template <bool kFp8>
cudaError_t LaunchFor(const IndexScoreParams& p, bool overlap, cudaStream_t stream) {
  return LaunchLink(PrefillIndexScores<kFp8>,
                    {dim3(SmCount()), dim3(kWarps * 32), sizeof(Shared<kFp8>), overlap}, stream, p);
}

}  // namespace

cudaError_t LaunchPrefillScores(const IndexScoreParams& p, bool overlap, cudaStream_t stream) {
  if (p.tokens.count > kMaxScoredTokens) return cudaErrorInvalidValue;
  return (p.keys.fp8 ? LaunchFor<true> : LaunchFor<false>)(p, overlap, stream);
}

}  // namespace glm::attention
