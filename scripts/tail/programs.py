"""Builds a stand-alone CUDA program around the product's exchange kernels, and runs it."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
HERE = Path(__file__).resolve().parent
BUILD_DIR = ROOT / "build" / "tail"
_EXCHANGE = ROOT / "custom_calls" / "comm"
_PRODUCT = [_EXCHANGE / name for name in ("allreduce_norm.cu", "all_gather.cu", "cuda_endpoint.cu")]


def program_path(name: str, build_dir: Path, arch: str, variant: str = "") -> Path:
    """Named for its sources, so that a program built elsewhere is reused and a stale one never."""
    digest = hashlib.sha256(f"{arch} {variant}".encode())
    for folder in (HERE, _EXCHANGE, ROOT / "custom_calls" / "common"):
        for source in sorted(folder.iterdir()):
            if source.suffix in (".cu", ".cuh", ".h"):
                digest.update(source.read_bytes())
    return build_dir / f"{name}-{digest.hexdigest()[:12]}"


def build(program: Path, arch: str, sources: dict[str, Sequence[str]]) -> None:
    """`sources` maps files of this folder to their extra flags."""
    if not shutil.which("nvcc"):
        sys.exit("this needs nvcc on the PATH")
    print(f"building {program}", file=sys.stderr)
    program.parent.mkdir(parents=True, exist_ok=True)
    nvcc = ["nvcc", "-std=c++17", "-O3", f"-arch={arch}", f"-I{ROOT / 'custom_calls'}"]
    units = {HERE / name: flags for name, flags in sources.items()} | dict.fromkeys(_PRODUCT, ())
    objects = [program.with_name(f"{program.name}.{source.stem}.o") for source in units]

    def compile_unit(source: Path, output: Path) -> None:
        subprocess.run([*nvcc, *units[source], "-c", source, "-o", output], check=True)

    try:
        with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as pool:
            list(pool.map(compile_unit, units, objects))
        subprocess.run([*nvcc, *objects, "-o", program], check=True)
    except subprocess.CalledProcessError:
        sys.exit(f"{program.name} did not build")
    finally:
        for output in objects:
            output.unlink(missing_ok=True)


def run(command: Sequence[str | Path]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The device's description and the result rows. Exits if the program fails."""
    # Ranks that share a hardware queue, or wait for a kernel to load, would block each other.
    settings = {"CUDA_DEVICE_MAX_CONNECTIONS": "32", "CUDA_MODULE_LOADING": "EAGER"}
    result = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, text=True)
    lines = result.stdout.splitlines()
    for line in lines:
        if result.returncode or not line.startswith("{"):
            print(line, file=sys.stderr)
    if result.returncode:
        sys.exit(f"{Path(command[0]).name} failed with status {result.returncode}")
    device, *rows = (json.loads(line) for line in lines if line.startswith("{"))
    return device, rows
