// The kernels that run ahead of the decode kernel. Each clears its counters, and lets it start.
#pragma once

#include "moe/moe.h"

namespace glm::moe {

// How many ways the router splits K, so that it uses most SMs.
int LogitParts(const Sizes& sizes);

// Writes `selection.logits`, and pulls the shared expert into L2 while routing keeps memory idle.
cudaError_t LaunchRouter(const Problem& problem, const __nv_bfloat16* router,
                         const Selection& selection, const ExpertSet& shared, cudaStream_t stream);

cudaError_t LaunchClearScratch(int* scratch, cudaStream_t stream);

}  // namespace glm::moe
