// The experts for many tokens, with wgmma. One persistent kernel runs both GEMMs of all of them.
//
// Weights are the A operand, dequantized in registers. A tile of an expert's tokens is B, so N can
// fit the tile. One warpgroup fills a ring of stages, and four multiply.
#include "hopper/experts.h"

#include "common/launch.cuh"
#include "hopper/experts_consumer.cuh"
#include "hopper/experts_producer.cuh"

namespace glm::hopper {
namespace {

using namespace experts;

constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
static_assert(kExpertSizeStep == kConsumers * kBlock);

// The first blocks group the routes. In the others, each thread writes 16 reordered columns.
__global__ __launch_bounds__(moe::kGroupThreads) void PrepareExpertsKernel(
    const moe::Problem problem, const int* ids, __nv_bfloat16* reordered, const Params params) {
  LetNextKernelStart();
  const moe::Sizes& sizes = problem.sizes;
  const int block = int(blockIdx.x) - moe::GroupBlocks(sizes);
  if (block < 0) {
    moe::GroupRoutes<kTileRows, kRowStep>(sizes, ids, problem.route_map, params.grouping);
    if (blockIdx.x > 0) return;
    if (threadIdx.x == 0) *params.next_claim = 0;
    const int tiles = params.shared_tiles + moe::MaxTiles(sizes, kTileRows);
    for (int i = threadIdx.x; i < tiles; i += blockDim.x) params.stored[i] = 0;
    return;
  }
  const size_t thread = size_t(block) * blockDim.x + threadIdx.x;
  if (thread >= size_t(sizes.tokens) * sizes.hidden / 16) return;
  const uint2* from = reinterpret_cast<const uint2*>(problem.x) + thread / 4 * 16 + thread % 4;
  const uint2 a = __ldg(from), b = __ldg(from + 4), c = __ldg(from + 8), d = __ldg(from + 12);
  uint4* to = reinterpret_cast<uint4*>(reordered) + thread * 2;
  to[0] = {a.x, b.x, c.x, d.x};
  to[1] = {a.y, b.y, c.y, d.y};
}

template <typename F>
__global__ __launch_bounds__(kThreads,
                             1) void GroupedExpertsKernel(const __grid_constant__ Params params) {
  if (threadIdx.x < kStages) {
    InitBarrier(&GetRing().full[threadIdx.x], kGatherThreads + 1);
    InitBarrier(&GetRing().empty[threadIdx.x], kConsumers * kWarpgroup);
    FenceSharedForBulk();
  }
  if (threadIdx.x < kTaskSlots) {
    InitBarrier(&GetRing().posted[threadIdx.x], 1);
    InitBarrier(&GetRing().finished[threadIdx.x], kConsumers * kWarpgroup);
  }
  __syncthreads();
  const int warpgroup = Uniform(threadIdx.x / kWarpgroup);
  if (warpgroup == kConsumers) {
    ShrinkRegisters<32>();
    WaitForPreviousKernel();
    Produce<F>(params);
  } else {
    GrowRegisters<112>();
    Consume<F>(warpgroup);
  }
}

}  // namespace

cudaError_t LaunchExperts(const moe::Problem& problem, const int* ids, const moe::ExpertSet& shared,
                          __nv_bfloat16* reordered, cudaStream_t stream) {
  const moe::Sizes& sizes = problem.sizes;
  const int shared_tiles = shared.width ? CeilDiv(sizes.tokens, kSharedTileRows) : 0;
  static_assert(2 + moe::kMaxExperts * (1 + sizeof(moe::Tile) / sizeof(int)) <= moe::kCounterWords);
  int* row_token = problem.scratch + 2;
  int* stored = row_token + sizes.tokens * sizes.top_k;
  int* tiles = stored + shared_tiles + moe::MaxTiles(sizes, kTileRows);
  const moe::Grouping grouping = {problem.scratch, row_token, reinterpret_cast<moe::Tile*>(tiles)};
  const Params params = {sizes,        reordered, problem.routed,      shared,
                         shared_tiles, grouping,  problem.scratch + 1, stored};

  const size_t threads = size_t(sizes.tokens) * sizes.hidden / 16;
  const dim3 blocks(moe::GroupBlocks(sizes) + (threads - 1) / moe::kGroupThreads + 1);
  if (cudaError_t status = Launch(PrepareExpertsKernel, {blocks, moe::kGroupThreads}, stream,
                                  problem, ids, reordered, params)) {
    return status;
  }
  return moe::ForFormat(problem.routed.format, [&](auto format) {
    const LaunchShape shape = {dim3(SmCount()), kThreads, sizeof(Ring), true};
    return Launch(GroupedExpertsKernel<decltype(format)>, shape, stream, params);
  });
}

}  // namespace glm::hopper
