// Prefill's attention with wgmma.
#pragma once

#include "attention/kernels.h"

namespace glm::hopper {

cudaError_t LaunchSparseAttention(const attention::PrefillAttentionParams& params,
                                  cudaStream_t stream);

}  // namespace glm::hopper
