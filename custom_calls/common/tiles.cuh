// Copies tiles of a BF16 matrix with the tensor memory accelerator. The emulator has a twin.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "common/panels.cuh"
#include "common/ptx.cuh"

namespace glm {

// A kernel takes it as a __grid_constant__ parameter.
using TileMap = CUtensorMap;

// `columns` is a multiple of 64, and rows are `stride` values apart. Beyond the matrix lie zeros.
inline cudaError_t MapTiles(TileMap& map, const void* matrix, int rows, int columns, int stride,
                            int tile_rows, int tile_panels) {
  // The module does not link the driver, so that it also loads on a machine without one.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuTensorMapEncodeTiled"));
  if (!encode) return cudaErrorInsufficientDriver;
  const cuuint64_t sizes[] = {kPanelColumns, cuuint64_t(rows), cuuint64_t(columns / kPanelColumns)};
  const cuuint64_t strides[] = {stride * sizeof(__nv_bfloat16), kPanelRowBytes};
  const cuuint32_t tile[] = {kPanelColumns, cuuint32_t(tile_rows), cuuint32_t(tile_panels)};
  const cuuint32_t steps[] = {1, 1, 1};
  // The runtime's error codes agree with the driver's.
  return cudaError_t(encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, const_cast<void*>(matrix),
                            sizes, strides, tile, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                            CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
}

// Spares the first copy a trip to memory.
__device__ __forceinline__ void PrefetchMap(const TileMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// `shared` is a multiple of kTileAlignment. The barrier counts the whole tile, zeros included.
__device__ __forceinline__ void CopyTile(void* shared, const TileMap& map, int row, int panel,
                                         uint64_t* barrier, bool read_once = false) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(SharedAddress(shared)),
      "l"(&map), "r"(0), "r"(row), "r"(panel), "r"(SharedAddress(barrier)),
      "l"(read_once ? EvictFirst() : EvictNormal())
      : "memory");
}

}  // namespace glm
