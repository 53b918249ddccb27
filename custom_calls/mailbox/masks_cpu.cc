// The host's store that publishes a box, and the CPU handler that waits for it.
#include <pybind11/pybind11.h>

#include <chrono>
#include <cstring>
#include <thread>

#include "common/registry.h"
#include "mailbox/masks.h"
#include "xla/ffi/api/ffi.h"

namespace glm::masks {
namespace {

namespace ffi = xla::ffi;

ffi::Error Receive(ffi::Buffer<ffi::S32> words, ffi::AnyBuffer, ffi::ResultBuffer<ffi::S32> masks) {
  if (words.size_bytes() < sizeof(Order)) return ffi::Error::InvalidArgument("no order for masks");
  Order order;
  std::memcpy(&order, words.typed_data(), sizeof(Order));
  if (order.ticket == 0) return ffi::Error::Success();
  Box* box = reinterpret_cast<Box*>(uint64_t(order.box_high) << 32 | order.box_low);
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::milliseconds(box->timeout_ms);
  for (uint32_t seen; (seen = __atomic_load_n(&box->ticket, __ATOMIC_ACQUIRE)) != order.ticket;) {
    if (seen == kClosed || Clock::now() > deadline) {
      __atomic_store_n(&box->late, 1, __ATOMIC_RELEASE);
      break;
    }
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  std::memcpy(masks->typed_data(), box + 1, masks->size_bytes());
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kReceiveMasks, Receive,
                       ffi::Ffi::Bind()
                           .Arg<ffi::Buffer<ffi::S32>>()
                           .Arg<ffi::AnyBuffer>()
                           .Ret<ffi::Buffer<ffi::S32>>());
GLM_REGISTER_CPU_HANDLER(kReceiveTarget, kReceiveMasks);

// Python has no fence, and on an Arm host a plain store could overtake the masks.
void Publish(uintptr_t box, uint32_t ticket) {
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
  __atomic_store_n(&reinterpret_cast<Box*>(box)->ticket, ticket, __ATOMIC_RELEASE);
}

void BindPublish(pybind11::module_& module) { module.def("publish_masks", &Publish); }
GLM_REGISTER_BINDINGS(BindPublish);

}  // namespace
}  // namespace glm::masks
