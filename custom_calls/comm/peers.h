// The device memory of a workspace, as the kernels see it.
//
// Each rank owns an inbox with one lane for each peer. Data only ever moves by a sender storing
// into its lane of the receiver's inbox, and a rank polls and resets nothing but its own inbox.
#pragma once

#include <cstddef>
#include <cstdint>

#include "comm/endpoint.h"

namespace glm::exchange {

inline constexpr int kGatherBlocks = 128;
inline constexpr int kGatherChunkBytes = 16 << 10;

// The start of a lane. The reduce-norm slots follow: [kMaxTokens][2 generations][slot_bytes].
struct alignas(256) Lane {
  // The failure word of the sender, once it has given up.
  uint32_t alarm;
  uint32_t gather_rounds_sent[kGatherBlocks];
  alignas(256) char gather_chunks[kGatherBlocks][2][kGatherChunkBytes];
};

// A rank's private state. It lives on the device so that a captured graph can be replayed.
struct Control {
  uint32_t failure;
  // Which of its two slots each token row uses next.
  uint32_t generations[kMaxTokens];
  uint32_t gather_rounds[kGatherBlocks];
};

struct Link {
  Lane* to;    // This rank's lane in the peer's inbox.
  Lane* from;  // The peer's lane in this rank's inbox.
};

struct Peers {
  Control* control;
  uint32_t slot_bytes;
  int rank;
  // Link d leads to `rank ^ d`, so the code is the same on every rank. Link 0 is unused.
  Link links[kMaxRanks];
  int ranks;
  float timeout_ns;
  // In host memory, where the host reads it without a CUDA call.
  uint32_t* reported_failure;
};

// Marks a word of a slot that has not arrived. It is a NaN both as a float32 and as two BF16, so no
// number has to be altered to avoid it, and a sum over a missing rank poisons itself.
inline constexpr uint32_t kEmptyWord = 0xffffffff;

}  // namespace glm::exchange
