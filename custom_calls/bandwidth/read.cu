// Reads a buffer as fast as memory allows. Benchmarks take their floors from it.

#include "common/cuda_ffi.h"
#include "common/launch.cuh"
#include "common/ptx.cuh"

namespace glm {
namespace {

constexpr int kThreads = 512;

// Each warp leaves the sum of the words that it read, so no load can be dropped.
template <int kLoadsInFlight>
__global__ void __launch_bounds__(kThreads)
    ReadKernel(const uint4* data, size_t vectors, int passes, uint32_t* sums) {
  constexpr size_t kRun = kThreads * kLoadsInFlight;
  uint32_t sum = 0;
  size_t at = blockIdx.x * kRun;
  for (size_t run = blockIdx.x; run < vectors / kRun * passes; run += gridDim.x) {
    while (at >= vectors) at -= vectors;
    uint4 loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      loaded[i] = LoadStreaming(data + at + i * kThreads + threadIdx.x);
    }
#pragma unroll
    for (const uint4& vector : loaded) sum += vector.x + vector.y + vector.z + vector.w;
    at += gridDim.x * kRun;
  }
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) sum += __shfl_xor_sync(~0u, sum, bit);
  if (threadIdx.x % 32 == 0) sums[(blockIdx.x * kThreads + threadIdx.x) / 32] = sum;
}

// Launches a block for every 16 sums. Together they add up to `passes` times the data's sum.
ffi::Error Read(cudaStream_t stream, ffi::BufferR1<ffi::U32> data,
                ffi::ResultBufferR1<ffi::U32> sums, int32_t passes, int32_t loads) {
  const size_t vectors = data.size_bytes() / sizeof(uint4);
  GLM_REQUIRE(vectors > 0 && vectors % (8 * kThreads) == 0 && (loads == 4 || loads == 8),
              "glm_read: needs a multiple of 64 KiB, and 4 or 8 loads in flight");
  const LaunchShape shape = {dim3(sums->element_count() / (kThreads / 32)), kThreads};
  return ToError(
      Launch(loads == 4 ? ReadKernel<4> : ReadKernel<8>, shape, stream,
             static_cast<const uint4*>(data.untyped_data()), vectors, passes, sums->typed_data()),
      "glm_read");
}

}  // namespace

GLM_CUDA_HANDLER("glm_read", Read,
                 ffi::Ffi::Bind()
                     .Ctx<Stream>()
                     .Arg<ffi::BufferR1<ffi::U32>>()
                     .Ret<ffi::BufferR1<ffi::U32>>()
                     .Attr<int32_t>("passes")
                     .Attr<int32_t>("loads"));

}  // namespace glm
