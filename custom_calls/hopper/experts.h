// The routed experts for many tokens, on Hopper.
#pragma once

#include "moe/moe.h"

namespace glm::hopper {

// The hidden size and the experts' width are multiples of this.
inline constexpr int kExpertSizeStep = 256;

// As moe::LaunchPrefillExperts(), and also the `shared` expert unless its width is 0.
// `reordered` is scratch of the size of the tokens.
cudaError_t LaunchExperts(const moe::Problem& problem, const int* ids, const moe::ExpertSet& shared,
                          __nv_bfloat16* reordered, cudaStream_t stream);

}  // namespace glm::hopper
