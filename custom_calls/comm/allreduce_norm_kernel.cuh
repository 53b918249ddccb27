// MoE finalize, one-shot all-reduce, residual add and RMSNorm. docs/fused-tail.md has the protocol.
//
// A block, or a cluster of blocks along x, takes one token at a time, and each thread 16 bytes of
// its row.
#pragma once

#include "comm/finalize.cuh"
#include "comm/row_sum.cuh"
#include "comm/waiting.cuh"

namespace glm::exchange {

__device__ __forceinline__ uint4 EmptyVector() {
  return {kEmptyWord, kEmptyWord, kEmptyWord, kEmptyWord};
}

// Turns the one NaN that means "not arrived" into another.
__device__ __forceinline__ uint4 WithoutEmptyWords(uint4 bits) {
  constexpr uint32_t kLargest = kEmptyWord - 1;
  return {min(bits.x, kLargest), min(bits.y, kLargest), min(bits.z, kLargest),
          min(bits.w, kLargest)};
}

// Only words are atomic, so a vector has arrived when all four have.
__device__ __forceinline__ bool HasArrived(uint4 bits) {
  return max(max(bits.x, bits.y), max(bits.z, bits.w)) != kEmptyWord;
}

__device__ __forceinline__ uint4* Slot(Lane* lane, uint32_t offset) {
  return reinterpret_cast<uint4*>(reinterpret_cast<char*>(lane + 1) + offset);
}

// Fills the empty partials. One that never comes stays empty, which is NaN.
template <int kRanks>
__device__ __forceinline__ void Poll(const Peers& peers, uint32_t slot, uint4 (&partials)[kRanks]) {
  const auto missing_ranks = [&] {
    uint32_t missing = 0;
#pragma unroll
    for (int link = 1; link < kRanks; ++link) {
      missing |= uint32_t(!HasArrived(partials[link])) << (peers.rank ^ link);
    }
    return missing;
  };
  BoundedWait wait;
  bool complete;
  do {
#pragma unroll
    for (int link = 1; link < kRanks; ++link) {
      if (!HasArrived(partials[link])) Receive(partials[link], Slot(peers.links[link].from, slot));
    }
    complete = true;
#pragma unroll
    for (int link = 1; link < kRanks; ++link) complete &= HasArrived(partials[link]);
  } while (!complete && !wait.ShouldGiveUp(peers, missing_ranks));
}

// Sums in pairs. Links are numbered by XOR, so every rank forms the same pairs, at most swapped,
// and gets the same bits.
template <typename T, int kCount>
__device__ __forceinline__ Values<T> PairwiseSum(const uint4* partials) {
  if constexpr (kCount == 1) {
    return Values<T>::Unpack(partials[0]);
  } else {
    return PairwiseSum<T, kCount / 2>(partials) + PairwiseSum<T, kCount / 2>(partials + kCount / 2);
  }
}

// What a thread keeps of a token between sending it and finishing it.
struct SentToken {
  uint4 partial;
  uint32_t generation;
  // False past the end of the row, and after a failure: the inboxes are then out of step, or freed.
  bool exchanges;

  __device__ __forceinline__ uint32_t SlotOffset(const Peers& peers, Place place) const {
    return (2 * place.token + generation) * peers.slot_bytes + place.column;
  }
};

template <typename T, int kRanks>
__device__ __forceinline__ SentToken SendToken(const AllReduceNormOperands& in, const Peers& peers,
                                               Place place, bool in_row) {
  uint32_t generation = 0, failure = 0;
  if constexpr (kRanks > 1) {
    Receive(generation, &peers.control->generations[place.token]);
    Receive(failure, &peers.control->failure);
  }
  const uint4 partial = WithoutEmptyWords(Finalize<T>(in, place));
  const SentToken sent = {partial, generation, kRanks > 1 && in_row && !failure};
#pragma unroll
  for (int link = 1; link < kRanks; ++link) {
    if (sent.exchanges) Send(Slot(peers.links[link].to, sent.SlotOffset(peers, place)), partial);
  }
  return sent;
}

template <typename T, int kRanks, bool kInCluster>
__device__ __forceinline__ void FinishToken(const AllReduceNormOperands& in, const Peers& peers,
                                            Place place, bool in_row, const SentToken& sent,
                                            RowSum<kInCluster>& squares) {
  constexpr int kCount = Values<T>::kCount;
  // Done while the partials travel.
  const uint4 residual = LoadNow(in.residual, place.Offset());
  const Weights<T, kCount> norm_weights(in.norm_weight, place.column / sizeof(T),
                                        in.norm_weight_is_float32);
  squares.Prepare();

  const uint32_t slot = sent.SlotOffset(peers, place);
  uint4 partials[kRanks] = {sent.partial};
#pragma unroll
  for (int link = 1; link < kRanks; ++link) partials[link] = EmptyVector();
  if (sent.exchanges) Poll(peers, slot, partials);
  __syncwarp();

  const uint4 new_residual =
      (PairwiseSum<T, kRanks>(partials) + Values<T>::Unpack(residual)).Pack();
  Values<T> row = Values<T>::Unpack(new_residual);
  float square_sum = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) square_sum = fmaf(row.at[i], row.at[i], square_sum);
  squares.Contribute(in_row ? square_sum : 0.0f);

  // A peer writes these slots again two uses from now, after it has received our next use. That
  // comes from a later kernel, so two generations suffice and the reset needs no fence.
#pragma unroll
  for (int link = 1; link < kRanks; ++link) {
    if (sent.exchanges) __stcg(Slot(peers.links[link].from, slot), EmptyVector());
  }
  const uint32_t vector = place.Offset() / sizeof(uint4);
  if (in_row) static_cast<uint4*>(in.new_residual)[vector] = new_residual;

#pragma unroll
  for (int i = 0; i < kCount; ++i) row.at[i] *= norm_weights[i];
  const float scale = rsqrtf(fmaf(squares.Total(), __fdividef(1, in.hidden), in.eps));
#pragma unroll
  for (int i = 0; i < kCount; ++i) row.at[i] *= scale;
  if (in_row) static_cast<uint4*>(in.normed)[vector] = row.Pack();
  // The total has passed through every warp of the cluster, so all have read the generation.
  if (kRanks > 1 && in_row && place.column == 0) {
    peers.control->generations[place.token] = sent.generation ^ 1;
  }
}

// The stress test passes its own, to hold a rank back between its push and its poll.
struct NoDelay {
  __device__ __forceinline__ void operator()() const {}
};

template <typename T, int kRanks, bool kInCluster, typename Delay = NoDelay>
__global__ void __launch_bounds__(kMaxBlockThreads, 1)
    AllReduceNormKernel(const __grid_constant__ AllReduceNormOperands in,
                        const __grid_constant__ Peers peers, const Delay delay) {
  const uint32_t row_bytes = in.hidden * sizeof(T);
  const uint32_t column = (blockIdx.x * blockDim.x + threadIdx.x) * sizeof(uint4);
  // Threads past the end of the row repeat its first vector, and store nothing.
  const bool in_row = column < row_bytes;
  Place place = {blockIdx.y, row_bytes, in_row ? column : 0};
  RowSum<kInCluster> squares;

  LetNextKernelStart();
  if (in.starts_early) {
    if (blockIdx.y == 0 && column == 0)
      PrefetchL2Bulk(in.norm_weight, in.norm_weight_is_float32 ? in.hidden * 4 : row_bytes);
    squares.Connect();
  }
  // No inbox is touched before this wait, so calls keep the order that the protocol relies on.
  WaitForPreviousKernel();
  SentToken sent = SendToken<T, kRanks>(in, peers, place, in_row);
#pragma unroll 1
  while (true) {
    // With more tokens than clusters, gathering the next token hides the wait for this one.
    const Place next = {place.token + gridDim.y, row_bytes, place.column};
    const bool has_next = next.token < uint32_t(in.tokens);
    SentToken next_sent = sent;
    if (__builtin_expect(has_next, false)) {
      next_sent = SendToken<T, kRanks>(in, peers, next, in_row);
    }
    delay();
    FinishToken<T, kRanks>(in, peers, place, in_row, sent, squares);
    if (!has_next) return;
    place = next;
    sent = next_sent;
  }
}

}  // namespace glm::exchange
