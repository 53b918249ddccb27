// Turns a packed FP8 matrix into a plain BF16 one, for cuBLAS to multiply many tokens by.
// XLA's own code for this reaches half of the bandwidth.
#include "common/device.cuh"
#include "common/launch.cuh"
#include "linear/linear.h"

namespace glm {
namespace {

constexpr int kWarps = 8, kWarpRows = 4;

// A warp takes one step of a few rows, and a lane eight neighbouring columns of each.
__global__ void __launch_bounds__(32 * kWarps)
    WidenKernel(const char* packed, const __nv_bfloat16* gains, __nv_bfloat16* out, int n, int k) {
  const int lane = threadIdx.x % 32, column = blockIdx.x * kLinearStep + lane * 8;
  const int first_row = (blockIdx.y * kWarps + threadIdx.x / 32) * kWarpRows;
  if (column >= k) return;
  uint4 codes[kWarpRows];
  float scales[kWarpRows];
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    const char* row = packed + (size_t(blockIdx.x) * n + min(first_row + i, n - 1)) * kFp8StepBytes;
    // Two lanes share these 16 codes, which alternate between them.
    codes[i] = LoadStreaming(row + lane / 2 * 16);
    scales[i] = Load<float>(row + kLinearStep + lane / 8 * sizeof(float));
  }
  constexpr uint32_t kOnes = PowerOfTwoPair(0);
  const uint4 gain = gains ? Load<uint4>(gains + column) : uint4{kOnes, kOnes, kOnes, kOnes};
#pragma unroll
  for (int i = 0; i < kWarpRows; ++i) {
    auto widen = [&](uint32_t word, uint32_t gain_pair) {
      const uint16_t own = __byte_perm(word, 0, lane % 2 ? 0x31 : 0x20);
      const float2 values = __half22float2(__nv_cvt_fp8x2_to_halfraw2(own, __NV_E4M3));
      return AsBits(__floats2bfloat162_rn(values.x * scales[i] * __low2float(AsPair(gain_pair)),
                                          values.y * scales[i] * __high2float(AsPair(gain_pair))));
    };
    if (first_row + i >= n) break;
    *reinterpret_cast<uint4*>(out + size_t(first_row + i) * k + column) = {
        widen(codes[i].x, gain.x), widen(codes[i].y, gain.y), widen(codes[i].z, gain.z),
        widen(codes[i].w, gain.w)};
  }
}

}  // namespace

cudaError_t LaunchWiden(const void* packed, const __nv_bfloat16* gains, __nv_bfloat16* out, int n,
                        int k, cudaStream_t stream) {
  const dim3 grid(CeilDiv(k, kLinearStep), CeilDiv(n, kWarps * kWarpRows));
  return Launch(WidenKernel, {grid, 32 * kWarps}, stream, static_cast<const char*>(packed), gains,
                out, n, k);
}

}  // namespace glm
