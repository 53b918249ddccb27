// XLA handlers: any run of the attention block's stages as one chain, and two of its ops alone.
// ops/attention/kernels.py checks the model's sizes and shapes every result.

#include <algorithm>
#include <cmath>
#include <map>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include "attention/kernels.h"
#include "common/cuda_ffi.h"
#include "cublas/product.h"
#include "linear/linear_ffi.h"

#define GLM_LAUNCH(call) \
  if (const cudaError_t status = (call)) return ::glm::ToError(status, #call)

namespace glm::attention {
struct Attributes {
  std::string_view stages, buffers;
  int32_t query_rank, nope, group;
  bool on_hopper;
  float eps, index_eps;
  ffi::Span<const double> turns;
};
}  // namespace glm::attention

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    glm::attention::Attributes, xla::ffi::StructMember<std::string_view>("stages"),
    xla::ffi::StructMember<std::string_view>("buffers"),
    xla::ffi::StructMember<int32_t>("query_rank"), xla::ffi::StructMember<int32_t>("nope"),
    xla::ffi::StructMember<int32_t>("group"), xla::ffi::StructMember<bool>("on_hopper"),
    xla::ffi::StructMember<float>("eps"), xla::ffi::StructMember<float>("index_eps"),
    xla::ffi::StructMember<xla::ffi::Span<const double>>("turns"));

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

// Splits at spaces.
std::vector<std::string_view> Words(std::string_view text) {
  std::vector<std::string_view> words;
  for (size_t start = 0; start < text.size(); start += words.back().size() + 1) {
    words.push_back(text.substr(start, text.find(' ', start) - start));
  }
  return words;
}

// Runs consecutive stages of the block. Each kernel but the first overlaps the one before it.
class Chain {
 public:
  Chain(const Attributes& attributes, std::map<std::string_view, ffi::AnyBuffer> buffers,
        cudaStream_t stream)
      : attributes_(attributes), buffers_(std::move(buffers)), stream_(stream) {}

  ffi::Error Run(std::string_view stage) {
    if (stage == "project") return Project();
    if (stage == "prepare") return Prepare();
    if (stage == "select") return Select();
    if (stage == "attend") return Attend();
    if (stage == "values") return Values();
    GLM_REQUIRE(stage == "output", "glm_attention: unknown stage");
    LinearArgs output = Product("values", "output", "partial", 200);
    output.hand_over_steps = 5;
    return Multiply(output);
  }

 private:
  ffi::Error Project() {
    // Sizes as measured on an H200. The two kernels fit side by side.
    LinearArgs down = Product("x", "down", "latent", 124);
    down.overlap = follows_a_handler, down.hand_over_steps = 8;
    if (ffi::Error error = Multiply(down); error.failure()) return error;
    LinearArgs up = Product("latent", "query_up", "queries", 101);
    up.k = attributes_.query_rank;
    if (Has("query_gains")) up.gains = Data<Bf16>(At("query_gains"));
    return Multiply(up);
  }

  ffi::Error Multiply(const LinearArgs& args) {
    if (args.tokens > kMaxWideTokens && !args.fp8_rows) {
      has_launched_ = false;
      return LaunchCublas(args, At("workspace"), stream_);
    }
    // Reading FP8 weights a few times over moves fewer bytes than widening them for cuBLAS would.
    const int most = args.fp8_rows ? kMaxLinearTokens : kMaxWideTokens;
    for (int first = 0; first < args.tokens; first += most) {
      LinearArgs some = args;
      some.tokens = std::min(args.tokens - first, most);
      some.x += first * args.x_stride, some.out = static_cast<Bf16*>(args.out) + first * args.n;
      some.overlap |= first > 0;
      GLM_LAUNCH(LaunchLinear(some, stream_));
    }
    return ffi::Error::Success();
  }

  ffi::Error Prepare() {
    const ffi::AnyBuffer latents = At("latents"), kv_up = At("kv_up");
    GLM_REQUIRE(HasRows(latents, kLatentRowBytes<true>, kLatentRowBytes<false>),
                "glm_attention: the latent cache must be BF16 or FP8 pages of 512 + 64 values");
    GLM_REQUIRE(attributes_.turns.size() == kRotary / 2,
                "glm_attention: expected 32 rotary frequencies");
    PrepareParams params = {};
    params.tokens = TokenBatch();
    params.heads = Size(kv_up, 0), params.query_rank = attributes_.query_rank;
    params.nope = attributes_.nope, params.value_width = ValueWidth();
    params.eps = attributes_.eps, params.index_eps = attributes_.index_eps;
    std::copy(attributes_.turns.begin(), attributes_.turns.end(), params.turns);
    params.down = Data<Bf16>(At("latent")), params.down_stride = Size(At("latent"), 1);
    params.queries = Data<Bf16>(At("queries")), params.query_stride = Size(At("queries"), 1);
    params.kv_up = Data<Bf16>(kv_up), params.norms = Data<float>(At("norms"));
    params.latents = PagesIn(latents);
    params.absorbed = Data<Bf16>(At("absorbed"));
    params.query_scales = Data<float>(At("query_scales"));
    if (Has("index_keys")) {
      const ffi::AnyBuffer keys = At("index_keys");
      GLM_REQUIRE(HasRows(keys, kIndexRowBytes<true>, kIndexRowBytes<false>) &&
                      keys.element_type() == latents.element_type() &&
                      Size(keys, 0) == Size(latents, 0),
                  "glm_attention: the indexer's pages do not match the latent cache");
      params.index_keys = Data<char>(keys);
      params.index_queries = Data<uint32_t>(At("index_queries"));
      params.head_weights = Data<float>(At("head_weights"));
    }
    GLM_LAUNCH(LaunchPrepare(params, Overlaps(), stream_));
    return ffi::Error::Success();
  }

  // Without "topk_indices", only scores.
  ffi::Error Select() {
    const bool selects = Has("topk_indices");
    const IndexScoreParams params = {TokenBatch(),
                                     attributes_.group,
                                     selects ? Size(At("topk_indices"), 1) : 0,
                                     PagesIn(At("index_keys")),
                                     Data<uint32_t>(At("index_queries")),
                                     Data<float>(At("head_weights")),
                                     Data<float>(At("scores"))};
    ScoreLauncher* score = params.group ? LaunchIndexScores : LaunchPrefillScores;
    // Its products are four tokens wide, however few share their keys.
    if (attributes_.on_hopper && params.group > 2) score = hopper_decode_scores;
    GLM_REQUIRE(score, "glm_attention: this build has no kernels for Hopper");
    GLM_LAUNCH(LaunchSelect(score, params, Size(At("scores"), 0),
                            selects ? Data<int>(At("topk_indices")) : nullptr, Overlaps(),
                            stream_));
    return ffi::Error::Success();
  }

  ffi::Error Attend() {
    SparseAttentionParams params = {};
    params.queries = Data<Bf16>(At("absorbed"));
    params.query_scales = Data<float>(At("query_scales"));
    params.scale = 1 / std::sqrt(float(attributes_.nope + kRotary));
    params.latents = PagesIn(At("latents"));
    params.topk_indices = Data<int>(At("topk_indices")), params.topk = Size(At("topk_indices"), 1);
    params.indices_are_ready = !Has("scores");
    params.new_rows = Data<int>(At("slot_mapping"));
    params.partials = PartialsIn(At("partials"), At("log_sums"));
    constexpr int kPieceRows = Upcoming::kPiece / sizeof(Bf16) / kLatent;
    const ffi::AnyBuffer kv_up = At("kv_up");
    params.next = {Data<Bf16>(kv_up) + attributes_.nope * kLatent, Size(kv_up, 0),
                   ValueWidth() / kPieceRows, Size(kv_up, 1) / kPieceRows};
    GLM_LAUNCH(LaunchSparseAttention(params, Overlaps(), stream_));
    return ffi::Error::Success();
  }

  ffi::Error Values() {
    const ValueParams params = {PartialsIn(At("partials"), At("log_sums")), attributes_.nope,
                                ValueWidth(), Data<Bf16>(At("kv_up")), Data<Bf16>(At("values"))};
    GLM_LAUNCH(LaunchValues(params, Overlaps(), stream_));
    return ffi::Error::Success();
  }

  // `input` times as many rows of `matrix` as `result` has columns.
  LinearArgs Product(const char* input, const char* matrix, const char* result, int shared_kib) {
    const ffi::AnyBuffer x = At(input), out = At(result);
    LinearArgs args = DescribeLinear(x, At(matrix), out.untyped_data(), Size(out, 1), Size(x, 1));
    args.overlap = Overlaps(), args.shared_kib = shared_kib;
    return args;
  }

  Tokens TokenBatch() const {
    const ffi::AnyBuffer positions = At("positions"), page_table = At("page_table");
    return {Size(positions, 0),     Data<int>(positions),
            Data<int>(At("slots")), Data<int>(At("slot_mapping")),
            Data<int>(page_table),  Size(page_table, 1)};
  }

  int ValueWidth() const { return Size(At("kv_up"), 1) - attributes_.nope; }
  bool Overlaps() { return std::exchange(has_launched_, true); }
  bool Has(std::string_view name) const { return buffers_.count(name); }
  ffi::AnyBuffer At(std::string_view name) const { return buffers_.at(name); }

  const Attributes& attributes_;
  const std::map<std::string_view, ffi::AnyBuffer> buffers_;
  const cudaStream_t stream_;
  bool has_launched_ = false;
};

// `attributes.buffers` names the operands, then the results. A cache that is written is both.
ffi::Error Attention(cudaStream_t stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                     Attributes attributes) {
  const std::vector<std::string_view> names = Words(attributes.buffers);
  GLM_REQUIRE(names.size() == operands.size() + results.size(),
              "glm_attention: each operand and result needs a name");
  std::map<std::string_view, ffi::AnyBuffer> buffers;
  for (size_t i = 0; i < names.size(); ++i) {
    buffers.insert_or_assign(names[i], i < operands.size()
                                           ? *operands.get<ffi::AnyBuffer>(i)
                                           : **results.get<ffi::AnyBuffer>(i - operands.size()));
  }
  Chain chain(attributes, std::move(buffers), stream);
  for (const std::string_view stage : Words(attributes.stages)) {
    try {
      if (ffi::Error error = chain.Run(stage); error.failure()) return error;
    } catch (const std::out_of_range&) {
      return ffi::Error::InvalidArgument("glm_attention: a buffer is missing for the stage " +
                                         std::string(stage));
    }
  }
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

GLM_CUDA_HANDLER(
    "glm_attention", Attention,
    ffi::Ffi::Bind().Ctx<Stream>().RemainingArgs().RemainingRets().Attrs<Attributes>());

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
