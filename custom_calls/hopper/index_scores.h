// Prefill's indexer scores on Hopper.
#pragma once

#include "attention/kernels.h"

namespace glm::hopper {

// As attention::LaunchPrefillScores. Against an FP8 cache it rounds the queries to E4M3.
cudaError_t LaunchIndexScores(const attention::IndexScoreParams& params, bool overlap,
                              cudaStream_t stream);

}  // namespace glm::hopper
