// How a tile of a BF16 matrix lies in shared memory: as a run of panels, each with 64 columns of
// every row. The 16-byte pieces of a row are permuted, so that ldmatrix meets no bank twice.
#pragma once

namespace glm {

inline constexpr int kPanelColumns = 64, kPanelPieces = 8, kPanelRowBytes = 128;
inline constexpr int kTileAlignment = 1024;

// In a tile of `rows` rows. Within a panel, piece p ^ q is at the offset of p ^ 16 q.
__device__ __forceinline__ int PieceOffset(int rows, int row, int piece) {
  const int line = piece / kPanelPieces * rows + row;
  return line * kPanelRowBytes + (piece ^ line) % kPanelPieces * 16;
}

}  // namespace glm
