#include "guards.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "common/call_frame.h"

namespace glm::emulator {
namespace {

// On each side. It is wide, since a wrong row or expert is far away.
constexpr size_t kGuardBytes = 256 << 20;
constexpr size_t kAlignment = 16;
constexpr char kPoison = ~0;

size_t RoundUp(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

void Require(bool holds, const char* complaint) {
  if (holds) return;
  std::fprintf(stderr, "emulator: %s\n", complaint);
  std::abort();
}

bool IsPoison(const char* begin, const char* end) {
  return std::count(begin, end, kPoison) == end - begin;
}

size_t SizeOf(XLA_FFI_Buffer& buffer) { return xla::ffi::AnyBuffer(&buffer).size_bytes(); }

}  // namespace

GuardedMemory::GuardedMemory(size_t size) : size_(size), page_bytes_(RoundUp(size, getpagesize())) {
  void* const mapping =
      mmap(nullptr, page_bytes_ + 2 * kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Require(mapping != MAP_FAILED, "no address space for a guarded buffer");
  pages_ = static_cast<char*>(mapping) + kGuardBytes;
  data_ = pages_ + page_bytes_ - RoundUp(size, kAlignment);
  Require(mprotect(pages_, page_bytes_, PROT_READ | PROT_WRITE) == 0, "no memory for a buffer");
  std::memset(pages_, kPoison, page_bytes_);
}

GuardedMemory::~GuardedMemory() {
  Require(IsPoison(pages_, data_), "a kernel wrote before a buffer");
  Require(IsPoison(data_ + size_, pages_ + page_bytes_), "a kernel wrote past a buffer");
  munmap(pages_ - kGuardBytes, page_bytes_ + 2 * kGuardBytes);
}

void GuardedMemory::MakeReadOnly() {
  Require(mprotect(pages_, page_bytes_, PROT_READ) == 0, "cannot protect an operand");
}

XLA_FFI_Error* RunGuarded(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame) {
  const std::vector<XLA_FFI_Buffer> originals = BuffersOf(*frame);
  const int64_t operands = frame->args.size, count = originals.size();
  struct Copy : GuardedMemory {
    using GuardedMemory::GuardedMemory;
    bool is_result = false;
  };
  // By address and size, so that an operand that is updated in place shares its result's copy.
  std::map<std::pair<void*, size_t>, Copy> copies;
  std::vector<XLA_FFI_Buffer> views = originals;
  for (int64_t i = 0; i < count; ++i) {
    XLA_FFI_Buffer& view = views[i];
    const size_t size = SizeOf(view);
    Copy& copy = copies.try_emplace({view.data, size}, size).first->second;
    if (i < operands) std::memcpy(copy.data(), view.data, size);
    copy.is_result |= i >= operands;
    view.data = copy.data();
  }
  for (auto& [place, copy] : copies) {
    if (!copy.is_result) copy.MakeReadOnly();
  }
  XLA_FFI_Error* const error = CallWith(handler, frame, views, frame->attrs.size);
  for (int64_t i = operands; i < count; ++i) {
    std::memcpy(originals[i].data, views[i].data, SizeOf(views[i]));
  }
  return error;
}

}  // namespace glm::emulator
