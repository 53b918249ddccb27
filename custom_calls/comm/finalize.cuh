// One thread's 16 bytes of this rank's partial: the weighted top-k sum, scaled, plus the shared
// row.
#pragma once

#include <cuda_bf16.h>

#include "comm/operands.h"

namespace glm::exchange {

// The values in 16 bytes of T, as float32.
template <typename T>
struct Values {
  static constexpr int kCount = sizeof(uint4) / sizeof(T);
  float at[kCount];

  __device__ __forceinline__ static Values Unpack(uint4 bits) {
    const uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};
    Values values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kCount == 4) {
        values.at[i] = __uint_as_float(words[i]);
      } else {
        values.at[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
      }
    }
    return values;
  }

  __device__ __forceinline__ uint4 Pack() const {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kCount == 4) {
        words[i] = __float_as_uint(at[i]);
      } else {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words[i]) : "f"(at[2 * i + 1]), "f"(at[2 * i]));
      }
    }
    return {words[0], words[1], words[2], words[3]};
  }

  __device__ __forceinline__ void AddScaled(float scale, const Values& other) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) at[i] = fmaf(scale, other.at[i], at[i]);
  }

  __device__ __forceinline__ Values operator+(Values other) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) other.at[i] += at[i];
    return other;
  }
};

// A call is a chain of trips to memory, so loads must leave in the order written. The assembler
// keeps relaxed loads in order, but would sink plain ones to their first use to save registers.
__device__ __forceinline__ uint4 LoadNow(const void* base, size_t offset, bool wanted = true) {
  uint4 value = {};
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %5, 0;\n"
      "@p ld.relaxed.cta.global.v4.u32 {%0,%1,%2,%3}, [%4];\n}"
      : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
      : "l"(static_cast<const char*>(base) + offset), "r"(uint32_t(wanted)));
  return value;
}

// kCount weights, stored as float32 or as T. Unpacking waits for the loads, so it is a later step.
template <typename T, int kCount>
class Weights {
 public:
  __device__ __forceinline__ Weights(const void* base, uint32_t first, bool is_float32)
      : is_float32_(is_float32 || sizeof(T) == sizeof(float)) {
    const char* start = static_cast<const char*>(base) + first * (is_float32_ ? 4 : 2);
    low_ = LoadNow(start, 0);
    if constexpr (kCount == 8) high_ = LoadNow(start, sizeof(uint4), is_float32_);
  }

  __device__ __forceinline__ float operator[](int i) const {
    if (!is_float32_) return Values<__nv_bfloat16>::Unpack(low_).at[i];
    return Values<float>::Unpack(i < 4 ? low_ : high_).at[i % 4];
  }

 private:
  uint4 low_, high_ = {};
  const bool is_float32_;
};

// Where a thread works: its token, and in bytes the length of a row and its place in one.
struct Place {
  uint32_t token;
  uint32_t row_bytes;
  uint32_t column;

  __device__ __forceinline__ uint32_t Offset() const { return token * row_bytes + column; }
};

// One instruction. Left to itself, the compiler reassociates this into three.
__device__ __forceinline__ const char* RowAddress(const char* column, uint32_t row,
                                                  uint32_t row_bytes) {
  const char* address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(row_bytes), "l"(column));
  return address;
}

inline constexpr int kGroupedTopK = 8;

// GLM's eight routes in two trips to memory: one for all indices and weights, one for all rows.
template <typename T>
__device__ __forceinline__ Values<T> SumGroupedRoutes(const AllReduceNormOperands& in,
                                                      Place place) {
  const int32_t* indices = in.route_rows + place.token * kGroupedTopK;
  const uint4 low = LoadNow(indices, 0), high = LoadNow(indices + 4, 0);
  const Weights<T, kGroupedTopK> stored(in.route_weights, place.token * kGroupedTopK,
                                        in.route_weights_are_float32);
  const uint32_t rows[kGroupedTopK] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  const char* column = static_cast<const char*>(in.routed) + place.column;
  uint4 terms[kGroupedTopK];
  float weights[kGroupedTopK];
#pragma unroll
  for (int k = 0; k < kGroupedTopK; ++k) {
    // Unsigned, so that -1 fails the same test as an index past the end.
    const bool present = rows[k] < uint32_t(in.routed_rows);
    terms[k] = LoadNow(RowAddress(column, rows[k], place.row_bytes), 0, present);
    weights[k] = present ? stored[k] : 0.0f;
  }
  Values<T> sum = {};
#pragma unroll
  for (int k = 0; k < kGroupedTopK; ++k) sum.AddScaled(weights[k], Values<T>::Unpack(terms[k]));
  return sum;
}

template <typename T>
__device__ __forceinline__ Values<T> SumRoutes(const AllReduceNormOperands& in, Place place) {
  const char* column = static_cast<const char*>(in.routed) + place.column;
  Values<T> sum = {};
#pragma unroll 1
  for (int k = 0; k < in.top_k; ++k) {
    const uint32_t route = place.token * in.top_k + k, row = in.route_rows[route];
    const float weight = in.route_weights_are_float32
                             ? static_cast<const float*>(in.route_weights)[route]
                             : float(static_cast<const T*>(in.route_weights)[route]);
    if (row < uint32_t(in.routed_rows)) {
      sum.AddScaled(weight,
                    Values<T>::Unpack(LoadNow(RowAddress(column, row, place.row_bytes), 0)));
    }
  }
  return sum;
}

// Accumulated in float32 and rounded once to T.
template <typename T>
__device__ __forceinline__ uint4 Finalize(const AllReduceNormOperands& in, Place place) {
  const uint4 shared = LoadNow(in.shared, place.Offset(), in.shared != nullptr);
  Values<T> routed;
  if (in.top_k == kGroupedTopK) {
    routed = SumGroupedRoutes<T>(in, place);
  } else if (in.top_k == 0) {
    routed = Values<T>::Unpack(LoadNow(in.routed, place.Offset()));
  } else {
    routed = SumRoutes<T>(in, place);
  }
  Values<T> partial = Values<T>::Unpack(shared);
  partial.AddScaled(in.routed_scale, routed);
  return partial.Pack();
}

}  // namespace glm::exchange
