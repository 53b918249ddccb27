#include <algorithm>
#include <cstring>
#include <future>
#include <random>
#include <stdexcept>

#include "comm/cuda_endpoint.h"
#include "comm/kernels.h"

namespace glm::exchange {
namespace {

struct InboxAddress {
  uint64_t process;
  int device;
  char* pointer;
  // Kept, because only a peer in another process needs the handle to be valid.
  cudaError_t handle_status;
  cudaIpcMemHandle_t handle;
  int sm_count;
};

// Random, since processes in different containers may have the same pid.
uint64_t ProcessToken() {
  static const uint64_t token = uint64_t(std::random_device()()) << 32 | std::random_device()();
  return token;
}

void Require(cudaError_t status, const std::string& what) {
  if (status != cudaSuccess) throw std::runtime_error(what + ": " + cudaGetErrorString(status));
}

// On a thread of its own, so that the caller's current device is left as it is.
template <typename Work>
void OnDevice(int device, Work work) {
  std::async(std::launch::async, [&] {
    Require(cudaSetDevice(device), "selecting GPU " + std::to_string(device));
    work();
  }).get();
}

const bool registered = [] {
  EndpointFactories()["gpu"] = [](const EndpointOptions& options) {
    return std::make_shared<CudaEndpoint>(options);
  };
  return true;
}();

}  // namespace

CudaEndpoint::CudaEndpoint(const EndpointOptions& options) : Endpoint(options) {
  peers_.timeout_ns = options.timeout_seconds * 1e9;
  peers_.slot_bytes = options.hidden * sizeof(float);
  peers_.rank = options.rank;
  peers_.ranks = options.ranks;
  OnDevice(options.device, [this] { Allocate(); });
}

// Outside XLA's allocator, whose addresses are not stable enough to give to a peer.
void CudaEndpoint::Allocate() {
  Require(LoadAllReduceNormKernels(peers_.ranks), "loading the exchange kernels");
  Require(LoadAllGatherKernels(), "loading the exchange kernels");
  sm_count_ = SmCount();
  const size_t bytes = std::max<size_t>((peers_.ranks - 1) * LaneBytes(), 1);
  Require(cudaMalloc(&inbox_, bytes), "allocating " + std::to_string(bytes >> 20) + " MiB");
  Require(cudaMalloc(&peers_.control, sizeof(Control)), "allocating the control block");
  Require(cudaMalloc(&drain_, 1), "allocating the control block");
  Require(cudaHostAlloc(&peers_.reported_failure, sizeof(uint32_t), cudaHostAllocMapped),
          "allocating the failure word");
  *peers_.reported_failure = 0;

  Require(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
  static_assert(kEmptyWord == 0xffffffff);
  Require(cudaMemsetAsync(inbox_, 0xff, bytes, stream_), "emptying the inbox");
  for (int link = 1; link < peers_.ranks; ++link) {
    peers_.links[link].from = LaneOf(inbox_, link);
    Require(cudaMemsetAsync(LaneOf(inbox_, link), 0, sizeof(Lane), stream_), "emptying the inbox");
  }
  Require(cudaMemsetAsync(peers_.control, 0, sizeof(Control), stream_), "emptying the inbox");
  Require(cudaStreamSynchronize(stream_), "emptying the inbox");
}

std::string CudaEndpoint::Address() const {
  InboxAddress address = {ProcessToken(), options().device, inbox_};
  address.sm_count = sm_count_;
  OnDevice(options().device,
           [&] { address.handle_status = cudaIpcGetMemHandle(&address.handle, inbox_); });
  return std::string(reinterpret_cast<const char*>(&address), sizeof(address));
}

void CudaEndpoint::Connect(const std::vector<std::string>& addresses) {
  OnDevice(options().device, [&] {
    for (int link = 1; link < peers_.ranks; ++link) {
      const int rank = peers_.rank ^ link;
      char* inbox = options().loopback ? inbox_ : Reach(addresses.at(rank), rank);
      peers_.links[link].to = LaneOf(inbox, link);
    }
  });
}

char* CudaEndpoint::Reach(const std::string& bytes, int rank) {
  const std::string what = "reaching the GPU memory of rank " + std::to_string(rank);
  InboxAddress address;
  if (bytes.size() != sizeof(address)) throw std::runtime_error(what + ": it runs another build");
  std::memcpy(&address, bytes.data(), sizeof(address));
  sm_count_ = std::min(sm_count_, address.sm_count);
  if (address.process != ProcessToken()) {
    void* mapping = nullptr;
    Require(address.handle_status, what + " by CUDA IPC");
    Require(cudaIpcOpenMemHandle(&mapping, address.handle, cudaIpcMemLazyEnablePeerAccess),
            what + " by CUDA IPC");
    return static_cast<char*>(ipc_mappings_.emplace_back(mapping));
  }
  if (address.device != options().device) {
    const cudaError_t status = cudaDeviceEnablePeerAccess(address.device, 0);
    if (status != cudaErrorPeerAccessAlreadyEnabled) Require(status, what + " by peer access");
  }
  return address.pointer;
}

uint32_t CudaEndpoint::Failure() const {
  return *static_cast<volatile uint32_t*>(peers_.reported_failure);
}

// Closing ignores CUDA errors: it often follows one.
void CudaEndpoint::Stop() {
  std::lock_guard lock(closing_);
  if (!drain_) return;
  std::async(std::launch::async, [this] {
    cudaSetDevice(options().device);
    cudaMemcpyAsync(&peers_.control->failure, &kStopped, sizeof(kStopped), cudaMemcpyHostToDevice,
                    stream_);
    cudaStreamSynchronize(stream_);
    cudaStreamDestroy(stream_);
    // Waits for the kernels in flight. cudaDeviceSynchronize would too, but it breaks a graph that
    // another thread is capturing.
    cudaFree(std::exchange(drain_, nullptr));
  }).wait();
}

// The control block and the failure word stay. XLA may replay a graph without calling a handler,
// and the kernels must then still find kStopped, which keeps them away from the inboxes.
void CudaEndpoint::Release() {
  std::lock_guard lock(closing_);
  if (!inbox_) return;
  std::async(std::launch::async, [this] {
    cudaSetDevice(options().device);
    for (void* mapping : ipc_mappings_) cudaIpcCloseMemHandle(mapping);
    // Memory must outlive its mappings in other processes, so a shared inbox lasts until exit.
    if (ipc_mappings_.empty()) cudaFree(inbox_);
    inbox_ = nullptr;
  }).wait();
}

}  // namespace glm::exchange
