#include "moe/moe_ffi.h"

namespace glm::moe {
namespace {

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
                       Packed gate_up, Packed down, Floats scales, Packed shared_gate_up,
                       Packed shared_down, ffi::Result<Matrix> rows, ffi::Result<Floats> weights,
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
  ExpertSet shared;
  if (ffi::Error error = DescribeShared(problem.sizes, shared_gate_up, shared_down, *shared_out,
                                        *shared_activations, shared);
      error.failure()) {
    return error;
  }
  const Selection selection = {logits->typed_data(), 0,         bias.typed_data(),
                               valid.typed_data(),   normalize, ids->typed_data(),
                               weights->typed_data()};
  return ToError(
      LaunchDecodeBlock(problem, Data(router), selection, shared, follows_a_handler, stream),
      "MoE block");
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
                     .Arg<Packed>()    // shared_gate_up
                     .Arg<Packed>()    // shared_down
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
