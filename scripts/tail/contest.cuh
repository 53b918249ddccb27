// The benchmark's inputs, and a timed and checked contest between ways of running them.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>

#include "harness.cuh"

namespace tail {

inline constexpr int kRanks = 4;
inline constexpr int kCallsPerGraph = 200;

// Every call reads the same inputs. In the model too they were just written, and are in L2.
class Inputs {
 public:
  explicit Inputs(int tokens) {
    const int routes = tokens * kTopK, values = tokens * kHidden;
    std::mt19937 random(tokens);
    std::vector<int32_t> route_rows(routes);
    std::iota(route_rows.begin(), route_rows.end(), 0);
    narrow_norm_weight = Fill(Allocate<Bf16>(kHidden), kHidden, 0.5f, 1.5f, 1);
    narrow_route_weights = Fill(Allocate<Bf16>(routes), routes, 0.05f, 0.2f, 2);
    for (int rank = 0; rank < kRanks; ++rank) {
      std::shuffle(route_rows.begin(), route_rows.end(), random);
      AllReduceNormOperands& in = ranks[rank];
      in.norm_weight = Fill(Allocate<float>(kHidden), kHidden, 0.5f, 1.5f, 1);
      in.route_weights = Fill(Allocate<float>(routes), routes, 0.05f, 0.2f, 2);
      in.residual = Fill(Allocate<Bf16>(values), values, -1, 1, 3);
      in.route_rows = Upload(route_rows);
      in.routed = Fill(Allocate<Bf16>(values * kTopK), values * kTopK, -1, 1, 10 + rank);
      in.shared = Fill(Allocate<Bf16>(values), values, -1, 1, 20 + rank);
      in.normed = Allocate<Bf16>(values);
      in.new_residual = Allocate<Bf16>(values);
      in.tokens = tokens;
      in.hidden = kHidden;
      in.top_k = kTopK;
      in.routed_rows = routes;
      in.routed_scale = kRoutedScale;
      in.eps = kEps;
      in.route_weights_are_float32 = in.norm_weight_is_float32 = true;
    }
    for (bool loopback : {false, true}) {
      const auto* on_device = Upload(loopback ? std::vector(kRanks, ranks[0]) : ranks);
      std::vector<CheckedRow> rows;
      for (int token = 0; token < tokens; ++token) rows.push_back({on_device, token});
      rows_[loopback] = Upload(rows);
    }
    CHECK_CUDA(cudaDeviceSynchronize());
  }

  void PoisonOutputs(cudaStream_t stream) const {
    for (const AllReduceNormOperands& in : ranks) {
      for (void* output : {in.normed, in.new_residual}) {
        CHECK_CUDA(cudaMemsetAsync(output, 0xff, in.tokens * kHidden * sizeof(Bf16), stream));
      }
    }
  }

  bool OutputsAreRight(bool loopback, float tolerance) const {
    CountWrongValues<kRanks>
        <<<ranks[0].tokens, kCheckThreads>>>(rows_[loopback], tolerance, wrong_);
    CHECK_CUDA(cudaGetLastError());
    return Download(wrong_) == 0;
  }

  // With float32 weights, as the model passes them.
  std::vector<AllReduceNormOperands> ranks{kRanks};
  // The same weights in BF16, as the peer takes them.
  Bf16* narrow_route_weights;
  Bf16* narrow_norm_weight;

 private:
  const CheckedRow* rows_[2];
  unsigned long long* wrong_ = Upload<unsigned long long>({0});
};

struct Contestant {
  Contestant(std::string name, const Group& group, float tolerance,
             const std::function<void(int)>& call)
      : name(std::move(name)), group(&group), tolerance(tolerance) {
    graphs = group.Capture([&](int rank) {
      for (int i = 0; i < kCallsPerGraph; ++i) call(rank);
    });
  }

  float MedianMicroseconds() {
    std::sort(microseconds.begin(), microseconds.end());
    return microseconds[microseconds.size() / 2];
  }

  std::string name;
  const Group* group;
  float tolerance;
  Group::Graphs graphs;
  std::vector<float> microseconds;
};

// Holds the streams until the host has queued every rank's graph.
static __global__ void Gate() {
  for (int i = 0; i < 300; ++i) __nanosleep(1000);
}

// The contestants take turns. The first round warms up, and every round is checked.
inline void RunContest(const Inputs& inputs, std::vector<Contestant>& contestants, int rounds) {
  cudaEvent_t start, end;
  CHECK_CUDA(cudaEventCreate(&start));
  CHECK_CUDA(cudaEventCreate(&end));
  for (int round = 0; round <= rounds; ++round) {
    for (Contestant& contestant : contestants) {
      const Group& group = *contestant.group;
      inputs.PoisonOutputs(group.stream(0));
      Gate<<<1, 1, 0, group.stream(0)>>>();
      CHECK_CUDA(cudaEventRecord(start, group.stream(0)));
      group.Replay(contestant.graphs);
      CHECK_CUDA(cudaEventRecord(end, group.stream(0)));
      group.Finish();
      if (!inputs.OutputsAreRight(group.size() == 1, contestant.tolerance)) {
        Fail(contestant.name + " is wrong at " + std::to_string(inputs.ranks[0].tokens) +
             " tokens");
      }
      float milliseconds;
      CHECK_CUDA(cudaEventElapsedTime(&milliseconds, start, end));
      if (round > 0) contestant.microseconds.push_back(milliseconds * 1000 / kCallsPerGraph);
    }
  }
}

}  // namespace tail
