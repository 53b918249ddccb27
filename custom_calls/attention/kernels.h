// The kernels of the attention block, in the order in which they run, but for its projections.
//
// Each takes `overlap` (see LaunchShape). None starts before all that precedes its handler has
// ended, so it may read weights and `Tokens` before it waits.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <cstdint>

#include "common/upcoming.h"

namespace glm::attention {

using Bf16 = __nv_bfloat16;

inline constexpr int kPageSize = 64;
inline constexpr int kLatent = 512;
inline constexpr int kRotary = 64;
inline constexpr int kKeyWidth = kLatent + kRotary;
inline constexpr int kIndexHeads = 32;
inline constexpr int kIndexWidth = 128;
inline constexpr int kMaxSelected = 2048;
inline constexpr int kMaxScoredTokens = 512;
inline constexpr int kMaxHeadWidth = 256;

// Row layouts are those of ops/attention/cache.py.
inline constexpr int kScaleField = 16;
template <bool kFp8>
inline constexpr int kLatentRowBytes = kFp8 ? kLatent + kScaleField + 2 * kRotary : 2 * kKeyWidth;
template <bool kFp8>
inline constexpr int kIndexRowBytes = kFp8 ? kIndexWidth + kScaleField : 2 * kIndexWidth;

struct Pages {
  char* data;
  int rows;
  bool fp8;
};

struct Tokens {
  int count;
  const int* positions;
  const int* slots;
  const int* slot_mapping;
  const int* page_table;
  int table_pages;
};

// Norms, rotates and caches each token's keys, and turns its queries into absorbed form.
// With `overlap`, only `queries` may still be in the making when it starts.
struct PrepareParams {
  Tokens tokens;
  int heads, query_rank, nope, value_width;
  float eps, index_eps;
  double turns[kRotary / 2];
  const Bf16* down;  // [T, query_rank + kKeyWidth (+ kIndexWidth + kIndexHeads)]
  int down_stride;
  const Bf16* queries;  // [T, heads * (nope + kRotary) (+ kIndexHeads * kIndexWidth)]
  int query_stride;
  const Bf16* kv_up;  // [heads, nope + value_width, kLatent]
  const float* norms;
  Pages latents;
  Bf16* absorbed;       // [T, heads, kKeyWidth]
  float* query_scales;  // [T]: RMSNorm's per-token scale, applied with the softmax scale
  // Null when the indexer does not run.
  char* index_keys;
  uint32_t* index_queries;  // [T, kIndexHeads * kIndexWidth / 2], as IndexQueryWord orders them
  float* head_weights;      // [T, kIndexHeads]
};
cudaError_t LaunchPrepare(const PrepareParams& params, bool overlap, cudaStream_t stream);

// Scores every position up to each token's own. Tokens that keep all their positions are skipped.
struct IndexScoreParams {
  Tokens tokens;
  int group;  // Consecutive tokens that share a block, and so their keys: 1 to 8.
  int topk;
  Pages keys;
  const uint32_t* queries;
  const float* head_weights;
  float* scores;  // [T, table_pages * kPageSize]
};
cudaError_t LaunchIndexScores(const IndexScoreParams& params, bool overlap, cudaStream_t stream);
// The same for up to kMaxScoredTokens, most of them in long runs of one request. Ignores `group`.
cudaError_t LaunchPrefillScores(const IndexScoreParams& params, bool overlap, cudaStream_t stream);

// The cache rows of each token's `topk` best positions, in order of position, then -1.
struct TopKParams {
  Tokens tokens;
  int topk;
  const float* scores;
  int* topk_indices;  // [T, topk]
};
cudaError_t LaunchTopK(const TopKParams& params, bool overlap, cudaStream_t stream);

// Scores and selects for as many tokens at a time as `params.scores` has `rows`.
// Without `topk_indices` it only scores, and needs a row for every token.
using ScoreLauncher = cudaError_t(const IndexScoreParams&, bool overlap, cudaStream_t);
// For small steps on Hopper, or null in a build without its kernels.
inline ScoreLauncher* hopper_decode_scores = nullptr;
cudaError_t LaunchSelect(ScoreLauncher* score, const IndexScoreParams& params, int rows,
                         int* topk_indices, bool overlap, cudaStream_t stream);

// Attention over equal runs of each token's selection, each normalized on its own.
struct Partials {
  int tokens, heads, splits;
  Bf16* outputs;    // [T, heads, splits, kLatent]
  float* log_sums;  // [T, heads, splits], base 2
};
struct SparseAttentionParams {
  const Bf16* queries;        // [T, heads, kKeyWidth]
  const float* query_scales;  // [T], or null
  float scale;
  Pages latents;
  const int* topk_indices;
  int topk;
  bool indices_are_ready;  // No kernel of this chain writes them.
  const int* new_rows;     // [T], with `indices_are_ready`: the cache rows that this chain writes
  Partials partials;
  // A long run keeps the next kernel from starting early, and so pulls its weights into L2.
  Upcoming next;
};
cudaError_t LaunchSparseAttention(const SparseAttentionParams& params, bool overlap,
                                  cudaStream_t stream);

// Attention for many tokens. A *unit* is up to `kUnitHeads` heads of one token.
inline constexpr int kUnitHeads = 64;
struct PrefillAttentionParams {
  // The heads come in shares, as an all-to-all leaves them.
  int shares, tokens, share_heads;
  const Bf16* queries;        // [shares, T, share_heads, kKeyWidth]
  const float* query_scales;  // [T]
  float scale;
  Pages latents;
  const int* topk_indices;
  int topk;
  Bf16* outputs;  // [shares, T, share_heads, kLatent]
  // The last `partials.tokens` units, too few to fill the device, are cut into runs.
  Partials partials;
};
cudaError_t LaunchPrefillAttention(const PrefillAttentionParams& params, cudaStream_t stream);
// Merges `params.partials` into `params.outputs`, overlapping the kernel that makes them.
cudaError_t LaunchPrefillMerge(const PrefillAttentionParams& params, cudaStream_t stream);

// Merges the runs into [T, heads, kLatent].
cudaError_t LaunchMerge(const Partials& partials, Bf16* merged, cudaStream_t stream);

// Merges the runs and applies each head's Wv.
struct ValueParams {
  Partials partials;
  int nope, value_width;
  const Bf16* kv_up;
  Bf16* values;  // [T, heads * value_width]
};
cudaError_t LaunchValues(const ValueParams& params, bool overlap, cudaStream_t stream);
// The same for one run a token, which is how it does that case.
cudaError_t LaunchWholeValues(const ValueParams& params, bool overlap, cudaStream_t stream);

}  // namespace glm::attention
