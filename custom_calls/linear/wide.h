// The projection kernel for more tokens. LaunchLinear() chooses it.
#pragma once

#include "linear/linear.h"

namespace glm::linear {

inline bool SuitsWide(const LinearArgs& args) {
  return args.tokens > 16 && args.tokens <= kMaxWideTokens && !args.fp8_rows && args.n % 2 == 0 &&
         args.output == LinearOutput::kBf16;
}

cudaError_t LaunchWide(const LinearArgs& args, cudaStream_t stream);

}  // namespace glm::linear
