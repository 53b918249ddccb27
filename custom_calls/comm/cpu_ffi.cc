// The CPU handlers of the fused call and the all-gather. They round where the CUDA kernels do.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <limits>

#include "comm/cpu_endpoint.h"
#include "comm/ffi_operands.h"
#include "common/registry.h"

namespace glm::exchange {
namespace {

// The kind of a round is its size, with this bit set for the fused call.
constexpr uint32_t kAllReduceNormKind = 1u << 31;

struct Bf16 {
  uint16_t bits;

  explicit Bf16(float value) {
    uint32_t wide;
    std::memcpy(&wide, &value, sizeof(wide));
    bits = std::isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }

  operator float() const {
    const uint32_t wide = uint32_t(bits) << 16;
    float value;
    std::memcpy(&value, &wide, sizeof(value));
    return value;
  }
};

template <typename T>
const T* Row(const void* rows, size_t row, size_t hidden) {
  return static_cast<const T*>(rows) + row * hidden;
}

template <typename T>
float Weight(const void* weights, bool is_float32, size_t index) {
  return is_float32 ? static_cast<const float*>(weights)[index]
                    : float(static_cast<const T*>(weights)[index]);
}

template <typename T>
void Finalize(const AllReduceNormOperands& in, T* partial) {
  const size_t hidden = in.hidden;
  std::vector<float> sum(hidden);
  for (int token = 0; token < in.tokens; ++token) {
    if (in.route_rows) {
      std::fill(sum.begin(), sum.end(), 0.0f);
      for (int route = token * in.top_k; route < (token + 1) * in.top_k; ++route) {
        if (uint32_t(in.route_rows[route]) >= uint32_t(in.routed_rows)) continue;
        const T* row = Row<T>(in.routed, in.route_rows[route], hidden);
        const float weight = Weight<T>(in.route_weights, in.route_weights_are_float32, route);
        for (size_t i = 0; i < hidden; ++i) sum[i] += weight * row[i];
      }
    } else {
      std::copy_n(Row<T>(in.routed, token, hidden), hidden, sum.begin());
    }
    const T* shared = in.shared ? Row<T>(in.shared, token, hidden) : nullptr;
    for (size_t i = 0; i < hidden; ++i) {
      partial[token * hidden + i] = T(sum[i] * in.routed_scale + (shared ? shared[i] : 0.0f));
    }
  }
}

template <typename T>
void AllReduceNorm(CpuEndpoint& endpoint, const AllReduceNormOperands& in) {
  const size_t hidden = in.hidden;
  T* normed = static_cast<T*>(in.normed);
  T* new_residual = static_cast<T*>(in.new_residual);
  // After a failure the outbox is left alone: a late peer may yet read it.
  if (!endpoint.Failure()) Finalize(in, static_cast<T*>(endpoint.Outbox()));
  if (!endpoint.Exchange(kAllReduceNormKind | in.tokens * sizeof(T))) {
    const T poison(std::numeric_limits<float>::quiet_NaN());
    std::fill_n(normed, in.tokens * hidden, poison);
    std::fill_n(new_residual, in.tokens * hidden, poison);
    return;
  }
  std::vector<float> sum(hidden);
  for (int token = 0; token < in.tokens; ++token, normed += hidden, new_residual += hidden) {
    std::fill(sum.begin(), sum.end(), 0.0f);
    for (int rank = 0; rank < endpoint.options().ranks; ++rank) {
      const T* partial = Row<T>(endpoint.Received(rank), token, hidden);
      for (size_t i = 0; i < hidden; ++i) sum[i] += partial[i];
    }
    const T* residual = Row<T>(in.residual, token, hidden);
    double squares = 0;
    for (size_t i = 0; i < hidden; ++i) {
      new_residual[i] = T(sum[i] + residual[i]);
      squares += double(new_residual[i]) * double(new_residual[i]);
    }
    const float scale = 1 / std::sqrt(float(squares) / hidden + in.eps);
    for (size_t i = 0; i < hidden; ++i) {
      const float weight = Weight<T>(in.norm_weight, in.norm_weight_is_float32, i);
      normed[i] = T(new_residual[i] * scale * weight);
    }
  }
}

void AllGather(CpuEndpoint& endpoint, const char* input, char* gathered, size_t bytes) {
  const int ranks = endpoint.options().ranks;
  for (size_t offset = 0; offset < bytes; offset += endpoint.capacity()) {
    const size_t chunk = std::min(endpoint.capacity(), bytes - offset);
    if (!endpoint.Failure()) std::memcpy(endpoint.Outbox(), input + offset, chunk);
    if (!endpoint.Exchange(chunk)) {
      std::memset(gathered, 0xff, ranks * bytes);
      return;
    }
    for (int rank = 0; rank < ranks; ++rank) {
      std::memcpy(gathered + rank * bytes + offset, endpoint.Received(rank), chunk);
    }
  }
}

ffi::Future Ready(ffi::Error error) {
  ffi::Promise promise;
  ffi::Future future(promise);
  error.success() ? promise.SetAvailable() : promise.SetError(std::move(error));
  return future;
}

// XLA's threads flush subnormals to zero. Our arithmetic must not, as on a GPU; but XLA carries on
// with the program on whichever thread completes the promise, and must find its own mode there.
ffi::Future Run(const std::shared_ptr<CpuEndpoint>& endpoint, std::function<void()> work) {
  std::fenv_t xla_mode;
  std::fegetenv(&xla_mode);
  ffi::Promise promise;
  ffi::Future future(promise);
  auto job = [work = std::move(work), promise, xla_mode]() mutable {
    std::fesetenv(FE_DFL_ENV);
    work();
    std::fesetenv(&xla_mode);
    promise.SetAvailable();
  };
  const bool has_peers = endpoint->options().ranks > 1 && !endpoint->options().loopback;
  has_peers ? endpoint->Enqueue(std::move(job)) : job();
  return future;
}

int MeshPosition(ffi::RemainingArgs args) {
  auto position = args.get<ffi::BufferR0<ffi::S32>>(args.size() - 1);
  return position.has_value() ? *position.value().typed_data() : -1;
}

ffi::Future AllReduceNormCall(ffi::RemainingArgs args, ffi::Result<ffi::AnyBuffer> normed,
                              ffi::Result<ffi::AnyBuffer> new_residual,
                              AllReduceNormAttributes attributes) {
  const int device = MeshPosition(args);
  auto endpoint = EndpointTable::Get().Find<CpuEndpoint>(attributes.workspace, device);
  if (!endpoint) return Ready(UnknownWorkspace(attributes.workspace, device));
  AllReduceNormOperands operands;
  ffi::Error error =
      DecodeAllReduceNorm(args, *normed, *new_residual, attributes, endpoint->options(), operands);
  if (error.failure()) return Ready(std::move(error));
  return Run(endpoint, [endpoint, operands] {
    (operands.is_float32 ? AllReduceNorm<float> : AllReduceNorm<Bf16>)(*endpoint, operands);
  });
}

ffi::Future AllGatherCall(ffi::AnyBuffer input, ffi::RemainingArgs rest,
                          ffi::Result<ffi::AnyBuffer> gathered, int64_t workspace) {
  const int device = MeshPosition(rest);
  auto endpoint = EndpointTable::Get().Find<CpuEndpoint>(workspace, device);
  if (!endpoint) return Ready(UnknownWorkspace(workspace, device));
  ffi::Error error = CheckAllGather(input, *gathered, endpoint->options().ranks);
  if (error.failure()) return Ready(std::move(error));
  const char* from = static_cast<const char*>(input.untyped_data());
  char* to = static_cast<char*>(gathered->untyped_data());
  const size_t bytes = input.size_bytes();
  return Run(endpoint, [=] { AllGather(*endpoint, from, to, bytes); });
}

XLA_FFI_DEFINE_HANDLER(kAllReduceNorm, AllReduceNormCall,
                       ffi::Ffi::Bind()
                           .RemainingArgs()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Attrs<AllReduceNormAttributes>());
GLM_REGISTER_CPU_HANDLER(kAllReduceNormTarget, kAllReduceNorm);

XLA_FFI_DEFINE_HANDLER(
    kAllGather, AllGatherCall,
    ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().RemainingArgs().Ret<ffi::AnyBuffer>().Attr<int64_t>(
        "workspace"));
GLM_REGISTER_CPU_HANDLER(kAllGatherTarget, kAllGather);

}  // namespace
}  // namespace glm::exchange
