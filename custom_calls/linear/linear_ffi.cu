#include "common/cuda_ffi.h"
#include "linear/linear.h"

namespace glm {
namespace {

using Matrix = ffi::BufferR2<ffi::BF16>;

bool Fits(const Matrix& x, const Matrix& w) {
  const int64_t tokens = x.dimensions()[0], k = x.dimensions()[1];
  return tokens >= 1 && tokens <= kMaxLinearTokens && k % 64 == 0 && w.dimensions()[1] == k;
}

LinearArgs Describe(const Matrix& x, const Matrix& w, void* out) {
  return {static_cast<const __nv_bfloat16*>(x.untyped_data()),
          static_cast<const __nv_bfloat16*>(w.untyped_data()),
          out,
          int(x.dimensions()[0]),
          int(w.dimensions()[0]),
          int(w.dimensions()[1]),
          int(x.dimensions()[1])};
}

ffi::Error Linear(cudaStream_t stream, Matrix x, Matrix w, ffi::Result<ffi::AnyBuffer> out) {
  GLM_REQUIRE(Fits(x, w), "linear takes x[T, K] and w[N, K], T up to 32, K a multiple of 64");
  LinearArgs args = Describe(x, w, out->untyped_data());
  const bool is_float = out->element_type() == ffi::F32;
  GLM_REQUIRE(is_float || out->element_type() == ffi::BF16, "linear gives bfloat16 or float32");
  GLM_REQUIRE(out->element_count() == size_t(args.tokens) * args.n, "linear gives [T, N]");
  if (is_float) args.output = LinearOutput::kFloat;
  return ToError(LaunchLinear(args, stream), "linear");
}

ffi::Error GatedMlp(cudaStream_t stream, Matrix x, Matrix gate_up, Matrix down,
                    ffi::Result<Matrix> out, ffi::Result<Matrix> activations) {
  GLM_REQUIRE(Fits(x, gate_up) && Fits(*activations, down) &&
                  gate_up.dimensions()[0] == 2 * down.dimensions()[1] &&
                  activations->dimensions()[0] == x.dimensions()[0] &&
                  out->element_count() == size_t(x.dimensions()[0] * down.dimensions()[0]),
              "the MLP takes x[T, H], gate_up[2 I, H] and down[H, I], T up to 32, H and I "
              "multiples of 64");
  LinearArgs first = Describe(x, gate_up, activations->untyped_data());
  first.output = LinearOutput::kSwiGlu;
  if (cudaError_t status = LaunchLinear(first, stream)) return ToError(status, "gate and up");
  LinearArgs second = Describe(*activations, down, out->untyped_data());
  second.overlap = true;
  return ToError(LaunchLinear(second, stream), "down");
}

}  // namespace

GLM_CUDA_HANDLER("glm_linear", Linear,
                 ffi::Ffi::Bind().Ctx<Stream>().Arg<Matrix>().Arg<Matrix>().Ret<ffi::AnyBuffer>());
GLM_CUDA_HANDLER("glm_gated_mlp", GatedMlp,
                 ffi::Ffi::Bind()
                     .Ctx<Stream>()
                     .Arg<Matrix>()
                     .Arg<Matrix>()
                     .Arg<Matrix>()
                     .Ret<Matrix>()
                     .Ret<Matrix>());

}  // namespace glm
