// The Python module: it hands out whatever registered itself.
#include <pybind11/pybind11.h>

#include "common/registry.h"

namespace py = pybind11;

PYBIND11_MODULE(_native, module) {
#if defined(GLM_WITH_CUDA) || defined(GLM_EMULATED)
  module.attr("has_cuda") = true;
#else
  module.attr("has_cuda") = false;
#endif
#ifdef GLM_EMULATED
  module.attr("is_emulated") = true;
#else
  module.attr("is_emulated") = false;
#endif

  module.def("handlers", [] {
    py::list handlers;
    for (const glm::Handler& handler : glm::Registry<glm::Handler>()) {
      handlers.append(py::make_tuple(handler.name, handler.platform,
                                     py::capsule(reinterpret_cast<void*>(handler.execute))));
    }
    return handlers;
  });
  for (glm::Binder bind : glm::Registry<glm::Binder>()) bind(module);
}
