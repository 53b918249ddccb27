// Launching kernels, with clusters and programmatic dependent launch (PDL).
#pragma once

#include <cuda_runtime.h>

#include "common/launch_shape.h"

namespace glm {

inline int SmCount() {
  int device = 0, count = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count;
}

template <typename... Params, typename... Args>
cudaError_t Launch(void (*kernel)(Params...), const LaunchShape& shape, cudaStream_t stream,
                   Args... args) {
  // Above this, static and dynamic shared memory together may pass the default limit of 48 KiB.
  if (shape.shared_bytes > 16 * 1024) {
    cudaFuncAttributes current;
    cudaError_t status = cudaFuncGetAttributes(&current, kernel);
    // Only ever raised: a graph captured earlier may hold a launch with the larger size.
    if (status == cudaSuccess && size_t(current.maxDynamicSharedSizeBytes) < shape.shared_bytes) {
      status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    int(shape.shared_bytes));
    }
    if (status != cudaSuccess) return status;
  }
  if (shape.cluster > 8) {
    cudaError_t status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
    if (status != cudaSuccess) return status;
  }
  cudaLaunchAttribute attributes[3] = {};
  cudaLaunchConfig_t config = {shape.grid, shape.block, shape.shared_bytes, stream, attributes, 0};
  if (shape.overlap) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {shape.cluster, 1, 1};
  }
  if (shape.leave_shared) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributePreferredSharedMemoryCarveout;
    attribute.val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  }
  return cudaLaunchKernelEx(&config, kernel, args...);
}

}  // namespace glm
