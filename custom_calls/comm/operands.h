// The operands of the fused call, as the CPU and the CUDA code both take them.
#pragma once

#include <cstdint>

namespace glm::exchange {

// Activations are float32 when `is_float32`, and otherwise BF16. Each kind of weight is float32 or
// of the activations' type.
struct AllReduceNormOperands {
  // Both [tokens, top_k]. With a top_k of 0, `routed` is already [tokens, hidden].
  const int32_t* route_rows = nullptr;
  const void* route_weights = nullptr;
  const void* routed = nullptr;
  const void* shared = nullptr;  // May be null.
  const void* residual = nullptr;
  const void* norm_weight = nullptr;
  void* normed = nullptr;
  void* new_residual = nullptr;
  int tokens = 0;
  int hidden = 0;
  int top_k = 0;
  int routed_rows = 0;
  float routed_scale = 1;
  float eps = 0;
  bool is_float32 = false;
  bool route_weights_are_float32 = false;
  bool norm_weight_is_float32 = false;
  // Set by the launch. A kernel that overlaps the one before it has time to spare.
  bool starts_early = false;
};

}  // namespace glm::exchange
