#include "moe/router.h"

#include <algorithm>

#include "common/device.cuh"
#include "common/launch.cuh"
#include "moe/formats.cuh"
#include "moe/select.cuh"

namespace glm::moe {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kBlockExperts = 16, kTokenTiles = 4, kBlockTokens = 8 * kTokenTiles;

struct RouterShared {
  uint64_t arrived;
  float4 warp_sums[kWarps][kTokenTiles][32];
  // Then the rows: the experts', and the tokens'.
};

// The padding keeps a fragment load from meeting a bank twice.
__host__ __device__ constexpr int RowBytes(int run) { return 2 * run + 64; }

// A block multiplies 16 experts by 32 tokens over one `run` of columns, all fetched at once.
__global__ __launch_bounds__(kThreads) void RouterKernel(const Sizes sizes, const __nv_bfloat16* x,
                                                         const __nv_bfloat16* router, float* logits,
                                                         int run) {
  RouterShared& shared = *SharedMemory<RouterShared>();
  char* const rows = SharedMemory() + sizeof(RouterShared);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, group = lane / 4, quad = lane % 4;
  const int first_expert = blockIdx.x * kBlockExperts, first_token = blockIdx.z * kBlockTokens;
  const int start = blockIdx.y * run, columns = min(run, sizes.hidden - start);
  const int tokens = min(kBlockTokens, sizes.tokens - first_token);
  LetNextKernelStart();
  if (threadIdx.x == 0) {
    InitBarrier(&shared.arrived, 1);
    ArriveExpecting(&shared.arrived, (kBlockExperts + tokens) * columns * 2);
    FenceSharedForBulk();
  }
  __syncthreads();
  if (const int row = lane * kWarps + warp; row < kBlockExperts + tokens) {
    const __nv_bfloat16* from =
        row < kBlockExperts ? router + min(first_expert + row, sizes.experts - 1) * sizes.hidden
                            : x + (first_token + row - kBlockExperts) * sizes.hidden;
    CopyBulk(rows + row * RowBytes(run), from + start, columns * 2, &shared.arrived);
  }
  WaitForPhase(&shared.arrived, 0);
  __syncwarp();

  // A lane takes 8 neighbouring columns of both operands; the sum does not mind their order.
  float sums[kTokenTiles][4] = {};
  for (int column = warp * 32 + quad * 8; column < columns; column += kThreads) {
    auto load = [&](int row) {
      return *reinterpret_cast<const uint4*>(rows + (row + group) * RowBytes(run) + column * 2);
    };
    const uint4 lower = load(0), upper = load(8);
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j) {
      if (j * 8 >= tokens) continue;
      const uint4 b = load(kBlockExperts + j * 8);
      MmaBf16(sums[j], {lower.x, upper.x, lower.y, upper.y}, b.x, b.y);
      MmaBf16(sums[j], {lower.z, upper.z, lower.w, upper.w}, b.z, b.w);
    }
  }
#pragma unroll
  for (int j = 0; j < kTokenTiles; ++j) {
    shared.warp_sums[warp][j][lane] = {sums[j][0], sums[j][2], sums[j][1], sums[j][3]};
  }
  __syncthreads();

  // Each thread adds up two experts' logits for one token.
  const int token = warp / 2 * 8 + quad * 2 + warp % 2;
  if (token >= tokens) return;
  float2 total = {0, 0};
#pragma unroll
  for (int other = 0; other < kWarps; ++other) {
    const float2 term =
        reinterpret_cast<float2*>(&shared.warp_sums[other][warp / 2][lane])[warp % 2];
    total.x += term.x, total.y += term.y;
  }
  float* out = logits + (blockIdx.y * sizes.tokens + first_token + token) * kMaxExperts;
  out[first_expert + group] = total.x, out[first_expert + 8 + group] = total.y;
}

// A block a token, of which `threads` threads take part.
__device__ __forceinline__ void Prepare(const Problem& problem, float token_scale, int thread,
                                        int threads) {
  constexpr int kBatch = 8, kSlabPieces = kSlabColumns / 8;
  const int token = blockIdx.x, pieces = problem.sizes.hidden / 8;
  const uint4* const from = reinterpret_cast<const uint4*>(problem.x) + token * pieces;
  uint4* const scratch = reinterpret_cast<uint4*>(problem.scratch);
  uint4* const copy = scratch + kCounterWords / 4 + token * pieces;
  uint4* const slabs = scratch + SlabStartWords(problem.sizes) / 4;
  auto scaled = [&](uint32_t bits) {
    return AsBits(__hmul2(AsPair(bits), __float2bfloat162_rn(token_scale)));
  };
  for (int first = thread; first < pieces; first += kBatch * threads) {
    uint4 x[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) x[i] = __ldg(from + min(first + i * threads, pieces - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int piece = first + i * threads;
      if (piece >= pieces) continue;
      copy[piece] = {scaled(x[i].x), scaled(x[i].y), scaled(x[i].z), scaled(x[i].w)};
      const int row = piece / kSlabPieces * problem.sizes.tokens + token;
      slabs[row * (kSlabTokenBytes / 16) + piece % kSlabPieces] = x[i];
    }
  }
  for (int i = token * threads + thread; i < kCounterWords / 4; i += gridDim.x * threads) {
    scratch[i] = {};
  }
}

__global__ void PrepareKernel(const Problem problem, float token_scale) {
  LetNextKernelStart();
  Prepare(problem, token_scale, threadIdx.x, kThreads);
}

__device__ __forceinline__ void Select(const Sizes& sizes, const Selection& selection, int token) {
  const LaneBias bias(selection.bias, sizes.experts);
  WaitForPreviousKernel();
  WriteRoutes(sizes, selection, PickExperts(sizes, selection, bias, token), token);
}

// A block a token. It runs beside the router, which touches nothing that Prepare() does.
__global__ __launch_bounds__(kThreads, 2) void SelectAndPrepareKernel(const Problem problem,
                                                                      const Selection selection,
                                                                      float token_scale) {
  LetNextKernelStart();
  if (threadIdx.x < 32) return Select(problem.sizes, selection, blockIdx.x);
  Prepare(problem, token_scale, threadIdx.x - 32, blockDim.x - 32);
}

__global__ void SelectKernel(const Sizes sizes, const Selection selection) {
  const int token = blockIdx.x * kWarps + threadIdx.x / 32;
  if (token < sizes.tokens) Select(sizes, selection, token);
}

float TokenScale(Format format) {
  return ForFormat(format, [](auto type) { return decltype(type)::kTokenScale; });
}

}  // namespace

cudaError_t LaunchRouting(const Problem& problem, const __nv_bfloat16* router, Selection selection,
                          cudaStream_t stream) {
  const Sizes& sizes = problem.sizes;
  const int run = CeilDiv(sizes.hidden / kBlock, kMaxLogitParts) * kBlock;
  selection.parts = CeilDiv(sizes.hidden, run);
  const int rows = kBlockExperts + std::min(CeilDiv(sizes.tokens, 8) * 8, kBlockTokens);
  const dim3 grid(CeilDiv(sizes.experts, kBlockExperts), selection.parts,
                  CeilDiv(sizes.tokens, kBlockTokens));
  LaunchShape shape{grid, kThreads, sizeof(RouterShared) + rows * RowBytes(run)};
  shape.leave_shared = true;
  if (cudaError_t status =
          Launch(RouterKernel, shape, stream, sizes, problem.x, router, selection.logits, run)) {
    return status;
  }
  shape = {dim3(sizes.tokens), 128};
  shape.overlap = shape.leave_shared = true;
  return Launch(SelectAndPrepareKernel, shape, stream, problem, selection,
                TokenScale(problem.format));
}

cudaError_t LaunchPrepare(const Problem& problem, cudaStream_t stream) {
  LaunchShape shape{dim3(problem.sizes.tokens), kThreads};
  shape.leave_shared = true;
  return Launch(PrepareKernel, shape, stream, problem, TokenScale(problem.format));
}

cudaError_t LaunchSelect(const Sizes& sizes, const Selection& selection, cudaStream_t stream) {
  return Launch(SelectKernel, {dim3(CeilDiv(sizes.tokens, kWarps)), kThreads}, stream, sizes,
                selection);
}

}  // namespace glm::moe
