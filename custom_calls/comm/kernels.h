// Launches the exchange kernels.
#pragma once

#include "comm/operands.h"
#include "comm/peers.h"
#include "common/launch.cuh"

namespace glm::exchange {

// The geometry for this many tokens, in at most `sm_budget` blocks (or one cluster, if larger).
LaunchShape AllReduceNormShape(const AllReduceNormOperands& operands, int sm_budget);

cudaError_t LaunchAllReduceNorm(AllReduceNormOperands operands, const Peers& peers,
                                const LaunchShape& shape, cudaStream_t stream);

// `gathered` is [peers.ranks][bytes], and `bytes` a multiple of four. Block b talks to block b of
// each peer, so `sm_budget` must be the same on all ranks.
cudaError_t LaunchAllGather(const void* input, void* gathered, size_t bytes, const Peers& peers,
                            cudaStream_t stream, int sm_budget);

// CUDA loads a kernel at its first launch, which can wait for a peer that already polls. These load
// them on the current device during set-up instead.
cudaError_t LoadAllReduceNormKernels(int ranks);
cudaError_t LoadAllGatherKernels();

}  // namespace glm::exchange
