// Handlers and Python bindings add themselves to the module from their own files.
#pragma once

#include <vector>

#include "common/layer_views.h"

#ifdef GLM_EMULATED
#include "guards.h"
#endif

namespace pybind11 {
class module_;
}

namespace glm {

struct Handler {
  const char* name;
  const char* platform;
  XLA_FFI_Handler* execute;
};
using Binder = void (*)(pybind11::module_&);

template <typename Entry>
std::vector<Entry>& Registry() {
  static std::vector<Entry> entries;
  return entries;
}

template <typename Entry>
bool Register(Entry entry) {
  Registry<Entry>().push_back(entry);
  return true;
}

#ifdef GLM_EMULATED
inline constexpr const char* kCudaPlatform = "cpu";
template <XLA_FFI_Handler* kHandler>
inline constexpr XLA_FFI_Handler* kCudaEntry = WithLayerViews<emulator::Guarded<kHandler>>;
#else
inline constexpr const char* kCudaPlatform = "CUDA";
template <XLA_FFI_Handler* kHandler>
inline constexpr XLA_FFI_Handler* kCudaEntry = WithLayerViews<kHandler>;
#endif

}  // namespace glm

#define GLM_REGISTER_CPU_HANDLER(name, symbol) \
  static const bool registered_##symbol =      \
      ::glm::Register(::glm::Handler{name, "cpu", ::glm::WithLayerViews<symbol>})
#define GLM_REGISTER_CUDA_HANDLER(name, symbol) \
  static const bool registered_##symbol =       \
      ::glm::Register(::glm::Handler{name, ::glm::kCudaPlatform, ::glm::kCudaEntry<symbol>})
// `function` is a `void(pybind11::module_&)` that defines classes or functions on the module.
#define GLM_REGISTER_BINDINGS(function) \
  static const bool registered_##function = ::glm::Register<::glm::Binder>(function)
