// Applies Wv where attention was not cut into runs. Nothing is left to merge, so each head is a
// plain product, of which a block makes 64 tokens by 64 values.

#include "attention/device.cuh"
#include "common/tiles.cuh"

namespace glm::attention {
namespace {

constexpr int kSide = 64, kThreads = 256;
// The depth arrives in pieces, so that multiplying starts early.
constexpr int kStages = 4, kStagePanels = kLatent / kPanelColumns / kStages;
constexpr int kPanelBytes = kSide * kPanelRowBytes;

struct Maps {
  TileMap attended, weights;
};

struct Shared {
  struct {
    char attended[kStagePanels][kPanelBytes], weights[kStagePanels][kPanelBytes];
  } stages[kStages];
  uint64_t landed[kStages];
};

__global__ void __launch_bounds__(kThreads)
    ProjectWholeValues(const ValueParams p, const __grid_constant__ Maps maps) {
  LetNextKernelStart();
  Shared& shared = *SharedMemory<Shared>();
  InitBarriers(shared.landed, kStages, 1);
  FenceSharedForBulk();
  __syncthreads();
  const int head = blockIdx.y, width = p.value_width;
  if (threadIdx.x == 0) {
    PrefetchMap(maps.attended);
    for (int i = 0; i < kStages; ++i) {
      ArriveExpecting(shared.landed + i, sizeof shared.stages[i]);
      CopyTile(shared.stages[i].weights, maps.weights,
               head * (p.nope + width) + p.nope + blockIdx.x * kSide, i * kStagePanels,
               shared.landed + i);
    }
    WaitForPreviousKernel();
    for (int i = 0; i < kStages; ++i) {
      CopyTile(shared.stages[i].attended, maps.attended, blockIdx.z * kSide,
               (head * kStages + i) * kStagePanels, shared.landed + i);
    }
  }
  __syncwarp();

  // A warp takes 16 tokens by 32 values. Rows past the head's own give sums that are never stored.
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int x_offset = PieceOffset(0, warp / 2 * 16 + lane % 16, lane / 16);
  const int w_offset = PieceOffset(0, warp % 2 * 32 + lane / 16 * 8 + lane % 8, lane / 8 % 2);
  float sums[4][4] = {};
#pragma unroll 1
  for (int i = 0; i < kStages; ++i) {
    WaitForPhase(shared.landed + i, 0);
#pragma unroll
    for (int step = 0; step < kStagePanels * 4; ++step) {
      const int panel = step / 4, turn = step % 4 * 32;
      uint32_t x[4], w[4];
      LoadMatrices(x, shared.stages[i].attended[panel] + (x_offset ^ turn));
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        LoadMatrices(w,
                     shared.stages[i].weights[panel] + (w_offset ^ turn) + j * 8 * kPanelRowBytes);
        MmaBf16(sums[j], x, w[0], w[1]);
        MmaBf16(sums[j + 1], x, w[2], w[3]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int token = blockIdx.z * kSide + warp / 2 * 16 + i % 2 * 8 + lane / 4;
    const int value = blockIdx.x * kSide + warp % 2 * 32 + i / 2 * 8 + lane % 4 * 2;
    if (token < p.partials.tokens && value < width) {
      Store(p.values + (token * p.partials.heads + head) * width + value,
            PackBf16(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]));
    }
  }
}

}  // namespace

cudaError_t LaunchWholeValues(const ValueParams& p, bool overlap, cudaStream_t stream) {
  const int tokens = p.partials.tokens, heads = p.partials.heads, columns = heads * kLatent;
  Maps maps;
  if (cudaError_t status = MapTiles(maps.attended, p.partials.outputs, tokens, columns, columns,
                                    kSide, kStagePanels)) {
    return status;
  }
  if (cudaError_t status = MapTiles(maps.weights, p.kv_up, heads * (p.nope + p.value_width),
                                    kLatent, kLatent, kSide, kStagePanels)) {
    return status;
  }
  const dim3 grid(CeilDiv(p.value_width, kSide), heads, CeilDiv(tokens, kSide));
  return LaunchLink(ProjectWholeValues, {grid, kThreads, sizeof(Shared), overlap}, stream, p, maps);
}

}  // namespace glm::attention
