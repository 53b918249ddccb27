// Copies the next batch of a ring to the device, as the first kernel of a step.

#include "common/cuda_ffi.h"
#include "common/launch.cuh"
#include "mailbox/batches.h"

namespace glm::batches {
namespace {

constexpr int kThreads = 1024, kWordsPerThread = 4;

// Host memory is read as volatile, so that no cache serves an earlier lap. Each load crosses the
// host link, so several are in flight before the first store.
__global__ void __launch_bounds__(kThreads)
    TakeBatchKernel(const uint32_t* address, uint32_t* batch, int words) {
  auto* ring = reinterpret_cast<volatile Ring*>(uint64_t(address[1]) << 32 | address[0]);
  __shared__ uint32_t head[3];
  if (threadIdx.x < 3) head[threadIdx.x] = (&ring->taken)[threadIdx.x];
  __syncthreads();
  const auto* slot =
      reinterpret_cast<const volatile uint32_t*>(ring + 1) + size_t(head[0] % head[1]) * head[2];
  for (int first = threadIdx.x; first < words; first += kWordsPerThread * kThreads) {
    uint32_t values[kWordsPerThread];
#pragma unroll
    for (int i = 0; i < kWordsPerThread; ++i) {
      if (first + i * kThreads < words) values[i] = slot[first + i * kThreads];
    }
#pragma unroll
    for (int i = 0; i < kWordsPerThread; ++i) {
      if (first + i * kThreads < words) batch[first + i * kThreads] = values[i];
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) ring->taken = head[0] + 1;
}

ffi::Error TakeBatch(cudaStream_t stream, ffi::BufferR1<ffi::U32> address,
                     ffi::ResultBufferR1<ffi::S32> batch) {
  return ToError(Launch(TakeBatchKernel, {1, kThreads}, stream,
                        static_cast<const uint32_t*>(address.untyped_data()),
                        static_cast<uint32_t*>(batch->untyped_data()), int(batch->element_count())),
                 kTakeTarget);
}

GLM_CUDA_HANDLER(
    kTakeTarget, TakeBatch,
    ffi::Ffi::Bind().Ctx<Stream>().Arg<ffi::BufferR1<ffi::U32>>().Ret<ffi::BufferR1<ffi::S32>>());

}  // namespace
}  // namespace glm::batches
