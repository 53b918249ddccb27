// Stands in for custom_calls/common/launch.cuh.
#pragma once

#include <cstdlib>
#include <string>

#include "common/launch_shape.h"
#include "intrinsics.h"

namespace glm {

// tests/conftest.py gives it a default.
inline int SmCount() { return std::stoi(std::getenv("GLM_JAX_EMULATED_SMS")); }

template <typename... Params, typename... Args>
cudaError_t Launch(void (*kernel)(Params...), const LaunchShape& shape, cudaStream_t,
                   Args... args) {
  const dim3 grid = shape.grid, block = shape.block;
  if (grid.x * grid.y * grid.z == 0 || grid.y > 65535 || block.x * block.y * block.z > 1024 ||
      shape.shared_bytes > 227 * 1024 || shape.cluster > 16 || grid.x % shape.cluster) {
    return cudaErrorInvalidConfiguration;
  }
  const bool ended =
      emulator::RunGrid(grid, block, shape.shared_bytes, shape.cluster, [&] { kernel(args...); });
  return ended ? cudaSuccess : cudaErrorLaunchTimeout;
}

}  // namespace glm
