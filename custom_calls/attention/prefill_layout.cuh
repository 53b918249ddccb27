// How prefill's attention divides its work, and how its operands lie in shared memory.
//
// A thread's 32 accumulators are rows `lane / 4` and `lane / 4 + 8` of 16 heads: element i is in
// the lower row if `i & 2`, and of head `i / 4 * 8 + lane % 4 * 2 + i % 2`.
#pragma once

#include "attention/device.cuh"

namespace glm::attention::prefill {

inline constexpr int kTileKeys = 64;
inline constexpr int kFetchWarps = 4, kScoreWarps = 4, kValueWarps = 8;

__host__ __device__ inline int UnitsPerToken(const PrefillAttentionParams& p) {
  return CeilDiv(p.shares * p.share_heads, kUnitHeads);
}

__host__ __device__ inline int WholeUnits(const PrefillAttentionParams& p) {
  return p.tokens * UnitsPerToken(p) - p.partials.tokens;
}

__host__ __device__ inline int CountRuns(const PrefillAttentionParams& p) {
  return WholeUnits(p) + p.partials.tokens * p.partials.splits;
}

// The row of `queries` and `outputs` for a head of a unit, or -1 if the model has no such head.
__device__ __forceinline__ int HeadRow(const PrefillAttentionParams& p, int unit, int head) {
  const int token = unit / UnitsPerToken(p);
  head += unit % UnitsPerToken(p) * kUnitHeads;
  const int share = head / p.share_heads;
  return share < p.shares ? (share * p.tokens + token) * p.share_heads + head % p.share_heads : -1;
}

// The tiles of a unit's selection that one block takes. Each warp works this out for itself.
struct Run {
  int unit, token, split = -1, first_key = 0, tiles;

  __device__ __forceinline__ Run(const PrefillAttentionParams& p, int index) : unit(index) {
    if (const int past = index - WholeUnits(p); past >= 0) {
      unit = WholeUnits(p) + past / p.partials.splits, split = past % p.partials.splits;
    }
    token = unit / UnitsPerToken(p);
    // Padding comes last, so a tile's first entry tells whether it has any rows.
    const int lane = threadIdx.x % 32;
    tiles = __reduce_max_sync(kAllLanes, Row(p, lane * kTileKeys) < 0 ? 0 : lane + 1);
    if (split >= 0) {
      const int first = split * tiles / p.partials.splits;
      first_key = first * kTileKeys, tiles = (split + 1) * tiles / p.partials.splits - first;
    }
  }

  // Negative for padding.
  __device__ __forceinline__ int Row(const PrefillAttentionParams& p, int key) const {
    key += first_key;
    return key < p.topk ? p.topk_indices[size_t(token) * p.topk + key] : -1;
  }
};
static_assert(kMaxSelected <= 32 * kTileKeys);

// 64 rows of 64 16-bit values. A row's 16-byte chunks are permuted as in wgmma's 128-byte swizzle.
struct Panel {
  uint4 chunks[64][8];

  __device__ __forceinline__ uint4* At(int row, int chunk) { return &chunks[row][chunk ^ row % 8]; }
  __device__ __forceinline__ const uint4* At(int row, int chunk) const {
    return &chunks[row][chunk ^ row % 8];
  }
};
// The queries are a panel of heads for every 64 columns. The last is the rotary one.
inline constexpr int kPanels = kKeyWidth / 64;

// An odd number of 16-byte chunks keeps ldmatrix free of bank conflicts.
template <bool kFp8>
inline constexpr int kRowStride = kLatentRowBytes<kFp8> | 16;

// What the score warps hand to the value warps: a tile's weights, or the end of a run.
union Message {
  Panel weights;  // [key][head]
  struct {
    float by_warp[kScoreWarps][kUnitHeads];
    Bf16* targets[kUnitHeads];
  } heads;
};

template <bool kFp8>
struct Shared {
  static constexpr int kStages = kFp8 ? 3 : 2, kSlots = kFp8 ? 2 : 1;
  // With only two stages, fetching cannot wait for a whole tile to be released.
  static constexpr int kParts = kFp8 ? 1 : kFetchWarps;

  Panel queries[kPanels];
  Message messages[kSlots];
  char tiles[kStages][kTileKeys][kRowStride<kFp8>];
  float factors[kSlots][kUnitHeads];  // For the sums so far.
  float peaks[kUnitHeads];
  uint64_t landed[kStages], released[kStages][kParts], published[kSlots], consumed[kSlots];
  int rescales[kSlots];
};

template <int kSize>
struct RingPlace {
  int at = 0, lap = 0;

  __device__ __forceinline__ void Advance() {
    if (++at == kSize) at = 0, lap ^= 1;
  }
};

// Of the two heads of a thread's accumulators `first` to `first + 3`.
__device__ __forceinline__ float2 PairOf(const float* by_head, int first, int lane) {
  return Load<float2>(by_head + first * 2 + lane % 4 * 2);
}

// A warp's 16 keys as the A operand of the logits, a panel's columns at a time.
template <bool kFp8>
struct KeyReader {
  struct Stored {
    uint32_t words[4][4];
  };

  const char* row;  // What this lane names to ldmatrix.
  // Rotary keys are divided by their row's scale, so that one sum holds both parts of a logit.
  uint32_t inverse_scales[2];

  __device__ __forceinline__ Stored Load(int panel) const {
    const bool codes = kFp8 && panel < kPanels - 1;
    const int offset = codes ? panel * 64 : kLatentRowBytes<kFp8> - (kPanels - panel) * 128;
    Stored stored;
#pragma unroll
    for (int i = 0; i < (codes ? 2 : 4); ++i) LoadMatrices(stored.words[i], row + offset + i * 32);
    return stored;
  }

  __device__ __forceinline__ void Decode(uint32_t (&a)[4][4], const Stored& stored,
                                         int panel) const {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (!kFp8) {
          a[step][i] = stored.words[step][i];
        } else if (panel == kPanels - 1) {
          a[step][i] =
              AsBits(__hmul2(AsPair(stored.words[step][i]), AsPair(inverse_scales[i % 2])));
        } else {
          const uint32_t codes = stored.words[step / 2][step % 2 * 2 + i % 2];
          a[step][i] = i < 2 ? WidenLow(codes) : WidenHigh(codes);
        }
      }
    }
  }
};

// A warp's 64 columns of the values, transposed, as the A operand of the outputs. Part 2 s + h is
// keys 16 s onwards and columns 32 h onwards: two fragments. With FP8, a fragment's upper eight
// rows are the even columns and its lower eight the odd ones.
template <bool kFp8>
struct ValueReader {
  struct Stored {
    uint32_t words[kFp8 ? 1 : 2][4];
  };

  const char* row;  // What this lane names to ldmatrix.

  __device__ __forceinline__ Stored Load(int part) const {
    const char* from = row + part / 2 * 16 * kRowStride<kFp8> + part % 2 * (kFp8 ? 32 : 64);
    Stored stored;
#pragma unroll
    for (int i = 0; i < (kFp8 ? 1 : 2); ++i) LoadMatricesTransposed(stored.words[i], from + i * 32);
    return stored;
  }

  __device__ __forceinline__ void Decode(uint32_t (&a)[2][4], const Stored& stored) const {
#pragma unroll
    for (int fragment = 0; fragment < 2; ++fragment) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kFp8) {
          // Each word holds two columns of two keys. This groups its bytes by column.
          const uint32_t codes = __byte_perm(stored.words[0][2 * fragment + i / 2], 0, 0x3120);
          a[fragment][i] = i % 2 ? WidenHigh(codes) : WidenLow(codes);
        } else {
          a[fragment][i] = stored.words[fragment][i % 2 * 2 + i / 2];
        }
      }
    }
  }
};

}  // namespace glm::attention::prefill
