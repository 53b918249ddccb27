#include "moe/router.h"

#include "common/device.cuh"
#include "common/launch.cuh"
#include "common/prefetch.cuh"
#include "moe/formats.cuh"
#include "moe/select.cuh"

namespace glm::moe {
namespace {

constexpr int kThreads = kMaxExperts, kWarps = kThreads / 32;
constexpr int kTokenTiles = 4, kBlockTokens = 8 * kTokenTiles;

// A block multiplies kExpertTiles x 16 experts by 32 tokens over one `run` of columns. Operands go
// straight to registers, the weights while the kernel before still runs.
template <int kExpertTiles>
__global__ void __launch_bounds__(kThreads, 2)
    RouterKernel(const Sizes sizes, const __nv_bfloat16* x, const __nv_bfloat16* router,
                 float* logits, int run, const Upcoming upcoming) {
  // One batch covers a run of a hidden size of 6144. Registers limit the tiles of tokens.
  constexpr int kBatch = 3, kTilesAtOnce = kTokenTiles / kExpertTiles;
  __shared__ float4 warp_sums[kWarps][kExpertTiles][kTokenTiles][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, group = lane / 4, quad = lane % 4;
  const int first_expert = blockIdx.x * kExpertTiles * 16, first_token = blockIdx.z * kBlockTokens;
  const int tokens = min(kBlockTokens, sizes.tokens - first_token);
  const int end = min(int(blockIdx.y + 1) * run, sizes.hidden);

  // A lane takes 8 neighbouring columns of both operands; the sum does not mind their order.
  float sums[kExpertTiles][kTokenTiles][4] = {};
  int column = blockIdx.y * run + warp * 32 + quad * 8;
  // The compiler would move a read-only load to after the wait below.
  auto load = [&](uint4(&to)[kBatch], const __nv_bfloat16* matrix, int row, int rows,
                  bool read_once) {
    const uint4* from = reinterpret_cast<const uint4*>(matrix + row * sizes.hidden + column);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint4* piece = from + i * kThreads / 8;
      to[i] = {};
      if (row < rows && column + i * kThreads < end)
        to[i] = read_once ? LoadStreaming(piece) : __ldcg(piece);
    }
  };
  do {
    uint4 a[2 * kExpertTiles][kBatch];
#pragma unroll
    for (int e = 0; e < 2 * kExpertTiles; ++e) {
      load(a[e], router, first_expert + e * 8 + group, sizes.experts, true);
    }
    // Memory is idle for about this long while the exchange before the router runs.
    constexpr int kTurns = 6, kCyclesATurn = 300;
    if (threadIdx.x == 0 && column < blockIdx.y * run + kThreads)
      PrefetchInTurns(upcoming, kTurns, kCyclesATurn);
    __syncwarp();
    // In this order, since the next kernel reads the tokens without waiting.
    WaitForPreviousKernel();
    LetNextKernelStart();
#pragma unroll
    for (int first = 0; first < kTokenTiles; first += kTilesAtOnce) {
      uint4 b[kTilesAtOnce][kBatch];
#pragma unroll
      for (int j = 0; j < kTilesAtOnce; ++j) {
        load(b[j], x, first_token + (first + j) * 8 + group, sizes.tokens, false);
      }
#pragma unroll
      for (int j = 0; j < kTilesAtOnce; ++j) {
        if ((first + j) * 8 >= tokens) break;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
#pragma unroll
          for (int e = 0; e < kExpertTiles; ++e) {
            const uint4 &lower = a[2 * e][i], &upper = a[2 * e + 1][i];
            MmaBf16(sums[e][first + j], {lower.x, upper.x, lower.y, upper.y}, b[j][i].x, b[j][i].y);
            MmaBf16(sums[e][first + j], {lower.z, upper.z, lower.w, upper.w}, b[j][i].z, b[j][i].w);
          }
        }
      }
    }
    column += kBatch * kThreads;
  } while (column < end);
#pragma unroll
  for (int i = 0; i < kExpertTiles * kTokenTiles; ++i) {
    const float (&sum)[4] = sums[i / kTokenTiles][i % kTokenTiles];
    warp_sums[warp][i / kTokenTiles][i % kTokenTiles][lane] = {sum[0], sum[2], sum[1], sum[3]};
  }
  __syncthreads();

  // Each thread adds up two logits of every tile of experts, for one token.
  const int token = warp / 2 * 8 + quad * 2 + warp % 2;
  if (token >= tokens) return;
  float* out =
      logits + (blockIdx.y * sizes.tokens + first_token + token) * kMaxExperts + first_expert;
#pragma unroll
  for (int e = 0; e < kExpertTiles; ++e) {
    float2 total = {0, 0};
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      const float2 term = reinterpret_cast<float2*>(&warp_sums[other][e][warp / 2][lane])[warp % 2];
      total.x += term.x, total.y += term.y;
    }
    out[e * 16 + group] = total.x, out[e * 16 + 8 + group] = total.y;
  }
}

// Of the copy of the tokens that the routed experts read, and of the shared expert's.
struct TokenScales {
  float routed, shared;
};

// A block a token.
template <Format kShared>
__device__ __forceinline__ void Prepare(const Problem& problem, TokenScales scales) {
  constexpr int kBatch = 3, kSlabPieces = SlabColumns(kShared) / 8;
  const int token = blockIdx.x, pieces = problem.sizes.hidden / 8;
  const uint4* const from = reinterpret_cast<const uint4*>(problem.x) + token * pieces;
  uint4* const scratch = reinterpret_cast<uint4*>(problem.scratch);
  uint4* const copy = scratch + kCounterWords / 4 + token * pieces;
  uint4* const slabs = scratch + SlabStartWords(problem.sizes) / 4;
  auto scaled = [](uint4 x, float scale) {
    auto pair = [&](uint32_t bits) {
      return AsBits(__hmul2(AsPair(bits), __float2bfloat162_rn(scale)));
    };
    return uint4{pair(x.x), pair(x.y), pair(x.z), pair(x.w)};
  };
  for (int first = threadIdx.x; first < pieces; first += kBatch * kThreads) {
    uint4 x[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) x[i] = __ldcg(from + min(first + i * kThreads, pieces - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int piece = first + i * kThreads;
      if (piece >= pieces) continue;
      copy[piece] = scaled(x[i], scales.routed);
      const int row = piece / kSlabPieces * problem.sizes.tokens + token;
      slabs[row * (SlabTokenBytes(kShared) / 16) + piece % kSlabPieces] =
          scaled(x[i], scales.shared);
    }
  }
  for (int i = token * kThreads + threadIdx.x; i < kCounterWords / 4; i += gridDim.x * kThreads) {
    scratch[i] = {};
  }
}

__global__ void PrepareKernel(const Problem problem, TokenScales scales) {
  LetNextKernelStart();
  Prepare<Format::kBf16>(problem, scales);
}

// Two blocks a token. They run beside the router, which touches nothing that Prepare() does.
template <Format kShared>
__global__ void SelectAndPrepareKernel(const Problem problem, const Selection selection,
                                       TokenScales scales) {
  LetNextKernelStart();
  if (blockIdx.y == 0) {
    SelectExperts(problem.sizes, selection);
  } else {
    Prepare<kShared>(problem, scales);
  }
}

__global__ void SelectKernel(const Sizes sizes, const Selection selection) {
  SelectExperts(sizes, selection);
}

float TokenScale(Format format) {
  return ForFormat(format, [](auto type) { return decltype(type)::kTokenScale; });
}

}  // namespace

cudaError_t LaunchRouting(const Problem& problem, Format shared, const __nv_bfloat16* router,
                          Selection selection, Upcoming upcoming, bool overlap,
                          cudaStream_t stream) {
  const Sizes& sizes = problem.sizes;
  const int run = CeilDiv(sizes.hidden / kBlock, kMaxLogitParts) * kBlock;
  selection.parts = CeilDiv(sizes.hidden, run);
  // With many tokens, wider blocks read them half as often and all run at once.
  const int expert_tiles = sizes.tokens > kBlockTokens ? 2 : 1;
  const dim3 grid(CeilDiv(sizes.experts, 16 * expert_tiles), selection.parts,
                  CeilDiv(sizes.tokens, kBlockTokens));
  // Only blocks that start early, and all at once, have the time.
  if (!overlap || expert_tiles > 1) upcoming = {};
  LaunchShape shape{grid, kThreads};
  shape.overlap = overlap, shape.leave_shared = true;
  if (cudaError_t status =
          Launch(expert_tiles == 1 ? RouterKernel<1> : RouterKernel<2>, shape, stream, sizes,
                 problem.x, router, selection.logits, run, upcoming)) {
    return status;
  }
  shape = {dim3(sizes.tokens, 2), kThreads};
  shape.overlap = shape.leave_shared = true;
  const auto kernel = shared == Format::kFp8 ? SelectAndPrepareKernel<Format::kFp8>
                                             : SelectAndPrepareKernel<Format::kBf16>;
  return Launch(kernel, shape, stream, problem, selection,
                TokenScales{TokenScale(problem.routed.format), TokenScale(shared)});
}

cudaError_t LaunchPrepare(const Problem& problem, cudaStream_t stream) {
  LaunchShape shape{dim3(problem.sizes.tokens), kThreads};
  shape.leave_shared = true;
  return Launch(PrepareKernel, shape, stream, problem,
                TokenScales{TokenScale(problem.routed.format), 1});
}

cudaError_t LaunchSelect(const Sizes& sizes, const Selection& selection, cudaStream_t stream) {
  return Launch(SelectKernel, {dim3(sizes.tokens), kThreads}, stream, sizes, selection);
}

}  // namespace glm::moe
