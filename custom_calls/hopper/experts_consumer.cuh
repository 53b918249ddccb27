// The warpgroups of the expert kernel that multiply. Each takes one block of 64 weight rows.
#pragma once

#include "hopper/experts_ring.cuh"
#include "hopper/wgmma.cuh"

namespace glm::hopper::experts {

// Of a block's 32 pairs of rows, the one that this thread multiplies. This choice gives a warp 16
// neighbouring rows, and reads the codes without bank conflicts.
__device__ __forceinline__ int RowPair() {
  const int group = threadIdx.x % 32 / 4;
  return threadIdx.x % kWarpgroup / 32 * 8 + group % 2 * 4 + group / 2;
}

// A thread's sums for a tile of up to kRows tokens: its pair of weight rows times kCount of them.
template <int kRows>
struct Sums {
  static constexpr int kCount = kRows / 4;
  float values[kRows / 2] = {};

  static __device__ int Row(int i) { return i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }
  __device__ float Even(int i) const { return values[i / 2 * 4 + i % 2]; }
  __device__ float Odd(int i) const { return values[i / 2 * 4 + i % 2 + 2]; }

  __device__ __forceinline__ void AddProduct(const uint32_t (&a)[4], uint64_t b) {
    // ptxas wants a product to fit the registers that a thread starts with, so a wide one is two.
    if constexpr (kRows > 128) {
      WgmmaBf16(reinterpret_cast<float (&)[32]>(values[0]), a, b);
      WgmmaBf16(reinterpret_cast<float (&)[kRows / 2 - 32]>(values[32]), a,
                b + 64 * kRowBytes / 16);
    } else {
      WgmmaBf16(values, a, b);
    }
  }
};

// Adds the products of one stage, and waits for them.
template <typename F, int kRows>
__device__ __forceinline__ void MultiplyStage(const Cursor& cursor, int consumer,
                                              Sums<kRows>& sums) {
  constexpr int kDepth = StageDepth<F>(kRows);
  // The halves of a block in a batch, and the batches that run while the next is dequantized: as
  // many as the sums leave registers for.
  constexpr int kBatch = kRows <= 96 ? 2 : 1, kPending = kRows <= 128 ? 1 : 0;
  const int tile = RowPair() % 4, lane = RowPair() / 4 * 4 + threadIdx.x % 4;
  const char* blocks = cursor.Weights<F, kDepth>(consumer);
  const uint64_t tokens = Descriptor(SharedAddress(cursor.Stage()), 16, 8 * kRowBytes);
#pragma unroll
  for (int half = 0; half < 2 * kDepth; half += kBatch) {
    if (half > kPending * kBatch) WaitForProducts<kPending>();
    moe::Fragments a[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      F::Dequantize(blocks + half / 2 * F::kBlockBytes, tile, (half + i) % 2, lane, a[i]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) Pin(a[i / 2][i % 2]);
    FenceProducts();
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) {
      const int offset = half / 2 * StageRows<F>(kDepth) * kRowBytes + (half % 2 * 2 + i) * 32;
      sums.AddProduct(a[i / 2][i % 2], tokens + offset / 16);
    }
    CommitProducts();
  }
  WaitForProducts<0>();
}

// The first kSureRows need no check.
template <int kSureRows, int kRows>
__device__ __forceinline__ void StoreActivations(const Task& task, int consumer, float2 scales,
                                                 const Sums<kRows>& sums) {
  const int rows = task.rows;
  const unsigned column = ReorderedColumn((task.first_n_block + consumer) * kBlock / 2 + RowPair());
  __nv_bfloat16* out = task.activations + column / kBlock * rows * kBlock;
  __nv_bfloat16* firsts[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    firsts[i] = out + sums.Row(i) * kBlock + (column % kBlock ^ sums.Row(i) * 8);
  }
#pragma unroll
  for (int i = 0; i < sums.kCount; ++i) {
    const float value = SwiGlu(sums.Even(i) * scales.x, sums.Odd(i) * scales.y);
    if (i < kSureRows / 4 || sums.Row(i) < rows) {
      firsts[i % 2][i / 2 * 8 * kBlock] = __float2bfloat16(value);
    }
  }
  __syncwarp();
  if (threadIdx.x % 32 == 0) AddRelease(task.stored, 1);
}

// A warp holds only 32 bytes of a row. So rows pass through `staging`, and leave as whole lines.
inline constexpr int kStagedRows = 32;

template <int kSureRows, int kRows>
__device__ __forceinline__ void StoreOutput(const Task& task, int consumer, float scale,
                                            const Sums<kRows>& sums, char* staging) {
  const int rows = task.rows, hidden = task.hidden;
  // Eight threads store a row, so the warpgroup takes 16 rows a pass.
  const int slot = threadIdx.x % kWarpgroup / 8, piece = threadIdx.x % 8;
  __nv_bfloat16* out =
      task.out + slot * hidden + (task.first_n_block + consumer) * kBlock + piece * 8;
#pragma unroll
  for (int first = 0; first < kRows; first += kStagedRows) {
    NamedBarrierSync(kFirstConsumerBarrier + consumer, kWarpgroup);
#pragma unroll
    for (int i = 0; i < kStagedRows / 4 && first / 4 + i < sums.kCount; ++i) {
      const int row = sums.Row(i % 2), at = first / 4 + i;
      char* to = staging + (i / 2 * 8 + row) * kRowBytes + (RowPair() * 4 ^ row * 16);
      *reinterpret_cast<__nv_bfloat162*>(to) =
          __floats2bfloat162_rn(sums.Even(at) * scale, sums.Odd(at) * scale);
    }
    NamedBarrierSync(kFirstConsumerBarrier + consumer, kWarpgroup);
#pragma unroll
    for (int row = 0; row < kStagedRows && first + row < kRows; row += 16) {
      const uint4 values =
          Load<uint4>(staging + (row + slot) * kRowBytes + (piece ^ slot % 8) * 16);
      if (first + row + 16 <= kSureRows || first + row + slot < rows) {
        __stcs(reinterpret_cast<uint4*>(out + (first + row) * hidden), values);
      }
    }
  }
}

template <typename F, int kRows, int kSureRows>
__device__ __forceinline__ void RunTask(const Task& task, int consumer, Cursor& cursor) {
  constexpr int kDepth = StageDepth<F>(kRows);
  const bool is_down = Uniform(task.is_down);
  Sums<kRows> sums;
  Pin(sums.values);
#pragma unroll 1
  for (int left = Uniform(task.k_blocks);;) {
    // Gathered tokens came by plain copies, and wgmma reads as bulk copies do.
    if (!is_down) FenceSharedForBulk();
    MultiplyStage<F>(cursor, consumer, sums);
    if ((left -= kDepth) == 0) break;
    cursor.Release();
    cursor.WaitUntilFull();
  }
  Pin(sums.values);
  const float2 scales = {task.scales.x * F::kDequantizedScale,
                         task.scales.y * F::kDequantizedScale};
  if (is_down) {
    // The consumer's weights in the last stage are spent, and make room for its output.
    static_assert(kStagedRows * kRowBytes <= kDepth * F::kBlockBytes);
    StoreOutput<kSureRows>(task, consumer, scales.x, sums, cursor.Weights<F, kDepth>(consumer));
    FenceSharedForBulk();
    cursor.Release();
  } else {
    cursor.Release();
    StoreActivations<kSureRows>(task, consumer, scales, sums);
  }
}

// Runs a routed task with the narrowest products, from kLow to kHigh, that hold its `rows`.
template <typename F, int kLow = kRowStep, int kHigh = kTileRows>
__device__ __forceinline__ void RunFitted(const Task& task, int rows, int consumer,
                                          Cursor& cursor) {
  constexpr int kMiddle = (kLow + kHigh) / 2 / kRowStep * kRowStep;
  if constexpr (kLow == kHigh) {
    RunTask<F, kLow, kLow - kRowStep>(task, consumer, cursor);
  } else if (rows <= kMiddle) {
    RunFitted<F, kLow, kMiddle>(task, rows, consumer, cursor);
  } else {
    RunFitted<F, kMiddle + kRowStep, kHigh>(task, rows, consumer, cursor);
  }
}

template <typename F>
__device__ __forceinline__ void Consume(int consumer) {
  Cursor cursor;
  for (unsigned count = 0;; ++count) {
    const int slot = count % kTaskSlots;
    WaitForPhase(&GetRing().posted[slot], count / kTaskSlots % 2);
    const Task& task = GetRing().tasks[slot];
    const int rows = Uniform(task.rows);
    if (rows == 0) return;
    cursor.WaitUntilFull();
    if (Uniform(task.is_shared && task.is_fp8)) {
      RunTask<moe::Fp8, kSharedTileRows, 0>(task, consumer, cursor);
    } else if (Uniform(task.is_shared)) {
      RunTask<moe::Bf16, kSharedTileRows, 0>(task, consumer, cursor);
    } else {
      RunFitted<F>(task, rows, consumer, cursor);
    }
    Arrive(&GetRing().finished[slot]);
  }
}

}  // namespace glm::hopper::experts
