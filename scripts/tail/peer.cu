#include <flashinfer/comm/trtllm_moe_allreduce_fusion.cuh>

#include "peer.h"

namespace tail {

cudaError_t LaunchPeer(const glm::exchange::AllReduceNormOperands& operands, int rank, void** table,
                       bool overlap, cudaStream_t stream) {
  namespace peer = flashinfer::trtllm_moe_allreduce_fusion;
  peer::MoeFinalizeAllReduceFusionParams<__nv_bfloat16> params = {};
  params.nranks = 4;
  params.rank = rank;
  params.size = operands.tokens * operands.hidden;
  params.hidden_dim = operands.hidden;
  params.workspace = table;
  params.allreduce_in = const_cast<void*>(operands.routed);
  params.residual_in = const_cast<void*>(operands.residual);
  params.residual_out = operands.new_residual;
  params.norm_out = operands.normed;
  params.rms_gamma = const_cast<void*>(operands.norm_weight);
  params.rms_eps = operands.eps;
  params.stream = stream;
  params.top_k = operands.top_k;
  params.expert_scale_factor = const_cast<void*>(operands.route_weights);
  params.shared_expert_output = const_cast<void*>(operands.shared);
  params.expanded_idx_to_permuted_idx = const_cast<int32_t*>(operands.route_rows);
  params.routed_scaling_factor = operands.routed_scale;
  // What moefinalize_allreduce_fusion_op dispatches to, without compiling its 31 other variants.
  return peer::moefinalize_allreduce_fusion_kernel_launcher<__nv_bfloat16, 4, /*ResidualOut=*/true,
                                                            /*NormOut=*/true, /*QuantOut=*/false>(
      params, overlap);
}

}  // namespace tail
