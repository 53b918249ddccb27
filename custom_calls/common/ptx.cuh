// Inline PTX, behind names. Each exists on Hopper and on Blackwell, and has a twin in the emulator.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

namespace glm {

// The block's dynamic shared memory.
template <typename T = char>
__device__ __forceinline__ T* SharedMemory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Hides where a value came from, which the compiler would derive again on every turn of a loop.
// Called by whole warps.
__device__ __forceinline__ int Opaque(int value) {
  return __shfl_sync(~0u, value, threadIdx.x % 32);
}

// The same for an address in shared memory, which takes a slow special register to derive.
template <typename T>
__device__ __forceinline__ T* Opaque(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(uint32_t(Opaque(SharedAddress(shared)))));
}

// And for one in global memory.
template <typename T>
__device__ __forceinline__ T* OpaqueGlobal(T* global) {
  return reinterpret_cast<T*>(__shfl_sync(~0u, uintptr_t(global), threadIdx.x % 32));
}

// Programmatic dependent launch.

__device__ __forceinline__ void WaitForPreviousKernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ __forceinline__ void LetNextKernelStart() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

__device__ __forceinline__ unsigned Cycles() { return clock(); }

// Busy waiting, finer than __nanosleep().
__device__ __forceinline__ void PauseUntil(unsigned cycles) {
  while (int(Cycles() - cycles) < 0) continue;
}

// Gives each thread of four warps, which start with `kLaunched` registers, `kCount` of them.
// A target without the instruction keeps what it has, and spills.
template <int kLaunched, int kCount>
__device__ __forceinline__ void ResizeRegisters() {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || defined(__CUDA_ARCH_FAMILY_SPECIFIC__)
  if constexpr (kCount > kLaunched) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
  }
#endif
}

// One instruction, where exp2f() spends three more on subnormal results.
__device__ __forceinline__ float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Bytes `kFirst` and `kFirst + 2`, each with its sign extended to 16 bits.
template <unsigned kFirst>
__device__ __forceinline__ uint32_t ExtendBytes(uint32_t word) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "n"(0xa280 + 0x1111 * kFirst));
  return word;
}

// Global memory.

// What is read once should be the first to leave L2. Otherwise a layer's weights push out all that
// the next one needs again: its activations, the exchange's inboxes and the kernels' own code.
__device__ __forceinline__ uint64_t EvictFirst() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ uint64_t EvictNormal() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// For data that is read once. The load stays on its side of a wait for the previous kernel.
__device__ __forceinline__ uint4 LoadStreaming(const void* address) {
  uint4 value;
  asm volatile("ld.global.cg.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address), "l"(EvictFirst())
               : "memory");
  return value;
}

// Address and size are multiples of 16.
__device__ __forceinline__ void PrefetchL2Bulk(const void* address, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// Copies 16 bytes to shared memory, or writes zeros and reads nothing when not `valid`.
__device__ __forceinline__ void CopyAsync16(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
               "l"(global), "r"(valid ? 16 : 0)
               : "memory");
}

// The same for data that is read once, in a block whose z extent is 1.
__device__ __forceinline__ void StreamAsync16(void* shared, const void* global, bool valid) {
  // With a cache hint, ptxas 13.0 makes an illegal instruction of an address that it can split into
  // a uniform and a varying part. It cannot split this one.
  const uint32_t to = SharedAddress(shared) ^ threadIdx.z;
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
               "l"(global), "r"(valid ? 16 : 0), "l"(EvictFirst())
               : "memory");
}

__device__ __forceinline__ void CopyAsync4(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(SharedAddress(shared)),
               "l"(global), "r"(valid ? 4 : 0)
               : "memory");
}

__device__ __forceinline__ void CommitCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Bulk copies, and the barriers in shared memory that they complete on.

__device__ __forceinline__ void InitBarrier(uint64_t* barrier, unsigned arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(SharedAddress(barrier)),
               "r"(arrivals)
               : "memory");
}

__device__ __forceinline__ void Arrive(uint64_t* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(SharedAddress(barrier)) : "memory");
}

// Arrives once this thread's earlier CopyAsync calls have landed.
__device__ __forceinline__ void ArriveAfterCopies(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(SharedAddress(barrier))
               : "memory");
}

// Arrives, and keeps the phase open until bulk copies have delivered `bytes`. They may land
// first, so this can follow the sync that publishes the barrier, where racecheck wants it.
__device__ __forceinline__ void ArriveExpecting(uint64_t* barrier, uint32_t bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(SharedAddress(barrier)),
      "r"(bytes)
      : "memory");
}

// Waits for the end of the latest phase with this parity. A new barrier counts 1 as ended.
__device__ __forceinline__ void WaitForPhase(uint64_t* barrier, unsigned parity) {
  unsigned ended;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(SharedAddress(barrier)), "r"(parity)
        : "memory");
  } while (!ended);
}

// Addresses and size are multiples of 16.
__device__ __forceinline__ void CopyBulk(void* shared, const void* global, uint32_t bytes,
                                         uint64_t* barrier, bool read_once = false) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(SharedAddress(shared)),
      "l"(global), "r"(bytes), "r"(SharedAddress(barrier)),
      "l"(read_once ? EvictFirst() : EvictNormal())
      : "memory");
}

// Orders ordinary accesses to shared, or to global, memory before later bulk copies.
__device__ __forceinline__ void FenceSharedForBulk() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Frees a stage for the next bulk copy. A plain arrival may overtake the thread's last loads from
// the stage, and a copy does not queue behind those.
__device__ __forceinline__ void ReleaseToBulk(uint64_t* barrier) {
  FenceSharedForBulk();
  Arrive(barrier);
}

__device__ __forceinline__ void FenceGlobalForBulk() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// A barrier among `threads` of the block, in whole warps. `id` is 1 to 15.
__device__ __forceinline__ void NamedBarrierSync(unsigned id, unsigned threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// The same, and whether any of them passed a true `vote`.
__device__ __forceinline__ bool NamedBarrierAny(unsigned id, unsigned threads, bool vote) {
  unsigned any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(id), "r"(threads), "r"(unsigned(vote))
      : "memory");
  return any;
}

// A counter in global memory that publishes earlier writes to other blocks.

__device__ __forceinline__ void AddRelease(int* counter, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

__device__ __forceinline__ int LoadAcquire(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Tensor cores. Each adds A times B to `c`, in the fragment layouts of the PTX manual.
// Without `volatile`, nvcc may copy one into both arms of a divergent branch, where the warp hangs.

__device__ __forceinline__ void MmaBf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                        uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void MmaF16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                       uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// m16n8k32.
__device__ __forceinline__ void MmaE4m3(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                        uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8x8 matrices of 16-bit values. Lane 8 m + r names row r of matrix m.
__device__ __forceinline__ void LoadMatrices(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(SharedAddress(row))
               : "memory");
}

__device__ __forceinline__ void LoadMatricesTransposed(uint32_t (&out)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(SharedAddress(row))
               : "memory");
}

__device__ __forceinline__ void StoreMatrices(void* row, const uint32_t (&in)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(SharedAddress(row)),
      "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3])
      : "memory");
}

// Transposes an 8x8 matrix of 16-bit values that the warp holds, two to a lane.
__device__ __forceinline__ uint32_t TransposeMatrix(uint32_t pair) {
  uint32_t out;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out) : "r"(pair));
  return out;
}

// Clusters.

// A cluster barrier in two halves, which publishes InitBarrier() and orders nothing else.
__device__ __forceinline__ void ClusterArriveRelaxed() {
  asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;" ::
                   : "memory");
}

__device__ __forceinline__ void ClusterWaitRelaxed() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

// Writes to `to` in block `rank` of the cluster, and counts 8 bytes on that block's `barrier`.
__device__ __forceinline__ void SendPair(float2* to, float2 value, uint64_t* barrier,
                                         unsigned rank) {
  asm volatile(
      "{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %4; "
      "mapa.shared::cluster.u32 barrier, %3, %4; "
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [to], {%1, %2}, "
      "[barrier]; }" ::"r"(SharedAddress(to)),
      "f"(value.x), "f"(value.y), "r"(SharedAddress(barrier)), "r"(rank)
      : "memory");
}

// The same for 16 bytes.
__device__ __forceinline__ void SendQuad(float4* to, float4 value, uint64_t* barrier,
                                         unsigned rank) {
  asm volatile(
      "{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %6; "
      "mapa.shared::cluster.u32 barrier, %5, %6; "
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%1, %2, %3, %4}, "
      "[barrier]; }" ::"r"(SharedAddress(to)),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(SharedAddress(barrier)), "r"(rank)
      : "memory");
}

// Reads the same place in the dynamic shared memory of block `rank` of the cluster.
__device__ __forceinline__ unsigned LoadFromBlock(const unsigned* shared, unsigned rank) {
  unsigned value;
  asm volatile(
      "{ .reg .b32 from; mapa.shared::cluster.u32 from, %1, %2; "
      "ld.shared::cluster.u32 %0, [from]; }"
      : "=r"(value)
      : "r"(SharedAddress(shared)), "r"(rank)
      : "memory");
  return value;
}

// The two halves of a cluster barrier that publishes only the block's own shared memory, for the
// others to read. Unlike a full release, it does not wait for global memory.
__device__ __forceinline__ void ClusterArrive() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#else
  asm volatile("barrier.cluster.arrive.release;" ::: "memory");
#endif
}

__device__ __forceinline__ void ClusterWait() {
  asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
}

}  // namespace glm
