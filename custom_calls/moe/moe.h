// Routing and expert kernels. Weights are in the layout of glm_jax/_src/ops/moe/packing.py.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <cstddef>

namespace glm::moe {

inline constexpr int kMaxExperts = 256;
inline constexpr int kMaxTopK = 8;
inline constexpr int kMaxDecodeTokens = 128;
inline constexpr int kMaxLogitParts = 8;
inline constexpr int kCounterWords = 2048;

// Weights come in blocks of this many rows and columns.
inline constexpr int kBlock = 64;

// Each format's value is the size of its block in bytes.
enum class Format { kNvfp4 = 2304, kFp8 = 4128, kBf16 = 8192 };

struct ExpertSet {
  // The shared expert is never NVFP4.
  Format format;
  const char* gate_up;
  const char* down;
  // [experts, 3]: gate, up and down. The shared expert has none.
  const float* scales;
  int width;
  // [rows, width] after SwiGLU, and [rows, hidden] after the second GEMM.
  __nv_bfloat16* activations;
  __nv_bfloat16* out;
};

struct Selection {
  // [parts, tokens, kMaxExperts], to be summed over the parts.
  float* logits;
  int parts;
  const float* bias;
  const bool* valid;
  bool normalize;
  // Results: [tokens, top_k], in ascending order of id. Padding gets ids -1 and weights 0.
  int* ids;
  float* weights;
};

struct Sizes {
  int tokens, hidden, experts, top_k;
};

// The shared expert takes all tokens, so they are laid out for it as [slab, token, padded columns].
// One copy then fills a stage, which has more columns if the weights are narrower.
__host__ __device__ constexpr int SlabColumns(Format shared) {
  return shared == Format::kFp8 ? 512 : 256;
}
__host__ __device__ constexpr int SlabTokenBytes(Format shared) {
  return 2 * SlabColumns(shared) + 16;
}

// Decode's scratch holds counters, a scaled copy of the tokens, and from here the slabs.
constexpr size_t SlabStartWords(const Sizes& sizes) {
  return kCounterWords + size_t(sizes.tokens) * sizes.hidden / 2;
}

// Prefill's holds lists of rows and of tiles.
constexpr size_t ScratchWords(const Sizes& sizes) {
  if (sizes.tokens > kMaxDecodeTokens)
    return kCounterWords + size_t(2) * sizes.tokens * sizes.top_k;
  // Room for either format: two narrow slabs take a little more than a wide one.
  constexpr int kColumns = SlabColumns(Format::kFp8), kBytes = 2 * SlabTokenBytes(Format::kBf16);
  const int steps = (sizes.hidden + kColumns - 1) / kColumns;
  return SlabStartWords(sizes) + size_t(steps) * sizes.tokens * kBytes / 4;
}

struct Problem {
  Sizes sizes;
  const __nv_bfloat16* x;
  ExpertSet routed;
  // Result: [tokens, top_k], the row of each route in `routed.out`, or -1.
  int* route_map;
  int* scratch;
};

cudaError_t LaunchSelect(const Sizes& sizes, const Selection& selection, cudaStream_t stream);

// The whole block for up to kMaxDecodeTokens: router, selection, routed and shared experts.
// `selection.logits` is scratch for kMaxLogitParts. With `overlap`, the router fetches its weights
// while the kernel before it still runs.
cudaError_t LaunchDecodeBlock(const Problem& problem, const __nv_bfloat16* router,
                              const Selection& selection, const ExpertSet& shared, bool overlap,
                              cudaStream_t stream);

// The routed experts alone, for given `ids` [tokens, top_k]. An id out of range means no route.
// With fewer multiprocessors, each bears the load that it would have beside faster memory.
cudaError_t LaunchDecodeExperts(const Problem& problem, const int* ids, int max_sms,
                                cudaStream_t stream);
cudaError_t LaunchPrefillExperts(const Problem& problem, const int* ids, cudaStream_t stream);

}  // namespace glm::moe
