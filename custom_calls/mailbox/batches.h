// A ring in host memory from which each step takes its batch. ops/batch_queue.py is the other end.
#pragma once

#include <cstdint>

namespace glm::batches {

inline constexpr const char* kTakeTarget = "glm_take_batch";

// The head of a ring. Its slots follow it.
struct alignas(128) Ring {
  // Counted by the device, once it has read a slot.
  uint32_t taken;
  uint32_t slots, slot_words;
};

}  // namespace glm::batches
