// Stands in for custom_calls/common/tiles.cuh.
#pragma once

#include "common/panels.cuh"
#include "common/ptx.cuh"

namespace glm {

struct TileMap {
  const __nv_bfloat16* matrix;
  int rows, columns, stride, tile_rows, tile_panels;
};

inline cudaError_t MapTiles(TileMap& map, const void* matrix, int rows, int columns, int stride,
                            int tile_rows, int tile_panels) {
  map = {static_cast<const __nv_bfloat16*>(matrix), rows, columns, stride, tile_rows, tile_panels};
  const bool fits = uintptr_t(matrix) % 16 == 0 && stride % 8 == 0 && columns % kPanelColumns == 0;
  return fits ? cudaSuccess : cudaErrorInvalidValue;
}

inline void PrefetchMap(const TileMap&) {}

inline void CopyTile(void* shared, const TileMap& map, int first_row, int first_panel,
                     uint64_t* barrier, bool = false) {
  if ((static_cast<char*>(shared) - SharedMemory()) % kTileAlignment) std::abort();
  const int lines = map.tile_rows * map.tile_panels;
  for (int line = 0; line < lines; ++line) {
    const int row = first_row + line % map.tile_rows;
    const int column = (first_panel + line / map.tile_rows) * kPanelColumns;
    const bool inside = row < map.rows && column < map.columns;
    const auto* from =
        reinterpret_cast<const uint4*>(map.matrix + size_t(row) * map.stride + column);
    for (int piece = 0; piece < 8; ++piece) {
      static_cast<uint4*>(shared)[line * 8 + (piece ^ line % 8)] = inside ? from[piece] : uint4{};
    }
  }
  emulator::UpdateBarrier(barrier, 0, -lines * kPanelRowBytes);
}

}  // namespace glm
