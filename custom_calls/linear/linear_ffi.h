// Reads a projection's weights from an XLA buffer, for the handlers that launch one.
#pragma once

#include "common/cuda_ffi.h"
#include "common/device.cuh"
#include "linear/linear.h"

namespace glm {

inline bool IsFp8(const ffi::AnyBuffer& w) { return w.element_type() == ffi::U8; }

// The rows of a BF16 or packed FP8 matrix of `k` columns, and 0 for anything else.
inline int CountRows(const ffi::AnyBuffer& w, int k) {
  const auto sizes = w.dimensions();
  if (IsFp8(w)) {
    const bool fits =
        sizes.size() == 3 && sizes[0] == CeilDiv(k, kLinearStep) && sizes[2] == kFp8StepBytes;
    return fits ? sizes[1] : 0;
  }
  return w.element_type() == ffi::BF16 && sizes.size() == 2 && sizes[1] == k ? sizes[0] : 0;
}

// The first `k` columns of `x`, times the first `n` rows of `w`.
template <typename Buffer>
LinearArgs DescribeLinear(const Buffer& x, const ffi::AnyBuffer& w, void* out, int n, int k) {
  LinearArgs args = {static_cast<const __nv_bfloat16*>(x.untyped_data()),
                     w.untyped_data(),
                     out,
                     int(x.dimensions()[0]),
                     n,
                     k,
                     int(x.dimensions()[1])};
  if (IsFp8(w)) args.fp8_rows = w.dimensions()[1];
  return args;
}

}  // namespace glm
