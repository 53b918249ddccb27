// The kernels that run ahead of the decode kernel. Each lets it start at once, clears its counters
// and writes its two copies of the tokens.
#pragma once

#include "common/upcoming.h"
#include "moe/moe.h"

namespace glm::moe {

// Also routes the tokens, filling `selection`.
cudaError_t LaunchRouting(const Problem& problem, Format shared, const __nv_bfloat16* router,
                          Selection selection, Upcoming upcoming, bool overlap,
                          cudaStream_t stream);

cudaError_t LaunchPrepare(const Problem& problem, cudaStream_t stream);

}  // namespace glm::moe
