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
constexpr int kPasses = 3;
// A warp reads 128 scores a step. Its first steps stay in registers for all passes.
constexpr int kStep = 128;
constexpr int kHeldSteps = 8;

struct Shared {
  uint4 counts[kBins / 4];
  uint4 cluster_counts[kPasses][kBins / 4];
  uint2 winners[kMaxCluster * kWarps];  // Of each warp of the cluster: above and in the range.
  unsigned warp_totals[kWarps];
  unsigned bin, above, inside;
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

// Adds this block's histogram to every block's total, and clears it. Most bins are empty.
__device__ __forceinline__ void ShareCounts(Shared& shared, int pass, int cluster) {
  unsigned* counts = reinterpret_cast<unsigned*>(shared.counts);
  unsigned* totals = reinterpret_cast<unsigned*>(shared.cluster_counts[pass]);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int bin = i * kThreads + threadIdx.x;
    if (const unsigned count = counts[bin]) {
      counts[bin] = 0;
      for (int block = 0; block < cluster; ++block) AddInClusterBlock(totals + bin, block, count);
    }
  }
  ClusterSync();
}

// Finds the bin of the `wanted`-th largest key, and how many keys lie above and inside it.
__device__ __forceinline__ void FindBin(Shared& shared, int pass, unsigned wanted) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, quad = kThreads - 1 - threadIdx.x;
  const uint4 four = shared.cluster_counts[pass][quad];
  const unsigned counts[4] = {four.x, four.y, four.z, four.w};
  const unsigned own = four.x + four.y + four.z + four.w, through = WarpPrefixSum(own, lane);
  if (lane == 31) shared.warp_totals[warp] = through;
  __syncthreads();
  unsigned above =
      through - own + __reduce_add_sync(kAllLanes, lane < warp ? shared.warp_totals[lane] : 0u);
#pragma unroll
  for (int i = 3; i >= 0; --i) {
    if (above < wanted && wanted <= above + counts[i]) {
      shared.bin = quad * 4 + i, shared.above = above, shared.inside = counts[i];
    }
    above += counts[i];
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads, 1) SelectTopK(const TopKParams p) {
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
  shared.counts[threadIdx.x] = {};
  for (int pass = 0; pass < kPasses; ++pass) shared.cluster_counts[pass][threadIdx.x] = {};
  ClusterSync();
  WaitForPreviousKernel();

  float4 loaded[kHeldSteps];
#pragma unroll
  for (int step = 0; step < kHeldSteps; ++step) loaded[step] = run.Scores(step);
#pragma unroll
  for (int step = 0; step < kHeldSteps; ++step) run.held_keys[step] = run.Keys(step, loaded[step]);

  // Keys above `low + span` have won, and `wanted` more come from `low` to there.
  uint32_t low = 0, span = 0xffffffffu;
  unsigned wanted = p.topk;
#pragma unroll 1
  for (int pass = 0; pass < kPasses; ++pass) {
    const int shift = max(21 - 11 * pass, 0);
    unsigned* counts = reinterpret_cast<unsigned*>(shared.counts);
    run.ForEach([&](const uint32_t (&keys)[4], int) {
#pragma unroll
      for (uint32_t key : keys) {
        if (key - low <= span) atomicAdd(counts + ((key - low) >> shift), 1u);
      }
    });
    ShareCounts(shared, pass, cluster);
    FindBin(shared, pass, wanted);
    low += shared.bin << shift;
    span = (1u << shift) - 1;
    wanted -= shared.above;
    if (shared.inside == wanted) break;
  }
  const uint32_t high = low + span;

  unsigned above = 0, inside = 0;
  run.ForEach([&](const uint32_t (&keys)[4], int) {
#pragma unroll
    for (uint32_t key : keys) above += key > high, inside += key - low <= span;
  });
  const uint2 own = {__reduce_add_sync(kAllLanes, above), __reduce_add_sync(kAllLanes, inside)};
  if (lane < cluster) *InClusterBlock(shared.winners + warp, lane) = own;
  ClusterSync();

  above = inside = 0;
  for (int earlier = lane; earlier < warp; earlier += 32) {
    above += shared.winners[earlier].x, inside += shared.winners[earlier].y;
  }
  above = __reduce_add_sync(kAllLanes, above), inside = __reduce_add_sync(kAllLanes, inside);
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
