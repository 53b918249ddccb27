// The exchange between CPU ranks, which may be virtual devices or processes on one host.
//
// Each rank owns a shared-memory segment with two buffers and a count of the rounds that it has
// published. Round n uses buffer n % 2. A rank can start round n + 2 only after every peer has
// published n + 1, which each does only when it has finished reading n.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <deque>

#include "comm/endpoint.h"

namespace glm::exchange {

class CpuEndpoint final : public Endpoint, public std::enable_shared_from_this<CpuEndpoint> {
 public:
  explicit CpuEndpoint(const EndpointOptions& options);
  ~CpuEndpoint() override;

  std::string Address() const override { return name_; }
  void Connect(const std::vector<std::string>& addresses) override;
  void Seal() override;
  uint32_t Failure() const override;
  void Stop() override;
  void Release() override;

  // Runs `job` on this rank's own thread, after the jobs before it. XLA's threads must never wait
  // for a peer: the peer may need that very thread to get to its call.
  void Enqueue(std::function<void()> job);

  // The rest is for jobs. One round: fill Outbox(), call Exchange(), read Received().
  size_t capacity() const { return capacity_; }
  void* Outbox() const { return Buffer(options().rank, round_ + 1); }
  // Sleeps until every rank has published. False once the workspace has failed. `kind` tells calls
  // apart: a rank that is in a call of another kind has skipped this one, and counts as missing.
  bool Exchange(uint32_t kind);
  const void* Received(int rank) const { return Buffer(rank, round_); }

 private:
  struct Header {
    std::atomic<uint32_t> published;
    std::atomic<uint32_t> kinds[2];
    std::atomic<uint32_t> failure;
    // What this rank sleeps on. Whoever changes anything that it waits for adds one.
    std::atomic<uint32_t> doorbell;
  };
  static constexpr size_t kHeaderBytes = 128;

  size_t SegmentBytes() const { return kHeaderBytes + 2 * capacity_; }
  Header* Map(int descriptor);
  void* Buffer(int rank, uint32_t round) const;
  uint32_t MissingRanks() const;
  void Fail(Header* rank, uint32_t failure);
  void RunJobs();

  const size_t capacity_;
  const std::string name_;
  Header* own_ = nullptr;
  std::vector<Header*> segments_;  // By rank.
  std::vector<Header*> mappings_;
  uint32_t round_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  bool has_thread_ = false;
  bool stopped_ = false;
};

}  // namespace glm::exchange
