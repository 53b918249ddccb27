// Both GEMMs of every picked expert and of the shared one, in one kernel that never lets memory
// rest. Each SM runs one block. Its producer warp claims items from a global counter and streams
// their weights and tokens into a ring in shared memory; 16 consumer warps decode and multiply.
//
// All gate-and-up items come before all down items, and a down item waits only for its own tile.
// So an item waits only for ones that running blocks already hold, and the kernel cannot deadlock.
// Which block runs an item changes no bit of the result.
#include <algorithm>

#include "common/launch.cuh"
#include "linear/tune.h"
#include "moe/decode_plan.cuh"
#include "moe/formats.cuh"
#include "moe/router.h"

namespace glm::moe {
namespace {

// A stage has four parts, and each part has one warp for each of a block's four tiles. The parts
// of a gate-and-up item follow one another along K. Those of a down item are 4 x 64 rows.
constexpr int kParts = 4, kConsumerWarps = 4 * kParts, kThreads = 32 * (kConsumerWarps + 1);
constexpr int kStages = 4;
constexpr int kMaxPartBytes = 4 * Nvfp4::kBlockBytes;
constexpr int kColumnBlockBytes = kBlock * sizeof(__nv_bfloat16);

// A wider format has fewer columns in a stage, which leaves room for more tokens.
template <typename F>
struct Geometry {
  static constexpr int kPartBlocks = kMaxPartBytes / F::kBlockBytes;
  static constexpr int kPartBytes = kPartBlocks * F::kBlockBytes;
  static constexpr int kTokenTiles = 4 / kPartBlocks;
  static constexpr int kTileRows = 8 * kTokenTiles;
  // The padding spreads the tokens over the banks.
  static constexpr int kTokenStride = kParts * kPartBlocks * kColumnBlockBytes + 16;
};

struct alignas(128) Stage {
  char weights[kParts * kMaxPartBytes];
  char tokens[Geometry<Bf16>::kTileRows * Geometry<Bf16>::kTokenStride];
};

// What the consumers need to know of an item. No steps means no more items.
struct alignas(16) Item {
  __nv_bfloat16* out;
  float scales[2];
  int out_stride;
  int16_t tile, k_blocks, steps, rows;
  int8_t parts;
  bool is_shared, is_down;
};

struct Shared {
  union {
    Stage stages[kStages];
    PlanScratch plan_scratch;
  };
  // An item is announced in the slot of its first stage.
  Item items[kStages];
  uint64_t full[kStages], empty[kStages];
  Plan plan;
  float scales[kMaxExperts * 3];
};

// Scratch holds the next item, then on other cache lines each tile's finished gate-and-up warps.
constexpr int kFirstTileCounter = 64;
static_assert(kFirstTileCounter + kMaxDecodeTiles + 64 <= kScratchWords);

struct Ring {
  int stage = 0;
  unsigned parity = 0;

  __device__ void Advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

// One warp has 2 us for a down item, so this code is kept short: each kind of item has its own
// copy, and nothing divides.
template <typename F>
class Producer {
 public:
  __device__ Producer(const DecodeArgs& args, Shared& shared) : args_(args), shared_(shared) {}

  // Only lane 0's value counts. It is not read until needed, which hides the round trip; the
  // compiler would read an atomicAdd at once, to share it among lanes.
  __device__ void ClaimNext() {
    if (lane_ == 0)
      claimed_ = atomicInc(reinterpret_cast<unsigned*>(args_.problem.scratch), 1u << 30);
  }

  __device__ void Run() {
    constexpr int kSharedRows = Geometry<Bf16>::kTileRows;
    const int tokens = args_.problem.sizes.tokens, tiles = shared_.plan.tile_count;
    shared_tiles_ = args_.ids ? 0 : CeilDiv(tokens, kSharedRows);
    index_ = __shfl_sync(~0u, claimed_, 0);
    RunPhase<Bf16, true, false>(shared_tiles_, args_.shared_groups);
    RunPhase<F, false, false>(tiles, args_.routed_groups);
    RunPhase<Bf16, true, true>(shared_tiles_, args_.down_groups);
    RunPhase<F, false, true>(tiles, args_.down_groups);
    WaitForPhase(&shared_.empty[ring_.stage], ring_.parity ^ 1);
    if (lane_ == 0) {
      shared_.items[ring_.stage].steps = 0;
      Arrive(&shared_.full[ring_.stage]);
    }
  }

 private:
  // Streams claimed items until one lies beyond this phase.
  template <typename Weights, bool kShared, bool kDown>
  __device__ void RunPhase(int tiles, const Divisor& groups) {
    const int items = tiles * groups.value;
    for (; index_ < items; index_ = __shfl_sync(~0u, claimed_, 0) - phase_start_) {
      const int tile = groups.Divide(index_), group = index_ - tile * groups.value;
      if constexpr (kShared) {
        constexpr int kRows = Geometry<Bf16>::kTileRows;
        const int rows = min(args_.problem.sizes.tokens - tile * kRows, kRows);
        Stream<Weights, true, kDown>({uint16_t(tile * kRows), 0, uint8_t(rows)}, tile, group);
      } else {
        Stream<Weights, false, kDown>(shared_.plan.tiles[tile], shared_tiles_ + tile, group);
      }
    }
    index_ -= items, phase_start_ += items;
  }

  template <typename Weights, bool kShared, bool kDown>
  __device__ void Stream(const Tile tile, int tile_index, int group) {
    using G = Geometry<Weights>;
    constexpr int kStepBlocks = kDown ? G::kPartBlocks : kParts * G::kPartBlocks;
    const ExpertSet& set = kShared ? args_.shared : args_.problem.routed;
    const unsigned hidden = args_.problem.sizes.hidden, width = set.width;
    const unsigned k = kDown ? width : hidden, k_blocks = k / kBlock;
    const unsigned n_blocks = (kDown ? hidden : 2 * width) / kBlock;
    const unsigned first_n_block = kDown ? group * kParts : group;
    const int steps = (k_blocks + kStepBlocks - 1) / kStepBlocks;
    const int parts = kDown ? min(n_blocks - first_n_block, unsigned(kParts)) : 1;

    Item item;
    item.out_stride = kDown ? hidden : width;
    item.out = kDown ? set.out + (tile.first_row * hidden + first_n_block * kBlock)
                     : set.activations + (tile.first_row * width + first_n_block * kBlock / 2);
    item.tile = tile_index;
    for (int i = 0; i < 2; ++i) {
      const float scale = kShared ? 1 : shared_.scales[tile.expert * 3 + (kDown ? 2 : i)];
      item.scales[i] = scale * Weights::kOutputScale;
    }
    item.k_blocks = k_blocks, item.steps = steps, item.rows = tile.rows, item.parts = parts;
    item.is_shared = kShared, item.is_down = kDown;

    // Lane p copies part p of a down item, and lane 0 all of another. Lane r copies row r's token.
    const unsigned first_block = (tile.expert * n_blocks + first_n_block + lane_) * k_blocks;
    const char* weights =
        (kDown ? set.down : set.gate_up) + size_t(first_block) * Weights::kBlockBytes;
    unsigned row = tile.first_row + lane_;
    if (!kDown && !kShared && lane_ < tile.rows) row = shared_.plan.row_token[row];
    const __nv_bfloat16* token = (kDown ? set.activations : args_.problem.x) + row * k;
    const int block_bytes = parts * Weights::kBlockBytes + tile.rows * kColumnBlockBytes;

#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring_.Advance()) {
      // Late, so that no block sits on a long item while another has none.
      if (step == max(steps - args_.claim_ahead, 0)) ClaimNext();
      const int blocks = min(int(k_blocks) - step * kStepBlocks, kStepBlocks);
      Stage& stage = shared_.stages[ring_.stage];
      uint64_t* full = &shared_.full[ring_.stage];
      WaitForPhase(&shared_.empty[ring_.stage], ring_.parity ^ 1);
      if (lane_ == 0) {
        if (step == 0) shared_.items[ring_.stage] = item;
        ArriveExpecting(full, blocks * block_bytes);
      }
      __syncwarp();
      if (lane_ < parts) {
        CopyBulk(stage.weights + lane_ * G::kPartBytes, weights, blocks * Weights::kBlockBytes,
                 full, args_.mode & 16);
      }
      if (kDown && step == 0) WaitForActivations(tile_index);
      if (lane_ < tile.rows) {
        CopyBulk(stage.tokens + lane_ * G::kTokenStride, token, blocks * kColumnBlockBytes, full);
      }
      weights += kStepBlocks * Weights::kBlockBytes, token += kStepBlocks * kBlock;
    }
  }

  // Looks at 32 tiles at once, so that most down items need no look at all.
  __device__ void WaitForActivations(int tile) {
    if (tile < ready_tiles_) return;
    const int mine = tile + lane_;
    const int width = mine < shared_tiles_ ? args_.shared.width : args_.problem.routed.width;
    const int* counter = args_.problem.scratch + kFirstTileCounter + mine;
    unsigned busy;
    do {
      busy = __ballot_sync(~0u, LoadAcquire(counter) != 4 * (2 * width / kBlock));
    } while (busy & 1);
    ready_tiles_ = tile + (busy ? __ffs(busy) - 1 : 32);
    __syncwarp();
    FenceGlobalForBulk();
  }

  const DecodeArgs& args_;
  Shared& shared_;
  const int lane_ = threadIdx.x % 32;
  Ring ring_;
  int claimed_ = 0, index_ = 0, phase_start_ = 0, shared_tiles_ = 0, ready_tiles_ = 0;
};

template <typename F>
using Sums = float[Geometry<F>::kTokenTiles][4];

template <typename F>
__device__ __forceinline__ void MultiplyBlock(const char* block, const char* tokens, int rows,
                                              int tile, Sums<F>& sums) {
  using G = Geometry<F>;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Fragments a;
    F::Decode(block, tile, half, threadIdx.x % 32, a);
#pragma unroll
    for (int j = 0; j < G::kTokenTiles; ++j) {
      if (j > 0 && j * 8 >= rows) continue;
      // Slots past the last row hold old bytes, which reach only sums that are never stored.
      const uint4 x = *reinterpret_cast<const uint4*>(tokens + j * 8 * G::kTokenStride + half * 16);
      MmaBf16(sums[j], a[0], x.x, x.y);
      MmaBf16(sums[j], a[1], x.z, x.w);
    }
  }
}

// Leaves the total in part 0. Each warp passes its sums through the weights that it has just used.
template <typename F>
__device__ __forceinline__ void AddParts(Stage& stage, int part, int tile, Sums<F>& sums) {
  constexpr int kTokenTiles = Geometry<F>::kTokenTiles;
  static_assert(kTokenTiles * 32 * sizeof(float4) <= F::kTileBytes);
  auto slot = [&](int of_part, int j) -> float4& {
    char* mine = stage.weights + of_part * Geometry<F>::kPartBytes + tile * F::kTileBytes;
    return reinterpret_cast<float4*>(mine)[j * 32 + threadIdx.x % 32];
  };
  if (part > 0) {
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j) {
      slot(part, j) = {sums[j][0], sums[j][1], sums[j][2], sums[j][3]};
    }
    FenceSharedForBulk();
  }
  SyncSome(1 + tile, kParts * 32);
  if (part > 0) return;
#pragma unroll
  for (int j = 0; j < kTokenTiles; ++j) {
#pragma unroll
    for (int other = 1; other < kParts; ++other) {
      const float4 term = slot(other, j);
      sums[j][0] += term.x, sums[j][1] += term.y, sums[j][2] += term.z, sums[j][3] += term.w;
    }
  }
}

template <typename F>
__device__ __forceinline__ void Consume(const Item& item, Shared& shared, Ring& ring, int* scratch,
                                        int mode) {
  using G = Geometry<F>;
  const int lane = threadIdx.x % 32, group = lane / 4, quad = lane % 4;
  // The four warps of a part land on four different schedulers.
  const int part = threadIdx.x / 128, tile = threadIdx.x / 32 % 4;
  const int part_start = item.is_down ? 0 : part * G::kPartBlocks;
  const int step_blocks = item.is_down ? G::kPartBlocks : kParts * G::kPartBlocks;
  const int token_offset = group * G::kTokenStride + part_start * kColumnBlockBytes + quad * 32;
  int blocks_left = item.is_down && part >= item.parts ? 0 : item.k_blocks - part_start;

  if (mode & 32) blocks_left = 0;
  Sums<F> sums = {};
  for (int step = 0; step < item.steps; ++step, blocks_left -= step_blocks, ring.Advance()) {
    if (step > 0) WaitForPhase(&shared.full[ring.stage], ring.parity);
    Stage& stage = shared.stages[ring.stage];
    auto multiply = [&](int i) {
      MultiplyBlock<F>(stage.weights + part * G::kPartBytes + i * F::kBlockBytes,
                       stage.tokens + token_offset + i * kColumnBlockBytes, item.rows, tile, sums);
    };
    if (blocks_left >= G::kPartBlocks) {
#pragma unroll
      for (int i = 0; i < G::kPartBlocks; ++i) multiply(i);
    } else if constexpr (G::kPartBlocks > 1) {
#pragma unroll 1
      for (int i = 0; i < blocks_left; ++i) multiply(i);
    }
    if (!item.is_down && step == item.steps - 1) AddParts<F>(stage, part, tile, sums);
    __syncwarp();
    if (lane == 0) Arrive(&shared.empty[ring.stage]);
  }

  if (part >= item.parts) return;
#pragma unroll
  for (int i = 0; i < 2 * G::kTokenTiles; ++i) {
    const int row = i / 2 * 8 + quad * 2 + i % 2, pair = group * 4 + tile;
    if (row >= item.rows) continue;
    const float even = sums[i / 2][i % 2] * item.scales[0];
    const float odd = sums[i / 2][2 + i % 2] * item.scales[1];
    __nv_bfloat16* out = item.out + row * item.out_stride;
    if (item.is_down) {
      reinterpret_cast<__nv_bfloat162*>(out + part * kBlock)[pair] =
          __floats2bfloat162_rn(even, odd);
    } else {
      out[pair] = __float2bfloat16(SwiGlu(even, odd));
    }
  }
  if (item.is_down) return;
  __syncwarp();
  if (lane == 0) IncrementRelease(scratch + kFirstTileCounter + item.tile);
}

__device__ __forceinline__ void Stamp(const DecodeArgs& args, int slot) {
#ifndef GLM_EMULATED
  if (args.trace && threadIdx.x == 0) {
    long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    args.trace[blockIdx.x * 64 + min(slot, 62)] = now;
    if (slot == 0) args.trace[blockIdx.x * 64 + 63] = -clock64();
    if (slot == 4) args.trace[blockIdx.x * 64 + 63] += clock64();
  }
#endif
}

// The bound leaves registers for the router, which is still running when this starts.
template <typename F>
__global__ __launch_bounds__(1024) void DecodeKernel(const __grid_constant__ DecodeArgs args) {
  Shared& shared = *SharedMemory<Shared>();
  const bool is_producer = threadIdx.x / 32 == kConsumerWarps;
  Stamp(args, 0);
  if (threadIdx.x < kStages) {
    InitBarrier(&shared.full[threadIdx.x], 1);
    InitBarrier(&shared.empty[threadIdx.x], kConsumerWarps);
  }
  if (is_producer && !args.ids) {
    const size_t down_bytes = size_t(args.problem.sizes.hidden) * args.shared.width * 2;
    if (args.mode & 4) PrefetchByGrid(args.shared.gate_up, 2 * down_bytes);
    if (args.mode & 8) PrefetchByGrid(args.shared.down, down_bytes);
  }
  // Copied asynchronously: they miss L2, and nothing needs them before the first item.
  for (int i = threadIdx.x; i < args.problem.sizes.experts * 3; i += kThreads) {
    CopyAsync4(&shared.scales[i], args.problem.routed.scales + i);
  }
  CommitCopies();
  PreparePlan(args, shared.plan_scratch);
  __syncthreads();
  Stamp(args, 1);

  WaitForPreviousKernel();
  Stamp(args, 2);
  Producer<F> producer(args, shared);
  if (is_producer) producer.ClaimNext();
  MakePlan(args, Geometry<F>::kTileRows, kConsumerWarps, shared.plan_scratch, shared.plan);
  WaitForCopies<0>();
  FenceSharedForBulk();
  __syncthreads();
  Stamp(args, 3);

  if (is_producer) return producer.Run();
  int count = 0;
  for (Ring ring;;) {
    WaitForPhase(&shared.full[ring.stage], ring.parity);
    const Item item = shared.items[ring.stage];
    Stamp(args, item.steps ? 5 + count++ : 4);
    if (item.steps == 0) return;
    if (item.is_shared) {
      Consume<Bf16>(item, shared, ring, args.problem.scratch, args.mode);
    } else {
      Consume<F>(item, shared, ring, args.problem.scratch, args.mode);
    }
  }
}

cudaError_t LaunchDecode(DecodeArgs args, cudaStream_t stream) {
  args.mode = Tune("MOE_PREFETCH", 12) | Tune("MOE_EVICT", 1) << 4 | Tune("MOE_SKIP", 0) << 5;
  args.claim_ahead = Tune("MOE_CLAIM", 2);
  args.shared_groups = Divisor(2 * args.shared.width / kBlock);
  args.routed_groups = Divisor(2 * args.problem.routed.width / kBlock);
  args.down_groups = Divisor(CeilDiv(args.problem.sizes.hidden, kParts * kBlock));
  args.trace = Tune("MOE_TRACE", 0) ? (long long*)(args.problem.scratch + 65536) : nullptr;
  // A small model has too few items for every SM.
  const Sizes& sizes = args.problem.sizes;
  const int tiles = std::min(sizes.experts, sizes.tokens * sizes.top_k) + sizes.tokens / 8 + 1;
  const int groups = std::max(2 * args.problem.routed.width, sizes.hidden / kParts) / kBlock;
  LaunchShape shape{dim3(std::min(SmCount(), tiles * groups)), kThreads, sizeof(Shared)};
  shape.overlap = true;
  return ForFormat(args.problem.format, [&](auto format) {
    return Launch(DecodeKernel<decltype(format)>, shape, stream, args);
  });
}

}  // namespace

cudaError_t LaunchDecodeBlock(const Problem& problem, const __nv_bfloat16* router,
                              Selection selection, const ExpertSet& shared, cudaStream_t stream) {
  selection.parts = LogitParts(problem.sizes);
  if (cudaError_t status = LaunchRouter(problem, router, selection, shared, stream)) return status;
  return LaunchDecode({problem, nullptr, selection, shared}, stream);
}

cudaError_t LaunchDecodeExperts(const Problem& problem, const int* ids, cudaStream_t stream) {
  if (cudaError_t status = LaunchClearScratch(problem.scratch, stream)) return status;
  return LaunchDecode({problem, ids}, stream);
}

}  // namespace glm::moe
