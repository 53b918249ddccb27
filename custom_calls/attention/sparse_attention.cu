// Attention over a run that streams through a ring of tiles. Four more warps fetch the tiles after
// the first, and then one of them pulls the next kernel's weights into L2.

#include "attention/decode_tiles.cuh"
#include "common/prefetch.cuh"

namespace glm::attention {
namespace {

using namespace decode;

constexpr int kFetchWarps = 4, kBlockThreads = kThreads + 32 * kFetchWarps;
constexpr int kLaunchedRegisters = 96;
constexpr int kMaxStages = 3;
template <bool kFp8>
constexpr int kStages = kFp8 ? kMaxStages : 2;

// Followed by the run's cache rows, then the tiles.
struct Header {
  Exchange<1> exchange;
  float decays[kHeadTile];
  int warp_tiles[kWarps];
  uint64_t landed[kMaxStages], released[kMaxStages];
};

// A warp copies the numbers of four rows of each tile, and notes how many tiles it has rows in.
__device__ __forceinline__ void LoadRun(const SparseAttentionParams& p, Header& header, int* rows,
                                        int run_tiles) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int tiles = 1;
#pragma unroll 4
  for (int tile = lane / 4; tile < run_tiles; tile += 8) {
    const int key = tile * kTileKeys + warp * 4 + lane % 4;
    if ((rows[key] = SelectedRow(p, run_tiles, key)) >= 0) tiles = tile + 1;
  }
  tiles = __reduce_max_sync(kAllLanes, tiles);
  if (lane == 0) header.warp_tiles[warp] = tiles;
  __syncwarp();
}

// Stands in for an unselected row.
__device__ uint4 zero_row[kLatentRowBytes<false> / sizeof(uint4)];

// Issuing a copy stalls while memory is busy, which the warps that compute cannot afford.
template <bool kFp8>
__device__ __forceinline__ void FetchLaterTiles(Header& header, char* ring, const char* cache,
                                                const int* rows, int tiles) {
  constexpr int stages = kStages<kFp8>;
  constexpr int kRowBytes = kLatentRowBytes<kFp8>, kWarpRows = kTileKeys / kFetchWarps;
  const int lane = threadIdx.x % 32, first = (threadIdx.x / 32 - kWarps) * kWarpRows;
  // Measured: shorter runs make the step slower that way.
  const bool read_once = tiles > 8;
  // The first tile does not come this way, so its phase ends at once.
  if (lane == 0) Arrive(header.landed);

#pragma unroll 1
  for (int i = 1, stage = 1, lap = 0; i < tiles; ++i) {
    char* tile = ring + stage * kTileBytes<kFp8>;
    WaitForPhase(header.released + stage, lap ^ 1);

    if (lane == 0) ArriveExpecting(header.landed + stage, kWarpRows * kRowBytes);
    if (lane < kWarpRows) {
      const int row = rows[i * kTileKeys + first + lane];
      const void* from =
          row < 0 ? static_cast<const void*>(zero_row) : cache + size_t(row) * kRowBytes;
      CopyBulk(tile + (first + lane) * kKeyStride<kFp8>, from, kRowBytes, header.landed + stage,
               read_once);
    }
    __syncwarp();
    if (++stage == stages) stage = 0, lap ^= 1;
  }
}

template <bool kFp8>
__global__ void __launch_bounds__(kBlockThreads, 1)
    SparseAttention(const SparseAttentionParams p, int run_tiles) {
  constexpr int stages = kStages<kFp8>;
  LetNextKernelStart();
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  Header& header = *SharedMemory<Header>();
  Exchange<1>& exchange = header.exchange;
  int* rows = reinterpret_cast<int*>(&header + 1);
  char* ring = reinterpret_cast<char*>(rows + run_tiles * kTileKeys);

  auto count_tiles = [&] {
    __syncthreads();
    return __reduce_max_sync(kAllLanes, header.warp_tiles[lane % kWarps]);
  };
  // The shuffle tells the compiler that a warp takes one branch.
  if (__shfl_sync(kAllLanes, warp, 0) >= kWarps) {
    ResizeRegisters<kLaunchedRegisters, 32>();
    if (lane == 0 && warp - kWarps < stages) {
      InitBarrier(header.landed + warp - kWarps, kFetchWarps);
      InitBarrier(header.released + warp - kWarps, kThreads);
    }
    FenceSharedForBulk();
    WaitForPreviousKernel();
    FetchLaterTiles<kFp8>(header, ring, p.latents.data, rows, count_tiles());
    constexpr int kTurns = 16, kCyclesATurn = 300;
    if (threadIdx.x == kThreads) PrefetchInTurns(p.next, kTurns, kCyclesATurn);
    return;
  }

  ResizeRegisters<kLaunchedRegisters, 112>();
  if (p.indices_are_ready) LoadRun(p, header, rows, run_tiles);
  const Bf16* const own_query = QueryOfWarp(p);
  WaitForPreviousKernel();
  const HeadQuery loaded(own_query, lane);
  const float scale = LogitScale(p);
  if (!p.indices_are_ready) LoadRun(p, header, rows, run_tiles);
  GatherRows<kFp8>(ring, p.latents.data, rows);
  const int tiles = count_tiles();

  auto sync = [] { NamedBarrierSync(1, kThreads); };
  loaded.Stage<kFp8>(exchange.queries[warp], scale, lane);
  sync();
  Fragment query[kLatentSteps + 1];
#pragma unroll
  for (int step = 0; step <= kLatentSteps; ++step) LoadQuery(query[step], exchange, step);
  WaitForCopies<0>();
  sync();

  float output[4][4] = {};
  Softmax softmax;
#pragma unroll 1
  for (int i = 0, stage = 0, lap = 0; i < tiles; ++i) {
    const char* tile = ring + stage * kTileBytes<kFp8>;
    if (i > 0) WaitForPhase(header.landed + stage, lap);
    Scores<kFp8, 1> scores(tile);
#pragma unroll
    for (int step = 0; step < kLatentSteps; step += 2)
      scores.AddLatent(step, query[step], query[step + 1]);
    scores.Publish(exchange, query[kLatentSteps], scale);
    sync();
    const float own_decay = softmax.Add<kFp8>(exchange, rows + i * kTileKeys);
    if (lane == 0) header.decays[warp] = own_decay;
    if (i == tiles - 1) softmax.Finish(p.partials, exchange.factors);
    sync();
    const float decay[2] = {header.decays[lane / 4], header.decays[lane / 4 + 8]};
#pragma unroll
    for (int j = 0; j < 16; ++j) output[j / 4][j % 4] *= decay[j % 4 / 2];
    AddValues<kFp8>(output, exchange.weights[0], tile);
    if (i + stages < tiles) ReleaseToBulk(header.released + stage);
    if (++stage == stages) stage = 0, lap ^= 1;
  }
  StoreOutput<kFp8>(p.partials, output, exchange.factors);
}

template <bool kFp8>
cudaError_t LaunchFor(const SparseAttentionParams& p, int run_tiles, bool overlap,
                      cudaStream_t stream) {
  const size_t shared =
      sizeof(Header) + run_tiles * kTileKeys * sizeof(int) + kStages<kFp8> * kTileBytes<kFp8>;
  return LaunchLink(SparseAttention<kFp8>, {GridFor(p.partials), kBlockThreads, shared, overlap},
                    stream, p, run_tiles);
}

}  // namespace

cudaError_t LaunchSparseAttention(const SparseAttentionParams& p, bool overlap,
                                  cudaStream_t stream) {
  const int run_tiles = CeilDiv(CeilDiv(p.topk, kTileKeys), p.partials.splits);
  if (FitsAtOnce(run_tiles, p.latents.fp8))
    return LaunchShortAttention(p, run_tiles, overlap, stream);
  return (p.latents.fp8 ? LaunchFor<true> : LaunchFor<false>)(p, run_tiles, overlap, stream);
}

}  // namespace glm::attention
