// Decodes and checks the buffers of the exchange calls, for the CPU and the CUDA handlers alike.
#pragma once

#include <string>

#include "comm/endpoint.h"
#include "comm/operands.h"
#include "xla/ffi/api/ffi.h"

namespace glm::exchange {

namespace ffi = xla::ffi;

inline constexpr const char* kAllReduceNormTarget = "glm_fused_allreduce_rms_norm";
inline constexpr const char* kAllGatherTarget = "glm_all_gather";

struct AllReduceNormAttributes {
  int64_t workspace;
  bool unfinalized;
  bool has_shared;
  float routed_scale;
  float eps;
};

inline ffi::Error UnknownWorkspace(int64_t workspace, int device) {
  return ffi::Error(ffi::ErrorCode::kFailedPrecondition, "workspace " + std::to_string(workspace) +
                                                             " is closed, or has no rank on " +
                                                             "device " + std::to_string(device));
}

// The operands are: residual, norm weight, routed, [route weights, route rows], [shared]. Any after
// those only order the call.
inline ffi::Error DecodeAllReduceNorm(ffi::RemainingArgs args, ffi::AnyBuffer normed,
                                      ffi::AnyBuffer new_residual,
                                      const AllReduceNormAttributes& attributes,
                                      const EndpointOptions& endpoint, AllReduceNormOperands& out) {
  const auto invalid = [](const char* what) {
    return ffi::Error::InvalidArgument(std::string(kAllReduceNormTarget) + ": " + what);
  };
  if (args.size() < size_t(3 + 2 * attributes.unfinalized + attributes.has_shared)) {
    return invalid("too few operands");
  }
  size_t next = 0;
  const auto take = [&] { return args.get<ffi::AnyBuffer>(next++).value(); };
  const ffi::AnyBuffer residual = take(), norm_weight = take(), routed = take();

  const ffi::DataType type = residual.element_type();
  const size_t hidden = endpoint.hidden, tokens = residual.element_count() / hidden;
  const auto is_rows = [&](const ffi::AnyBuffer& buffer, size_t rows) {
    return buffer.element_type() == type && buffer.dimensions().size() == 2 &&
           size_t(buffer.dimensions()[0]) == rows && size_t(buffer.dimensions()[1]) == hidden;
  };
  const auto is_weights = [&](const ffi::AnyBuffer& buffer, size_t count) {
    return (buffer.element_type() == type || buffer.element_type() == ffi::F32) &&
           buffer.element_count() == count;
  };
  if (type != ffi::BF16 && type != ffi::F32) return invalid("activations must be BF16 or float32");
  if (tokens == 0 || tokens > size_t(kMaxTokens)) return invalid("it takes 1 to 128 tokens");
  const size_t routed_rows = attributes.unfinalized ? routed.element_count() / hidden : tokens;
  if (!is_rows(residual, tokens) || !is_rows(routed, routed_rows) || !is_rows(normed, tokens) ||
      !is_rows(new_residual, tokens) || !is_weights(norm_weight, hidden)) {
    return invalid("operands disagree with each other or with the workspace in shape or type");
  }

  out.routed = routed.untyped_data();
  out.residual = residual.untyped_data();
  out.norm_weight = norm_weight.untyped_data();
  out.normed = normed.untyped_data();
  out.new_residual = new_residual.untyped_data();
  out.tokens = int(tokens);
  out.hidden = int(hidden);
  out.routed_rows = int(routed_rows);
  out.routed_scale = attributes.routed_scale;
  out.eps = attributes.eps;
  out.is_float32 = type == ffi::F32;
  out.norm_weight_is_float32 = norm_weight.element_type() == ffi::F32;
  if (attributes.unfinalized) {
    const ffi::AnyBuffer weights = take(), rows = take();
    const size_t routes = rows.element_count();
    if (rows.element_type() != ffi::S32 || routes == 0 || routes % tokens != 0 ||
        !is_weights(weights, routes)) {
      return invalid("route rows and weights must be [tokens, top_k], with top_k at least 1");
    }
    out.route_rows = static_cast<const int32_t*>(rows.untyped_data());
    out.route_weights = weights.untyped_data();
    out.route_weights_are_float32 = weights.element_type() == ffi::F32;
    out.top_k = int(routes / tokens);
  }
  if (attributes.has_shared) {
    const ffi::AnyBuffer shared = take();
    if (!is_rows(shared, tokens)) return invalid("the shared output must be like the residual");
    out.shared = shared.untyped_data();
  }
  return ffi::Error::Success();
}

inline ffi::Error CheckAllGather(ffi::AnyBuffer input, ffi::AnyBuffer gathered, int ranks) {
  if (input.size_bytes() % 4 != 0 || gathered.size_bytes() != input.size_bytes() * ranks) {
    return ffi::Error::InvalidArgument(std::string(kAllGatherTarget) +
                                       ": the result must hold 32-bit words from every rank");
  }
  return ffi::Error::Success();
}

}  // namespace glm::exchange

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(glm::exchange::AllReduceNormAttributes,
                                      xla::ffi::StructMember<int64_t>("workspace"),
                                      xla::ffi::StructMember<bool>("unfinalized"),
                                      xla::ffi::StructMember<bool>("has_shared"),
                                      xla::ffi::StructMember<float>("routed_scale"),
                                      xla::ffi::StructMember<float>("eps"));
