// A block owns 24 to 64 rows of the weights, and streams them through a ring in shared memory. In
// the middle of a chain it fills that ring while the kernels before it still run.

#include <algorithm>

#include "common/device.cuh"
#include "common/launch.cuh"
#include "linear/linear.h"
#include "linear/stage.cuh"

namespace glm {
namespace {

using namespace linear;

constexpr int kThreads = 2 * kWarps * 32;
constexpr int kMaxStages = 8;
// The next kernel starts this many steps before the end, so that its copies keep memory busy.
constexpr int kHandOverSteps = 6;

// Followed by the inbox of a cluster, then the stages.
struct alignas(128) Barriers {
  uint64_t landed[kMaxStages], released[kMaxStages], received;
};

struct Plan {
  int block_rows, steps, stages, stage_bytes, hand_over;
};

struct Ring {
  int stage = 0;
  unsigned lap = 0;

  __device__ __forceinline__ void Advance(const Plan& plan) {
    if (++stage == plan.stages) stage = 0, lap ^= 1;
  }
};

template <typename Weights, int kTokens>
__device__ __forceinline__ void CopyStages(const LinearArgs& args, const Plan& plan,
                                           Barriers& barriers, char* stages) {
  const Weights weights(args, blockIdx.y * plan.block_rows, plan.block_rows);
  const RowCopier<kTokens> tokens = {args.x, args.x_stride, args.k, args.tokens, kTokens};
  // Blocks start at different columns. In step with each other, they would all ask for the same
  // tokens, and for weights a power of two apart.
  const int first_step = blockIdx.y % plan.steps;
  auto column_of = [&](int step) {
    step += first_step;
    return (blockIdx.x * plan.steps + (step < plan.steps ? step : step - plan.steps)) * kStep;
  };

  const int early = args.overlap ? plan.stages : 0;
#pragma unroll 1
  for (int step = 0; step < early; ++step) {
    // Three stages at a time: a burst would delay the loads that earlier kernels are waiting for.
    WaitForCopies<2>();
    weights.Copy(stages + step * plan.stage_bytes, column_of(step));
    CommitCopies();
  }
  WaitForPreviousKernel();
  Ring ring;
#pragma unroll 1
  for (int step = 0; step < plan.steps; ++step, ring.Advance(plan)) {
    char* stage = stages + ring.stage * plan.stage_bytes;
    WaitForPhase(barriers.released + ring.stage, ring.lap ^ 1);
    if (step >= early) weights.Copy(stage, column_of(step));
    tokens.Copy(stage + Weights::Bytes(plan.block_rows), column_of(step));
    ArriveAfterCopies(barriers.landed + ring.stage);
  }
}

template <typename Weights, int kRowTiles, int kTokenTiles>
__device__ __forceinline__ void MultiplyStages(float (&sums)[kRowTiles][kTokenTiles][4],
                                               const LinearArgs& args, const Plan& plan,
                                               Barriers& barriers, const char* stages) {
  WaitForPreviousKernel();
  Ring ring;
#pragma unroll 1
  for (int step = 0; step < plan.steps; ++step, ring.Advance(plan)) {
    const char* weights = stages + ring.stage * plan.stage_bytes;
    const char* tokens = weights + Weights::Bytes(plan.block_rows);
    WaitForPhase(barriers.landed + ring.stage, ring.lap);
    if (step == plan.hand_over) LetNextKernelStart();
    Weights::Multiply(sums, args, weights, tokens);
    Arrive(barriers.released + ring.stage);
  }
}

__device__ __forceinline__ void StorePair(const LinearArgs& args, int token, int row, float2 sum) {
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

// Two blocks of a cluster may split the depth. The second then sends its sums to the first.
template <typename Weights, int kTokenTiles>
__global__ void __launch_bounds__(kThreads, 2)
    LinearKernel(const LinearArgs args, const Plan plan) {
  constexpr int kRows = Weights::kRows, kRowTiles = kRows / 16, kTokens = 8 * kTokenTiles;
  constexpr int kSumStride = kRows + 4;
  Barriers& barriers = *SharedMemory<Barriers>();
  float2* const inbox = reinterpret_cast<float2*>(&barriers + 1);
  char* const stages = reinterpret_cast<char*>(inbox + (gridDim.x - 1) * kTokens * kRows / 2);
  if (threadIdx.x < kMaxStages) {
    InitBarrier(barriers.landed + threadIdx.x, kWarps * 32);
    InitBarrier(barriers.released + threadIdx.x, kWarps * 32);
  }
  if (threadIdx.x == 0) InitBarrier(&barriers.received, 1);
  if (gridDim.x > 1) ClusterArriveRelaxed();
  __syncthreads();
  if (threadIdx.x == 0 && blockIdx.x + 1 < gridDim.x)
    ArriveExpecting(&barriers.received, args.tokens * kRows * sizeof(float));

  // The warps' sums take the ring's place. All warps meet for that, or racecheck reports a hazard.
  float* const parts = reinterpret_cast<float*>(stages);
  if (const int warp = threadIdx.x / 32, lane = threadIdx.x % 32; warp >= kWarps) {
    CopyStages<Weights, kTokens>(args, plan, barriers, stages);
    NamedBarrierSync(1, kThreads);
  } else {
    float sums[kRowTiles][kTokenTiles][4] = {};
    MultiplyStages<Weights>(sums, args, plan, barriers, stages);
    NamedBarrierSync(1, kThreads);
#pragma unroll
    for (int i = 0; i < kRowTiles * kTokenTiles * 4; ++i) {
      const int row_tile = i / 4 / kTokenTiles, token_tile = i / 4 % kTokenTiles;
      const int row = 16 * row_tile + i % 4 / 2 * 8 + lane / 4;
      const int token = 8 * token_tile + lane % 4 * 2 + i % 2;
      parts[(warp * kTokens + token) * kSumStride + row] =
          sums[row_tile][token_tile][i % 4] * Weights::kSumScale;
    }
  }
  __syncthreads();

  if (gridDim.x > 1) ClusterWaitRelaxed();
  const int first_row = blockIdx.y * plan.block_rows;
  for (int i = threadIdx.x; i < args.tokens * kRows / 2; i += kThreads) {
    const int token = i / (kRows / 2), row = i % (kRows / 2) * 2;
    float2 sum = {};
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      const float2 term = Load<float2>(parts + (other * kTokens + token) * kSumStride + row);
      sum.x += term.x, sum.y += term.y;
    }
    if (blockIdx.x == 1) {
      SendPair(inbox + i, sum, &barriers.received, 0);
      continue;
    }
    if (gridDim.x > 1) {
      WaitForPhase(&barriers.received, 0);
      sum.x += inbox[i].x, sum.y += inbox[i].y;
    }
    if (row < plan.block_rows && first_row + row < args.n)
      StorePair(args, token, first_row + row, sum);
  }
}

template <typename Weights, int kTokenTiles>
cudaError_t LaunchFor(const LinearArgs& args, unsigned splits, cudaStream_t stream) {
  constexpr int kRows = Weights::kRows, kTokens = 8 * kTokenTiles;
  constexpr int kPartBytes = kWarps * kTokens * (kRows + 4) * sizeof(float);
  Plan plan;
  // Leaving half a tile empty can bring more multiprocessors to bear.
  plan.block_rows = std::clamp(RoundUp(CeilDiv(args.n, SmCount() / splits), 8), kRows - 8, kRows);
  plan.steps = CeilDiv(CeilDiv(args.k, kStep), splits);
  plan.stage_bytes = Weights::Bytes(plan.block_rows) + kTokens * kRowBytes;
  const dim3 grid(splits, CeilDiv(args.n, plan.block_rows));
  // With more blocks than multiprocessors two share one, and each covers the other's start and end.
  const int ring_bytes = (int(grid.y) > SmCount() ? 108 : 200) * 1024;
  const int wanted_bytes = args.stages * (plan.block_rows + kTokens) * kRowBytes;
  plan.stages =
      std::min({std::min(wanted_bytes, ring_bytes) / plan.stage_bytes, plan.steps, kMaxStages});
  plan.hand_over =
      args.overlap && !args.hands_over_late ? 0 : std::max(plan.steps - kHandOverSteps, 0);
  const size_t inbox_bytes = (splits - 1) * kTokens * kRows * sizeof(float);
  const size_t shared =
      sizeof(Barriers) + inbox_bytes + std::max(plan.stages * plan.stage_bytes, kPartBytes);
  LaunchShape shape{grid, kThreads, shared, args.overlap, splits};
  shape.leave_shared = true;
  return Launch(LinearKernel<Weights, kTokenTiles>, shape, stream, args, plan);
}

template <typename Weights>
cudaError_t LaunchForWeights(const LinearArgs& args, unsigned splits, cudaStream_t stream) {
  if (args.tokens <= 8) return LaunchFor<Weights, 1>(args, splits, stream);
  if (args.tokens <= 16) return LaunchFor<Weights, 2>(args, splits, stream);
  return LaunchFor<Weights, 4>(args, splits, stream);
}

template <int kRowTiles>
cudaError_t LaunchForRows(const LinearArgs& args, unsigned splits, cudaStream_t stream) {
  return args.fp8_rows ? LaunchForWeights<Fp8Weights<16 * kRowTiles>>(args, splits, stream)
                       : LaunchForWeights<Bf16Weights<16 * kRowTiles>>(args, splits, stream);
}

}  // namespace

cudaError_t LaunchLinear(const LinearArgs& args, cudaStream_t stream) {
  if (args.tokens < 1 || args.tokens > kMaxLinearTokens || args.n < 1 || args.k < 8 || args.k % 8) {
    return cudaErrorInvalidValue;
  }
  // As many blocks as there can be with a multiprocessor each.
  const int limit = SmCount();
  int row_tiles = 4, splits = 1, most = 0;
  for (int parts = 1; parts <= (args.k > kStep ? 2 : 1); ++parts) {
    for (int tiles = 2; tiles <= 4; ++tiles) {
      const int blocks = parts * CeilDiv(args.n, 16 * tiles);
      if (blocks > most && blocks <= limit) row_tiles = tiles, splits = parts, most = blocks;
    }
  }
  if (row_tiles == 2) return LaunchForRows<2>(args, splits, stream);
  if (row_tiles == 3) return LaunchForRows<3>(args, splits, stream);
  return LaunchForRows<4>(args, splits, stream);
}

}  // namespace glm
