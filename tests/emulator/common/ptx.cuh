// Stands in for custom_calls/common/ptx.cuh.
#pragma once

#include <cstdlib>

#include "intrinsics.h"

namespace glm {

template <typename T = char>
T* SharedMemory() {
  return reinterpret_cast<T*>(emulator::DynamicShared(emulator::Here().cluster_rank));
}

template <typename T>
T Opaque(T value) {
  return value;
}

template <typename T>
T* OpaqueGlobal(T* global) {
  return global;
}

inline void WaitForPreviousKernel() {}
inline void LetNextKernelStart() {}
inline unsigned Cycles() { return 0; }
inline void PauseUntil(unsigned) {}
template <int kLaunched, int kCount>
void ResizeRegisters() {}
inline float Exp2(float x) { return exp2f(x); }
template <unsigned kFirst>
uint32_t ExtendBytes(uint32_t word) {
  auto extended = [&](int byte) -> uint32_t { return uint16_t(int8_t(word >> 8 * byte)); };
  return extended(kFirst) | extended(kFirst + 2) << 16;
}

inline uint4 LoadStreaming(const void* address) {
  if (uintptr_t(address) % 16) std::abort();
  return *static_cast<const uint4*>(address);
}
inline void PrefetchL2Bulk(const void* address, uint32_t bytes) {
  if (uintptr_t(address) % 16 || bytes % 16) std::abort();
  // Really read, so that the guards see it.
  for (uint32_t at = 0; at < bytes; at += 16) static_cast<const volatile char*>(address)[at];
}
inline void CopyAsync16(void* shared, const void* global, bool valid = true) {
  emulator::QueueCopy(shared, global, 16, valid);
}
inline void StreamAsync16(void* shared, const void* global, bool valid) {
  CopyAsync16(shared, global, valid);
}
inline void CopyAsync4(void* shared, const void* global, bool valid = true) {
  emulator::QueueCopy(shared, global, 4, valid);
}
inline void CommitCopies() { emulator::CommitCopies(); }
template <int kPending>
void WaitForCopies() {
  emulator::FinishCopies(kPending);
}

namespace emulator {

struct PhaseBarrier {
  int32_t bytes;
  uint32_t pending : 15, arrivals : 15, parity : 1;
};

inline void UpdateBarrier(uint64_t* address, int arrivals, int bytes) {
  PhaseBarrier& barrier = *reinterpret_cast<PhaseBarrier*>(address);
  if (barrier.pending < arrivals) std::abort();
  barrier.bytes += bytes;
  barrier.pending -= arrivals;
  if (barrier.pending == 0 && barrier.bytes == 0) {
    barrier.pending = barrier.arrivals;
    barrier.parity ^= 1;
  }
}

}  // namespace emulator

inline void InitBarrier(uint64_t* barrier, unsigned arrivals) {
  *reinterpret_cast<emulator::PhaseBarrier*>(barrier) = {0, arrivals, arrivals, 0};
}
inline void Arrive(uint64_t* barrier) { emulator::UpdateBarrier(barrier, 1, 0); }
inline void ArriveAfterCopies(uint64_t* barrier) {
  CommitCopies();
  WaitForCopies<0>();
  Arrive(barrier);
}
inline void ArriveExpecting(uint64_t* barrier, uint32_t bytes) {
  emulator::UpdateBarrier(barrier, 1, bytes);
}
inline void WaitForPhase(uint64_t* barrier, unsigned parity) {
  emulator::WaitUntil(
      [=] { return reinterpret_cast<emulator::PhaseBarrier*>(barrier)->parity != parity; });
}
inline void CopyBulk(void* shared, const void* global, uint32_t bytes, uint64_t* barrier,
                     bool = false) {
  if (uintptr_t(shared) % 16 || uintptr_t(global) % 16 || bytes % 16 || !bytes) std::abort();
  std::memcpy(shared, global, bytes);
  emulator::UpdateBarrier(barrier, 0, -int(bytes));
}
inline void FenceSharedForBulk() {}
inline void ReleaseToBulk(uint64_t* barrier) { Arrive(barrier); }
inline void FenceGlobalForBulk() {}
inline void NamedBarrierSync(unsigned id, unsigned threads) {
  emulator::NamedBarrierSync(id, threads);
}
inline bool NamedBarrierAny(unsigned id, unsigned threads, bool vote) {
  return emulator::NamedBarrierSync(id, threads, vote);
}
inline void AddRelease(int* counter, int amount) { *counter += amount; }
// Polled in a loop, so the other warps get a turn first.
inline int LoadAcquire(const int* counter) {
  emulator::Yield();
  return *counter;
}

namespace emulator {

template <typename Element>
void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  constexpr int kPerRegister = 4 / sizeof(Element);
  const uint32_t mine[6] = {a[0], a[1], a[2], a[3], b0, b1};
  const Posts posts = Post(~0u, mine, sizeof mine);
  auto element = [&](int lane, int reg, int i) {
    return float(reinterpret_cast<const Element*>(posts[lane])[reg * kPerRegister + i]);
  };
  const int row = Here().lane / 4, first_column = Here().lane % 4 * 2;
  for (int out = 0; out < 4; ++out) {
    const int column = first_column + out % 2;
    for (int half = 0; half < 2; ++half) {
      for (int quad = 0; quad < 4; ++quad) {
        for (int i = 0; i < kPerRegister; ++i) {
          c[out] += element(row * 4 + quad, half * 2 + out / 2, i) *
                    element(column * 4 + quad, 4 + half, i);
        }
      }
    }
  }
}

inline void LoadMatrices(uint32_t (&out)[4], const void* row, bool transposed) {
  if (uintptr_t(row) % 16) std::abort();
  const Posts posts = Post(~0u, row, 16);
  const int group = Here().lane / 4, pair = Here().lane % 4 * 2;
  for (int m = 0; m < 4; ++m) {
    auto at = [&](int r, int c) -> uint32_t {
      return reinterpret_cast<const uint16_t*>(posts[8 * m + r])[c];
    };
    out[m] = transposed ? at(pair, group) | at(pair + 1, group) << 16
                        : at(group, pair) | at(group, pair + 1) << 16;
  }
}

}  // namespace emulator

inline void MmaBf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::Mma<__nv_bfloat16>(c, a, b0, b1);
}
inline void MmaF16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::Mma<__half>(c, a, b0, b1);
}
inline void MmaE4m3(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::Mma<__nv_fp8_e4m3>(c, a, b0, b1);
}
inline void LoadMatrices(uint32_t (&out)[4], const void* row) {
  emulator::LoadMatrices(out, row, false);
}
inline void LoadMatricesTransposed(uint32_t (&out)[4], const void* row) {
  emulator::LoadMatrices(out, row, true);
}
inline void StoreMatrices(void* row, const uint32_t (&in)[4]) {
  if (uintptr_t(row) % 16) std::abort();
  const emulator::Posts posts = emulator::Post(~0u, in, sizeof in);
  const int lane = emulator::Here().lane;
  for (int pair = 0; pair < 4; ++pair) {
    std::memcpy(static_cast<uint32_t*>(row) + pair, posts[lane % 8 * 4 + pair] + lane / 8 * 4, 4);
  }
}
inline uint32_t TransposeMatrix(uint32_t mine) {
  const emulator::Posts posts = emulator::Post(~0u, &mine, sizeof mine);
  const int group = emulator::Here().lane / 4, pair = emulator::Here().lane % 4 * 2;
  auto at = [&](int r, int c) -> uint32_t {
    return reinterpret_cast<const uint16_t*>(posts[r * 4 + c / 2])[c % 2];
  };
  return at(pair, group) | at(pair + 1, group) << 16;
}

template <typename T>
T* InClusterBlock(T* shared, unsigned rank) {
  return (T*)(emulator::DynamicShared(rank) + ((const char*)shared - SharedMemory()));
}
inline unsigned LoadFromBlock(const unsigned* shared, unsigned rank) {
  return *InClusterBlock(shared, rank);
}
inline void ClusterArrive() {}
inline void ClusterWait() { emulator::SyncCluster(); }
inline void ClusterArriveRelaxed() { emulator::SyncCluster(); }
inline void ClusterWaitRelaxed() {}
inline void SendPair(float2* to, float2 value, uint64_t* barrier, unsigned rank) {
  *InClusterBlock(to, rank) = value;
  emulator::UpdateBarrier(InClusterBlock(barrier, rank), 0, -8);
}
inline void SendQuad(float4* to, float4 value, uint64_t* barrier, unsigned rank) {
  *InClusterBlock(to, rank) = value;
  emulator::UpdateBarrier(InClusterBlock(barrier, rank), 0, -16);
}

}  // namespace glm
