// A cluster owns 64 rows of the weights, and its blocks split K. That fills every SM whatever N is,
// while each block reads only its own slice of the tokens.
#include <algorithm>

#include "common/launch.cuh"
#include "linear/device.cuh"
#include "linear/linear.h"
#include "linear/tune.h"

namespace glm {
namespace {

constexpr int kThreads = 256;
constexpr int kRows = 64;
// Columns in a stage. A warp takes 32 of them, for 32 rows.
constexpr int kStep = 128;
constexpr int kWarpsAlongK = 4;
constexpr int kRowBytes = kStep * 2;
constexpr int kSumStride = kRows + 4;
constexpr int kMaxCluster = 8;

struct Plan {
  int splits, stages;
  // Steps beyond the first stages that are pulled into L2 at the start.
  int prefetch_steps;
  // The inbox for the cluster's partial sums follows the stages.
  int inbox_offset;
};

// Odd rows swap their 64-byte halves, so that a fragment load meets no bank twice.
__device__ __forceinline__ int PieceOffset(int row, int piece) {
  return row * kRowBytes + (piece ^ (row & 1) << 2) * 16;
}

__device__ __forceinline__ void WaitForOldestStage(int stages) {
  switch (stages) {
    case 2:
      return WaitForCopies<0>();
    case 3:
      return WaitForCopies<1>();
    case 4:
      return WaitForCopies<2>();
    case 5:
      return WaitForCopies<3>();
    default:
      return WaitForCopies<4>();
  }
}

__device__ __forceinline__ void StorePair(const LinearArgs& args, int token, int row, float2 sum) {
  if (row >= args.n) return;
  const size_t first = size_t(token) * args.out_stride;
  if (args.output == LinearOutput::kSwiGlu) {
    static_cast<__nv_bfloat16*>(args.out)[first + row / 2] = __float2bfloat16(SwiGlu(sum.x, sum.y));
  } else if (args.output == LinearOutput::kFloat) {
    float* out = static_cast<float*>(args.out) + first + row;
    out[0] = sum.x;
    if (row + 1 < args.n) out[1] = sum.y;
  } else {
    __nv_bfloat16* out = static_cast<__nv_bfloat16*>(args.out) + first + row;
    out[0] = __float2bfloat16(sum.x);
    if (row + 1 < args.n) out[1] = __float2bfloat16(sum.y);
  }
}

// Adds up `sums` [kWarpsAlongK, padded_tokens, kSumStride] over the warps, then over the cluster.
__device__ __forceinline__ void ReduceAndStore(const LinearArgs& args, const Plan& plan,
                                               const float* sums, int padded_tokens) {
  const int split = blockIdx.x, first_row = blockIdx.y * kRows;
  const int pairs = args.tokens * kRows / 2, share = CeilDiv(pairs, plan.splits);
  float2* inbox = reinterpret_cast<float2*>(SharedMemory() + plan.inbox_offset);
  for (int pair = threadIdx.x; pair < pairs; pair += kThreads) {
    const int token = pair / 32, row = pair % 32 * 2;
    float2 sum = {0, 0};
#pragma unroll
    for (int part = 0; part < kWarpsAlongK; ++part) {
      const float2 term = *reinterpret_cast<const float2*>(
          sums + (part * padded_tokens + token) * kSumStride + row);
      sum.x += term.x, sum.y += term.y;
    }
    if (plan.splits == 1) {
      StorePair(args, token, first_row + row, sum);
    } else {
      InClusterBlock(inbox, pair / share)[split * share + pair % share] = sum;
    }
  }
  if (plan.splits == 1) return;
  ClusterSync();
  for (int i = threadIdx.x; i < share && split * share + i < pairs; i += kThreads) {
    float2 sum = {0, 0};
    for (int source = 0; source < plan.splits; ++source) {
      const float2 term = inbox[source * share + i];
      sum.x += term.x, sum.y += term.y;
    }
    const int pair = split * share + i;
    StorePair(args, pair / 32, first_row + pair % 32 * 2, sum);
  }
}

// The weights are the MMA's 16-row operand, and tiles of 8 tokens the other.
template <int kTokenTiles>
__global__ __launch_bounds__(kThreads) void LinearKernel(const LinearArgs args, const Plan plan) {
  constexpr int kTokens = 8 * kTokenTiles, kStageBytes = (kRows + kTokens) * kRowBytes;
  char* const shared = SharedMemory();
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
  const int all_steps = CeilDiv(args.k, kStep), first_row = blockIdx.y * kRows;
  const int first_step = blockIdx.x * all_steps / plan.splits;
  const int steps = (blockIdx.x + 1) * all_steps / plan.splits - first_step;
  const int copy_row = threadIdx.x / 16, copy_piece = threadIdx.x % 16;

  auto copy_weights = [&](int step, int stage) {
    const int column = (first_step + step) * kStep + copy_piece * 8;
#pragma unroll
    for (int row = copy_row; row < kRows; row += 16) {
      const bool inside = first_row + row < args.n && column < args.k;
      CopyAsync16(shared + stage * kStageBytes + PieceOffset(row, copy_piece),
                  args.w + (inside ? size_t(first_row + row) * args.k + column : 0), inside);
    }
  };
  auto copy_tokens = [&](int step, int stage) {
    const int column = (first_step + step) * kStep + copy_piece * 8;
    for (int token = copy_row; token < args.tokens; token += 16) {
      CopyAsync16(shared + stage * kStageBytes + PieceOffset(kRows + token, copy_piece),
                  args.x + (column < args.k ? token * args.x_stride + column : 0), column < args.k);
    }
  };

  LetNextKernelStart();
  const int lead = plan.stages - 1;
  for (int step = 0; step < lead; ++step) {
    if (step < steps) copy_weights(step, step);
    if (args.overlap) continue;
    if (step < steps) copy_tokens(step, step);
    CommitCopies();
  }
  if (threadIdx.x % 4 == 0 && first_row + threadIdx.x / 4 < args.n) {
    const int from = (first_step + lead) * kStep;
    const int to = min((first_step + min(steps, lead + plan.prefetch_steps)) * kStep, args.k);
    if (from < to) {
      PrefetchL2Bulk(args.w + size_t(first_row + threadIdx.x / 4) * args.k + from, (to - from) * 2);
    }
  }
  // A block may be written to only once it has started.
  if (plan.splits > 1) ClusterSync();
  if (args.overlap) {
    WaitForPreviousKernel();
    for (int step = 0; step < lead; ++step) {
      if (step < steps) copy_tokens(step, step);
      CommitCopies();
    }
  }

  float sums[2][kTokenTiles][4] = {};
  const int part = warp / 2, warp_row = warp % 2 * 32;
  const int fragment = PieceOffset(group, part * 4 + quad);
  for (int step = 0, stage = 0, free_stage = lead; step < steps; ++step) {
    WaitForOldestStage(plan.stages);
    __syncthreads();
    if (step + lead < steps) {
      copy_weights(step + lead, free_stage);
      copy_tokens(step + lead, free_stage);
    }
    CommitCopies();
    if (step == max(steps - plan.stages, 0) && warp == 0) {
      PrefetchByGrid(args.prefetch, args.prefetch_bytes);
    }

    // A lane takes 8 neighbouring columns of both operands; the sum does not mind their order.
    auto load = [&](int row) {
      return *reinterpret_cast<const uint4*>(shared + stage * kStageBytes + row * kRowBytes +
                                             fragment);
    };
    uint32_t a[2][2][4];
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 w = load(warp_row + tile * 16 + half * 8);
        a[tile][0][half] = w.x, a[tile][0][2 + half] = w.y;
        a[tile][1][half] = w.z, a[tile][1][2 + half] = w.w;
      }
    }
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j) {
      const uint4 x = load(kRows + j * 8);
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        MmaBf16(sums[tile][j], a[tile][0], x.x, x.y);
        MmaBf16(sums[tile][j], a[tile][1], x.z, x.w);
      }
    }
    free_stage = stage;
    stage = stage == lead ? 0 : stage + 1;
  }

  __syncthreads();
  float* const block_sums = SharedMemory<float>();
#pragma unroll
  for (int j = 0; j < kTokenTiles; ++j) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int token = j * 8 + quad * 2 + i % 2, row = warp_row + i / 2 * 8 + group;
      block_sums[(part * kTokens + token) * kSumStride + row] = sums[i / 4][j][i % 4];
    }
  }
  __syncthreads();
  ReduceAndStore(args, plan, block_sums, kTokens);
}

template <int kTokenTiles>
cudaError_t LaunchFor(const LinearArgs& args, cudaStream_t stream) {
  constexpr int kTokens = 8 * kTokenTiles, kStageBytes = (kRows + kTokens) * kRowBytes;
  const int groups = CeilDiv(args.n, kRows), steps = CeilDiv(args.k, kStep);
  const int resident = SmCount() * (kTokens <= 32 ? 2 : 1);

  Plan plan;
  plan.splits =
      std::clamp(resident * 15 / 16 / groups, 1, std::min(kMaxCluster, CeilDiv(steps, 2)));
  plan.splits = Tune("LIN_SPLITS", plan.splits);
  plan.stages = std::min(Tune("LIN_STAGES", 4), CeilDiv(steps, plan.splits) + 1);
  plan.prefetch_steps = Tune("LIN_AHEAD", args.overlap ? 2 : 0);
  plan.inbox_offset = std::max(plan.stages * kStageBytes, kWarpsAlongK * kTokens * kSumStride * 4);
  const int inbox_bytes = plan.splits > 1 ? (args.tokens * kRows / 2 + kMaxCluster) * 8 : 0;

  LaunchShape shape{dim3(plan.splits, groups), kThreads, size_t(plan.inbox_offset + inbox_bytes)};
  shape.overlap = args.overlap;
  shape.cluster = plan.splits;
  shape.leave_shared = Tune("LIN_CARVE", 1);
  return Launch(LinearKernel<kTokenTiles>, shape, stream, args, plan);
}

}  // namespace

cudaError_t LaunchLinear(const LinearArgs& given, cudaStream_t stream) {
  if (given.tokens < 1 || given.tokens > kMaxLinearTokens || given.n < 1 || given.k < 64 ||
      given.k % 64 || given.x_stride % 8) {
    return cudaErrorInvalidValue;
  }
  LinearArgs args = given;
  if (args.x_stride == 0) args.x_stride = args.k;
  if (args.out_stride == 0) {
    args.out_stride = args.output == LinearOutput::kSwiGlu ? args.n / 2 : args.n;
  }
  if (args.tokens <= 8) return LaunchFor<1>(args, stream);
  if (args.tokens <= 16) return LaunchFor<2>(args, stream);
  if (args.tokens <= 32) return LaunchFor<4>(args, stream);
  if (args.tokens <= 64) return LaunchFor<8>(args, stream);
  return LaunchFor<16>(args, stream);
}

}  // namespace glm
