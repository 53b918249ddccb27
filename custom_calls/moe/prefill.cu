// The routed experts for many tokens: routes are grouped by expert into tiles of up to 64 rows,
// and a grouped GEMM runs twice. Weights are decoded in registers, once for each tile.
#include "common/device.cuh"
#include "common/launch.cuh"
#include "moe/formats.cuh"
#include "moe/grouping.cuh"

namespace glm::moe {
namespace {

constexpr int kTileRows = 64, kRowStep = 16;
// A warp multiplies one block of 64 weight rows by the whole tile.
constexpr int kWarps = 4, kThreads = 32 * kWarps;
// The padding spreads the tokens over the banks.
constexpr int kTokenStride = kBlock * sizeof(__nv_bfloat16) + 16;

template <typename F>
constexpr int kStageBytes = kWarps * F::kBlockBytes + kTileRows * kTokenStride;
// As many as let two blocks share an SM.
template <typename F>
constexpr int kStages = F::kBlockBytes > Fp8::kBlockBytes ? 2 : 4;

__global__ __launch_bounds__(kGroupThreads) void GroupKernel(const Sizes sizes, const int* ids,
                                                             int* route_map, Grouping grouping) {
  GroupRoutes<kTileRows, kRowStep>(sizes, ids, route_map, grouping);
}

struct Gemm {
  const __nv_bfloat16* x;
  const char* weights;
  const float* scales;
  __nv_bfloat16* out;
  int n_blocks, k_blocks;
  // Gate and up gathers its rows from `x`, and applies SwiGLU.
  bool is_down;
};

// A lane holds 8 neighbouring weight rows for each of its tokens, so it stores whole vectors.
template <int kTokenTiles>
__device__ __forceinline__ void Store(const Gemm& gemm, const Tile& tile, int n_block,
                                      float output_scale, const float (&sums)[kTokenTiles][4][4]) {
  const int group = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
  const float* scales = gemm.scales + tile.expert * 3;
  const float even_scale = scales[gemm.is_down ? 2 : 0] * output_scale;
  const float odd_scale = scales[gemm.is_down ? 2 : 1] * output_scale;
#pragma unroll
  for (int i = 0; i < 2 * kTokenTiles; ++i) {
    const int row = i / 2 * 8 + quad * 2 + i % 2;
    if (row >= tile.rows) continue;
    auto even = [&](int t) { return sums[i / 2][t][i % 2] * even_scale; };
    auto odd = [&](int t) { return sums[i / 2][t][2 + i % 2] * odd_scale; };
    auto pack = [](float low, float high) { return AsBits(__floats2bfloat162_rn(low, high)); };
    const size_t vector = (size_t(tile.first_row + row) * gemm.n_blocks + n_block) * 8 + group;
    if (gemm.is_down) {
      reinterpret_cast<uint4*>(gemm.out)[vector] = {pack(even(0), odd(0)), pack(even(1), odd(1)),
                                                    pack(even(2), odd(2)), pack(even(3), odd(3))};
    } else {
      auto gated = [&](int t) { return SwiGlu(even(t), odd(t)); };
      reinterpret_cast<uint2*>(gemm.out)[vector] = {pack(gated(0), gated(1)),
                                                    pack(gated(2), gated(3))};
    }
  }
}

template <typename F, int kTokenTiles>
__device__ __forceinline__ void MultiplyTile(const Gemm& gemm, const Tile& tile, int first_n_block,
                                             const int* row_token) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  // A warp past the last block repeats it, and stores nothing.
  const int n_block = min(first_n_block + warp, gemm.n_blocks - 1);
  const char* weights =
      gemm.weights + lane * 16 +
      (size_t(tile.expert) * gemm.n_blocks + n_block) * gemm.k_blocks * F::kBlockBytes;
  // Eight threads copy a token's 64 columns, so the block takes 16 tokens a pass.
  constexpr int kPasses = kTokenTiles / 2;
  const __nv_bfloat16* tokens[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = tile.first_row + min(pass * 16 + int(threadIdx.x / 8), tile.rows - 1);
    tokens[pass] = gemm.x + size_t(gemm.is_down ? row : row_token[row]) * gemm.k_blocks * kBlock +
                   threadIdx.x % 8 * 8;
  }
  auto stage_at = [](int step) { return SharedMemory() + step % kStages<F> * kStageBytes<F>; };
  auto copy = [&](int step) {
    if (step < gemm.k_blocks) {
      char* stage = stage_at(step);
#pragma unroll
      for (int at = 0; at < F::kBlockBytes; at += 32 * 16) {
        if (at + lane * 16 >= F::kBlockBytes) continue;
        CopyAsync16(stage + warp * F::kBlockBytes + at + lane * 16,
                    weights + step * F::kBlockBytes + at);
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        CopyAsync16(stage + kWarps * F::kBlockBytes + (pass * 16 + threadIdx.x / 8) * kTokenStride +
                        threadIdx.x % 8 * 16,
                    tokens[pass] + step * kBlock);
      }
    }
    CommitCopies();
  };

  float sums[kTokenTiles][4][4] = {};
  for (int step = 0; step < kStages<F> - 1; ++step) copy(step);
  for (int step = 0; step < gemm.k_blocks; ++step) {
    WaitForCopies<kStages<F> - 2>();
    __syncthreads();
    copy(step + kStages<F> - 1);
    const char* block = stage_at(step) + warp * F::kBlockBytes;
    const char* x =
        stage_at(step) + kWarps * F::kBlockBytes + lane / 4 * kTokenStride + lane % 4 * 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint4 b[kTokenTiles];
#pragma unroll
      for (int j = 0; j < kTokenTiles; ++j) {
        b[j] = *reinterpret_cast<const uint4*>(x + j * 8 * kTokenStride + half * 16);
      }
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        Fragments a;
        F::Dequantize(block, t, half, lane, a);
#pragma unroll
        for (int j = 0; j < kTokenTiles; ++j) MmaBf16(sums[j][t], a[0], b[j].x, b[j].y);
#pragma unroll
        for (int j = 0; j < kTokenTiles; ++j) MmaBf16(sums[j][t], a[1], b[j].z, b[j].w);
      }
    }
  }
  if (first_n_block + warp < gemm.n_blocks) Store(gemm, tile, n_block, F::kDequantizedScale, sums);
}

// Neighbouring blocks share a tile, and neighbouring tiles an expert, so L2 serves the repeats.
template <typename F>
__global__ __launch_bounds__(kThreads, 2) void GemmKernel(const Gemm gemm,
                                                          const Grouping grouping) {
  const int per_tile = CeilDiv(gemm.n_blocks, kWarps), index = blockIdx.x / per_tile;
  const Tile tile = grouping.tiles[index];
  if (index >= *grouping.tile_count) return;
  const int first_n_block = blockIdx.x % per_tile * kWarps;
  if (tile.rows <= 16) {
    MultiplyTile<F, 2>(gemm, tile, first_n_block, grouping.row_token);
  } else if (tile.rows <= 32) {
    MultiplyTile<F, 4>(gemm, tile, first_n_block, grouping.row_token);
  } else if (tile.rows <= 48) {
    MultiplyTile<F, 6>(gemm, tile, first_n_block, grouping.row_token);
  } else {
    MultiplyTile<F, 8>(gemm, tile, first_n_block, grouping.row_token);
  }
}

}  // namespace

cudaError_t LaunchPrefillExperts(const Problem& problem, const int* ids, cudaStream_t stream) {
  const Sizes& sizes = problem.sizes;
  const ExpertSet& set = problem.routed;
  const int routes = sizes.tokens * sizes.top_k, max_tiles = MaxTiles(sizes, kTileRows);
  static_assert(1 + kMaxExperts * sizeof(Tile) / sizeof(int) <= kCounterWords);
  const Grouping grouping = {problem.scratch, problem.scratch + 1,
                             reinterpret_cast<Tile*>(problem.scratch + 1 + routes)};
  if (cudaError_t status = Launch(GroupKernel, {dim3(GroupBlocks(sizes)), kGroupThreads}, stream,
                                  sizes, ids, problem.route_map, grouping)) {
    return status;
  }
  const int hidden = sizes.hidden / kBlock, width = set.width / kBlock;
  const Gemm gemms[] = {
      {problem.x, set.gate_up, set.scales, set.activations, 2 * width, hidden, false},
      {set.activations, set.down, set.scales, set.out, hidden, width, true}};
  return ForFormat(problem.routed.format, [&](auto format) {
    using F = decltype(format);
    for (const Gemm& gemm : gemms) {
      const LaunchShape shape{dim3(max_tiles * CeilDiv(gemm.n_blocks, kWarps)), kThreads,
                              kStages<F> * kStageBytes<F>};
      if (cudaError_t status = Launch(GemmKernel<F>, shape, stream, gemm, grouping)) return status;
    }
    return cudaSuccess;
  });
}

}  // namespace glm::moe
