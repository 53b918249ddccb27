// A projection of a few BF16 tokens, bound by reading its BF16 or FP8 weights.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <climits>

namespace glm {

// Any weights and results go up to the first, and BF16 ones with an even `n` up to the second.
inline constexpr int kMaxLinearTokens = 32, kMaxWideTokens = 64;
// A step of an FP8 row: its codes, then four float32 scales.
inline constexpr int kLinearStep = 256, kFp8StepBytes = kLinearStep + 16;

enum class LinearOutput {
  kBf16,
  kFloat,
  // Even rows of `w` are gates and odd rows ups: BF16 silu(gate) * up, `n / 2` to a token.
  kSwiGlu,
};

// out[tokens, n] = x[tokens, k] times the transpose of w[n, k], summed in FP32 in a fixed order.
// `k` is a multiple of 64, and the rows of `x` are 16-byte aligned and `x_stride` values apart.
struct LinearArgs {
  const __nv_bfloat16* x;
  const void* w;
  void* out;
  int tokens, n, k, x_stride;
  LinearOutput output = LinearOutput::kBf16;
  // Chains with PDL: weights are fetched while the previous kernel runs; `x` and `out` wait for it.
  // Either way the next kernel may start once the previous has ended, and must wait for `out`.
  bool overlap = false;
  // The next kernel starts this many steps before the end, and its copies keep memory busy.
  int hand_over_steps = INT_MAX;
  // Of a block. More holds more weights ahead of the tokens, and less lets a neighbour start. With
  // over 16 tokens, a block of BF16 weights takes all it can and hands over at once.
  int shared_kib = 113;
  // If not 0, `w` is this many FP8 rows, at least `n`, as ops/fp8_matrix.py packs them.
  int fp8_rows = 0;
  // [k], or null. They multiply the columns of FP8 weights.
  const __nv_bfloat16* gains = nullptr;
};

cudaError_t LaunchLinear(const LinearArgs& args, cudaStream_t stream);

// out[n, k] = the FP8 matrix `packed`, with its columns times `gains` unless that is null.
cudaError_t LaunchWiden(const void* packed, const __nv_bfloat16* gains, __nv_bfloat16* out, int n,
                        int k, cudaStream_t stream);

}  // namespace glm
