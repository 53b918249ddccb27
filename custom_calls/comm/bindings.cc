// Hands endpoints to Python, where ops/workspace.py connects them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <stdexcept>

#include "comm/endpoint.h"
#include "common/registry.h"

namespace glm::exchange {
namespace {

namespace py = pybind11;

std::shared_ptr<Endpoint> MakeEndpoint(const std::string& platform, int device, int rank, int ranks,
                                       int hidden, double timeout, bool loopback) {
  auto factory = EndpointFactories().find(platform);
  if (factory == EndpointFactories().end()) {
    throw std::runtime_error("this build has no exchange for " + platform);
  }
  if (rank < 0 || rank >= ranks || ranks > kMaxRanks || hidden <= 0 || hidden > kMaxHidden) {
    throw std::runtime_error("the rank count or the hidden size is out of range");
  }
  return factory->second({device, rank, ranks, hidden, timeout, loopback});
}

void Connect(const std::shared_ptr<Endpoint>& endpoint, int64_t workspace,
             const std::vector<std::string>& addresses) {
  endpoint->Connect(addresses);
  EndpointTable::Get().Add(workspace, endpoint);
}

void Stop(Endpoint& endpoint) {
  EndpointTable::Get().Remove(&endpoint);
  endpoint.Stop();
}

// The rank that gave up, and the ranks that it missed.
std::optional<std::pair<int, std::vector<int>>> DescribeFailure(const Endpoint& endpoint) {
  const uint32_t failure = endpoint.Failure();
  if (!(failure & kMissingRanksMask)) return std::nullopt;
  std::vector<int> missing;
  for (int rank = 0; rank < kMaxRanks; ++rank) {
    if (failure >> rank & 1) missing.push_back(rank);
  }
  return std::pair(int(failure >> kWaitingRankShift) % kMaxRanks, missing);
}

void BindEndpoints(py::module_& module) {
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  py::class_<Endpoint, std::shared_ptr<Endpoint>>(module, "Endpoint")
      .def("address", [](const Endpoint& endpoint) { return py::bytes(endpoint.Address()); })
      .def("connect", &Connect, WithoutGil())
      .def("seal", &Endpoint::Seal)
      .def("failure", &DescribeFailure)
      .def("stop", &Stop, WithoutGil())
      .def("release", &Endpoint::Release, WithoutGil());
  module.def("make_endpoint", &MakeEndpoint, py::arg("platform"), py::arg("device"),
             py::arg("rank"), py::arg("ranks"), py::arg("hidden"), py::arg("timeout"),
             py::arg("loopback"), WithoutGil());
}

GLM_REGISTER_BINDINGS(BindEndpoints);

}  // namespace
}  // namespace glm::exchange
