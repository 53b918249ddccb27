"""A step's kernels overlap, and share buffers and multiprocessors. No timing may change a bit."""

import json
from pathlib import Path

import numpy as np
import pytest

from glm_jax._src import distributed
from glm_jax._src.core.engine_config import EngineConfig
from glm_jax._src.tools.bench.forward import lazy_runner
from glm_jax._src.tools.bench.workload import Workload

pytestmark = pytest.mark.gpu

PUBLISHED = Path(__file__).parents[2] / "scripts/glm-5.2-nvfp4/config.json"
# Enough for every layer's weights to come from memory, which stalls the kernels as in a real step.
LAYERS, STEPS = 11, 300


@pytest.mark.parametrize("dense", ["bfloat16", "fp8"])
def test_a_step_at_full_width_repeats_its_bits(tmp_path, dense):
    config = json.loads(PUBLISHED.read_text()) | {"num_hidden_layers": LAYERS}
    (tmp_path / "config.json").write_text(json.dumps(config))
    engine = EngineConfig(
        str(tmp_path),
        load_format="dummy",
        tensor_parallel_size=4,
        single_rank=True,
        dense_weight_dtype=dense,
        num_speculative_tokens=3,
        max_num_seqs=32,
        kv_cache_tokens=1 << 17,
    )
    with distributed.start(engine, processes=False, make_runner=lazy_runner) as group:
        for requests in (1, 3, 7, 32):
            workload, seen = Workload(group.runner, requests, context=3000), set()
            workload.admit()
            stage = group.runner.stages[0]
            pages = np.asarray(stage.page_table)[:requests, 3000 // 64]
            before = np.asarray(stage.cache.latents[LAYERS - 1, pages]).tobytes()
            for _ in range(STEPS):
                workload._random = np.random.default_rng(requests)
                workload.read(workload.forward())
                seen.add(np.asarray(stage.cache.latents[LAYERS - 1, pages]).tobytes())
            assert len(seen) == 1 and before not in seen, f"{requests} request(s)"
