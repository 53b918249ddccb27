// Attention over a run whose tiles all fit in shared memory, and pass each phase together.
//
// It takes few enough registers to start beside the kernel before it, and to leave room for two
// blocks of the one after.

#include "attention/decode_tiles.cuh"

namespace glm::attention::decode {
namespace {

template <bool kFp8, int kTiles>
struct Shared {
  Exchange<kTiles> exchange;
  int rows[kTiles][kTileKeys];
  char tiles[kTiles][kTileBytes<kFp8>];
};

// Whether none of a warp's four rows is among those that this step writes.
__device__ __forceinline__ bool AreOld(const SparseAttentionParams& p, const int* rows) {
  const int4 four = Load<int4>(rows);
  bool is_new = false;
  for (int token = threadIdx.x % 32; token < p.partials.tokens; token += 32) {
    const int row = p.new_rows[token];
    is_new |= row == four.x || row == four.y || row == four.z || row == four.w;
  }
  return !__ballot_sync(kAllLanes, is_new);
}

template <bool kFp8, int kTiles>
__global__ void __maxnreg__(kTiles == 2 ? 64 : 56) ShortAttention(const SparseAttentionParams p) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  auto& shared = *SharedMemory<Shared<kFp8, kTiles>>();
  Exchange<kTiles>& exchange = shared.exchange;
  auto load_rows = [&] {
    if (const int key = warp * 4 + lane % 4; lane < 4 * kTiles)
      shared.rows[lane / 4][key] = SelectedRow(p, kTiles, lane / 4 * kTileKeys + key);
    __syncwarp();
  };
  auto gather = [&](int first, int end) {
#pragma unroll 1
    for (int tile = first; tile < end; ++tile)
      GatherRows<kFp8>(shared.tiles[tile], p.latents.data, shared.rows[tile]);
  };

  if (p.indices_are_ready) load_rows();
  // Gathering more than a tile, or a run's only one, early costs the kernel before as much.
  const int early = kTiles > 1 && p.indices_are_ready && AreOld(p, shared.rows[0] + warp * 4);
  gather(0, early);
  const Bf16* const query = QueryOfWarp(p);
  WaitForPreviousKernel();
  // Any sooner, the next kernels' weights would delay the loads of the kernel before this one.
  LetNextKernelStart();
  const HeadQuery loaded(query, lane);
  const float scale = LogitScale(p);
  if (!p.indices_are_ready) load_rows();
  gather(early, kTiles);
  loaded.Stage<kFp8>(exchange.queries[warp], scale, lane);
  WaitForCopies<0>();
  __syncthreads();

  Scores<kFp8, kTiles> scores(shared.tiles[0]);
  Fragment even, odd;
  // Unrolled, three tiles would not fit the registers.
  constexpr int kUnrolled = kTiles < 3 ? kLatentSteps : 1;
#pragma unroll kUnrolled
  for (int step = 0; step < kLatentSteps; step += 2) {
    LoadQuery(even, exchange, step);
    LoadQuery(odd, exchange, step + 1);
    scores.AddLatent(step, even, odd);
  }
  LoadQuery(even, exchange, kLatentSteps);
  __syncthreads();
  scores.Publish(exchange, even, scale);
  __syncthreads();

  Softmax softmax;
  softmax.Add<kFp8>(exchange, shared.rows[0]);
  softmax.Finish(p.partials, exchange.factors);
  __syncthreads();

  float output[4][4] = {};
#pragma unroll 1
  for (int tile = 0; tile < kTiles; ++tile)
    AddValues<kFp8>(output, exchange.weights[tile], shared.tiles[tile]);
  StoreOutput<kFp8>(p.partials, output, exchange.factors);
}

template <bool kFp8, int kTiles>
cudaError_t LaunchFor(const SparseAttentionParams& p, bool overlap, cudaStream_t stream) {
  return LaunchLink(ShortAttention<kFp8, kTiles>,
                    {GridFor(p.partials), kThreads, sizeof(Shared<kFp8, kTiles>), overlap}, stream,
                    p);
}

}  // namespace

cudaError_t LaunchShortAttention(const SparseAttentionParams& p, int run_tiles, bool overlap,
                                 cudaStream_t stream) {
  const bool fp8 = p.latents.fp8;
  if (run_tiles == 1) return (fp8 ? LaunchFor<true, 1> : LaunchFor<false, 1>)(p, overlap, stream);
  if (run_tiles == 2) return (fp8 ? LaunchFor<true, 2> : LaunchFor<false, 2>)(p, overlap, stream);
  return LaunchFor<true, 3>(p, overlap, stream);
}

}  // namespace glm::attention::decode
