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

# On one core: across two, qemu lets a load-acquire pass a store-release, which Arm forbids, and a
# thread can then miss its wake-up.
core=$(awk -F'[\t,-]' '/^Cpus_allowed_list/ { print $2 }' /proc/self/status)
JAX_PLATFORMS=cpu JAX_NUM_CPU_DEVICES=4 taskset -c "$core" "$work/python" - <<'PYTHON'
import platform

import jax
import numpy as np

from glm_jax import MoEOutput, UnfinalizedMoEOutput, Workspace, fused_allreduce_rms_norm
from glm_jax._src.ops import native

assert platform.machine() == "aarch64" and native.has_cuda()
RANKS, TOKENS, TOP_K, HIDDEN, CALLS = 4, 4, 8, 6144, 50
mesh, rng = jax.sharding.Mesh(np.array(jax.devices()), ("tp",)), np.random.default_rng(0)


@jax.jit
@jax.shard_map(mesh=mesh, in_specs=jax.P("tp"), out_specs=jax.P("tp"), check_vma=False)
def tail(rows, weights, routes, shared, residual, gain):
    partial = MoEOutput(UnfinalizedMoEOutput(rows, weights, routes), shared, 2.0)
    return fused_allreduce_rms_norm(partial, residual, gain, eps=1e-5, workspace=workspace)


with Workspace(mesh, "tp", HIDDEN) as workspace:
    for _ in range(CALLS):
        # Small whole numbers, so that every sum is exact in BF16.
        rows = rng.integers(-1, 2, (RANKS, TOKENS * TOP_K, HIDDEN))
        shared = rng.integers(-8, 9, (RANKS, TOKENS, HIDDEN))
        residual = rng.integers(-8, 9, (1, TOKENS, HIDDEN)).repeat(RANKS, 0)
        weights = rng.integers(1, 3, (RANKS, TOKENS, TOP_K)).astype(np.float32)
        routes = rng.integers(0, TOKENS * TOP_K, weights.shape, np.int32)
        routed = [np.einsum("tk,tkh->th", w, r[at]) for w, r, at in zip(weights, rows, routes)]
        due = np.tile(residual[0] + shared.sum(0) + 2 * sum(routed), (RANKS, 1))
        rows, shared, residual = (x.astype(jax.numpy.bfloat16) for x in (rows, shared, residual))
        operands = rows, weights, routes, shared, residual, np.ones((RANKS, HIDDEN), np.float32)
        normed, total = (np.float32(x) for x in tail(*map(np.concatenate, operands)))
        workspace.check()
        np.testing.assert_array_equal(total, due)
        np.testing.assert_allclose(normed, due / np.sqrt((due**2).mean(1, keepdims=True)), 0.01)
print(f"aarch64: {CALLS} fused calls on {RANKS} CPU devices gave exact sums and right norms")
PYTHON
