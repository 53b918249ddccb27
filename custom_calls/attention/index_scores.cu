// Indexer scores for small steps. A warp keeps one token's 32 query heads in registers, and the
// warps of a block share each page through shared memory, half a page to a warp. Blocks stride over
// a request's real pages, so the grid does not depend on the page table's width.

#include <algorithm>

#include "attention/key_pages.cuh"

namespace glm::attention {
namespace {

constexpr int kStages = 4;
constexpr int kMaxWarps = 16;
constexpr int kMaxGroup = 8;
constexpr int kWarpKeys = kPageSize / 2;
constexpr int kSteps = kIndexWidth / 16;
template <bool kFp8>
constexpr int kPageStride = kPageSize * kKeyStride<kFp8>;

// Followed by the stages, of one or two pages each.
struct Barriers {
  uint64_t landed[kStages], released[kStages];
};

struct Query {
  uint32_t fragments[2][kSteps][4];
  float weights[4];
};

// Lanes `4 * kKept` apart add up their first `2 * kKept` sums, and keep a half each.
template <int kKept>
__device__ __forceinline__ void FoldAcrossLanes(float (&sums)[8], int lane) {
  const bool upper = lane & (4 * kKept);
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    const float low = sums[i], high = sums[i + kKept];
    sums[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, 4 * kKept);
  }
}

__device__ __forceinline__ int KeyOfLane(int lane) {
  return (lane & 24) + lane % 4 * 2 + lane / 4 % 2;
}

// Scores 32 keys, and returns the score of key `KeyOfLane(lane)`.
template <bool kFp8>
__device__ __forceinline__ float ScoreKeys(const Query& query, const char* page, int lane) {
  float sums[8];
#pragma unroll
  for (int octet = 0; octet < 4; ++octet) {
    const char* row = page + (octet * 8 + lane % 8) * kKeyStride<kFp8> + lane / 8 * 16;
    float products[2][4] = {};
#pragma unroll
    for (int part = 0; part < (kFp8 ? 2 : 4); ++part) {
      uint32_t keys[4];
      LoadMatrices(keys, row + part * 64);
#pragma unroll
      for (int i = 0; i < (kFp8 ? 4 : 2); ++i) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if constexpr (kFp8) {
            MmaF16(products[half], query.fragments[half][part * 4 + i], WidenLow(keys[i]),
                   WidenHigh(keys[i]));
          } else {
            MmaBf16(products[half], query.fragments[half][part * 2 + i], keys[2 * i],
                    keys[2 * i + 1]);
          }
        }
      }
    }
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sum += query.weights[i] * fmaxf(products[i / 2][i % 2 * 2 + key], 0);
      sums[octet * 2 + key] = sum;
    }
  }
  // Eight lanes hold parts of each sum.
  FoldAcrossLanes<4>(sums, lane);
  FoldAcrossLanes<2>(sums, lane);
  FoldAcrossLanes<1>(sums, lane);
  if (!kFp8) return sums[0];
  return sums[0] * Load<float>(page + KeyOfLane(lane) * kKeyStride<kFp8> + kIndexWidth);
}

__device__ __forceinline__ void LoadQuery(Query& query, const IndexScoreParams& p, int token,
                                          int lane) {
  const uint32_t* words = p.queries + size_t(token) * (kIndexHeads * kIndexWidth / 2) + lane * 4;
#pragma unroll
  for (int i = 0; i < 2 * kSteps; ++i) {
    const uint4 loaded = Load<uint4>(words + i * 128);
    uint32_t* fragment = query.fragments[i / kSteps][i % kSteps];
    fragment[0] = loaded.x, fragment[1] = loaded.y, fragment[2] = loaded.z, fragment[3] = loaded.w;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    query.weights[i] = p.head_weights[token * kIndexHeads + i * 8 + lane / 4];
}

template <bool kFp8, int kStagePages>
__global__ void __launch_bounds__(kMaxWarps * 32, 1) IndexScores(const IndexScoreParams p) {
  LetNextKernelStart();
  constexpr int kStageBytes = kStagePages * kPageStride<kFp8>;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int member = warp / (2 * kStagePages), half_page = warp % (2 * kStagePages);
  const int first_token = blockIdx.y * p.group,
            token = min(first_token + member, p.tokens.count - 1);
  const int first_page = blockIdx.x * kStagePages, stride = gridDim.x * kStagePages;
  Barriers& barriers = *SharedMemory<Barriers>();
  char* ring = reinterpret_cast<char*>(&barriers + 1);
  InitBarriers(barriers.landed, kStages, kFp8 ? 1 : 32);
  InitBarriers(barriers.released, kStages, blockDim.x);
  FenceSharedForBulk();
  __syncthreads();

  // In every warp, lane i describes token i of the group.
  int slot = 0, pages = 0;
  if (lane < p.group && first_token + lane < p.tokens.count) {
    const int length = LengthOf(p.tokens, first_token + lane);
    slot = p.tokens.slots[first_token + lane];
    pages = length > p.topk ? CeilDiv(length, kPageSize) : 0;
  }
  unsigned waiting = __ballot_sync(kAllLanes, pages > first_page);

  // This step's keys are not cached yet, but L2 stays coherent when they land.
  const int early_page = first_page + lane / kStagePages * stride + lane % kStagePages;
  const int early_slot = __shfl_sync(kAllLanes, slot, 0);
  if (early_page < __shfl_sync(kAllLanes, pages, 0) && warp == 0 && lane < 4) {
    PrefetchL2Bulk(KeyPage<kFp8>(p.keys, PagesOf(p.tokens, early_slot)[early_page]),
                   kPageSize * kIndexRowBytes<kFp8>);
  }
  WaitForPreviousKernel();
  if (!waiting) return;
  Query query;
  LoadQuery(query, p, token, lane);
  float* scores = p.scores + size_t(token) * p.tokens.table_pages * kPageSize +
                  half_page * kWarpKeys + KeyOfLane(lane);

  // One round for each request in the group: nearly always a single round.
  for (unsigned fetched = 0, scored = 0; waiting;) {
    const int request = __shfl_sync(kAllLanes, slot, __ffs(waiting) - 1);
    const unsigned members = __ballot_sync(kAllLanes, slot == request) & waiting;
    const int wanted = members >> lane & 1 ? pages : 0;
    const int end = __reduce_max_sync(kAllLanes, wanted);
    const int own_end = __shfl_sync(kAllLanes, wanted, member) - half_page / 2;
    waiting &= ~members;

    // The first warp fetches, a page with each half of its lanes.
    const int* table = PagesOf(p.tokens, request);
    int next = first_page, next_entry = table[min(next + lane / 16, end - 1)];
    auto fetch = [&] {
      if (warp != 0 || next >= end) return;
      const unsigned stage = fetched % kStages, count = min(kStagePages, end - next);
      WaitForPhase(barriers.released + stage, (fetched++ / kStages & 1) ^ 1);
      char* to = ring + stage * kStageBytes + lane / 16 * kPageStride<kFp8>;
      if constexpr (kFp8) {
        // An FP8 page needs no padding, so it moves in one piece.
        if (lane == 0) ArriveExpecting(barriers.landed + stage, count * kPageStride<kFp8>);
        if (lane / 16 < count && lane % 16 == 0) {
          CopyBulk(to, KeyPage<kFp8>(p.keys, next_entry), kPageStride<kFp8>,
                   barriers.landed + stage);
        }
      } else {
        if (lane / 16 < count) CopyBf16Page<16>(to, KeyPage<kFp8>(p.keys, next_entry), lane % 16);
        ArriveAfterCopies(barriers.landed + stage);
      }
      __syncwarp();
      next += stride;
      next_entry = table[min(next + lane / 16, end - 1)];
    };
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) fetch();
    for (int page = first_page; page < end; page += stride, ++scored) {
      const unsigned stage = scored % kStages;
      WaitForPhase(barriers.landed + stage, scored / kStages & 1);
      if (page < own_end) {
        const char* keys = ring + stage * kStageBytes + half_page * kWarpKeys * kKeyStride<kFp8>;
        scores[page * kPageSize] = ScoreKeys<kFp8>(query, keys, lane);
      }
      ReleaseToBulk(barriers.released + stage);
      fetch();
    }
  }
}

template <bool kFp8, int kStagePages>
cudaError_t LaunchFor(const IndexScoreParams& p, bool overlap, cudaStream_t stream) {
  const int groups = CeilDiv(p.tokens.count, p.group), warps = p.group * 2 * kStagePages;
  // Enough splits to fill the device, and to spread one long request among short ones.
  constexpr int kMinSplits = 8;
  const int blocks = SmCount() * std::min(kMaxWarps / warps, kFp8 ? 2 : 1);
  const int splits =
      std::min(std::max(blocks / groups, kMinSplits), CeilDiv(p.tokens.table_pages, kStagePages));
  const size_t shared = sizeof(Barriers) + kStages * kStagePages * kPageStride<kFp8>;
  return LaunchLink(IndexScores<kFp8, kStagePages>,
                    {dim3(splits, groups), dim3(warps * 32), shared, overlap}, stream, p);
}

}  // namespace

cudaError_t LaunchIndexScores(const IndexScoreParams& p, bool overlap, cudaStream_t stream) {
  if (p.group < 1 || p.group > kMaxGroup) return cudaErrorInvalidValue;
  if (p.group <= kMaxGroup / 2)
    return (p.keys.fp8 ? LaunchFor<true, 2> : LaunchFor<false, 2>)(p, overlap, stream);
  return (p.keys.fp8 ? LaunchFor<true, 1> : LaunchFor<false, 1>)(p, overlap, stream);
}

cudaError_t LaunchSelect(ScoreLauncher* score, const IndexScoreParams& all, int rows,
                         int* topk_indices, bool overlap, cudaStream_t stream) {
  rows = std::min(rows, kMaxScoredTokens);
  for (int first = 0; first < all.tokens.count; first += rows) {
    IndexScoreParams p = all;
    p.tokens.count = std::min(rows, all.tokens.count - first);
    p.tokens.positions += first, p.tokens.slots += first;
    p.queries += size_t(first) * (kIndexHeads * kIndexWidth / 2);
    p.head_weights += first * kIndexHeads;
    if (!topk_indices) p.scores += size_t(first) * p.tokens.table_pages * kPageSize;
    if (const cudaError_t status = score(p, overlap || first > 0, stream)) return status;
    if (!topk_indices) continue;
    const TopKParams selecting = {p.tokens, p.topk, p.scores,
                                  topk_indices + size_t(first) * p.topk};
    if (const cudaError_t status = LaunchTopK(selecting, true, stream)) return status;
  }
  return cudaSuccess;
}

}  // namespace glm::attention
