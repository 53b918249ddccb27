// A projection by cuBLASLt, for a chain of kernels with more tokens than LaunchLinear takes.
#pragma once

#include "common/cuda_ffi.h"
#include "linear/linear.h"

namespace glm {

// For BF16 weights and results. The next kernel must wait before it reads anything but weights.
ffi::Error LaunchCublas(const LinearArgs& args, ffi::AnyBuffer workspace, cudaStream_t stream);

}  // namespace glm
