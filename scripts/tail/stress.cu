// Back-to-back calls with changing sizes, forms and data, and late ranks. Every bit is checked.
// Run it through scripts/stress_tail.py.
#include <algorithm>
#include <chrono>
#include <random>

#include "comm/allreduce_norm_kernel.cuh"
#include "harness.cuh"

namespace tail {
namespace {

constexpr int kMostCallsPerPlan = 400;
constexpr int kMostPlans = 8;
constexpr int kPoolRows = 256;
constexpr int kPoolValues = kPoolRows * kHidden;
constexpr int kPoolRoutes = 1 << 14;
constexpr uint32_t kLongestDelayCycles = 16000;

// Between the push and the poll. Each warp takes a different time.
struct RandomDelay {
  __device__ void operator()() const {
    const uint32_t start = clock();
    const uint32_t cycles = Hash(__shfl_sync(~0u, start, 0), blockIdx.x) % kLongestDelayCycles;
    while (uint32_t(clock()) - start < cycles) continue;
  }
};

// Mostly valid rows, with some -1 and some indices that are out of range either way.
__global__ void FillRoutes(int32_t* routes, uint32_t seed) {
  const uint32_t i = blockIdx.x * blockDim.x + threadIdx.x, bits = Hash(seed, i);
  const int32_t odd_ones[] = {-1, kPoolRows, INT32_MAX, INT32_MIN};
  routes[i] = bits % 16 ? bits / 16 % kPoolRows : odd_ones[bits / 16 % 4];
}

// The empty mark itself, NaN, both infinities, -0.0 and negative subnormals.
__global__ void PlantAwkwardValues(Bf16* rows, uint32_t seed) {
  const uint32_t pairs[] = {kEmptyWord, 0x7fc07fc0, 0xff807f80, 0x80008000, 0x807f8001};
  const uint32_t word = Hash(seed, threadIdx.x) % (kPoolValues / 2);
  reinterpret_cast<uint32_t*>(rows)[word] = pairs[threadIdx.x % 5];
}

struct Gather {
  const uint32_t* inputs[kMaxRanks];
  uint32_t* outputs[kMaxRanks];
  int words;
};

// A grid of [gathers, ranks].
__global__ void CountWrongWords(const Gather* gathers, unsigned long long* wrong) {
  const Gather& gather = gathers[blockIdx.x];
  int count = 0;
  for (int sender = 0; sender < gridDim.y; ++sender) {
    const uint32_t* received = gather.outputs[blockIdx.y] + size_t(sender) * gather.words;
    for (int i = threadIdx.x; i < gather.words; i += blockDim.x) {
      count += received[i] != gather.inputs[sender][i];
    }
  }
  if (count) atomicAdd(wrong, count);
}

// What one rank's calls take their inputs from. It is refilled for every batch.
struct Pool {
  Bf16* rows = Allocate<Bf16>(kPoolValues);
  int32_t* routes = Allocate<int32_t>(kPoolRoutes);
};

// A fixed sequence of calls, each with outputs of its own, to be run as one batch.
struct Plan {
  std::vector<std::function<void(int)>> launches;
  Group::Graphs graphs;
  std::vector<CheckedRow> rows;
  std::vector<Gather> gathers;
  const CheckedRow* rows_on_device;
  const Gather* gathers_on_device;
  int delayed_calls = 0;
};

template <int kRanks>
class Stress {
 public:
  explicit Stress(bool loopback) : group_(kRanks, loopback, 10), pools_(group_.size()) {
    cudaFuncAttributes unused;  // Loads the kernels before any rank polls.
    CHECK_CUDA(
        cudaFuncGetAttributes(&unused, AllReduceNormKernel<Bf16, kRanks, true, RandomDelay>));
    CHECK_CUDA(
        cudaFuncGetAttributes(&unused, AllReduceNormKernel<Bf16, kRanks, false, RandomDelay>));
  }

  void Run(long calls) {
    const int plan_calls = std::min<long>(calls, kMostCallsPerPlan);
    const long batches = (calls + plan_calls - 1) / plan_calls;
    std::vector<Plan> plans;
    while (plans.size() < std::min<size_t>(batches, kMostPlans))
      plans.push_back(MakePlan(plan_calls));

    const auto start = std::chrono::steady_clock::now();
    long delayed_calls = 0, gathers = 0, done = 0;
    for (long batch = 0; batch < batches && Download(wrong_) == 0; ++batch, done += plan_calls) {
      const Plan& plan = plans[random_() % plans.size()];
      RunBatch(plan, /*eager=*/batch % 256 == 0, /*awkward=*/batch % 8 == 0);
      delayed_calls += plan.delayed_calls;
      gathers += plan.gathers.size();
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    std::printf(
        "{\"ranks\": %d, \"calls\": %ld, \"delayed_calls\": %ld, \"all_gathers\": %ld, "
        "\"wrong_values\": %llu, \"seconds\": %.1f}\n",
        kRanks, done, delayed_calls, gathers, Download(wrong_), elapsed.count());
  }

 private:
  int Between(int low, int high) { return low + random_() % (high - low + 1); }

  // Mostly decode sizes, with every geometry now and then.
  int RandomTokens() {
    const int percent = Between(1, 100);
    return percent <= 94 ? Between(1, 8) : percent <= 99 ? Between(9, 33) : Between(34, kMaxTokens);
  }

  Plan MakePlan(int calls) {
    Plan plan;
    std::vector<AllReduceNormOperands> all;
    auto* all_on_device = Allocate<AllReduceNormOperands>(calls * kRanks);
    int last_tokens = 0;
    for (int call = 0; call < calls; ++call) {
      const int tokens = call == 0 ? kMaxTokens : RandomTokens();
      const std::vector<AllReduceNormOperands> ranks = RandomCall(tokens);
      for (int token = 0; token < tokens; ++token) {
        plan.rows.push_back({all_on_device + all.size(), token});
      }
      for (int rank = 0; rank < kRanks; ++rank) all.push_back(ranks[rank % group_.size()]);
      const int late_rank = Between(1, 16) == 1 ? Between(0, group_.size() - 1) : -1;
      plan.delayed_calls += late_rank >= 0;
      // Only a small call after a small one starts early, and never two in a row. Its waiting
      // blocks would leave no room on this one GPU for a peer's large call.
      const bool overlap = call % 2 && std::max(tokens, last_tokens) <= 8;
      last_tokens = tokens;
      plan.launches.push_back([this, ranks, late_rank, overlap](int rank) {
        if (rank == late_rank) return LaunchLate(rank, ranks[rank]);
        group_.AllReduceNorm(rank, ranks[rank], overlap);
      });
      // In pairs, so that a gather follows a gather too.
      if (call % 200 < 2) AddGather(plan, call == 0 ? Between(1, 200000) : Between(1, 2000));
    }
    CHECK_CUDA(
        cudaMemcpy(all_on_device, all.data(), all.size() * sizeof(all[0]), cudaMemcpyDefault));
    plan.rows_on_device = Upload(plan.rows);
    plan.gathers_on_device = Upload(plan.gathers);
    plan.graphs = group_.Capture([&](int rank) {
      for (const auto& launch : plan.launches) launch(rank);
    });
    return plan;
  }

  std::vector<AllReduceNormOperands> RandomCall(int tokens) {
    const auto some_rows = [&](const Bf16* pool) {
      return pool + Between(0, kPoolRows - tokens) * kHidden;
    };
    const auto some_routes = [&] { return Between(0, kPoolRoutes / kTopK - tokens) * kTopK; };
    const int form = Between(1, 16);
    AllReduceNormOperands in;
    in.top_k = form <= 4 ? 0 : form == 5 ? 3 : kTopK;
    in.residual = some_rows(residuals_);
    in.norm_weight = norm_weight_;
    in.tokens = tokens;
    in.hidden = kHidden;
    in.routed_rows = kPoolRows;
    in.routed_scale = in.top_k ? kRoutedScale : 1;
    in.eps = kEps;
    in.route_weights_are_float32 = in.norm_weight_is_float32 = true;
    std::vector<AllReduceNormOperands> ranks;
    Bf16* outputs = Allocate<Bf16>(2 * pools_.size() * tokens * kHidden);
    for (const Pool& pool : pools_) {
      in.routed = in.top_k ? pool.rows : some_rows(pool.rows);
      in.shared = in.top_k ? some_rows(pool.rows) : nullptr;
      in.route_rows = pool.routes + some_routes();
      in.route_weights = route_weights_ + some_routes();
      in.normed = std::exchange(outputs, outputs + tokens * kHidden);
      in.new_residual = std::exchange(outputs, outputs + tokens * kHidden);
      ranks.push_back(in);
    }
    return ranks;
  }

  void AddGather(Plan& plan, int words) {
    Gather gather = {{}, {}, words};
    for (int rank = 0; rank < kRanks; ++rank) {
      gather.inputs[rank] = reinterpret_cast<uint32_t*>(pools_[rank % group_.size()].rows) +
                            plan.gathers.size() * kHidden;
      gather.outputs[rank] =
          rank < group_.size() ? Allocate<uint32_t>(kRanks * words) : gather.outputs[0];
    }
    plan.gathers.push_back(gather);
    plan.launches.push_back([this, gather](int rank) {
      CHECK_CUDA(LaunchAllGather(gather.inputs[rank], gather.outputs[rank], gather.words * 4,
                                 group_.peers(rank), group_.stream(rank), group_.sm_budget()));
    });
  }

  void LaunchLate(int rank, const AllReduceNormOperands& in) const {
    const glm::LaunchShape shape = AllReduceNormShape(in, group_.sm_budget());
    const auto kernel = shape.cluster > 1 ? AllReduceNormKernel<Bf16, kRanks, true, RandomDelay>
                                          : AllReduceNormKernel<Bf16, kRanks, false, RandomDelay>;
    CHECK_CUDA(
        glm::Launch(kernel, shape, group_.stream(rank), in, group_.peers(rank), RandomDelay{}));
  }

  void RunBatch(const Plan& plan, bool eager, bool awkward) {
    const cudaStream_t stream = group_.stream(0);
    Fill(residuals_, kPoolValues, -2, 2, random_(), stream);
    Fill(route_weights_, kPoolRoutes, 0, 0.25f, random_(), stream);
    for (const Pool& pool : pools_) {
      Fill(pool.rows, kPoolValues, -1, 1, random_(), stream);
      FillRoutes<<<kPoolRoutes / 256, 256, 0, stream>>>(pool.routes, random_());
      if (awkward) PlantAwkwardValues<<<1, 5, 0, stream>>>(pool.rows, random_());
    }
    if (eager) {
      group_.ForkAndJoin([&](int rank) {
        for (const auto& launch : plan.launches) launch(rank);
      });
    } else {
      group_.Replay(plan.graphs);
    }
    CountWrongValues<kRanks>
        <<<plan.rows.size(), kCheckThreads, 0, stream>>>(plan.rows_on_device, 0, wrong_);
    CountWrongWords<<<dim3(plan.gathers.size(), kRanks), 1024, 0, stream>>>(plan.gathers_on_device,
                                                                            wrong_);
    group_.Finish();
  }

  const Group group_;
  const std::vector<Pool> pools_;
  Bf16* const residuals_ = Allocate<Bf16>(kPoolValues);
  float* const route_weights_ = Allocate<float>(kPoolRoutes);
  float* const norm_weight_ = Fill(Allocate<float>(kHidden), kHidden, 0.5f, 1.5f, 1);
  unsigned long long* const wrong_ = Upload<unsigned long long>({0});
  std::mt19937 random_;
};

}  // namespace
}  // namespace tail

int main(int count, char** arguments) {
  if (count < 3) tail::Fail("usage: stress RANKS CALLS [loopback]");
  const int ranks = std::atoi(arguments[1]);
  const long calls = std::atol(arguments[2]);
  const bool loopback = count > 3;
  if (calls < 1) tail::Fail("CALLS must be at least 1");
  tail::PrintDevice();
  if (ranks == 2) {
    tail::Stress<2>(loopback).Run(calls);
  } else if (ranks == 4) {
    tail::Stress<4>(loopback).Run(calls);
  } else if (ranks == 8) {
    tail::Stress<8>(loopback).Run(calls);
  } else {
    tail::Fail("RANKS must be 2, 4 or 8");
  }
}
