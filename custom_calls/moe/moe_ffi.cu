#include <algorithm>
#include <initializer_list>

#include "common/cuda_ffi.h"
#include "moe/moe.h"

namespace glm::moe {
namespace {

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

ffi::Error CheckRouting(const Sizes& sizes) {
  GLM_REQUIRE(sizes.tokens >= 1, "the MoE kernels need at least one token");
  GLM_REQUIRE(sizes.experts <= kMaxExperts && sizes.top_k >= 1 &&
                  sizes.top_k <= std::min(kMaxTopK, sizes.experts),
              "the MoE kernels pick 1 to 8 of at most 256 experts");
  return ffi::Error::Success();
}

// Checks what all the expert handlers share, and fills `problem`.
ffi::Error Describe(const Matrix& x, const Packed& gate_up, const Packed& down,
                    const Floats& scales, const Matrix& rows, const RouteMap& route_map,
                    const Matrix& activations, const Ints& scratch, Problem& problem) {
  GLM_REQUIRE(down.dimensions().size() == 4, "packed experts have four axes");
  const Sizes sizes = {int(x.dimensions()[0]), int(x.dimensions()[1]), int(down.dimensions()[0]),
                       int(route_map.dimensions()[1])};
  if (ffi::Error error = CheckRouting(sizes); error.failure()) return error;
  const int64_t block = down.dimensions()[3], hidden_blocks = sizes.hidden / kBlock;
  const int width = activations.dimensions()[1], routes = sizes.tokens * sizes.top_k;
  const Format format = Format(block * ffi::ByteWidth(down.element_type()));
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
  const ExpertSet routed = {Data<char>(gate_up), Data<char>(down), scales.typed_data(), width,
                            Data(activations),   Data(rows)};
  problem = {sizes, Data(x), format, routed, route_map.typed_data(), scratch.typed_data()};
  return ffi::Error::Success();
}

ffi::Error Select(cudaStream_t stream, ffi::BufferR2<ffi::F32> logits, Floats bias, Flags valid,
                  ffi::Result<RouteMap> ids, ffi::Result<Floats> weights, bool normalize) {
  const Sizes sizes = {int(logits.dimensions()[0]), 0, int(bias.element_count()),
                       int(ids->dimensions()[1])};
  if (ffi::Error error = CheckRouting(sizes); error.failure()) return error;
  GLM_REQUIRE(HasShape(logits, {sizes.tokens, kMaxExperts}) && HasShape(valid, {sizes.tokens}) &&
                  HasShape(*ids, {sizes.tokens, sizes.top_k}) &&
                  HasShape(*weights, {sizes.tokens, sizes.top_k}),
              "selection takes logits [T, 256], bias [E] and valid [T]");
  const Selection selection = {logits.typed_data(),  1,         bias.typed_data(),
                               valid.typed_data(),   normalize, ids->typed_data(),
                               weights->typed_data()};
  return ToError(LaunchSelect(sizes, selection, stream), "expert selection");
}

ffi::Error RoutedExperts(cudaStream_t stream, Matrix x, Ints ids, Packed gate_up, Packed down,
                         Floats scales, ffi::Result<Matrix> rows, ffi::Result<RouteMap> route_map,
                         ffi::Result<Matrix> activations, ffi::Result<Ints> scratch,
                         int32_t max_sms) {
  Problem problem;
  if (ffi::Error error =
          Describe(x, gate_up, down, scales, *rows, *route_map, *activations, *scratch, problem);
      error.failure()) {
    return error;
  }
  GLM_REQUIRE(HasShape(ids, {problem.sizes.tokens, problem.sizes.top_k}), "ids are [T, top_k]");
  GLM_REQUIRE(max_sms >= 1, "the experts need a multiprocessor");
  const cudaError_t status = problem.sizes.tokens <= kMaxDecodeTokens
                                 ? LaunchDecodeExperts(problem, ids.typed_data(), max_sms, stream)
                                 : LaunchPrefillExperts(problem, ids.typed_data(), stream);
  return ToError(status, "routed experts");
}

ffi::Error DecodeBlock(cudaStream_t stream, Matrix x, Flags valid, Bf16s router, Floats bias,
                       Packed gate_up, Packed down, Floats scales, Bf16s shared_gate_up,
                       Bf16s shared_down, ffi::Result<Matrix> rows, ffi::Result<Floats> weights,
                       ffi::Result<RouteMap> route_map, ffi::Result<Bf16s> shared_out,
                       ffi::Result<Matrix> activations, ffi::Result<Matrix> shared_activations,
                       ffi::Result<Floats> logits, ffi::Result<Ints> ids, ffi::Result<Ints> scratch,
                       bool normalize) {
  Problem problem;
  if (ffi::Error error =
          Describe(x, gate_up, down, scales, *rows, *route_map, *activations, *scratch, problem);
      error.failure()) {
    return error;
  }
  const auto [tokens, hidden, experts, top_k] = problem.sizes;
  GLM_REQUIRE(tokens <= kMaxDecodeTokens, "the decode block takes at most 128 tokens");
  GLM_REQUIRE(HasShape(router, {experts, hidden}) && HasShape(bias, {experts}) &&
                  HasShape(valid, {tokens}) && HasShape(*weights, {tokens, top_k}) &&
                  HasShape(*ids, {tokens, top_k}) &&
                  HasShape(*logits, {kMaxLogitParts, tokens, kMaxExperts}),
              "the router does not match the tokens or the experts");
  const int width = shared_activations->dimensions()[1];
  GLM_REQUIRE(
      width > 0 &&
          HasShape(shared_gate_up, {2 * width / kBlock, hidden / kBlock, kBlock * kBlock}) &&
          HasShape(shared_down, {hidden / kBlock, width / kBlock, kBlock * kBlock}) &&
          HasShape(*shared_activations, {tokens, width / kBlock * kBlock}) &&
          HasShape(*shared_out, {tokens, hidden}),
      "the shared expert does not match the tokens");
  const Selection selection = {logits->typed_data(), 0,         bias.typed_data(),
                               valid.typed_data(),   normalize, ids->typed_data(),
                               weights->typed_data()};
  const ExpertSet shared = {Data<char>(shared_gate_up), Data<char>(shared_down), nullptr, width,
                            Data(*shared_activations),  Data(*shared_out)};
  return ToError(LaunchDecodeBlock(problem, Data(router), selection, shared, stream), "MoE block");
}

}  // namespace

GLM_CUDA_HANDLER("glm_select_experts", Select,
                 ffi::Ffi::Bind()
                     .Ctx<Stream>()
                     .Arg<ffi::BufferR2<ffi::F32>>()  // logits
                     .Arg<Floats>()                   // bias
                     .Arg<Flags>()                    // valid
                     .Ret<RouteMap>()                 // ids
                     .Ret<Floats>()                   // weights
                     .Attr<bool>("normalize"));

GLM_CUDA_HANDLER("glm_routed_experts", RoutedExperts,
                 ffi::Ffi::Bind()
                     .Ctx<Stream>()
                     .Arg<Matrix>()    // x
                     .Arg<Ints>()      // ids
                     .Arg<Packed>()    // gate_up
                     .Arg<Packed>()    // down
                     .Arg<Floats>()    // scales
                     .Ret<Matrix>()    // rows
                     .Ret<RouteMap>()  // route_map
                     .Ret<Matrix>()    // activations
                     .Ret<Ints>()      // scratch
                     .Attr<int32_t>("max_sms"));

GLM_CUDA_HANDLER("glm_moe_decode", DecodeBlock,
                 ffi::Ffi::Bind()
                     .Ctx<Stream>()
                     .Arg<Matrix>()    // x
                     .Arg<Flags>()     // valid
                     .Arg<Bf16s>()     // router
                     .Arg<Floats>()    // bias
                     .Arg<Packed>()    // gate_up
                     .Arg<Packed>()    // down
                     .Arg<Floats>()    // scales
                     .Arg<Bf16s>()     // shared_gate_up
                     .Arg<Bf16s>()     // shared_down
                     .Ret<Matrix>()    // rows
                     .Ret<Floats>()    // weights
                     .Ret<RouteMap>()  // route_map
                     .Ret<Bf16s>()     // shared_out
                     .Ret<Matrix>()    // activations
                     .Ret<Matrix>()    // shared_activations
                     .Ret<Floats>()    // logits
                     .Ret<Ints>()      // ids
                     .Ret<Ints>()      // scratch
                     .Attr<bool>("normalize"));

}  // namespace glm::moe
