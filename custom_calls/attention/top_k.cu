// Exact top-k, one cluster of blocks to a token and one run of the row to a block.
//
// 1. A sample of the row gives a floor that about 5,000 scores pass.
// 2. Each block reads its run once, and lists the scores above the floor in order of position.
// 3. Histograms of the lists narrow the range that holds the k-th score, until it splits no bin.
// 4. Each block writes its winners, still in order: every run and every rank gets the same result.
//
// The sample decides only the speed. A block whose list overflows reads its whole run in steps 3
// and 4, and all blocks do if fewer than k scores pass. So ties and crowded bins lose no winner.

#include <cfloat>

#include "attention/device.cuh"

namespace glm::attention {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;
constexpr int kMaxCluster = 8;

// One score in 128 is sampled, so about 16 samples are among the best 2048. The floor is the 30th
// best of 64 groups' maxima. Ties apart, it is then too high for about one row in 50,000.
constexpr int kSampleBits = 7;
constexpr int kGroups = 64;
constexpr int kFloorRank = 29;
// Five standard deviations above the number of scores that pass.
constexpr int kListSize = 10240;
static_assert(kMaxSelected == 2048);

// A thread filters up to this many adjacent float4 a tile. An odd count avoids bank conflicts.
constexpr int kMaxQuads = 7;

constexpr int kBinBits = 10;
constexpr int kBins = 1 << kBinBits;

// A band is the sum of 32 bins. Other blocks read the bands, and then the bins of one.
struct Histogram {
  unsigned bins[kBins], bands[32];
};

struct Counts {
  unsigned above, inside;
};

// The bin that holds the k-th key, and how many keys lie above it and inside it.
struct Cut {
  unsigned at;
  Counts in_row, in_earlier_blocks;
};

struct alignas(16) Shared {
  float4 tiles[2][kThreads * kMaxQuads];
  float listed_scores[kListSize];
  int listed_rows[kListSize];
  // These come in pairs, because a slower warp or block may still be reading the last.
  Histogram histograms[2];
  unsigned warp_sums[2][kWarps];
  uint32_t maxima[kGroups];
  uint64_t maxima_landed, tile_landed[kWarps][2];
  uint32_t floor_key, best_sampled_key;
  Cut cut;
};

// Unsigned keys in the order of the scores. NaN ranks lowest, the zeros tie, and no key is 0.
__device__ __forceinline__ uint32_t KeyOf(float score) {
  const uint32_t bits = __float_as_uint(fmaxf(score, -FLT_MAX) + 0.f);
  return bits ^ (uint32_t(int(bits) >> 31) | 0x80000000u);
}

__device__ __forceinline__ float ScoreOf(uint32_t key) {
  return __uint_as_float(key >> 31 ? key ^ 0x80000000u : ~key);
}

struct Prefix {
  unsigned before, total;
};

// Calls with no barrier between them must differ in the parity of `turn`.
__device__ __forceinline__ Prefix BlockPrefixSum(Shared& shared, unsigned value, int turn) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const unsigned through = WarpPrefixSum(value);
  if (lane == 31) shared.warp_sums[turn % 2][warp] = through;
  __syncthreads();
  const unsigned sum = lane < kWarps ? shared.warp_sums[turn % 2][lane] : 0;
  return {__reduce_add_sync(kAllLanes, lane < warp ? sum : 0) + through - value,
          __reduce_add_sync(kAllLanes, sum)};
}

// One block's positions of a token's row.
struct Run {
  const float* row_scores;
  const int* table;
  int begin, end;

  __device__ __forceinline__ int CacheRow(int position) const {
    return table[position / kPageSize] * kPageSize + position % kPageSize;
  }
};

// Step 1. Eight threads sample for each group, and the blocks share out the groups.

constexpr int kGroupThreads = kThreads / kGroups;
static_assert(kGroupThreads == kMaxCluster);

// Neighbours in the row go to different groups, and a hash keeps periodic text from hiding.
__device__ __forceinline__ float Sample(const float* scores, int length, int group, int round) {
  const unsigned index = round * kThreads + threadIdx.x % kGroupThreads * kGroups + group;
  const int position = index << kSampleBits | index * index * 0x9e3779b1u >> (32 - kSampleBits);
  return position < length ? scores[position] : -FLT_MAX;
}

// Gives every block of the cluster the maximum of each group.
template <int kCluster>
__device__ __forceinline__ void ShareMaxima(Shared& shared, const float* scores, int length) {
  constexpr int kOwnGroups = kGroups / kCluster, kBatch = 4;
  if (threadIdx.x < kOwnGroups * kGroupThreads) {
    const int group = blockIdx.x * kOwnGroups + threadIdx.x / kGroupThreads;
    float best = -FLT_MAX;
    for (int round = 0; round * kThreads << kSampleBits < length; round += kBatch) {
      float batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = Sample(scores, length, group, round + i);
#pragma unroll
      for (const float score : batch) best = fmaxf(best, score);
    }
    uint32_t key = KeyOf(best);
#pragma unroll
    for (int bit = 1; bit < kGroupThreads; bit *= 2) {
      key = max(key, __shfl_xor_sync(kAllLanes, key, bit));
    }
    const uint2 pair = {key, __shfl_xor_sync(kAllLanes, key, kGroupThreads)};
    if (const int block = threadIdx.x % (2 * kGroupThreads); block < kCluster) {
      float2* to = reinterpret_cast<float2*>(shared.maxima + group);
      if constexpr (kCluster == 1) {
        *to = BitCast<float2>(pair);
      } else {
        SendPair(to, BitCast<float2>(pair), &shared.maxima_landed, block);
      }
    }
  }
  if constexpr (kCluster == 1) {
    __syncthreads();
  } else {
    WaitForPhase(&shared.maxima_landed, 0);
  }
}

// Sets `floor_key` and `best_sampled_key`. Of equal maxima, the earlier group's ranks higher.
__device__ __forceinline__ void RankMaxima(Shared& shared) {
  const int group = threadIdx.x / kGroupThreads, member = threadIdx.x % kGroupThreads;
  const uint32_t key = shared.maxima[group];
  int rank = 0;
#pragma unroll
  for (int i = 0; i < kGroups / kGroupThreads; ++i) {
    const int other = member * (kGroups / kGroupThreads) + i;
    rank += shared.maxima[other] + (other < group) > key;
  }
#pragma unroll
  for (int bit = 1; bit < kGroupThreads; bit *= 2) rank += __shfl_xor_sync(kAllLanes, rank, bit);
  if (member == 0 && rank == kFloorRank) shared.floor_key = key;
  if (member == 0 && rank == 0) shared.best_sampled_key = key;
  __syncthreads();
}

// Step 2. A warp copies its part of each tile to shared memory, where a thread owns adjacent
// scores.
struct Tiles {
  Shared& shared;
  const Run& run;
  int quads;

  __device__ __forceinline__ int Start(int tile) const {
    return run.begin + (tile * kThreads + threadIdx.x) * quads * 4;
  }
  __device__ __forceinline__ float4* Own(int tile) const {
    return shared.tiles[tile % 2] + threadIdx.x * quads;
  }
  __device__ __forceinline__ uint64_t* Landed(int tile) const {
    return &shared.tile_landed[threadIdx.x / 32][tile % 2];
  }

  __device__ __forceinline__ void Fetch(int tile) const {
    if (threadIdx.x % 32 != 0 || Start(tile) >= run.end) return;
    const int bytes = min(CeilDiv(run.end - Start(tile), 4), 32 * quads) * sizeof(float4);
    FenceSharedForBulk();
    ArriveExpecting(Landed(tile), bytes);
    CopyBulk(Own(tile), run.row_scores + Start(tile), bytes, Landed(tile));
  }

  // Returns how many scores lie above `floor`, which may be more than the list took.
  __device__ __forceinline__ int ListAbove(float floor) const {
    int listed = 0;
    for (int tile = 0; run.begin + tile * kThreads * quads * 4 < run.end; ++tile) {
      const int first = Start(tile), count = min(run.end - first, quads * 4);
      const float4* own = Own(tile);
      unsigned passed = 0;
      int pages[2] = {};
      if (count > 0) {
        pages[0] = run.table[unsigned(first) / kPageSize];
        pages[1] = run.table[unsigned(first + count - 1) / kPageSize];
        WaitForPhase(Landed(tile), tile / 2 % 2);
#pragma unroll
        for (int i = 0; i < kMaxQuads; ++i) {
          if (i >= quads) break;
          const float4 four = own[i];
          if (four.x > floor) passed |= 1 << 4 * i;
          if (four.y > floor) passed |= 2 << 4 * i;
          if (four.z > floor) passed |= 4 << 4 * i;
          if (four.w > floor) passed |= 8 << 4 * i;
        }
        passed &= (1u << count) - 1;
      }
      const Prefix place = BlockPrefixSum(shared, __popc(passed), tile);
      int at = listed + place.before + __popc(passed);
      listed += place.total;
      if (listed > kListSize) passed = 0;
      while (passed) {
        const unsigned i = 31 - __clz(passed), offset = unsigned(first) % kPageSize + i;
        passed ^= 1 << i, --at;
        shared.listed_scores[at] = reinterpret_cast<const float*>(own)[i];
        shared.listed_rows[at] =
            (offset < kPageSize ? pages[0] : pages[1]) * kPageSize + offset % kPageSize;
      }
      __syncwarp();
      Fetch(tile + 2);
    }
    __syncthreads();
    return listed;
  }
};

// What steps 3 and 4 read: a block's list, or without `rows` its whole run.
struct Candidates {
  const float* scores;
  const int* rows;
  int count;

  // Of four candidates from `first`. Those past the end get 0.
  __device__ __forceinline__ void Keys(int first, uint32_t (&keys)[4]) const {
    const float4 four = first < count ? Load<float4>(scores + first) : float4{};
    const float each[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) keys[i] = first + i < count ? KeyOf(each[i]) : 0;
  }
};

// Keys above `low + span` have won, and `wanted` more come from `low` to there.
struct Range {
  uint32_t low, span;
  unsigned wanted;

  __device__ __forceinline__ bool Holds(uint32_t key) const { return key - low <= span; }
  __device__ __forceinline__ bool HasWon(uint32_t key) const { return key > low + span; }
};

// Step 3.

// Among 32 counters of each block, from the last, the one at which their sum reaches `wanted`.
// If they never do, nothing is inside the cut.
template <int kCluster>
__device__ __forceinline__ Cut CutCounters(const unsigned* counters, unsigned wanted) {
  const unsigned lane = threadIdx.x % 32;
  unsigned all = 0, earlier = 0;
#pragma unroll
  for (unsigned block = 0; block < kCluster; ++block) {
    const unsigned count = LoadFromBlock(counters + 31 - lane, block);
    all += count, earlier += block < blockIdx.x ? count : 0;
  }
  const unsigned passed = __popc(__ballot_sync(kAllLanes, WarpPrefixSum(all) < wanted));
  auto around = [&](unsigned count) {
    return Counts{__reduce_add_sync(kAllLanes, lane < passed ? count : 0),
                  __reduce_add_sync(kAllLanes, lane == passed ? count : 0)};
  };
  return {(31 - passed) % 32, around(all), around(earlier)};
}

// Left to the last warps, which have the least else to do.
__device__ __forceinline__ void Clear(Histogram& histogram) {
  const unsigned quad = kThreads - 1 - threadIdx.x;
  if (quad < sizeof histogram / sizeof(uint4)) reinterpret_cast<uint4*>(&histogram)[quad] = {};
}

// Bins are `1 << shift` keys wide, and the last takes the rest of the range.
template <int kCluster>
__device__ __forceinline__ Cut CutRange(Shared& shared, const Candidates& candidates,
                                        const Range& range, int shift, int pass) {
  Histogram& histogram = shared.histograms[pass % 2];
  for (int first = threadIdx.x * 4; first < candidates.count; first += kThreads * 4) {
    uint32_t keys[4];
    candidates.Keys(first, keys);
#pragma unroll
    for (const uint32_t key : keys) {
      if (!range.Holds(key)) continue;
      const unsigned bin = min((key - range.low) >> shift, kBins - 1u);
      atomicAdd(histogram.bins + bin, 1u);
      atomicAdd(histogram.bands + bin / 32, 1u);
    }
  }
  ClusterArrive();
  ClusterWait();
  if (threadIdx.x < 32) {
    const Cut band = CutCounters<kCluster>(histogram.bands, range.wanted);
    Cut bin =
        CutCounters<kCluster>(histogram.bins + band.at * 32, range.wanted - band.in_row.above);
    bin.at += band.at * 32;
    bin.in_row.above += band.in_row.above;
    bin.in_earlier_blocks.above += band.in_earlier_blocks.above;
    if (threadIdx.x == 0) shared.cut = band.in_row.inside ? bin : Cut{};
  }
  Clear(shared.histograms[(pass + 1) % 2]);
  __syncthreads();
  return shared.cut;
}

__device__ __forceinline__ int ShiftToFit(uint32_t span) {
  return max(32 - kBinBits - __clz(span), 0);
}

// Step 4. `earlier` counts the keys above and inside the range in earlier blocks.
__device__ __forceinline__ void WriteWinners(Shared& shared, const Run& run,
                                             const Candidates& candidates, const Range& range,
                                             Counts earlier, int* topk_indices) {
  for (int round = 0; round * kThreads * 4 < candidates.count; ++round) {
    const int first = (round * kThreads + threadIdx.x) * 4;
    uint32_t keys[4];
    candidates.Keys(first, keys);
    // One scan serves both counts: neither passes 2048 in a round.
    unsigned both = 0;
#pragma unroll
    for (const uint32_t key : keys) both += range.HasWon(key) + (range.Holds(key) << 16);
    const Prefix place = BlockPrefixSum(shared, both, round);
    unsigned above = earlier.above + (place.before & 0xffff);
    unsigned inside = earlier.inside + (place.before >> 16);
#pragma unroll
    for (int i = 0; i < 4 && both; ++i) {
      if (range.HasWon(keys[i]) || (range.Holds(keys[i]) && inside < range.wanted)) {
        topk_indices[above + min(inside, range.wanted)] =
            candidates.rows ? candidates.rows[first + i] : run.CacheRow(run.begin + first + i);
      }
      above += range.HasWon(keys[i]), inside += range.Holds(keys[i]);
    }
    earlier.above += place.total & 0xffff, earlier.inside += place.total >> 16;
  }
}

template <int kCluster>
__global__ void __launch_bounds__(kThreads, 1) SelectTopK(const TopKParams p) {
  LetNextKernelStart();
  Shared& shared = *SharedMemory<Shared>();
  const int token = blockIdx.y, length = LengthOf(p.tokens, token);
  const int share = RoundUp(CeilDiv(length, kCluster), 4);
  const Run run = {p.scores + size_t(token) * p.tokens.table_pages * kPageSize,
                   PagesOf(p.tokens, p.tokens.slots[token]), min(int(blockIdx.x) * share, length),
                   min(int(blockIdx.x + 1) * share, length)};
  int* topk_indices = p.topk_indices + size_t(token) * p.topk;
  Clear(shared.histograms[0]);
  if (threadIdx.x % 32 < 2) InitBarrier(&shared.tile_landed[threadIdx.x / 32][threadIdx.x % 32], 1);
  if (threadIdx.x == 0) InitBarrier(&shared.maxima_landed, 1);
  ClusterArriveRelaxed();
  ClusterWaitRelaxed();
  if (threadIdx.x == 0) ArriveExpecting(&shared.maxima_landed, sizeof shared.maxima);
  WaitForPreviousKernel();
  if (length <= p.topk) {
    for (int i = blockIdx.x * kThreads + threadIdx.x; i < p.topk; i += kCluster * kThreads) {
      topk_indices[i] = i < length ? run.CacheRow(i) : -1;
    }
    return;
  }

  const Tiles tiles = {shared, run, min(CeilDiv(share, kThreads * 4) | 1, kMaxQuads)};
  // Only one tile goes ahead of the samples, which would wait behind both.
  tiles.Fetch(0);
  ShareMaxima<kCluster>(shared, run.row_scores, length);
  tiles.Fetch(1);
  RankMaxima(shared);
  const uint32_t floor_key = shared.floor_key;
  const int listed = tiles.ListAbove(ScoreOf(floor_key));

  const Candidates whole_run = {run.row_scores + run.begin, nullptr, run.end - run.begin};
  Candidates candidates = {shared.listed_scores, shared.listed_rows, listed};
  if (listed > kListSize) candidates = whole_run;
  // The first bins span the samples, which puts about ten keys in the bin of the k-th.
  Range range = {floor_key + 1, ~(floor_key + 1), unsigned(p.topk)};
  int shift = ShiftToFit(shared.best_sampled_key - floor_key);
  Counts earlier = {};
#pragma unroll 1
  for (int pass = 0;; ++pass, shift = ShiftToFit(range.span)) {
    const Cut cut = CutRange<kCluster>(shared, candidates, range, shift, pass);
    if (!cut.in_row.inside) {
      // The floor was too high. Start again with every key.
      candidates = whole_run;
      range = {1, ~1u, range.wanted};
      continue;
    }
    range.low += cut.at << shift, range.span -= cut.at << shift;
    if (cut.at < kBins - 1) range.span = min(range.span, (1u << shift) - 1);
    range.wanted -= cut.in_row.above;
    earlier = {earlier.above + cut.in_earlier_blocks.above, cut.in_earlier_blocks.inside};
    if (cut.in_row.inside == range.wanted || range.span == 0) break;
  }

  // A block's shared memory must outlive the others' reads.
  ClusterArrive();
  WriteWinners(shared, run, candidates, range, earlier, topk_indices);
  ClusterWait();
}

}  // namespace

cudaError_t LaunchTopK(const TopKParams& p, bool overlap, cudaStream_t stream) {
  // The widest clusters that all fit at once. A few multiprocessors are lost to their placement.
  unsigned cluster = kMaxCluster;
  while (cluster > 1 && int(cluster) * p.tokens.count > SmCount() * 7 / 8) cluster /= 2;

  const auto kernel = cluster == 8   ? SelectTopK<8>
                      : cluster == 4 ? SelectTopK<4>
                      : cluster == 2 ? SelectTopK<2>
                                     : SelectTopK<1>;
  return LaunchLink(
      kernel, {dim3(cluster, p.tokens.count), dim3(kThreads), sizeof(Shared), overlap, cluster},
      stream, p);
}

}  // namespace glm::attention
