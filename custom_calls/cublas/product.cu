// The library is the one that jax brings for XLA. It is looked up at run time, so that the module
// neither links it nor needs its headers.
#include "cublas/product.h"

#include <dlfcn.h>

#include <map>
#include <memory>
#include <mutex>

namespace glm {
namespace {

// From cublasLt.h.
constexpr int kFloat = 0, kBf16 = 14, kComputeInFloat = 68, kTransposeFirst = 3, kTransposed = 1;
constexpr int kNotInitialized = 1;

void* Library() {
  static void* const library = []() -> void* {
    for (const int flags : {RTLD_NOLOAD, 0}) {
      for (const char* name : {"libcublasLt.so.13", "libcublasLt.so.12"}) {
        if (void* found = dlopen(name, RTLD_LAZY | flags)) return found;
      }
    }
    return nullptr;
  }();
  return library;
}

// Returns a cublasStatus_t. Arguments must have the types that the function declares.
template <typename... Args>
int Call(const char* name, Args... args) {
  const auto function = reinterpret_cast<int (*)(Args...)>(dlsym(Library(), name));
  return function ? function(args...) : kNotInitialized;
}

// The current device's, or null.
void* Handle() {
  static std::mutex mutex;
  static std::map<int, void*> handles;
  int device = 0;
  cudaGetDevice(&device);
  const std::lock_guard lock(mutex);
  if (!handles[device]) Call("cublasLtCreate", &handles[device]);
  return handles[device];
}

// Null where it could not be made, which the product then reports.
using Descriptor = std::unique_ptr<void, void (*)(void*)>;

// cuBLAS takes our rows as its columns.
Descriptor Layout(uint64_t rows, uint64_t columns, int64_t stride) {
  void* layout = nullptr;
  Call("cublasLtMatrixLayoutCreate", &layout, kBf16, columns, rows, stride);
  return {layout, [](void* made) { Call("cublasLtMatrixLayoutDestroy", made); }};
}

Descriptor Operation() {
  void* operation = nullptr;
  Call("cublasLtMatmulDescCreate", &operation, kComputeInFloat, kFloat);
  Call("cublasLtMatmulDescSetAttribute", operation, kTransposeFirst, &kTransposed, sizeof(int));
  return {operation, [](void* made) { Call("cublasLtMatmulDescDestroy", made); }};
}

}  // namespace

ffi::Error LaunchCublas(const LinearArgs& args, ffi::AnyBuffer workspace, cudaStream_t stream) {
  GLM_REQUIRE(!args.fp8_rows && args.output == LinearOutput::kBf16, "cuBLASLt is given only BF16");
  if (!Library()) {
    return ffi::Error::Internal("cannot load libcublasLt.so, which jax's CUDA extras install");
  }
  const Descriptor w = Layout(args.n, args.k, args.k), out = Layout(args.tokens, args.n, args.n);
  const Descriptor x = Layout(args.tokens, args.k, args.x_stride), operation = Operation();
  const float one = 1, zero = 0;
  const void* const best_algorithm = nullptr;
  const int status = Call("cublasLtMatmul", Handle(), operation.get(), &one, args.w, w.get(),
                          args.x, x.get(), &zero, args.out, out.get(), args.out, out.get(),
                          best_algorithm, workspace.untyped_data(), workspace.size_bytes(), stream);
  if (!status) return ffi::Error::Success();
  return ffi::Error::Internal("cublasLtMatmul failed with status " + std::to_string(status));
}

}  // namespace glm
