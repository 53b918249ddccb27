// The ring in shared memory through which the decode kernel's producer feeds its consumers.
#pragma once

#include "moe/decode_plan.cuh"
#include "moe/formats.cuh"

namespace glm::moe {

// A stage has four parts, and each part has one warp for each of a block's four tiles. The parts
// of a gate-and-up item follow one another along K. Those of a down item are 4 x 64 rows.
inline constexpr int kParts = 4, kConsumerWarps = 4 * kParts;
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
  // Stands in for a token where a lane must add nothing.
  alignas(128) char zeros[5 * kColumnBlockBytes];
  // An item is announced in the slot of its first stage.
  Item items[kStages];
  uint64_t full[kStages], empty[kStages], planned;
  Plan plan;
  float scales[kMaxExperts * 3];
};

// Scratch holds the next item, then on other cache lines each tile's finished gate-and-up warps.
inline constexpr int kFirstTileCounter = 64;
static_assert(kFirstTileCounter + kMaxDecodeTiles + 64 <= kCounterWords);

struct Ring {
  int stage = 0;
  unsigned parity = 0;

  __device__ void Advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

}  // namespace glm::moe
