// The decode kernel's producer warp: it claims items, and copies their weights and tokens.
#pragma once

#include "moe/decode_ring.cuh"

namespace glm::moe {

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
    shared_tiles_ = args_.shared.width ? CeilDiv(tokens, kSharedRows) : 0;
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
      // A down item is too short to hide a later claim.
      if (kDown) ClaimNext();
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
      item.scales[i] = scale * Weights::kUnpackedScale;
    }
    item.k_blocks = k_blocks, item.steps = steps, item.rows = tile.rows, item.parts = parts;
    item.is_shared = kShared, item.is_down = kDown;

    // Lane p copies part p of a down item, and lane 0 all of another. Lane r copies row r's token.
    const unsigned first_block = (tile.expert * n_blocks + first_n_block + lane_) * k_blocks;
    const char* weights =
        (kDown ? set.down : set.gate_up) + size_t(first_block) * Weights::kBlockBytes;
    unsigned row = tile.first_row + lane_;
    if (!kDown && !kShared && lane_ < tile.rows) row = shared_.plan.row_token[row];
    const auto* scaled = reinterpret_cast<__nv_bfloat16*>(args_.problem.scratch + kCounterWords);
    const char* token = reinterpret_cast<const char*>((kDown ? set.activations : scaled) + row * k);
    int token_step = kStepBlocks * kColumnBlockBytes;
    constexpr bool kFromSlabs = kShared && !kDown;
    if constexpr (kFromSlabs) {
      static_assert(G::kTokenStride == kSlabTokenBytes);
      const int* slabs = args_.problem.scratch + SlabStartWords(args_.problem.sizes);
      token = reinterpret_cast<const char*>(slabs) + row * kSlabTokenBytes;
      token_step = args_.problem.sizes.tokens * kSlabTokenBytes;
    }

#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring_.Advance()) {
      // Late, so that no block sits on a long item while another has none.
      if (!kDown && step == max(steps - 2, 0)) ClaimNext();
      const int blocks = min(int(k_blocks) - step * kStepBlocks, kStepBlocks);
      const int token_bytes = kFromSlabs ? kSlabTokenBytes : blocks * kColumnBlockBytes;
      Stage& stage = shared_.stages[ring_.stage];
      uint64_t* full = &shared_.full[ring_.stage];
      WaitForPhase(&shared_.empty[ring_.stage], ring_.parity ^ 1);
      if (lane_ == 0) {
        if (step == 0) shared_.items[ring_.stage] = item;
        ArriveExpecting(full, blocks * parts * Weights::kBlockBytes + tile.rows * token_bytes);
      }
      __syncwarp();
      if (lane_ < parts) {
        CopyBulk(stage.weights + lane_ * G::kPartBytes, weights, blocks * Weights::kBlockBytes,
                 full, /*read_once=*/true);
      }
      if (kDown && step == 0) WaitForActivations(tile_index);
      if (lane_ < (kFromSlabs ? 1 : tile.rows)) {
        CopyBulk(stage.tokens + lane_ * G::kTokenStride, token,
                 (kFromSlabs ? tile.rows : 1) * token_bytes, full);
      }
      weights += kStepBlocks * Weights::kBlockBytes, token += token_step;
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
      busy = __ballot_sync(~0u, LoadAcquire(counter) != 2 * width / kBlock);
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

}  // namespace glm::moe
