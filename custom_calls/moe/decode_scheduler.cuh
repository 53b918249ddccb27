// The decode kernel's scheduler warp: it claims work from a global counter, and announces it to the
// block's other warps as items.
#pragma once

#include "moe/decode_ring.cuh"

namespace glm::moe {

// Claims are numbered in this order:
//
// 1. Gate and up of the shared expert, whose items are the longest.
// 2. Gate and up of the early routed tiles, as tall items, which read tokens a quarter as often.
// 3. Gate and up of the late ones, of which a small step has no others, as flat items.
// 4. Down of the early routed tiles, in bundles, since one item is too short to hide a claim.
// 5. Down of the shared expert.
// 6. Down of the late routed tiles, an item a claim, so that all blocks end together.
template <typename Layer>
class Scheduler {
 public:
  __device__ Scheduler(const DecodeArgs& args, Shared& shared) : args_(args), shared_(shared) {}

  __device__ void Run() {
    using Routed = typename Layer::Routed;
    using SharedExpert = typename Layer::SharedExpert;
    Claim();
    index_ = __shfl_sync(~0u, claimed_, 0);
    RunPhase<SharedExpert, true, kFlatGateUp>(0, args_.shared_tiles, args_.shared_groups);
    WaitForPhase(&shared_.planned, 0);
    const int tiles = shared_.plan.tile_count, tall = max(tiles - args_.late_gate_up_tiles, 0);
    RunPhase<Routed, false, kTallGateUp>(0, tall, args_.tall_groups);
    RunPhase<Routed, false, kFlatGateUp>(tall, tiles, args_.routed_groups);
    const int bundled = max(tiles - args_.late_down_tiles, 0);
    RunPhase<Routed, false, kDown, kBundle>(0, bundled, args_.down_bundles);
    RunPhase<SharedExpert, true, kDown>(0, args_.shared_tiles, args_.down_groups);
    RunPhase<Routed, false, kDown>(bundled, tiles, args_.down_groups);
    Announce({}, 1);
  }

 private:
  enum Kind { kFlatGateUp, kTallGateUp, kDown };

  // Late, so that no block sits on a long item while another has none.
  static constexpr int kClaimAheadSteps = 2;

  // Only lane 0's value counts. It is not read until needed, which hides the round trip; the
  // compiler would read an atomicAdd at once, to share it among lanes.
  __device__ void Claim() {
    if (lane_ == 0) {
      claimed_ = atomicInc(reinterpret_cast<unsigned*>(args_.problem.scratch), 1u << 30);
    }
  }

  // Announces claims until one lies beyond this phase. Lane i describes a claim's item i.
  template <typename Weights, bool kShared, Kind kKind, int kItems = 1>
  __device__ void RunPhase(int first_tile, int end_tile, const Divisor& claims_a_tile) {
    using G = Geometry<Weights>;
    constexpr bool kIsDown = kKind == kDown, kIsTall = kKind != kFlatGateUp;
    constexpr int kItemBlocks = kIsTall ? kParts : 1;
    const Sizes& sizes = args_.problem.sizes;
    const int width = kShared ? args_.shared.width : args_.problem.routed.width;
    const int n_blocks = (kIsDown ? sizes.hidden : 2 * width) / kBlock;
    Item item;
    item.is_shared = kShared, item.is_down = kIsDown, item.is_tall = kIsTall;
    item.k_blocks = (kIsDown ? width : sizes.hidden) / kBlock;
    item.steps = CeilDiv(item.k_blocks, G::StepBlocks(kIsTall));
    item.claim_step = lane_ == 0 ? max(item.steps - kClaimAheadSteps, 0) : -1;

    const int claims = (end_tile - first_tile) * claims_a_tile.value;
    for (; index_ < claims; index_ = __shfl_sync(~0u, claimed_, 0) - phase_start_) {
      const int quotient = claims_a_tile.Divide(index_), tile = first_tile + quotient;
      const int first = (index_ - quotient * claims_a_tile.value) * kItems * kItemBlocks;
      if constexpr (kShared) {
        const int row = tile * G::kTileRows;
        item.tile = {uint16_t(row), 0, uint8_t(min(sizes.tokens - row, G::kTileRows))};
      } else {
        item.tile = shared_.plan.tiles[tile];
      }
      item.counter = kShared ? tile : args_.shared_tiles + tile;
      item.first_n_block = first + lane_ * kItemBlocks;
      item.parts = min(n_blocks - item.first_n_block, kItemBlocks);
      Announce(item, kItems == 1 ? 1 : min(CeilDiv(n_blocks - first, kItemBlocks), kItems));
      WaitForPhase(&shared_.wanted, wanted_.parity);
      wanted_.Advance();
      Claim();
    }
    index_ -= claims, phase_start_ += claims;
  }

  __device__ void Announce(const Item& item, int count) {
    if (lane_ < count) {
      const unsigned slot = (announced_ + lane_) % kItemSlots;
      shared_.items[slot] = item;
      Arrive(&shared_.announced[slot]);
    }
    announced_ += count;
    __syncwarp();
  }

  const DecodeArgs& args_;
  Shared& shared_;
  const int lane_ = threadIdx.x % 32;
  Ring<1> wanted_;
  unsigned announced_ = 0;
  int claimed_ = 0, index_ = 0, phase_start_ = 0;
};

}  // namespace glm::moe
