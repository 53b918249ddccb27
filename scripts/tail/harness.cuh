// Ranks as streams of one GPU, random inputs and a plain reference, for the benchmark and the
// stress.
#pragma once

#include <cuda_bf16.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <vector>

#include "comm/cuda_endpoint.h"
#include "comm/kernels.h"

#define CHECK_CUDA(call) ::tail::CheckCuda((call), #call)

namespace tail {

using namespace glm::exchange;
using Bf16 = __nv_bfloat16;

inline constexpr int kHidden = 6144;
inline constexpr int kTopK = 8;
inline constexpr float kRoutedScale = 2.5f;
inline constexpr float kEps = 1e-5f;

[[noreturn]] inline void Fail(const std::string& message) {
  std::fprintf(stderr, "%s\n", message.c_str());
  std::exit(1);
}

inline void CheckCuda(cudaError_t status, const char* call) {
  if (status != cudaSuccess) Fail(std::string(call) + ": " + cudaGetErrorString(status));
}

// Lasts until the program ends.
template <typename T>
T* Allocate(size_t count) {
  T* memory;
  CHECK_CUDA(cudaMalloc(&memory, count * sizeof(T)));
  return memory;
}

template <typename T>
T* Upload(const std::vector<T>& values) {
  T* memory = Allocate<T>(values.size());
  CHECK_CUDA(cudaMemcpy(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  return memory;
}

template <typename T>
T Download(const T* memory) {
  T value;
  CHECK_CUDA(cudaMemcpy(&value, memory, sizeof(T), cudaMemcpyDeviceToHost));
  return value;
}

__host__ __device__ inline uint32_t Hash(uint32_t seed, uint32_t index) {
  uint64_t bits = (uint64_t(seed) << 32 | index) + 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  return (bits ^ bits >> 27) * 0x94d049bb133111eb >> 32;
}

template <typename T>
__global__ void FillKernel(T* values, uint32_t count, float low, float high, uint32_t seed) {
  const uint32_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) values[i] = T(Bf16(low + (high - low) * (Hash(seed, i) * 0x1p-32f)));
}

// Uniform, and exact in BF16, so that one seed gives the same numbers in either type.
template <typename T>
T* Fill(T* values, uint32_t count, float low, float high, uint32_t seed, cudaStream_t stream = 0) {
  FillKernel<<<(count + 255) / 256, 256, 0, stream>>>(values, count, low, high, seed);
  return values;
}

// Connected ranks, each with a stream and an equal share of the SMs.
class Group {
 public:
  using Graphs = std::vector<cudaGraphExec_t>;

  Group(int ranks, bool loopback, double timeout_seconds) {
    std::vector<std::string> addresses;
    for (int rank = 0; rank < (loopback ? 1 : ranks); ++rank) {
      endpoints_.push_back(std::make_unique<CudaEndpoint>(
          EndpointOptions{0, rank, ranks, kHidden, timeout_seconds, loopback}));
      addresses.push_back(endpoints_.back()->Address());
      CHECK_CUDA(cudaStreamCreateWithFlags(&streams_.emplace_back(), cudaStreamNonBlocking));
    }
    for (auto& endpoint : endpoints_) endpoint->Connect(addresses);
    CHECK_CUDA(cudaEventCreateWithFlags(&joined_, cudaEventDisableTiming));
  }

  // The ranks that run here: one when looped back.
  int size() const { return streams_.size(); }
  int sm_budget() const { return endpoints_[0]->sm_count() / size(); }
  const Peers& peers(int rank) const { return endpoints_[rank]->peers(); }
  cudaStream_t stream(int rank) const { return streams_[rank]; }

  // The kernel and the geometry that the XLA handler launches, given this rank's share of SMs.
  void AllReduceNorm(int rank, const AllReduceNormOperands& operands, bool overlap = false) const {
    glm::LaunchShape shape = AllReduceNormShape(operands, sm_budget());
    shape.overlap = overlap;
    CHECK_CUDA(LaunchAllReduceNorm(operands, peers(rank), shape, stream(rank)));
  }

  // One graph for each rank, of what `launch(rank)` puts on that rank's stream.
  Graphs Capture(const std::function<void(int)>& launch) const {
    Graphs graphs(size());
    for (int rank = 0; rank < size(); ++rank) {
      cudaGraph_t graph;
      CHECK_CUDA(cudaStreamBeginCapture(stream(rank), cudaStreamCaptureModeRelaxed));
      launch(rank);
      CHECK_CUDA(cudaStreamEndCapture(stream(rank), &graph));
      CHECK_CUDA(cudaGraphInstantiate(&graphs[rank], graph));
      CHECK_CUDA(cudaGraphDestroy(graph));
      CHECK_CUDA(cudaGraphUpload(graphs[rank], stream(rank)));
    }
    CHECK_CUDA(cudaDeviceSynchronize());
    return graphs;
  }

  // Runs `launch(rank)` on all streams, as if it were one piece of work on the first.
  void ForkAndJoin(const std::function<void(int)>& launch) const {
    CHECK_CUDA(cudaEventRecord(joined_, stream(0)));
    for (int rank = 1; rank < size(); ++rank)
      CHECK_CUDA(cudaStreamWaitEvent(stream(rank), joined_));
    for (int rank = 0; rank < size(); ++rank) launch(rank);
    for (int rank = 1; rank < size(); ++rank) {
      CHECK_CUDA(cudaEventRecord(joined_, stream(rank)));
      CHECK_CUDA(cudaStreamWaitEvent(stream(0), joined_));
    }
  }

  void Replay(const Graphs& graphs) const {
    ForkAndJoin([&](int rank) { CHECK_CUDA(cudaGraphLaunch(graphs[rank], stream(rank))); });
  }

  void Finish() const {
    CHECK_CUDA(cudaStreamSynchronize(stream(0)));
    CHECK_CUDA(cudaGetLastError());
    for (auto& endpoint : endpoints_) {
      if (const uint32_t failure = endpoint->Failure()) {
        Fail("a wait timed out; mask of missing ranks: " +
             std::to_string(failure & kMissingRanksMask));
      }
    }
  }

 private:
  std::vector<std::unique_ptr<CudaEndpoint>> endpoints_;
  std::vector<cudaStream_t> streams_;
  cudaEvent_t joined_;
};

// The reference. It reads every rank's inputs directly and shares no code with the kernel, but adds
// in the documented order, so that it can demand every bit.

inline constexpr int kCheckedPerThread = 8;
inline constexpr int kCheckThreads = kHidden / kCheckedPerThread;

// One token of one call.
struct CheckedRow {
  // Each rank's operands, with float32 weights. A looped-back rank appears once for every rank.
  const AllReduceNormOperands* ranks;
  int token;
};

struct alignas(16) Eight {
  Bf16 at[kCheckedPerThread];
};

__device__ inline Eight Read(const void* rows, size_t row) {
  return static_cast<const Eight*>(rows)[row * kCheckThreads + threadIdx.x];
}

__device__ inline Eight ExpectedPartial(const AllReduceNormOperands& in, int token) {
  float sum[kCheckedPerThread] = {};
  for (int k = 0; k < max(in.top_k, 1); ++k) {
    const int row = in.top_k ? in.route_rows[token * in.top_k + k] : token;
    if (in.top_k && (row < 0 || row >= in.routed_rows)) continue;
    const float weight =
        in.top_k ? static_cast<const float*>(in.route_weights)[token * in.top_k + k] : 1.0f;
    const Eight term = Read(in.routed, row);
    for (int i = 0; i < kCheckedPerThread; ++i) sum[i] = fmaf(weight, term.at[i], sum[i]);
  }
  Eight partial = in.shared ? Read(in.shared, token) : Eight{};
  for (int i = 0; i < kCheckedPerThread; ++i) {
    partial.at[i] = fmaf(in.routed_scale, sum[i], partial.at[i]);
  }
  return partial;
}

__device__ inline float WarpTotal(float value) {
  for (int distance = 16; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// With a tolerance of 0 only equal bits agree, or two NaNs.
__device__ inline bool Agrees(Bf16 actual, Bf16 expected, float tolerance) {
  if (tolerance > 0) {
    return fabsf(float(actual) - float(expected)) <= tolerance * (1 + fabsf(float(expected)));
  }
  return __bfloat16_as_ushort(actual) == __bfloat16_as_ushort(expected) ||
         (__hisnan(actual) && __hisnan(expected));
}

// One block for each row. Adds the number of wrong output values to `wrong`.
template <int kRanks>
__global__ void __launch_bounds__(kCheckThreads)
    CountWrongValues(const CheckedRow* rows, float tolerance, unsigned long long* wrong) {
  const auto [ranks, token] = rows[blockIdx.x];
  Eight partials[kRanks];
  for (int rank = 0; rank < kRanks; ++rank) partials[rank] = ExpectedPartial(ranks[rank], token);
  Eight residual = Read(ranks[0].residual, token);
  float squares = 0;
  for (int i = 0; i < kCheckedPerThread; ++i) {
    float sums[kRanks];
    for (int rank = 0; rank < kRanks; ++rank) sums[rank] = partials[rank].at[i];
    for (int count = kRanks / 2; count > 0; count /= 2) {
      for (int pair = 0; pair < count; ++pair) sums[pair] = sums[2 * pair] + sums[2 * pair + 1];
    }
    residual.at[i] = sums[0] + float(residual.at[i]);
    squares = fmaf(residual.at[i], residual.at[i], squares);
  }
  __shared__ float warp_squares[kCheckThreads / 32];
  squares = WarpTotal(squares);
  if (threadIdx.x % 32 == 0) warp_squares[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = WarpTotal(threadIdx.x % 32 < kCheckThreads / 32 ? warp_squares[threadIdx.x % 32] : 0);
  const float scale = rsqrtf(fmaf(squares, __fdividef(1, ranks[0].hidden), ranks[0].eps));

  const float* weights = static_cast<const float*>(ranks[0].norm_weight);
  Eight normed;
  for (int i = 0; i < kCheckedPerThread; ++i) {
    normed.at[i] = float(residual.at[i]) * weights[threadIdx.x * kCheckedPerThread + i] * scale;
  }
  int count = 0;
  for (int rank = 0; rank < kRanks; ++rank) {
    const Eight their_residual = Read(ranks[rank].new_residual, token);
    const Eight their_normed = Read(ranks[rank].normed, token);
    for (int i = 0; i < kCheckedPerThread; ++i) {
      count += !Agrees(their_residual.at[i], residual.at[i], tolerance);
      count += !Agrees(their_normed.at[i], normed.at[i], tolerance);
    }
  }
  if (count) atomicAdd(wrong, count);
}

inline void PrintDevice() {
  cudaDeviceProp properties;
  CHECK_CUDA(cudaGetDeviceProperties(&properties, 0));
  std::printf("{\"device\": \"%s\", \"cuda\": \"%d.%d\"}\n", properties.name, CUDART_VERSION / 1000,
              CUDART_VERSION % 1000 / 10);
}

}  // namespace tail
