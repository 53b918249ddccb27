#include "threads.h"

#include <xmmintrin.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "guards.h"

// Saves the x86-64 callee-saved registers on this stack and resumes another. swapcontext() would
// cost a system call each time.
extern "C" void glm_switch_stack(void** save, void* resume);
asm(".text\n.globl glm_switch_stack\n.hidden glm_switch_stack\nglm_switch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

namespace glm::emulator {
namespace {

constexpr size_t kStackBytes = 64 * 1024;

struct Barrier {
  unsigned arrived = 0, generation = 0;
  int votes = 0, last_votes = 0;

  void ReleaseIfFull(unsigned members) {
    if (arrived == 0 || arrived < members) return;
    arrived = 0;
    last_votes = votes;
    votes = 0;
    ++generation;
  }
};

struct Meeting {
  Barrier barrier;
  alignas(16) unsigned char posts[2][32][kPostBytes];
};

struct Warp {
  unsigned live = 0;
  std::map<unsigned, Meeting> by_mask;
};

struct Block {
  unsigned live = 0;
  Barrier barrier, named[16];
  char* shared;
};

struct Copy {
  void* to;
  const void* from;
  size_t size, group;
};

struct Thread {
  Place place;
  Warp* warp;
  Block* block;
  void* stack_pointer;
  bool done = false;
  const Barrier* waits_at = nullptr;
  unsigned generation = 0;
  std::vector<Copy> copies;
  size_t groups = 0;

  const std::function<bool()>* ready = nullptr;

  bool Runnable() const {
    return !done && (!waits_at || waits_at->generation != generation) && (!ready || (*ready)());
  }
};

struct Cluster {
  const std::function<void()>* kernel;
  std::vector<Block> blocks;
  unsigned live = 0;
  Barrier barrier;
  Thread* running;
  void* scheduler;
  size_t round = 0;
};

thread_local Cluster* cluster;

Thread& Me() { return *cluster->running; }

void Arrive(Barrier& barrier, unsigned members) {
  Thread& me = Me();
  me.waits_at = &barrier;
  me.generation = barrier.generation;
  ++barrier.arrived;
  barrier.ReleaseIfFull(members);
  glm_switch_stack(&me.stack_pointer, cluster->scheduler);
}

void ThreadMain() {
  (*cluster->kernel)();
  Thread& me = Me();
  me.done = true;
  me.warp->live &= ~(1u << me.place.lane);
  for (auto& [mask, meeting] : me.warp->by_mask) {
    meeting.barrier.ReleaseIfFull(__builtin_popcount(mask & me.warp->live));
  }
  me.block->barrier.ReleaseIfFull(--me.block->live);
  cluster->barrier.ReleaseIfFull(--cluster->live);
  glm_switch_stack(&me.stack_pointer, cluster->scheduler);
}

// XLA's threads flush subnormals to zero, and a GPU's BF16 arithmetic does not.
struct KeepSubnormals {
  const unsigned saved = _mm_getcsr();
  KeepSubnormals() { _mm_setcsr(saved & ~0x8040u); }
  ~KeepSubnormals() { _mm_setcsr(saved); }
};

bool RunCluster(Place place, const std::deque<GuardedMemory>& shared, size_t shared_bytes,
                char* stacks, const std::function<void()>& kernel) {
  const unsigned size = shared.size();
  const dim3 shape = place.block_size;
  const unsigned per_block = shape.x * shape.y * shape.z, warps_per_block = (per_block + 31) / 32;
  Cluster state{&kernel, std::vector<Block>(size), size * per_block};
  std::vector<Warp> warps(size * warps_per_block);
  std::vector<Thread> threads(size * per_block);
  for (unsigned rank = 0; rank < size; ++rank, ++place.block_index.x) {
    Block& block = state.blocks[rank];
    block.live = per_block;
    block.shared = shared[rank].data();
    std::memset(block.shared, ~0, shared_bytes);  // NaN in every type
    for (unsigned i = 0; i < per_block; ++i) {
      Thread& thread = threads[rank * per_block + i];
      place.thread_index = {i % shape.x, i / shape.x % shape.y, i / shape.x / shape.y};
      place.lane = i % 32;
      place.cluster_rank = rank;
      thread.place = place;
      thread.block = &block;
      thread.warp = &warps[rank * warps_per_block + i / 32];
      thread.warp->live |= 1u << place.lane;
      void** top = reinterpret_cast<void**>(stacks + (rank * per_block + i + 1) * kStackBytes);
      top[-2] = reinterpret_cast<void*>(ThreadMain);
      thread.stack_pointer = top - 8;
    }
  }
  cluster = &state;
  while (state.live > 0) {
    bool progress = false;
    ++state.round;
    for (size_t first = 0; first < threads.size(); first += 32) {
      for (bool ran = true; ran; progress |= ran) {
        ran = false;
        for (size_t i = first; i < first + 32 && i < threads.size(); ++i) {
          if (!threads[i].Runnable()) continue;
          state.running = &threads[i];
          glm_switch_stack(&state.scheduler, threads[i].stack_pointer);
          ran = true;
        }
      }
    }
    if (!progress) return false;
  }
  return true;
}

}  // namespace

bool RunGrid(dim3 grid, dim3 block, size_t shared_bytes, unsigned cluster_size,
             const std::function<void()>& kernel) {
  const KeepSubnormals keep;
  const size_t threads = size_t(cluster_size) * block.x * block.y * block.z;
  std::unique_ptr<char[]> stacks(new char[threads * kStackBytes]);
  std::deque<GuardedMemory> shared;
  while (shared.size() < cluster_size) shared.emplace_back(shared_bytes);
  for (unsigned z = 0; z < grid.z; ++z) {
    for (unsigned y = 0; y < grid.y; ++y) {
      for (unsigned x = 0; x < grid.x; x += cluster_size) {
        const Place place{{}, {x, y, z}, block, grid};
        if (!RunCluster(place, shared, shared_bytes, stacks.get(), kernel)) return false;
      }
    }
  }
  return true;
}

const Place& Here() { return Me().place; }

char* DynamicShared(unsigned rank) { return cluster->blocks.at(rank).shared; }

int SyncBlock(bool vote) {
  Block& block = *Me().block;
  block.barrier.votes += vote;
  Arrive(block.barrier, block.live);
  return block.barrier.last_votes;
}

void SyncCluster() { Arrive(cluster->barrier, cluster->live); }

void SyncWarp(unsigned mask) { Post(mask, &mask, sizeof mask); }

int NamedBarrierSync(unsigned id, unsigned threads, bool vote) {
  auto& barrier = Me().block->named[id];
  barrier.votes += vote;
  Arrive(barrier, threads);
  return barrier.last_votes;
}

void WaitUntil(const std::function<bool()>& ready) {
  Thread& me = Me();
  me.ready = &ready;
  glm_switch_stack(&me.stack_pointer, cluster->scheduler);
  me.ready = nullptr;
}

void Yield() {
  WaitUntil([round = cluster->round] { return cluster->round != round; });
}

Posts Post(unsigned mask, const void* bytes, size_t size) {
  Warp& warp = *Me().warp;
  Meeting& meeting = warp.by_mask[mask];
  auto* posts = meeting.posts[meeting.barrier.generation % 2];
  std::memcpy(posts[Here().lane], bytes, size);
  Arrive(meeting.barrier, __builtin_popcount(mask & warp.live));
  return posts;
}

unsigned LiveLanes() { return Me().warp->live; }

void QueueCopy(void* to, const void* from, size_t size, bool valid) {
  if (uintptr_t(to) % size || (valid && uintptr_t(from) % size)) std::abort();
  Me().copies.push_back({to, valid ? from : nullptr, size, Me().groups});
}

void CommitCopies() { ++Me().groups; }

void FinishCopies(size_t pending_groups) {
  Thread& me = Me();
  auto copy = me.copies.begin();
  for (; copy != me.copies.end() && copy->group + pending_groups < me.groups; ++copy) {
    if (copy->from) {
      std::memcpy(copy->to, copy->from, copy->size);
    } else {
      std::memset(copy->to, 0, copy->size);
    }
  }
  me.copies.erase(me.copies.begin(), copy);
}

}  // namespace glm::emulator
