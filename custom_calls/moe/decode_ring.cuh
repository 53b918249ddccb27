// What the decode kernel's warps pass to one another in shared memory.
#pragma once

#include "moe/decode_plan.cuh"
#include "moe/formats.cuh"

namespace glm::moe {

// A stage has four parts. Those of a tall item are 4 x 64 rows, and those of a flat one follow one
// another along K. A consumer warp takes one of the four tiles of a part's blocks.
inline constexpr int kParts = 4, kBlockTiles = 4;
inline constexpr int kConsumerWarps = kParts * kBlockTiles;
// A fourth would only lengthen the tail, in which the stages drain and memory rests.
inline constexpr int kStages = 3;
inline constexpr int kColumnBlockBytes = kBlock * sizeof(__nv_bfloat16);

// A wider format has fewer columns in a stage, which leaves room for more tokens.
template <typename F>
struct Geometry {
  static constexpr int kPartBlocks = 4 * Nvfp4::kBlockBytes / F::kBlockBytes;
  static constexpr int kPartBytes = kPartBlocks * F::kBlockBytes;
  static constexpr int kTokenTiles = 4 / kPartBlocks;
  static constexpr int kTileRows = 8 * kTokenTiles;
  // The tokens follow the weights. The padding spreads them over the banks.
  static constexpr int kTokenStart = kParts * kPartBytes;
  static constexpr int kTokenStride = kParts * kPartBlocks * kColumnBlockBytes + 16;
  static constexpr int kStageBytes = kTokenStart + kTileRows * kTokenStride;

  // How far a stage advances along K.
  static constexpr int StepBlocks(bool is_tall) { return (is_tall ? 1 : kParts) * kPartBlocks; }
};

inline constexpr int kStageBytes = Geometry<Nvfp4>::kStageBytes;
static_assert(Geometry<Fp8>::kStageBytes <= kStageBytes &&
              Geometry<Bf16>::kStageBytes <= kStageBytes && kStageBytes % 128 == 0);

// A tile's tokens times `parts` x 64 rows of gate and up, or of down. Only a tall item has several.
struct alignas(16) Item {
  Tile tile;
  // Which of the scratch's counters tells that the tile's activations are stored.
  uint16_t counter;
  uint16_t first_n_block, k_blocks;
  // The stages that it takes. None means that there are no more items.
  uint16_t steps;
  // The step at which to claim more work, or -1.
  int16_t claim_step;
  uint8_t parts;
  bool is_shared : 1, is_down : 1, is_tall : 1;
};

// A claim brings at most this many items.
inline constexpr int kBundle = 3;
// No slot is written again before every warp has read it: the finisher is at most two items
// behind the consumers, they kStages + 1 behind the weights, and those two claims behind.
inline constexpr int kItemSlots = 16;
static_assert(kItemSlots > 2 + kStages + 1 + 2 * kBundle);

// Eight tokens' sums. An entry has two rows of weights by two tokens, as an MMA leaves them.
struct SumBuffer {
  struct {
    float4 parts[kParts][kBlock / 2], padding;
  } token_pairs[4];
};

struct Shared {
  alignas(128) char stages[kStages][kStageBytes];
  Item items[kItemSlots];
  SumBuffer sums;
  uint64_t planned, wanted, announced[kItemSlots];
  uint64_t full[kStages], empty[kStages], sums_full, sums_empty;
  Plan plan;
};

// Scratch holds the next claim, then on other cache lines each tile's finished parts of gate and
// up.
inline constexpr int kFirstTileCounter = 64;
static_assert(kFirstTileCounter + kMaxDecodeTiles + 64 <= kCounterWords);

// The formats of a layer's experts.
template <typename RoutedFormat, typename SharedFormat>
struct Formats {
  using Routed = RoutedFormat;
  using SharedExpert = SharedFormat;
};

// A warp's place in a ring of barriers.
template <unsigned kSize>
struct Ring {
  unsigned slot = 0, parity = 0;

  __device__ void Advance() {
    if (kSize == 1 || ++slot == kSize) slot = 0, parity ^= 1;
  }
};

// Calls `function` with each of the block's items in turn, and with a value of its weights' type.
template <typename Layer, typename Function>
__device__ __forceinline__ void ForEachItem(Shared& shared, Function function) {
  for (Ring<kItemSlots> ring;; ring.Advance()) {
    WaitForPhase(&shared.announced[ring.slot], ring.parity);
    const Item item = shared.items[ring.slot];
    if (item.steps == 0) return;
    if (item.is_shared) {
      function(item, typename Layer::SharedExpert{});
    } else {
      function(item, typename Layer::Routed{});
    }
  }
}

}  // namespace glm::moe
