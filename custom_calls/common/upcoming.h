// Weights that a later kernel reads. A kernel that leaves memory idle pulls them into L2.
#pragma once

namespace glm {

// Runs of `run_pieces` pieces, `stride` pieces apart. There may be none.
struct Upcoming {
  static constexpr int kPiece = 4096;
  const void* data = nullptr;
  int runs = 0, run_pieces = 1, stride = 1;
};

}  // namespace glm
