// All-gather over the workspace. Any bit pattern is data here, so a flag says that it has arrived.
//
// Each block exchanges chunks with the same block of every peer, in rounds that alternate between
// two buffers. A peer starts round n + 2 only after our flag for n + 1, which follows our reading
// n.
#include <algorithm>

#include "comm/kernels.h"
#include "comm/waiting.cuh"

namespace glm::exchange {
namespace {

constexpr int kThreads = kGatherChunkBytes / sizeof(uint4);

// A bit for each rank whose flag has not reached `round`.
__device__ __forceinline__ uint32_t MissingRanks(const Peers& peers, uint32_t round) {
  uint32_t missing = 0;
#pragma unroll 1
  for (int link = 1; link < peers.ranks; ++link) {
    uint32_t sent;
    Receive(sent, &peers.links[link].from->gather_rounds_sent[blockIdx.x]);
    missing |= uint32_t(int32_t(sent - round) < 0) << (peers.rank ^ link);
  }
  return missing;
}

// Thread d signals along link d and waits for the answer. Returns, to all, whether any gave up.
__device__ __forceinline__ bool MeetPeers(const Peers& peers, uint32_t round) {
  __syncthreads();
  const int link = threadIdx.x;
  const auto missing_ranks = [&] { return MissingRanks(peers, round); };
  bool gave_up = false;
  if (link > 0 && link < peers.ranks) {
    asm volatile("fence.acq_rel.sys;" ::: "memory");
    Send(&peers.links[link].to->gather_rounds_sent[blockIdx.x], round);
    for (BoundedWait wait; !gave_up; gave_up = wait.ShouldGiveUp(peers, missing_ranks)) {
      uint32_t sent;
      asm volatile("ld.acquire.sys.global.u32 %0, [%1];"
                   : "=r"(sent)
                   : "l"(&peers.links[link].from->gather_rounds_sent[blockIdx.x])
                   : "memory");
      if (int32_t(sent - round) >= 0) break;
    }
  }
  return __syncthreads_or(gave_up);
}

// Word is uint4 where the size allows it. Each thread moves one in a round.
template <typename Word>
__global__ void __launch_bounds__(kThreads)
    AllGatherKernel(const Word* input, Word* gathered, size_t words,
                    const __grid_constant__ Peers peers) {
  uint32_t round = __ldcg(&peers.control->gather_rounds[blockIdx.x]);
  bool failed = __syncthreads_or(__ldcg(&peers.control->failure));
  const auto staged = [&](Lane* lane) {
    return reinterpret_cast<Word*>(lane->gather_chunks[blockIdx.x][round % 2]) + threadIdx.x;
  };
  for (size_t first = blockIdx.x * kThreads; first < words; first += gridDim.x * kThreads) {
    ++round;
    const size_t index = first + threadIdx.x;
    const Word own = input[min(index, words - 1)];
    if (!failed) {
      for (int link = 1; link < peers.ranks && index < words; ++link) {
        Send(staged(peers.links[link].to), own);
      }
      failed = MeetPeers(peers, round);
    }
    if (index >= words) continue;
    Word received[kMaxRanks];
#pragma unroll
    for (int link = 0; link < kMaxRanks; ++link) {
      received[link] = own;
      if (failed) {
        memset(&received[link], 0xff, sizeof(Word));
      } else if (link > 0 && link < peers.ranks) {
        Receive(received[link], staged(peers.links[link].from));
      }
    }
#pragma unroll
    for (int link = 0; link < kMaxRanks; ++link) {
      if (link < peers.ranks) gathered[(peers.rank ^ link) * words + index] = received[link];
    }
  }
  if (threadIdx.x == 0) peers.control->gather_rounds[blockIdx.x] = round;
}

template <typename Word>
cudaError_t LaunchWords(const void* input, void* gathered, size_t bytes, const Peers& peers,
                        cudaStream_t stream, int sm_budget) {
  const size_t words = bytes / sizeof(Word);
  LaunchShape shape;
  shape.grid =
      std::clamp<size_t>((words + kThreads - 1) / kThreads, 1, std::min(kGatherBlocks, sm_budget));
  shape.block = kThreads;
  return Launch(AllGatherKernel<Word>, shape, stream, static_cast<const Word*>(input),
                static_cast<Word*>(gathered), words, peers);
}

}  // namespace

cudaError_t LaunchAllGather(const void* input, void* gathered, size_t bytes, const Peers& peers,
                            cudaStream_t stream, int sm_budget) {
  const auto launch = bytes % sizeof(uint4) == 0 ? LaunchWords<uint4> : LaunchWords<uint32_t>;
  return launch(input, gathered, bytes, peers, stream, sm_budget);
}

cudaError_t LoadAllGatherKernels() {
  cudaFuncAttributes unused;
  const cudaError_t status = cudaFuncGetAttributes(&unused, AllGatherKernel<uint4>);
  return status != cudaSuccess ? status : cudaFuncGetAttributes(&unused, AllGatherKernel<uint32_t>);
}

}  // namespace glm::exchange
