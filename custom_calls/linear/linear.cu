// A block owns 16 or 32 rows of the weights: more for more tokens, which every block must read too.
// Where that makes too few blocks to fill the GPU, a cluster of them splits K.
#include <algorithm>

#include "common/launch.cuh"
#include "linear/device.cuh"
#include "linear/linear.h"

namespace glm {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kMaxCluster = 8;

// A stage holds 16 KB of weights, of which each warp takes two pieces of 16 rows x 32 columns.
template <int kRowCount, int kTokenTileCount>
struct Geometry {
  static constexpr int kRows = kRowCount, kStep = 8192 / kRows, kRowBytes = 2 * kStep;
  static constexpr int kTokenTiles = kTokenTileCount, kTokens = 8 * kTokenTiles;
  static constexpr int kStageBytes = (kRows + kTokens) * kRowBytes;
  static constexpr int kWarpTiles = kRows / 16, kWarpSlices = 2 / kWarpTiles;
  static constexpr int kSumStride = kRows + 4;

  // Odd rows swap neighbouring runs of 64 bytes, so that a fragment load meets no bank twice.
  static __device__ int Offset(int row, int piece) {
    return row * kRowBytes + (piece ^ (row & 1) << 2) * 16;
  }
};

struct Plan {
  int splits, stages;
  // A barrier and the inbox for the cluster's partial sums follow the stages.
  int inbox_offset;
  // Pairs of neighbouring results that each block of the cluster adds up.
  int share;
};

__device__ __forceinline__ void WaitForOldestStage(int stages) {
  if (stages == 2) return WaitForCopies<0>();
  if (stages == 3) return WaitForCopies<1>();
  WaitForCopies<2>();
}

__device__ __forceinline__ void StorePair(const LinearArgs& args, int token, int row, float2 sum) {
  if (row >= args.n) return;
  const size_t first = size_t(token) * args.n;
  if (args.output == LinearOutput::kSwiGlu) {
    static_cast<__nv_bfloat16*>(args.out)[(first + row) / 2] =
        __float2bfloat16(SwiGlu(sum.x, sum.y));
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

// Adds up `sums` [kWarps, kTokens, kSumStride] over the warps, then over the cluster.
template <typename G>
__device__ __forceinline__ void ReduceAndStore(const LinearArgs& args, const Plan& plan,
                                               const float* sums, uint64_t* arrived, int owned) {
  constexpr int kPairs = G::kRows / 2;
  const int split = blockIdx.x, first_row = blockIdx.y * G::kRows;
  float2* inbox = reinterpret_cast<float2*>(arrived + 1);
  if (plan.splits > 1) WaitForClusterStart();
  for (int pair = threadIdx.x; pair < args.tokens * kPairs; pair += kThreads) {
    const int token = pair / kPairs, row = pair % kPairs * 2;
    float2 sum = {0, 0};
#pragma unroll
    for (int part = 0; part < kWarps; ++part) {
      const float2 term = *reinterpret_cast<const float2*>(
          sums + (part * G::kTokens + token) * G::kSumStride + row);
      sum.x += term.x, sum.y += term.y;
    }
    if (plan.splits == 1) {
      StorePair(args, token, first_row + row, sum);
    } else {
      SendPair(inbox + split * plan.share + pair % plan.share, sum, arrived, pair / plan.share);
    }
  }
  if (plan.splits == 1) return;
  WaitForPhase(arrived, 0);
  for (int i = threadIdx.x; i < owned; i += kThreads) {
    float2 sum = {0, 0};
#pragma unroll
    for (int source = 0; source < kMaxCluster; ++source) {
      if (source >= plan.splits) continue;
      const float2 term = inbox[source * plan.share + i];
      sum.x += term.x, sum.y += term.y;
    }
    const int pair = split * plan.share + i;
    StorePair(args, pair / kPairs, first_row + pair % kPairs * 2, sum);
  }
}

// The weights are the MMA's 16-row operand, and tiles of 8 tokens the other. A lane takes 8
// neighbouring columns of both; the sum does not mind their order.
template <typename G>
__device__ __forceinline__ void MultiplyStage(const char* stage, int warp,
                                              float (&sums)[G::kWarpTiles][G::kTokenTiles][4]) {
  const int group = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
#pragma unroll
  for (int slice = 0; slice < G::kWarpSlices; ++slice) {
    const char* mine = stage + G::Offset(group, (warp * G::kWarpSlices + slice) * 4 + quad);
    auto load = [&](int row) { return *reinterpret_cast<const uint4*>(mine + row * G::kRowBytes); };
    uint32_t a[G::kWarpTiles][2][4];
#pragma unroll
    for (int i = 0; i < 2 * G::kWarpTiles; ++i) {
      const uint4 w = load(i * 8);
      a[i / 2][0][i % 2] = w.x, a[i / 2][0][2 + i % 2] = w.y;
      a[i / 2][1][i % 2] = w.z, a[i / 2][1][2 + i % 2] = w.w;
    }
#pragma unroll
    for (int j = 0; j < G::kTokenTiles; ++j) {
      const uint4 x = load(G::kRows + j * 8);
#pragma unroll
      for (int tile = 0; tile < G::kWarpTiles; ++tile) {
        MmaBf16(sums[tile][j], a[tile][0], x.x, x.y);
        MmaBf16(sums[tile][j], a[tile][1], x.z, x.w);
      }
    }
  }
}

template <typename G>
__global__ __launch_bounds__(kThreads) void LinearKernel(const LinearArgs args, const Plan plan) {
  constexpr int kPieces = G::kRowBytes / 16, kRowsAPass = kThreads / kPieces;
  char* const shared = SharedMemory();
  const int all_steps = CeilDiv(args.k, G::kStep), first_row = blockIdx.y * G::kRows;
  const int first_step = blockIdx.x * all_steps / plan.splits;
  const int steps = (blockIdx.x + 1) * all_steps / plan.splits - first_step;
  const int copy_row = threadIdx.x / kPieces, copy_piece = threadIdx.x % kPieces;
  char* const copy_target = shared + G::Offset(copy_row, copy_piece);

  auto copy_weights = [&](int step, int stage) {
    const int column = (first_step + step) * G::kStep + copy_piece * 8;
#pragma unroll
    for (int row = 0; row < G::kRows; row += kRowsAPass) {
      const bool inside = first_row + copy_row + row < args.n && column < args.k;
      CopyAsync16(copy_target + stage * G::kStageBytes + row * G::kRowBytes,
                  args.w + (inside ? size_t(first_row + copy_row + row) * args.k + column : 0),
                  inside);
    }
  };
  auto copy_tokens = [&](int step, int stage) {
    const int column = (first_step + step) * G::kStep + copy_piece * 8;
#pragma unroll
    for (int token = 0; token < G::kTokens; token += kRowsAPass) {
      if (copy_row + token >= args.tokens) continue;
      CopyAsync16(copy_target + stage * G::kStageBytes + (G::kRows + token) * G::kRowBytes,
                  args.x + (column < args.k ? (copy_row + token) * args.k + column : 0),
                  column < args.k);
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
  uint64_t* const arrived = reinterpret_cast<uint64_t*>(shared + plan.inbox_offset);
  const int owned =
      max(0, min(plan.share, args.tokens * G::kRows / 2 - int(blockIdx.x) * plan.share));
  if (plan.splits > 1) {
    if (threadIdx.x == 0) {
      InitBarrier(arrived, 1);
      ArriveExpecting(arrived, owned * plan.splits * sizeof(float2));
    }
    AnnounceStart();
  }
  if (args.overlap) {
    WaitForPreviousKernel();
    for (int step = 0; step < lead; ++step) {
      if (step < steps) copy_tokens(step, step);
      CommitCopies();
    }
  }

  float sums[G::kWarpTiles][G::kTokenTiles][4] = {};
  const int warp = threadIdx.x / 32;
  for (int step = 0, stage = 0, free_stage = lead; step < steps; ++step) {
    WaitForOldestStage(plan.stages);
    __syncthreads();
    if (step + lead < steps) {
      copy_weights(step + lead, free_stage);
      copy_tokens(step + lead, free_stage);
    }
    CommitCopies();
    MultiplyStage<G>(shared + stage * G::kStageBytes, warp, sums);
    free_stage = stage;
    stage = stage == lead ? 0 : stage + 1;
  }

  __syncthreads();
  float* const block_sums = SharedMemory<float>();
#pragma unroll
  for (int j = 0; j < G::kTokenTiles; ++j) {
#pragma unroll
    for (int i = 0; i < 4 * G::kWarpTiles; ++i) {
      const int token = j * 8 + threadIdx.x % 4 * 2 + i % 2;
      const int row = i / 2 * 8 + threadIdx.x % 32 / 4;
      block_sums[(warp * G::kTokens + token) * G::kSumStride + row] = sums[i / 4][j][i % 4];
    }
  }
  __syncthreads();
  ReduceAndStore<G>(args, plan, block_sums, arrived, owned);
}

template <int kRows, int kTokenTiles>
cudaError_t LaunchFor(const LinearArgs& args, cudaStream_t stream) {
  using G = Geometry<kRows, kTokenTiles>;
  const int groups = CeilDiv(args.n, kRows), steps = CeilDiv(args.k, G::kStep);
  const int sms = SmCount();

  // Two or three blocks share an SM. There is room for a fourth stage only beside few tokens.
  Plan plan;
  plan.splits = std::clamp(sms * 3 / 2 / groups, 1, std::min(kMaxCluster, CeilDiv(steps, 2)));
  const int stages = G::kTokens <= 16 && groups <= 2 * sms ? 4 : 3;
  plan.stages = std::min(stages, CeilDiv(steps, plan.splits) + 1);
  plan.share = CeilDiv(args.tokens * kRows / 2, plan.splits);
  plan.inbox_offset =
      std::max(plan.stages * G::kStageBytes, kWarps * G::kTokens * G::kSumStride * 4);
  const int inbox_bytes = plan.splits > 1 ? (1 + plan.share * plan.splits) * sizeof(float2) : 0;

  LaunchShape shape{dim3(plan.splits, groups), kThreads, size_t(plan.inbox_offset + inbox_bytes)};
  shape.overlap = args.overlap;
  shape.cluster = plan.splits;
  shape.leave_shared = true;
  return Launch(LinearKernel<G>, shape, stream, args, plan);
}

}  // namespace

cudaError_t LaunchLinear(const LinearArgs& args, cudaStream_t stream) {
  if (args.tokens < 1 || args.tokens > kMaxLinearTokens || args.n < 1 || args.k < 64 ||
      args.k % 64) {
    return cudaErrorInvalidValue;
  }
  if (args.tokens <= 8) return LaunchFor<16, 1>(args, stream);
  if (args.tokens <= 16) return LaunchFor<32, 2>(args, stream);
  return LaunchFor<32, 4>(args, stream);
}

}  // namespace glm
