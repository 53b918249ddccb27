"""Quantizes matrices and writes checkpoints as their publishers do, with numpy alone."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy

from glm_jax._src.weights.formats import FP8_TILE, NVFP4_GROUP, Format
from glm_jax._src.weights.shards import INDEX_FILE

_E2M1_MAX = np.float32(6)
_E4M3_MAX = np.float32(448)
_E4M3_SMALLEST = np.float32(2**-9)
# What new weights replace or outdate.
_OLD_WEIGHTS = ("model*.safetensors", INDEX_FILE, "hf_quant_config.json")


def encode_matrix(name: str, matrix: np.ndarray, format: Format) -> dict[str, np.ndarray]:
    """Returns the tensors that store `matrix`, [out, in], as the module `name`."""
    matrix = np.asarray(matrix, np.float32)
    if format is Format.DENSE:
        return {f"{name}.weight": matrix.astype(ml_dtypes.bfloat16)}
    if format is Format.FP8_BLOCK:
        values, scales = _quantize_fp8(matrix, (FP8_TILE, FP8_TILE))
        return {f"{name}.weight": values, f"{name}.weight_scale_inv": scales}
    if format is Format.FP8_TENSOR:
        values, scales = _quantize_fp8(matrix, (matrix.shape[0], matrix.shape[1]))
        return {
            f"{name}.weight": values,
            f"{name}.weight_scale": scales.reshape(()),
            f"{name}.input_scale": np.ones((), np.float32),
        }
    return nvfp4_tensors(name, *_quantize_nvfp4(matrix), format)


def nvfp4_tensors(
    name: str, packed: np.ndarray, scales: np.ndarray, global_scale: float, format: Format
) -> dict[str, np.ndarray]:
    """Names the parts of the matrix `code * scales * global_scale` as `format` does."""
    if format is Format.MODELOPT_NVFP4:
        return {
            f"{name}.weight": packed,
            f"{name}.weight_scale": scales,
            f"{name}.weight_scale_2": np.array(global_scale, np.float32),
            f"{name}.input_scale": np.ones((), np.float32),
        }
    return {
        f"{name}.weight_packed": packed,
        f"{name}.weight_scale": scales,
        f"{name}.weight_global_scale": np.array([1 / global_scale], np.float32),
        f"{name}.input_global_scale": np.ones(1, np.float32),
    }


def quantization_config(format: Format, ignore: Sequence[str] = ()) -> dict[str, Any]:
    """The `quantization_config` of config.json. `ignore` lists the modules left in BF16."""
    if format is Format.FP8_BLOCK:
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [FP8_TILE, FP8_TILE],
            "modules_to_not_convert": list(ignore),
        }
    if format is Format.FP8_TENSOR:
        return {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": list(ignore)}
    weights = {"num_bits": 4, "type": "float", "group_size": NVFP4_GROUP, "dynamic": False}
    if format is Format.MODELOPT_NVFP4:
        method = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    elif format is Format.COMPRESSED_TENSORS_NVFP4:
        method = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}
        weights["strategy"] = "tensor_group"
    else:
        raise ValueError("A dense checkpoint has no quantization_config.")
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {**method, "config_groups": groups, "ignore": list(ignore)}


def write_checkpoint(
    folder: Path,
    config: Mapping[str, Any],
    tensors: Mapping[str, np.ndarray] | Iterable[tuple[str, np.ndarray]],
    *,
    companions: Mapping[str, bytes] | None = None,
    shard_bytes: int = 5 << 30,
) -> None:
    """Writes config.json, the `companions` and the tensors: one file, or numbered shards.

    It holds one shard in memory. What is in `folder` stays until everything new is written. Files
    are then replaced, never written to, since they may be links that other checkpoints share.
    """
    folder.mkdir(parents=True, exist_ok=True)
    pairs = tensors.items() if isinstance(tensors, Mapping) else tensors
    stale = {path for pattern in _OLD_WEIGHTS for path in folder.glob(pattern)}
    with tempfile.TemporaryDirectory(dir=folder) as name:
        staging = Path(name)
        index = _write_shards(staging, _split(pairs, shard_bytes))
        files = {**(companions or {}), "config.json": _as_json(config)}
        # Without an index, any other such file in the folder would be read as a shard.
        if len({*staging.iterdir(), *folder.glob("*.safetensors")} - stale) > 1:
            files[INDEX_FILE] = _as_json(index)
        for file, content in files.items():
            (staging / file).write_bytes(content)
        for path in stale:
            path.unlink()
        for path in list(staging.iterdir()):
            path.replace(folder / path.name)


def _write_shards(folder: Path, shards: Iterable[dict[str, np.ndarray]]) -> dict[str, Any]:
    """Returns their index. Their names are known only once the last is written."""
    sizes = []
    for number, shard in enumerate(shards):
        _save(shard, folder / str(number))
        sizes.append({name: tensor.nbytes for name, tensor in shard.items()})
    weight_map: dict[str, str] = {}
    for number, names in enumerate(sizes):
        part = f"-{number + 1:05}-of-{len(sizes):05}" if len(sizes) > 1 else ""
        (folder / str(number)).rename(folder / f"model{part}.safetensors")
        weight_map |= dict.fromkeys(names, f"model{part}.safetensors")
    total_size = sum(sum(shard.values()) for shard in sizes)
    return {"metadata": {"total_size": total_size}, "weight_map": weight_map}


def _as_json(value: Mapping[str, Any]) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def _split(
    tensors: Iterable[tuple[str, np.ndarray]], shard_bytes: int
) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    used = 0
    for name, tensor in tensors:
        if shard and used + tensor.nbytes > shard_bytes:
            yield shard
            shard, used = {}, 0
        shard[name] = np.asarray(tensor, order="C")  # safetensors ignores strides.
        used += tensor.nbytes
    yield shard


def _save(tensors: dict[str, np.ndarray], path: Path) -> None:
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(0o644)


def _scale_to(largest: np.ndarray, limit: np.float32) -> np.ndarray:
    """The scale that maps `largest` onto `limit`; 1 where there is nothing to scale."""
    return np.where(largest > 0, largest / limit, np.float32(1))


def _to_e4m3(values: np.ndarray) -> np.ndarray:
    return np.clip(values, -_E4M3_MAX, _E4M3_MAX).astype(ml_dtypes.float8_e4m3fn)


def _quantize_fp8(matrix: np.ndarray, block: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = matrix.shape
    largest = np.maximum.reduceat(np.abs(matrix), np.arange(0, rows, block[0]), axis=0)
    largest = np.maximum.reduceat(largest, np.arange(0, columns, block[1]), axis=1)
    scales = _scale_to(largest, _E4M3_MAX)
    spread = scales.repeat(block[0], axis=0).repeat(block[1], axis=1)[:rows, :columns]
    return _to_e4m3(matrix / spread), scales


def _quantize_nvfp4(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    rows, columns = matrix.shape
    groups = matrix.reshape(rows, columns // NVFP4_GROUP, NVFP4_GROUP)
    largest = np.abs(groups).max(axis=-1)
    global_scale = _scale_to(largest.max(), _E2M1_MAX * _E4M3_MAX)
    scales = _to_e4m3(np.maximum(_scale_to(largest, _E2M1_MAX * global_scale), _E4M3_SMALLEST))
    scaled = groups / (scales.astype(np.float32) * global_scale)[..., None]
    codes = np.clip(scaled, -_E2M1_MAX, _E2M1_MAX).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    codes = codes.reshape(rows, columns)
    return codes[:, 0::2] | (codes[:, 1::2] << 4), scales, float(global_scale)
