#include "hopper/experts.h"
#include "moe/moe_ffi.h"

namespace glm::hopper {
namespace {

using moe::Bf16s, moe::Floats, moe::Ints, moe::Matrix, moe::Packed, moe::RouteMap;

// The shared expert is optional: its gate and up and its down as further operands, its output and
// its activations as further results.
ffi::Error Experts(cudaStream_t stream, Matrix x, Ints ids, Packed gate_up, Packed down,
                   Floats scales, ffi::RemainingArgs shared_weights, ffi::Result<Matrix> rows,
                   ffi::Result<RouteMap> route_map, ffi::Result<Matrix> activations,
                   ffi::Result<Ints> scratch, ffi::Result<Matrix> reordered,
                   ffi::RemainingRets shared_results) {
  moe::Problem problem;
  if (ffi::Error error = moe::Describe(x, gate_up, down, scales, *rows, *route_map, *activations,
                                       *scratch, problem);
      error.failure()) {
    return error;
  }
  const moe::Sizes& sizes = problem.sizes;
  GLM_REQUIRE(moe::HasShape(ids, {sizes.tokens, sizes.top_k}) &&
                  moe::HasShape(*reordered, {sizes.tokens, sizes.hidden}),
              "the ids or the scratch do not match the tokens");
  moe::ExpertSet shared = {};
  if (!shared_weights.empty()) {
    auto shared_gate_up = shared_weights.get<Packed>(0),
         shared_down = shared_weights.get<Packed>(1);
    auto out = shared_results.get<Bf16s>(0);
    auto shared_activations = shared_results.get<Matrix>(1);
    GLM_REQUIRE(shared_gate_up.has_value() && shared_down.has_value() && out.has_value() &&
                    shared_activations.has_value(),
                "the shared expert takes two operands and gives two BF16 results");
    if (ffi::Error error = moe::DescribeShared(sizes, *shared_gate_up, *shared_down, **out,
                                               **shared_activations, shared);
        error.failure()) {
      return error;
    }
  }
  GLM_REQUIRE(sizes.tokens > moe::kMaxDecodeTokens && sizes.hidden % kExpertSizeStep == 0 &&
                  problem.routed.width % kExpertSizeStep == 0 &&
                  shared.width % kExpertSizeStep == 0,
              "Hopper's experts take over 128 tokens, and sizes in multiples of 256");
  return ToError(LaunchExperts(problem, ids.typed_data(), shared, moe::Data(*reordered), stream),
                 "Hopper's experts");
}

}  // namespace

GLM_CUDA_HANDLER("glm_hopper_experts", Experts,
                 ffi::Ffi::Bind()
                     .Ctx<Stream>()
                     .Arg<Matrix>()  // x
                     .Arg<Ints>()    // ids
                     .Arg<Packed>()  // gate_up
                     .Arg<Packed>()  // down
                     .Arg<Floats>()  // scales
                     .RemainingArgs()
                     .Ret<Matrix>()    // rows
                     .Ret<RouteMap>()  // route_map
                     .Ret<Matrix>()    // activations
                     .Ret<Ints>()      // scratch
                     .Ret<Matrix>()    // reordered
                     .RemainingRets());

}  // namespace glm::hopper
