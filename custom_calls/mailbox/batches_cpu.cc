// The CPU handler that takes the next batch of a ring.
#include <cstring>

#include "common/registry.h"
#include "mailbox/batches.h"
#include "xla/ffi/api/ffi.h"

namespace glm::batches {
namespace {

namespace ffi = xla::ffi;

ffi::Error Take(ffi::BufferR1<ffi::U32> address, ffi::ResultBufferR1<ffi::S32> batch) {
  auto* ring =
      reinterpret_cast<Ring*>(uint64_t(address.typed_data()[1]) << 32 | address.typed_data()[0]);
  const auto* slots = reinterpret_cast<const uint32_t*>(ring + 1);
  std::memcpy(batch->untyped_data(), slots + size_t(ring->taken % ring->slots) * ring->slot_words,
              batch->size_bytes());
  __atomic_store_n(&ring->taken, ring->taken + 1, __ATOMIC_RELEASE);
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(
    kTakeBatch, Take,
    ffi::Ffi::Bind().Arg<ffi::BufferR1<ffi::U32>>().Ret<ffi::BufferR1<ffi::S32>>());
GLM_REGISTER_CPU_HANDLER(kTakeTarget, kTakeBatch);

}  // namespace
}  // namespace glm::batches
