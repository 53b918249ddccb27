// Makes a kernel crash where it leaves its buffers. XLA packs many buffers into one allocation, so
// on a GPU not even compute-sanitizer sees an access that lands in a neighbour.
#pragma once

#include <cstddef>

#include "xla/ffi/api/c_api.h"

namespace glm::emulator {

// Memory that ends at an inaccessible page, or up to 15 bytes before it. It starts as all ones,
// which is NaN or -1. So does the rest of its pages, and the destructor aborts if that has changed.
class GuardedMemory {
 public:
  explicit GuardedMemory(size_t size);
  GuardedMemory(const GuardedMemory&) = delete;
  ~GuardedMemory();

  char* data() const { return data_; }
  void MakeReadOnly();

 private:
  const size_t size_, page_bytes_;
  char *pages_, *data_;
};

// Runs the handler on guarded copies of its buffers. Operands that are no results are read-only.
XLA_FFI_Error* RunGuarded(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame);

template <XLA_FFI_Handler* kHandler>
XLA_FFI_Error* Guarded(XLA_FFI_CallFrame* frame) {
  return RunGuarded(kHandler, frame);
}

}  // namespace glm::emulator
