"""XLA's GPU compiler takes the step at the published widths. It needs jax's plugin, but no GPU.

Without one, set JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1.
"""

import collections
import importlib.util
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import topologies

from glm_jax._src.core import xla_settings
from glm_jax._src.core.engine_config import GIB, EngineConfig
from glm_jax._src.model.execution import Execution
from glm_jax._src.ops import native
from glm_jax._src.ops.comm.workspace import Workspace
from glm_jax._src.ops.kernels import PORTABLE
from glm_jax._src.runner.budget import plan_budget
from glm_jax._src.runner.layout import Layout
from glm_jax._src.runner.stage import Stage
from glm_jax._src.step.batch import Bucket
from glm_jax._src.step.step import Program

pytestmark = pytest.mark.skipif(
    not (native.has_cuda() and importlib.util.find_spec("jax_cuda13_plugin")),
    reason="needs the CUDA build and the cuda13 extra",
)

PUBLISHED = Path(__file__).parents[2] / "scripts/glm-5.2-nvfp4/config.json"
LAYERS = 8
H200 = """
    platform_name: "CUDA"  device_description_str: "NVIDIA H200"
    runtime_version { major: 13 }  dnn_version_info { major: 9 minor: 10 }
    gpu_device_info {
      cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128
      clock_rate_ghz: 1.98  memory_bandwidth: 4800000000000  device_memory_size: 150000000000
      threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
      block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
      registers_per_core_limit: 65536  registers_per_block_limit: 65536  l2_cache_size: 52428800
      shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
      shared_memory_per_core: 233472
    }"""


class UnconnectedWorkspace(Workspace):
    def _set_up(self):
        self.id = 0


def kernels_by_shape(hlo):
    """The distinct bodies of XLA's own kernels, by the shape of their result."""
    bodies = dict(re.findall(r"^%(\S+) \(.*?\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL))
    kernels = collections.defaultdict(set)
    for shape, callee in re.findall(r" = (\w+\[[\d,]*\])\S* fusion\(.*?calls=%([\w.\-]+)", hlo):
        kernels[shape].add(re.sub(r"%[\w.\-]+|metadata=\{.*?\}", "", bodies[callee]))
    return kernels


@pytest.mark.parametrize(
    ("ranks", "dense_dtype", "bucket"),
    [
        (4, "bfloat16", Bucket(16, 64, 4)),
        (4, "bfloat16", Bucket(32, 4096)),
        (8, "fp8", Bucket(32, 640)),
    ],
)
def test_a_step_compiles_within_its_memory(tmp_path, monkeypatch, ranks, dense_dtype, bucket):
    jax.devices()  # Loads the plugin.
    topology = f"1x1x{ranks}"
    devices = topologies.get_topology_desc(
        "", "cuda", target_config=H200, topology=topology
    ).devices
    monkeypatch.setattr(jax, "local_devices", lambda: devices)
    monkeypatch.setattr(jax.sharding.Mesh, "local_devices", devices[:1])
    model = json.loads(PUBLISHED.read_text()) | {"num_hidden_layers": LAYERS}
    (tmp_path / "config.json").write_text(json.dumps(model))
    config = EngineConfig(str(tmp_path), ranks, load_format="dummy", dense_weight_dtype=dense_dtype)
    layout, mesh = Layout.settle(config), jax.sharding.Mesh(np.array(devices), ("tp",))
    budget = plan_budget(config, layout, 128 * GIB)
    assert budget.sizes.max_model_len > 1_000_000

    workspace = UnconnectedWorkspace(mesh, "tp", layout.model.hidden_size)
    program = Program(bucket, budget.sizes, Execution("tp", ranks, PORTABLE, workspace, True))
    lowered = Stage(layout, layout.spans[0], budget.sizes, mesh).trace_step(program).lower()
    options = xla_settings.compiler_options("gpu")
    compiled = lowered.compile(options)
    assert compiled.memory_analysis().temp_size_in_bytes < budget.work
    hlo = compiled.as_text()
    assert "glm_attention" in hlo and ("reduce-scatter" in hlo) == (bucket.tokens > 128)
    if options["xla_gpu_enable_dynamic_slice_fusion"]:
        # A kernel for each layer would take most of a start-up to compile.
        large = {s: b for s, b in kernels_by_shape(hlo).items() if s.startswith("bf16")}
        assert large and max(map(len, large.values())) < LAYERS - 2, {
            s: len(b) for s, b in large.items()
        }
