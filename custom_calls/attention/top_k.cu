// Exact top-k by radix selection, one cluster of blocks to a token.
//
// Up to three histograms narrow the range that holds the k-th score to a single value. Nothing is
// buffered by candidate, so crowded bins and ties cannot overflow anything. Winners are then
// written in order of position, which makes the result the same on every run and every rank.

#include <cfloat>

#include "attention/device.cuh"

namespace glm::attention {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;
constexpr int kMaxCluster = 8;
constexpr int kBins = 4 * kThreads;
constexpr int kBandBins = 32;
constexpr int kPasses = 3;
// A warp reads 128 scores a step. Its first steps stay in registers for all passes.
constexpr int kStep = 128;
constexpr int kHeldSteps = 8;

// The counter that holds the k-th key, with the keys above it and inside it.
struct Cut {
  unsigned at, above, inside;
};

// Each pass has its own histogram, because other blocks may still be reading the last.
struct alignas(16) Shared {
  unsigned bins[kPasses][kBins];
  unsigned bands[kPasses][kBins / kBandBins];
  uint2 warp_counts[kWarps];
  uint2 block_counts[kMaxCluster];
  Cut cut;
};

// Unsigned keys in the order of the scores. NaN ranks lowest, the zeros tie, and no key is 0.
__device__ __forceinline__ uint32_t KeyOf(float score) {
  const uint32_t bits = __float_as_uint(fmaxf(score, -FLT_MAX) + 0.f);
  return bits ^ (uint32_t(int(bits) >> 31) | 0x80000000u);
}

__device__ __forceinline__ unsigned WarpPrefixSum(unsigned value, int lane) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const unsigned earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane >= distance) value += earlier;
  }
  return value;
}

// One warp's run of a row, four adjacent positions to a lane and step.
struct Run {
  const float* scores;
  const int* table;
  int length, start, steps;
  uint4 held_keys[kHeldSteps];
  int held_pages[kHeldSteps];

  __device__ __forceinline__ int Position(int step) const { return start + step * kStep; }
  __device__ __forceinline__ int Page(int step) const {
    return Position(step) < length ? table[Position(step) / kPageSize] : 0;
  }
  __device__ __forceinline__ float4 Scores(int step) const {
    const bool inside = step < steps && Position(step) < length;
    return inside ? Load<float4>(scores + Position(step)) : float4{};
  }
  __device__ __forceinline__ uint4 Keys(int step, float4 four) const {
    const int left = length - Position(step);
    return {left > 0 ? KeyOf(four.x) : 0, left > 1 ? KeyOf(four.y) : 0,
            left > 2 ? KeyOf(four.z) : 0, left > 3 ? KeyOf(four.w) : 0};
  }

  // Calls `visit(keys, first cache row)` for each step in order.
  template <typename Visit>
  __device__ __forceinline__ void ForEach(Visit visit) const {
    auto call = [&](uint4 four, int page) {
      const uint32_t keys[4] = {four.x, four.y, four.z, four.w};
      visit(keys, page * kPageSize + start % kPageSize);
    };
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      if (step < steps) call(held_keys[step], held_pages[step]);
    }
    constexpr int kBatch = 4;
    for (int first = kHeldSteps; first < steps; first += kBatch) {
      float4 batch[kBatch];
      int pages[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = Scores(first + i), pages[i] = Page(first + i);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < steps) call(Keys(first + i, batch[i]), pages[i]);
      }
    }
  }
};

__device__ __forceinline__ int ShiftOf(int pass) { return max(21 - 11 * pass, 0); }

// The first lane through which the counts add up to `wanted`.
__device__ __forceinline__ Cut CutLanes(unsigned count, unsigned wanted, int lane) {
  const unsigned through = WarpPrefixSum(count, lane);
  const unsigned at = __popc(__ballot_sync(kAllLanes, through < wanted));
  return {at, __shfl_sync(kAllLanes, through - count, at), __shfl_sync(kAllLanes, count, at)};
}

// Searches the cluster's bins from the top. Bands come first, so that little of them is read.
template <int kCluster>
__device__ __forceinline__ Cut CutHistograms(Shared& shared, int pass, unsigned wanted) {
  __syncthreads();
  const uint4 four = Load<uint4>(shared.bins[pass] + 4 * threadIdx.x);
  unsigned band = four.x + four.y + four.z + four.w;
#pragma unroll
  for (int bit = 1; bit < kBandBins / 4; bit *= 2) band += __shfl_xor_sync(kAllLanes, band, bit);
  if (threadIdx.x % (kBandBins / 4) == 0) shared.bands[pass][threadIdx.x / (kBandBins / 4)] = band;
  ClusterArrive();
  ClusterWait();
  if (const int lane = threadIdx.x; lane < 32) {
    uint2 pair = {};
#pragma unroll
    for (int block = 0; block < kCluster; ++block) {
      const uint2 theirs = Load<uint2>(InClusterBlock(shared.bands[pass] + 62 - 2 * lane, block));
      pair.x += theirs.x, pair.y += theirs.y;
    }
    const Cut coarse = CutLanes(pair.x + pair.y, wanted, lane);
    const unsigned upper = __shfl_sync(kAllLanes, pair.y, coarse.at);
    const bool in_lower = coarse.above + upper < wanted;
    const unsigned above = coarse.above + (in_lower ? upper : 0);
    const unsigned top_bin = kBins - 1 - (2 * coarse.at + in_lower) * kBandBins;
    unsigned count = 0;
#pragma unroll
    for (int block = 0; block < kCluster; ++block) {
      count += *InClusterBlock(shared.bins[pass] + top_bin - lane, block);
    }
    const Cut fine = CutLanes(count, wanted - above, lane);
    if (lane == 0) shared.cut = {top_bin - fine.at, above + fine.above, fine.inside};
  }
  __syncthreads();
  return shared.cut;
}

// A lane's share of the keys that another block has above the range from `low`, and inside it.
__device__ __forceinline__ uint2 CountInBlock(const Shared* theirs, uint32_t low, int passes,
                                              int lane) {
  uint2 counts = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int bin = low >> ShiftOf(pass) & (pass < 2 ? kBins - 1 : kBins / 2 - 1),
              band = bin / kBandBins;
    const uint2 pair = Load<uint2>(theirs->bands[pass] + 2 * lane);
    const unsigned single = theirs->bins[pass][band * kBandBins + lane];
    if (pass >= passes) continue;
    counts.x += (2 * lane > band ? pair.x : 0) + (2 * lane + 1 > band ? pair.y : 0);
    counts.x += lane > bin % kBandBins ? single : 0;
    counts.y = lane == bin % kBandBins ? single : 0;
  }
  return counts;
}

template <int kCluster>
__global__ void __launch_bounds__(kThreads, 1) SelectTopK(const TopKParams p) {
  LetNextKernelStart();
  const int block = blockIdx.x, token = blockIdx.y;
  const int lane = threadIdx.x % 32, warp = block * kWarps + threadIdx.x / 32;
  int* selection = p.selection + size_t(token) * p.topk;

  Run run;
  run.length = LengthOf(p.tokens, token);
  run.table = PagesOf(p.tokens, p.tokens.slots[token]);
  if (run.length <= p.topk) {
    WaitForPreviousKernel();
    for (int i = warp * 32 + lane; i < p.topk; i += kCluster * kThreads) {
      selection[i] = i < run.length ? run.table[i / kPageSize] * kPageSize + i % kPageSize : -1;
    }
    return;
  }
  run.scores = p.scores + size_t(token) * p.tokens.table_pages * kPageSize;
  run.steps = CeilDiv(run.length, kCluster * kWarps * kStep);
  run.start = warp * run.steps * kStep + lane * 4;
#pragma unroll
  for (int step = 0; step < kHeldSteps; ++step) {
    run.held_pages[step] = step < run.steps ? run.Page(step) : 0;
  }
  Shared& shared = *SharedMemory<Shared>();
  for (auto& bins : shared.bins) Store(bins + 4 * threadIdx.x, uint4{});
  __syncthreads();
  WaitForPreviousKernel();

  float4 loaded[kHeldSteps];
#pragma unroll
  for (int step = 0; step < kHeldSteps; ++step) loaded[step] = run.Scores(step);
#pragma unroll
  for (int step = 0; step < kHeldSteps; ++step) run.held_keys[step] = run.Keys(step, loaded[step]);

  // Keys above `low + span` have won, and `wanted` more come from `low` to there.
  uint32_t low = 0, span = 0xffffffffu;
  unsigned wanted = p.topk;
  int passes = 0;
#pragma unroll 1
  while (passes < kPasses) {
    const int pass = passes++, shift = ShiftOf(pass);
    unsigned* counts = shared.bins[pass];
    run.ForEach([&](const uint32_t (&keys)[4], int) {
#pragma unroll
      for (uint32_t key : keys) {
        if (key - low <= span) atomicAdd(counts + ((key - low) >> shift), 1u);
      }
    });
    const Cut cut = CutHistograms<kCluster>(shared, pass, wanted);
    low += cut.at << shift;
    span = (1u << shift) - 1;
    wanted -= cut.above;
    if (cut.inside == wanted) break;
  }
  const uint32_t high = low + span;

  // The keys above and inside the range at earlier positions place the winners.
  auto warp_total = [](uint2 counts) {
    return uint2{__reduce_add_sync(kAllLanes, counts.x), __reduce_add_sync(kAllLanes, counts.y)};
  };
  if (const int earlier = warp % kWarps; earlier < block) {
    const uint2 theirs =
        warp_total(CountInBlock(InClusterBlock(&shared, earlier), low, passes, lane));
    if (lane == 0) shared.block_counts[earlier] = theirs;
  }
  ClusterArrive();
  uint2 own = {};
  run.ForEach([&](const uint32_t (&keys)[4], int) {
#pragma unroll
    for (uint32_t key : keys) own.x += key > high, own.y += key - low <= span;
  });
  own = warp_total(own);
  if (lane == 0) shared.warp_counts[warp % kWarps] = own;
  __syncthreads();
  uint2 earlier = {};
  if (lane < warp % kWarps) earlier = shared.warp_counts[lane];
  if (lane >= kWarps && lane - kWarps < block) earlier = shared.block_counts[lane - kWarps];
  earlier = warp_total(earlier);
  unsigned above = earlier.x, inside = earlier.y;
  run.ForEach([&](const uint32_t (&keys)[4], int row) {
    // One scan serves both counts: neither passes 128 within a step.
    unsigned both = 0;
#pragma unroll
    for (uint32_t key : keys) both += (key > high) + ((key - low <= span) << 16);
    const unsigned before = WarpPrefixSum(both, lane) - both;
    unsigned lane_above = above + (before & 0xffff), lane_inside = inside + (before >> 16);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_above = keys[i] > high, is_inside = keys[i] - low <= span;
      if (is_above || (is_inside && lane_inside < wanted)) {
        selection[lane_above + min(lane_inside, wanted)] = row + i;
      }
      lane_above += is_above, lane_inside += is_inside;
    }
    const unsigned total = __reduce_add_sync(kAllLanes, both);
    above += total & 0xffff, inside += total >> 16;
  });
  // A block's shared memory must outlive the others' reads.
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
