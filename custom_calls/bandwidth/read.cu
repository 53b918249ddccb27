// Reads a buffer as fast as memory allows. Benchmarks take their floors from it.

#include "common/cuda_ffi.h"
#include "common/launch.cuh"
#include "common/ptx.cuh"

namespace glm {
namespace {

constexpr int kThreads = 512, kLoadsInFlight = 8;
constexpr size_t kBlockVectors = kThreads * kLoadsInFlight;

// Each warp leaves the sum of the words that it read in one pass, so no load can be dropped.
__global__ void __launch_bounds__(kThreads) ReadKernel(const uint4* data, uint32_t* sums) {
  uint4 vectors[kLoadsInFlight];
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    vectors[i] = LoadStreaming(data + blockIdx.x * kBlockVectors + i * kThreads + threadIdx.x);
  }
  uint32_t sum = 0;
#pragma unroll
  for (const uint4& vector : vectors) sum += vector.x + vector.y + vector.z + vector.w;
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) sum += __shfl_xor_sync(~0u, sum, bit);
  if (threadIdx.x % 32 == 0) sums[(blockIdx.x * kThreads + threadIdx.x) / 32] = sum;
}

ffi::Error Read(cudaStream_t stream, ffi::BufferR1<ffi::U32> data,
                ffi::ResultBufferR1<ffi::U32> sums, int32_t passes) {
  const size_t blocks = data.size_bytes() / (kBlockVectors * sizeof(uint4));
  GLM_REQUIRE(blocks * kBlockVectors * sizeof(uint4) == data.size_bytes() &&
                  sums->element_count() == blocks * kThreads / 32,
              "glm_read: needs a multiple of 64 KiB, and a sum for every 4 KiB");
  return ToError(Launch(ReadKernel, {dim3(blocks, passes), kThreads}, stream,
                        static_cast<const uint4*>(data.untyped_data()), sums->typed_data()),
                 "glm_read");
}

}  // namespace

GLM_CUDA_HANDLER("glm_read", Read,
                 ffi::Ffi::Bind()
                     .Ctx<Stream>()
                     .Arg<ffi::BufferR1<ffi::U32>>()
                     .Ret<ffi::BufferR1<ffi::U32>>()
                     .Attr<int32_t>("passes"));

}  // namespace glm
