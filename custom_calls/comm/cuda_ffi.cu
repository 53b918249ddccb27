// The CUDA handlers of the fused call and the all-gather.
#include "comm/cuda_endpoint.h"
#include "comm/ffi_operands.h"
#include "comm/kernels.h"
#include "common/cuda_ffi.h"

namespace glm::exchange {
namespace {

ffi::Error AllReduceNorm(cudaStream_t stream, int32_t device, ffi::RemainingArgs args,
                         ffi::Result<ffi::AnyBuffer> normed,
                         ffi::Result<ffi::AnyBuffer> new_residual,
                         AllReduceNormAttributes attributes) {
  const auto endpoint = EndpointTable::Get().Find<CudaEndpoint>(attributes.workspace, device);
  if (!endpoint) return UnknownWorkspace(attributes.workspace, device);
  AllReduceNormOperands operands;
  ffi::Error error =
      DecodeAllReduceNorm(args, *normed, *new_residual, attributes, endpoint->options(), operands);
  if (error.failure()) return error;
  LaunchShape shape = AllReduceNormShape(operands, endpoint->sm_count());
  shape.overlap = follows_a_handler;
  return ToError(LaunchAllReduceNorm(operands, endpoint->peers(), shape, stream),
                 kAllReduceNormTarget);
}

ffi::Error AllGather(cudaStream_t stream, int32_t device, ffi::AnyBuffer input, ffi::RemainingArgs,
                     ffi::Result<ffi::AnyBuffer> gathered, int64_t workspace) {
  const auto endpoint = EndpointTable::Get().Find<CudaEndpoint>(workspace, device);
  if (!endpoint) return UnknownWorkspace(workspace, device);
  ffi::Error error = CheckAllGather(input, *gathered, endpoint->options().ranks);
  if (error.failure()) return error;
  return ToError(LaunchAllGather(input.untyped_data(), gathered->untyped_data(), input.size_bytes(),
                                 endpoint->peers(), stream, endpoint->sm_count()),
                 kAllGatherTarget);
}

GLM_CUDA_HANDLER(kAllReduceNormTarget, AllReduceNorm,
                 ffi::Ffi::Bind()
                     .Ctx<Stream>()
                     .Ctx<ffi::DeviceOrdinal>()
                     .RemainingArgs()
                     .Ret<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Attrs<AllReduceNormAttributes>());

GLM_CUDA_HANDLER(kAllGatherTarget, AllGather,
                 ffi::Ffi::Bind()
                     .Ctx<Stream>()
                     .Ctx<ffi::DeviceOrdinal>()
                     .Arg<ffi::AnyBuffer>()
                     .RemainingArgs()
                     .Ret<ffi::AnyBuffer>()
                     .Attr<int64_t>("workspace"));

}  // namespace
}  // namespace glm::exchange
