// Projects 17 to 64 tokens. Each block of linear.cu would read about as many bytes of them as of
// its weights. So here a block takes many rows, and the blocks of a cluster split the depth.
//
// Four warps multiply, each half of the tokens by half of the rows. A fifth copies.

#include "linear/wide.h"

#include <algorithm>
#include <climits>

#include "common/device.cuh"
#include "common/launch.cuh"
#include "common/tiles.cuh"

namespace glm::linear {
namespace {

constexpr int kWarps = 4, kMultipliers = 32 * kWarps, kThreads = kMultipliers + 32;
constexpr int kMaxStages = 12, kMaxSplits = 4, kSharedBytes = 200 * 1024;

// Followed by the stages, of one panel of weights and one of tokens, then the inbox.
struct alignas(kTileAlignment) Barriers {
  uint64_t landed[kMaxStages], released[kMaxStages], received;
};

struct Plan {
  TileMap x, w;
  int stages;
};

// A warp has kTokenTiles x 16 tokens, and kRowTiles x 16 rows.
template <int kTokenTiles, int kRowTiles>
struct Shape {
  static constexpr int kTokens = 32 * kTokenTiles, kRows = 32 * kRowTiles;
  static constexpr int kWeightBytes = kRows * kPanelRowBytes;
  static constexpr int kStageBytes = kWeightBytes + kTokens * kPanelRowBytes;
  // Of 16 tokens by 16 rows. The blocks of a cluster take turns to add them up.
  static constexpr int kSquares = kTokenTiles * kRowTiles;
  static constexpr int kSquareBytes = 2 * kMultipliers * sizeof(float4);
  using Sums = float[kSquares][2][4];
};

template <typename S>
__device__ __forceinline__ void CopyStages(const LinearArgs& args, const Plan& plan,
                                           Barriers& barriers, char* stages, int first, int steps) {
  // Blocks start at different columns. In step with each other, they would all ask for the same
  // tokens at once.
  const int start = blockIdx.y % max(steps, 1);
  auto panel_of = [&](int step) {
    return first + start + step - (start + step < steps ? 0 : steps);
  };
  auto copy_weights = [&](int stage, int step) {
    ArriveExpecting(barriers.landed + stage, S::kWeightBytes + args.tokens * kPanelRowBytes);
    CopyTile(stages + stage * S::kStageBytes, plan.w, blockIdx.y * S::kRows, panel_of(step),
             barriers.landed + stage, /*read_once=*/true);
  };
  PrefetchMap(plan.x);
#pragma unroll 1
  for (int step = 0; step < min(plan.stages, steps); ++step) copy_weights(step, step);
  WaitForPreviousKernel();
  LetNextKernelStart();
#pragma unroll 1
  for (int step = 0, stage = 0, lap = 0; step < steps; ++step) {
    if (step >= plan.stages) {
      WaitForPhase(barriers.released + stage, lap ^ 1);
      copy_weights(stage, step);
    }
    CopyTile(stages + stage * S::kStageBytes + S::kWeightBytes, plan.x, 0, panel_of(step),
             barriers.landed + stage);
    if (++stage == plan.stages) stage = 0, lap ^= 1;
  }
}

// Rows past the last token hold old bytes, which reach only sums that are never stored.
template <int kTokenTiles, int kRowTiles, typename S = Shape<kTokenTiles, kRowTiles>>
__device__ __forceinline__ void MultiplyStages(typename S::Sums& sums, const Plan& plan,
                                               Barriers& barriers, const char* stages, int steps) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int tokens =
      Opaque(S::kWeightBytes + PieceOffset(0, warp / 2 * S::kTokens / 2 + lane % 16, lane / 16));
  const int rows =
      Opaque(PieceOffset(0, warp % 2 * S::kRows / 2 + lane / 16 * 8 + lane % 8, lane / 8 % 2));
  constexpr int kTileBytes = 16 * kPanelRowBytes;
#pragma unroll 1
  for (int step = 0, stage = 0, lap = 0; step < steps; ++step) {
    const char* panels = stages + stage * S::kStageBytes;
    WaitForPhase(barriers.landed + stage, lap);
#pragma unroll
    for (int piece = 0; piece < kPanelPieces; piece += 2) {
      uint32_t x[kTokenTiles][4], w[kRowTiles][4];
#pragma unroll
      for (int i = 0; i < kTokenTiles; ++i)
        LoadMatrices(x[i], panels + (tokens ^ piece * 16) + i * kTileBytes);
#pragma unroll
      for (int j = 0; j < kRowTiles; ++j)
        LoadMatrices(w[j], panels + (rows ^ piece * 16) + j * kTileBytes);
#pragma unroll
      for (int square = 0; square < S::kSquares; ++square) {
        const uint32_t (&b)[4] = w[square % kRowTiles];
        MmaBf16(sums[square][0], x[square / kRowTiles], b[0], b[1]);
        MmaBf16(sums[square][1], x[square / kRowTiles], b[2], b[3]);
      }
    }
    ReleaseToBulk(barriers.released + stage);
    if (++stage == plan.stages) stage = 0, lap ^= 1;
  }
}

template <int kTokenTiles, int kRowTiles, int kSplits>
__global__ void __launch_bounds__(kThreads, 1)
    WideLinearKernel(const LinearArgs args, const __grid_constant__ Plan plan) {
  using S = Shape<kTokenTiles, kRowTiles>;
  Barriers& barriers = *Opaque(SharedMemory<Barriers>());
  char* const stages = reinterpret_cast<char*>(&barriers + 1);
  InitBarriers(barriers.landed, plan.stages, 1);
  InitBarriers(barriers.released, plan.stages, kMultipliers);
  if (threadIdx.x == kMultipliers) InitBarrier(&barriers.received, 1);
  FenceSharedForBulk();
  ClusterArriveRelaxed();
  __syncthreads();
  const int rank = blockIdx.x;
  if (threadIdx.x == 0)
    ArriveExpecting(&barriers.received,
                    (kSplits - 1) * CeilDiv(S::kSquares - rank, kSplits) * S::kSquareBytes);
  ClusterWaitRelaxed();

  const int panels = args.k / kPanelColumns, first = panels * rank / kSplits;
  const int steps = panels * (rank + 1) / kSplits - first;
  if (threadIdx.x >= kMultipliers) {
    if (threadIdx.x == kMultipliers) CopyStages<S>(args, plan, barriers, stages, first, steps);
    return;
  }
  typename S::Sums sums = {};
  // A block may have no columns, and then nothing else keeps its stores back.
  if (steps == 0) WaitForPreviousKernel();
  MultiplyStages<kTokenTiles, kRowTiles>(sums, plan, barriers, stages, steps);

  // A thread sends to the same thread of the square's owner. `distance` counts back to the sender.
  float4* const inbox =
      reinterpret_cast<float4*>(stages + plan.stages * S::kStageBytes) + threadIdx.x;
  auto slot = [&](int square, int distance, int half) {
    return inbox + ((square / kSplits * (kSplits - 1) + distance - 1) * 2 + half) * kMultipliers;
  };
#pragma unroll
  for (int i = 0; i < 2 * S::kSquares; ++i) {
    const int owner = i / 2 % kSplits, distance = unsigned(owner - rank) % kSplits;
    const float (&sum)[4] = sums[i / 2][i % 2];
    if (distance)
      SendQuad(slot(i / 2, distance, i % 2), {sum[0], sum[1], sum[2], sum[3]}, &barriers.received,
               owner);
  }
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first_token = warp / 2 * S::kTokens / 2 + lane / 4;
  const int first_row = blockIdx.y * S::kRows + warp % 2 * S::kRows / 2 + lane % 4 * 2;
  auto* const out = reinterpret_cast<__nv_bfloat162*>(args.out);
  WaitForPhase(&barriers.received, 0);
#pragma unroll
  for (int i = 0; i < 2 * S::kSquares; ++i) {
    if (i / 2 % kSplits != rank) continue;
    float (&sum)[4] = sums[i / 2][i % 2];
#pragma unroll
    for (int distance = 1; distance < kSplits; ++distance) {
      const float4 term = *slot(i / 2, distance, i % 2);
      sum[0] += term.x, sum[1] += term.y, sum[2] += term.z, sum[3] += term.w;
    }
    const int row = first_row + i % (2 * kRowTiles) * 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = first_token + i / (2 * kRowTiles) * 16 + half * 8;
      if (token < args.tokens && row < args.n)
        out[(token * args.n + row) >> 1] = __floats2bfloat162_rn(sum[2 * half], sum[2 * half + 1]);
    }
  }
}

template <int kTokenTiles, int kRowTiles>
cudaError_t LaunchFor(const LinearArgs& args, unsigned splits, cudaStream_t stream) {
  using S = Shape<kTokenTiles, kRowTiles>;
  const int inbox_bytes = CeilDiv(S::kSquares, splits) * (splits - 1) * S::kSquareBytes;
  Plan plan;
  plan.stages = std::min((kSharedBytes - inbox_bytes) / S::kStageBytes, kMaxStages);
  if (cudaError_t status = MapTiles(plan.w, args.w, args.n, args.k, args.k, S::kRows, 1))
    return status;
  if (cudaError_t status =
          MapTiles(plan.x, args.x, args.tokens, args.k, args.x_stride, args.tokens, 1))
    return status;
  const size_t shared = sizeof(Barriers) + plan.stages * S::kStageBytes + inbox_bytes;
  LaunchShape shape{dim3(splits, CeilDiv(args.n, S::kRows)), kThreads, shared, args.overlap,
                    splits};
  shape.leave_shared = true;
  return Launch(splits == 2 ? WideLinearKernel<kTokenTiles, kRowTiles, 2>
                            : WideLinearKernel<kTokenTiles, kRowTiles, 4>,
                shape, stream, args, plan);
}

template <int kRowTiles>
cudaError_t LaunchForRows(const LinearArgs& args, unsigned splits, cudaStream_t stream) {
  return args.tokens <= 32 ? LaunchFor<1, kRowTiles>(args, splits, stream)
                           : LaunchFor<2, kRowTiles>(args, splits, stream);
}

}  // namespace

cudaError_t LaunchWide(const LinearArgs& args, cudaStream_t stream) {
  // The shape in which a multiprocessor reads least. Some are lost to the placing of large
  // clusters.
  int row_tiles = 0, splits = 0, least = INT_MAX;
  for (int parts = 2; parts <= kMaxSplits; parts *= 2) {
    for (int tiles = 2; tiles <= 4; ++tiles) {
      const int clusters = (parts > 2 ? SmCount() * 9 / 10 : SmCount()) / parts;
      const int waves = CeilDiv(CeilDiv(args.n, 32 * tiles), clusters);
      // Sending the sums costs about as much as this many more columns.
      const int cost = waves * (32 * tiles + args.tokens) * (args.k / parts + 64 * parts);
      if (cost < least) row_tiles = tiles, splits = parts, least = cost;
    }
  }
  if (row_tiles == 2) return LaunchForRows<2>(args, splits, stream);
  if (row_tiles == 3) return LaunchForRows<3>(args, splits, stream);
  return LaunchForRows<4>(args, splits, stream);
}

}  // namespace glm::linear
