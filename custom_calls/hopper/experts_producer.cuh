// The warpgroup that feeds the expert kernel. One warp schedules tasks, one issues bulk copies, and
// two gather tokens. Beside running products a warp issues slowly, so each does little.
#pragma once

#include "hopper/experts_ring.cuh"

namespace glm::hopper::experts {

// The tasks of a down projection are short, so a block claims this many at once.
inline constexpr int kDownTasks = 3;

// Claims tasks from a counter, and hands each on while the one before is being copied. They run
// through the shared expert's gate and up, the routed experts', and then their down projections.
// So a task waits only for ones that running blocks have claimed, and seldom at all.
__device__ __forceinline__ void Schedule(const Params& params) {
  const bool leads = threadIdx.x % 32 == 0;
  auto claim = [&] { return leads ? atomicAdd(params.next_claim, 1) : 0; };
  unsigned count = 0, first = 0, claimed = claim();
  auto hand_on = [&](const Task& task) {
    const int slot = count % kTaskSlots;
    WaitForPhase(&GetRing().finished[slot], (count / kTaskSlots + 1) % 2);
    if (leads) {
      GetRing().tasks[slot] = task;
      Arrive(&GetRing().posted[slot]);
    }
    ++count;
    NamedBarrierSync(kProducerBarrier, kWarpgroup);
  };
#pragma unroll 1
  for (int phase = 0; phase < 4; ++phase) {
    const bool is_down = phase / 2, is_shared = phase % 2 == 0;
    const moe::ExpertSet& set = is_shared ? params.shared : params.routed;
    const int hidden = params.sizes.hidden, k_blocks = (is_down ? set.width : hidden) / kBlock;
    const int parts = (is_down ? hidden : 2 * set.width) / (kConsumers * kBlock);
    const int span = is_down ? kDownTasks : 1, claims = CeilDiv(parts, span);
    const unsigned total = (is_shared ? params.shared_tiles : *params.grouping.tile_count) * claims;
    for (unsigned index; (index = Uniform(claimed) - first) < total;) {
      claimed = claim();
      const int at = index / claims, first_part = index % claims * span;
      moe::Tile tile = {0, at * kSharedTileRows};
      tile.rows = min(params.sizes.tokens - tile.first_row, kSharedTileRows);
      float2 scales = {1, 1};
      if (!is_shared) {
        tile = params.grouping.tiles[at];
        const float* three = set.scales + 3 * tile.expert;
        scales = {three[is_down ? 2 : 0], three[is_down ? 2 : 1]};
      }
      int* stored = params.stored + (is_shared ? 0 : params.shared_tiles) + at;
      if (is_down) {
        // A warp stores the activations of 16 weight rows.
        while (LoadAcquire(stored) < 2 * set.width / 16) continue;
        FenceGlobalForBulk();
      }
#pragma unroll 1
      for (int part = first_part; part < min(first_part + span, parts); ++part) {
        const size_t block = size_t(tile.expert * parts + part) * kConsumers * k_blocks;
        hand_on({(is_down ? set.down : set.gate_up) + block * int(set.format),
                 set.activations + size_t(tile.first_row) * set.width,
                 set.out + size_t(tile.first_row) * hidden, stored, tile.first_row, tile.rows,
                 part * kConsumers, k_blocks, hidden, is_down, is_shared,
                 set.format == moe::Format::kFp8, scales});
      }
    }
    first += total;
  }
  hand_on({});
}

// True in one lane. Unlike a test of the lane's number, it lets copies use uniform registers.
__device__ __forceinline__ bool ElectOne() {
  unsigned elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Fills a task's stages with weights, and those of a down projection with activations too.
template <typename F, int kDepth>
__device__ __forceinline__ void CopyStages(const Task& task, bool read_once, Cursor& cursor) {
  constexpr int kBytes = kDepth * F::kBlockBytes;
  const int k_blocks = Uniform(task.k_blocks);
  const int tile_bytes = Uniform(task.is_down ? task.rows * kRowBytes : 0);
  auto* weights = reinterpret_cast<const char*>(Uniform(uintptr_t(task.weights)));
  auto* activations = reinterpret_cast<const char*>(Uniform(uintptr_t(task.activations)));
#pragma unroll 1
  for (int k = 0; k < k_blocks; k += kDepth, ++cursor.step) {
    cursor.WaitUntilEmpty();
    if (!ElectOne()) continue;
    ArriveExpecting(cursor.Full(), kConsumers * kBytes + kDepth * tile_bytes);
#pragma unroll
    for (int i = 0; i < kConsumers; ++i) {
      CopyBulk(cursor.Weights<F, kDepth>(i), weights + size_t(i * k_blocks + k) * F::kBlockBytes,
               kBytes, cursor.Full(), read_once);
    }
    if (tile_bytes == 0) continue;
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      CopyBulk(cursor.Stage() + i * StageRows<F>(kDepth) * kRowBytes,
               activations + (k + i) * tile_bytes, tile_bytes, cursor.Full());
    }
  }
}

// Fills the stages of a gate and up with tokens. Eight threads copy a row, so a pass takes eight
// rows. Rows past the tile's last keep old bytes, whose products nobody stores.
template <typename F, int kDepth>
__device__ __forceinline__ void GatherStages(const Params& params, const Task& task,
                                             Cursor& cursor) {
  const int slot = threadIdx.x % kGatherThreads / 8, piece = threadIdx.x % 8;
  const int passes = task.is_down ? 0 : CeilDiv(task.rows - slot, 8), k_blocks = task.k_blocks;
  const char** sources = GetRing().sources[slot];
  for (int pass = piece; pass < passes; pass += 8) {
    const int row = task.first_row + pass * 8 + slot;
    const size_t token = task.is_shared ? row : params.grouping.row_token[row];
    sources[pass] = reinterpret_cast<const char*>(params.x + token * params.sizes.hidden);
  }
  __syncwarp();
#pragma unroll 1
  for (int k = 0; k < k_blocks; k += kDepth, ++cursor.step) {
    const unsigned offset = k * kRowBytes + piece * 16;
    char* to = cursor.Stage() + slot * kRowBytes + (piece ^ slot) * 16;
    auto copy = [&](int pass, const char* source) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        CopyAsync16(to + (i * StageRows<F>(kDepth) + pass * 8) * kRowBytes,
                    source + offset + i * kRowBytes);
      }
    };
    cursor.WaitUntilEmpty();
    // Four passes load their sources together, so that they wait for them once.
    struct alignas(16) Four {
      const char* sources[4];
    };
    int pass = 0;
#pragma unroll 1
    for (; pass + 4 <= passes; pass += 4) {
      const Four four = Load<Four>(sources + pass);
#pragma unroll
      for (int i = 0; i < 4; ++i) copy(pass + i, four.sources[i]);
    }
#pragma unroll 1
    for (; pass < passes; ++pass) copy(pass, sources[pass]);
    ArriveAfterCopies(cursor.Full());
  }
  __syncwarp();
}

template <typename F, int kDepth>
__device__ __forceinline__ void FillStages(const Params& params, const Task& task, bool gathers,
                                           bool read_once, Cursor& cursor) {
  if constexpr (StageRows<F>(kDepth) > 0) {
    if (gathers) return GatherStages<F, kDepth>(params, task, cursor);
    CopyStages<F, kDepth>(task, read_once, cursor);
  }
}

template <typename F>
__device__ __forceinline__ void Produce(const Params& params) {
  const int warp = Uniform(threadIdx.x % kWarpgroup / 32);
  if (warp == 0) return Schedule(params);
  const bool gathers = warp >= 2;
  Cursor cursor;
  for (unsigned count = 0;; ++count) {
    NamedBarrierSync(kProducerBarrier, kWarpgroup);
    const Task& task = GetRing().tasks[count % kTaskSlots];
    const int rows = Uniform(task.rows), depth = StageDepth<F>(rows);
    if (rows == 0) break;
    if (Uniform(task.is_shared && task.is_fp8)) {
      static_assert(StageDepth<moe::Fp8>(kSharedTileRows) == 1);
      FillStages<moe::Fp8, 1>(params, task, gathers, false, cursor);
    } else if (Uniform(task.is_shared)) {
      FillStages<moe::Bf16, 1>(params, task, gathers, false, cursor);
    } else if (depth == 4) {
      FillStages<F, 4>(params, task, gathers, true, cursor);
    } else if (depth == 2) {
      FillStages<F, 2>(params, task, gathers, true, cursor);
    } else {
      FillStages<F, 1>(params, task, gathers, true, cursor);
    }
  }
  CommitCopies();
  WaitForCopies<0>();
}

}  // namespace glm::hopper::experts
