// Both GEMMs of every picked expert and of the shared one, in one kernel that never lets memory
// rest. Each SM runs one block. Its scheduler warp claims items from a global counter, two producer
// warps stream their weights and tokens into a ring in shared memory, the consumer warps decode and
// multiply, and a finisher warp stores the results.
//
// All gate-and-up items come before all down items, and a down item waits only for its own tile.
// So an item waits only for ones that running blocks already hold, and the kernel cannot deadlock.
// Which block runs an item changes no bit of the result.
#include <algorithm>

#include "common/launch.cuh"
#include "common/prefetch.cuh"
#include "moe/decode_consumer.cuh"
#include "moe/decode_finisher.cuh"
#include "moe/decode_producer.cuh"
#include "moe/decode_scheduler.cuh"
#include "moe/router.h"

namespace glm::moe {
namespace {

enum Warp { kSchedulerWarp = kConsumerWarps, kWeightWarp, kTokenWarp, kFinisherWarp, kWarps };
constexpr int kPlanBarrier = kScanBarrier + 1;
static_assert(32 * kConsumerWarps >= kMaxExperts);

// Where a warp arrives, all its lanes do, which is quicker than to meet and send one.
__device__ __forceinline__ void MakeBarriers(Shared& shared) {
  InitBarriers(shared.announced, kItemSlots, 1);
  InitBarriers(shared.full, kStages, 2);
  InitBarriers(shared.empty, kStages, 32 * kConsumerWarps);
  if (threadIdx.x == 32 * kFinisherWarp) {
    InitBarrier(&shared.planned, kMaxExperts);
    InitBarrier(&shared.wanted, 32);
    InitBarrier(&shared.sums_full, 32 * kConsumerWarps);
    InitBarrier(&shared.sums_empty, 32);
  }
  FenceSharedForBulk();
}

// Run by the block's first kMaxExperts threads.
template <typename F>
__device__ __forceinline__ void MakePlan(const DecodeArgs& args, Shared& shared) {
  const Sizes& sizes = args.problem.sizes;
  unsigned ids[kMaxDecodeRoutes / kMaxExperts];
#pragma unroll
  for (int i = 0; i < kMaxDecodeRoutes / kMaxExperts; ++i) {
    const int route = i * kMaxExperts + threadIdx.x;
    ids[i] = route < sizes.tokens * sizes.top_k ? __ldcg(args.ids + route) : -1;
  }
#pragma unroll
  for (int i = 0; i < kMaxDecodeRoutes / kMaxExperts; ++i) {
    const int token = args.top_k.Divide(i * kMaxExperts + threadIdx.x);
    if (ids[i] < sizes.experts) shared.plan.Add(token, ids[i]);
  }
  NamedBarrierSync(kPlanBarrier, kMaxExperts);
  MakeTiles<Geometry<F>::kTileRows>(shared.plan);
  Arrive(&shared.planned);
}

// One warp of each block writes a share.
__device__ __forceinline__ void WriteRouteMap(const DecodeArgs& args, Shared& shared) {
  const Sizes& sizes = args.problem.sizes;
  WaitForPhase(&shared.planned, 0);
  for (int route = blockIdx.x * 32 + threadIdx.x % 32; route < sizes.tokens * sizes.top_k;
       route += gridDim.x * 32) {
    const unsigned id = __ldcg(args.ids + route);
    args.problem.route_map[route] =
        id < sizes.experts ? shared.plan.RowOf(args.top_k.Divide(route), id) : -1;
  }
  __syncwarp();
}

// The limit on registers leaves room for the selection kernel before it and the exchange after it.
template <typename Layer>
__global__ __maxnreg__(72) void DecodeKernel(const __grid_constant__ DecodeArgs args) {
  Shared& shared = *Opaque(SharedMemory<Shared>());
  // The shuffle tells the compiler that a warp's lanes agree.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  MakeBarriers(shared);
  shared.plan.Clear();
  __syncthreads();
  // Memory is idle while the experts are being picked.
  constexpr int kTurns = 8, kCyclesATurn = 300;
  if (threadIdx.x == 32 * (kConsumerWarps - 1))
    PrefetchInTurns(args.upcoming, kTurns, kCyclesATurn);
  LetNextKernelStart();
  __syncwarp();
  WaitForPreviousKernel();

  if (warp < kConsumerWarps) {
    if (warp < kMaxExperts / 32) MakePlan<typename Layer::Routed>(args, shared);
    Consumer<Layer>(shared, warp).Run();
  } else if (warp == kSchedulerWarp) {
    Scheduler<Layer>(args, shared).Run();
  } else if (warp == kWeightWarp) {
    CopyWeights<Layer>(args, shared);
  } else if (warp == kTokenWarp) {
    CopyTokens<Layer>(args, shared);
  } else {
    WriteRouteMap(args, shared);
    FinishItems<Layer>(args, shared);
  }
}

cudaError_t LaunchDecode(DecodeArgs args, int sms, cudaStream_t stream) {
  // Down items for each block that are claimed singly: as long as one of the shared expert's takes.
  constexpr int kLateItems = 4;
  // About as long as a tall item on every SM. It sets the order of sums, so no GPU has its own.
  constexpr int kFlatItems = 512;
  const Sizes& sizes = args.problem.sizes;
  args.top_k = Divisor(sizes.top_k);
  args.shared_groups = Divisor(2 * args.shared.width / kBlock);
  args.routed_groups = Divisor(2 * args.problem.routed.width / kBlock);
  args.tall_groups = Divisor(CeilDiv(args.routed_groups.value, kParts));
  args.down_groups = Divisor(CeilDiv(sizes.hidden, kParts * kBlock));
  args.down_bundles = Divisor(CeilDiv(args.down_groups.value, kBundle));
  const bool in_fp8 = args.shared.format == Format::kFp8;
  const int shared_rows = in_fp8 ? Geometry<Fp8>::kTileRows : Geometry<Bf16>::kTileRows;
  args.shared_tiles = args.shared.width ? CeilDiv(sizes.tokens, shared_rows) : 0;
  // A small model has too few items for every SM.
  const int tiles = std::min(sizes.experts, sizes.tokens * sizes.top_k) + sizes.tokens / 8 + 1;
  const int groups = std::max(args.routed_groups.value, args.down_groups.value);
  const int blocks = std::min(sms, tiles * groups);
  args.late_gate_up_tiles = CeilDiv(kFlatItems, args.routed_groups.value);
  args.late_down_tiles = CeilDiv(kLateItems * blocks, args.down_groups.value);
  LaunchShape shape{dim3(blocks), 32 * kWarps, sizeof(Shared)};
  // A multiprocessor keeps its split of L1 and shared memory for as long as kernels overlap on it.
  shape.overlap = shape.leave_shared = true;
  return ForFormat(args.problem.routed.format, [&](auto format) {
    using Routed = decltype(format);
    return Launch(in_fp8 ? DecodeKernel<Formats<Routed, Fp8>> : DecodeKernel<Formats<Routed, Bf16>>,
                  shape, stream, args);
  });
}

}  // namespace

cudaError_t LaunchDecodeBlock(const Problem& problem, const __nv_bfloat16* router,
                              const Selection& selection, const ExpertSet& shared, bool overlap,
                              cudaStream_t stream) {
  // The shared expert is the one that is known before routing. Gate and up are twice its down.
  const int blocks = shared.width / kBlock * (problem.sizes.hidden / kBlock);
  const int pieces = blocks * int(shared.format) / Upcoming::kPiece;
  if (cudaError_t status = LaunchRouting(problem, shared.format, router, selection,
                                         {shared.gate_up, 2 * pieces}, overlap, stream)) {
    return status;
  }
  return LaunchDecode({problem, selection.ids, shared, {shared.down, pieces}}, SmCount(), stream);
}

cudaError_t LaunchDecodeExperts(const Problem& problem, const int* ids, int max_sms,
                                cudaStream_t stream) {
  if (cudaError_t status = LaunchPrepare(problem, stream)) return status;
  return LaunchDecode({problem, ids}, std::min(SmCount(), max_sms), stream);
}

}  // namespace glm::moe
