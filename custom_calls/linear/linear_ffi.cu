#include "linear/linear_ffi.h"

namespace glm {
namespace {

using Matrix = ffi::BufferR2<ffi::BF16>;

using Weights = ffi::AnyBuffer;

int RowsFor(const Matrix& x, const Weights& w) { return CountRows(w, x.dimensions()[1]); }

bool Fits(const Matrix& x, const Weights& w) {
  const int64_t tokens = x.dimensions()[0], k = x.dimensions()[1];
  return tokens >= 1 && tokens <= kMaxLinearTokens && k % 64 == 0 && RowsFor(x, w) > 0;
}

LinearArgs Describe(const Matrix& x, const Weights& w, void* out) {
  return DescribeLinear(x, w, out, RowsFor(x, w), x.dimensions()[1]);
}

ffi::Error Linear(cudaStream_t stream, Matrix x, Weights w, ffi::Result<ffi::AnyBuffer> out) {
  GLM_REQUIRE(Fits(x, w), "linear takes x[T, K] and w[N, K], T up to 32, K a multiple of 64");
  LinearArgs args = Describe(x, w, out->untyped_data());
  const bool is_float = out->element_type() == ffi::F32;
  GLM_REQUIRE(is_float || out->element_type() == ffi::BF16, "linear gives bfloat16 or float32");
  GLM_REQUIRE(out->element_count() == size_t(args.tokens) * args.n, "linear gives [T, N]");
  if (is_float) args.output = LinearOutput::kFloat;
  return ToError(LaunchLinear(args, stream), "linear");
}

ffi::Error GatedMlp(cudaStream_t stream, Matrix x, Weights gate_up, Weights down,
                    ffi::Result<Matrix> out, ffi::Result<Matrix> activations) {
  GLM_REQUIRE(Fits(x, gate_up) && Fits(*activations, down) &&
                  RowsFor(x, gate_up) == 2 * activations->dimensions()[1] &&
                  activations->dimensions()[0] == x.dimensions()[0] &&
                  out->element_count() == size_t(x.dimensions()[0] * RowsFor(*activations, down)),
              "the MLP takes x[T, H], gate_up[2 I, H] and down[H, I], T up to 32, H and I "
              "multiples of 64");
  LinearArgs first = Describe(x, gate_up, activations->untyped_data());
  first.output = LinearOutput::kSwiGlu;
  first.overlap = follows_a_handler, first.hand_over_steps = 8;
  if (cudaError_t status = LaunchLinear(first, stream)) return ToError(status, "gate and up");
  LinearArgs second = Describe(*activations, down, out->untyped_data());
  second.overlap = true;
  return ToError(LaunchLinear(second, stream), "down");
}

// The tokens `x` are not read. They keep XLA from widening every layer's weights ahead of time.
ffi::Error Widen(cudaStream_t stream, Matrix x, Weights w, ffi::RemainingArgs rest,
                 ffi::Result<Matrix> out) {
  const int n = RowsFor(x, w), k = x.dimensions()[1];
  GLM_REQUIRE(IsFp8(w) && n > 0 && k % 64 == 0 && out->element_count() == size_t(n) * k,
              "widening takes x[T, K] and an FP8 w[N, K], K a multiple of 64, and gives [N, K]");
  const __nv_bfloat16* gains = nullptr;
  if (!rest.empty()) {
    const auto given = rest.get<ffi::BufferR1<ffi::BF16>>(0);
    GLM_REQUIRE(given.has_value() && given->element_count() == size_t(k), "gains are BF16 [K]");
    gains = static_cast<const __nv_bfloat16*>(given->untyped_data());
  }
  auto* const plain = static_cast<__nv_bfloat16*>(out->untyped_data());
  return ToError(LaunchWiden(w.untyped_data(), gains, plain, n, k, stream), "widening");
}

}  // namespace

GLM_CUDA_HANDLER("glm_linear", Linear,
                 ffi::Ffi::Bind().Ctx<Stream>().Arg<Matrix>().Arg<Weights>().Ret<ffi::AnyBuffer>());
GLM_CUDA_HANDLER("glm_gated_mlp", GatedMlp,
                 ffi::Ffi::Bind()
                     .Ctx<Stream>()
                     .Arg<Matrix>()
                     .Arg<Weights>()
                     .Arg<Weights>()
                     .Ret<Matrix>()
                     .Ret<Matrix>());
GLM_CUDA_HANDLER(
    "glm_widen", Widen,
    ffi::Ffi::Bind().Ctx<Stream>().Arg<Matrix>().Arg<Weights>().RemainingArgs().Ret<Matrix>());

}  // namespace glm
