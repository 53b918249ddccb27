// Waits inside a step until the host has posted the step's token masks, and copies them in.
#include <cuda_runtime.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "common/cuda_ffi.h"
#include "common/launch.cuh"
#include "mailbox/masks.h"

namespace glm::masks {
namespace {

constexpr unsigned kThreads = 256;
constexpr unsigned kWordsPerThread = 8;
constexpr size_t kMostBlocks = 128;

__device__ __forceinline__ uint32_t LoadAcquire(const uint32_t* address) {
  uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

__device__ __forceinline__ int64_t Nanoseconds() {
  int64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ void WaitFor(uint32_t ticket, Box* box) {
  const int64_t start = Nanoseconds();
  for (uint32_t seen; (seen = LoadAcquire(&box->ticket)) != ticket;) {
    if (seen == kClosed || Nanoseconds() - start > int64_t(box->timeout_ms) * 1000000) {
      *static_cast<volatile uint32_t*>(&box->late) = 1;
      __threadfence_system();
      return;
    }
    __nanosleep(1000);
  }
}

// Each block waits by itself, so blocks need not be resident together.
__global__ void __launch_bounds__(kThreads)
    ReceiveKernel(const Order* order, uint32_t* masks, size_t words) {
  if (order->ticket == 0) return;
  Box* box = reinterpret_cast<Box*>(uint64_t(order->box_high) << 32 | order->box_low);
  if (threadIdx.x == 0) WaitFor(order->ticket, box);
  __syncthreads();

  // Volatile, so that no cache serves the masks of two steps ago. A load crosses the host link, so
  // several are in flight before the first store.
  const volatile uint32_t* posted = reinterpret_cast<const uint32_t*>(box + 1);
  const size_t stride = size_t(gridDim.x) * kThreads;
  for (size_t first = blockIdx.x * kThreads + threadIdx.x; first < words;
       first += kWordsPerThread * stride) {
    uint32_t values[kWordsPerThread];
#pragma unroll
    for (unsigned i = 0; i < kWordsPerThread; ++i) {
      if (first + i * stride < words) values[i] = posted[first + i * stride];
    }
#pragma unroll
    for (unsigned i = 0; i < kWordsPerThread; ++i) {
      if (first + i * stride < words) masks[first + i * stride] = values[i];
    }
  }
}

ffi::Error ReceiveMasks(cudaStream_t stream, ffi::Buffer<ffi::S32> order, ffi::AnyBuffer,
                        ffi::ResultBuffer<ffi::S32> masks) {
  GLM_REQUIRE(order.size_bytes() >= sizeof(Order), "no order for masks");
  const size_t words = masks->element_count();
  const unsigned blocks = std::min(words / (kThreads * kWordsPerThread) + 1, kMostBlocks);
  return ToError(Launch(ReceiveKernel, {dim3(blocks), dim3(kThreads)}, stream,
                        reinterpret_cast<const Order*>(order.typed_data()),
                        reinterpret_cast<uint32_t*>(masks->typed_data()), words),
                 kReceiveTarget);
}

GLM_CUDA_HANDLER(kReceiveTarget, ReceiveMasks,
                 ffi::Ffi::Bind()
                     .Ctx<Stream>()
                     .Arg<ffi::Buffer<ffi::S32>>()
                     .Arg<ffi::AnyBuffer>()
                     .Ret<ffi::Buffer<ffi::S32>>());

// Every GPU of the process sees this memory at the host's address.
uintptr_t AllocateMapped(int device, size_t bytes) {
  void* memory = nullptr;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) {
    status = cudaHostAlloc(&memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable);
  }
  if (status == cudaSuccess) return reinterpret_cast<uintptr_t>(memory);
  cudaGetLastError();  // Or the next kernel launch would report it as its own.
  throw std::runtime_error(std::string("pinning a mailbox: ") + cudaGetErrorString(status));
}

void BindAllocateMapped(pybind11::module_& module) {
  module.def("allocate_mapped", &AllocateMapped,
             pybind11::call_guard<pybind11::gil_scoped_release>());
}
GLM_REGISTER_BINDINGS(BindAllocateMapped);

}  // namespace
}  // namespace glm::masks
