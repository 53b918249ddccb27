// Runs several handlers as one custom call. ops/call_sequence.py joins them.
//
// Each attribute describes one, as a dictionary: its own "attributes", the places of its "operands"
// and "results" among this call's operands and then results, and its "target". A last field,
// "traced_in", is for profiles.

#include <string_view>
#include <vector>

#include "common/cuda_ffi.h"

namespace glm {
namespace {

// In the order of their names.
enum Field { kAttributes, kOperands, kResults, kTarget };

template <typename T>
const T& FieldOf(const XLA_FFI_Attrs& call, Field field) {
  return *static_cast<const T*>(call.attrs[field]);
}

std::vector<void*> BuffersAt(const XLA_FFI_CallFrame& frame, const XLA_FFI_Array& places) {
  std::vector<void*> buffers(places.size);
  for (size_t i = 0; i < places.size; ++i) {
    const int32_t place = static_cast<const int32_t*>(places.data)[i];
    buffers[i] =
        place < frame.args.size ? frame.args.args[place] : frame.rets.rets[place - frame.args.size];
  }
  return buffers;
}

XLA_FFI_Handler* Find(const XLA_FFI_ByteSpan& target) {
  for (const Handler& handler : Registry<Handler>()) {
    if (handler.name == std::string_view(target.ptr, target.len) &&
        handler.platform == std::string_view(kCudaPlatform)) {
      return handler.execute;
    }
  }
  return nullptr;
}

XLA_FFI_Error* RunCall(const XLA_FFI_CallFrame& whole, const XLA_FFI_Attrs& call) {
  XLA_FFI_Handler* const handler = Find(FieldOf<XLA_FFI_ByteSpan>(call, kTarget));
  if (!handler) {
    XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                       "glm_sequence: a handler is not in this build",
                                       XLA_FFI_Error_Code_NOT_FOUND};
    return whole.api->XLA_FFI_Error_Create(&error);
  }
  std::vector<void*> operands = BuffersAt(whole, FieldOf<XLA_FFI_Array>(call, kOperands));
  std::vector<void*> results = BuffersAt(whole, FieldOf<XLA_FFI_Array>(call, kResults));
  std::vector<XLA_FFI_ArgType> operand_types(operands.size(), XLA_FFI_ArgType_BUFFER);
  // Every result is a buffer, and no call has more than the whole.
  XLA_FFI_CallFrame frame = whole;
  frame.args.size = operands.size(), frame.args.args = operands.data();
  frame.args.types = operand_types.data();
  frame.rets.size = results.size(), frame.rets.rets = results.data();
  frame.attrs = FieldOf<XLA_FFI_Attrs>(call, kAttributes);
  return handler(&frame);
}

ffi::Error Nothing(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  return ffi::Error::Success();
}

// It answers XLA's questions about the handler, and checks the frame's version.
XLA_FFI_DEFINE_HANDLER(Describe, Nothing, ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_Error* Sequence(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Error* error = Describe(frame);
  for (int64_t i = 0; i < frame->attrs.size && !error; ++i) {
    follows_a_handler = i > 0;
    error = RunCall(*frame, *static_cast<const XLA_FFI_Attrs*>(frame->attrs.attrs[i]));
  }
  follows_a_handler = false;
  return error;
}

}  // namespace

GLM_REGISTER_CUDA_HANDLER("glm_sequence", Sequence);

}  // namespace glm
