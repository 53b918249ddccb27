// Pins host memory, and copies between it and a GPU on a stream that no kernel waits for.
#include <cuda_runtime_api.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "common/registry.h"

namespace glm {
namespace {

namespace py = pybind11;

void Check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next kernel launch would report it as its own.
  throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(status));
}

void PinHostMemory(int device, uintptr_t address, size_t bytes) {
  Check(cudaSetDevice(device), "cudaSetDevice");
  Check(cudaHostRegister(reinterpret_cast<void*>(address), bytes, cudaHostRegisterPortable),
        "cudaHostRegister");
}

void UnpinHostMemory(int device, uintptr_t address) {
  Check(cudaSetDevice(device), "cudaSetDevice");
  Check(cudaHostUnregister(reinterpret_cast<void*>(address)), "cudaHostUnregister");
}

class CopyStream {
 public:
  // Destination, source, bytes.
  using Copy = std::tuple<uintptr_t, uintptr_t, size_t>;

  explicit CopyStream(int device) : device_(device) {
    Check(cudaSetDevice(device), "cudaSetDevice");
    Check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreate");
  }
  CopyStream(const CopyStream&) = delete;
  ~CopyStream() { cudaStreamDestroy(stream_); }

  void Enqueue(const std::vector<Copy>& copies) {
    Check(cudaSetDevice(device_), "cudaSetDevice");
    for (const auto& [to, from, bytes] : copies) {
      Check(cudaMemcpyAsync(reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), bytes,
                            cudaMemcpyDefault, stream_),
            "cudaMemcpyAsync");
    }
  }

  void Wait() { Check(cudaStreamSynchronize(stream_), "cudaStreamSynchronize"); }

 private:
  int device_;
  cudaStream_t stream_;
};

void BindHostCopies(py::module_& module) {
  const auto without_gil = py::call_guard<py::gil_scoped_release>();
  module.def("pin_host_memory", &PinHostMemory, without_gil);
  module.def("unpin_host_memory", &UnpinHostMemory, without_gil);
  py::class_<CopyStream>(module, "CopyStream")
      .def(py::init<int>())
      .def("enqueue", &CopyStream::Enqueue, without_gil)
      .def("wait", &CopyStream::Wait, without_gil);
}

GLM_REGISTER_BINDINGS(BindHostCopies);

}  // namespace
}  // namespace glm
