// How the indexer's kernels bring pages of keys into shared memory.
#pragma once

#include "attention/device.cuh"

namespace glm::attention {

// An odd number of 16-byte chunks keeps ldmatrix free of bank conflicts.
template <bool kFp8>
inline constexpr int kKeyStride = kIndexRowBytes<kFp8> | 16;

template <bool kFp8>
__device__ __forceinline__ const char* KeyPage(const Pages& keys, int page) {
  page = min(max(page, 0), keys.rows / kPageSize - 1);
  return keys.data + size_t(page) * (kPageSize * kIndexRowBytes<kFp8>);
}

// BF16 rows need padding, and a bulk copy for each is several times slower than this.
template <int kThreads>
__device__ __forceinline__ void CopyBf16Page(char* to, const char* page, int thread) {
  constexpr int kChunks = kIndexRowBytes<false> / 16, kRowsAtOnce = kThreads / kChunks;
  to += thread / kChunks * kKeyStride<false> + thread % kChunks * 16, page += thread * 16;
#pragma unroll 8
  for (int row = 0; row < kPageSize; row += kRowsAtOnce) {
    CopyAsync16(to + row * kKeyStride<false>, page + row * kIndexRowBytes<false>);
  }
}

// Lives in shared memory. A `turn` counts the pages that have passed through.
template <bool kFp8, int kStages>
class KeyRing {
 public:
  // A barrier of the block must follow.
  __device__ __forceinline__ void Init(int fetching_threads, int reading_threads) {
    InitBarriers(landed_, kStages, kFp8 ? 1 : fetching_threads);
    InitBarriers(released_, kStages, reading_threads);
    FenceSharedForBulk();
  }

  // Called by whole warps. An FP8 page needs no padding, so thread 0 moves it in one piece.
  template <int kThreads>
  __device__ __forceinline__ void Fetch(unsigned turn, const char* page, int thread) {
    const unsigned stage = turn % kStages;
    if (!kFp8 || thread == 0) WaitForPhase(released_ + stage, (turn / kStages & 1) ^ 1);
    if constexpr (!kFp8) {
      CopyBf16Page<kThreads>(pages_[stage], page, thread);
      ArriveAfterCopies(landed_ + stage);
    } else if (thread == 0) {
      ArriveExpecting(landed_ + stage, sizeof pages_[0]);
      CopyBulk(pages_[stage], page, sizeof pages_[0], landed_ + stage);
    }
    __syncwarp();
  }

  __device__ __forceinline__ const char* Wait(unsigned turn) {
    WaitForPhase(landed_ + turn % kStages, turn / kStages & 1);
    return pages_[turn % kStages];
  }

  __device__ __forceinline__ void Release(unsigned turn) {
    ReleaseToBulk(released_ + turn % kStages);
  }

 private:
  char pages_[kStages][kPageSize * kKeyStride<kFp8>];
  uint64_t landed_[kStages], released_[kStages];
};

}  // namespace glm::attention
