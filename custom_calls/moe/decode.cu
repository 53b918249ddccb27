// Both GEMMs of every picked expert and of the shared one, in one kernel that never lets memory
// rest. Each SM runs one block. Its producer warp claims items from a global counter and streams
// their weights and tokens into a ring in shared memory; the consumer warps decode and multiply.
//
// All gate-and-up items come before all down items, and a down item waits only for its own tile.
// So an item waits only for ones that running blocks already hold, and the kernel cannot deadlock.
// Which block runs an item changes no bit of the result.
#include <algorithm>

#include "common/launch.cuh"
#include "moe/decode_consumer.cuh"
#include "moe/decode_producer.cuh"
#include "moe/router.h"

namespace glm::moe {
namespace {

// A last warp does the chores that would hold up the others.
constexpr int kProducerWarp = kConsumerWarps, kChoreWarp = kConsumerWarps + 1;
constexpr int kThreads = 32 * (kChoreWarp + 1);
static_assert(32 * kConsumerWarps >= kMaxExperts);

// Pulls the shared expert into L2 while routing leaves memory idle. It goes at about memory's own
// pace, because routing's loads would wait behind a burst.
__device__ __forceinline__ void PrefetchSharedExpert(const DecodeArgs& args) {
  constexpr int kPiece = 4096, kCyclesAPiece = 200;
  const int down_pieces = args.problem.sizes.hidden * args.shared.width * 2 / kPiece;
#pragma unroll 1
  for (int piece = blockIdx.x; piece < 3 * down_pieces; piece += gridDim.x) {
    const bool is_down = piece >= 2 * down_pieces;
    const char* matrix = is_down ? args.shared.down : args.shared.gate_up;
    PrefetchL2Bulk(matrix + size_t(is_down ? piece - 2 * down_pieces : piece) * kPiece, kPiece);
    Pause(kCyclesAPiece);
  }
}

template <typename F>
__global__ __launch_bounds__(kThreads,
                             1) void DecodeKernel(const __grid_constant__ DecodeArgs args) {
  Shared& shared = *SharedMemory<Shared>();
  const Sizes& sizes = args.problem.sizes;
  const int warp = threadIdx.x / 32, routes = sizes.tokens * sizes.top_k;
  if (threadIdx.x < kStages) {
    InitBarrier(&shared.full[threadIdx.x], 1);
    InitBarrier(&shared.empty[threadIdx.x], kConsumerWarps);
    if (threadIdx.x == 0) InitBarrier(&shared.planned, 1);
    FenceSharedForBulk();
  }
  shared.plan.Clear();
  __syncthreads();

  if (warp == kChoreWarp) {
    if (threadIdx.x % 32 == 0) PrefetchSharedExpert(args);
    __syncwarp();
    WaitForPreviousKernel();
    WaitForPhase(&shared.planned, 0);
    for (int route = blockIdx.x * 32 + threadIdx.x % 32; route < routes; route += gridDim.x * 32) {
      const unsigned id = __ldcg(args.ids + route);
      args.problem.route_map[route] =
          id < sizes.experts ? shared.plan.RowOf(route / sizes.top_k, id) : -1;
    }
    return PublishStored(shared, args.problem.scratch);
  }

  for (int i = threadIdx.x; i < sizes.experts * 3; i += 32 * kChoreWarp) {
    CopyAsync4(&shared.scales[i], args.problem.routed.scales + i);
  }
  CommitCopies();
  WaitForPreviousKernel();
  Producer<F> producer(args, shared);
  if (warp == kProducerWarp) producer.ClaimNext();
#pragma unroll 1
  for (int route = threadIdx.x; route < routes; route += 32 * kChoreWarp) {
    const unsigned id = __ldcg(args.ids + route);
    if (id < sizes.experts) shared.plan.Add(route / sizes.top_k, id);
  }
  WaitForCopies<0>();
  NamedBarrierSync(kPlanBarrier, 32 * kChoreWarp);
  if (threadIdx.x < kMaxExperts) MakeTiles<Geometry<F>::kTileRows>(shared.plan);
  NamedBarrierSync(kPlanBarrier, 32 * kChoreWarp);
  if (threadIdx.x == 0) Arrive(&shared.planned);

  if (warp == kProducerWarp) {
    producer.Run();
  } else {
    Consumer<F>(shared).Run();
  }
}

cudaError_t LaunchDecode(DecodeArgs args, int sms, cudaStream_t stream) {
  args.shared_groups = Divisor(2 * args.shared.width / kBlock);
  args.routed_groups = Divisor(2 * args.problem.routed.width / kBlock);
  args.down_groups = Divisor(CeilDiv(args.problem.sizes.hidden, kParts * kBlock));
  // A small model has too few items for every SM.
  const Sizes& sizes = args.problem.sizes;
  const int tiles = std::min(sizes.experts, sizes.tokens * sizes.top_k) + sizes.tokens / 8 + 1;
  const int groups = std::max(2 * args.problem.routed.width, sizes.hidden / kParts) / kBlock;
  LaunchShape shape{dim3(std::min(sms, tiles * groups)), kThreads, sizeof(Shared)};
  shape.overlap = true;
  return ForFormat(args.problem.format, [&](auto format) {
    return Launch(DecodeKernel<decltype(format)>, shape, stream, args);
  });
}

}  // namespace

cudaError_t LaunchDecodeBlock(const Problem& problem, const __nv_bfloat16* router,
                              const Selection& selection, const ExpertSet& shared, bool overlap,
                              cudaStream_t stream) {
  if (cudaError_t status = LaunchRouting(problem, router, selection, overlap, stream)) {
    return status;
  }
  return LaunchDecode({problem, selection.ids, shared}, SmCount(), stream);
}

cudaError_t LaunchDecodeExperts(const Problem& problem, const int* ids, int max_sms,
                                cudaStream_t stream) {
  if (cudaError_t status = LaunchPrepare(problem, stream)) return status;
  return LaunchDecode({problem, ids}, std::min(SmCount(), max_sms), stream);
}

}  // namespace glm::moe
