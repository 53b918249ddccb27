// C entry points to FlashInfer's two top-k families, so that they run without its Python package.

#include <flashinfer/fast_topk_clusters_exact.cuh>
#include <flashinfer/math.cuh>
#include <flashinfer/topk.cuh>

namespace peer = flashinfer::sampling;

// Its default choice between the filtered and the multi-block radix kernel.
extern "C" int radix_top_k(float* scores, int* indices, float* values, void* zeroed_state, int rows,
                           int length, int topk, cudaStream_t stream) {
  return peer::TopKDispatch<float, int>(scores, indices, values, rows, topk, length,
                                        static_cast<peer::RadixRowState*>(zeroed_state), false,
                                        false, peer::TopKTieBreak::None, stream);
}

// `overflow` holds four integers for each score. Cached candidates are sized as FlashInfer does.
extern "C" int cluster_top_k(float* scores, int* indices, int* overflow, int cluster, int rows,
                             int length, int topk, cudaStream_t stream) {
  int device = 0, shared_bytes = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  const int cached = (shared_bytes / 2 - peer::get_shared_mem_bytes(topk, 0) - 1024) / 16;
  peer::launch_fast_topk_clusters_exact<float, int>(scores, indices, nullptr, length, nullptr,
                                                    overflow, length / cluster, rows, length, topk,
                                                    cached, cluster, false, topk, stream);
  return cudaGetLastError();
}
