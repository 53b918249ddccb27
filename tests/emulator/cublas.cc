// Stands in for custom_calls/cublas/product.cu.
#include "cublas/product.h"

namespace glm {

ffi::Error LaunchCublas(const LinearArgs& args, ffi::AnyBuffer, cudaStream_t) {
  const auto* w = static_cast<const __nv_bfloat16*>(args.w);
  for (int token = 0; token < args.tokens; ++token) {
    for (int row = 0; row < args.n; ++row) {
      float sum = 0;
      for (int i = 0; i < args.k; ++i) {
        sum += float(args.x[token * args.x_stride + i]) * float(w[row * args.k + i]);
      }
      static_cast<__nv_bfloat16*>(args.out)[token * args.n + row] = sum;
    }
  }
  return ffi::Error::Success();
}

}  // namespace glm
