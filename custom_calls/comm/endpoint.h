// One rank's end of a workspace, and the table in which handlers find it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace glm::exchange {

inline constexpr int kMaxRanks = 8;
inline constexpr int kMaxTokens = 128;
inline constexpr int kMaxHidden = 24576;

// A failure is one word, so that a single store reports it: a bit for each missing rank, and above
// those the rank that gave up. Zero means healthy.
inline constexpr uint32_t kMissingRanksMask = 0xff;
inline constexpr int kWaitingRankShift = 8;
inline constexpr uint32_t kStopped = 1u << 16;

// A rank that skipped a call waits for all its peers, while each of them waits for it alone. So one
// that misses several ranks holds out this much longer, and the others get to name the culprit.
inline constexpr float kTimeoutFactorForSeveral = 1.5f;

struct EndpointOptions {
  // The CUDA ordinal, or on CPU the position in the mesh.
  int device = 0;
  int rank = 0;
  int ranks = 1;
  int hidden = 0;
  double timeout_seconds = 0;
  // Rank 0 alone, receiving its own data in the name of each other rank.
  bool loopback = false;
};

// Set-up methods throw std::runtime_error.
class Endpoint {
 public:
  explicit Endpoint(const EndpointOptions& options) : options_(options) {}
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  virtual ~Endpoint() = default;

  const EndpointOptions& options() const { return options_; }

  // Opaque bytes with which a peer on this host reaches this rank's memory.
  virtual std::string Address() const = 0;
  // Takes every rank's address, or only its own when looped back.
  virtual void Connect(const std::vector<std::string>& addresses) = 0;
  // Every rank has connected.
  virtual void Seal() {}
  virtual uint32_t Failure() const = 0;
  // Makes waiting and later calls give up.
  virtual void Stop() = 0;
  // Frees the memory, once every endpoint of the group in this process has stopped.
  virtual void Release() = 0;

 private:
  const EndpointOptions options_;
};

using EndpointFactory = std::function<std::shared_ptr<Endpoint>(const EndpointOptions&)>;

// By platform. The CUDA one is absent from a build without nvcc.
inline std::map<std::string, EndpointFactory>& EndpointFactories() {
  static std::map<std::string, EndpointFactory> factories;
  return factories;
}

// Keyed by device as well as by workspace: in one process, all ranks run the same program.
class EndpointTable {
 public:
  // Never destroyed, because XLA's threads may outlive static destructors.
  static EndpointTable& Get() {
    static auto* table = new EndpointTable;
    return *table;
  }

  void Add(int64_t workspace, std::shared_ptr<Endpoint> endpoint) {
    std::lock_guard lock(mutex_);
    const int device = endpoint->options().device;
    endpoints_[{workspace, device}] = std::move(endpoint);
  }

  void Remove(const Endpoint* endpoint) {
    std::lock_guard lock(mutex_);
    for (auto entry = endpoints_.begin(); entry != endpoints_.end();) {
      entry = entry->second.get() == endpoint ? endpoints_.erase(entry) : std::next(entry);
    }
  }

  template <typename Kind>
  std::shared_ptr<Kind> Find(int64_t workspace, int device) {
    std::lock_guard lock(mutex_);
    auto entry = endpoints_.find({workspace, device});
    return entry == endpoints_.end() ? nullptr : std::dynamic_pointer_cast<Kind>(entry->second);
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<int64_t, int>, std::shared_ptr<Endpoint>> endpoints_;
};

}  // namespace glm::exchange
