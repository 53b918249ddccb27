#!/usr/bin/env bash
# On an x86-64 machine: builds the module for GB200, whose host is aarch64, and runs the fused call
# with it under qemu-user, on four CPU devices of jaxlib's aarch64 wheel. No CUDA kernel runs.
#
#   check_aarch64.sh [FOLDER]     works in FOLDER (default: .build/aarch64)
#
# It needs pip, micromamba, and Debian's g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(realpath -m "${1:-.build/aarch64}")
for tool in aarch64-linux-gnu-g++ qemu-aarch64 micromamba; do
  command -v $tool >/dev/null || { echo "check_aarch64: $tool is not on the PATH" >&2 && exit 1; }
done

pip=("${PYTHON:-python3}" -m pip install --quiet --disable-pip-version-check --no-compile)
for_arm=(--only-binary=:all: --python-version 3.12 --platform=manylinux{2014,_2_27,_2_28}_aarch64)
if [[ ! -x $work/python ]]; then
  rm -rf "$work"/{conda,packages,tools,runtime}
  micromamba create --quiet --yes --prefix "$work/conda" --platform linux-aarch64 \
    --channel conda-forge python=3.12 >/dev/null
  "${pip[@]}" --target "$work/packages" "${for_arm[@]}" jax==0.10.2 jaxlib==0.10.2 pybind11
  # nvcc runs here, and the runtime that it links runs there.
  "${pip[@]}" --target "$work/tools" cmake ninja 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*'
  "${pip[@]}" --target "$work/runtime" "${for_arm[@]}" 'nvidia-cuda-runtime==13.0.*'
  cp "$work"/runtime/nvidia/cu13/lib/* "$work/tools/nvidia/cu13/lib"
  cat >"$work/python" <<WRAPPER
#!/bin/sh
PYTHONPATH="$work/packages" exec qemu-aarch64 -L /usr/aarch64-linux-gnu "$work/conda/bin/python3.12" -P "\$@"
WRAPPER
  chmod +x "$work/python"
fi

cmake=$work/tools/cmake/data/bin/cmake
CUDA_HOME=$work/tools/nvidia/cu13 "$cmake" -S . -B "$work/build" -G Ninja --log-level=WARNING \
  -DCMAKE_MAKE_PROGRAM="$work/tools/bin/ninja" -DCMAKE_BUILD_TYPE=Release \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CROSSCOMPILING_EMULATOR=env \
  -DCMAKE_{CXX,CUDA_HOST}_COMPILER=aarch64-linux-gnu-g++ \
  -DGLM_JAX_CUDA=ON -DGLM_JAX_CUDA_ARCHITECTURES=100f -DPython_EXECUTABLE="$work/python" \
  -DPython_INCLUDE_DIR="$work/conda/include/python3.12" \
  -Dpybind11_DIR="$work/packages/pybind11/share/cmake/pybind11"
"$cmake" --build "$work/build" --parallel "$(nproc)"
rm -rf "$work/packages/glm_jax"
cp -r glm_jax "$work/packages"
"$cmake" --install "$work/build" --prefix "$work/packages"

JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 "$work/python" - <<'PYTHON'
import platform

import jax
import numpy as np
from jax.sharding import Mesh

from glm_jax import Workspace
from glm_jax._src.ops import native
from glm_jax._src.tools.doctor.exchange_checks import ERROR_LIMIT, ExchangeChecks

assert platform.machine() == "aarch64" and native.has_cuda()
with Workspace(Mesh(np.array(jax.devices()), ("tp",)), "tp", 512) as workspace:
    checks = ExchangeChecks(workspace)
    accuracy, (calls, wrong) = checks.accuracy(), checks.stress(runs=8)
print(f"aarch64, {workspace.ranks} ranks: {accuracy}; {wrong} wrong values in {calls} calls")
assert accuracy.error <= ERROR_LIMIT and accuracy.ranks_agree and accuracy.gathers_exactly
assert not wrong
PYTHON
