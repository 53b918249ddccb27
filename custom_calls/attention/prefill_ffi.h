// The XLA handler of prefill's attention, for whichever kernel runs it.
#pragma once

#include "attention/kernels.h"
#include "common/cuda_ffi.h"

namespace glm::attention {

using PrefillLauncher = cudaError_t (*)(const PrefillAttentionParams&, cudaStream_t);

template <PrefillLauncher kLaunch>
ffi::Error PrefillHandler(cudaStream_t stream, ffi::BufferR4<ffi::BF16> queries,
                          ffi::BufferR1<ffi::F32> query_scales, ffi::AnyBuffer latents,
                          ffi::BufferR2<ffi::S32> topk_indices,
                          ffi::ResultBufferR4<ffi::BF16> outputs,
                          ffi::ResultBufferR4<ffi::BF16> partials,
                          ffi::ResultBufferR3<ffi::F32> log_sums, float scale) {
  const auto sizes = queries.dimensions(), pages = latents.dimensions();
  const auto selected = topk_indices.dimensions(), runs = partials->dimensions();
  const bool fp8 = latents.element_type() == ffi::U8;
  GLM_REQUIRE(sizes[3] == kKeyWidth && (fp8 || latents.element_type() == ffi::U16) &&
                  pages.size() == 3 && pages[1] == kPageSize &&
                  pages[2] == (fp8 ? kLatentRowBytes<true> : kKeyWidth),
              "prefill attention: needs 512 + 64 values a query, and BF16 or FP8 pages of them");
  GLM_REQUIRE(selected[0] == sizes[1] && selected[1] <= kMaxSelected &&
                  query_scales.dimensions()[0] == sizes[1],
              "prefill attention: needs a scale and up to 2048 selected rows for each token");
  PrefillAttentionParams params = {int(sizes[0]), int(sizes[1]), int(sizes[2])};
  params.queries = static_cast<const Bf16*>(queries.untyped_data());
  params.query_scales = query_scales.typed_data(), params.scale = scale;
  params.latents = {static_cast<char*>(latents.untyped_data()), int(pages[0] * kPageSize), fp8};
  params.topk_indices = topk_indices.typed_data(), params.topk = selected[1];
  params.outputs = static_cast<Bf16*>(outputs->untyped_data());
  params.partials = {int(runs[0]), int(runs[1]), int(runs[2]),
                     static_cast<Bf16*>(partials->untyped_data()), log_sums->typed_data()};
  return ToError(kLaunch(params, stream), "prefill attention");
}

inline auto BindPrefillHandler() {
  return ffi::Ffi::Bind()
      .Ctx<Stream>()
      .Arg<ffi::BufferR4<ffi::BF16>>()
      .Arg<ffi::BufferR1<ffi::F32>>()
      .Arg<ffi::AnyBuffer>()
      .Arg<ffi::BufferR2<ffi::S32>>()
      .Ret<ffi::BufferR4<ffi::BF16>>()
      .Ret<ffi::BufferR4<ffi::BF16>>()
      .Ret<ffi::BufferR3<ffi::F32>>()
      .Attr<float>("scale");
}

}  // namespace glm::attention
