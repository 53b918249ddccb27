// CUDA's threads as fibers on one host thread, so that g++ can build the kernels and the CPU can
// run them. Clusters run one after another; within one, each warp runs as far as it can before
// the next starts, which makes a missing barrier show.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <functional>

namespace glm::emulator {

struct Place {
  uint3 thread_index, block_index;
  dim3 block_size, grid_size;
  unsigned lane, cluster_rank;
};
const Place& Here();

// Runs `kernel` in every thread. False if the threads deadlocked.
bool RunGrid(dim3 grid, dim3 block, size_t shared_bytes, unsigned cluster,
             const std::function<void()>& kernel);

char* DynamicShared(unsigned cluster_rank);
// Returns how many threads passed a true `vote`.
int SyncBlock(bool vote = false);
void SyncCluster();
void SyncWarp(unsigned mask);
int NamedBarrierSync(unsigned id, unsigned threads, bool vote = false);
void WaitUntil(const std::function<bool()>& ready);
// Returns once every other warp has had a turn.
void Yield();

// Every lane in `mask` posts some bytes, and may read the others' until its next post.
constexpr size_t kPostBytes = 32;
using Posts = const unsigned char (*)[kPostBytes];
Posts Post(unsigned mask, const void* bytes, size_t size);
unsigned LiveLanes();

// A copy lands only when it is waited for, as the hardware is allowed to do.
void QueueCopy(void* to, const void* from, size_t size, bool valid);
void CommitCopies();
void FinishCopies(size_t pending_groups);

}  // namespace glm::emulator
