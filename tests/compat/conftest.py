"""A program written against version 0.1.0. Never edit this folder: see docs/development.md."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import glm_jax

if jax.config.jax_num_cpu_devices < 2:
    jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[2]


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The options of `LLM` for one narrow layer of random weights, with the demo's tokenizer."""
    folder, demo = tmp_path_factory.mktemp("small"), Path(glm_jax.__file__).with_name("demo")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(demo / name, folder)
    config = json.loads((demo / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "indexer_types": ["full"], "mlp_layer_types": ["dense"]}
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 0}))
    sizes = {"max_model_len": 192, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    return {"model": folder, "load_format": "dummy", "dtype": "float32", **sizes}


@pytest.fixture(scope="session")
def environment():
    """For child processes: on the CPU and off the network, whatever the machine has."""
    return os.environ | {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="session")
def run_lines(root, environment, tmp_path_factory):
    """Runs `python LINE` for each line, and gives the exit status and the output of each."""

    def run(lines, *, parse_only=False):
        folder = tmp_path_factory.mktemp("lines")
        (folder / "scripts").symlink_to(root / "scripts")
        subprocess.run(
            [sys.executable, Path(__file__).with_name("fork_each.py")],
            input=json.dumps({"lines": lines, "parse_only": parse_only}),
            text=True,
            cwd=folder,
            env=environment,
            check=True,
        )
        return dict(zip(lines, json.loads((folder / "outcomes.json").read_text())))

    return run
