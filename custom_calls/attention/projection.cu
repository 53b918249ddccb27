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

// Odd rows swap 64-byte halves, so that a fragment load meets no bank twice.
__device__ __forceinline__ int PieceOffset(int row, int piece) {
  return row * kRowBytes + (piece ^ (row & 1) << 2) * 16;
}

template <int kRowTiles, int kTokenTiles>
__global__ void __launch_bounds__(kThreads, 2) Project(const ProjectionParams p, bool overlap) {
  constexpr int kRows = 16 * kRowTiles, kTokens = 8 * kTokenTiles;
  constexpr int kStageBytes = (kRows + kTokens) * kRowBytes, kSumStride = kRows + 4;
  STAMPK(p.id, 0);
  if (p.trigger == 0) LetNextKernelStart();
  char* const shared = SharedMemory();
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
    for (int step = 0; step < p.stages; ++step) {
      copy_weights(step, step);
      if (p.pace && step + 1 < p.stages) {
        CommitCopies();
        WaitForCopiesBut<1>(p.pace - 1);
      }
    }
    StartPrefetch(p.prefetch);
    WaitForPreviousKernel();
  }
  STAMPK(p.id, 1);
  for (int step = 0; step < p.stages; ++step) {
    if (!overlap) copy_weights(step, step);
    copy_tokens(step, step);
    CommitCopies();
  }

  float sums[kRowTiles][kTokenTiles][4] = {};
  for (int step = 0, stage = 0; step < steps; ++step) {
    WaitForCopiesBut<7>(p.stages - 1);
    __syncthreads();
    if (step == 0) STAMPK(p.id, 2);
    if (p.trigger && step == max(steps - p.trigger, 0)) LetNextKernelStart();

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
    if (step + p.stages < steps) {
      __syncthreads();
      copy_weights(step + p.stages, stage);
      copy_tokens(step + p.stages, stage);
    }
    CommitCopies();
    stage = stage + 1 == p.stages ? 0 : stage + 1;
  }
  __syncthreads();
  STAMPK(p.id, 3);

  float* const parts = SharedMemory<float>();
#pragma unroll
  for (int i = 0; i < kRowTiles * kTokenTiles * 4; ++i) {
    const int row_tile = i / 4 / kTokenTiles, token_tile = i / 4 % kTokenTiles;
    const int row = 16 * row_tile + i % 4 / 2 * 8 + lane / 4;
    const int token = 8 * token_tile + lane % 4 * 2 + i % 2;
    parts[(warp * kTokens + token) * kSumStride + row] = sums[row_tile][token_tile][i % 4];
  }
  __syncthreads();
  auto for_each_quad = [&](int first, int stride, auto visit) {
    for (int i = first; i < p.tokens * kRows / 4; i += stride) {
      const int token = i / (kRows / 4), row = i % (kRows / 4) * 4;
      visit(token, row, parts + token * kSumStride + row);
    }
  };
  auto store = [&](int token, int row, float4 sum) {
    if (first_row + row >= p.rows) return;
    Store(p.out + token * p.rows + first_row + row,
          uint2{PackBf16(sum.x, sum.y), PackBf16(sum.z, sum.w)});
  };
  for_each_quad(threadIdx.x, kThreads, [&](int token, int row, float* part) {
    float4 sum = {};
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      const float4 term = Load<float4>(part + other * kTokens * kSumStride);
      sum.x += term.x, sum.y += term.y, sum.z += term.z, sum.w += term.w;
    }
    gridDim.x == 1 ? store(token, row, sum) : Store(part, sum);
  });
  if (gridDim.x > 1) {
    ClusterArrive();
    ClusterWait();
    for_each_quad(
        threadIdx.x / 32 * 64 + blockIdx.x * 32 + lane, 2 * kThreads,
        [&](int token, int row, float* part) { store(token, row, SumOverCluster<2>(part)); });
    // A block's shared memory must outlive the other's reads.
    ClusterArrive();
    ClusterWait();
  }
  STAMPK(p.id, 4);
}

template <int kRowTiles, int kTokenTiles>
cudaError_t LaunchFor(ProjectionParams p, bool overlap, cudaStream_t stream) {
  constexpr int kRows = 16 * kRowTiles, kTokens = 8 * kTokenTiles;
  constexpr int kStageBytes = (kRows + kTokens) * kRowBytes;
  p.stages = std::clamp(p.stages * 1024 / kStageBytes, 1,
                        std::min(CeilDiv(CeilDiv(p.depth, kStep), p.splits), 8));
  const size_t shared = std::max(p.stages * kStageBytes, kWarps * kTokens * (kRows + 4) * 4);
  const dim3 grid(p.splits, CeilDiv(p.rows, kRows));
  return LaunchLink(Project<kRowTiles, kTokenTiles>,
                    {grid, dim3(kThreads), shared, overlap, unsigned(p.splits)}, stream, p,
                    overlap);
}

template <int kRowTiles>
cudaError_t LaunchForRows(const ProjectionParams& p, bool overlap, cudaStream_t stream) {
  if (p.tokens <= 8) return LaunchFor<kRowTiles, 1>(p, overlap, stream);
  if (p.tokens <= 16) return LaunchFor<kRowTiles, 2>(p, overlap, stream);
  return LaunchFor<kRowTiles, 4>(p, overlap, stream);
}

}  // namespace

cudaError_t LaunchProjection(const ProjectionParams& p, bool overlap, cudaStream_t stream) {
  if (p.tokens > kMaxProjectedTokens) return cudaErrorInvalidValue;
  if (p.row_tiles == 1) return LaunchForRows<1>(p, overlap, stream);
  if (p.row_tiles == 2) return LaunchForRows<2>(p, overlap, stream);
  if (p.row_tiles == 3) return LaunchForRows<3>(p, overlap, stream);
  return LaunchForRows<4>(p, overlap, stream);
}

}  // namespace glm::attention
