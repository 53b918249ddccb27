// Times the fused tail, its peer and the unfused steps. Run it through scripts/bench_tail.py.
#include "comm/finalize.cuh"
#include "contest.cuh"
#include "peer.h"

namespace tail {
namespace {

// The others round in other places than the reference does.
constexpr float kTolerance = 0.06f;
constexpr int kUnfusedThreads = 192;

// The unfused steps are built from the fused kernel's own parts.
__device__ Place UnfusedPlace() {
  return {blockIdx.y, kHidden * sizeof(Bf16), (blockIdx.x * blockDim.x + threadIdx.x) * 16};
}

__global__ void FinalizeKernel(const __grid_constant__ AllReduceNormOperands in, uint4* finalized) {
  const Place place = UnfusedPlace();
  finalized[place.Offset() / sizeof(uint4)] = SumGroupedRoutes<Bf16>(in, place).Pack();
}

__global__ void SharedAddKernel(uint4* routed, const uint4* shared) {
  const uint32_t vector = UnfusedPlace().Offset() / sizeof(uint4);
  auto sum = Values<Bf16>::Unpack(shared[vector]);
  sum.AddScaled(kRoutedScale, Values<Bf16>::Unpack(routed[vector]));
  routed[vector] = sum.Pack();
}

void LaunchUnfused(const Group& group, int rank, AllReduceNormOperands in, uint4* partial) {
  const dim3 grid(kHidden / Values<Bf16>::kCount / kUnfusedThreads, in.tokens);
  FinalizeKernel<<<grid, kUnfusedThreads, 0, group.stream(rank)>>>(in, partial);
  SharedAddKernel<<<grid, kUnfusedThreads, 0, group.stream(rank)>>>(
      partial, static_cast<const uint4*>(in.shared));
  in.routed = partial;
  in.shared = nullptr;
  in.top_k = 0;
  in.routed_scale = 1;
  group.AllReduceNorm(rank, in);
}

// Each rank's table: two groups of pointers that this kernel ignores, every rank's three Lamport
// buffers filled with -0.0, and its own control words.
std::vector<void**> MakePeerWorkspace() {
  constexpr int kBufferBytes = kRanks * kMaxTokens * kHidden * sizeof(Bf16);
  std::vector<void*> table(2 * kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    table.push_back(Upload(std::vector<uint32_t>(3 * kBufferBytes / 4, 0x80000000)));
  }
  table.emplace_back();
  std::vector<void**> tables;
  for (int rank = 0; rank < kRanks; ++rank) {
    table.back() = Upload<int>({0, 0, 0, kBufferBytes, 0});
    tables.push_back(Upload(table));
  }
  return tables;
}

void Benchmark(int rounds) {
  const Group group(kRanks, /*loopback=*/false, /*timeout_seconds=*/5);
  const Group alone(kRanks, /*loopback=*/true, /*timeout_seconds=*/5);
  const std::vector<void**> peer_tables = MakePeerWorkspace();
  std::vector<uint4*> partials(kRanks);
  for (uint4*& partial : partials) partial = Allocate<uint4>(kMaxTokens * kHidden / 8);

  for (int tokens : {1, 4, 12, 20, 28, 64, 128}) {
    const Inputs inputs(tokens);
    std::vector<Contestant> contestants;
    contestants.emplace_back("ours", group, 0,
                             [&](int rank) { group.AllReduceNorm(rank, inputs.ranks[rank]); });
    for (bool overlap : {true, false}) {
      contestants.emplace_back(
          overlap ? "peer_pdl" : "peer_no_pdl", group, kTolerance, [&](int rank) {
            AllReduceNormOperands in = inputs.ranks[rank];
            in.route_weights = inputs.narrow_route_weights;
            in.norm_weight = inputs.narrow_norm_weight;
            CHECK_CUDA(LaunchPeer(in, rank, peer_tables[rank], overlap, group.stream(rank)));
          });
    }
    contestants.emplace_back("unfused", group, kTolerance, [&](int rank) {
      LaunchUnfused(group, rank, inputs.ranks[rank], partials[rank]);
    });
    contestants.emplace_back("loopback", alone, 0,
                             [&](int) { alone.AllReduceNorm(0, inputs.ranks[0]); });
    RunContest(inputs, contestants, rounds);

    std::printf("{\"tokens\": %d", tokens);
    for (Contestant& contestant : contestants) {
      std::printf(", \"%s_us\": %.3f", contestant.name.c_str(), contestant.MedianMicroseconds());
    }
    std::printf("}\n");
    std::fflush(stdout);
  }
}

}  // namespace
}  // namespace tail

int main() {
  tail::PrintDevice();
  tail::Benchmark(/*rounds=*/9);
}
