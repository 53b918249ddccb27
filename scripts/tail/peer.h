// FlashInfer's fused finalize, all-reduce and norm. Its header allows only one translation unit.
#pragma once

#include <cuda_runtime_api.h>

#include "comm/operands.h"

namespace tail {

// `operands` has BF16 weights. `table` is FlashInfer's workspace table for four ranks.
cudaError_t LaunchPeer(const glm::exchange::AllReduceNormOperands& operands, int rank, void** table,
                       bool overlap, cudaStream_t stream);

}  // namespace tail
