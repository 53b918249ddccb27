// The decode kernel's two producer warps. One fills each stage's weights and the other its tokens,
// so that the weights never wait for activations or for many small copies.
#pragma once

#include "moe/decode_ring.cuh"

namespace glm::moe {

// Lane p copies part p of a tall item, and lane 0 all of another.
template <typename Layer>
__device__ __forceinline__ void CopyWeights(const DecodeArgs& args, Shared& shared) {
  const int lane = threadIdx.x % 32;
  Ring<kStages> ring;
  ForEachItem<Layer>(shared, [&](const Item& item, auto format) {
    using F = decltype(format);
    const ExpertSet& set = item.is_shared ? args.shared : args.problem.routed;
    const unsigned n_blocks =
        unsigned(item.is_down ? args.problem.sizes.hidden : 2 * set.width) / kBlock;
    const unsigned first =
        (item.tile.expert * n_blocks + item.first_n_block + lane) * item.k_blocks;
    const char* from = (item.is_down ? set.down : set.gate_up) + size_t(first) * F::kBlockBytes;
    const int step_blocks = Geometry<F>::StepBlocks(item.is_tall);
#pragma unroll 1
    for (int step = 0; step < item.steps; ++step, ring.Advance()) {
      if (step == item.claim_step) Arrive(&shared.wanted);
      const int bytes = min(item.k_blocks - step * step_blocks, step_blocks) * F::kBlockBytes;
      uint64_t* const full = &shared.full[ring.slot];
      WaitForPhase(&shared.empty[ring.slot], ring.parity ^ 1);
      __syncwarp();
      if (lane == 0) ArriveExpecting(full, item.parts * bytes);
      __syncwarp();
      if (lane < item.parts) {
        CopyBulk(shared.stages[ring.slot] + lane * Geometry<F>::kPartBytes, from, bytes, full,
                 /*read_once=*/true);
      }
      from += bytes;
    }
  });
}

// The run of tiles whose activations are known to be stored.
class ReadyTiles {
 public:
  // Looks at 32 tiles at once, so that most down items need no look at all.
  __device__ void WaitFor(const DecodeArgs& args, int counter) {
    if (unsigned(counter - first_) < count_) return;
    const int mine = counter + threadIdx.x % 32;
    const int parts = (mine < args.shared_tiles ? args.shared_groups : args.routed_groups).value;
    const int* stored = args.problem.scratch + kFirstTileCounter + mine;
    unsigned busy;
    do {
      busy = __ballot_sync(~0u, LoadAcquire(stored) != parts);
    } while (busy & 1);
    first_ = counter, count_ = busy ? __ffs(busy) - 1 : 32;
    __syncwarp();
    FenceGlobalForBulk();
  }

 private:
  int first_ = 0;
  unsigned count_ = 0;
};

// Lane r copies row r's token. The shared expert's first GEMM has all its rows in one slab.
template <typename Layer>
__device__ __forceinline__ void CopyTokens(const DecodeArgs& args, Shared& shared) {
  using SharedExpert = typename Layer::SharedExpert;
  constexpr int kSlabTokenBytes = SlabTokenBytes(Format(SharedExpert::kBlockBytes));
  static_assert(Geometry<SharedExpert>::kTokenStride == kSlabTokenBytes);
  const Problem& problem = args.problem;
  const int lane = threadIdx.x % 32;
  Ring<kStages> ring;
  ReadyTiles ready;
  ForEachItem<Layer>(shared, [&](const Item& item, auto format) {
    using G = Geometry<decltype(format)>;
    const bool from_slabs = item.is_shared && !item.is_down;
    const int step_blocks = G::StepBlocks(item.is_tall), rows = item.tile.rows;
    const int row_bytes = item.k_blocks * kColumnBlockBytes;
    int row = item.tile.first_row + lane, step_bytes = step_blocks * kColumnBlockBytes;
    const char* from;
    if (item.is_down) {
      const ExpertSet& set = item.is_shared ? args.shared : problem.routed;
      from = reinterpret_cast<const char*>(set.activations) + row * row_bytes;
      ready.WaitFor(args, item.counter);
    } else if (from_slabs) {
      from = reinterpret_cast<const char*>(problem.scratch + SlabStartWords(problem.sizes)) +
             row * kSlabTokenBytes;
      step_bytes = problem.sizes.tokens * kSlabTokenBytes;
    } else {
      if (lane < rows) row = shared.plan.row_token[row];
      from = reinterpret_cast<const char*>(problem.scratch + kCounterWords) + row * row_bytes;
    }
    const int copies = from_slabs ? 1 : rows;
#pragma unroll 1
    for (int step = 0; step < item.steps; ++step, ring.Advance()) {
      const int blocks = min(item.k_blocks - step * step_blocks, step_blocks);
      const int bytes = from_slabs ? rows * kSlabTokenBytes : blocks * kColumnBlockBytes;
      uint64_t* const full = &shared.full[ring.slot];
      WaitForPhase(&shared.empty[ring.slot], ring.parity ^ 1);
      __syncwarp();
      if (lane == 0) ArriveExpecting(full, copies * bytes);
      __syncwarp();
      if (lane < copies) {
        CopyBulk(shared.stages[ring.slot] + G::kTokenStart + lane * G::kTokenStride, from, bytes,
                 full);
      }
      from += step_bytes;
    }
  });
}

}  // namespace glm::moe
