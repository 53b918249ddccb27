// A block owns 24 to 64 rows of the weights, and streams them through a ring in shared memory. In
// the middle of a chain it fills that ring while the kernels before it still run.
//
// After the warps that multiply come one that copies weights and one that copies tokens. Only the
// last waits for the previous kernel, and the others wait for its tokens.

#include <algorithm>

#include "common/device.cuh"
#include "common/launch.cuh"
#include "linear/linear.h"
#include "linear/stage.cuh"
#include "linear/wide.h"

namespace glm {
namespace {

using namespace linear;

constexpr int kMaxStages = 16;

template <typename Stage>
constexpr int kWarps = Stage::kTeams * kStepPanels;
template <typename Stage>
constexpr int kThreads = (kWarps<Stage> + 2) * 32;

// Followed by the inbox of a cluster, then the stages.
struct alignas(kTileAlignment) Barriers {
  uint64_t weights_landed[kMaxStages], tokens_landed[kMaxStages], released[kMaxStages], received;
};

struct Plan {
  // Tokens and weights, as `Stage` maps them.
  TileMap x, w;
  int block_rows, inbox_bytes, stages, stage_bytes;
  // In stages: how many are on their way while the ring first fills, and where the next kernel
  // starts.
  int early_depth, hand_over;
};

// Walks a block's steps along K, and their places in the ring.
struct Cursor {
  int first, count, at, done = 0, stage = 0;
  unsigned lap = 0;

  __device__ __forceinline__ explicit Cursor(const LinearArgs& args) {
    const int steps = CeilDiv(args.k, kStep), share = gridDim.x > 1 ? CeilDiv(steps, 2) : steps;
    first = blockIdx.x * share, count = min(share, steps - first);
    // Blocks start at different columns. In step with each other, they would all ask for the same
    // tokens, and for weights a power of two apart.
    at = blockIdx.y % count;
  }

  // The compiler would otherwise leave that work until after a wait.
  __device__ __forceinline__ void Pin() {
    first = Opaque(first), count = Opaque(count), at = Opaque(at);
  }

  __device__ __forceinline__ void Advance(const Plan& plan) {
    ++done;
    if (++at == count) at = 0;
    if (++stage == plan.stages) stage = 0, lap ^= 1;
  }
};

template <typename Stage>
__device__ __forceinline__ void CopyWeights(const LinearArgs& args, const Plan& plan,
                                            Barriers& barriers, char* stages) {
  if (threadIdx.x % 32) return;
#pragma unroll 1
  for (Cursor step(args); step.done < step.count; step.Advance(plan)) {
    if (step.done >= plan.stages) {
      WaitForPhase(barriers.released + step.stage, step.lap ^ 1);
    } else if (step.done >= plan.early_depth) {
      // Enough to keep memory busy. More would lengthen the queues in which earlier kernels wait.
      WaitForPhase(barriers.weights_landed + step.done - plan.early_depth, 0);
    }
    Stage::CopyWeights(stages + step.stage * plan.stage_bytes, args, plan.w, plan.block_rows,
                       step.first + step.at, barriers.weights_landed + step.stage);
  }
}

template <typename Stage>
__device__ __forceinline__ void CopyTokens(const LinearArgs& args, const Plan& plan,
                                           Barriers& barriers, char* stages) {
  Cursor step(args);
  step.Pin();
  char* const tokens = Opaque(stages + Stage::WeightBytes(plan.block_rows));
  if (threadIdx.x % 32) return;
  PrefetchMap(plan.x);
  WaitForPreviousKernel();
#pragma unroll 1
  for (; step.done < step.count; step.Advance(plan)) {
    uint64_t* const landed = barriers.tokens_landed + step.stage;
    if (step.done >= plan.stages) WaitForPhase(barriers.released + step.stage, step.lap ^ 1);
    ArriveExpecting(landed, args.tokens * kRowBytes);
    CopyTile(tokens + step.stage * plan.stage_bytes, plan.x, 0,
             (step.first + step.at) * kStepPanels, landed);
  }
}

template <typename Stage, int kRowTiles, int kTokenTiles>
__device__ __forceinline__ void MultiplyStages(float (&sums)[kRowTiles][kTokenTiles][4],
                                               const LinearArgs& args, const Plan& plan,
                                               Barriers& barriers, const char* stages) {
  const Stage stage(args, plan.block_rows, threadIdx.x / 32 % kStepPanels);
  const int count = Opaque(Cursor(args).count), team = threadIdx.x / (32 * kStepPanels);
#pragma unroll 1
  for (int step = team, at = team, lap = 0; step < count; step += Stage::kTeams) {
    WaitForPhase(barriers.weights_landed + at, lap);
    WaitForPhase(barriers.tokens_landed + at, lap);
    if (unsigned(step - plan.hand_over) < Stage::kTeams) LetNextKernelStart();
    stage.Multiply(sums, stages + at * plan.stage_bytes);
    if (step + plan.stages < count) ReleaseToBulk(barriers.released + at);
    if ((at += Stage::kTeams) >= plan.stages) at = team, lap ^= 1;
  }
}

__device__ __forceinline__ void StorePair(const LinearArgs& args, int token, int row, float2 sum) {
  const int at = token * args.n + row;
  if (args.output == LinearOutput::kBf16) {
    __nv_bfloat16* out = static_cast<__nv_bfloat16*>(args.out) + at;
    out[0] = __float2bfloat16(sum.x);
    if (row + 1 < args.n) out[1] = __float2bfloat16(sum.y);
  } else if (args.output == LinearOutput::kFloat) {
    float* out = static_cast<float*>(args.out) + at;
    out[0] = sum.x;
    if (row + 1 < args.n) out[1] = sum.y;
  } else {
    static_cast<__nv_bfloat16*>(args.out)[at >> 1] = __float2bfloat16(SwiGlu(sum.x, sum.y));
  }
}

// Two blocks of a cluster may split the depth. The second then sends its sums to the first.
template <typename Stage>
__global__ void __maxnreg__(Stage::kRegisters)
    LinearKernel(const LinearArgs args, const __grid_constant__ Plan plan) {
  constexpr int kRows = Stage::kRows, kRowTiles = kRows / 16, kWarps = glm::kWarps<Stage>;
  constexpr int kTokenTiles = Stage::kTokenTiles, kTokens = 8 * kTokenTiles, kSumStride = kRows + 4;
  Barriers& barriers = *Opaque(SharedMemory<Barriers>());
  float2* const inbox = reinterpret_cast<float2*>(&barriers + 1);
  char* const stages = reinterpret_cast<char*>(inbox) + plan.inbox_bytes;
  InitBarriers(barriers.weights_landed, plan.stages, 1);
  InitBarriers(barriers.tokens_landed, plan.stages, 1);
  InitBarriers(barriers.released, plan.stages, kStepPanels * 32);
  if (threadIdx.x == kThreads<Stage> - 32) InitBarrier(&barriers.received, 1);
  FenceSharedForBulk();
  if (gridDim.x > 1) ClusterArriveRelaxed();
  __syncthreads();
  if (threadIdx.x == 0 && blockIdx.x + 1 < gridDim.x)
    ArriveExpecting(&barriers.received, args.tokens * kRows * sizeof(float));
  if (gridDim.x > 1) ClusterWaitRelaxed();

  // The warps' sums take the ring's place. All warps meet for that, or racecheck reports a hazard.
  float* const parts = reinterpret_cast<float*>(stages);
  if (const int warp = threadIdx.x / 32, lane = threadIdx.x % 32; warp >= kWarps) {
    if (warp == kWarps) {
      CopyWeights<Stage>(args, plan, barriers, stages);
    } else {
      CopyTokens<Stage>(args, plan, barriers, stages);
    }
    __syncwarp();
    NamedBarrierSync(1, kThreads<Stage>);
  } else {
    float sums[kRowTiles][kTokenTiles][4] = {};
    float* const own = parts + (warp * kTokens + lane % 4 * 2) * kSumStride + lane / 4;
    MultiplyStages<Stage>(sums, args, plan, barriers, stages);
    NamedBarrierSync(1, kThreads<Stage>);
#pragma unroll
    for (int i = 0; i < kRowTiles * kTokenTiles * 4; ++i) {
      const int row_tile = i / 4 / kTokenTiles, token_tile = i / 4 % kTokenTiles;
      own[(8 * token_tile + i % 2) * kSumStride + 16 * row_tile + i % 4 / 2 * 8] =
          sums[row_tile][token_tile][i % 4] * Stage::kSumScale;
    }
  }
  // A thread takes one pair of rows, of every kTokensAtOnce-th token.
  constexpr int kPairs = kRows / 2, kTokensAtOnce = kThreads<Stage> / kPairs;
  constexpr int kPasses = CeilDiv(kTokens, kTokensAtOnce);
  const int first_token = threadIdx.x / kPairs, pair = threadIdx.x % kPairs;
  const int row = blockIdx.y * plan.block_rows + 2 * pair;
  const bool stores = 2 * pair < plan.block_rows && row < args.n;
  __syncthreads();
  if (first_token >= min(kTokensAtOnce, args.tokens)) return;

  float2 totals[kPasses] = {};
#pragma unroll
  for (int i = 0; i < kPasses * kWarps; ++i) {
    const int token = min(first_token + i / kWarps * kTokensAtOnce, kTokens - 1);
    const float2 term =
        Load<float2>(parts + (i % kWarps * kTokens + token) * kSumStride + 2 * pair);
    totals[i / kWarps].x += term.x, totals[i / kWarps].y += term.y;
  }
  if (blockIdx.x + 1 < gridDim.x) WaitForPhase(&barriers.received, 0);
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int token = first_token + pass * kTokensAtOnce;
    if (token >= args.tokens) break;
    float2 &total = totals[pass], *const sent = inbox + token * kPairs + pair;
    if (blockIdx.x == 1) {
      SendPair(sent, total, &barriers.received, 0);
      continue;
    }
    if (gridDim.x > 1) total.x += sent->x, total.y += sent->y;
    if (stores) StorePair(args, token, row, total);
  }
}

template <typename Stage>
cudaError_t LaunchFor(const LinearArgs& args, unsigned splits, cudaStream_t stream) {
  constexpr int kRows = Stage::kRows, kTokens = 8 * Stage::kTokenTiles;
  constexpr int kPartBytes = kWarps<Stage> * kTokens * (kRows + 4) * sizeof(float);
  Plan plan = {};
  // Leaving half a tile empty can bring more multiprocessors to bear.
  plan.block_rows = std::clamp(RoundUp(CeilDiv(args.n, SmCount() / splits), 8), kRows - 8, kRows);
  const dim3 grid(splits, CeilDiv(args.n, plan.block_rows));
  // The second block of a cluster may have one step fewer.
  const int steps = CeilDiv(CeilDiv(args.k, kStep), splits);
  const int weight_bytes = Stage::WeightBytes(plan.block_rows);
  plan.stage_bytes =
      RoundUp(std::max(weight_bytes + args.tokens * kRowBytes, Stage::kLeastBytes), kTileAlignment);
  plan.inbox_bytes = RoundUp((splits - 1) * kTokens * kRows * sizeof(float), kTileAlignment);
  // With more blocks than multiprocessors two share one, and each covers the other's start and end.
  const int shared_kib = int(grid.y) > SmCount() ? 113 : args.shared_kib;
  const int ring_bytes = shared_kib * 1024 - sizeof(Barriers) - plan.inbox_bytes;
  // A stage always goes to the same team, which so sees each of its phases.
  const int room = std::clamp(ring_bytes / plan.stage_bytes, 2, kMaxStages);
  plan.stages = std::min(room - room % Stage::kTeams, RoundUp(steps, Stage::kTeams));
  plan.early_depth = args.overlap ? Stage::kEarlyBytes / weight_bytes : plan.stages;
  plan.hand_over = std::max(steps - args.hand_over_steps, 0);
  if (cudaError_t status = Stage::Map(plan.w, args, plan.block_rows)) return status;
  if (cudaError_t status =
          MapTiles(plan.x, args.x, args.tokens, args.k, args.x_stride, args.tokens, kStepPanels)) {
    return status;
  }
  size_t shared =
      sizeof(Barriers) + plan.inbox_bytes + std::max(plan.stages * plan.stage_bytes, kPartBytes);
  // Blocks that arrive as multiprocessors come free would pair up on the first.
  if (shared_kib > 113) shared = std::max<size_t>(shared, 114 * 1024);
  LaunchShape shape{grid, kThreads<Stage>, shared, args.overlap, splits};
  shape.leave_shared = true;
  return Launch(LinearKernel<Stage>, shape, stream, args, plan);
}

template <template <int, int> typename Stage, int kRows>
cudaError_t LaunchForWeights(const LinearArgs& args, unsigned splits, cudaStream_t stream) {
  if (args.tokens <= 8) return LaunchFor<Stage<kRows, 1>>(args, splits, stream);
  if (args.tokens <= 16) return LaunchFor<Stage<kRows, 2>>(args, splits, stream);
  return LaunchFor<Stage<kRows, 4>>(args, splits, stream);
}

template <int kRowTiles>
cudaError_t LaunchForRows(const LinearArgs& args, unsigned splits, cudaStream_t stream) {
  return args.fp8_rows ? LaunchForWeights<Fp8Stage, 16 * kRowTiles>(args, splits, stream)
                       : LaunchForWeights<Bf16Stage, 16 * kRowTiles>(args, splits, stream);
}

}  // namespace

cudaError_t LaunchLinear(const LinearArgs& args, cudaStream_t stream) {
  if (args.tokens < 1 || args.n < 1 || args.k < 1 || args.k % kPanelColumns)
    return cudaErrorInvalidValue;
  if (SuitsWide(args)) return LaunchWide(args, stream);
  if (args.tokens > kMaxLinearTokens) return cudaErrorInvalidValue;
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
