// Sums one number from each thread of a block, or of a cluster along x, for every thread.
#pragma once

#include "common/ptx.cuh"

namespace glm::exchange {

inline constexpr int kMaxBlockThreads = 768;
inline constexpr int kMaxClusterBlocks = 8;

// A cluster barrier would release, and so wait for the thread's stores to other GPUs. Instead each
// warp sends its sum to every block with st.async, and a block waits on its own mbarrier.
//
// The order of the additions does not depend on how warps are dealt to blocks, so a row has the
// same bits in every geometry. For each row, call Prepare, Contribute and Total.
template <bool kInCluster>
class RowSum {
 public:
  // After this, every block's mbarriers exist. The first Prepare() calls it otherwise.
  __device__ __forceinline__ void Connect() {
    if (!kInCluster || connected_) return;
    connected_ = true;
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;\n"
          "mbarrier.init.shared::cta.b64 [%1], 1;\n"
          "fence.mbarrier_init.release.cluster;" ::"r"(BufferOf(0)),
          "r"(BufferOf(1))
          : "memory");
    }
    asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
  }

  // Where the thread has time to spare.
  __device__ __forceinline__ void Prepare() {
    const uint32_t lane = threadIdx.x % 32, warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    buffer_ = BufferOf(rows_);
    destination_ = buffer_;
    if constexpr (kInCluster) {
      Connect();
      if (threadIdx.x == 0) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(buffer_),
                     "r"(uint32_t(Warps() * sizeof(float)))
                     : "memory");
      }
      // Lane b sends to block b.
      asm volatile("mapa.shared::cluster.u32 %0, %1, %2;"
                   : "=r"(destination_)
                   : "r"(buffer_), "r"(min(lane, gridDim.x - 1)));
    }
    entry_ = destination_ + SumOffset(warp);
  }

  __device__ __forceinline__ void Contribute(float value) {
    value = WarpSum(value);
    if constexpr (kInCluster) {
      if (threadIdx.x % 32 < gridDim.x) {
        asm volatile(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                entry_),
            "r"(__float_as_uint(value)), "r"(destination_)
            : "memory");
      }
    } else if (threadIdx.x % 32 == 0) {
      asm volatile("st.shared.f32 [%0], %1;" ::"r"(entry_), "f"(value) : "memory");
    }
  }

  __device__ __forceinline__ float Total() {
    if constexpr (kInCluster) {
      while (!HasCompleted(buffer_, rows_ / 2 % 2)) continue;
    } else {
      __syncthreads();
    }
    ++rows_;
    const uint32_t lane = threadIdx.x % 32;
    float sum = lane < Warps() ? SumOf(lane) : 0.0f;
    if constexpr (kInCluster) {
#pragma unroll 1
      for (uint32_t first = 32; first < Warps(); first += 32) {
        if (first + lane < Warps()) sum += SumOf(first + lane);
      }
    }
    return WarpSum(sum);
  }

 private:
  struct Buffer {
    uint64_t barrier;
    float warp_sums[kMaxClusterBlocks * kMaxBlockThreads / 32];
  };

  __device__ __forceinline__ static uint32_t BufferOf(uint32_t row) {
    // Two, so that a warp may start on the next row while others still read this one.
    __shared__ Buffer buffers[2];
    return SharedAddress(&buffers[row % 2]);
  }

  __device__ __forceinline__ static uint32_t Warps() { return gridDim.x * blockDim.x / 32; }

  __device__ __forceinline__ static uint32_t SumOffset(uint32_t warp) {
    return offsetof(Buffer, warp_sums) + warp * sizeof(float);
  }

  __device__ __forceinline__ float SumOf(uint32_t warp) const {
    float sum;
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(sum) : "r"(buffer_ + SumOffset(warp)) : "memory");
    return sum;
  }

  __device__ __forceinline__ static float WarpSum(float value) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(0xffffffff, value, distance);
    }
    return value;
  }

  __device__ __forceinline__ static bool HasCompleted(uint32_t barrier, uint32_t parity) {
    uint32_t done;
    asm volatile(
        "{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n"
        "selp.u32 %0, 1, 0, p;\n}"
        : "=r"(done)
        : "r"(barrier), "r"(parity)
        : "memory");
    return done;
  }

  bool connected_ = false;
  uint32_t rows_ = 0;
  // Shared-memory addresses: this row's buffer, the one that this lane sends to, and its place
  // there.
  uint32_t buffer_, destination_, entry_;
};

}  // namespace glm::exchange
