// The XLA handler of the attention block's `select` stage on Hopper.

#include "common/cuda_ffi.h"
#include "hopper/index_scores.h"

namespace glm::hopper {
namespace {

using namespace attention;

// The top-k indices are a second result. Without it, this only scores.
ffi::Error Select(cudaStream_t stream, ffi::BufferR2<ffi::U16> queries,
                  ffi::BufferR2<ffi::F32> head_weights, ffi::AnyBuffer keys,
                  ffi::BufferR1<ffi::S32> positions, ffi::BufferR1<ffi::S32> slots,
                  ffi::BufferR2<ffi::S32> page_table, ffi::ResultBufferR2<ffi::F32> scores,
                  std::optional<ffi::ResultBufferR2<ffi::S32>> topk_indices) {
  const int count = positions.dimensions()[0], pages = keys.dimensions()[0];
  const bool fp8 = keys.element_type() == ffi::U8;
  const size_t page_bytes = kPageSize * (fp8 ? kIndexRowBytes<true> : kIndexRowBytes<false>);
  GLM_REQUIRE(keys.size_bytes() == pages * page_bytes,
              "glm_hopper_select: needs BF16 or FP8 pages of 128 values a key");
  GLM_REQUIRE(queries.element_count() == size_t(count) * kIndexHeads * kIndexWidth &&
                  head_weights.element_count() == size_t(count) * kIndexHeads,
              "glm_hopper_select: needs 32 heads of 128 values for each token");
  IndexScoreParams params = {};
  params.tokens = {count,   positions.typed_data(),  slots.typed_data(),
                   nullptr, page_table.typed_data(), int(page_table.dimensions()[1])};
  params.topk = topk_indices ? (*topk_indices)->dimensions()[1] : 0;
  params.keys = {static_cast<char*>(keys.untyped_data()), pages * kPageSize, fp8};
  params.queries = static_cast<const uint32_t*>(queries.untyped_data());
  params.head_weights = head_weights.typed_data();
  params.scores = scores->typed_data();
  int* indices = topk_indices ? (*topk_indices)->typed_data() : nullptr;
  return ToError(LaunchSelect(hopper::LaunchIndexScores, params, scores->dimensions()[0], indices,
                              false, stream),
                 "glm_hopper_select");
}

}  // namespace

GLM_CUDA_HANDLER("glm_hopper_select", Select,
                 ffi::Ffi::Bind()
                     .Ctx<Stream>()
                     .Arg<ffi::BufferR2<ffi::U16>>()
                     .Arg<ffi::BufferR2<ffi::F32>>()
                     .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::BufferR1<ffi::S32>>()
                     .Arg<ffi::BufferR1<ffi::S32>>()
                     .Arg<ffi::BufferR2<ffi::S32>>()
                     .Ret<ffi::BufferR2<ffi::F32>>()
                     .OptionalRet<ffi::BufferR2<ffi::S32>>());

}  // namespace glm::hopper
