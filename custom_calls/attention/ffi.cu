// XLA handlers: the whole attention block as one chain of kernels, and two of its ops alone.
// ops/mla_kernels.py checks the model's sizes and shapes every result.

#include <algorithm>
#include <cmath>

#include "attention/kernels.h"
#include "common/cuda_ffi.h"
#include "linear/linear.h"

#define GLM_LAUNCH(call) \
  if (const cudaError_t status = (call)) return ::glm::ToError(status, #call)

namespace glm::attention {
namespace {

using Ints = ffi::BufferR1<ffi::S32>;
using IntMatrix = ffi::BufferR2<ffi::S32>;

template <typename T, typename Buffer>
T* Data(const Buffer& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}

template <typename Buffer>
int Size(const Buffer& buffer, int axis) {
  return buffer.dimensions()[axis];
}

Pages PagesIn(const ffi::AnyBuffer& buffer) {
  return {Data<char>(buffer), Size(buffer, 0) * kPageSize, buffer.element_type() == ffi::U8};
}

bool HasRows(const ffi::AnyBuffer& pages, int fp8_bytes, int bf16_bytes) {
  if (pages.dimensions().size() != 3 || Size(pages, 1) != kPageSize) return false;
  if (pages.element_type() == ffi::U8) return Size(pages, 2) == fp8_bytes;
  return pages.element_type() == ffi::U16 && 2 * Size(pages, 2) == bf16_bytes;
}

Partials PartialsIn(const ffi::AnyBuffer& outputs, const ffi::AnyBuffer& log_sums) {
  return {Size(outputs, 0), Size(outputs, 1), Size(outputs, 2), Data<Bf16>(outputs),
          Data<float>(log_sums)};
}

// The operands and results that only some calls have, in order.
class Extras {
 public:
  Extras(ffi::RemainingArgs operands, ffi::RemainingRets results)
      : operands_(operands), results_(results) {}

  ffi::AnyBuffer Operand() { return *operands_.get<ffi::AnyBuffer>(next_operand_++); }
  ffi::AnyBuffer Result() { return **results_.get<ffi::AnyBuffer>(next_result_++); }

 private:
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  size_t next_operand_ = 0, next_result_ = 0;
};

// The first `depth` columns of `x`, times as many rows of `weights` as `out` has columns.
template <typename Input>
LinearArgs Product(const Input& x, int depth, const ffi::AnyBuffer& weights,
                   const ffi::AnyBuffer& out, bool overlap, int stages) {
  return {Data<Bf16>(x), Data<Bf16>(weights), Data<Bf16>(out),     Size(x, 0), Size(out, 1),
          depth,         Size(x, 1),          LinearOutput::kBf16, overlap,    stages};
}

// Scores and selects for as many tokens at a time as the score buffer has rows.
ffi::Error RunIndexer(const PrepareParams& prepared, int group, int topk, Pages keys,
                      const ffi::AnyBuffer& scores, int* topk_indices, cudaStream_t stream) {
  const Tokens& all = prepared.tokens;
  for (int first = 0; first < all.count; first += Size(scores, 0)) {
    Tokens tokens = all;
    tokens.count = std::min(Size(scores, 0), all.count - first);
    tokens.positions += first, tokens.slots += first, tokens.slot_mapping += first;
    const IndexScoreParams scoring = {
        tokens,
        group,
        topk,
        keys,
        prepared.index_queries + size_t(first) * (kIndexHeads * kIndexWidth / 2),
        prepared.head_weights + first * kIndexHeads,
        Data<float>(scores)};
    GLM_LAUNCH(LaunchIndexScores(scoring, true, stream));
    const TopKParams selecting = {tokens, topk, scoring.scores,
                                  topk_indices + size_t(first) * topk};
    GLM_LAUNCH(LaunchTopK(selecting, true, stream));
  }
  return ffi::Error::Success();
}

// With `projects`, the extra operands are x and the down, query and output matrices, and the extra
// results the first two products and the block's partial. Without, they are those two products.
// Then follow, with `indexes`, the key pages and as results those, the selection and three
// scratch arrays; without, the selection to use.
ffi::Error Attention(cudaStream_t stream, Ints positions, Ints slots, Ints slot_mapping,
                     IntMatrix page_table, ffi::BufferR3<ffi::BF16> kv_up,
                     ffi::BufferR1<ffi::F32> norms, ffi::AnyBuffer, ffi::RemainingArgs operands,
                     ffi::Result<ffi::AnyBuffer> latents, ffi::ResultBufferR2<ffi::BF16> values,
                     ffi::ResultBufferR3<ffi::BF16> absorbed,
                     ffi::ResultBufferR1<ffi::F32> query_scales,
                     ffi::Result<ffi::AnyBuffer> partials, ffi::Result<ffi::AnyBuffer> log_sums,
                     ffi::RemainingRets results, bool projects, bool indexes, int32_t query_rank,
                     int32_t nope, int32_t group, float eps, float index_eps,
                     ffi::Span<const double> turns) {
  GLM_REQUIRE(operands.size() == (projects ? 5 : 3) &&
                  results.size() == (projects ? 3u : 0u) + (indexes ? 5u : 0u),
              "glm_attention: wrong number of operands or results");
  GLM_REQUIRE(HasRows(*latents, kLatentRowBytes<true>, kLatentRowBytes<false>),
              "glm_attention: the latent cache must be BF16 or FP8 pages of 512 + 64 values");
  GLM_REQUIRE(turns.size() == kRotary / 2, "glm_attention: expected 32 rotary frequencies");
  Extras extras(operands, results);
  const int count = Size(positions, 0), heads = Size(kv_up, 0);

  PrepareParams prepare = {};
  prepare.tokens = {count,
                    positions.typed_data(),
                    slots.typed_data(),
                    slot_mapping.typed_data(),
                    page_table.typed_data(),
                    Size(page_table, 1)};
  prepare.heads = heads, prepare.query_rank = query_rank;
  prepare.nope = nope, prepare.value_width = Size(kv_up, 1) - nope;
  prepare.eps = eps, prepare.index_eps = index_eps;
  std::copy(turns.begin(), turns.end(), prepare.turns);
  prepare.kv_up = Data<Bf16>(kv_up), prepare.norms = norms.typed_data();
  prepare.latents = PagesIn(*latents);
  prepare.absorbed = Data<Bf16>(*absorbed), prepare.query_scales = query_scales->typed_data();

  LinearArgs output = {};
  auto take_products = [&](const ffi::AnyBuffer& down, const ffi::AnyBuffer& queries) {
    prepare.down = Data<Bf16>(down), prepare.down_stride = Size(down, 1);
    prepare.queries = Data<Bf16>(queries), prepare.query_stride = Size(queries, 1);
  };
  if (projects) {
    const ffi::AnyBuffer x = extras.Operand(), down_weights = extras.Operand();
    const ffi::AnyBuffer query_weights = extras.Operand(), output_weights = extras.Operand();
    const ffi::AnyBuffer down = extras.Result(), queries = extras.Result();
    take_products(down, queries);
    // Stages as measured on an H200. Without the indexer's rows, both kernels fit side by side.
    const bool many = count > kMaxLinearTokens / 2;
    const int first_stages = indexes ? 4 : 3, second_stages = many ? 3 : indexes ? 4 : 5;
    GLM_LAUNCH(
        LaunchLinear(Product(x, Size(x, 1), down_weights, down, false, first_stages), stream));
    GLM_LAUNCH(LaunchLinear(Product(down, query_rank, query_weights, queries, true, second_stages),
                            stream));
    output = Product(*values, Size(*values, 1), output_weights, extras.Result(), true, 5);
  } else {
    const ffi::AnyBuffer down = extras.Operand(), queries = extras.Operand();
    take_products(down, queries);
  }
  const ffi::AnyBuffer selector = extras.Operand();
  SparseAttentionParams attend = {};
  if (indexes) {
    const ffi::AnyBuffer keys = extras.Result(), topk_indices = extras.Result();
    GLM_REQUIRE(HasRows(keys, kIndexRowBytes<true>, kIndexRowBytes<false>) &&
                    keys.element_type() == latents->element_type() &&
                    Size(keys, 0) == Size(*latents, 0),
                "glm_attention: the indexer's pages do not match the latent cache");
    prepare.index_keys = Data<char>(keys);
    prepare.index_queries = Data<uint32_t>(extras.Result());
    prepare.head_weights = Data<float>(extras.Result());
    attend.topk_indices = Data<int>(topk_indices), attend.topk = Size(topk_indices, 1);
    GLM_LAUNCH(LaunchPrepare(prepare, projects, stream));
    ffi::Error error = RunIndexer(prepare, group, attend.topk, PagesIn(keys), extras.Result(),
                                  Data<int>(topk_indices), stream);
    if (error.failure()) return error;
  } else {
    attend.topk_indices = Data<int>(selector), attend.topk = Size(selector, 1);
    GLM_LAUNCH(LaunchPrepare(prepare, projects, stream));
  }

  attend.queries = prepare.absorbed, attend.query_scales = prepare.query_scales;
  attend.scale = 1 / std::sqrt(float(nope + kRotary));
  attend.latents = prepare.latents;
  attend.selection_is_ready = !indexes;
  attend.partials = PartialsIn(*partials, *log_sums);
  if (projects) {
    constexpr int kPieceValues = Upcoming::kPiece / sizeof(Bf16);
    constexpr int kPieceRows = kPieceValues / kLatent;
    attend.next = {prepare.kv_up + nope * kLatent, heads, prepare.value_width / kPieceRows,
                   Size(kv_up, 1) / kPieceRows};
    // An eighth of the output matrix, spread evenly over the blocks that will read it.
    attend.after_next = {output.w, output.n * output.k / (8 * kPieceValues), 1, 8};
  }

  GLM_LAUNCH(LaunchSparseAttention(attend, true, stream));
  GLM_LAUNCH(
      LaunchValues({attend.partials, nope, prepare.value_width, prepare.kv_up, Data<Bf16>(*values)},
                   true, stream));
  if (projects) GLM_LAUNCH(LaunchLinear(output, stream));
  return ffi::Error::Success();
}

ffi::Error SparseAttention(cudaStream_t stream, ffi::BufferR3<ffi::BF16> queries,
                           ffi::AnyBuffer latents, IntMatrix topk_indices,
                           ffi::ResultBufferR3<ffi::BF16> merged,
                           ffi::Result<ffi::AnyBuffer> partials,
                           ffi::Result<ffi::AnyBuffer> log_sums, float scale) {
  GLM_REQUIRE(HasRows(latents, kLatentRowBytes<true>, kLatentRowBytes<false>) &&
                  Size(queries, 2) == kKeyWidth,
              "glm_sparse_attention: needs 512 + 64 values a query, and BF16 or FP8 pages of them");
  GLM_REQUIRE(Size(topk_indices, 0) == Size(queries, 0) && Size(topk_indices, 1) <= kMaxSelected,
              "glm_sparse_attention: needs up to 2048 selected rows for each token");
  SparseAttentionParams attend = {};
  attend.queries = Data<Bf16>(queries), attend.scale = scale;
  attend.latents = PagesIn(latents);
  attend.topk_indices = topk_indices.typed_data(), attend.topk = Size(topk_indices, 1);
  attend.partials = PartialsIn(*partials, *log_sums);
  const bool whole = attend.partials.splits == 1;
  if (whole) attend.partials.outputs = Data<Bf16>(*merged);
  GLM_LAUNCH(LaunchSparseAttention(attend, false, stream));
  if (!whole) GLM_LAUNCH(LaunchMerge(attend.partials, Data<Bf16>(*merged), stream));
  return ffi::Error::Success();
}

ffi::Error TopK(cudaStream_t stream, ffi::BufferR2<ffi::F32> scores, Ints positions, Ints slots,
                IntMatrix page_table, ffi::ResultBufferR2<ffi::S32> topk_indices) {
  GLM_REQUIRE(
      Size(scores, 0) == Size(positions, 0) && Size(scores, 1) == Size(page_table, 1) * kPageSize,
      "glm_top_k: needs a score for each token and each position of the page table");
  const Tokens tokens = {Size(positions, 0),      positions.typed_data(),
                         slots.typed_data(),      nullptr,
                         page_table.typed_data(), Size(page_table, 1)};
  GLM_LAUNCH(
      LaunchTopK({tokens, Size(*topk_indices, 1), scores.typed_data(), topk_indices->typed_data()},
                 false, stream));
  return ffi::Error::Success();
}

}  // namespace

GLM_CUDA_HANDLER("glm_attention", Attention,
                 ffi::Ffi::Bind()
                     .Ctx<Stream>()
                     .Arg<Ints>()
                     .Arg<Ints>()
                     .Arg<Ints>()
                     .Arg<IntMatrix>()
                     .Arg<ffi::BufferR3<ffi::BF16>>()
                     .Arg<ffi::BufferR1<ffi::F32>>()
                     .Arg<ffi::AnyBuffer>()
                     .RemainingArgs()
                     .Ret<ffi::AnyBuffer>()
                     .Ret<ffi::BufferR2<ffi::BF16>>()
                     .Ret<ffi::BufferR3<ffi::BF16>>()
                     .Ret<ffi::BufferR1<ffi::F32>>()
                     .Ret<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .RemainingRets()
                     .Attr<bool>("projects")
                     .Attr<bool>("indexes")
                     .Attr<int32_t>("query_rank")
                     .Attr<int32_t>("nope")
                     .Attr<int32_t>("group")
                     .Attr<float>("eps")
                     .Attr<float>("index_eps")
                     .Attr<ffi::Span<const double>>("turns"));

GLM_CUDA_HANDLER("glm_sparse_attention", SparseAttention,
                 ffi::Ffi::Bind()
                     .Ctx<Stream>()
                     .Arg<ffi::BufferR3<ffi::BF16>>()
                     .Arg<ffi::AnyBuffer>()
                     .Arg<IntMatrix>()
                     .Ret<ffi::BufferR3<ffi::BF16>>()
                     .Ret<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Attr<float>("scale"));

GLM_CUDA_HANDLER("glm_top_k", TopK,
                 ffi::Ffi::Bind()
                     .Ctx<Stream>()
                     .Arg<ffi::BufferR2<ffi::F32>>()
                     .Arg<Ints>()
                     .Arg<Ints>()
                     .Arg<IntMatrix>()
                     .Ret<ffi::BufferR2<ffi::S32>>());

}  // namespace glm::attention
