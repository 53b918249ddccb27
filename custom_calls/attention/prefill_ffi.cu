// The XLA handler of prefill's attention with mma.sync.

#include "attention/prefill_ffi.h"

namespace glm::attention {

constexpr auto PrefillAttention = PrefillHandler<LaunchPrefillAttention>;
GLM_CUDA_HANDLER("glm_prefill_attention", PrefillAttention, BindPrefillHandler());

}  // namespace glm::attention
