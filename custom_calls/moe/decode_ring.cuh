// The ring in shared memory through which the decode kernel's producer feeds its consumers.
#pragma once

#include "moe/decode_plan.cuh"
#include "moe/formats.cuh"

namespace glm::moe {

// A stage has four parts. Those of a gate-and-up item follow one another along K, and those of a
// down item are 4 x 64 rows. A consumer warp takes two of the four tiles of a part's blocks.
inline constexpr int kParts = 4, kWarpTiles = 2, kWarpsAPart = 4 / kWarpTiles;
inline constexpr int kConsumerWarps = kParts * kWarpsAPart;
inline constexpr int kStages = 4;
inline constexpr int kMaxPartBytes = 4 * Nvfp4::kBlockBytes;
inline constexpr int kColumnBlockBytes = kBlock * sizeof(__nv_bfloat16);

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
  Stage stages[kStages];
  // An item is announced in the slot of its first stage.
  Item items[kStages];
  uint64_t full[kStages], empty[kStages], planned;
  // The tile whose activations were just stored, or -1 at the end. The two are used in turn.
  int stored_tile[2];
  Plan plan;
  float scales[kMaxExperts * 3];
};

// Scratch holds the next item, then on other cache lines each tile's finished gate-and-up items.
inline constexpr int kFirstTileCounter = 64;
static_assert(kFirstTileCounter + kMaxDecodeTiles + 64 <= kCounterWords);

// Block barriers. Part 0 meets the chore warp at the second, and the other parts from the third on.
inline constexpr int kPlanBarrier = kScanBarrier + 1, kStoredBarrier = kScanBarrier + 2;
inline constexpr int kFirstSumBarrier = kScanBarrier + 3;

struct Ring {
  int stage = 0;
  unsigned parity = 0;

  __device__ void Advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

}  // namespace glm::moe
