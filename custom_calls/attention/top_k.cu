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

// The bin of the k-th key, with the keys above it and inside it.
struct Cut {
  unsigned bin;
  uint2 in_row, in_earlier_blocks;
};

// Each pass has its own histogram, because other blocks may still be reading the last.
struct Shared {
  unsigned bins[kPasses][kBins];
  unsigned bands[kPasses][kBins / kBandBins];
  Cut cut;
  uint2 warp_counts[kWarps];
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

// A warp's search among the cluster's `32 * kEach` counters, from the top, for the one that holds
// the `wanted`-th key.
template <int kEach>
__device__ __forceinline__ Cut FindCut(const unsigned* counters, unsigned wanted) {
  const int lane = threadIdx.x % 32, first = (31 - lane) * kEach;
  unsigned loaded[kMaxCluster][kEach] = {};
#pragma unroll
  for (int block = 0; block < kMaxCluster; ++block) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (block < gridDim.x) loaded[block][i] = InClusterBlock(counters, block)[first + i];
    }
  }
  unsigned all[kEach] = {}, earlier[kEach] = {}, own = 0;
#pragma unroll
  for (int block = 0; block < kMaxCluster; ++block) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      all[i] += loaded[block][i], own += loaded[block][i];
      if (block < blockIdx.x) earlier[i] += loaded[block][i];
    }
  }
  unsigned before = WarpPrefixSum(own, lane) - own;
  Cut cut = {};
#pragma unroll
  for (int i = kEach - 1; i >= 0; --i) {
    if (before + all[i] < wanted) {
      cut.in_row.x += all[i], cut.in_earlier_blocks.x += earlier[i];
    } else if (before < wanted) {
      cut.bin = first + i, cut.in_row.y = all[i], cut.in_earlier_blocks.y = earlier[i];
    }
    before += all[i];
  }
  auto total = [](unsigned value) { return __reduce_add_sync(kAllLanes, value); };
  return {total(cut.bin),
          {total(cut.in_row.x), total(cut.in_row.y)},
          {total(cut.in_earlier_blocks.x), total(cut.in_earlier_blocks.y)}};
}

// Searches bands of bins first, so that a block reads little of the others' histograms.
__device__ __forceinline__ Cut CutHistograms(Shared& shared, int pass, unsigned wanted) {
  __syncthreads();
  const uint4 four = Load<uint4>(shared.bins[pass] + 4 * threadIdx.x);
  unsigned band = four.x + four.y + four.z + four.w;
#pragma unroll
  for (int bit = 1; bit < kBandBins / 4; bit *= 2) band += __shfl_xor_sync(kAllLanes, band, bit);
  if (threadIdx.x % (kBandBins / 4) == 0) shared.bands[pass][threadIdx.x / (kBandBins / 4)] = band;
  if (pass == 0) STAMP(8);
  ClusterArrive();
  ClusterWait();
  if (pass == 0) STAMP(9);
  if (threadIdx.x < 32) {
    const Cut coarse = FindCut<kBins / kBandBins / 32>(shared.bands[pass], wanted);
    Cut cut = FindCut<1>(shared.bins[pass] + coarse.bin * kBandBins, wanted - coarse.in_row.x);
    cut.bin += coarse.bin * kBandBins;
    cut.in_row.x += coarse.in_row.x, cut.in_earlier_blocks.x += coarse.in_earlier_blocks.x;
    if (threadIdx.x == 0) shared.cut = cut;
  }
  __syncthreads();
  return shared.cut;
}

__global__ void __launch_bounds__(kThreads, 1) SelectTopK(const TopKParams p) {
  STAMP(0);
  LetNextKernelStart();
  const int cluster = gridDim.x, block = blockIdx.x, token = blockIdx.y;
  const int lane = threadIdx.x % 32, warp = block * kWarps + threadIdx.x / 32;
  int* selection = p.selection + size_t(token) * p.topk;

  Run run;
  run.length = LengthOf(p.tokens, token);
  run.table = PagesOf(p.tokens, p.tokens.slots[token]);
  if (run.length <= p.topk) {
    WaitForPreviousKernel();
    for (int i = warp * 32 + lane; i < p.topk; i += cluster * kThreads) {
      selection[i] = i < run.length ? run.table[i / kPageSize] * kPageSize + i % kPageSize : -1;
    }
    return;
  }
  run.scores = p.scores + size_t(token) * p.tokens.table_pages * kPageSize;
  run.steps = CeilDiv(run.length, cluster * kWarps * kStep);
  run.start = warp * run.steps * kStep + lane * 4;
#pragma unroll
  for (int step = 0; step < kHeldSteps; ++step) {
    run.held_pages[step] = step < run.steps ? run.Page(step) : 0;
  }
  Shared& shared = *SharedMemory<Shared>();
  for (auto& bins : shared.bins) Store(bins + 4 * threadIdx.x, uint4{});
  __syncthreads();
  WaitForPreviousKernel();
  STAMP(1);

  float4 loaded[kHeldSteps];
#pragma unroll
  for (int step = 0; step < kHeldSteps; ++step) loaded[step] = run.Scores(step);
#pragma unroll
  for (int step = 0; step < kHeldSteps; ++step) run.held_keys[step] = run.Keys(step, loaded[step]);

  // Keys above `low + span` have won, and `wanted` more come from `low` to there.
  uint32_t low = 0, span = 0xffffffffu;
  unsigned wanted = p.topk, above = 0, inside = 0;
  STAMP(2);
#pragma unroll 1
  for (int pass = 0; pass < kPasses; ++pass) {
    const int shift = max(21 - 11 * pass, 0);
    unsigned* counts = shared.bins[pass];
    run.ForEach([&](const uint32_t (&keys)[4], int) {
#pragma unroll
      for (uint32_t key : keys) {
        if (key - low <= span) atomicAdd(counts + ((key - low) >> shift), 1u);
      }
    });
    const Cut cut = CutHistograms(shared, pass, wanted);
    STAMP(3 + pass);
    low += cut.bin << shift;
    span = (1u << shift) - 1;
    wanted -= cut.in_row.x;
    above += cut.in_earlier_blocks.x, inside = cut.in_earlier_blocks.y;
    if (cut.in_row.y == wanted) break;
  }
  ClusterArrive();
  const uint32_t high = low + span;

  // `above` and `inside` count the keys at earlier positions, and so place the winners.
  uint2 own = {};
  run.ForEach([&](const uint32_t (&keys)[4], int) {
#pragma unroll
    for (uint32_t key : keys) own.x += key > high, own.y += key - low <= span;
  });
  own = {__reduce_add_sync(kAllLanes, own.x), __reduce_add_sync(kAllLanes, own.y)};
  if (lane == 0) shared.warp_counts[warp % kWarps] = own;
  __syncthreads();
  STAMP(6);
  const uint2 earlier = lane < warp % kWarps ? shared.warp_counts[lane] : uint2{};
  above += __reduce_add_sync(kAllLanes, earlier.x);
  inside += __reduce_add_sync(kAllLanes, earlier.y);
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
  STAMP(7);
}

}  // namespace

cudaError_t LaunchTopK(const TopKParams& p, bool overlap, cudaStream_t stream) {
  // The widest clusters that all fit at once. A few multiprocessors are lost to their placement.
  unsigned cluster = kMaxCluster;
  while (cluster > 1 && int(cluster) * p.tokens.count > SmCount() * 7 / 8) cluster /= 2;
  if (p.cluster) cluster = p.cluster;
  return LaunchLink(
      SelectTopK, {dim3(cluster, p.tokens.count), dim3(kThreads), sizeof(Shared), overlap, cluster},
      stream, p);
}

}  // namespace glm::attention
