// Shows a handler one layer of each stacked buffer, so that no handler or kernel knows of stacks.
//
// A call on stacks has the attribute "~layers": for each operand, then each result, the layer to
// use, or -1 for a plain buffer. ops/custom_call.py adds it.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "common/call_frame.h"

namespace glm {

template <XLA_FFI_Handler* kHandler>
XLA_FFI_Error* WithLayerViews(XLA_FFI_CallFrame* frame) {
  // Attributes are sorted by name, so this one is the last.
  const int64_t last = frame->attrs.size - 1;
  if (last < 0 ||
      std::string_view(frame->attrs.names[last]->ptr, frame->attrs.names[last]->len) != "~layers") {
    return kHandler(frame);
  }
  const auto* layers =
      static_cast<const int32_t*>(static_cast<XLA_FFI_Array*>(frame->attrs.attrs[last])->data);
  std::vector<XLA_FFI_Buffer> views = BuffersOf(*frame);
  for (size_t i = 0; i < views.size(); ++i) {
    if (layers[i] < 0) continue;
    XLA_FFI_Buffer& view = views[i];
    --view.rank, ++view.dims;
    view.data = static_cast<char*>(view.data) + layers[i] * xla::ffi::AnyBuffer(&view).size_bytes();
  }
  return CallWith(kHandler, frame, views, last);
}

}  // namespace glm
