"""Times how long one rank takes to load a layer, from the disk and from the page cache.

It writes a few MoE layers with the config's sizes in NVFP4, 5.8 GB each for GLM-5.2, and keeps
them in FOLDER for the next run. A layer's time is the difference between loading all of them and
loading the first alone, so that compiling and the embedding do not count.
"""

import argparse
import json
import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import safetensors.numpy

from glm_jax import LLM, SamplingParams
from glm_jax._src.runner.runner import EngineConfig, Runner

PUBLISHED = Path(__file__).parent / "glm-5.2-nvfp4"
SIZES = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 64}
READERS, READ_BYTES = 16, 8 << 20


def write_layers(folder: Path, model: Path, layers: int) -> None:
    """Every tensor is a window of one pool of random bytes, which is quicker than drawing it."""
    from glm_jax._src.core.model_config import ModelConfig
    from glm_jax._src.weights import description, writer
    from glm_jax._src.weights.formats import Format

    raw = json.loads((model / "config.json").read_bytes())
    raw |= {"num_hidden_layers": layers, "num_nextn_predict_layers": 0, "vocab_size": 1024}
    raw |= {"mlp_layer_types": ["sparse"] * layers, "indexer_types": ["full"] * layers}
    config, rng = ModelConfig.from_dict(raw), np.random.default_rng(0)
    largest = config.hidden_size * config.num_attention_heads * config.v_head_dim
    codes = np.frombuffer(rng.bytes(max(2 * largest, 1 << 24)), np.uint8)
    scales = (0x68 + (codes & 15)).view(ml_dtypes.float8_e4m3fn)
    values = ((np.arange(256) - 127.5) / 8000).astype(ml_dtypes.bfloat16)[codes]

    def window(pool: np.ndarray, *shape: int) -> np.ndarray:
        start = rng.integers(len(pool) - math.prod(shape))
        return pool[start:][: math.prod(shape)].reshape(shape)

    def tensors_of(weight: description.Weight) -> dict[str, np.ndarray]:
        if isinstance(weight, description.Vector):
            return {weight.name: 1 + window(values, weight.size)}
        if isinstance(weight, description.Matrix):
            return {f"{weight.name}.weight": window(values, *weight.shape)}
        (rows, columns), tensors = weight.shape, {}
        for expert in range(weight.num_experts):
            name = f"{weight.block}.experts.{expert}.{weight.projection}"
            parts = window(codes, rows, columns // 2), window(scales, rows, columns // 16)
            tensors |= writer.nvfp4_tensors(name, *parts, 2e-5, Format.MODELOPT_NVFP4)
        return tensors

    def save(name: str, groups: list[description.Group]) -> None:
        weights = [weight for group in groups for weight in group.weights.values()]
        tensors = {k: v for weight in weights for k, v in tensors_of(weight).items()}
        safetensors.numpy.save_file(tensors, folder / f"{name}.safetensors")

    folder.mkdir(parents=True, exist_ok=True)
    save("ends", [description.embedding_group(config), *description.head_groups(config)])
    for layer in range(layers):
        save(f"layer{layer}", list(description.layer_groups(config, layer)))
    first = folder / "first"
    first.mkdir(exist_ok=True)
    for name in ("ends.safetensors", "layer0.safetensors"):
        (first / name).unlink(missing_ok=True)
        (first / name).symlink_to(f"../{name}")
    (first / "config.json").write_text(json.dumps(raw | {"num_hidden_layers": 1}))
    (folder / "config.json").write_text(json.dumps(raw))


def evict(folder: Path) -> None:
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_whole(path: Path) -> None:
    def read_share(reader: int) -> None:
        buffer = bytearray(READ_BYTES)
        for offset in range(reader * READ_BYTES, path.stat().st_size, READERS * READ_BYTES):
            os.preadv(file.fileno(), [buffer], offset)

    with path.open("rb") as file, ThreadPoolExecutor(READERS) as pool:
        list(pool.map(read_share, range(READERS)))


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(folder: Path, ranks: int) -> dict[str, float]:
    layers = json.loads((folder / "config.json").read_bytes())["num_hidden_layers"]
    options = {"tensor_parallel_size": ranks, "single_rank": True, **SIZES}
    with LLM(folder, **options) as llm:
        params = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
        logprob = llm.generate([[1, 2, 3]], params)[0].outputs[0].cumulative_logprob
    assert logprob is not None and -100 < logprob < 0, f"the loaded model gives {logprob}"

    def load(path: Path, *, cold: bool) -> float:
        if cold:
            evict(folder)
        config, devices = EngineConfig(model=str(path), **options), np.array([jax.devices()[:1]])
        return seconds(lambda: Runner(config, devices, warm_up=False).close())

    def per_layer(*, cold: bool) -> float:
        return (load(folder, cold=cold) - load(folder / "first", cold=cold)) / (layers - 1)

    load(folder / "first", cold=False)  # It compiles.
    cached = float(np.median([per_layer(cold=False) for _ in range(3)]))
    shard = folder / "layer0.safetensors"
    gigabytes = shard.stat().st_size / 1e9
    cache_rate = gigabytes / seconds(lambda: read_whole(shard))
    cold = per_layer(cold=True)
    evict(folder)
    return {
        "layer_gb": gigabytes,
        "cached_s_per_layer": cached,
        "cache_gb_per_s": cache_rate,
        "disk_s_per_layer": cold,
        "disk_gb_per_s": gigabytes / seconds(lambda: read_whole(shard)),
        # Equal for any two versions that load the same weights.
        "logprob": logprob,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="on the disk to be timed")
    parser.add_argument("--model", type=Path, default=PUBLISHED, help="a folder with a config.json")
    parser.add_argument("--layers", type=int, default=3, help="to write (default: 3)")
    parser.add_argument("-tp", "--tensor-parallel-size", type=int, default=4, dest="ranks")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    args = parser.parse_args()
    if args.layers < 2:
        parser.error("--layers must be at least 2")
    if not (args.folder / "first" / "config.json").exists():
        if args.folder.exists() and any(args.folder.iterdir()):
            parser.error(f"{args.folder} holds other files; give a new folder")
        write_layers(args.folder, args.model, args.layers)
    row = measure(args.folder, args.ranks)
    print(*(f"{name:<20}{value:.6g}" for name, value in row.items()), sep="\n")
    if args.json:
        report = {"device": jax.devices()[0].device_kind, "cpus": os.cpu_count(), "rows": [row]}
        args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
