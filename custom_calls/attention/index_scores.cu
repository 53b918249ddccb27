// Indexer scores from paged keys. A warp keeps one token's 32 query heads in registers, and the
// warps of a block share each page through shared memory. Blocks stride over a request's real
// pages, so the grid does not depend on the page table's width.

#include <algorithm>

#include "attention/device.cuh"

namespace glm::attention {
namespace {

constexpr int kStages = 3;
constexpr int kMaxGroup = 8;
constexpr int kSteps = kIndexWidth / 16;
// An odd number of 16-byte chunks keeps ldmatrix free of bank conflicts.
template <bool kFp8>
constexpr int kRowStride = kIndexRowBytes<kFp8> | 16;
template <bool kFp8>
constexpr int kStageBytes = kPageSize * kRowStride<kFp8>;

template <bool kFp8>
__device__ const char* PageAddress(const Pages& keys, int page) {
  page = min(max(page, 0), keys.rows / kPageSize - 1);
  return keys.data + size_t(page) * (kPageSize * kIndexRowBytes<kFp8>);
}

template <bool kFp8>
__device__ void CopyPage(char* stage, const char* page) {
  constexpr int kRowChunks = kIndexRowBytes<kFp8> / 16;
  for (int chunk = threadIdx.x; chunk < kPageSize * kRowChunks; chunk += blockDim.x) {
    const int padding = kFp8 ? 0 : chunk / kRowChunks;
    CopyAsync16(stage + (chunk + padding) * 16, page + chunk * 16);
  }
}

struct Query {
  uint32_t fragments[2][kSteps][4];
  float weights[4];
};

// Lanes `2 * kKept` apart add up their first `2 * kKept` sums, and keep a half each.
template <int kKept>
__device__ __forceinline__ void FoldAcrossLanes(float (&sums)[16], int lane) {
  const bool upper = lane & (2 * kKept);
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    const float low = sums[i], high = sums[i + kKept];
    sums[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, 2 * kKept);
  }
}

// The scores of keys `2 * lane` and `2 * lane + 1` of a page.
template <bool kFp8>
__device__ __forceinline__ float2 ScorePage(const Query& query, const char* page, int lane) {
  float sums[16];
#pragma unroll
  for (int octet = 0; octet < 8; ++octet) {
    const char* row = page + (octet * 8 + lane % 8) * kRowStride<kFp8> + lane / 8 * 16;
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
  FoldAcrossLanes<8>(sums, lane);
  FoldAcrossLanes<4>(sums, lane);
  FoldAcrossLanes<2>(sums, lane);
  if constexpr (kFp8) {
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      sums[key] *= Load<float>(page + (2 * lane + key) * kRowStride<kFp8> + kIndexWidth);
    }
  }
  return {sums[0], sums[1]};
}

template <bool kFp8>
__global__ void __launch_bounds__(kMaxGroup * 32, 2) IndexScores(const IndexScoreParams p) {
  STAMP(0);
  LetNextKernelStart();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first_token = blockIdx.y * p.group, token = first_token + warp;
  const int split = blockIdx.x, splits = gridDim.x;

  // In every warp, lane i describes token i of the group.
  int slot = 0, pages = 0;
  if (lane < p.group && first_token + lane < p.tokens.count) {
    const int length = LengthOf(p.tokens, first_token + lane);
    slot = p.tokens.slots[first_token + lane];
    pages = length > p.topk ? CeilDiv(length, kPageSize) : 0;
  }
  const int own_pages = __shfl_sync(kAllLanes, pages, warp);
  unsigned waiting = __ballot_sync(kAllLanes, pages > split);

  // This step's keys are not cached yet, but L2 stays coherent when they land.
  constexpr int kPrefetchedPages = 4;
  const int early_page = split + lane * splits;
  const int own_slot = __shfl_sync(kAllLanes, slot, warp);
  if (warp == 0 && lane < kPrefetchedPages && early_page < own_pages) {
    PrefetchL2Bulk(PageAddress<kFp8>(p.keys, PagesOf(p.tokens, own_slot)[early_page]),
                   kPageSize * kIndexRowBytes<kFp8>);
  }
  WaitForPreviousKernel();
  STAMP(1);

  Query query = {};
  if (own_pages > split) {
    const uint32_t* words = p.queries + size_t(token) * (kIndexHeads * kIndexWidth / 2) + lane * 4;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const uint4 loaded = Load<uint4>(words + i * 128);
      uint32_t (&fragment)[4] = query.fragments[i / kSteps][i % kSteps];
      fragment[0] = loaded.x, fragment[1] = loaded.y, fragment[2] = loaded.z,
      fragment[3] = loaded.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      query.weights[i] = p.head_weights[token * kIndexHeads + i * 8 + lane / 4];
  }
  float* scores = p.scores + size_t(token) * p.tokens.table_pages * kPageSize + 2 * lane;
  char* stages = SharedMemory();

  // One round for each request in the group: nearly always a single round.
  while (waiting) {
    const int request = __shfl_sync(kAllLanes, slot, __ffs(waiting) - 1);
    const unsigned members = __ballot_sync(kAllLanes, slot == request) & waiting;
    const int end = __reduce_max_sync(kAllLanes, members >> lane & 1 ? pages : 0);
    const int own_end = members >> warp & 1 ? own_pages : 0;
    const int* table = PagesOf(p.tokens, request);
    waiting &= ~members;

    int fetched = split, next_page = table[split];
    auto fetch = [&](int stage) {
      if (fetched < end) {
        CopyPage<kFp8>(stages + stage * kStageBytes<kFp8>, PageAddress<kFp8>(p.keys, next_page));
      }
      CommitCopies();
      fetched += splits;
      if (fetched < end) next_page = table[fetched];
    };
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage);
    for (int page = split, stage = 0; page < end; page += splits, stage = (stage + 1) % kStages) {
      WaitForCopies<kStages - 2>();
      __syncthreads();
      if (page == split) STAMP(2);
      fetch((stage + kStages - 1) % kStages);
      if (page < own_end) {
        Store(scores + page * kPageSize,
              ScorePage<kFp8>(query, stages + stage * kStageBytes<kFp8>, lane));
      }
    }
    __syncthreads();
  }
  STAMP(3);
}

}  // namespace

cudaError_t LaunchIndexScores(const IndexScoreParams& p, bool overlap, cudaStream_t stream) {
  if (p.group < 1 || p.group > kMaxGroup) return cudaErrorInvalidValue;
  const int groups = CeilDiv(p.tokens.count, p.group);
  // Enough splits to fill the device, and to spread one long request among short ones.
  constexpr int kWarpsPerSm = 16, kMinSplits = 16;
  const int blocks = SmCount() * std::min((p.splits ? p.splits : kWarpsPerSm) / p.group, 8);
  const int splits = std::min(std::max(blocks / groups, kMinSplits), p.tokens.table_pages);
  const size_t shared = kStages * (p.keys.fp8 ? kStageBytes<true> : kStageBytes<false>);
  return LaunchLink(p.keys.fp8 ? IndexScores<true> : IndexScores<false>,
                    {dim3(splits, groups), dim3(p.group * 32), shared, overlap}, stream, p);
}

}  // namespace glm::attention
