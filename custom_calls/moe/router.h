// The kernels that run ahead of the decode kernel. Each lets it start at once, clears its counters
// and writes the tokens, scaled for the experts' format, behind them.
#pragma once

#include "moe/moe.h"

namespace glm::moe {

// How many ways the router splits K, so that it uses most SMs.
int LogitParts(const Sizes& sizes);

// Also writes `selection.logits`.
cudaError_t LaunchRouter(const Problem& problem, const __nv_bfloat16* router,
                         const Selection& selection, cudaStream_t stream);

cudaError_t LaunchPrepare(const Problem& problem, cudaStream_t stream);

}  // namespace glm::moe
