// A rank's inbox on its GPU, and its mappings of the peers' inboxes: by CUDA IPC between processes,
// and by peer access within one.
#pragma once

#include <cuda_runtime_api.h>

#include "comm/endpoint.h"
#include "comm/peers.h"

namespace glm::exchange {

class CudaEndpoint final : public Endpoint {
 public:
  explicit CudaEndpoint(const EndpointOptions& options);

  std::string Address() const override;
  void Connect(const std::vector<std::string>& addresses) override;
  uint32_t Failure() const override;
  void Stop() override;
  void Release() override;

  const Peers& peers() const { return peers_; }
  // The least among the ranks, so that all choose the same geometry.
  int sm_count() const { return sm_count_; }

 private:
  void Allocate();
  char* Reach(const std::string& address, int rank);
  size_t LaneBytes() const { return sizeof(Lane) + size_t(2) * kMaxTokens * peers_.slot_bytes; }
  Lane* LaneOf(char* inbox, int link) const {
    return reinterpret_cast<Lane*>(inbox + (link - 1) * LaneBytes());
  }

  Peers peers_ = {};
  int sm_count_ = 0;
  char* inbox_ = nullptr;
  // Freed only for its side effect, in Stop().
  void* drain_ = nullptr;
  cudaStream_t stream_ = nullptr;
  std::vector<void*> ipc_mappings_;
  std::mutex closing_;
};

}  // namespace glm::exchange
