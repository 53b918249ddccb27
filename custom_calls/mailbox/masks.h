// Host memory in which a step that is already running finds its token masks.
// ops/mask_mailbox.py is the other end.
#pragma once

#include <cstdint>

namespace glm::masks {

inline constexpr const char* kReceiveTarget = "glm_receive_masks";
// As a box's ticket, this ends every wait.
inline constexpr uint32_t kClosed = 0xffffffff;

// The head of a box. Its masks follow it.
struct alignas(128) Box {
  // Written by the host after the masks, with release order.
  uint32_t ticket;
  // Set by a step that gave up.
  uint32_t late;
  uint32_t timeout_ms;
};

// What a step is told. The address is data, so that programs do not differ between processes.
struct Order {
  // 0 when the step has no masks.
  uint32_t ticket;
  uint32_t box_low, box_high;
};

}  // namespace glm::masks
