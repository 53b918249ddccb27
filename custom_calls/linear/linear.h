// A BF16 projection of a few tokens, bound by reading its weights.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

namespace glm {

inline constexpr int kMaxLinearTokens = 32;

enum class LinearOutput {
  kBf16,
  kFloat,
  // Even rows of `w` are gates and odd rows ups: BF16 silu(gate) * up, `n / 2` to a token.
  kSwiGlu,
};

// out[tokens, n] = x[tokens, k] times the transpose of w[n, k], summed in FP32 in a fixed order.
// `k` is a multiple of 64, and the rows of `x` are 16-byte aligned.
struct LinearArgs {
  const __nv_bfloat16* x;
  const __nv_bfloat16* w;
  void* out;
  int tokens, n, k;
  LinearOutput output = LinearOutput::kBf16;
  // Chains with PDL: weights are fetched while the previous kernel runs; `x` and `out` wait for it.
  // Either way the next kernel may start early, and must wait before it reads `out`.
  bool overlap = false;
};

cudaError_t LaunchLinear(const LinearArgs& args, cudaStream_t stream);

}  // namespace glm
