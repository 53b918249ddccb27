// What a kernel is launched with.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

namespace glm {

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  // May start before the previous kernel on the stream has ended. The kernel must then call
  // WaitForPreviousKernel() before it touches memory that an earlier kernel writes or reads.
  bool overlap = false;
  // Blocks in a cluster, along x.
  unsigned cluster = 1;
  // Trades L1 for shared memory, so that a next kernel that needs much can start beside this one.
  bool leave_shared = false;
};

}  // namespace glm
