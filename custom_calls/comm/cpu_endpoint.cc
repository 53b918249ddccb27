#include "comm/cpu_endpoint.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <random>
#include <system_error>
#include <thread>

namespace glm::exchange {
namespace {

// Lets an all-gather on a narrow model finish in few rounds.
constexpr size_t kLeastCapacity = 256 << 10;

std::string UniqueName() {
  std::random_device random;
  return "/glm-jax-" + std::to_string(getpid()) + "-" + std::to_string(random()) +
         std::to_string(random());
}

[[noreturn]] void ThrowSystemError(int code, const std::string& what) {
  throw std::system_error(code, std::generic_category(), what);
}

void Ring(std::atomic<uint32_t>& doorbell) {
  doorbell.fetch_add(1);
  syscall(SYS_futex, &doorbell, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

void SleepWhileEqual(std::atomic<uint32_t>& doorbell, uint32_t seen, double seconds) {
  const timespec limit = {time_t(seconds), long((seconds - time_t(seconds)) * 1e9)};
  syscall(SYS_futex, &doorbell, FUTEX_WAIT, seen, &limit, nullptr, 0);
}

const bool registered = [] {
  EndpointFactories()["cpu"] = [](const EndpointOptions& options) {
    return std::make_shared<CpuEndpoint>(options);
  };
  return true;
}();

}  // namespace

CpuEndpoint::CpuEndpoint(const EndpointOptions& options)
    : Endpoint(options),
      capacity_(std::max(kLeastCapacity, sizeof(float) * kMaxTokens * options.hidden)),
      name_(UniqueName()) {
  const int descriptor = shm_open(name_.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
  if (descriptor < 0) ThrowSystemError(errno, "creating shared memory in /dev/shm");
  try {
    // Reserved now, because touching a page that a full /dev/shm cannot supply is a bus error.
    if (const int code = posix_fallocate(descriptor, 0, SegmentBytes())) {
      close(descriptor);
      ThrowSystemError(code, "reserving " + std::to_string(SegmentBytes()) + " bytes in /dev/shm");
    }
    own_ = Map(descriptor);
  } catch (...) {
    shm_unlink(name_.c_str());
    throw;
  }
}

CpuEndpoint::~CpuEndpoint() {
  shm_unlink(name_.c_str());
  for (Header* mapping : mappings_) munmap(mapping, SegmentBytes());
}

CpuEndpoint::Header* CpuEndpoint::Map(int descriptor) {
  void* memory = mmap(nullptr, SegmentBytes(), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  const int code = errno;
  close(descriptor);
  if (memory == MAP_FAILED) ThrowSystemError(code, "mapping shared memory");
  return mappings_.emplace_back(static_cast<Header*>(memory));
}

void CpuEndpoint::Connect(const std::vector<std::string>& addresses) {
  for (int rank = 0; rank < options().ranks; ++rank) {
    if (rank == options().rank || options().loopback) {
      segments_.push_back(own_);
      continue;
    }
    const int descriptor = shm_open(addresses.at(rank).c_str(), O_RDWR, 0);
    if (descriptor < 0) {
      ThrowSystemError(errno, "opening the shared memory of rank " + std::to_string(rank));
    }
    segments_.push_back(Map(descriptor));
  }
}

// With the name gone, the segment ends with its last process, however that ends.
void CpuEndpoint::Seal() { shm_unlink(name_.c_str()); }

uint32_t CpuEndpoint::Failure() const { return own_->failure.load(); }

void CpuEndpoint::Stop() {
  Fail(own_, kStopped);
  std::lock_guard lock(mutex_);
  stopped_ = true;
  changed_.notify_one();
}

// The mappings go with the last owner, which may be a job that is still running.
void CpuEndpoint::Release() { Seal(); }

void CpuEndpoint::Enqueue(std::function<void()> job) {
  std::lock_guard lock(mutex_);
  jobs_.push_back(std::move(job));
  if (!std::exchange(has_thread_, true)) {
    std::thread([self = shared_from_this()] { self->RunJobs(); }).detach();
  }
  changed_.notify_one();
}

void CpuEndpoint::RunJobs() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopped_ || !jobs_.empty(); });
    if (jobs_.empty()) break;
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
    lock.lock();
  }
  has_thread_ = false;
}

void* CpuEndpoint::Buffer(int rank, uint32_t round) const {
  return reinterpret_cast<char*>(segments_[rank]) + kHeaderBytes + round % 2 * capacity_;
}

uint32_t CpuEndpoint::MissingRanks() const {
  uint32_t missing = 0;
  for (int rank = 0; rank < options().ranks; ++rank) {
    const Header& peer = *segments_[rank];
    const bool arrived = int32_t(peer.published.load() - round_) >= 0 &&
                         peer.kinds[round_ % 2].load() == own_->kinds[round_ % 2].load();
    if (!arrived) missing |= 1u << rank;
  }
  return missing;
}

void CpuEndpoint::Fail(Header* rank, uint32_t failure) {
  uint32_t healthy = 0;
  rank->failure.compare_exchange_strong(healthy, failure);
  Ring(rank->doorbell);
}

bool CpuEndpoint::Exchange(uint32_t kind) {
  if (Failure()) return false;
  own_->kinds[++round_ % 2].store(kind);
  own_->published.store(round_);
  // Only the last rank to arrive has anything to tell the others.
  if (!MissingRanks()) {
    for (Header* peer : segments_) {
      if (peer != own_) Ring(peer->doorbell);
    }
    return true;
  }
  const auto start = std::chrono::steady_clock::now();
  while (true) {
    const uint32_t seen = own_->doorbell.load();
    const uint32_t missing = MissingRanks();
    if (!missing) return true;
    if (Failure()) return false;
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
    const double factor = __builtin_popcount(missing) > 1 ? kTimeoutFactorForSeveral : 1;
    const double left = factor * options().timeout_seconds - waited.count();
    if (left <= 0) {
      for (Header* peer : segments_) Fail(peer, missing | options().rank << kWaitingRankShift);
      return false;
    }
    // Nobody rings while a rank is missing, so look again in time: fewer may be missing by then.
    SleepWhileEqual(own_->doorbell, seen, std::min(left, options().timeout_seconds / 8));
  }
}

}  // namespace glm::exchange
