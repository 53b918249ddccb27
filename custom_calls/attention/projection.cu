// A projection of up to 32 tokens for the middle of a chain: one block to a multiprocessor, which
// fills most of its shared memory with weights while the kernels before it still run.

#include <algorithm>

#include "attention/device.cuh"

namespace glm::attention {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * 32;
// Columns of a stage. Each warp multiplies 32 of them.
constexpr int kStep = kWarps * 32;
constexpr int kRowBytes = kStep * sizeof(Bf16);
constexpr int kMaxStages = 8;
constexpr int kBarrierBytes = 128;
// The next kernel starts this many steps before the end, so that its copies keep memory busy.
constexpr int kHandOverSteps = 4;

// Odd rows swap 64-byte halves, so that a fragment load meets no bank twice.
__device__ __forceinline__ int PieceOffset(int row, int piece) {
  return row * kRowBytes + (piece ^ (row & 1) << 2) * 16;
}

// WaitForCopies for a count known only at run time.
template <int kMost>
__device__ __forceinline__ void WaitForCopiesBut(int pending) {
  if (kMost == 0 || pending >= kMost) return WaitForCopies<kMost>();
  if constexpr (kMost > 0) WaitForCopiesBut<kMost - 1>(pending);
}

// Two blocks of a cluster may split the depth. The second then sends its sums to the first.
template <int kRowTiles, int kTokenTiles>
__global__ void __launch_bounds__(kThreads, 2)
    Project(const ProjectionParams p, int stages, bool overlap) {
  constexpr int kRows = 16 * kRowTiles, kTokens = 8 * kTokenTiles;
  constexpr int kStageBytes = (kRows + kTokens) * kRowBytes, kSumStride = kRows + 4;

  uint64_t* const received = SharedMemory<uint64_t>();
  float2* const inbox = reinterpret_cast<float2*>(SharedMemory() + kBarrierBytes);
  char* const shared =
      SharedMemory() + kBarrierBytes + (gridDim.x - 1) * kTokens * kRows * sizeof(float);
  if (gridDim.x > 1) {
    if (threadIdx.x == 0 && blockIdx.x == 0) {
      InitBarrier(received, 1);
      ArriveExpecting(received, p.tokens * kRows * sizeof(float));
    }
    AnnounceStart();
  }
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_row = blockIdx.y * kRows;
  const int steps = CeilDiv(CeilDiv(p.depth, kStep), gridDim.x);
  const int first_column = blockIdx.x * steps * kStep + lane * 8;

  // A warp copies whole rows of a stage.
  char* const to = shared + PieceOffset(warp, lane);
  auto copy_weights = [&](int step, int stage) {
    const int column = first_column + step * kStep;
    const Bf16* from = p.weights + size_t(first_row + warp) * p.depth + column;
#pragma unroll
    for (int row = 0; row < kRows; row += kWarps) {
      CopyAsync16(to + stage * kStageBytes + row * kRowBytes, from + row * p.depth,
                  column < p.depth && first_row + warp + row < p.rows);
    }
  };
  auto copy_tokens = [&](int step, int stage) {
    const int column = first_column + step * kStep;
#pragma unroll
    for (int token = 0; token < kTokens; token += kWarps) {
      if (token + warp >= p.tokens) break;
      CopyAsync16(to + stage * kStageBytes + (kRows + token) * kRowBytes,
                  p.x + (token + warp) * p.x_stride + column, column < p.depth);
    }
  };

  if (overlap) {
    // Two stages at a time: a burst would delay the loads that earlier kernels are waiting for.
    for (int step = 0; step < stages; ++step) {
      WaitForCopies<1>();
      copy_weights(step, step);
      CommitCopies();
    }
    WaitForPreviousKernel();
  }
  for (int step = 0; step < stages; ++step) {
    if (!overlap) copy_weights(step, step);
    copy_tokens(step, step);
    CommitCopies();
  }

  float sums[kRowTiles][kTokenTiles][4] = {};
  for (int step = 0, stage = 0; step < steps; ++step) {
    WaitForCopiesBut<kMaxStages - 1>(stages - 1);
    __syncthreads();
    if (step == (overlap ? 0 : max(steps - kHandOverSteps, 0))) LetNextKernelStart();

    const char* pieces = shared + stage * kStageBytes + PieceOffset(lane / 4, warp * 4 + lane % 4);

    uint4 x[kTokenTiles];
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j) x[j] = Load<uint4>(pieces + (kRows + 8 * j) * kRowBytes);
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      const uint4 upper = Load<uint4>(pieces + 16 * i * kRowBytes);
      const uint4 lower = Load<uint4>(pieces + (16 * i + 8) * kRowBytes);
#pragma unroll
      for (int j = 0; j < kTokenTiles; ++j) MmaEightColumns(sums[i][j], upper, lower, x[j]);
    }
    if (step + stages < steps) {
      __syncthreads();
      copy_weights(step + stages, stage);
      copy_tokens(step + stages, stage);
    }
    CommitCopies();
    if (++stage == stages) stage = 0;
  }
  __syncthreads();

  if (gridDim.x > 1) WaitForClusterStart();
  float* const parts = reinterpret_cast<float*>(shared);
#pragma unroll
  for (int i = 0; i < kRowTiles * kTokenTiles * 4; ++i) {
    const int row_tile = i / 4 / kTokenTiles, token_tile = i / 4 % kTokenTiles;
    const int row = 16 * row_tile + i % 4 / 2 * 8 + lane / 4;
    const int token = 8 * token_tile + lane % 4 * 2 + i % 2;
    parts[(warp * kTokens + token) * kSumStride + row] = sums[row_tile][token_tile][i % 4];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < p.tokens * kRows / 2; i += kThreads) {
    const int token = i / (kRows / 2), row = i % (kRows / 2) * 2;
    float2 sum = {};
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      const float2 term = Load<float2>(parts + (other * kTokens + token) * kSumStride + row);
      sum.x += term.x, sum.y += term.y;
    }
    if (blockIdx.x == 1) {
      SendPair(inbox + i, sum, received, 0);
      continue;
    }
    if (gridDim.x > 1) {
      WaitForPhase(received, 0);
      sum.x += inbox[i].x, sum.y += inbox[i].y;
    }
    if (first_row + row < p.rows)
      Store(p.out + token * p.rows + first_row + row, PackBf16(sum.x, sum.y));
  }
}

template <int kRowTiles, int kTokenTiles>
cudaError_t LaunchFor(const ProjectionParams& p, unsigned splits, bool overlap,
                      cudaStream_t stream) {
  constexpr int kRows = 16 * kRowTiles, kTokens = 8 * kTokenTiles;
  constexpr int kStageBytes = (kRows + kTokens) * kRowBytes;
  constexpr int kPartBytes = kWarps * kTokens * (kRows + 4) * sizeof(float);
  const int steps = CeilDiv(CeilDiv(p.depth, kStep), splits);
  const int stages = std::clamp(p.ring_kib * 1024 / kStageBytes, 1, std::min(steps, kMaxStages));
  const size_t inbox_bytes = (splits - 1) * kTokens * kRows * sizeof(float);
  const size_t shared = kBarrierBytes + inbox_bytes + std::max(stages * kStageBytes, kPartBytes);
  const dim3 grid(splits, CeilDiv(p.rows, kRows));
  return LaunchLink(Project<kRowTiles, kTokenTiles>,
                    {grid, dim3(kThreads), shared, overlap, splits}, stream, p, stages, overlap);
}

template <int kRowTiles>
cudaError_t LaunchForRows(const ProjectionParams& p, unsigned splits, bool overlap,
                          cudaStream_t stream) {
  if (p.tokens <= 8) return LaunchFor<kRowTiles, 1>(p, splits, overlap, stream);
  if (p.tokens <= 16) return LaunchFor<kRowTiles, 2>(p, splits, overlap, stream);
  return LaunchFor<kRowTiles, 4>(p, splits, overlap, stream);
}

}  // namespace

cudaError_t LaunchProjection(const ProjectionParams& p, bool overlap, cudaStream_t stream) {
  if (p.tokens > kMaxProjectedTokens) return cudaErrorInvalidValue;
  // As many blocks as there can be with a multiprocessor each.
  const int limit = SmCount();
  int row_tiles = 4, splits = 1, most = 0;
  for (int parts = 1; parts <= (p.depth > kStep ? 2 : 1); ++parts) {
    for (int tiles = 2; tiles <= 4; ++tiles) {
      const int blocks = parts * CeilDiv(p.rows, 16 * tiles);
      if (blocks > most && blocks <= limit) row_tiles = tiles, splits = parts, most = blocks;
    }
  }
  if (row_tiles == 2) return LaunchForRows<2>(p, splits, overlap, stream);
  if (row_tiles == 3) return LaunchForRows<3>(p, splits, overlap, stream);
  return LaunchForRows<4>(p, splits, overlap, stream);
}

}  // namespace glm::attention
