// Reads the experts' operands from XLA buffers, for the handlers that launch them.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "common/cuda_ffi.h"
#include "moe/moe.h"

namespace glm::moe {

using Bf16s = ffi::Buffer<ffi::BF16>;
using Floats = ffi::Buffer<ffi::F32>;
using Ints = ffi::Buffer<ffi::S32>;
using Flags = ffi::Buffer<ffi::PRED>;
using Matrix = ffi::BufferR2<ffi::BF16>;
using RouteMap = ffi::BufferR2<ffi::S32>;
using Packed = ffi::AnyBuffer;

template <typename Buffer>
bool HasShape(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  const auto dimensions = buffer.dimensions();
  return std::equal(shape.begin(), shape.end(), dimensions.begin(), dimensions.end());
}

template <typename T = __nv_bfloat16, typename Buffer>
T* Data(const Buffer& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}

inline ffi::Error CheckRouting(const Sizes& sizes) {
  GLM_REQUIRE(sizes.tokens >= 1, "the MoE kernels need at least one token");
  GLM_REQUIRE(sizes.experts <= kMaxExperts && sizes.top_k >= 1 &&
                  sizes.top_k <= std::min(kMaxTopK, sizes.experts),
              "the MoE kernels pick 1 to 8 of at most 256 experts");
  return ffi::Error::Success();
}

// The length of a block tells it.
inline Format FormatOf(const Packed& blocks) {
  return Format(blocks.dimensions().back() * ffi::ByteWidth(blocks.element_type()));
}

// Checks what all the expert handlers share, and fills `problem`.
inline ffi::Error Describe(const Matrix& x, const Packed& gate_up, const Packed& down,
                           const Floats& scales, const Matrix& rows, const RouteMap& route_map,
                           const Matrix& activations, const Ints& scratch, Problem& problem) {
  GLM_REQUIRE(down.dimensions().size() == 4, "packed experts have four axes");
  const Sizes sizes = {int(x.dimensions()[0]), int(x.dimensions()[1]), int(down.dimensions()[0]),
                       int(route_map.dimensions()[1])};
  if (ffi::Error error = CheckRouting(sizes); error.failure()) return error;
  const int64_t block = down.dimensions()[3], hidden_blocks = sizes.hidden / kBlock;
  const int width = activations.dimensions()[1], routes = sizes.tokens * sizes.top_k;
  const Format format = FormatOf(down);
  GLM_REQUIRE(format == Format::kNvfp4 || format == Format::kFp8 || format == Format::kBf16,
              "the experts are not packed as NVFP4, FP8 or BF16");
  GLM_REQUIRE(sizes.hidden % kBlock == 0 && width % kBlock == 0 &&
                  gate_up.element_type() == down.element_type() &&
                  HasShape(gate_up, {sizes.experts, 2 * width / kBlock, hidden_blocks, block}) &&
                  HasShape(down, {sizes.experts, hidden_blocks, width / kBlock, block}) &&
                  HasShape(scales, {sizes.experts, 3}),
              "the packed experts do not match the tokens or one another");
  GLM_REQUIRE(HasShape(rows, {routes, sizes.hidden}) && HasShape(activations, {routes, width}) &&
                  HasShape(route_map, {sizes.tokens, sizes.top_k}) &&
                  scratch.element_count() >= ScratchWords(sizes),
              "the results of the experts have the wrong shapes");
  const ExpertSet routed = {format, Data<char>(gate_up), Data<char>(down), scales.typed_data(),
                            width,  Data(activations),   Data(rows)};
  problem = {sizes, Data(x), routed, route_map.typed_data(), scratch.typed_data()};
  return ffi::Error::Success();
}

inline ffi::Error DescribeShared(const Sizes& sizes, const Packed& gate_up, const Packed& down,
                                 const Bf16s& out, const Matrix& activations, ExpertSet& shared) {
  const int width = activations.dimensions()[1], hidden = sizes.hidden;
  GLM_REQUIRE(down.dimensions().size() == 3 && gate_up.element_type() == down.element_type() &&
                  (FormatOf(down) == Format::kFp8 || FormatOf(down) == Format::kBf16),
              "the shared expert is not packed as FP8 or BF16");
  const int64_t block = down.dimensions()[2];
  GLM_REQUIRE(width > 0 && HasShape(gate_up, {2 * width / kBlock, hidden / kBlock, block}) &&
                  HasShape(down, {hidden / kBlock, width / kBlock, block}) &&
                  HasShape(activations, {sizes.tokens, width / kBlock * kBlock}) &&
                  HasShape(out, {sizes.tokens, hidden}),
              "the shared expert does not match the tokens");
  shared = {FormatOf(down), Data<char>(gate_up), Data<char>(down), nullptr,
            width,          Data(activations),   Data(out)};
  return ffi::Error::Success();
}

}  // namespace glm::moe
