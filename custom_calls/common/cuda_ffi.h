// What every CUDA handler needs from XLA. Device code never includes this.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "common/registry.h"
#include "xla/ffi/api/ffi.h"

namespace glm {

namespace ffi = xla::ffi;

// Bind with `.Ctx<glm::Stream>()` to receive a cudaStream_t.
#ifdef GLM_EMULATED
struct Stream {};
#else
using Stream = ffi::PlatformStream<cudaStream_t>;
#endif

// Whether the running handler comes after another in one custom call. Its first kernel may then
// overlap (see LaunchShape). It lets the next kernel start only once it has waited itself, so the
// handler's other kernels can rely on all that came before the handler.
inline thread_local bool follows_a_handler = false;

inline ffi::Error ToError(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(std::string(what) + ": " + cudaGetErrorString(status));
}

}  // namespace glm

#ifdef GLM_EMULATED
template <>
struct xla::ffi::CtxDecoding<glm::Stream> {
  using Type = cudaStream_t;
  template <typename... Unused>
  static std::optional<Type> Decode(Unused&&...) {
    return Type{};
  }
};
#endif

// Defines and registers a handler that XLA may capture in a CUDA graph: it must launch the same
// kernels on every call, and neither allocate nor synchronize.
#define GLM_CUDA_HANDLER(name, function, ...)                         \
  XLA_FFI_DEFINE_HANDLER(function##Handler, function, (__VA_ARGS__),  \
                         {::xla::ffi::Traits::kCmdBufferCompatible}); \
  GLM_REGISTER_CUDA_HANDLER(name, function##Handler)

#define GLM_REQUIRE(condition, message) \
  if (!(condition)) return ::xla::ffi::Error::InvalidArgument(std::string(message))
