#include <algorithm>

#include "comm/allreduce_norm_kernel.cuh"
#include "comm/kernels.h"
#include "common/device.cuh"

namespace glm::exchange {
namespace {

using Kernel = void (*)(AllReduceNormOperands, Peers, NoDelay);

template <typename T, bool kInCluster>
Kernel KernelForRanks(int ranks) {
  switch (ranks) {
    case 1:
      return AllReduceNormKernel<T, 1, kInCluster>;
    case 2:
      return AllReduceNormKernel<T, 2, kInCluster>;
    case 4:
      return AllReduceNormKernel<T, 4, kInCluster>;
    case 8:
      return AllReduceNormKernel<T, 8, kInCluster>;
    default:
      return nullptr;
  }
}

template <typename T>
Kernel KernelOfType(int ranks, bool in_cluster) {
  return in_cluster ? KernelForRanks<T, true>(ranks) : KernelForRanks<T, false>(ranks);
}

Kernel KernelFor(bool is_float32, int ranks, bool in_cluster) {
  return is_float32 ? KernelOfType<float>(ranks, in_cluster)
                    : KernelOfType<__nv_bfloat16>(ranks, in_cluster);
}

}  // namespace

LaunchShape AllReduceNormShape(const AllReduceNormOperands& operands, int sm_budget) {
  // One SM's port to L2 limits a row, so spare SMs share it, down to this many warps each.
  constexpr int kLeastBlockWarps = 3;
  const int row_bytes = operands.hidden * (operands.is_float32 ? 4 : 2);
  const int warps = CeilDiv(row_bytes, 32 * sizeof(uint4));
  const int useful =
      std::min({sm_budget / operands.tokens, warps / kLeastBlockWarps, kMaxClusterBlocks});
  const int cluster = std::max(useful, CeilDiv(warps, kMaxBlockThreads / 32));
  const int passes = CeilDiv(operands.tokens, std::max(1, sm_budget / cluster));

  LaunchShape shape;
  shape.grid = dim3(cluster, CeilDiv(operands.tokens, passes));
  shape.block = 32 * CeilDiv(warps, cluster);
  shape.cluster = cluster;
  shape.leave_shared = true;
  return shape;
}

cudaError_t LaunchAllReduceNorm(AllReduceNormOperands operands, const Peers& peers,
                                const LaunchShape& shape, cudaStream_t stream) {
  const Kernel kernel = KernelFor(operands.is_float32, peers.ranks, shape.cluster > 1);
  operands.starts_early = shape.overlap;
  return Launch(kernel, shape, stream, operands, peers, NoDelay{});
}

cudaError_t LoadAllReduceNormKernels(int ranks) {
  for (bool is_float32 : {false, true}) {
    for (bool in_cluster : {false, true}) {
      cudaFuncAttributes unused;
      cudaError_t status = cudaFuncGetAttributes(&unused, KernelFor(is_float32, ranks, in_cluster));
      if (status != cudaSuccess) return status;
    }
  }
  return cudaSuccess;
}

}  // namespace glm::exchange
