// For wrappers that show a handler other buffers than XLA gave.
#pragma once

#include <cstdint>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace glm {

// The operands, then the results.
inline std::vector<XLA_FFI_Buffer> BuffersOf(const XLA_FFI_CallFrame& frame) {
  std::vector<XLA_FFI_Buffer> buffers;
  buffers.reserve(frame.args.size + frame.rets.size);
  for (int64_t i = 0; i < frame.args.size; ++i)
    buffers.push_back(*static_cast<XLA_FFI_Buffer*>(frame.args.args[i]));
  for (int64_t i = 0; i < frame.rets.size; ++i)
    buffers.push_back(*static_cast<XLA_FFI_Buffer*>(frame.rets.rets[i]));
  return buffers;
}

// Calls `handler` with `buffers`, in the same order, and with the frame's first `attributes`.
inline XLA_FFI_Error* CallWith(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame,
                               std::vector<XLA_FFI_Buffer>& buffers, int64_t attributes) {
  std::vector<void*> pointers(buffers.size());
  for (size_t i = 0; i < buffers.size(); ++i) pointers[i] = &buffers[i];
  XLA_FFI_CallFrame changed = *frame;
  changed.args.args = pointers.data();
  changed.rets.rets = pointers.data() + frame->args.size;
  changed.attrs.size = attributes;
  XLA_FFI_Error* const error = handler(&changed);
  frame->future = changed.future;
  return error;
}

}  // namespace glm
