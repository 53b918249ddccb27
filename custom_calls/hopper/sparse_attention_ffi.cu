// The XLA handler of prefill's attention with wgmma.

#include "attention/prefill_ffi.h"
#include "hopper/sparse_attention.h"

namespace glm::hopper {

constexpr auto SparseAttention = attention::PrefillHandler<LaunchSparseAttention>;
GLM_CUDA_HANDLER("glm_hopper_sparse_attention", SparseAttention, attention::BindPrefillHandler());

}  // namespace glm::hopper
